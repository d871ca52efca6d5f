//! The files that a user names, and how each is opened for `scan` and again for `merge`.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flate2::bufread::MultiGzDecoder;

use super::output::replace_file;
use super::perfetto::is_pftrace;
use crate::base::{Context, Error, Result, ensure};
use crate::trace::binary::{CaptureFormat, JsonStream};

/// About how many bytes of JSON a byte of a binary capture stands for.
const BINARY_WEIGHT: u64 = 32;

/// How the name of a folder that `kvscope record` makes begins.
pub const RECORDING_PREFIX: &str = "recorded-";
/// How many levels of folders with no traces of their own are searched.
const MAX_DEPTH: usize = 3;

/// Is told of each further stretch of an input file that has been read, as a part of its [`Input::work`].
pub type OnProgress<'a> = &'a dyn Fn(u64);

/// A trace file.
#[derive(Clone, Debug, PartialEq)]
pub struct Input {
    pub(super) path: PathBuf,
    /// The name that the user gave its process.
    pub(super) label: Option<String>,
    /// Whether it was only found in a folder, and so may be no trace at all.
    pub(super) from_folder: bool,
    /// What is read instead of the file, if anything is.
    text: Option<Arc<[u8]>>,
}

/// An input's JSON, as it is read.
pub(super) enum InputText<'a> {
    Json(Box<dyn Read + 'a>),
    Binary(Box<JsonStream<Box<dyn Read + 'a>>>),
}

impl InputText<'_> {
    /// Once it has been read: why the rest of a binary capture was left out, if any was.
    pub fn damage(&self) -> Option<Error> {
        if let Self::Binary(stream) = self { stream.damage().cloned() } else { None }
    }
}

impl Read for InputText<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Json(text) => text.read(buffer),
            Self::Binary(stream) => stream.read(buffer),
        }
    }
}

impl From<&PathBuf> for Input {
    fn from(path: &PathBuf) -> Self {
        Self { path: path.clone(), label: None, from_folder: false, text: None }
    }
}

impl Input {
    /// The files that `arguments` stand for. Each is a file, a folder, `name=file` or a list of those
    /// with commas. A path that exists is taken as it is, whatever it has in its name.
    pub fn parse(arguments: &[impl AsRef<OsStr>]) -> Result<Vec<Self>> {
        let mut inputs = Vec::new();
        for argument in arguments.iter().map(|argument| argument.as_ref().as_bytes()) {
            let is_list = !split_label(argument).1.exists();
            for piece in argument.split(|&byte| is_list && byte == b',').filter(|piece| !piece.is_empty()) {
                let (label, path) = split_label(if is_list { piece.trim_ascii() } else { piece });
                match path.is_dir() {
                    true => inputs.extend(
                        list_traces(path)?.iter().map(|path| Self { from_folder: true, ..path.into() }),
                    ),
                    false => inputs.push(Self { label, ..Self::from(&path.to_owned()) }),
                }
            }
        }
        let mut seen = std::collections::HashSet::new();
        inputs.retain(|input| {
            seen.insert((input.path.canonicalize().unwrap_or(input.path.clone()), input.label.clone()))
        });
        Ok(inputs)
    }

    /// A trace that stands for the file at `path`, such as a part of it.
    pub(crate) fn in_memory(path: &PathBuf, text: Vec<u8>) -> Self {
        Self { text: Some(text.into()), ..path.into() }
    }

    /// Where the file is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// How much there is to read: the file's size, or for a binary capture about that of its JSON.
    pub fn work(&self) -> u64 {
        self.path.metadata().map_or(0, |file| file.len().saturating_mul(self.weight()))
    }

    fn weight(&self) -> u64 {
        if self.is_named_as_binary() { BINARY_WEIGHT } else { 1 }
    }

    fn is_named_as_binary(&self) -> bool {
        self.path.extension().is_some_and(|extension| extension == CaptureFormat::Binary.extension())
    }

    /// Replaces a binary capture with a `.json` file beside it. After a failure the capture is still there.
    pub fn convert_to_json(&self) -> Result<()> {
        if !self.is_named_as_binary() {
            return Ok(());
        }
        let mut text = self.open(&|_| {})?;
        replace_file(&self.path.with_extension(CaptureFormat::Json.extension()), |file| {
            io::copy(&mut text, file).map(drop).map_err(Error::new)
        })?;
        std::fs::remove_file(&self.path).map_err(Error::new)
    }

    /// The label, or else the file's name without its extensions.
    pub(super) fn name(&self) -> String {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        self.label.clone().unwrap_or_else(|| {
            name.trim_end_matches(".gz").trim_end_matches(".json").trim_end_matches(".kvcap").to_owned()
        })
    }

    /// The file's text, unzipped and formatted if need be.
    pub(super) fn open<'a>(&self, progress: OnProgress<'a>) -> Result<InputText<'a>> {
        let mut bytes = self.open_bytes(progress).map_err(Error::new)?;
        let start = match bytes.fill_buf() {
            // The reader of the text explains a zipped file that ends this early.
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => &[],
            start => start.map_err(Error::new)?,
        };
        // A trace's first packet begins with this byte. Earlier versions wrote JSON under any name.
        ensure!(
            !(is_pftrace(&self.path) && start.starts_with(b"\n")),
            "it is in Perfetto's format, which kvscope writes but does not read; \
             give the nodes' traces or a .json timeline"
        );
        Ok(match CaptureFormat::of(start) {
            CaptureFormat::Json => InputText::Json(bytes),
            CaptureFormat::Binary => InputText::Binary(Box::new(JsonStream::new(bytes as Box<dyn Read>)?)),
        })
    }

    fn open_bytes<'a>(&self, progress: OnProgress<'a>) -> io::Result<Box<dyn BufRead + 'a>> {
        if let Some(text) = &self.text {
            return Ok(Box::new(io::Cursor::new(text.clone())));
        }
        if !self.path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file, and must be read twice"));
        }
        let file = ProgressReader { file: File::open(&self.path)?, weight: self.weight(), progress };
        let mut file = BufReader::with_capacity(64 << 10, file);
        Ok(if file.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
            Box::new(BufReader::new(MultiGzDecoder::new(file)))
        } else {
            Box::new(file)
        })
    }
}

fn split_label(argument: &[u8]) -> (Option<String>, &Path) {
    let path = |bytes| Path::new(OsStr::from_bytes(bytes));
    match argument.iter().position(|&byte| byte == b'=').filter(|_| !path(argument).exists()) {
        Some(at) => (
            Some(String::from_utf8_lossy(&argument[..at]).into_owned()).filter(|_| at > 0),
            path(&argument[at + 1..]),
        ),
        None => (None, path(argument)),
    }
}

fn list_traces(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = list(folder, MAX_DEPTH)?;
    ensure!(!paths.is_empty(), "{}: the folder has no .json, .kvcap or .gz file", folder.display());
    Ok(paths)
}

/// A folder's traces or, if it has none, those of its folders. The folders that `kvscope record` made stand for the
/// timeline that it made of them, because another host may have added one since.
fn list(folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.context(|| folder.display())?;
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    paths.retain(|path| !name(path).starts_with('.'));
    paths.sort();
    let (folders, mut files): (Vec<_>, Vec<_>) = paths.into_iter().partition(|path| path.is_dir());
    files.retain(|path| [".json", ".kvcap", ".gz"].iter().any(|end| name(path).ends_with(end)));
    let within = |is_wanted: &dyn Fn(&Path) -> bool| -> Vec<PathBuf> {
        let folders = folders.iter().filter(|folder| depth > 0 && is_wanted(folder));
        folders.flat_map(|folder| list(folder, depth - 1).unwrap_or_default()).collect()
    };
    if files.is_empty() {
        return Ok(within(&|_| true));
    }
    let recorded = within(&|folder| name(folder).starts_with(RECORDING_PREFIX));
    files.retain(|path| recorded.is_empty() || name(path) != "timeline.json");
    Ok([files, recorded].concat())
}

struct ProgressReader<'a> {
    file: File,
    weight: u64,
    progress: OnProgress<'a>,
}

impl Read for ProgressReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read(buffer).inspect(|&count| (self.progress)(count as u64 * self.weight))
    }
}

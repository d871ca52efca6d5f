//! A file that is complete after every write: a growing body, and for JSON an ending that is rewritten.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::live::{LiveTrace, Snapshot};
use super::path::resolve;
use crate::base::{Context, Result, WriteSignalGuard, ensure, temporary_beside};

/// Up to this size each write replaces the whole file at once, so that no reader sees half of it.
const SMALL: usize = 4 << 20;

/// A trace file.
pub struct TraceFile {
    /// For a nameless file, its directory.
    path: PathBuf,
    /// The whole body, while a named file is small.
    body: Option<Vec<u8>>,
    written: Snapshot,
    live_trace: LiveTrace,
}

impl TraceFile {
    /// Creates or replaces the file at `path`, and any missing directories. Without a path the file
    /// has no name, and lasts as long as its [`LiveTrace`].
    pub fn create(path: Option<&Path>, opening: &[u8], ending: &[u8]) -> Result<Self> {
        let mut trace = Self {
            path: path.map_or_else(|| Ok(std::env::temp_dir()), resolve)?,
            body: path.map(|_| Vec::new()),
            written: Snapshot::default(),
            live_trace: LiveTrace::default(),
        };
        if path.is_none() {
            trace.written.file = Some(Arc::new(tempfile::tempfile().context(|| trace.failure())?));
        } else if !trace.discards() {
            let replaceable = trace.path.metadata().ok().is_none_or(|existing| existing.is_file());
            ensure!(replaceable, "{}: it is not a regular file", trace.failure());
            trace.path.parent().map_or(Ok(()), fs::create_dir_all).context(|| trace.failure())?;
        }
        trace.append(opening, ending)?;
        Ok(trace)
    }

    /// Has every write add to the file itself, however small that is.
    pub fn extended_in_place(self) -> Self {
        Self { body: None, ..self }
    }

    pub fn live_trace(&self) -> Option<LiveTrace> {
        (!self.discards()).then(|| self.live_trace.clone())
    }

    /// Gives the file another name in the same directory.
    pub fn move_to(&mut self, path: &Path) -> Result<()> {
        let path = resolve(path)?;
        if path != self.path {
            fs::rename(&self.path, &path).context(|| self.failure())?;
            self.path = path;
        }
        Ok(())
    }

    /// Adds to the body and replaces the ending. After a failure the file is as it was.
    pub fn append(&mut self, more: &[u8], ending: &[u8]) -> Result<()> {
        if self.discards() || (more.is_empty() && ending == self.written.ending) {
            return Ok(());
        }
        let _signals = WriteSignalGuard::new();
        self.body.take_if(|body| body.len() > SMALL);
        let file = match (&self.body, &self.written.file) {
            (None, Some(file)) => self.overwrite_ending(file, more, ending).map(|()| file.clone()),
            (body, _) => self.replace([body.as_deref().unwrap_or_default(), more, ending]).map(Arc::new),
        };
        let file = Some(file.context(|| self.failure())?);
        self.body.iter_mut().for_each(|body| body.extend_from_slice(more));
        self.written =
            Snapshot { file, body_len: self.written.body_len + more.len() as u64, ending: ending.to_vec() };
        self.live_trace.publish(self.written.clone());
        Ok(())
    }

    fn replace(&self, parts: [&[u8]; 3]) -> io::Result<File> {
        let mut replacement = temporary_beside(&self.path)?;
        parts.iter().try_for_each(|part| replacement.write_all(part))?;
        Ok(replacement.persist(&self.path)?)
    }

    fn overwrite_ending(&self, file: &File, more: &[u8], ending: &[u8]) -> io::Result<()> {
        let Snapshot { body_len, ending: old_ending, .. } = &self.written;
        let finish = |at: u64, ending: &[u8]| {
            file.write_all_at(ending, at).and_then(|()| file.set_len(at + ending.len() as u64))
        };
        let written =
            file.write_all_at(more, *body_len).and_then(|()| finish(body_len + more.len() as u64, ending));
        // The old ending fits in space that the file already had, even on a full disk.
        written.inspect_err(|_| drop(finish(*body_len, old_ending)))
    }

    /// Whether the file is `/dev/null`, which must not be replaced.
    fn discards(&self) -> bool {
        self.path == Path::new("/dev/null")
    }

    fn failure(&self) -> String {
        format!("cannot write the profile {}", self.path.display())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_is_whole_after_every_write_whether_small_or_large() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("new/trace.json");
        let mut file = TraceFile::create(Some(&path), b"[0", b"]").unwrap();
        let more = format!(",\"{}\"", "x".repeat(SMALL / 3));
        for count in 2..8 {
            let ending = if count % 2 == 0 { ",1234567]" } else { ",1]" };
            file.append(more.as_bytes(), ending.as_bytes()).unwrap();
            let values: Vec<serde_json::Value> = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
            assert_eq!(values.len(), count + 1);
        }
        assert!(file.body.is_none());
        assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
    }

    #[test]
    fn a_directory_is_not_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let error = TraceFile::create(Some(directory.path()), b"[", b"]").err().unwrap();
        assert!(error.to_string().contains("not a regular file"), "{error}");
    }
}

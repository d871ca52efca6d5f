//! All that the command prints: its results, its own messages, and the labelled output of the processes
//! that `launch` runs. A reader that has gone never changes what the command does.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::fd::AsFd;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use kvscope::{Error, Result};
use parking_lot::Mutex;
use rustix::pipe::PIPE_BUF;

use crate::text::printable;

/// A longer line is passed on in pieces, so that memory stays bounded.
const MAX_LINE: usize = 1 << 20;
const BACKSPACE: u8 = 8;
const ERASE_LINE: &[u8] = b"\r\x1b[K";

#[derive(Clone, Copy)]
pub enum OutputStream {
    Out,
    Err,
}

/// The [`LabelledOutput`] whose unfinished line a file ends with, if any.
type LineOwner = Option<u64>;

impl OutputStream {
    fn write(self, bytes: &[u8]) -> io::Result<()> {
        let write = |file: &mut dyn Write| file.write_all(bytes).and_then(|()| file.flush());
        match self {
            Self::Out => write(&mut io::stdout().lock()),
            Self::Err => write(&mut io::stderr().lock()),
        }
    }

    fn is_terminal(self) -> bool {
        match self {
            Self::Out => io::stdout().is_terminal(),
            Self::Err => io::stderr().is_terminal(),
        }
    }

    /// The two streams share this if they go to one file. Otherwise one can block and the other go on.
    fn line_owner(self) -> &'static Mutex<LineOwner> {
        static OWNERS: [Mutex<LineOwner>; 2] = [const { Mutex::new(None) }; 2];
        static IS_ONE_FILE: LazyLock<bool> = LazyLock::new(|| {
            let identity = |file: &dyn AsFd| rustix::fs::fstat(file).map(|stat| (stat.st_dev, stat.st_ino));
            identity(&io::stdout()) == identity(&io::stderr())
        });
        &OWNERS[if *IS_ONE_FILE { 0 } else { self as usize }]
    }

    /// Writes the command's own text, from the start of a line.
    fn write_lines(self, text: &str) -> io::Result<()> {
        let mut owner = self.line_owner().lock();
        let line_break = if owner.take().is_some() { "\n" } else { "" };
        self.write([line_break, text].concat().as_bytes())
    }
}

/// Prints, and says whether anyone still reads. It is no error if the reader has gone, as `head` does.
pub fn try_print(text: &str) -> Result<bool> {
    match OutputStream::Out.write_lines(text) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        Err(cause) => Err(Error::new(format!("cannot print: {cause}"))),
    }
}

/// Prints, whether or not anyone reads.
pub fn print(text: &str) -> Result<()> {
    try_print(text).map(drop)
}

/// Prints a line to standard error. If that fails, there is nowhere to say so.
pub fn print_error(line: &str) {
    OutputStream::Err.write_lines(&(printable(line) + "\n")).ok();
}

/// As [`print_error`], behind the command's name.
pub fn warn(message: impl Display) {
    print_error(&format!("kvscope: {message}"));
}

/// Prints one stream of one process, with a label before each line.
///
/// A line is held until it is whole, so that processes do not cut into each other's. But a line with a
/// carriage return or a backspace is being redrawn, as a progress bar is, and shows as it arrives.
pub struct LabelledOutput {
    id: u64,
    label: String,
    stream: OutputStream,
    is_terminal: bool,
    /// The text of the current line, or of its latest redrawing.
    line: Vec<u8>,
    /// How much of that has been printed.
    shown: usize,
    is_redrawn: bool,
    /// Whether a carriage return followed it. The next byte tells a redrawing from a CRLF.
    has_return: bool,
}

impl LabelledOutput {
    pub fn new(name: &str, stream: OutputStream) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            label: format!("[{name}] "),
            stream,
            is_terminal: stream.is_terminal(),
            line: Vec::new(),
            shown: 0,
            is_redrawn: false,
            has_return: false,
        }
    }

    /// Takes what one read gave, so an empty `chunk` is the end. If nobody reads our output the job still
    /// runs, so a failure to print is ignored.
    pub fn write(&mut self, chunk: &[u8]) {
        // With nothing to print, do not wait behind a writer that is blocked.
        if chunk.is_empty() && self.line.is_empty() {
            return;
        }
        let mut owner = self.stream.line_owner().lock();
        let mut text = Vec::new();
        for piece in chunk.split_inclusive(|byte| b"\r\n".contains(byte)) {
            let earlier = text.len();
            self.add(piece, &mut owner, &mut text);
            // Lines go together, as long as a pipe would take them in one piece.
            if text.len() > PIPE_BUF {
                self.stream.write(text.drain(..earlier).as_slice()).ok();
            }
        }
        if chunk.is_empty() {
            self.finish_line(&mut owner, &mut text);
        } else if self.is_redrawn {
            self.show_unfinished(&mut owner, &mut text);
        }
        self.stream.write(&text).ok();
    }

    /// Takes some bytes, of which only the last can be a carriage return or a newline.
    fn add(&mut self, piece: &[u8], owner: &mut LineOwner, text: &mut Vec<u8>) {
        let body = piece.strip_suffix(b"\n").or(piece.strip_suffix(b"\r")).unwrap_or(piece);
        if self.has_return && !body.is_empty() {
            self.show_unfinished(owner, text);
            self.clear();
        }
        self.line.extend_from_slice(body);
        self.has_return |= piece.ends_with(b"\r");
        self.is_redrawn |= self.has_return || body.contains(&BACKSPACE);
        if piece.ends_with(b"\n") || self.line.len() >= MAX_LINE {
            self.finish_line(owner, text);
        }
    }

    fn show_unfinished(&mut self, owner: &mut LineOwner, text: &mut Vec<u8>) {
        if self.shown < self.line.len() {
            // On a terminal several bars take turns on one line, where they would otherwise scroll.
            self.show(if self.is_terminal { ERASE_LINE } else { b"\n" }, owner, text);
        }
    }

    fn finish_line(&mut self, owner: &mut LineOwner, text: &mut Vec<u8>) {
        let is_all_shown = self.shown > 0 && self.shown == self.line.len();
        // Another writer has then ended the line for us, unless it could erase it.
        if !(is_all_shown && *owner != Some(self.id) && !self.is_terminal) {
            self.show(b"\n", owner, text);
            text.extend_from_slice(if self.has_return { b"\r\n" } else { b"\n" });
            *owner = None;
        }
        self.clear();
        self.is_redrawn = false;
    }

    /// Brings the file up to date with the line. `separator` follows another writer's unfinished one.
    fn show(&mut self, separator: &[u8], owner: &mut LineOwner, text: &mut Vec<u8>) {
        let previous = owner.replace(self.id);
        if previous != Some(self.id) || self.shown == 0 {
            text.extend_from_slice(previous.map_or(b"", |id| if id == self.id { b"\r" } else { separator }));
            text.extend_from_slice(self.label.as_bytes());
            self.shown = 0;
        }
        text.extend_from_slice(&self.line[self.shown..]);
        self.shown = self.line.len();
    }

    fn clear(&mut self) {
        self.line.clear();
        self.shown = 0;
        self.has_return = false;
    }
}

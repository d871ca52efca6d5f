//! Writes the JSON text of a timeline, for `merge` and `derived`.

use std::io::{self, Write};

use crate::trace::text::{put, put_microseconds, put_number};

const CHUNK_BYTES: usize = 1 << 20;

/// A process and a thread of the timeline.
#[derive(Clone, Copy)]
pub struct TrackId {
    /// A place in the list of processes.
    pub process: usize,
    pub track: u32,
}

pub struct TraceWriter<'a> {
    sink: &'a mut dyn Write,
    pub text: Vec<u8>,
    /// The time that is written as zero.
    origin: i64,
    is_first: bool,
}

impl<'a> TraceWriter<'a> {
    pub fn new(sink: &'a mut dyn Write, origin: i64) -> Self {
        Self { sink, text: b"{\"traceEvents\":[".to_vec(), origin, is_first: true }
    }

    /// Begins an event. `kind` is JSON.
    pub fn open(&mut self, kind: &str, place: TrackId, time: Option<i64>) {
        let comma = if std::mem::take(&mut self.is_first) { "" } else { "," };
        put(&mut self.text, &[comma, "\n{\"ph\":", kind]);
        put_number(&mut self.text, ",\"pid\":", place.process + 1);
        put_number(&mut self.text, ",\"tid\":", place.track);
        if let Some(time) = time {
            put_microseconds(&mut self.text, ",\"ts\":", time.saturating_sub(self.origin).max(0) as u64);
        }
    }

    /// Adds a field unless its value is empty. Both are JSON.
    pub fn field(&mut self, name: &str, value: &str) {
        if !value.is_empty() {
            put(&mut self.text, &[",", name, ":", value]);
        }
    }

    pub fn close(&mut self) -> io::Result<()> {
        self.text.push(b'}');
        if self.text.len() >= CHUNK_BYTES { self.flush() } else { Ok(()) }
    }

    pub fn metadata(&mut self, place: TrackId, name: &str, arguments: serde_json::Value) -> io::Result<()> {
        self.open("\"M\"", place, None);
        put(&mut self.text, &[",\"name\":\"", name, "\",\"args\":", &arguments.to_string()]);
        self.close()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.sink.write_all(&self.text).map(|()| self.text.clear())
    }
}

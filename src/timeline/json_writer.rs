//! The `writer` of a timeline in Chrome trace JSON.

use std::io::{self, Write};

use serde_json::json;

use super::writer::{TimelineEvent, TimelineWriter, TrackId};
use crate::trace::Description;
use crate::trace::text::{put, put_microseconds, put_number};

const CHUNK_BYTES: usize = 1 << 20;

pub struct JsonWriter<'a> {
    sink: &'a mut dyn Write,
    text: Vec<u8>,
    /// The time that is written as zero.
    origin: i64,
    is_first: bool,
}

impl<'a> JsonWriter<'a> {
    pub fn new(sink: &'a mut dyn Write, origin: i64) -> Self {
        Self { sink, text: b"{\"traceEvents\":[".to_vec(), origin, is_first: true }
    }

    fn open(&mut self, kind: u8, place: TrackId) {
        let comma = if std::mem::take(&mut self.is_first) { "" } else { "," };
        put(&mut self.text, &[comma, "\n{\"ph\":\""]);
        self.text.push(kind);
        put_number(&mut self.text, "\",\"pid\":", place.process + 1);
        put_number(&mut self.text, ",\"tid\":", place.track);
    }

    /// Adds a field unless its value is empty. Both are JSON.
    fn field(&mut self, name: &str, value: &str) {
        if !value.is_empty() {
            put(&mut self.text, &[",", name, ":", value]);
        }
    }

    fn close(&mut self) -> io::Result<()> {
        self.text.push(b'}');
        if self.text.len() >= CHUNK_BYTES { self.flush() } else { Ok(()) }
    }

    fn metadata(&mut self, place: TrackId, name: &str, arguments: serde_json::Value) -> io::Result<()> {
        self.open(b'M', place);
        put(&mut self.text, &[",\"name\":\"", name, "\",\"args\":", &arguments.to_string()]);
        self.close()
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink.write_all(&self.text).map(|()| self.text.clear())
    }
}

impl TimelineWriter for JsonWriter<'_> {
    fn name_process(&mut self, process: usize, name: &str) -> io::Result<()> {
        let place = TrackId { process, track: 0 };
        self.metadata(place, "process_name", json!({"name": name}))?;
        self.metadata(place, "process_sort_index", json!({"sort_index": process}))
    }

    fn name_track(&mut self, place: TrackId, name: &str) -> io::Result<()> {
        self.metadata(place, "thread_name", json!({"name": name}))
    }

    fn event(&mut self, event: &TimelineEvent) -> io::Result<()> {
        self.open(event.kind, event.place);
        put_microseconds(&mut self.text, ",\"ts\":", event.since(self.origin));
        if let Some(duration) = event.duration {
            put_microseconds(&mut self.text, ",\"dur\":", duration);
        }
        self.field("\"cat\"", event.cat);
        self.field("\"name\"", event.name);
        event.rest.iter().for_each(|(name, value)| self.field(name, value));
        self.field("\"args\"", event.args);
        self.close()
    }

    fn finish(&mut self, description: &Description) -> io::Result<()> {
        self.text.extend(description.ending());
        self.flush()
    }
}

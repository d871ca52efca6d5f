//! What `merge` and `derived` write a timeline through. `json_writer` and `perfetto` are its two forms.

use std::io;

use crate::trace::Description;

/// A process and a thread of the timeline. No two processes have a track of the same number.
#[derive(Clone, Copy, Default)]
pub struct TrackId {
    /// A place in the list of processes.
    pub process: usize,
    pub track: u32,
}

/// An event of the timeline, in Chrome's terms. Each text is JSON, and is empty for a missing field.
#[derive(Clone, Copy, Default)]
pub struct TimelineEvent<'a> {
    /// The letter in its `ph`.
    pub kind: u8,
    pub place: TrackId,
    /// In nanoseconds since 1970.
    pub time: i64,
    pub duration: Option<u64>,
    pub cat: &'a str,
    pub name: &'a str,
    pub args: &'a str,
    /// The names and values of the other fields.
    pub rest: &'a [(&'a str, &'a str)],
    /// Whether every span of its track that begins before it, or that holds it, has been written.
    pub is_in_order: bool,
}

impl TimelineEvent<'_> {
    /// Its time on a timeline that starts at `origin`.
    pub fn since(&self, origin: i64) -> u64 {
        self.time.saturating_sub(origin).max(0) as u64
    }
}

/// A timeline file in the making. A process or a track is named before it has events.
pub trait TimelineWriter {
    fn name_process(&mut self, process: usize, name: &str) -> io::Result<()>;
    fn name_track(&mut self, place: TrackId, name: &str) -> io::Result<()>;
    fn event(&mut self, event: &TimelineEvent) -> io::Result<()>;
    /// Writes what is left, and the end of the file.
    fn finish(&mut self, description: &Description) -> io::Result<()>;
}

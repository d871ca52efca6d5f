//! One trace file being written: its events, and the description at its end.

use std::path::Path;

use parking_lot::Mutex;

use super::chrome::ChromeWriter;
use super::file::TraceFile;
use super::identity::Identity;
use super::live::LiveTrace;
use crate::base::Result;
use crate::base::clock::{Anchor, Scale};
use crate::trace::recorder::{self, Collected};
use crate::trace::{Description, FORMAT_VERSION, Name, Origin, RoundTrips};

/// How much text may gather before it is written.
const CHUNK_BYTES: usize = 1 << 20;
/// How many events to format between looks at that.
const CHUNK_EVENTS: usize = 4 << 10;

/// What is known of the clocks at a flush.
pub struct ClockState<'a> {
    pub now: Anchor,
    pub scale: Scale,
    pub round_trips: &'a Mutex<RoundTrips>,
}

/// A trace in the making.
pub struct Capture {
    file: TraceFile,
    chrome: ChromeWriter,
    description: Description,
    /// When the first event began, in monotonic nanoseconds.
    first_event: Option<u64>,
}

impl Capture {
    /// Writes a complete trace with no events, at `path` or in a nameless file.
    pub fn create(path: Option<&Path>, identity: &Identity) -> Result<Self> {
        let clock = vec![recorder::anchor().into(); 2];
        let description = Description {
            version: FORMAT_VERSION,
            origin: identity.origin(),
            clock,
            ..Description::default()
        };
        let mut chrome = ChromeWriter::new(std::process::id());
        chrome.name_process(&identity.name());
        // The first event has no comma before it.
        let opening = [b"{\"traceEvents\":[", &std::mem::take(chrome.text())[1..]].concat();
        Ok(Self {
            file: TraceFile::create(path, &opening, &description.ending())?,
            chrome,
            description,
            first_event: None,
        })
    }

    pub fn live_trace(&self) -> Option<LiveTrace> {
        self.file.live_trace()
    }

    /// Drops what it has cached for names that have been freed.
    pub fn forget(&mut self, names: &[Name]) {
        self.chrome.forget(names);
    }

    /// Renames the file and its process.
    pub fn move_to(&mut self, path: &Path, identity: &Identity) -> Result<()> {
        self.chrome.name_process(&identity.name());
        self.description.origin = Origin { dropped: self.description.origin.dropped, ..identity.origin() };
        self.file.move_to(path)?;
        self.commit(0)
    }

    /// Adds events. Those that cannot be written are counted as dropped.
    pub fn write(
        &mut self,
        collected: &Collected,
        &ClockState { now, ref scale, round_trips }: &ClockState,
    ) -> Result<()> {
        self.description.origin.dropped += collected.dropped;
        if !collected.batches.is_empty() {
            let start = *self.first_event.get_or_insert_with(|| scale.ns(collected.earliest()));
            self.description.clock[1] = now.into();
            self.description.alignment = round_trips.lock().fit(start, now.monotonic_ns);
        }
        let mut outcome = Ok(());
        let mut unwritten = 0;
        let mut added = |capture: &mut Self, count: usize| {
            unwritten += count as u64;
            if capture.chrome.text().len() >= CHUNK_BYTES {
                let committed = capture.commit(std::mem::take(&mut unwritten));
                outcome = std::mem::replace(&mut outcome, Ok(())).and(committed);
            }
        };
        for batch in &collected.batches {
            for events in batch.events.chunks(CHUNK_EVENTS) {
                self.chrome.events(&batch.thread, events, scale);
                added(self, events.len());
            }
        }
        // Several threads end one peer's requests, and lanes are reused only in order of time.
        let mut requests: Vec<_> = collected.batches.iter().flat_map(|batch| &batch.requests).collect();
        requests.sort_by_key(|request| request.end);
        for request in requests {
            self.chrome.request(request, scale);
            added(self, 1);
        }
        outcome.and(self.commit(unwritten))
    }

    fn commit(&mut self, events: u64) -> Result<()> {
        let written = self.file.append(self.chrome.text(), &self.description.ending());
        self.chrome.text().clear();
        written.inspect_err(|_| self.description.origin.dropped += events)
    }
}

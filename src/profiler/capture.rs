//! One trace file being written, as JSON or in binary: its events, and its description.

use std::path::Path;

use parking_lot::Mutex;

use super::file::TraceFile;
use super::identity::Identity;
use super::live::LiveTrace;
use crate::base::Result;
use crate::base::clock::{Anchor, Scale};
use crate::trace::binary::{CaptureFormat, Encoder};
use crate::trace::chrome::ChromeWriter;
use crate::trace::recorder::{self, Batch, Collected};
use crate::trace::{Description, FORMAT_VERSION, Name, NonFinite, Origin, RoundTrips};

/// How much text may gather before it is written.
const CHUNK_BYTES: usize = 1 << 20;
/// How many events to format between looks at that.
const CHUNK_EVENTS: usize = 4 << 10;

/// What is known of the clocks at a flush.
pub struct ClockState<'a> {
    /// The profiler's first reading of the clocks.
    pub first: Anchor,
    pub now: Anchor,
    pub round_trips: &'a Mutex<RoundTrips>,
}

impl ClockState<'_> {
    pub fn scale(&self) -> Scale {
        Scale::between(self.first, self.now)
    }
}

/// A trace in the making.
pub struct Capture {
    output: Output,
    writer: Writer,
    /// When the first event began, in monotonic nanoseconds.
    first_event: Option<u64>,
    /// Whether the next flush must write the description, even if there are no events.
    has_news: bool,
}

enum Writer {
    Json(ChromeWriter),
    Binary(Encoder),
}

struct Output {
    file: TraceFile,
    description: Description,
}

impl Capture {
    /// Writes a complete trace with no events, at `path` or in a nameless file.
    pub fn create(path: Option<&Path>, identity: &Identity, format: CaptureFormat) -> Result<Self> {
        let now = recorder::anchor();
        let description = Description {
            version: FORMAT_VERSION,
            origin: identity.origin(),
            clock: vec![now.into(); 2],
            ..Description::default()
        };
        let (file, writer) = match format {
            CaptureFormat::Json => {
                let mut chrome = ChromeWriter::new(std::process::id(), &identity.name());
                let opening = std::mem::take(chrome.text());
                (TraceFile::create(path, &opening, &description.ending())?, Writer::Json(chrome))
            }
            CaptureFormat::Binary => {
                let mut encoder = Encoder::default();
                let mut opening = Encoder::header(std::process::id());
                opening.extend(encoder.block(&description, [now; 2], &[]));
                (TraceFile::create(path, &opening, &[])?.extended_in_place(), Writer::Binary(encoder))
            }
        };
        Ok(Self { output: Output { file, description }, writer, first_event: None, has_news: false })
    }

    pub fn live_trace(&self) -> Option<LiveTrace> {
        self.output.file.live_trace()
    }

    /// Drops what it has cached for names that have been freed.
    pub fn forget(&mut self, names: &[Name]) {
        match &mut self.writer {
            Writer::Json(chrome) => chrome.forget(names),
            Writer::Binary(encoder) => encoder.forget(names),
        }
    }

    pub fn note_non_finite(&mut self, found: &NonFinite) {
        self.output.description.origin.non_finite.push(found.clone());
        self.has_news = true;
    }

    /// Describes the process anew.
    pub fn describe(&mut self, identity: &Identity) {
        let origin = &mut self.output.description.origin;
        *origin = Origin { dropped: origin.dropped, ..identity.origin() };
        self.has_news = true;
    }

    /// Renames the file and its process.
    pub fn move_to(&mut self, path: &Path, identity: &Identity) -> Result<()> {
        self.describe(identity);
        let Writer::Json(chrome) = &mut self.writer else { return self.output.file.move_to(path) };
        chrome.name_process(&identity.name());
        self.output.file.move_to(path)?;
        self.output.commit(chrome, 0)
    }

    /// Adds events. A JSON capture counts those that cannot be written as dropped. A binary one cannot go
    /// on after a failure, because later blocks need the labels in the lost one.
    pub fn write(&mut self, collected: &Collected, clocks: &ClockState) -> Result<()> {
        let description = &mut self.output.description;
        description.origin.dropped += collected.dropped;
        if !collected.batches.is_empty() {
            let start = *self.first_event.get_or_insert_with(|| clocks.scale().ns(collected.earliest()));
            description.clock[1] = clocks.now.into();
            description.alignment = clocks.round_trips.lock().fit(start, clocks.now.monotonic_ns);
        }
        let has_news = std::mem::take(&mut self.has_news) || collected.dropped > 0;
        match &mut self.writer {
            Writer::Json(chrome) => self.output.write_json(chrome, &collected.batches, &clocks.scale()),
            Writer::Binary(_) if collected.batches.is_empty() && !has_news => Ok(()),
            Writer::Binary(encoder) => {
                let block = encoder.block(description, [clocks.first, clocks.now], &collected.batches);
                self.output.file.append(block, &[])
            }
        }
    }
}

impl Output {
    fn write_json(&mut self, chrome: &mut ChromeWriter, batches: &[Batch], scale: &Scale) -> Result<()> {
        let mut outcome = Ok(());
        let mut unwritten = 0;
        let mut added = |chrome: &mut ChromeWriter, count: usize| {
            unwritten += count as u64;
            if chrome.text().len() >= CHUNK_BYTES {
                let committed = self.commit(chrome, std::mem::take(&mut unwritten));
                outcome = std::mem::replace(&mut outcome, Ok(())).and(committed);
            }
        };
        for batch in batches {
            for events in batch.events.chunks(CHUNK_EVENTS) {
                chrome.events(&batch.thread, events, scale);
                added(chrome, events.len());
            }
        }
        let mut requests: Vec<_> = batches.iter().flat_map(|batch| &batch.requests).collect();
        requests.sort_by_key(|request| ChromeWriter::request_order(request));
        for request in requests {
            chrome.request(request, scale);
            added(chrome, 1);
        }
        outcome.and(self.commit(chrome, unwritten))
    }

    fn commit(&mut self, chrome: &mut ChromeWriter, events: u64) -> Result<()> {
        let written = self.file.append(chrome.text(), &self.description.ending());
        chrome.text().clear();
        written.inspect_err(|_| self.description.origin.dropped += events)
    }
}

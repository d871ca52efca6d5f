//! Answers observers' inquiries about traces. Whatever one starts ends with its link.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::base::{Result, ensure};
use crate::profiler::{LiveTrace, Profiler};
use crate::protocol::{Answer, Inquiry, LinkId};

/// The most of a trace that one reply carries, so that the job's own messages get their turn.
const READ_BYTES: usize = 1 << 20;

const MAX_READERS: usize = 64;

pub struct Inspector {
    profiler: Arc<Profiler>,
    /// The trace that each observer reads.
    traces: FxHashMap<LinkId, LiveTrace>,
}

impl Inspector {
    pub fn new(profiler: Arc<Profiler>) -> Self {
        Self { profiler, traces: FxHashMap::default() }
    }

    pub fn answer(&mut self, link: LinkId, inquiry: Inquiry) -> Result<Answer> {
        match inquiry {
            // The event loop answers these itself.
            Inquiry::Status | Inquiry::Summary | Inquiry::Drain(_) => {}
            Inquiry::Read(offset) => {
                let (body, ending) =
                    self.traces.get(&link).cloned().unwrap_or_default().read(offset, READ_BYTES)?;
                return Ok(Answer { body, ending });
            }
            Inquiry::StopCapture => self
                .traces
                .get(&link)
                .into_iter()
                .for_each(|live_trace| self.profiler.stop_external(live_trace)),
            Inquiry::StartCapture(_) | Inquiry::Attach => {
                self.forget(link);
                ensure!(
                    self.traces.len() < MAX_READERS,
                    "{MAX_READERS} observers are already reading traces from this node"
                );
                let live_trace = if let Inquiry::StartCapture(format) = inquiry {
                    Some(self.profiler.start_external(None, None, format)?)
                } else {
                    self.profiler.live_trace()?
                };
                self.traces.extend(live_trace.map(|live_trace| (link, live_trace)));
            }
        }
        Ok(Answer::default())
    }

    pub fn forget(&mut self, link: LinkId) {
        if let Some(live_trace) = self.traces.remove(&link) {
            self.profiler.stop_external(&live_trace);
        }
    }
}

impl Drop for Inspector {
    fn drop(&mut self) {
        self.traces.values().for_each(|live_trace| self.profiler.stop_external(live_trace));
    }
}

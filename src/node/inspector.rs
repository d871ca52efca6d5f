//! Answers observers' inquiries about traces. Whatever one starts ends with its link.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::base::{Result, ensure};
use crate::profiler::{Feed, Profiler};
use crate::protocol::{Answer, Inquiry, LinkId};

/// The most of a trace that one reply carries, so that the job's own messages get their turn.
const READ_BYTES: usize = 1 << 20;

const MAX_READERS: usize = 64;

pub struct Inspector {
    profiler: Arc<Profiler>,
    /// The trace that each observer reads.
    feeds: FxHashMap<LinkId, Feed>,
}

impl Inspector {
    pub fn new(profiler: Arc<Profiler>) -> Self {
        Self { profiler, feeds: FxHashMap::default() }
    }

    pub fn answer(&mut self, link: LinkId, inquiry: Inquiry) -> Result<Answer> {
        match inquiry {
            // The event loop answers this one itself.
            Inquiry::Status => {}
            Inquiry::Read(offset) => {
                let (body, ending) =
                    self.feeds.get(&link).cloned().unwrap_or_default().read(offset, READ_BYTES)?;
                return Ok(Answer { body, ending });
            }
            Inquiry::Untap => self.feeds.get(&link).into_iter().for_each(|feed| self.profiler.untap(feed)),
            Inquiry::Tap | Inquiry::Attach => {
                self.forget(link);
                ensure!(
                    self.feeds.len() < MAX_READERS,
                    "{MAX_READERS} observers are already reading traces from this node"
                );
                let feed = if inquiry == Inquiry::Tap {
                    Some(self.profiler.tap(None, None)?)
                } else {
                    self.profiler.feed()?
                };
                self.feeds.extend(feed.map(|feed| (link, feed)));
            }
        }
        Ok(Answer::default())
    }

    pub fn forget(&mut self, link: LinkId) {
        if let Some(feed) = self.feeds.remove(&link) {
            self.profiler.untap(&feed);
        }
    }
}

impl Drop for Inspector {
    fn drop(&mut self) {
        self.feeds.values().for_each(|feed| self.profiler.untap(feed));
    }
}

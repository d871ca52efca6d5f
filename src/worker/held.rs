//! The pushes that wait a moment for their pulls, so that the two can travel as one request.
//!
//! Only a key that was pulled right after its last push is held back. It waits for one more call, until a
//! caller waits, or for [`PATIENCE`]. Operations are known here by their numbers and slots.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

const PATIENCE: Duration = Duration::from_micros(500);

#[derive(Default)]
pub struct HeldPushes {
    /// Oldest first. Those that have had their pulls are still listed.
    held: VecDeque<(usize, u64)>,
    /// The pushes of the call under way, and of the one before it.
    this_call: Range<u64>,
    last_call: Range<u64>,
    /// Those with a lower number than this have waited long enough.
    due_before: u64,
    /// When the others will have, once the event loop has seen them.
    deadline: Option<Duration>,
}

impl HeldPushes {
    /// Notes a push that a pull could join, whether or not it is held.
    pub fn note_push(&mut self, number: u64) {
        let first = if self.this_call.is_empty() { number } else { self.this_call.start };
        self.this_call = first..number + 1;
    }

    pub fn hold(&mut self, slot: usize, number: u64) {
        self.held.push_back((slot, number));
    }

    /// Whether some push is held whose time has not been set yet.
    pub fn needs_the_time(&self) -> bool {
        !self.held.is_empty() && self.deadline.is_none()
    }

    /// Gives up if that is due by `now`, and otherwise returns when it will be.
    pub fn advance(&mut self, now: Duration) -> Option<Duration> {
        self.held.front()?;
        if now >= *self.deadline.get_or_insert(now + PATIENCE) {
            self.give_up();
        }
        self.deadline
    }

    pub fn is_of_last_call(&self, number: u64) -> bool {
        self.last_call.contains(&number)
    }

    #[inline]
    pub fn end_call(&mut self) {
        self.give_up();
        self.last_call = std::mem::take(&mut self.this_call);
    }

    /// Stops waiting for the pulls of the last call's pushes.
    #[inline]
    pub fn give_up(&mut self) {
        self.deadline = None;
        self.due_before = self.due_before.max(self.last_call.end);
    }

    #[inline]
    pub fn pop_due(&mut self) -> Option<(usize, u64)> {
        self.held.front().filter(|&&(_, number)| number < self.due_before)?;
        self.held.pop_front()
    }
}

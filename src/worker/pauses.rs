//! Measures how long each loss or recovery holds a worker up. The scheduler's `costs` and the node's trace take the results.
//!
//! A *wait* is a time in which the worker needs something of the job and gets nothing. An event's *pause* is the longest
//! wait from the one in which the worker learns of it, until all that was under way then has finished. So it includes the
//! time to notice a frozen node, and never the worker's own computing.

use std::time::Duration;

use super::calls::Calls;
use super::operations::{Operations, Watermark};
use crate::cluster::Member;
use crate::protocol::Outbox;
use crate::protocol::recovery::Pause;
use crate::protocol::view::{EventKind, View};

/// The servers may act on a view, and so end a wait, this long before the worker has read that view itself.
const VIEW_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Default)]
struct Wait {
    start: Duration,
    end: Duration,
}

impl Wait {
    fn length(self) -> Duration {
        self.end - self.start
    }
}

/// An event whose pause is not known yet.
struct Measurement {
    event: u64,
    is_loss: bool,
    longest: Wait,
    /// The operations that it may have held up. If none was under way, they are the next.
    affected: Option<Watermark>,
}

#[derive(Default)]
pub struct PauseWatch {
    /// The epoch of the last view that it has looked at.
    epoch: u64,
    /// How many operations and barriers had ended at the last look.
    progress: u64,
    waiting_since: Option<Duration>,
    /// The longest of the waits that have only just ended.
    recent: Wait,
    open: Option<Measurement>,
}

impl PauseWatch {
    /// Returns the wait that has ended, if one has.
    fn follow_waits(&mut self, now: Duration, progress: u64, is_waiting: bool) -> Option<Wait> {
        let has_progressed = std::mem::replace(&mut self.progress, progress) != progress;
        let ended = self.waiting_since.take_if(|_| has_progressed || !is_waiting);
        let ended = ended.map(|start| Wait { start, end: now });
        self.waiting_since = self.waiting_since.or(is_waiting.then_some(now));
        if now > self.recent.end + VIEW_DELAY {
            self.recent = Wait::default();
        }
        self.recent = ended.filter(|wait| wait.length() > self.recent.length()).unwrap_or(self.recent);
        ended
    }

    /// Events that come during one pause share it. It goes to the first loss among them, or else to the first.
    fn follow_view(&mut self, view: &View, is_late: bool) {
        let seen = std::mem::replace(&mut self.epoch, view.epoch);
        let news = view.history.iter().filter(|event| seen > 0 && !is_late && event.epoch > seen);
        for event in news.filter(|event| event.may_pause()) {
            let is_loss = event.kind == EventKind::Lost;
            let first = Measurement { event: event.number, is_loss, longest: self.recent, affected: None };
            let open = self.open.get_or_insert(first);
            open.affected = None;
            if is_loss && !open.is_loss {
                open.event = event.number;
                open.is_loss = true;
            }
        }
    }

    /// Call it in every turn of a job that survives losses.
    pub fn advance(
        &mut self,
        now: Duration,
        member: &mut Member,
        operations: &mut Operations,
        calls: &Calls,
        out: &mut Outbox,
    ) {
        let Some((follower, view)) = member.follower.as_ref().zip(member.view()) else { return };
        let is_waiting = operations.are_in_flight()
            || !operations.exchanges.is_empty()
            || calls.len() > 0
            || member.open_barrier().is_some()
            || (follower.is_at_boundary() && !follower.may_begin_step());
        let ended = self.follow_waits(now, operations.finished() + member.barriers_passed(), is_waiting);
        if self.epoch != view.epoch {
            self.follow_view(view, follower.is_late());
            operations.labels.follow(view, follower.id());
        }
        let Some(open) = &mut self.open else { return };
        open.longest = ended.filter(|wait| wait.length() > open.longest.length()).unwrap_or(open.longest);
        if ended.is_some() && open.affected.as_ref().is_some_and(|affected| operations.has_passed(affected)) {
            let pause = Pause { event: open.event, start: open.longest.start, length: open.longest.length() };
            self.open = None;
            self.recent = Wait::default();
            member.follower.iter_mut().for_each(|follower| follower.add_pause(pause, out));
        } else if is_waiting && open.affected.is_none() {
            open.affected = Some(operations.watermark(None));
        }
    }
}

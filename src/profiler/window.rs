//! Chooses the events of some steps. A step is a round: every key's nth push belongs to step n.

use std::ops::RangeInclusive;

use crate::base::clock::Ticks;
use crate::trace::recorder::{Batch, Collected};
use crate::trace::{Event, Request, STEP_CATEGORY};

/// A range of steps, and what has been seen of its edges.
pub struct StepWindow {
    steps: RangeInclusive<u64>,
    /// When the first push of the range began, and the first after it.
    opened: Ticks,
    closed: Ticks,
    latest_round: u64,
}

impl StepWindow {
    pub fn new(steps: RangeInclusive<u64>) -> Self {
        Self { steps, opened: Ticks::MAX, closed: Ticks::MAX, latest_round: 0 }
    }

    /// Whether nothing that is still to be recorded can fall inside. Pulls may trail by a step.
    pub fn has_passed(&self) -> bool {
        self.latest_round > self.steps.end().saturating_add(1)
    }

    /// A copy of the events inside, unless that is all of them.
    pub fn select(&mut self, collected: &Collected) -> Option<Collected> {
        let first = *self.steps.start();
        let last = *self.steps.end();
        for push in collected
            .batches
            .iter()
            .flat_map(|batch| &batch.requests)
            .filter(|request| request.operation.pushes())
        {
            self.latest_round = self.latest_round.max(push.round);
            self.opened = self.opened.min(if push.round >= first { push.start } else { Ticks::MAX });
            self.closed = self.closed.min(if push.round > last { push.start } else { Ticks::MAX });
        }
        let inside = |at: Ticks| (self.opened..self.closed).contains(&at);
        let event_inside = |event: &&Event| match **event {
            // A marked step that runs past the window would lack its requests and its waits.
            Event::Span { name, start, end } if inside(start) && !inside(end) => {
                *name.label().category != *STEP_CATEGORY
            }
            _ => inside(event.start()),
        };
        // A key that is not pushed in every step has fallen behind, so only its time can place it.
        let request_inside = |request: &&Request| match request.round {
            round if round + 1 < first => inside(request.start),
            round => self.steps.contains(&round) && request.end >= self.opened,
        };
        let is_inside = |batch: &Batch| {
            batch.events.iter().all(|event| event_inside(&event))
                && batch.requests.iter().all(|request| request_inside(&request))
        };
        if collected.batches.iter().all(is_inside) {
            return None;
        }
        let select = |batch: &Batch| Batch {
            thread: batch.thread.clone(),
            events: batch.events.iter().filter(event_inside).copied().collect(),
            requests: batch.requests.iter().filter(request_inside).copied().collect(),
        };
        let batches = collected
            .batches
            .iter()
            .map(select)
            .filter(|batch| batch.events.len() + batch.requests.len() > 0);
        Some(Collected { batches: batches.collect(), dropped: collected.dropped })
    }
}

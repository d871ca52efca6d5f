//! The events of a job that survives losses, put together from the `recoveries` of all its processes.

use std::collections::BTreeMap;

use super::activity::Span;
use super::process::ProcessTrace;
use crate::trace::recovery::EventName;

pub struct RecordedEvent<'a> {
    pub name: &'a EventName,
    /// When the first node learned of it.
    pub time: i64,
    /// That of the worker that it held up longest.
    pub pause: Option<Span>,
    pub rebuild: Option<Span>,
}

/// In the order of their numbers.
pub struct JobHistory<'a>(pub Vec<RecordedEvent<'a>>);

impl<'a> JobHistory<'a> {
    /// That of `member`'s job.
    pub fn of(processes: &'a [ProcessTrace], member: &ProcessTrace) -> Self {
        let of_job = processes.iter().filter(|process| process.origin.job == member.origin.job);
        let recoveries = of_job.map(|process| &process.recoveries);
        let mut events = BTreeMap::new();
        for &(time, ref name) in recoveries.clone().flat_map(|recorded| &recorded.events) {
            let first = RecordedEvent { name, time, pause: None, rebuild: None };
            let event = events.entry(name.number).or_insert(first);
            event.time = event.time.min(time);
        }
        for recorded in recoveries {
            for (number, span) in &recorded.pauses {
                if let Some(RecordedEvent { pause, .. }) = events.get_mut(number) {
                    *pause = pause.iter().chain([span]).copied().max_by_key(Span::length);
                }
            }
            for &(number, span) in &recorded.rebuilds {
                events.entry(number).and_modify(|event| event.rebuild = Some(span));
            }
        }
        Self(events.into_values().collect())
    }

    /// Whether the job went on without this process.
    pub fn has_outlived(&self, process: &ProcessTrace) -> bool {
        self.0.iter().any(|RecordedEvent { name, time, .. }| {
            matches!(&*name.kind, "lost" | "drained")
                && name.node == process.origin.node
                && process.earliest.is_some_and(|earliest| earliest < *time)
        })
    }
}

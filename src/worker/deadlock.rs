//! A worker's part in finding a deadlock. `cluster::deadlock` describes the whole.

use std::time::Duration;

use super::calls::{CallId, Calls};
use super::operations::Operations;
use super::progress::of_store;
use crate::cluster::Member;
use crate::protocol::{Command, Control, NodeId, Outbox};

#[derive(Default)]
pub struct DeadlockWatch {
    /// Whether every thread that uses the store is waiting for it.
    is_blocked: bool,
    /// Changes whenever a wait ends.
    wakings: u64,
    /// Since when nothing has moved, and the count of all movement then.
    since: Option<(Duration, u64)>,
    /// The scheduler's question that is to be answered next. The first report answers question 0.
    question: Option<u64>,
    /// The servers' confirmation under way, and the question that it is for if that still stands.
    probe: Option<(CallId, Option<u64>)>,
    has_reported: bool,
}

impl DeadlockWatch {
    /// Says whether every thread that uses the store is waiting for it.
    pub fn set_blocked(&mut self, is_blocked: bool) {
        self.wakings += u64::from(self.is_blocked && !is_blocked);
        self.is_blocked = is_blocked;
    }

    pub fn hear_question(&mut self, question: u64) {
        if self.has_reported {
            self.question = Some(question);
        }
    }

    /// Returns when it next needs a call even if nothing arrives.
    pub fn advance(
        &mut self,
        now: Duration,
        member: &Member,
        operations: &mut Operations,
        calls: &mut Calls,
        out: &mut Outbox,
    ) -> Option<Duration> {
        let timeout = member
            .settings()
            .deadlock_timeout
            .filter(|_| member.is_native() && member.outcome().is_none())?;
        let has_own_call = calls.len() > usize::from(self.probe.is_some());
        let is_at_boundary = member.follower.as_ref().is_some_and(|follower| follower.is_at_boundary());
        let is_waiting = member.open_barrier().is_some() || operations.unfinished() > 0 || is_at_boundary;
        let movement = operations.finished()
            + member.barriers_passed()
            + self.wakings
            + member.view().map_or(0, |view| view.epoch)
            + member.follower.as_ref().map_or(0, |follower| follower.greetings);
        let is_moving = has_own_call || operations.engine.gpus.are_busy();
        let movement = (self.is_blocked && is_waiting && !is_moving).then_some(movement);
        if self.since.map(|(_, seen)| seen) != movement {
            self.since = movement.map(|movement| (now, movement));
            self.question = Some(0);
            self.probe.iter_mut().for_each(|(_, question)| *question = None);
            if std::mem::take(&mut self.has_reported) {
                out.send(NodeId::SCHEDULER, Control::Stuck { question: 0, waiting_for: None });
            }
        }
        if let Some((_, Some(question))) = self.probe.take_if(|(call, _)| calls.take_replies(*call).is_some())
        {
            self.has_reported = true;
            let waiting_for = match member.open_barrier() {
                Some((_, kind)) if kind.is_creation() => "is creating a store".to_owned(),
                Some((store, _)) => format!("is in a barrier{}", of_store(store)),
                None if is_at_boundary => "waits at a step's boundary".to_owned(),
                None => operations.describe_wait(),
            };
            out.send(NodeId::SCHEDULER, Control::Stuck { question, waiting_for: Some(waiting_for) });
        }
        let due = self.since?.0 + timeout;
        if let Some(question) = self.question.take_if(|_| now >= due && self.probe.is_none()) {
            let call = calls.begin(operations.fresh_id(), 0, &member.servers(), &Command::Probe, out).ok()?;
            self.probe = Some((call, Some(question)));
        }
        (now < due).then_some(due)
    }
}

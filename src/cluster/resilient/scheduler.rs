//! The scheduler of a job that survives losses. It keeps nothing that its members could not tell it again.

use std::sync::Arc;
use std::time::Duration;

use super::contacts::Contacts;
use super::costs::{self, Costs};
use super::suspicion::Suspicion;
use super::{boundary, placement, roster};
use crate::base::settings::{MAX_GROUP_SIZE, Role, Settings};
use crate::base::{Error, Result, bail, ensure, error};
use crate::cluster::deadlock::Deadlock;
use crate::protocol::recovery::{Join, Recovery};
use crate::protocol::view::{EventKind, JobShape, NodeState, View};
use crate::protocol::{
    Control, Failure, LinkId, Machine, Message, NodeId, Outbox, Peer, Registration, Status,
};

/// A restarted scheduler skips this many epochs and serial numbers, which the last may have given out unheard.
const SKIPPED_NUMBERS: u32 = 1000;

enum Phase {
    /// Waiting for a new job to fill. This says how many had come when the last one did, and when that was.
    Gathering(usize, Duration),
    /// Waiting until every member of the latest view is back or known to be lost. The member named has been asked for its view.
    Rebuilding(Option<NodeId>),
    Running,
}

pub struct ResilientScheduler {
    shape: JobShape,
    /// The job's number, if it is a new one.
    job: u64,
    patience: Duration,
    linger: Option<Duration>,
    /// When the job must have begun.
    deadline: Option<Duration>,
    phase: Phase,
    contacts: Contacts,
    suspicion: Suspicion,
    /// The latest that members have been sent, and what it has become since.
    views: Option<(Arc<View>, View)>,
    /// The most steps that any worker has begun.
    steps: u64,
    /// Since when the job has been below its minimum, and since when no worker has had a store.
    short_since: Option<Duration>,
    idle_since: Option<Duration>,
    deadlock: Deadlock,
    costs: Costs,
    outcome: Option<Result<(), Failure>>,
}

impl ResilientScheduler {
    pub fn new(settings: &Settings, job: u64) -> Self {
        Self {
            shape: JobShape::of(settings),
            job,
            patience: settings.patience(),
            linger: settings.linger,
            deadline: settings.connect_timeout,
            phase: Phase::Gathering(0, Duration::ZERO),
            contacts: Contacts::default(),
            suspicion: Suspicion::new(settings.patience()),
            views: None,
            steps: 0,
            short_since: None,
            idle_since: None,
            deadlock: Deadlock::default(),
            costs: Costs::default(),
            outcome: None,
        }
    }

    /// Tells it when it started, as time since 1970, so that it can date events.
    pub fn started_at(mut self, time: Duration) -> Self {
        self.costs.started = time;
        self
    }

    fn check(&self, join: &Join) -> Result<()> {
        ensure!(join.shape == self.shape, "it has {}, but the scheduler has {}", join.shape, self.shape);
        let is_sound = |id: NodeId| id.role() == join.role && id.is_among(self.shape.workers, MAX_GROUP_SIZE);
        ensure!(
            join.role != Role::Scheduler && join.past.is_none_or(|past| is_sound(past.id)),
            "it is no member"
        );
        let job = self.views.as_ref().map(|(view, _)| view.job);
        ensure!(join.past.zip(job).is_none_or(|(past, job)| past.job == job), "it belongs to another job");
        Ok(())
    }

    fn join(&mut self, link: LinkId, join: Join, out: &mut Outbox) {
        if let Err(cause) = self.check(&join) {
            return self.contacts.turn_away(link, &cause, out);
        }
        if join.past.is_some() && matches!(self.phase, Phase::Gathering(..)) {
            self.phase = Phase::Rebuilding(None);
        }
        // What a worker was waiting for may have been lost with its last link.
        if let Some(past) = join.past {
            self.deadlock.hear(past.id, 0, None);
        }
        self.contacts.add(link, join, out);
    }

    fn hear(&mut self, link: LinkId, control: Control) -> Result<()> {
        let Some(contact) = self.contacts.on_link(link) else { return Ok(()) };
        match (control, contact.id) {
            (Control::Recovery(recovery), _) => match *recovery {
                Recovery::MemberStatus(status) => {
                    self.steps = self.steps.max(status.steps.min(1 << 61));
                    contact.status = status;
                }
                Recovery::View(view) => {
                    view.check(self.shape)?;
                    contact.status.epoch = contact.status.epoch.min(view.epoch);
                    if let Phase::Rebuilding(asked) = &mut self.phase {
                        *asked = None;
                        if self.views.as_ref().is_none_or(|(known, _)| known.epoch < view.epoch) {
                            self.views = Some((view.clone(), View::clone(&view)));
                        }
                    }
                }
                _ => bail!("it sent a message that is not for a scheduler"),
            },
            (Control::Abort(failure), id) => {
                self.contacts.remove(link);
                id.into_iter().for_each(|id| self.suspicion.note_departure(id, failure.error.clone()));
            }
            (Control::Stuck { question, waiting_for }, Some(id)) => {
                self.deadlock.hear(id, question, waiting_for)
            }
            _ => {}
        }
        Ok(())
    }

    fn review_deadlock(&mut self, out: &mut Outbox) {
        let Some((view, _)) = &self.views else { return };
        // Workers may be waiting for newcomers, or for a member that is absent or has yet to see this view.
        let is_current = |id| self.contacts.status(id).is_some_and(|status| status.epoch == view.epoch);
        if view.is_short() || !view.nodes.iter().all(|node| is_current(node.id)) {
            return;
        }
        let active = view.active_workers().map(|node| node.id);
        let Some(error) = self.deadlock.review(&active.collect::<Vec<_>>(), out) else { return };
        let waiting: Vec<_> =
            view.nodes.iter().filter(|node| node.state == NodeState::Waiting).map(|node| node.id).collect();
        // The others may wait only because they are held at a boundary that one of them will not reach.
        for &id in &waiting {
            let cause = error!("the other workers cannot all reach a step's boundary ({error})");
            self.contacts.dismiss(id, Control::Abort(Failure::new(cause.clone(), Some(id))), out);
            self.suspicion.note_departure(id, cause);
        }
        if waiting.is_empty() {
            self.end(Err(Failure::new(error, None)), out);
        }
    }

    fn end(&mut self, outcome: Result<(), Failure>, out: &mut Outbox) {
        if self.outcome.is_none() {
            self.contacts.tell_everyone(&outcome.clone().map_or_else(Control::Abort, |()| Control::End), out);
            self.outcome = Some(outcome);
        }
    }

    /// How many servers and workers a new job still lacks.
    fn vacancies(&self, view: &View) -> [u32; 2] {
        let count = |role| view.with_role(role).count() as u32;
        [self.shape.shards - count(Role::Server), self.shape.workers - count(Role::Worker)]
    }

    fn describe_vacancies(&self) -> String {
        let [servers, workers] = self.vacancies(&roster::first_view(self.shape, self.job, &self.contacts));
        format!("{servers} of {} servers and {workers} of {} workers", self.shape.shards, self.shape.workers)
    }

    /// Begins a job that is full, or that has its minimum and has waited in vain for more.
    fn gather(&mut self, now: Duration, out: &mut Outbox) -> Option<Duration> {
        let Phase::Gathering(count, since) = &mut self.phase else { return None };
        let applicants = self.contacts.applicants().count();
        if std::mem::replace(count, applicants) < applicants {
            *since = now;
            let timeouts = self.contacts.applicants().filter_map(|(_, join)| now.checked_add(join.timeout?));
            self.deadline = timeouts.chain(self.deadline).min();
        }
        let last_call = (*since + self.patience).min(self.deadline.unwrap_or(Duration::MAX));
        let least = self.shape.min_workers.unwrap_or(self.shape.workers);
        let view = (applicants as u32 >= self.shape.shards + least)
            .then(|| roster::first_view(self.shape, self.job, &self.contacts));
        let is_enough = |view: &View| match self.vacancies(view) {
            [0, workers] => workers == 0 || (self.shape.workers - workers >= least && now >= last_call),
            _ => false,
        };
        if let Some(view) = view.filter(is_enough) {
            let mut placed = view.clone();
            placement::place_all(&mut placed);
            self.views = Some((Arc::new(view), placed));
            self.phase = Phase::Running;
        } else if self.deadline.is_some_and(|deadline| now >= deadline) {
            let missing = self.describe_vacancies();
            let error =
                error!("the job did not fill within KVSCOPE_CONNECT_TIMEOUT: it is missing {missing}");
            self.end(Err(Failure::new(error, None)), out);
        }
        Some(last_call).filter(|&last_call| now < last_call).or(self.deadline)
    }

    /// Finds the latest view among the members', and takes up from it once none of its nodes could have a later one.
    fn rebuild(&mut self, now: Duration, out: &mut Outbox) {
        let Phase::Rebuilding(asked) = &mut self.phase else { return };
        let known = self.views.as_ref().map_or(0, |(view, _)| view.epoch);
        let latest = self.contacts.members().map(|(id, contact)| (contact.status.epoch, id)).max();
        if let Some((_, id)) = latest.filter(|&(epoch, _)| epoch > known) {
            if asked.is_none_or(|asked| self.contacts.status(asked).is_none()) {
                out.send(*asked.insert(id), Recovery::AskView);
            }
            return;
        }
        let Some((_, view)) = &mut self.views else {
            self.phase = Phase::Gathering(0, now);
            return;
        };
        self.suspicion.review(now, view, &self.contacts);
        if self.suspicion.is_settled(now) {
            view.epoch += u64::from(SKIPPED_NUMBERS);
            view.serial += SKIPPED_NUMBERS;
            view.record(EventKind::Recovered, NodeId::SCHEDULER, "");
            self.steps = self.steps.max(view.steps);
            self.phase = Phase::Running;
        }
    }

    /// Brings the view up to date with all that is known, and sends it.
    fn govern(&mut self, now: Duration, out: &mut Outbox) -> Result<(), Failure> {
        let Self { views: Some((sent, view)), contacts, suspicion, .. } = self else { return Ok(()) };
        let strangers = contacts.members().map(|(id, _)| id).filter(|&id| view.node(id).is_none());
        strangers.collect::<Vec<_>>().into_iter().for_each(|id| roster::dismiss(view, id, contacts, out));
        roster::let_in(view, contacts, out);
        boundary::follow_workers(view, contacts);
        suspicion.review(now, view, contacts);
        while let Some((id, cause)) = suspicion.next_loss(now, view, contacts) {
            let removal = roster::remove(view, id, &cause, contacts, out);
            // Servers leave when they are told that the job is over, which an earlier scheduler may have done.
            if removal.is_err() && is_idle(view) {
                self.end(Ok(()), out);
                return Ok(());
            }
            removal?;
            roster::let_in(view, contacts, out);
        }
        placement::improve(view, |id| contacts.status(id));
        roster::release_drained(view, contacts, out);
        if *view == **sent {
            boundary::release_barriers(view, contacts, out);
            boundary::admit(view, self.steps, contacts, out);
        }
        if *view != **sent {
            placement::renew_lanes_together(view, sent);
            view.epoch += 1;
            view.steps = view.steps.max(self.steps);
            self.costs.stamp(now, view, contacts);
            *sent = Arc::new(view.clone());
            self.deadlock = Deadlock::default();
        }
        contacts.send_view(sent, out);
        Ok(())
    }

    /// Ends a job that has finished, or has been below its minimum for too long.
    fn review_end(&mut self, now: Duration, out: &mut Outbox) -> Option<Duration> {
        let (view, _) = self.views.as_ref()?;
        self.short_since = view.is_short().then(|| self.short_since.unwrap_or(now));
        self.idle_since = is_idle(view).then(|| self.idle_since.unwrap_or(now));
        let linger =
            if view.with_role(Role::Worker).next().is_some() { self.linger } else { Some(Duration::ZERO) };
        let end = self.idle_since.zip(linger).map(|(since, linger)| since + linger);
        let failure = self.short_since.map(|since| since + self.patience);
        if failure.is_some_and(|due| now >= due) {
            let loss = view
                .history
                .iter()
                .rfind(|event| event.kind == EventKind::Lost && event.node.role() == Role::Worker);
            let workers =
                if view.is_deserted() { 0 } else { view.participants().count() + view.finished.len() };
            let error = error!(
                "the job has had {workers} of the {} workers that it needs (KVSCOPE_MIN_WORKERS) for {:?} (KVSCOPE_HEARTBEAT_TIMEOUT){}",
                self.shape.min_workers.unwrap_or(0),
                self.patience,
                loss.map_or(String::new(), |loss| format!(", since {loss}"))
            );
            self.end(Err(Failure::new(error, loss.map(|loss| loss.node))), out);
        } else if end.is_some_and(|due| now >= due) {
            self.end(Ok(()), out);
        }
        end.or(failure)
    }
}

/// Whether no worker has a store, and the job waits for no more workers.
fn is_idle(view: &View) -> bool {
    !view.is_short() && view.with_role(Role::Worker).all(|node| node.state == NodeState::Idle)
}

impl Machine for ResilientScheduler {
    fn receive(&mut self, peer: Peer, message: Message, out: &mut Outbox) -> Result<()> {
        let Message::Control(control) = message else {
            bail!("it sent a message that is not for a scheduler")
        };
        match *control {
            Control::Register(_) => {
                let cause = error!(
                    "it has neither KVSCOPE_REPLICAS nor KVSCOPE_MIN_WORKERS, but the scheduler has {}",
                    self.shape
                );
                if !peer.extended {
                    log::warn!("turned a stock MXNet node away: it cannot be in a job that survives losses");
                    return Err(cause);
                }
                self.contacts.turn_away(peer.link, &cause, out);
            }
            Control::Recovery(recovery) if self.contacts.on_link(peer.link).is_none() => {
                // What else a dismissed node has sent no longer matters.
                if let Recovery::Join(join) = *recovery {
                    self.join(peer.link, join, out);
                }
            }
            control => self.hear(peer.link, control)?,
        }
        Ok(())
    }

    fn lost(&mut self, peer: Peer, cause: &Error, _: &mut Outbox) {
        if let Some(id) = self.contacts.remove(peer.link).and_then(|contact| contact.id) {
            self.suspicion.note_absence(id, cause);
        }
    }

    fn abort(&mut self, reason: &Error, out: &mut Outbox) {
        self.end(Err(Failure::new(error!("scheduler gave up: {reason}"), Some(NodeId::SCHEDULER))), out);
    }

    fn advance(&mut self, now: Duration, out: &mut Outbox) -> Option<Duration> {
        self.outcome.is_none().then_some(())?;
        self.rebuild(now, out);
        let mut deadline = self.gather(now, out);
        if matches!(self.phase, Phase::Running) {
            self.govern(now, out).unwrap_or_else(|failure| self.end(Err(failure), out));
            self.review_deadlock(out);
            deadline = self.review_end(now, out);
        }
        deadline.into_iter().chain([self.suspicion.deadline(now)]).min()
    }

    fn outcome(&self) -> Option<Result<()>> {
        self.outcome.clone().map(|outcome| outcome.map_err(|failure| failure.error))
    }

    fn view(&self) -> Option<&View> {
        self.views.as_ref().map(|(view, _)| &**view).filter(|_| matches!(self.phase, Phase::Running))
    }

    fn drain(&mut self, rank: u32) -> Result<()> {
        let view = self.views.as_mut().filter(|_| matches!(self.phase, Phase::Running));
        roster::begin_draining(&mut view.ok_or_else(|| error!("the job is not running yet"))?.1, rank)
    }

    fn status(&self) -> Status {
        let lost = self
            .outcome
            .as_ref()
            .and_then(|outcome| outcome.as_ref().err()?.lost)
            .map(|node| node.to_string());
        let registration = |node: String, address| Registration { node, address, stock: false };
        let Some((view, _)) = &self.views else {
            let applicants = self
                .contacts
                .applicants()
                .map(|(_, join)| registration(join.role.to_string(), join.address.clone()));
            return Status {
                members: applicants.collect(),
                unregistered: self
                    .vacancies(&roster::first_view(self.shape, self.job, &self.contacts))
                    .iter()
                    .sum(),
                missing: Some(self.describe_vacancies()),
                lost,
                ..Status::default()
            };
        };
        let nodes = view.with_role(Role::Server).chain(view.with_role(Role::Worker));
        let mut shown = View::clone(view);
        costs::add_pauses(&mut shown, &self.contacts);
        Status {
            view: Some(shown),
            is_rebuilding: self.view().is_none(),
            members: nodes.map(|node| registration(node.id.to_string(), node.address.clone())).collect(),
            barrier_waits_for: boundary::awaited_in_barriers(view, &self.contacts)
                .iter()
                .map(NodeId::to_string)
                .collect(),
            lost,
            ..Status::default()
        }
    }
}

//! Runs one job through its faults, with a launcher that replaces the nodes which are lost.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use fastrand::Rng;

use super::checker::{Checker, WORKERS};
use super::plan::{Plan, TIMEOUT};
use super::trainer::Trainer;
use crate::base::settings::Role;
use crate::protocol::view::{EventKind, View};
use crate::protocol::{NodeId, Status};
use crate::simulation::cluster::{Cluster, Launch, Node};
use crate::simulation::sabotage::Flaw;

/// A job that has not ended after so many has a livelock.
const MOST_EVENTS: u64 = 400_000;

/// Something that is to happen to the job.
#[derive(Debug)]
enum Incident {
    Fault,
    Start(Role),
    Thaw(usize),
    Heal(usize, usize),
}

/// What has become of a job.
pub struct Verdict {
    pub violations: Vec<String>,
    /// Why it has failed, which is no violation if its faults were more than it was to survive.
    pub failure: Option<String>,
    pub values_checked: u64,
    /// What was done to it and how each node ended, for whoever looks into a violation.
    pub account: Vec<String>,
    pub events: Vec<EventKind>,
}

struct Run {
    plan: Rc<Plan>,
    flaw: Option<Flaw>,
    random: Rng,
    cluster: Cluster<Trainer>,
    checker: Rc<RefCell<Checker>>,
    /// By time, and then by number.
    incidents: BTreeMap<(u64, u64), Incident>,
    workers_started: usize,
    /// The nodes that a fault has touched, and those among all that have been replaced.
    harmed: BTreeSet<usize>,
    replaced: BTreeSet<usize>,
    /// Whether all whole copies of some shard have ever been on harmed servers.
    was_overwhelmed: bool,
    /// One leaves the members time to wait for the scheduler, but two may not.
    scheduler_faults: usize,
    /// The latest that any scheduler has had.
    view: Option<View>,
    events: Vec<EventKind>,
    faults: Vec<String>,
}

pub fn run(seed: u64, flaw: Option<Flaw>) -> Verdict {
    let mut random = Rng::with_seed(seed);
    let plan = Rc::new(Plan::draw(&mut random));
    let mut run = Run {
        cluster: Cluster::new(random.fork(), plan.nearby),
        plan,
        flaw,
        random,
        checker: Rc::default(),
        incidents: BTreeMap::new(),
        workers_started: 0,
        harmed: BTreeSet::new(),
        replaced: BTreeSet::new(),
        was_overwhelmed: false,
        scheduler_faults: 0,
        view: None,
        events: Vec::new(),
        faults: Vec::new(),
    };
    run.start(Role::Scheduler);
    (0..run.plan.servers).for_each(|_| run.start(Role::Server));
    (0..run.plan.workers).for_each(|_| run.start(Role::Worker));
    run.go();
    run.judge()
}

/// Whether a member's error is about the job, and not about a fault that it has found in itself.
fn is_verdict(error: &str) -> bool {
    error.starts_with("the job lost") || error.starts_with("the job has had")
}

impl Run {
    fn start(&mut self, role: Role) {
        if role == Role::Worker && self.workers_started == WORKERS {
            return;
        }
        let settings = self.plan.settings(role, self.cluster.nodes.len() as u32);
        let launch = Launch {
            settings,
            host: self.random.usize(..self.plan.hosts),
            is_extended: true,
            flaw: self.flaw,
        };
        let leaves_early = self.plan.min_workers.is_some() && self.random.u8(..8) == 0;
        let last_step = if leaves_early { self.random.u64(..self.plan.steps) } else { self.plan.steps };
        self.cluster.start(launch, |engine| {
            Trainer::new(engine, self.plan.clone(), self.checker.clone(), self.workers_started, last_step)
        });
        self.workers_started += usize::from(role == Role::Worker);
    }

    /// Short delays are as likely as long ones.
    fn schedule(&mut self, longest: u64, incident: Incident) {
        let longest = longest >> (2 * self.random.u32(..4));
        self.incidents
            .insert((self.cluster.now() + self.random.u64(..=longest), self.random.u64(..)), incident);
    }

    fn go(&mut self) {
        for _ in 0..MOST_EVENTS {
            let next = self.incidents.first_key_value().map(|(&(time, _), _)| time);
            if self.cluster.step(next.unwrap_or(u64::MAX)) {
                self.observe();
                continue;
            }
            let Some(((time, _), incident)) = self.incidents.pop_first() else { return };
            self.cluster.world.borrow_mut().now = time;
            match incident {
                Incident::Start(_) | Incident::Fault if self.is_over() => {}
                Incident::Start(role) => self.start(role),
                Incident::Fault => self.strike(),
                Incident::Thaw(place) => self.cluster.thaw(place),
                Incident::Heal(from, to) => self.cluster.world.borrow_mut().unblock(from, to),
            }
        }
        let violation = format!("the job is in a livelock at {}", self.cluster.now());
        self.checker.borrow_mut().violations.push(violation);
    }

    fn is_over(&self) -> bool {
        self.cluster.nodes[0].machine().outcome().is_some() && !self.cluster.nodes[0].is_killed()
    }

    fn observe(&mut self) {
        let Some(place) = self.cluster.last_turn.take() else { return };
        let node = &self.cluster.nodes[place];
        if let Some(id) = node.id.filter(|_| node.role == Role::Server) {
            let copies = node.machine().status().copies;
            copies
                .iter()
                .filter(|copy| copy.is_owner)
                .for_each(|copy| self.checker.borrow_mut().check_owner(id, copy));
        }
        let known = self.view.as_ref().map_or(0, |view| view.epoch);
        let Some(view) = node.machine().view().filter(|view| place == 0 && view.epoch > known).cloned()
        else {
            return;
        };
        if known == 0 {
            self.schedule(400_000 * self.plan.steps, Incident::Fault);
        }
        for event in view.history.iter().filter(|event| event.epoch > known) {
            self.events.push(event.kind);
            if event.kind == EventKind::Lost {
                self.note_loss(event.node, &event.detail);
            }
        }
        self.view = Some(view);
        self.was_overwhelmed |= !self.keeps_every_shard(&[]);
    }

    /// A node's incarnation is its place.
    fn note_loss(&mut self, id: NodeId, cause: &str) {
        let place = id.incarnation() as usize;
        // A member may have waited in vain for a scheduler, or have heard from an earlier one that the job was over.
        let outcome = self.cluster.nodes[place].machine().outcome().filter(|_| self.harmed.contains(&0));
        let has_left =
            outcome.is_some_and(|outcome| outcome.err().is_none_or(|error| is_verdict(&error.to_string())));
        // A late worker goes with the last of those, and a broken link may cost either of its ends.
        let harmed = || self.harmed.iter().filter_map(|&place| self.cluster.nodes[place].id);
        if cause.contains("were to set the job up")
            || harmed().any(|other| cause.contains(&format!("link with {other} ")))
        {
            self.harmed.insert(place);
        }
        if !self.harmed.contains(&place) && !has_left {
            self.checker.borrow_mut().violations.push(format!("{id} was healthy, but was lost: {cause}"));
        }
        self.replace(place);
    }

    fn replace(&mut self, place: usize) {
        if place == 0 || (self.replaced.insert(place) && self.random.u8(..8) > 0) {
            self.schedule(TIMEOUT / 2, Incident::Start(self.cluster.nodes[place].role));
        }
    }

    /// Whether the job should survive the loss of these nodes, on top of those that are harmed already.
    fn can_lose(&self, places: &[usize]) -> bool {
        let is_worker = |&place: &usize| self.cluster.nodes[place].role == Role::Worker;
        self.keeps_every_shard(places) && (self.plan.min_workers.is_some() || !places.iter().any(is_worker))
    }

    fn keeps_every_shard(&self, lost: &[usize]) -> bool {
        let is_safe =
            |id: NodeId| !self.harmed.iter().chain(lost).any(|&place| place == id.incarnation() as usize);
        let shards = self.view.iter().flat_map(|view| &view.shards);
        shards.into_iter().all(|shard| shard.copies.iter().any(|copy| copy.is_built && is_safe(copy.server)))
    }

    fn strike(&mut self) {
        let nodes = &self.cluster.nodes;
        let living: Vec<usize> =
            (0..nodes.len()).filter(|&place| nodes[place].is_healthy() && !nodes[place].has_ended).collect();
        let Some((victim, other)) = self.random.choice(&living).zip(self.random.choice(&living)) else {
            return;
        };
        let (victim, other) = (*victim, *other);
        let role = nodes[victim].role;
        // Now and then a fault is more than the job can survive.
        let is_allowed = self.can_lose(&[victim]) || self.random.u8(..20) == 0;
        let fault = match self.random.u8(..10) {
            0..4 if is_allowed => {
                self.cluster.kill(victim);
                self.replace(victim);
                "kill"
            }
            4..6 if is_allowed => {
                self.cluster.nodes[victim].is_frozen = true;
                let longest = if victim == 0 { 3 * TIMEOUT / 2 } else { 4 * TIMEOUT };
                self.incidents.insert(
                    (self.cluster.now() + self.random.u64(..longest), self.random.u64(..)),
                    Incident::Thaw(victim),
                );
                "freeze"
            }
            6..8 if is_allowed
                && victim != other
                && (self.can_lose(&[victim, other])
                    || role == Role::Server && other != 0 && nodes[other].role == Role::Worker) =>
            {
                let (from, to) = if self.random.bool() { (victim, other) } else { (other, victim) };
                self.cluster.world.borrow_mut().block(from, to);
                self.harmed.insert(other);
                self.incidents.insert(
                    (self.cluster.now() + self.random.u64(..5 * TIMEOUT), self.random.u64(..)),
                    Incident::Heal(from, to),
                );
                "partition"
            }
            8 if role == Role::Server && nodes[victim].id.is_some() => {
                self.cluster.drain(nodes[victim].id.unwrap());
                "drain"
            }
            9 => {
                self.start(Role::Server);
                "join"
            }
            _ => return self.schedule(100_000, Incident::Fault),
        };
        if !["drain", "join"].contains(&fault) {
            self.harmed.insert(victim);
            self.scheduler_faults += usize::from(victim == 0);
        }
        self.was_overwhelmed |= !self.keeps_every_shard(&[]);
        self.faults.push(format!("{fault} {role} {victim} ({other}) at {}", self.cluster.now()));
        if self.faults.len() < self.plan.faults {
            self.schedule(TIMEOUT, Incident::Fault);
        }
    }

    /// Whether a job may fail in this way, given what has been done to it.
    fn is_justified(&self, failure: &str) -> bool {
        let is_harmed = |role| self.harmed.iter().any(|&place| self.cluster.nodes[place].role == role);
        let has_missed_scheduler = failure.contains("did not fill") || failure.contains("has not come back");
        let has_lost_worker =
            failure.contains("KVSCOPE_MIN_WORKERS") || failure.starts_with("the job lost worker");
        (failure.contains("the last copy of shard") && self.was_overwhelmed)
            || (has_missed_scheduler && self.scheduler_faults > 1)
            || (has_lost_worker && is_harmed(Role::Worker))
    }

    fn judge(self) -> Verdict {
        let Checker { mut violations, values_checked, .. } = self.checker.take();
        let nodes = || self.cluster.nodes.iter().enumerate().filter(|(_, node)| !node.is_killed());
        violations.extend(
            nodes()
                .filter(|(_, node)| !node.has_ended)
                .map(|(place, node)| format!("{} {place} hangs", node.role)),
        );
        let is_unharmed_member =
            |place: usize| !self.harmed.contains(&place) && self.cluster.nodes[place].id.is_some();
        let unfinished = nodes().find(|&(place, node)| {
            is_unharmed_member(place) && node.script().is_some_and(|trainer| !trainer.has_finished)
        });
        let outcome = self.cluster.nodes[0].machine().outcome();
        let failure = outcome.and_then(Result::err).map(|error| error.to_string());
        match (&failure, unfinished) {
            // The scheduler was restarted when the job had ended.
            (Some(failure), None) if failure.contains("did not fill") => {}
            (Some(failure), _) if !self.is_justified(failure) => {
                violations.push(format!("the job failed: {failure}"))
            }
            (None, Some((place, node))) => {
                violations.push(format!("worker {place} did not finish: {:?}", node.outcome()))
            }
            _ => {}
        }
        let mut account = self.faults;
        let describe = |(place, node): (usize, &Node<Trainer>)| {
            let Status { open_rounds, copies, .. } = node.machine().status();
            format!(
                "{place}: {:?} {:?} {open_rounds:?} {copies:?}",
                node.id.map(|id| id.to_string()),
                node.outcome()
            )
        };
        account.extend(nodes().map(describe));
        account.extend(
            self.view
                .iter()
                .flat_map(|view| &view.history)
                .map(|event| format!("epoch {}: {event}", event.epoch)),
        );
        account.push(format!("{:?}", self.plan));
        Verdict { violations, failure, values_checked, account, events: self.events }
    }
}

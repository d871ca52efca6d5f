//! What the `supervisor` does about the lost nodes of a job that has replicas or a minimum of workers: which
//! losses the job survives, which nodes are started again, and which are not worth waiting for at its end.
//!
//! Whether the job can go on is the scheduler's decision, which it gives by its own exit.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use kvscope::internal::{Census, Environment, Observer};

use super::exit::NodeExit;
use super::job::{NodeName, Resilience};
use super::node::SupervisedNode;
use crate::console::warn;

/// A node that exits by itself may only be reporting that the job has failed. The scheduler has this long
/// to say so, before the node counts as lost.
const VERDICT_DELAY: Duration = Duration::from_millis(500);
/// A scheduler is not restarted once this many in a row have each died within [`SHORT_LIFE`].
const MAX_SHORT_LIVES: u32 = 5;
const SHORT_LIFE: Duration = Duration::from_secs(2);
/// How long any node may take to exit once the job has finished, whatever state it seems to be in.
const LAST_MOMENTS: Duration = Duration::from_secs(2);
/// How long a host may then be silent.
const MAX_SILENCE: Duration = Duration::from_secs(10);

pub struct ReplacementPolicy {
    limits: Resilience,
    scheduler: SocketAddr,
    /// The scheduler's own settings, which hold the keys to it.
    env: Environment,
    started: Instant,
    replaced: u32,
    short_lives: u32,
    /// The nodes that have ended badly, and when each is to count as lost.
    suspects: Vec<(usize, Instant)>,
    /// A line for each loss.
    losses: Vec<String>,
    last_lost_worker: Option<usize>,
    /// Whether that one had outlived all the others.
    has_lost_last_worker: bool,
    finished: Option<Instant>,
}

fn scheduler(nodes: &[SupervisedNode]) -> &SupervisedNode {
    &nodes[0]
}

fn workers(nodes: &[SupervisedNode]) -> impl Iterator<Item = &SupervisedNode> {
    nodes.iter().filter(|node| node.is_worker())
}

fn finished_workers(nodes: &[SupervisedNode]) -> usize {
    workers(nodes).filter(|worker| worker.has_succeeded()).count()
}

impl ReplacementPolicy {
    pub fn new(limits: Resilience, scheduler: SocketAddr, env: Environment) -> Self {
        Self {
            limits,
            scheduler,
            env,
            started: Instant::now(),
            replaced: 0,
            short_lives: 0,
            suspects: Vec::new(),
            losses: Vec::new(),
            last_lost_worker: None,
            has_lost_last_worker: false,
            finished: None,
        }
    }

    /// Whether the job may go on without this server or worker.
    pub fn can_spare(&self, node: &SupervisedNode) -> bool {
        !node.is_worker() || self.limits.min_workers.is_some()
    }

    /// Takes charge of a node that has ended badly, unless that fails the job.
    pub fn accept(&mut self, nodes: &[SupervisedNode], at: usize) -> bool {
        let node = &nodes[at];
        let is_survivable = match (node.name, node.code()) {
            (NodeName::Scheduler, None) => !self.is_crash_loop(node),
            // A restarted one that gives up after the job's end has only missed that end.
            (NodeName::Scheduler, Some(_)) => return self.finished.is_some(),
            _ if node.predecessors == 0 && matches!(node.exit, Some(NodeExit::NotStarted(_))) => false,
            _ => self.can_spare(node),
        };
        if is_survivable {
            // A shell gives 128 and more for a program that was killed.
            let delay =
                if node.code().is_some_and(|code| code < 128) { VERDICT_DELAY } else { Duration::ZERO };
            self.suspects.push((at, Instant::now() + delay));
        }
        is_survivable
    }

    fn is_crash_loop(&mut self, scheduler: &SupervisedNode) -> bool {
        self.short_lives = if scheduler.started.elapsed() < SHORT_LIFE { self.short_lives + 1 } else { 0 };
        let is_loop = self.short_lives >= MAX_SHORT_LIVES;
        if is_loop {
            warn(format!("{MAX_SHORT_LIVES} schedulers in a row have died within {SHORT_LIFE:?}; giving up"));
        }
        is_loop
    }

    /// Deals with the losses that are now certain. Returns a node whose loss fails the job after all.
    pub fn advance(&mut self, nodes: &mut [SupervisedNode]) -> Option<usize> {
        if self.finished.is_none() && self.has_finished(nodes) {
            self.finished = Some(Instant::now());
        }
        while let Some(due) = self.suspects.iter().position(|&(_, time)| time <= Instant::now()) {
            let (at, _) = self.suspects.remove(due);
            if self.has_given_up_on_scheduler(nodes, at) {
                warn("the scheduler is frozen, and the other nodes have given up on it");
                return Some(at);
            }
            if let Err(error) = self.replace(nodes, at) {
                if nodes[at].name == NodeName::Scheduler {
                    return Some(at);
                }
                warn(error);
            }
            if nodes[at].exit.is_some() && self.can_never_begin(nodes, at) {
                return Some(at);
            }
        }
        let has_no_workers = self.suspects.is_empty() && workers(nodes).all(|worker| worker.exit.is_some());
        self.last_lost_worker.filter(|_| has_no_workers && finished_workers(nodes) == 0)
    }

    /// A frozen scheduler gives no verdict, and lets no replacement in.
    fn has_given_up_on_scheduler(&self, nodes: &mut [SupervisedNode], at: usize) -> bool {
        if nodes[at].code() != Some(1) || workers(nodes).all(SupervisedNode::has_succeeded) {
            return false;
        }
        nodes[0].inspect(self.scheduler.port());
        scheduler(nodes).condition.is_frozen
    }

    fn census(&self) -> Option<Census> {
        Observer::census(&self.scheduler.to_string(), &self.env)
    }

    /// Whether the job is still to fill, and cannot without this node.
    fn can_never_begin(&self, nodes: &[SupervisedNode], lost: usize) -> bool {
        let running = workers(nodes).filter(|worker| worker.exit.is_none()).count();
        let is_needed = !nodes[lost].is_worker() || running < self.least_workers(nodes);
        // A restarted scheduler knows of no job at first.
        is_needed && scheduler(nodes).predecessors == 0 && self.census().is_some_and(|job| !job.has_begun)
    }

    /// A scheduler that was lost as the workers left has a successor that nobody will join.
    fn has_finished(&self, nodes: &[SupervisedNode]) -> bool {
        let scheduler = scheduler(nodes);
        let was_lost = scheduler.predecessors > 0 || (scheduler.exit.is_some() && scheduler.code().is_none());
        let have_left = workers(nodes).all(|worker| worker.exit.is_some() || worker.is_joining());
        // A replacement in a container of its own seems to be joining for ever.
        let has_workers = || self.census().is_some_and(|job| job.busy_workers > 0);
        scheduler.has_succeeded()
            || (was_lost && have_left && self.has_enough_finished(nodes) && !has_workers())
    }

    fn has_enough_finished(&self, nodes: &[SupervisedNode]) -> bool {
        finished_workers(nodes) >= self.least_workers(nodes)
    }

    fn least_workers(&self, nodes: &[SupervisedNode]) -> usize {
        self.limits.min_workers.map_or(workers(nodes).count(), usize::from)
    }

    fn replace(&mut self, nodes: &mut [SupervisedNode], at: usize) -> kvscope::Result<()> {
        let have_left = workers(nodes).all(|worker| worker.exit.is_some());
        // A worker may have had work left that those which finished had not.
        let is_needless = have_left && finished_workers(nodes) > 0 && !nodes[at].is_worker();
        let node = &mut nodes[at];
        node.clear();
        if node.is_worker() {
            self.last_lost_worker = Some(at);
            self.has_lost_last_worker = have_left;
        }
        let (is_restarted, action) = if self.finished.is_some() || is_needless {
            (false, "the job is ending".to_owned())
        } else if node.name == NodeName::Scheduler {
            (true, "restarting it".to_owned())
        } else if self.limits.replacements == 0 {
            (false, "not replacing it".to_owned())
        } else if self.replaced == self.limits.replacements {
            (false, "no replacements are left".to_owned())
        } else if !node.can_restart() {
            (false, "only --launcher ssh can start another agent".to_owned())
        } else {
            self.replaced += 1;
            (true, format!("replacing it ({} of {})", self.replaced, self.limits.replacements))
        };
        let loss = self.record(node, if is_restarted { "replaced" } else { "not replaced" });
        warn(format!("lost {loss}; {action}"));
        if is_restarted { node.restart() } else { Ok(()) }
    }

    /// Adds a loss to the list, and returns the node and the cause.
    fn record(&mut self, node: &SupervisedNode, outcome: &str) -> String {
        let cause = match &node.exit {
            Some(exit) => exit.to_string(),
            None if node.condition.is_frozen => "it was frozen".to_owned(),
            None => "its host was silent".to_owned(),
        };
        let loss = format!("{} ({cause})", node.place());
        let seconds = self.started.elapsed().as_secs_f64();
        self.losses.push(format!("{loss} after {seconds:.1} s, {outcome}"));
        loss
    }

    pub fn is_finished(&self) -> bool {
        self.finished.is_some()
    }

    /// Whether a node that has ended may yet be started again.
    pub fn is_deciding(&self) -> bool {
        !self.suspects.is_empty()
    }

    /// Whether [`Self::is_leftover`] needs to know the node's condition.
    pub fn watches(&self, node: &SupervisedNode) -> bool {
        node.exit.is_none() && (self.is_finished() || node.is_joining())
    }

    /// Whether a node of a finished job would never exit. Any other may still have work of its own to do.
    pub fn is_leftover(&self, nodes: &[SupervisedNode], node: &SupervisedNode) -> bool {
        let waits_for_workers = !node.is_worker() && !scheduler(nodes).has_succeeded();
        node.exit.is_none()
            && self.finished.is_some_and(|time| time.elapsed() > LAST_MOMENTS)
            && (waits_for_workers || node.is_joining() || is_unresponsive(node, MAX_SILENCE))
    }

    /// The lost worker to blame, if too few finished or it was the last, and the scheduler has not approved of that.
    pub fn shortfall(&self, nodes: &[SupervisedNode]) -> Option<usize> {
        let is_approved = self.is_finished() && finished_workers(nodes) > 0;
        let is_gone = |at: usize| nodes[at].exit.is_some() && !nodes[at].has_succeeded();
        self.last_lost_worker.filter(|&at| {
            !is_approved && (!self.has_enough_finished(nodes) || self.has_lost_last_worker && is_gone(at))
        })
    }

    /// Completes the list of losses when the job is over, and returns it.
    pub fn into_losses(mut self, nodes: &[SupervisedNode]) -> Vec<String> {
        for (at, _) in std::mem::take(&mut self.suspects) {
            if nodes[at].code() != Some(1) {
                self.record(&nodes[at], "not replaced");
            }
        }
        for node in nodes.iter().filter(|node| node.exit.is_none()) {
            if is_unresponsive(node, LAST_MOMENTS) {
                self.record(node, "ended with the job");
            } else if node.is_joining() && self.is_finished() {
                warn(format!("the job finished before the new {} joined it", node.place()));
            }
        }
        self.losses
    }
}

fn is_unresponsive(node: &SupervisedNode, patience: Duration) -> bool {
    node.condition.is_frozen || node.silence() > patience
}

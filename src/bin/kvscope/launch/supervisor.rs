//! Watches a job's nodes, and ends them all when the job fails or the launcher is told to stop. In a job that
//! survives losses, it first offers each `node` that has ended badly to `replacement`.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGCHLD, SIGINT, SIGKILL, SIGTERM};
use signal_hook::low_level::signal_name;

use super::agent::connection::AgentConnection;
use super::job::{JobSpec, NodeName};
use super::node::SupervisedNode;
use super::process::{self, ProcessGroup};
use super::replacement::ReplacementPolicy;
use super::variables;
use crate::console::warn;
use crate::signals::{Signals, WARNINGS};

/// How long the other nodes get to report a failure and exit, and then to obey a signal.
pub const GRACE: Duration = Duration::from_secs(2);
/// How long the servers and the scheduler may outlive the last worker.
pub const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the agents may all be silent while they hand over their last lines and their traces.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// How soon a stop that takes time is explained. The scheduler has as long to notice that the workers have gone.
const MOMENT: Duration = Duration::from_millis(500);
/// How often to look at what gives no signal when it changes.
const POLL_PERIOD: Duration = Duration::from_millis(100);
/// What to say when the scheduler has outlived the workers.
pub const UNENDED_JOB: &str =
    "the workers have exited without ending their job; did they create a distributed store?";

/// The running job. Dropping it stops every process.
pub struct Supervisor<'a> {
    job: &'a JobSpec,
    /// The scheduler is the first.
    nodes: Vec<SupervisedNode>,
    /// The programs that run the agents: ssh, mpirun or srun.
    spawners: Vec<ProcessGroup>,
    signals: &'a Signals,
    scheduler_port: u16,
    /// Present while the job runs, if it survives losses.
    policy: Option<ReplacementPolicy>,
    /// The nodes that have failed, in order.
    failures: Vec<usize>,
    /// The first request to stop.
    interruption: Option<i32>,
    /// Whether a Ctrl-C has followed it.
    is_hurried: bool,
    is_warned: bool,
    inspected: Instant,
}

/// How a job ended.
pub enum JobOutcome {
    Succeeded,
    /// With this exit status.
    Failed(u8),
    /// By this signal.
    Interrupted(i32),
}

impl<'a> Supervisor<'a> {
    pub fn new(job: &'a JobSpec, signals: &'a Signals) -> Self {
        process::adopt_orphans();
        Self {
            job,
            nodes: Vec::new(),
            spawners: Vec::new(),
            signals,
            scheduler_port: 0,
            policy: None,
            failures: Vec::new(),
            interruption: None,
            is_hurried: false,
            is_warned: false,
            inspected: Instant::now(),
        }
    }

    /// Takes charge of a node. The scheduler must come first.
    pub fn add(&mut self, node: SupervisedNode) {
        self.nodes.push(node);
    }

    /// Takes charge of a program that runs agents, and returns its index in [`Self::spawners`].
    pub fn add_spawner(&mut self, spawner: ProcessGroup) -> usize {
        self.spawners.push(spawner);
        self.spawners.len() - 1
    }

    pub fn spawners(&self) -> &[ProcessGroup] {
        &self.spawners
    }

    /// Waits for the job to end.
    pub fn wait(mut self, scheduler: SocketAddr) -> JobOutcome {
        // If we die now, the agents notice and the spawners follow them. One that was signalled would
        // kill its agents before they had tidied up.
        self.spawners.iter_mut().for_each(ProcessGroup::release);
        self.scheduler_port = scheduler.port();
        let env = variables::environment(&self.job.variables);
        self.policy = self.job.resilience.map(|limits| ReplacementPolicy::new(limits, scheduler, env));
        self.wait_for_verdict();
        if self.interruption.is_some() && !self.job.grace_period.is_zero() {
            self.let_workers_save();
        }
        let failure = self.root_failure().and_then(SupervisedNode::failure);
        let policy = self.policy.take();
        if !self.is_aborting()
            && !self.has_ended()
            && !policy.as_ref().is_some_and(ReplacementPolicy::is_finished)
        {
            warn(UNENDED_JOB);
        }
        let is_needed = |node| policy.as_ref().is_none_or(|policy| !policy.can_spare(node));
        let needed: Vec<bool> = self.nodes.iter().map(is_needed).collect();
        let losses = policy.map(|policy| policy.into_losses(&self.nodes)).unwrap_or_default();
        self.stop_nodes();
        let failure = match self.lost_hosts(&needed) {
            // The nodes that failed had only noticed the silence.
            Some(lost_hosts) if failure.is_some() => {
                Some((format!("the job failed because the launcher lost contact with {lost_hosts}"), 1))
            }
            _ => failure,
        };
        self.end_processes();
        list_losses(&losses, self.interruption.is_none() && failure.is_none());
        match (self.interruption, failure) {
            (Some(signal), _) => JobOutcome::Interrupted(signal),
            (None, Some((message, status))) => {
                warn(message);
                JobOutcome::Failed(status)
            }
            (None, None) => JobOutcome::Succeeded,
        }
    }

    /// Waits until the job has finished, has failed or is interrupted.
    fn wait_for_verdict(&mut self) {
        self.wait_until(Duration::MAX, |job| {
            let is_deciding = job.policy.as_ref().is_some_and(ReplacementPolicy::is_deciding);
            job.is_aborting() || (!is_deciding && job.workers().all(|worker| job.is_over(worker)))
        });
        self.wait_until(SHUTDOWN_TIMEOUT, |job| {
            job.is_aborting() || job.nodes.iter().all(|node| job.is_over(node))
        });
        if !self.is_aborting() {
            self.failures.extend(self.policy.as_ref().and_then(|policy| policy.shortfall(&self.nodes)));
        }
        let is_settled =
            |job: &Self| job.failures.is_empty() || job.interruption.is_some() || job.has_ended();
        self.wait_until(GRACE, is_settled);
        // A worker that has saved may exit with an error, to have the job queued again, while others still save.
        if self.is_warned || self.agents().any(AgentConnection::is_warned) {
            self.wait_until(self.job.grace_period.saturating_sub(GRACE), |job| {
                is_settled(job) || job.workers().all(|worker| worker.exit.is_some())
            });
        }
    }

    /// Passes the request to stop on to the workers alone, and gives them the grace period to exit.
    fn let_workers_save(&mut self) {
        let Some(signal) = self.interruption else { return };
        let grace_period = self.job.grace_period;
        self.nodes.iter_mut().for_each(SupervisedNode::cancel_login);
        self.workers().for_each(|worker| worker.signal(signal));
        let has_no_scheduler = |job: &Self| job.nodes[0].exit.is_some();
        let have_left = |job: &Self| {
            let has_left = |worker: &SupervisedNode| {
                worker.exit.is_some() && (worker.condition.is_gone || has_no_scheduler(job))
            };
            job.is_hurried || job.workers().all(has_left)
        };
        if !self.wait_until(MOMENT.min(grace_period), have_left) {
            let name = signal_name(signal).unwrap_or_default();
            warn(format!("got {name}; the workers have {grace_period:?} to exit, or until Ctrl-C"));
            if !self.wait_until(grace_period.saturating_sub(MOMENT), have_left) {
                warn("the grace period is over");
            }
        }
        if self.is_hurried || !have_left(self) {
            self.workers().for_each(|worker| worker.signal(SIGKILL));
        } else if self.wait_until(MOMENT, has_no_scheduler) {
            // The servers are finishing their traces.
            self.wait_until(GRACE, |job| job.is_hurried || job.has_ended());
        }
    }

    fn is_aborting(&self) -> bool {
        !self.failures.is_empty() || self.interruption.is_some()
    }

    fn has_ended(&self) -> bool {
        self.nodes.iter().all(|node| node.exit.is_some())
    }

    /// Whether the node has ended, or never will by itself.
    fn is_over(&self, node: &SupervisedNode) -> bool {
        node.exit.is_some()
            || self.policy.as_ref().is_some_and(|policy| policy.is_leftover(&self.nodes, node))
    }

    fn workers(&self) -> impl Iterator<Item = &SupervisedNode> {
        self.nodes.iter().filter(|node| node.is_worker())
    }

    fn agents(&self) -> impl Iterator<Item = &AgentConnection> {
        self.nodes.iter().filter_map(SupervisedNode::agent)
    }

    fn root_failure(&self) -> Option<&SupervisedNode> {
        self.failures.iter().map(|&at| &self.nodes[at]).min_by_key(|node| blame_order(node.name, node.code()))
    }

    /// Waits until `done` holds or `limit` passes, and says which.
    fn wait_until(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let started = Instant::now();
        loop {
            self.notice_exits();
            self.inspect_nodes();
            if done(self) {
                return true;
            }
            let Some(left) = limit.checked_sub(started.elapsed()) else { return false };
            let is_polling = self.policy.is_some() || self.interruption.is_some();
            match self.signals.next(if is_polling { left.min(POLL_PERIOD) } else { left }) {
                Some(SIGCHLD) | None => {}
                Some(signal) if WARNINGS.contains(&signal) => {
                    self.is_warned = true;
                    self.workers().for_each(|worker| worker.signal(signal));
                }
                Some(signal) if self.interruption.is_none() => self.interruption = Some(signal),
                // Other signals may come twice: once for every process of the job, and once from our parent.
                Some(signal) => self.is_hurried |= signal == SIGINT,
            }
        }
    }

    fn notice_exits(&mut self) {
        for at in 0..self.nodes.len() {
            let node = &mut self.nodes[at];
            if node.notice_exit(&mut self.spawners, self.signals) && !node.has_succeeded() {
                let policy = self.policy.as_mut().filter(|_| self.interruption.is_none());
                if !policy.is_some_and(|policy| policy.accept(&self.nodes, at)) {
                    self.failures.push(at);
                }
            }
        }
        if !self.is_aborting()
            && let Some(policy) = &mut self.policy
        {
            self.failures.extend(policy.advance(&mut self.nodes));
        }
    }

    /// Looks at the processes of the nodes whose exit statuses do not say enough.
    fn inspect_nodes(&mut self) {
        if self.inspected.elapsed() < POLL_PERIOD {
            return;
        }
        for node in &mut self.nodes {
            let may_be_saving = self.interruption.is_some()
                && node.is_worker()
                && node.exit.is_some()
                && !node.condition.is_gone;
            if may_be_saving || self.policy.as_ref().is_some_and(|policy| policy.watches(node)) {
                node.inspect(self.scheduler_port);
            }
        }
        self.inspected = Instant::now();
    }

    /// Asks every node to stop, and kills those that do not.
    fn stop_nodes(&mut self) {
        self.nodes.iter_mut().for_each(SupervisedNode::cancel_login);
        self.nodes
            .iter()
            .filter(|node| node.exit.is_none())
            .filter_map(SupervisedNode::agent)
            .for_each(AgentConnection::ping);
        for node in &self.nodes {
            let is_ours =
                node.name == NodeName::Scheduler || (!node.is_worker() && self.job.server_line.is_none());
            // Ours would take the request for a warning, and serve on.
            let is_deaf = (is_ours && node.exit.is_none()) || node.condition.is_frozen;
            node.signal(if is_deaf { SIGKILL } else { self.interruption.unwrap_or(SIGTERM) });
        }
        self.wait_until(GRACE, |job| job.is_hurried || job.has_ended());
        self.nodes.iter().for_each(|node| node.signal(SIGKILL));
        self.drain_agents();
    }

    fn end_processes(&mut self) {
        let nodes = self.nodes.drain(..).flat_map(SupervisedNode::into_local_processes);
        process::end_all(nodes.chain(self.spawners.drain(..)), GRACE);
    }

    /// The hosts of the `needed` nodes whose agents did not answer while the job was stopped, as in
    /// `node2 (worker1, server0)`.
    fn lost_hosts(&self, needed: &[bool]) -> Option<String> {
        let mut hosts = BTreeMap::<&str, Vec<String>>::new();
        for (node, &is_needed) in self.nodes.iter().zip(needed) {
            if let Some(agent) = node.agent().filter(|agent| is_needed && agent.silence().is_some()) {
                hosts.entry(&agent.host).or_default().push(node.name.to_string());
            }
        }
        let described = hosts.into_iter().map(|(host, nodes)| format!("{host} ({})", nodes.join(", ")));
        described.reduce(|earlier, next| format!("{earlier} and {next}"))
    }

    /// Waits while the agents hand over what they hold, unless the user interrupts that, and then for
    /// the spawners, which have their own tidying up to do.
    fn drain_agents(&mut self) {
        let earlier = self.interruption.take();
        let received = |job: &Self| job.agents().map(AgentConnection::received).sum::<u64>();
        let is_spent = |agent: &AgentConnection| agent.is_closed() || agent.silence() > Some(DRAIN_TIMEOUT);
        let done = |job: &Self| job.interruption.is_some() || job.agents().all(is_spent);
        let mut count = received(self);
        let mut heard = Instant::now();
        while !self.wait_until(DRAIN_TIMEOUT / 10, done) && heard.elapsed() < DRAIN_TIMEOUT {
            if received(self) > count {
                (count, heard) = (received(self), Instant::now());
            }
        }
        for node in &self.nodes {
            if let Some(agent) = node.agent().filter(|agent| !agent.is_closed()) {
                warn(format!("gave up waiting for {} on {}", node.name, agent.host));
            }
        }
        let spawners_ended = |job: &Self| job.spawners.iter().all(|spawner| spawner.status().is_some());
        if self.agents().next().is_none() || !self.wait_until(GRACE, spawners_ended) {
            self.spawners.iter().for_each(ProcessGroup::terminate);
            self.wait_until(2 * GRACE, spawners_ended);
        }
        self.interruption = earlier.or(self.interruption);
    }
}

impl Drop for Supervisor<'_> {
    fn drop(&mut self) {
        self.stop_nodes();
        self.end_processes();
    }
}

/// The first failure with the least of these is the cause. Other nodes can exit on seeing a node's sockets close
/// before that node has itself finished dying, so one that only reports another's loss comes last.
pub fn blame_order(node: NodeName, code: Option<i32>) -> impl Ord {
    let may_be_a_report = code == Some(1);
    (may_be_a_report, may_be_a_report && !node.is_worker())
}

pub fn list_losses(losses: &[String], has_finished: bool) {
    let count = match losses.len() {
        0 => return,
        1 => "1 node".to_owned(),
        count => format!("{count} nodes"),
    };
    warn(if has_finished {
        format!("the job finished, but lost {count}:")
    } else {
        format!("the job lost {count}:")
    });
    losses.iter().for_each(|loss| warn(format!("  {loss}")));
}

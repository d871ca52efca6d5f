//! Watches a job's nodes, each a local `process` or behind an `agent`, and ends them all when one fails or
//! the launcher is told to stop.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use kvscope::Result;
use signal_hook::consts::{SIGCHLD, SIGKILL, SIGTERM};

use super::agent::connection::{AgentConnection, NodeExit};
use super::job::NodeName;
use super::process::{self, ProcessGroup};
use super::signals::Signals;
use crate::console::warn;

/// How long the other nodes get to report a failure and exit, and then to obey a signal.
const GRACE: Duration = Duration::from_secs(2);
/// How long the servers and the scheduler may outlive the last worker.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the agents may all be silent while they hand over their last lines and their traces.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

enum NodeHandle {
    Local(ProcessGroup),
    Remote(AgentConnection),
}

struct SupervisedNode {
    name: NodeName,
    handle: NodeHandle,
    exit: Option<NodeExit>,
}

impl SupervisedNode {
    fn is_worker(&self) -> bool {
        matches!(self.name, NodeName::Worker(_))
    }

    fn agent(&self) -> Option<&AgentConnection> {
        match &self.handle {
            NodeHandle::Local(_) => None,
            NodeHandle::Remote(agent) => Some(agent),
        }
    }

    fn signal(&self, signal: i32) {
        match &self.handle {
            NodeHandle::Local(process) => process.signal(signal),
            NodeHandle::Remote(agent) => agent.signal(signal),
        }
    }

    fn status(&self) -> Option<ExitStatus> {
        self.exit.as_ref()?.as_ref().ok().copied()
    }

    /// What to say of its failure, and the status to exit with.
    fn failure(&self) -> Option<(String, u8)> {
        let host = self.agent().map(|agent| format!(" on {}", agent.host)).unwrap_or_default();
        let cause = self.exit.as_ref()?.as_ref().map_or_else(String::clone, ExitStatus::to_string);
        let code =
            self.status().and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)));
        Some((format!("{} failed{host} ({cause})", self.name), code.unwrap_or(1) as u8))
    }
}

/// The running job. Dropping it stops every process.
pub struct Supervisor<'a> {
    nodes: Vec<SupervisedNode>,
    /// The programs that run the agents: ssh, mpirun or srun.
    spawners: Vec<ProcessGroup>,
    signals: &'a Signals,
    /// The nodes that have failed, in order.
    failures: Vec<usize>,
    interruption: Option<i32>,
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
    pub fn new(signals: &'a Signals) -> Self {
        process::adopt_orphans();
        Self { nodes: Vec::new(), spawners: Vec::new(), signals, failures: Vec::new(), interruption: None }
    }

    /// Starts a node on this machine.
    pub fn start(&mut self, node: NodeName, command: Command) -> Result<()> {
        let name = node.to_string();
        let process = ProcessGroup::start_node(&name, command, |stream| process::labelled(&name, stream))?;
        self.nodes.push(SupervisedNode { name: node, handle: NodeHandle::Local(process), exit: None });
        Ok(())
    }

    /// Takes charge of a node that an agent runs.
    pub fn add_remote(&mut self, node: NodeName, agent: AgentConnection) {
        self.nodes.push(SupervisedNode { name: node, handle: NodeHandle::Remote(agent), exit: None });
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
    pub fn wait(mut self) -> JobOutcome {
        // If we die now, the agents notice and the spawners follow them. One that was signalled would
        // kill its agents before they had tidied up.
        self.spawners.iter_mut().for_each(ProcessGroup::release);
        let is_aborting = |job: &Self| !job.failures.is_empty() || job.interruption.is_some();
        self.wait_until(Duration::MAX, |job| {
            is_aborting(job) || job.nodes.iter().all(|node| !node.is_worker() || node.exit.is_some())
        });
        self.wait_until(SHUTDOWN_TIMEOUT, |job| is_aborting(job) || job.has_ended());
        self.wait_until(GRACE, |job| {
            job.failures.is_empty() || job.interruption.is_some() || job.has_ended()
        });
        let failure = self.root_failure().and_then(SupervisedNode::failure);
        if !is_aborting(&self) && !self.has_ended() {
            warn("the workers have exited without ending their job; did they create a distributed store?");
        }
        let failure = match self.stop() {
            // The nodes that failed had only noticed the silence.
            Some(lost_hosts) if failure.is_some() => {
                Some((format!("the job failed because the launcher lost contact with {lost_hosts}"), 1))
            }
            _ => failure,
        };
        match (self.interruption, failure) {
            (Some(signal), _) => JobOutcome::Interrupted(signal),
            (None, Some((message, status))) => {
                warn(message);
                JobOutcome::Failed(status)
            }
            (None, None) => JobOutcome::Succeeded,
        }
    }

    fn has_ended(&self) -> bool {
        self.nodes.iter().all(|node| node.exit.is_some())
    }

    fn agents(&self) -> impl Iterator<Item = &AgentConnection> {
        self.nodes.iter().filter_map(SupervisedNode::agent)
    }

    /// The first failure. Other nodes can exit on seeing a node's sockets close before that node has
    /// itself finished dying, so one that only reports another's loss comes last.
    fn root_failure(&self) -> Option<&SupervisedNode> {
        self.failures.iter().map(|&at| &self.nodes[at]).min_by_key(|node| {
            let may_be_a_report = node.status().is_some_and(|status| status.code() == Some(1));
            (may_be_a_report, may_be_a_report && !node.is_worker())
        })
    }

    /// Waits until `done` holds or `limit` passes, and says which.
    fn wait_until(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let started = Instant::now();
        loop {
            for (at, node) in self.nodes.iter_mut().enumerate().filter(|(_, node)| node.exit.is_none()) {
                node.exit = match &node.handle {
                    NodeHandle::Local(process) => process.status().map(Ok),
                    NodeHandle::Remote(agent) => agent.exit(),
                };
                if node.exit.is_some() && !node.status().is_some_and(|status| status.success()) {
                    self.failures.push(at);
                }
            }
            if done(self) {
                return true;
            }
            match self.signals.next(limit.saturating_sub(started.elapsed())) {
                Some(SIGCHLD) => {}
                Some(signal) => self.interruption = Some(signal),
                None => return false,
            }
        }
    }

    /// Asks every node to stop, and kills those that do not. Returns the [`Self::lost_hosts`].
    fn stop(&mut self) -> Option<String> {
        self.nodes
            .iter()
            .filter(|node| node.exit.is_none())
            .filter_map(SupervisedNode::agent)
            .for_each(AgentConnection::ping);
        self.nodes.iter().for_each(|node| node.signal(self.interruption.unwrap_or(SIGTERM)));
        self.wait_until(GRACE, Self::has_ended);
        self.nodes.iter().for_each(|node| node.signal(SIGKILL));
        self.drain_agents();
        let lost_hosts = self.lost_hosts();
        let nodes = self.nodes.drain(..).filter_map(|node| match node.handle {
            NodeHandle::Local(process) => Some(process),
            NodeHandle::Remote(_) => None,
        });
        process::end_all(nodes.chain(self.spawners.drain(..)), GRACE);
        lost_hosts
    }

    /// The hosts whose agents did not answer while the job was stopped, as in `node2 (worker1, server0)`.
    fn lost_hosts(&self) -> Option<String> {
        let mut hosts = BTreeMap::<&str, Vec<String>>::new();
        for node in &self.nodes {
            if let Some(agent) = node.agent().filter(|agent| agent.is_silent()) {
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
        let done = |job: &Self| job.interruption.is_some() || job.agents().all(AgentConnection::is_closed);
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
            self.spawners.iter().for_each(|spawner| spawner.signal(SIGTERM));
            self.wait_until(2 * GRACE, spawners_ended);
        }
        self.interruption = earlier.or(self.interruption);
    }
}

impl Drop for Supervisor<'_> {
    fn drop(&mut self) {
        self.stop();
    }
}

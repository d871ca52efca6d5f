//! What each node of a job runs, on whichever host. `options` fills it in, and an `agent` gets a copy.

use std::ffi::OsString;
use std::fmt;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use kvscope::{Error, Result};
use serde::{Deserialize, Serialize};

use super::ports::Reservation;
use super::process;
use super::variables::{Variables, is_set_for};
use crate::preemption::{GRACE_VARIABLE, outlasted_signals};
use crate::signals;

/// Tells a node how many have had its place before it.
pub const REPLACEMENT_VARIABLE: &str = "KVSCOPE_REPLACEMENT";

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum NodeName {
    Scheduler,
    Server(u16),
    Worker(u16),
}

impl NodeName {
    pub fn role(self) -> &'static str {
        match self {
            Self::Scheduler => "scheduler",
            Self::Server(_) => "server",
            Self::Worker(_) => "worker",
        }
    }

    /// The variable by which the node asks for its rank, and that rank.
    pub fn rank(self) -> Option<(&'static str, u16)> {
        match self {
            Self::Scheduler => None,
            Self::Server(rank) => Some(("DMLC_SERVER_ID", rank)),
            Self::Worker(rank) => Some(("DMLC_WORKER_ID", rank)),
        }
    }

    pub fn is_worker(self) -> bool {
        matches!(self, Self::Worker(_))
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scheduler => write!(f, "scheduler"),
            Self::Server(rank) => write!(f, "server{rank}"),
            Self::Worker(rank) => write!(f, "worker{rank}"),
        }
    }
}

/// How much a job that survives losses may lose.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Resilience {
    /// Without one, the job needs every worker.
    pub min_workers: Option<u16>,
    /// How many servers and workers may be started again.
    pub replacements: u32,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct JobSpec {
    pub workers: u16,
    pub servers: u16,
    pub worker_command: Vec<OsString>,
    /// A shell command that replaces `kvscope serve` on the servers.
    pub server_line: Option<OsString>,
    pub variables: Variables,
    pub server_variables: Variables,
    pub worker_variables: Variables,
    pub sets_torch_variables: bool,
    /// The scheduler's port, if the user chose one.
    pub port: Option<u16>,
    pub profile_steps: Option<String>,
    /// How many times the job has failed.
    pub restart: u32,
    /// How long the workers have between a request to stop and their end.
    pub grace_period: Duration,
    /// Whether a `server_line` starts with those signals ignored too. Its children would inherit that, so it must be asked for.
    pub shields_server_line: bool,
    /// Absent if any loss ends the job.
    pub resilience: Option<Resilience>,
    pub has_tls: bool,
}

/// The path of the running `kvscope` command.
pub fn own_path() -> Result<PathBuf> {
    std::env::current_exe().map_err(|cause| Error::new(format!("cannot find the kvscope program: {cause}")))
}

impl JobSpec {
    pub fn servers(&self) -> impl Iterator<Item = NodeName> + use<> {
        (0..self.servers).map(NodeName::Server)
    }

    pub fn workers(&self) -> impl Iterator<Item = NodeName> + use<> {
        (0..self.workers).map(NodeName::Worker)
    }

    /// Every node, the scheduler first.
    pub fn nodes(&self) -> impl Iterator<Item = NodeName> + use<> {
        [NodeName::Scheduler].into_iter().chain(self.servers()).chain(self.workers())
    }

    /// The nodes that a cluster runs, numbered as *tasks*. Workers come first, so that a worker's number is
    /// its rank.
    pub fn tasks(&self) -> Vec<NodeName> {
        self.workers().chain(self.servers()).collect()
    }

    /// How many open files are enough for the launcher, mpirun, srun or any node. Nodes inherit the limit,
    /// and some programs are slow or wrong under a huge one, so it is not simply the highest possible.
    pub fn open_files(&self) -> u64 {
        256 + 8 * (u64::from(self.workers) + u64::from(self.servers))
    }

    /// Where the scheduler listens, given a port that is free on its host.
    pub fn scheduler_at(&self, free: &Reservation) -> SocketAddr {
        SocketAddr::new(free.address.ip(), self.port.unwrap_or(free.address.port()))
    }

    /// The node's program and its arguments, on a host where our own command is `kvscope`.
    pub fn words(&self, node: NodeName, kvscope: &Path) -> Vec<OsString> {
        match (node, &self.server_line) {
            (NodeName::Worker(_), _) => self.worker_command.clone(),
            (NodeName::Server(_), Some(line)) => vec!["sh".into(), "-c".into(), line.clone()],
            _ => vec![kvscope.into(), "serve".into()],
        }
    }

    /// The variables that the user gives the node.
    pub fn given_variables(&self, node: NodeName) -> Variables {
        [&self.variables, self.own_variables(node)].concat()
    }

    /// Those of them that only its role gets.
    pub fn own_variables(&self, node: NodeName) -> &[(OsString, OsString)] {
        match node {
            NodeName::Scheduler => &[],
            NodeName::Server(_) => &self.server_variables,
            NodeName::Worker(_) => &self.worker_variables,
        }
    }

    /// The variables that describe the job to all the nodes of one role, given the scheduler's address.
    pub fn role_variables(&self, node: NodeName, host: &str, port: u16) -> [(&'static str, String); 7] {
        [
            ("DMLC_ROLE", node.role().to_owned()),
            ("DMLC_NUM_WORKER", self.workers.to_string()),
            ("DMLC_NUM_SERVER", self.servers.to_string()),
            ("DMLC_PS_ROOT_URI", host.to_owned()),
            ("DMLC_PS_ROOT_PORT", port.to_string()),
            ("KVSCOPE_RESTART", self.restart.to_string()),
            (GRACE_VARIABLE, self.grace_period.as_secs_f64().to_string()),
        ]
    }

    /// The node's process. It writes its trace into `traces`.
    pub fn command(&self, node: NodeName, scheduler: SocketAddr, traces: Option<&Path>) -> Result<Command> {
        let words = self.words(node, &own_path()?);
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            // This would have the scheduler listen on every interface.
            .env_remove("DMLC_USE_KUBERNETES")
            .env_remove("DMLC_NODE_HOST")
            .envs(self.given_variables(node))
            .envs(self.role_variables(node, &scheduler.ip().to_string(), scheduler.port()))
            .env(REPLACEMENT_VARIABLE, "0")
            .envs(node.rank().map(|(name, rank)| (name, rank.to_string())))
            .envs(traces.map(|directory| ("KVSCOPE_CAPTURE_BINARY", directory)))
            // An older library knows only this one, and writes JSON.
            .envs(traces.map(|directory| ("KVSCOPE_CAPTURE", directory)))
            .envs(self.profile_steps.iter().map(|steps| ("KVSCOPE_CAPTURE_STEPS", steps)));
        // The workers may then create one store after another.
        if node == NodeName::Scheduler && !is_set_for(&command, "KVSCOPE_LINGER") {
            command.env("KVSCOPE_LINGER", "inf");
        }
        // Slurm may signal every process of the job, and a server that is not ours knows no grace period.
        let is_shielded = match node {
            NodeName::Scheduler => true,
            NodeName::Server(_) => self.server_line.is_none() || self.shields_server_line,
            NodeName::Worker(_) => false,
        };
        if is_shielded {
            signals::ignore_in(&mut command, outlasted_signals(self.grace_period));
        }
        process::die_with_us(&mut command);
        Ok(command)
    }
}

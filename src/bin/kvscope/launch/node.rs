//! One place in a job, such as `worker1`, and the process that now fills it: a local `process`, or one behind
//! an `agent`. The `supervisor` watches it, and `replacement` has it started again.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use kvscope::Result;
use signal_hook::consts::SIGKILL;

use super::agent::connection::AgentConnection;
use super::condition::Condition;
use super::exit::NodeExit;
use super::job::{NodeName, REPLACEMENT_VARIABLE};
use super::login::Login;
use super::process::{self, ProcessGroup};
use crate::signals::Signals;

enum NodeHandle {
    Local {
        command: Box<Command>,
        process: ProcessGroup,
        /// Kept until its last lines have been printed and its orphans have died.
        predecessor: Option<ProcessGroup>,
    },
    Remote {
        agent: AgentConnection,
        /// The way to another agent. Only ssh has one.
        login: Option<Box<Login>>,
    },
}

pub struct SupervisedNode {
    pub name: NodeName,
    handle: NodeHandle,
    pub exit: Option<NodeExit>,
    /// How many processes have had this place before.
    pub predecessors: u32,
    pub started: Instant,
    /// As of the last [`Self::inspect`].
    pub condition: Condition,
    /// Whether any inspection has found it connected to the scheduler.
    has_joined: bool,
}

fn start_process(node: NodeName, command: &mut Command) -> Result<ProcessGroup> {
    let name = node.to_string();
    ProcessGroup::start_node(&name, command, |stream| process::labelled(&name, stream))
}

impl SupervisedNode {
    /// Starts a node on this machine.
    pub fn local(name: NodeName, mut command: Command) -> Result<Self> {
        let process = start_process(name, &mut command)?;
        Ok(Self::new(name, NodeHandle::Local { command: Box::new(command), process, predecessor: None }))
    }

    pub fn remote(name: NodeName, agent: AgentConnection, login: Option<Login>) -> Self {
        Self::new(name, NodeHandle::Remote { agent, login: login.map(Box::new) })
    }

    fn new(name: NodeName, handle: NodeHandle) -> Self {
        Self {
            name,
            handle,
            exit: None,
            predecessors: 0,
            started: Instant::now(),
            condition: Condition::default(),
            has_joined: false,
        }
    }

    pub fn is_worker(&self) -> bool {
        self.name.is_worker()
    }

    pub fn agent(&self) -> Option<&AgentConnection> {
        match &self.handle {
            NodeHandle::Local { .. } => None,
            NodeHandle::Remote { agent, .. } => Some(agent),
        }
    }

    /// Its name and any host, as in `worker1 on node2`.
    pub fn place(&self) -> String {
        format!("{}{}", self.name, self.on_host())
    }

    fn on_host(&self) -> String {
        self.agent().map(|agent| format!(" on {}", agent.host)).unwrap_or_default()
    }

    /// `SIGKILL` also ends a remote node's agent.
    pub fn signal(&self, signal: i32) {
        match &self.handle {
            NodeHandle::Local { process, .. } => process.signal(signal),
            NodeHandle::Remote { agent, .. } => agent.signal(signal),
        }
    }

    pub fn status(&self) -> Option<ExitStatus> {
        if let Some(NodeExit::Exited(status)) = self.exit { Some(status) } else { None }
    }

    /// Its exit code, unless it has none or was killed.
    pub fn code(&self) -> Option<i32> {
        self.status()?.code()
    }

    pub fn has_succeeded(&self) -> bool {
        self.code() == Some(0)
    }

    /// Whether it replaces another node, and has not been seen in the job.
    pub fn is_joining(&self) -> bool {
        self.name != NodeName::Scheduler && self.predecessors > 0 && !self.has_joined
    }

    /// For how long its agent has not answered an inspection.
    pub fn silence(&self) -> Duration {
        self.agent().and_then(AgentConnection::silence).unwrap_or_default()
    }

    /// What to say of its failure, and the status to exit with.
    pub fn failure(&self) -> Option<(String, u8)> {
        let code = self.code().or_else(|| Some(128 + self.status()?.signal()?));
        let message = format!("{} failed{} ({})", self.name, self.on_host(), self.exit.as_ref()?);
        Some((message, code.unwrap_or(1) as u8))
    }

    /// Says whether the node has ended since the last call. A new ssh goes to the `spawners`.
    pub fn notice_exit(&mut self, spawners: &mut Vec<ProcessGroup>, signals: &Signals) -> bool {
        if self.exit.is_some() {
            return false;
        }
        self.exit = match &mut self.handle {
            NodeHandle::Local { process, .. } => process.status().map(NodeExit::Exited),
            NodeHandle::Remote { agent, login: Some(login) } if login.is_under_way() => {
                if let Some((ssh, connection)) = login.advance(self.predecessors, signals) {
                    spawners.push(ssh);
                    *agent = connection;
                }
                None
            }
            NodeHandle::Remote { agent, .. } => agent.exit(),
        };
        self.exit.is_some()
    }

    /// Brings [`Self::condition`] up to date. An agent's answer is there by a later call.
    pub fn inspect(&mut self, scheduler_port: u16) {
        self.condition = match &self.handle {
            NodeHandle::Local { process, .. } => process.tree().condition(scheduler_port),
            NodeHandle::Remote { login: Some(login), .. } if login.is_under_way() => Condition::default(),
            NodeHandle::Remote { agent, .. } => {
                agent.ping();
                agent.condition()
            }
        };
        self.has_joined |= self.condition.is_connected;
    }

    /// Kills what a lost node has left running, which may hold its GPU or its connections.
    pub fn clear(&self) {
        match &self.handle {
            NodeHandle::Local { process, .. } => process.signal(SIGKILL),
            NodeHandle::Remote { agent, .. } => agent.clear(),
        }
    }

    pub fn can_restart(&self) -> bool {
        !matches!(&self.handle, NodeHandle::Remote { agent, login: None } if !agent.can_restart())
    }

    /// Starts another process in the place of one that has ended.
    pub fn restart(&mut self) -> Result<()> {
        self.predecessors += 1;
        self.started = Instant::now();
        self.condition = Condition::default();
        self.has_joined = false;
        self.exit = None;
        match &mut self.handle {
            NodeHandle::Local { command, process, predecessor } => {
                command.env(REPLACEMENT_VARIABLE, self.predecessors.to_string());
                let next = start_process(self.name, command)
                    .inspect_err(|error| self.exit = Some(NodeExit::NotStarted(error.to_string())))?;
                *predecessor = Some(std::mem::replace(process, next));
            }
            NodeHandle::Remote { agent, login: Some(login) } if !agent.can_restart() => {
                agent.signal(SIGKILL);
                login.begin();
            }
            NodeHandle::Remote { agent, .. } => agent.restart(self.predecessors),
        }
        Ok(())
    }

    /// Gives up on reaching its host again.
    pub fn cancel_login(&mut self) {
        if let NodeHandle::Remote { login, .. } = &mut self.handle {
            *login = None;
        }
    }

    pub fn into_local_processes(self) -> Vec<ProcessGroup> {
        match self.handle {
            NodeHandle::Local { process, predecessor, .. } => {
                predecessor.into_iter().chain([process]).collect()
            }
            NodeHandle::Remote { .. } => Vec::new(),
        }
    }
}

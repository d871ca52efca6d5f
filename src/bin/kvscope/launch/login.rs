//! A new ssh to the host of a node whose agent has been lost. The `supervisor` must not wait for it, since
//! the host may be rebooting, so it moves on whenever the supervisor looks.

use std::io::BufReader;
use std::os::fd::OwnedFd;
use std::process::Command;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use kvscope::{Error, Result};
use signal_hook::consts::SIGCHLD;

use super::agent::channel::AgentHello;
use super::agent::connection::{AgentConnection, PendingAgent, RemoteTask};
use super::process::{Pipes, ProcessGroup};
use crate::console::warn;
use crate::signals::Signals;

/// The pause after an attempt that fails doubles, from the first to the second of these.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

enum LoginState {
    Idle,
    /// The next attempt is due at this time.
    Pausing(Instant),
    /// An ssh, and the thread that waits for its agent's hello.
    Connecting(ProcessGroup, JoinHandle<Option<Result<PendingAgent, String>>>),
}

pub struct Login {
    ssh: Command,
    task: RemoteTask,
    state: LoginState,
    pause: Duration,
}

impl Login {
    pub fn new(ssh: Command, task: RemoteTask) -> Self {
        Self { ssh, task, state: LoginState::Idle, pause: FIRST_PAUSE }
    }

    pub fn begin(&mut self) {
        self.state = LoginState::Pausing(Instant::now());
        self.pause = FIRST_PAUSE;
    }

    pub fn is_under_way(&self) -> bool {
        !matches!(self.state, LoginState::Idle)
    }

    /// Returns the ssh and its agent, once that has been told to start the node.
    pub fn advance(
        &mut self,
        predecessors: u32,
        signals: &Signals,
    ) -> Option<(ProcessGroup, AgentConnection)> {
        let stepped = match std::mem::replace(&mut self.state, LoginState::Idle) {
            LoginState::Pausing(due) if due <= Instant::now() => self.connect(signals).map(|()| None),
            LoginState::Connecting(mut ssh, hello) if hello.is_finished() => {
                let agent = hello.join().ok().flatten().unwrap_or_else(|| Err("ssh ended".to_owned()));
                let started =
                    |agent| AgentConnection::start(&self.task, predecessors, agent, signals.sender());
                ssh.release();
                agent.map_err(Error::new).and_then(started).map(|agent| Some((ssh, agent)))
            }
            unchanged => {
                self.state = unchanged;
                Ok(None)
            }
        };
        stepped.unwrap_or_else(|error| {
            let RemoteTask { node, host, .. } = &self.task;
            warn(format!("cannot start {node} on {host} ({error}); trying again in {:?}", self.pause));
            self.state = LoginState::Pausing(Instant::now() + self.pause);
            self.pause = LONGEST_PAUSE.min(2 * self.pause);
            None
        })
    }

    fn connect(&mut self, signals: &Signals) -> Result<()> {
        let (ssh, pipes) =
            ProcessGroup::start_spawner(&format!("ssh {}", self.task.host), &mut self.ssh, true)?;
        let wake = signals.sender();
        let greet = move || pipes.and_then(greet_through).inspect(|_| wake.send(SIGCHLD).unwrap_or_default());
        self.state =
            LoginState::Connecting(ssh, std::thread::Builder::new().spawn(greet).map_err(Error::new)?);
        Ok(())
    }
}

/// Reads the hello of an agent that talks through its ssh.
pub fn greet_through((input, output): Pipes) -> Option<Result<PendingAgent, String>> {
    let mut reader = Box::new(BufReader::new(output));
    Some(AgentHello::read(&mut reader)?.map(|hello| PendingAgent {
        hello,
        reader,
        writer: OwnedFd::from(input).into(),
    }))
}

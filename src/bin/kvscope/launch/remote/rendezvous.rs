//! Starts each `spawner` and gathers its agents, before the supervisor takes them over. No node starts
//! until every task has its agent.

use std::fs::File;
use std::io::BufReader;
use std::io::ErrorKind::{ConnectionAborted, WouldBlock};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use kvscope::{Error, Result};
use sha2::{Digest, Sha256};
use signal_hook::consts::{SIGCHLD, SIGURG};

use super::spawner::Spawner;
use crate::launch::address;
use crate::launch::agent::channel::AgentHello;
use crate::launch::agent::connection::PendingAgent;
use crate::launch::login::greet_through;
use crate::launch::process::ProcessGroup;
use crate::launch::supervisor::Supervisor;
use crate::limits::explain;
use crate::signals::Signals;

const POLL_PERIOD: Duration = Duration::from_millis(10);
/// How long a caller may take over its hello.
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// How long after the latest of a tolerant spawner's agents the next may come. They all start together.
const STRAGGLER_TIMEOUT: Duration = Duration::from_secs(60);

/// Where the agents of mpirun and srun call. It is open only until they all have.
pub struct AgentListener {
    socket: TcpListener,
    pub address: SocketAddr,
    pub key: String,
}

impl AgentListener {
    pub fn open(ip: IpAddr) -> Result<Self> {
        let mut key = [0u8; 16];
        getrandom::fill(&mut key).map_err(|cause| Error::new(format!("cannot make a key: {cause}")))?;
        let opened = TcpListener::bind((ip, 0)).and_then(|socket| {
            socket.set_nonblocking(true)?;
            Ok(Self { address: socket.local_addr()?, socket, key: u128::from_le_bytes(key).to_string() })
        });
        opened.map_err(|cause| Error::new(format!("cannot listen at {ip}: {cause}")))
    }
}

/// A task, with its agent or the reason why that cannot be used.
type Greeting = (usize, Result<PendingAgent, String>);

pub struct AgentRendezvous {
    /// Without one, agents talk through their spawners.
    listener: Option<AgentListener>,
    /// By task.
    agents: Vec<Option<PendingAgent>>,
    greetings: (Sender<Greeting>, Receiver<Greeting>),
}

impl AgentRendezvous {
    pub fn new(tasks: usize, listener: Option<AgentListener>) -> Self {
        Self { listener, agents: (0..tasks).map(|_| None).collect(), greetings: channel() }
    }

    /// Starts these spawners and waits for all their agents. Returns the signal that interrupts that.
    pub fn gather(
        &mut self,
        spawners: Vec<Spawner>,
        supervisor: &mut Supervisor,
        signals: &Signals,
    ) -> Result<Option<i32>> {
        let mut started = Vec::new();
        let is_tolerant = spawners.iter().any(|spawner| spawner.is_tolerant);
        let mut last_arrival = None;
        for Spawner { name, mut command, tasks, hint, .. } in spawners {
            let (process, pipes) = ProcessGroup::start_spawner(&name, &mut command, self.listener.is_none())?;
            if let Some(pipes) = pipes {
                let task = tasks.start;
                self.greet(move || greet_through(pipes).map(|agent| (task, agent)))?;
            }
            started.push((name, tasks, supervisor.add_spawner(process), hint));
        }
        loop {
            self.accept_callers()?;
            for (task, agent) in self.greetings.1.try_iter() {
                let Some((name, ..)) = started.iter().find(|(_, tasks, ..)| tasks.contains(&task)) else {
                    continue;
                };
                let agent = agent.map_err(|cause| Error::new(format!("{name}: {cause}")))?;
                self.agents[task].get_or_insert(agent);
                last_arrival = Some(Instant::now());
            }
            started.retain(|(_, tasks, ..)| self.agents[tasks.clone()].iter().any(Option::is_none));
            if started.is_empty() {
                return Ok(None);
            }
            for (name, tasks, at, hint) in &started {
                if is_tolerant && last_arrival.is_some_and(|time| time.elapsed() > STRAGGLER_TIMEOUT) {
                    let missing = self.agents[tasks.clone()].iter().filter(|agent| agent.is_none()).count();
                    return Err(Error::new(format!(
                        "{missing} of {name}'s {} tasks did not start{hint}",
                        tasks.len()
                    )));
                }
                if let Some(status) = supervisor.spawners()[*at].status() {
                    return Err(Error::new(format!("{name} ended before the job began ({status}){hint}")));
                }
            }
            // There is no worker yet to heed a warning, so each signal does what it does by default.
            if let Some(signal) =
                signals.next(POLL_PERIOD).filter(|signal| ![SIGCHLD, SIGURG].contains(signal))
            {
                return Ok(Some(signal));
            }
        }
    }

    /// Stops listening, and gives the agents in the order of their tasks.
    pub fn into_agents(self) -> Vec<PendingAgent> {
        self.agents.into_iter().flatten().collect()
    }

    fn accept_callers(&self) -> Result<()> {
        let Some(listener) = &self.listener else { return Ok(()) };
        for _ in 0..self.agents.len() {
            let key = listener.key.clone();
            match listener.socket.accept() {
                Ok((stream, _)) => self.greet(move || greet_caller(stream, &key))?,
                Err(cause) if matches!(cause.kind(), WouldBlock | ConnectionAborted) => break,
                Err(cause) => {
                    return Err(Error::new(format!(
                        "cannot accept an agent's connection: {}",
                        explain(&cause)
                    )));
                }
            }
        }
        Ok(())
    }

    /// Waits for a hello on a thread of its own, so that a slow or silent caller holds nobody up.
    fn greet(&self, read: impl FnOnce() -> Option<Greeting> + Send + 'static) -> Result<()> {
        let greetings = self.greetings.0.clone();
        let thread = std::thread::Builder::new()
            .spawn(move || read().map(|greeting| greetings.send(greeting).is_ok()));
        thread.map(drop).map_err(|cause| Error::new(format!("cannot start a thread: {cause}")))
    }
}

/// Nothing, unless the caller has the key.
fn greet_caller(stream: TcpStream, key: &str) -> Option<Greeting> {
    let stream = address::keep_alive(stream).ok()?;
    let mut reader = Box::new(BufReader::new(stream.try_clone().ok()?));
    stream.set_read_timeout(Some(HELLO_TIMEOUT)).ok()?;
    let hello = AgentHello::read(&mut reader)?.ok()?;
    stream.set_read_timeout(None).ok()?;
    // The time that comparing digests takes says nothing about the key.
    let &(_, task) =
        hello.claim.as_ref().filter(|(given, _)| Sha256::digest(given) == Sha256::digest(key))?;
    Some((task, Ok(PendingAgent { hello, reader, writer: File::from(OwnedFd::from(stream)) })))
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn only_a_caller_with_the_key_gets_a_task() {
        let listener = AgentListener::open(Ipv4Addr::LOCALHOST.into()).unwrap();
        listener.socket.set_nonblocking(false).unwrap();
        let task_for = |claim| {
            AgentHello { claim, ..AgentHello::default() }
                .write(TcpStream::connect(listener.address).unwrap())
                .unwrap();
            greet_caller(listener.socket.accept().unwrap().0, &listener.key).map(|(task, _)| task)
        };
        assert_eq!(task_for(None), None);
        assert_eq!(task_for(Some((AgentListener::open(listener.address.ip()).unwrap().key, 3))), None);
        assert_eq!(task_for(Some((listener.key.clone(), 3))), Some(3));
    }
}

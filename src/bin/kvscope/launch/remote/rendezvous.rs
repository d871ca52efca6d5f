//! Starts each `spawner` and gathers its agents, before the supervisor takes them over. No node starts
//! until every task has its agent.

use std::io::ErrorKind::{ConnectionAborted, WouldBlock};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use kvscope::{Error, Result};
use signal_hook::consts::{SIGCHLD, SIGURG};

use super::listener::AgentListener;
use super::spawner::Spawner;
use crate::console::OutputStream;
use crate::launch::agent::connection::PendingAgent;
use crate::launch::login::greet_through;
use crate::launch::process::{ProcessGroup, labelled};
use crate::launch::supervisor::Supervisor;
use crate::limits::explain;
use crate::signals::Signals;

const POLL_PERIOD: Duration = Duration::from_millis(10);
/// How long after the latest of a tolerant spawner's agents the next may come. They all start together.
const STRAGGLER_TIMEOUT: Duration = Duration::from_secs(60);

/// A task, with its agent or the reason why that cannot be used.
type Greeting = (usize, Result<PendingAgent, String>);
type OutputSink = Box<dyn FnMut(&[u8]) + Send>;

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
            let announcements = self.listener.as_ref().and_then(|listener| listener.callers.announcements());
            let sink = |stream| -> OutputSink {
                let printed = labelled(&name, OutputStream::Err);
                match (stream, announcements) {
                    (OutputStream::Out, Some(announcements)) => Box::new(announcements.filter(printed)),
                    _ => Box::new(printed),
                }
            };
            let (process, pipes) =
                ProcessGroup::start_spawner_into(&mut command, self.listener.is_none(), sink)?;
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
            match listener.socket.accept() {
                Ok((stream, _)) => {
                    let callers = listener.callers.clone();
                    self.greet(move || callers.greet(stream).map(|(task, agent)| (task, Ok(agent))))?
                }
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

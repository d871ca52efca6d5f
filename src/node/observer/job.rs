//! Finds a job's nodes through its scheduler. `status` and `traces` then ask each of them.

use std::thread::ScopedJoinHandle;
use std::time::{Duration, Instant};

use super::client::{NodeClient, PATIENCE, SHORT_PATIENCE};
use crate::base::settings::Environment;
use crate::base::{Context, Result, ensure, error};
use crate::net::Transport;
use crate::protocol::view::View;
use crate::protocol::{Address, Registration, Status};

/// How long a scheduler that has gone is given to come back, in a job that survives that.
const RESTART_TIME: Duration = Duration::from_secs(5);
const REDIAL_PERIOD: Duration = Duration::from_millis(50);

/// A connection to a job's scheduler.
pub struct Observer {
    pub(super) scheduler: NodeClient,
    pub(super) address: Address,
    pub(super) transport: Transport,
    /// The job's number, once it is known to survive losses.
    job: Option<u64>,
    patience: Duration,
}

/// What a launcher needs to know of a job that survives losses.
pub struct Census {
    /// Whether it has filled.
    pub has_begun: bool,
    /// The workers that have been let in, and have a store.
    pub busy_workers: usize,
}

impl Observer {
    /// Connects to the scheduler at `HOST:PORT`, with the token and TLS settings of `env`.
    pub fn connect(scheduler: &str, env: &Environment) -> Result<Self> {
        Self::connect_within(scheduler, env, PATIENCE)
    }

    /// Gives up on a frozen member after about this long, for one who will ask again.
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience: patience.clamp(SHORT_PATIENCE, PATIENCE), ..self }
    }

    /// Asks the scheduler alone, and gives nothing unless that answers at once.
    pub fn census(scheduler: &str, env: &Environment) -> Option<Census> {
        let view = Self::connect_within(scheduler, env, SHORT_PATIENCE).ok()?.scheduler.status().ok()?.view;
        let busy_workers = view.as_ref().map_or(0, |view| view.active_workers().count());
        Some(Census { has_begun: view.is_some(), busy_workers })
    }

    fn connect_within(scheduler: &str, env: &Environment, patience: Duration) -> Result<Self> {
        let address = scheduler_address(scheduler)?;
        let transport = Transport::for_observer(env)?;
        let client = NodeClient::open(&address, &transport, patience)
            .context(|| format!("cannot reach a scheduler at {address}"))?;
        let scheduler = client.ok_or_else(|| {
            error!("the node at {address} is stock MXNet's; this needs kvscope's scheduler")
        })?;
        Ok(Self { scheduler, address, transport, job: None, patience: PATIENCE })
    }

    /// The scheduler's status, and every node of the job, the scheduler first.
    pub(super) fn survey(&mut self) -> Result<(Status, Vec<Registration>)> {
        let status = self.scheduler_status().context(|| format!("the scheduler at {}", self.address))?;
        ensure!(
            status.unregistered > 0 || !status.members.is_empty(),
            "the node at {} is not a scheduler",
            self.address
        );
        let own = Registration { node: "scheduler".to_owned(), address: self.address.clone(), stock: false };
        let nodes = [own].into_iter().chain(status.members.iter().cloned()).collect();
        Ok((status, nodes))
    }

    /// In a job that survives losses, this outlasts a restart of the scheduler.
    fn scheduler_status(&mut self) -> Result<Status> {
        let mut status = self.scheduler.status();
        let deadline = Instant::now() + RESTART_TIME;
        while status.is_err() && self.job.is_some() && Instant::now() < deadline {
            std::thread::sleep(REDIAL_PERIOD);
            if let Ok(Some(scheduler)) = NodeClient::open(&self.address, &self.transport, PATIENCE) {
                self.scheduler = scheduler;
                status = self.scheduler.status();
            }
        }
        if let Ok(Status { view: Some(view), .. }) = &status {
            view.check(view.shape)?;
            ensure!(*self.job.get_or_insert(view.job) == view.job, "it runs another job now");
        }
        status
    }

    /// The scheduler's view, if it answers at once and has one. It is dialled again if it has gone.
    pub(super) fn glance(&mut self) -> Option<View> {
        let status = self.scheduler.status().ok();
        if status.is_none()
            && let Ok(Some(scheduler)) = NodeClient::open(&self.address, &self.transport, SHORT_PATIENCE)
        {
            self.scheduler = scheduler;
        }
        status?.view.filter(|view| Some(view.job) == self.job && view.check(view.shape).is_ok())
    }

    /// How long a member may take to say how it is.
    pub(super) fn patience(&self) -> Duration {
        if self.job.is_some() { SHORT_PATIENCE } else { self.patience }
    }
}

/// Reads `HOST:PORT`.
pub fn scheduler_address(text: &str) -> Result<Address> {
    let parts = text.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let (host, port) = parts.ok_or_else(|| error!("the scheduler's address {text:?} is not HOST:PORT"))?;
    Ok(Address { host: host.trim_matches(['[', ']']).to_owned(), port })
}

/// Applies `work` to every item at once, so that one slow node does not hold up the rest.
pub(super) fn at_once<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(join).collect()
    })
}

pub(super) fn join<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

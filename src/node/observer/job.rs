//! Finds a job's nodes through its scheduler. `status` and `traces` then ask each of them.

use super::client::NodeClient;
use crate::base::settings::Environment;
use crate::base::{Context, Result, ensure, error};
use crate::net::Transport;
use crate::protocol::{Address, Registration, Status};

/// A connection to a job's scheduler.
pub struct Observer {
    pub(super) scheduler: NodeClient,
    pub(super) address: Address,
    pub(super) transport: Transport,
}

impl Observer {
    /// Connects to the scheduler at `HOST:PORT`.
    pub fn connect(scheduler: &str) -> Result<Self> {
        let parts = scheduler.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
        let (host, port) =
            parts.ok_or_else(|| error!("the scheduler's address {scheduler:?} is not HOST:PORT"))?;
        let address = Address { host: host.trim_matches(['[', ']']).to_owned(), port };
        let env = Environment::default();
        let transport =
            Transport { unix: env.flag("DMLC_LOCAL")?, token: env.token(), ..Transport::default() };
        let client = NodeClient::open(&address, &transport)
            .context(|| format!("cannot reach a scheduler at {address}"))?;
        let scheduler = client.ok_or_else(|| {
            error!("the node at {address} is stock MXNet's; this needs kvscope's scheduler")
        })?;
        Ok(Self { scheduler, address, transport })
    }

    /// The scheduler's status, and every node of the job, the scheduler first.
    pub(super) fn survey(&mut self) -> Result<(Status, Vec<Registration>)> {
        let status = self.scheduler.status().context(|| format!("the scheduler at {}", self.address))?;
        ensure!(
            status.unregistered > 0 || !status.members.is_empty(),
            "the node at {} is not a scheduler",
            self.address
        );
        let own = Registration { node: "scheduler".to_owned(), address: self.address.clone(), stock: false };
        let nodes = [own].into_iter().chain(status.members.iter().cloned()).collect();
        Ok((status, nodes))
    }
}

/// Applies `work` to every item at once, so that one slow node does not hold up the rest.
pub(super) fn at_once<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

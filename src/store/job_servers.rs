//! The servers of a job, as one store's tables reach them.

use std::sync::Arc;

use super::job::Job;
use super::tables::Servers;
use crate::base::Result;
use crate::protocol::{Command, NodeId, StoreId};
use crate::worker::{Exchange, Outcome};

pub struct JobServers {
    pub job: Arc<Job>,
    pub store: StoreId,
    pub is_async: bool,
}

impl Servers for JobServers {
    fn count(&self) -> u32 {
        self.job.settings.servers
    }

    fn store(&self) -> StoreId {
        self.store
    }

    fn is_late(&self) -> bool {
        self.job.is_late()
    }

    /// Rank 0 says this too, but no barrier keeps another worker's first step from coming sooner.
    fn prepare(&self) -> Result<()> {
        if self.is_async { Ok(()) } else { self.job.call_all(self.store, &Command::Synchronous) }
    }

    fn start(&self, exchanges: Vec<Exchange>) -> Result<Vec<Outcome>> {
        self.job.node.act(|worker, out| {
            exchanges
                .into_iter()
                .map(|each| worker.operations.exchange(self.store, each, &worker.member, out))
                .collect()
        })
    }

    fn wait(&self, outcomes: &[Outcome]) -> Result<()> {
        self.job.node.wait(|_| Ok(outcomes.iter().all(|outcome| outcome.get().is_some()).then_some(())))
    }

    fn execute(&self, commands: Vec<(u32, Vec<u8>)>) -> Result<Vec<Vec<u8>>> {
        let send = |(server, body)| {
            self.job.begin_call(self.store, &[NodeId::server(server)], &Command::Tables(body))
        };
        let calls: Vec<_> = commands.into_iter().map(send).collect();
        // Every reply is taken, even after one that is an error.
        let replies: Vec<_> = calls.into_iter().map(|call| self.job.await_replies(call?)).collect();
        Ok(replies.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }
}

//! Where a store's tables lie: on the servers of its job, or in this process.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::base::Result;
use crate::profiler::TableCounters;
use crate::protocol::tables::RequestKind;
use crate::protocol::{Command, NodeId, StoreId};
use crate::server::{ReadRequest, TableSet};
use crate::store::job::Job;
use crate::trace::{Name, Request, Side, recorder};
use crate::worker::{Exchange, Outcome};

pub trait Servers: Send + Sync {
    fn count(&self) -> u32;

    /// The store's number in its job.
    fn store(&self) -> StoreId {
        0
    }

    /// Comes before a table is created.
    fn prepare(&self) -> Result<()> {
        Ok(())
    }

    /// Starts all of these, or none.
    fn start(&self, exchanges: Vec<Exchange>) -> Result<Vec<Outcome>>;

    /// Waits until each has ended, in whatever way.
    fn wait(&self, outcomes: &[Outcome]) -> Result<()>;

    /// Sends each of some servers its command, and returns the replies once all have come.
    fn execute(&self, commands: Vec<(u32, Vec<u8>)>) -> Result<Vec<Vec<u8>>>;
}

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
        let node = &self.job.node;
        let send = |(server, body)| {
            node.act(|worker, out| {
                worker.call(self.store, &[NodeId::server(server)], &Command::Tables(body), out)
            })
        };
        let calls: Vec<_> = commands.into_iter().map(send).collect();
        let wait = |call: Result<_>| {
            call.and_then(|call| node.wait(|worker| worker.calls.take_replies(call).transpose()))
        };
        // Every reply is taken, even after one that is an error.
        let replies: Vec<_> = calls.into_iter().map(wait).collect();
        Ok(replies.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }
}

/// A local store is its own one server, and does all on the caller's thread.
pub struct OwnServer(Mutex<TableSet>, Mutex<TableCounters>);

impl Default for OwnServer {
    fn default() -> Self {
        Self(Mutex::new(TableSet::new(0, 1, 1)), Mutex::new(TableCounters::new(1)))
    }
}

impl OwnServer {
    fn carry_out(
        &self,
        Exchange { kind, label, round, request: bytes, mut reply, .. }: Exchange,
    ) -> Result<()> {
        let start = recorder::now();
        let (request, mut set) = (ReadRequest::new(&bytes)?, self.0.lock());
        if let Some(reply) = &mut reply {
            set.look_up(&request, reply)?;
        } else if kind == RequestKind::Step {
            set.step_alone(&request, &bytes)?;
        }
        if start != 0 {
            let record = Request::begun(Side::Local, kind.operation(), Name::of_key(&label), start);
            let bytes = bytes.len().max(request.head.reply_len()) as u64;
            recorder::record_request(&Request { round, bytes, end: recorder::now(), ..record });
        }
        self.1.lock().observe(|| set.stats());
        Ok(())
    }
}

impl Servers for OwnServer {
    fn count(&self) -> u32 {
        1
    }

    fn start(&self, exchanges: Vec<Exchange>) -> Result<Vec<Outcome>> {
        exchanges.into_iter().try_for_each(|exchange| self.carry_out(exchange)).map(|()| Vec::new())
    }

    fn wait(&self, _: &[Outcome]) -> Result<()> {
        Ok(())
    }

    fn execute(&self, commands: Vec<(u32, Vec<u8>)>) -> Result<Vec<Vec<u8>>> {
        let mut set = self.0.lock();
        let replies = commands.iter().map(|(_, body)| set.execute(0, body)).collect();
        self.1.lock().observe(|| set.stats());
        replies
    }
}

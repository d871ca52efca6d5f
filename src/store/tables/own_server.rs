//! A local store is the one server of its own tables, and does all on the caller's thread.

use parking_lot::Mutex;

use super::servers::Servers;
use crate::base::Result;
use crate::profiler::TableCounters;
use crate::protocol::tables::RequestKind;
use crate::server::{ReadRequest, TableSet};
use crate::trace::{Name, Request, Side, recorder};
use crate::transfer::{Chunk, Reassembler, Source};
use crate::worker::{Exchange, Outcome};

pub struct OwnServer {
    set: Mutex<TableSet>,
    counters: Mutex<TableCounters>,
}

impl Default for OwnServer {
    fn default() -> Self {
        Self { set: Mutex::new(TableSet::new(0, 1, 1)), counters: Mutex::new(TableCounters::new(1)) }
    }
}

impl OwnServer {
    fn carry_out(
        &self,
        Exchange { kind, label, round, request: bytes, mut reply, .. }: Exchange,
    ) -> Result<()> {
        let start = recorder::now();
        let sent = bytes.len();
        let request = ReadRequest::new(Reassembler::starting_with(Chunk::whole(Source::Borrowed(bytes))))?;
        let mut set = self.set.lock();
        if let Some(reply) = &mut reply {
            set.look_up(&request, reply)?;
        } else if kind == RequestKind::Step {
            set.step_alone(&request)?;
        }
        if start != 0 {
            let record = Request::begun(Side::Local, kind.operation(), Name::of_key(&label), start);
            let bytes = sent.max(request.head.reply_len()) as u64;
            recorder::record_request(&Request { round, bytes, end: recorder::now(), ..record });
        }
        self.counters.lock().observe(|| set.stats());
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
        let mut set = self.set.lock();
        let replies = commands.iter().map(|(_, body)| set.execute(0, body)).collect();
        self.counters.lock().observe(|| set.stats());
        replies
    }
}

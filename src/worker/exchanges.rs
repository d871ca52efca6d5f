//! A worker's unfinished requests for growing tables.
//!
//! One goes out when that server has answered every earlier request for any of its tables. So a lookup sees the steps
//! before it, and none after.

use super::exchange::{Exchange, Failure, OpenExchange, Outcome, Stage};
use super::operations::Operations;
use super::shard_request::Answer;
use crate::base::clock::Ticks;
use crate::base::{Error, Result, ensure, error};
use crate::cluster::Member;
use crate::protocol::tables::{RequestKind, TABLES_KEY};
use crate::protocol::{Envelope, Message, NodeId, Outbox, Request, StoreId};
use crate::tensor::DType;
use crate::trace::flight;
use crate::trace::{self, Operation, Side};
use crate::transfer::{Chunk, Sink, Source};

impl Operations {
    pub fn exchange(
        &mut self,
        store: StoreId,
        exchange: Exchange,
        member: &Member,
        out: &mut Outbox,
    ) -> Result<Outcome> {
        member.check_running()?;
        let is_async = self.store(store)?.is_async;
        if !exchange.kind.is_lookup() {
            member.check_admitted()?;
        }
        let Exchange { server, kind, tables, label, round, request, reply } = exchange;
        if kind == RequestKind::Step {
            let first = tables.first().copied().unwrap_or(0);
            self.pushes.count_table_step((store, first), round, request.len(), is_async);
        }
        self.pushes.has_pulled |= kind.is_lookup();
        let outcome = Outcome::default();
        let open = OpenExchange {
            store,
            in_store: self.store_mut(store)?.completions.open(),
            server,
            kind,
            tables,
            label,
            round,
            lengths: [request.len(), reply.as_ref().map_or(0, |reply| reply.len())],
            issued: self.probe.now(),
            stage: Stage::Held(request, reply),
            outcome: outcome.clone(),
        };
        self.exchanges.insert((server, self.issued), open);
        self.issued += 1;
        self.send_exchanges(server, out);
        Ok(outcome)
    }

    fn exchanges_with(&self, server: u32) -> impl Iterator<Item = (&(u32, u64), &OpenExchange)> {
        self.exchanges.range((server, 0)..=(server, u64::MAX))
    }

    /// Those for a server that are held, although no earlier one has any of their tables.
    fn free_exchanges(&self, server: u32) -> Vec<(u32, u64)> {
        let is_free = |&(place, open): &(&(u32, u64), &OpenExchange)| {
            matches!(open.stage, Stage::Held(..))
                && !self
                    .exchanges
                    .range((server, 0)..*place)
                    .any(|(_, earlier)| earlier.shares_table_with(open))
        };
        self.exchanges_with(server).filter(is_free).map(|(&place, _)| place).collect()
    }

    fn send_exchanges(&mut self, server: u32, out: &mut Outbox) {
        for place in self.free_exchanges(server) {
            let id = self.fresh_id();
            let Some(open) = self.exchanges.get_mut(&place) else { continue };
            let sent = Stage::Sent { id, at: self.probe.now() };
            let Stage::Held(request, reply) = std::mem::replace(&mut open.stage, sent) else {
                continue;
            };
            self.flight.record(flight::Entry {
                operation: open.kind.operation(),
                key: flight::Target::Tables(self.probe.name(&open.label)),
                round: open.round,
                worker: None,
            });
            let envelope = Envelope {
                id,
                store: open.store,
                key: TABLES_KEY,
                server,
                operation: if reply.is_some() { Operation::PushPull } else { Operation::Push },
                is_fused: false,
                dtype: DType::I64,
                priority: 0,
            };
            let request = Request::dense(envelope, self.capture, Chunk::whole(Source::Borrowed(request)));
            let sink = reply.map_or(Sink::Inline, Sink::Memory);
            out.send(NodeId::server(server), Message::Request(Request { sink, ..request }));
        }
    }

    /// Takes a server's answer to a request that is no key's.
    pub(super) fn answer_exchange(
        &mut self,
        id: i32,
        from: NodeId,
        answer: Result<(Answer, Ticks)>,
        out: &mut Outbox,
    ) -> Result<()> {
        let found = self.exchanges_with(from.rank()).find_map(|(&place, open)| match open.stage {
            Stage::Sent { id: sent, at } if sent == id => Some((place, at)),
            _ => None,
        });
        let (place, sent) = found.ok_or_else(|| error!("it answered request {id}, which is not open"))?;
        let open = &self.exchanges[&place];
        if open.issued != 0 && sent != 0 {
            let end = self.probe.now();
            let record = trace::Request {
                id: id as u32,
                is_async: self.stores[&open.store].is_async,
                peer: self.labels.owner(open.server),
                round: open.round,
                bytes: open.lengths[0].max(open.lengths[1]) as u64,
                ready: sent,
                reply: answer.as_ref().map_or(end, |&(_, began)| began),
                end,
                ..trace::Request::begun(
                    Side::Worker,
                    open.kind.operation(),
                    self.probe.name(&open.label),
                    open.issued,
                )
            };
            record.record(false, self.probe);
        }
        let outcome = answer.and_then(|(answer, _)| {
            let expected = open.lengths[1];
            let is_whole = matches!(answer, Answer::Delivered(bytes) if bytes == expected);
            ensure!(is_whole, "its reply does not have the {expected} bytes of the rows");
            Ok(())
        });
        self.end_exchange(place, outcome.map_err(|cause| cause.prefixed(from)));
        self.send_exchanges(from.rank(), out);
        Ok(())
    }

    fn end_exchange(&mut self, place: (u32, u64), outcome: Result<()>) {
        let Some(open) = self.exchanges.remove(&place) else { return };
        if let Some(directory) = self.stores.get_mut(&open.store) {
            directory.completions.close(open.in_store);
        }
        self.pushes.progress.answered += u64::from(open.kind == RequestKind::Step);
        let failure = |error: Error| match open.kind.is_lookup() {
            true => Failure::Lookup(error),
            false => Failure::Step(self.engine.fail(error.prefixed("a step failed"))),
        };
        open.outcome.set(outcome.map_err(failure)).ok();
    }

    pub(super) fn abandon_exchanges(&mut self, error: &Error) {
        while let Some(&place) = self.exchanges.keys().next() {
            self.end_exchange(place, Err(error.clone()));
        }
    }

    /// What the oldest exchange waits for, in words.
    pub(super) fn describe_exchange(&self) -> Option<String> {
        let (_, OpenExchange { kind, label, round, .. }) =
            self.exchanges.iter().min_by_key(|((_, issued), _)| issued)?;
        Some(match kind {
            RequestKind::Join => {
                format!("has run out of data for the table {label:?}, and waits for the others")
            }
            _ => format!("waits for step {round} of the table {label:?}"),
        })
    }
}

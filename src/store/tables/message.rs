//! Divides some tables' ids among the servers, and writes each server's request.

use std::sync::Arc;

use bytemuck::cast_slice_mut;

use super::client::Tables;
use super::state::Table;
use crate::base::limits::ensure_memory;
use crate::base::{Bytes, Result, SplitBuffer, ensure};
use crate::engine::Scratch;
use crate::protocol::tables::{RequestKind, Segment, TableRequest, frame};
use crate::transfer::MAX_SHARD_BYTES;
use crate::worker::Exchange;

/// A list of distinct ids, by server.
pub struct Division {
    /// The ids' places in the list, with each server's together.
    places: Vec<u32>,
    /// Where each server's begin, and then where the last end.
    bounds: Vec<u32>,
}

impl Division {
    pub fn of(&self, server: u32) -> &[u32] {
        &self.places[self.bounds[server as usize] as usize..self.bounds[server as usize + 1] as usize]
    }
}

/// What a request has for one table. A step without a gradient has no ids.
pub struct RequestPart<'a> {
    pub table: &'a Table,
    pub ids: Option<(&'a [u64], &'a Division)>,
}

/// A server's exchange, and the memory that its reply will fill.
pub type Prepared = (Exchange, Option<SplitBuffer<Scratch>>);

impl Tables {
    pub(super) fn divide(&self, table: &Table, ids: &[u64]) -> Result<Division> {
        ensure_memory(8 * ids.len())?;
        let len = ids.len() as u32;
        if self.map.servers() == 1 {
            return Ok(Division { places: (0..len).collect(), bounds: vec![0, len] });
        }
        let owners: Vec<u32> = ids.iter().map(|&id| self.map.owner(table.hasher.shard(id))).collect();
        // Each server's count becomes its start, and then moves up to its end, which is the next one's start.
        let mut bounds = vec![0; self.map.servers() as usize + 1];
        owners.iter().for_each(|&owner| bounds[owner as usize + 1] += 1);
        bounds.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let mut places = vec![0; ids.len()];
        for (place, owner) in (0..).zip(owners) {
            let next = &mut bounds[owner as usize + 1];
            places[*next as usize] = place;
            *next += 1;
        }
        Ok(Division { places, bounds })
    }

    /// Writes a server's request. `fill` is given a part's number, the places of its ids for this server, and room for
    /// the numbers that go with those.
    pub(super) fn prepare(
        &self,
        server: u32,
        (kind, round): (RequestKind, u64),
        parts: &[RequestPart],
        fill: impl Fn(usize, &[u32], &mut [u8]),
    ) -> Result<Prepared> {
        let segment = |part: &RequestPart| Segment {
            table: part.table.name().to_owned(),
            width: part.table.settings.width as u32,
            ids: part.ids.map(|(_, division)| division.of(server).len() as u32),
        };
        let head = TableRequest { kind, round, segments: parts.iter().map(segment).collect() };
        let framed = frame(&head)?;
        let (ranges, len) = head.layout(framed.len());
        let reply_len = head.reply_len();
        let most = len.max(reply_len);
        ensure!(
            most <= MAX_SHARD_BYTES,
            "{most} bytes for one server are over the limit of {MAX_SHARD_BYTES}"
        );
        let mut request = Scratch::new(&self.engine, len, most)?;
        request[..framed.len()].copy_from_slice(&framed);
        for (number, (part, ranges)) in parts.iter().zip(ranges).enumerate() {
            let Some((ids, division)) = part.ids else { continue };
            let places = division.of(server);
            let room: &mut [u64] = cast_slice_mut(&mut request[ranges.ids]);
            room.iter_mut().zip(places).for_each(|(id, &place)| *id = ids[place as usize]);
            request[ranges.numbers.end..ranges.numbers.end.next_multiple_of(8)].fill(0);
            fill(number, places, &mut request[ranges.numbers]);
        }
        let mut rows = (reply_len > 0)
            .then(|| Scratch::new(&self.engine, reply_len, most).map(SplitBuffer::new))
            .transpose()?;
        let mut tables: Vec<usize> = parts.iter().map(|part| part.table.number).collect();
        tables.sort_unstable();
        let exchange = Exchange {
            server,
            kind,
            tables: tables.into(),
            label: head.label(self.servers.store()),
            round,
            request: Bytes::within(Arc::new(request), |request| request),
            reply: rows.as_mut().map(|rows| rows.split_off(reply_len)),
        };
        Ok((exchange, rows))
    }
}

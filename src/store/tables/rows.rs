//! Listing, reading, setting and removing a table's rows, outside training.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytemuck::cast_slice;

use super::client::Tables;
use super::state::Table;
use crate::base::limits::ensure_memory;
use crate::base::{Context, Result, ensure};
use crate::protocol::checkpoint::BLOCK_BYTES;
use crate::protocol::tables::{TableCommand, frame, read_numbers};
use crate::table::Matrix;

impl Table {
    /// How many rows go in one message.
    pub fn block_rows(&self) -> usize {
        BLOCK_BYTES / (8 + 4 * self.settings.width)
    }
}

impl Tables {
    /// The ids that have rows, ascending as signed integers.
    pub fn ids(&self, name: &str) -> Result<Vec<u64>> {
        self.settle([&self.get(name)?])?;
        let mut ids = Vec::new();
        let mut unfinished: Vec<(u32, usize)> = (0..self.map.servers()).map(|server| (server, 0)).collect();
        while !unfinished.is_empty() {
            let command = |&(server, shard)| {
                Ok((server, frame(&TableCommand::ListIds { table: name.to_owned(), shard })?))
            };
            let replies = self.ask(unfinished.iter().map(command).collect::<Result<_>>()?)?;
            for ((server, shard), (reply, listed)) in std::mem::take(&mut unfinished).into_iter().zip(replies)
            {
                ensure!(
                    reply.next_shard.is_none_or(|next| next > shard),
                    "server{server} lists the same ids again"
                );
                ensure_memory(16 * ids.len() + listed.len())?;
                ids.extend(read_numbers::<u64>(&listed)?);
                unfinished.extend(reply.next_shard.map(|next| (server, next)));
            }
        }
        ids.sort_unstable_by_key(|&id| id as i64);
        Ok(ids)
    }

    /// Those of a block of ids that have rows, and the rows.
    pub fn read_rows(&self, table: &Table, ids: &[u64]) -> Result<(Vec<u64>, Vec<f32>)> {
        ensure_memory(4 * BLOCK_BYTES)?;
        let (head, division) =
            (frame(&TableCommand::ReadRows { table: table.name().to_owned() })?, self.divide(table, ids)?);
        let command = |server| {
            let own: Vec<u64> = division.of(server).iter().map(|&place| ids[place as usize]).collect();
            (server, [&head, cast_slice(&own)].concat())
        };
        let replies = self.ask((0..self.map.servers()).map(command).collect())?;
        let mut rows = vec![None; ids.len()];
        for (server, (reply, bytes)) in (0..).zip(&replies) {
            let absent = BTreeSet::from_iter(&reply.absent);
            let present = division.of(server).iter().filter(|&&place| !absent.contains(&ids[place as usize]));
            present
                .zip(bytes.chunks_exact(4 * table.settings.width))
                .for_each(|(&place, row)| rows[place as usize] = Some(row));
        }
        let (found, rows): (Vec<u64>, Vec<&[u8]>) =
            ids.iter().zip(rows).filter_map(|(&id, row)| Some((id, row?))).unzip();
        Ok((found, read_numbers(&rows.concat())?))
    }

    pub fn set_rows(&self, name: &str, ids: &[u64], values: Matrix<&[f32]>) -> Result<()> {
        let table = self.get(name)?;
        values
            .check_shape("values", ids.len(), table.settings.width)
            .context(|| format!("the table {name:?}"))?;
        self.edit(&table, ids, |places, own| {
            let mut body = frame(&TableCommand::SetRows { table: name.to_owned(), ids: own.len() })?;
            body.extend_from_slice(cast_slice(own));
            places.iter().for_each(|&place| body.extend_from_slice(cast_slice(values.row(place))));
            Ok(body)
        })
    }

    pub fn remove_rows(&self, name: &str, ids: &[u64]) -> Result<()> {
        let head = frame(&TableCommand::RemoveRows { table: name.to_owned() })?;
        self.edit(&self.get(name)?, ids, |_, own| Ok([&head, cast_slice(own)].concat()))
    }

    /// Sends the ids a block at a time. `command` is given the places of one server's in `ids`, and those ids.
    fn edit(
        &self,
        table: &Arc<Table>,
        ids: &[u64],
        command: impl Fn(&[usize], &[u64]) -> Result<Vec<u8>>,
    ) -> Result<()> {
        if self.servers.is_late() {
            return Ok(());
        }
        self.settle([table])?;
        table.note_edit();
        for (number, block) in ids.chunks(table.block_rows()).enumerate() {
            ensure_memory(4 * BLOCK_BYTES)?;
            let division = self.divide(table, block)?;
            let command_for = |server| {
                let first = number * table.block_rows();
                let places: Vec<_> =
                    division.of(server).iter().map(|&place| first + place as usize).collect();
                Ok((server, command(&places, &Vec::from_iter(places.iter().map(|&place| ids[place])))?))
            };
            let servers = (0..self.map.servers()).filter(|&server| !division.of(server).is_empty());
            self.ask(servers.map(command_for).collect::<Result<_>>()?)?;
        }
        Ok(())
    }
}

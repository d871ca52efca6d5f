//! What a store's tables log for the shard's other copies, and how those follow it.

use std::ops::Range;

use super::rounds::TableRounds;
use crate::base::json::{json, read_json};
use crate::base::{Buffer, Bytes, Pool, Result, bail};
use crate::protocol::change::{RequestId, StoreChange, TableProgress};
use crate::protocol::tables::{TableCommand, TableReply, frame, unframe};
use crate::protocol::{Action, Outbox};
use crate::server::policy::Policy;
use crate::table::{RowChanges, TablePart};

/// About the size of one part of a table's snapshot.
const PART_BYTES: usize = 2 << 20;

impl TableRounds {
    /// Carries out a command, unless that has been done before its answer was lost.
    pub(super) fn execute_once(
        &mut self,
        id: RequestId,
        body: &[u8],
        policy: &Policy,
        out: &mut Outbox,
    ) -> Result<Vec<u8>> {
        if self.done.contains(id) {
            return frame(&TableReply::default());
        }
        let (command, _) = unframe(body)?;
        let replaced = self.set.staged_names(id.0.rank());
        let reply = self.set.execute(id.0.rank(), body);
        match &command {
            TableCommand::Describe { table } => {
                let contributors = self.rounds.get(table).map_or(0, |round| round.applied.contributors);
                return frame(&TableReply { contributors, ..unframe(&reply?)?.0 });
            }
            TableCommand::Create { .. } | TableCommand::Optimizer { is_dry_run: false, .. }
                if reply.is_ok() =>
            {
                self.note_done(id, vec![body.to_vec().into()], policy, out)
            }
            // Even one that has failed may have changed some rows.
            TableCommand::SetRows { table, .. } | TableCommand::RemoveRows { table } => {
                self.log_changes(table, false, policy, out);
                reply.iter().for_each(|_| self.note_done(id, Vec::new(), policy, out));
            }
            TableCommand::Commit if policy.is_logged => {
                for (name, mut end) in self.log_tables(&replaced, out) {
                    while let Some(rest) = self.log_part(&name, end, &policy.pool, out) {
                        end = rest;
                    }
                }
            }
            _ => {}
        }
        reply
    }

    fn note_done(&mut self, id: RequestId, frame: Vec<Bytes>, policy: &Policy, out: &mut Outbox) {
        self.done.insert(id);
        if policy.is_logged {
            out.log(self.store, StoreChange::TableCommand(id), frame);
        }
    }

    pub(super) fn log_lookup(&mut self, tables: &[String], id: RequestId, policy: &Policy, out: &mut Outbox) {
        for table in tables.iter().filter(|_| policy.is_resilient) {
            // Without a journal it is not known whether the lookup has changed anything.
            if !policy.is_logged || self.set.get(table).is_some_and(|part| part.has_urgent_changes()) {
                self.rounds.entry(table.clone()).or_default().applied.insert(id);
                self.log_changes(table, true, policy, out);
            }
        }
    }

    pub(super) fn log_changes(
        &mut self,
        table: &str,
        is_after_lookup: bool,
        policy: &Policy,
        out: &mut Outbox,
    ) {
        if policy.is_logged {
            self.log_rows(table, |part| part.take_changes(is_after_lookup, &policy.pool), out);
        }
    }

    fn log_rows(
        &mut self,
        table: &str,
        rows: impl FnOnce(&mut TablePart) -> Result<RowChanges<Buffer>>,
        out: &mut Outbox,
    ) {
        let Some(part) = self.set.get(table) else { return };
        let round = self.rounds.entry(table.to_owned()).or_default();
        let (mut counts, updates) = part.progress();
        table.clone_into(&mut counts.name);
        let progress = TableProgress { counts, updates, rounds: round.ended, applied: round.applied.clone() };
        match rows(part) {
            Ok(arrays) => {
                out.log(self.store, StoreChange::Rows(Box::new(progress)), arrays.map(Bytes::from).into())
            }
            Err(error) => out.push(Action::Diverge(error)),
        }
    }

    /// Logs every table without its rows, and gives each one's name and number of rows.
    pub fn log_all(&mut self, out: &mut Outbox) -> Vec<(String, u32)> {
        self.log_tables(&self.set.names(), out)
    }

    fn log_tables(&mut self, names: &[String], out: &mut Outbox) -> Vec<(String, u32)> {
        let remembered = json(&(&self.done, &self.set.optimizer_changes));
        out.log(self.store, StoreChange::TableCommands, vec![remembered.into()]);
        let log = |name: &String| {
            let part = self.set.get(name)?;
            let pickle = part.optimizer().ok().map(|optimizer| optimizer.spec.to_pickle_text());
            let (width, settings) = (part.settings().width as u32, part.settings().given.clone());
            out.log(
                self.store,
                StoreChange::Table { name: name.clone(), width, settings, optimizer: pickle },
                Vec::new(),
            );
            Some((name.clone(), part.row_count()))
        };
        names.iter().filter_map(log).collect()
    }

    /// Logs some of a table's rows, those just below the slot `end`. Returns where the rest end, unless these were the last.
    pub fn log_part(&mut self, table: &str, end: u32, pool: &Pool, out: &mut Outbox) -> Option<u32> {
        let slots: Range<u32> = end.saturating_sub(self.set.get(table)?.rows_in(PART_BYTES))..end;
        self.log_rows(table, |part| part.copy_rows(slots.clone(), pool), out);
        (slots.start > 0).then_some(slots.start)
    }

    /// Makes a change that the shard's owner has logged.
    pub fn apply_logged(&mut self, change: &StoreChange, arrays: &[Buffer]) -> Result<()> {
        match (change, arrays) {
            (StoreChange::TableCommands, [remembered]) => {
                (self.done, self.set.optimizer_changes) = read_json(remembered)?
            }
            (&StoreChange::TableCommand(id), frames) => {
                self.done.insert(id);
                frames.iter().try_for_each(|body| self.set.execute(id.0.rank(), body).map(drop))?;
            }
            (StoreChange::Table { name, width, settings, optimizer }, _) => {
                self.set.replace(name, *width, settings, optimizer.as_deref())?
            }
            (StoreChange::Rows(progress), [removed, headers, records, candidates]) => {
                let TableProgress { counts, updates, rounds, applied } = TableProgress::clone(progress);
                let round = self.rounds.entry(counts.name.clone()).or_default();
                round.ended = rounds;
                round.applied = applied;
                let changes = [removed, headers, records, candidates].map(|array| &**array);
                self.set.with(&progress.counts.name, |part| part.mirror(changes, (counts, updates)))?;
            }
            _ => bail!("a change to tables has the wrong arrays"),
        }
        Ok(())
    }
}

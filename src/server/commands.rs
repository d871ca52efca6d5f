//! What a server does with the commands for one store.

use std::collections::BTreeSet;
use std::sync::Arc;

use prost::Message;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::checkpoint::CheckpointSession;
use super::dedup::{CommandDedup, DoneCommands};
use super::host::Host;
use super::optimizers::{RuleChange, StoredValues};
use super::store::Store;
use super::value::{Rule, Update};
use crate::base::Result;
use crate::base::json::json;
use crate::protocol::checkpoint::CheckpointStep;
use crate::protocol::compression::TwoBit;
use crate::protocol::{Command, FoundKeys, NodeId, OptimizerChange, StoreCommand};

/// What a server remembers about the commands that one store has had.
#[derive(Default, Deserialize, Serialize)]
pub struct Commands {
    optimizer_changes: CommandDedup,
    /// Only a job that survives losses keeps these two: what it has carried out, and who has left the store.
    pub done: DoneCommands,
    pub leavers: BTreeSet<NodeId>,
    /// By rank.
    #[serde(skip)]
    checkpoints: FxHashMap<u32, CheckpointSession>,
}

/// Whether a command must wait until no key is with a compute thread.
pub fn needs_keys(command: &Command) -> bool {
    matches!(
        command,
        Command::Probe
            | Command::Checkpoint(_)
            | Command::Optimizer { keys: Some(_), .. }
            | Command::Store(_)
    )
}

impl Commands {
    /// Carries out a command from a worker, and returns the reply's body.
    pub fn execute(
        &mut self,
        from: NodeId,
        command: Command,
        host: &mut impl Host,
        store: &mut Store,
    ) -> Result<Vec<u8>> {
        let rank = from.rank();
        match command {
            Command::Control { head, body } if host.control(head, &body) || head != 0 => {
                // An updater that the controller sets is for the store that sent the command.
                if let Some(updater) = host.new_updater() {
                    store.set_rule(Rule { update: Update::Callback(updater), ..store.rule() });
                }
            }
            // A stock worker does not say how many pushes it has made.
            Command::Control { body, .. } => {
                self.change_optimizer(rank, None, OptimizerChange::Set(body), 0, store)?
            }
            Command::Optimizer { keys, change, pushes, is_dry_run: true } => {
                if self.optimizer_changes.original(rank, &(&keys, &change), pushes).is_none() {
                    RuleChange::parse(&change)?.plan(store, &keys.unwrap_or_default())?;
                }
            }
            Command::Optimizer { keys, change, pushes, .. } => {
                self.change_optimizer(rank, keys, change, pushes, store)?
            }
            Command::Checkpoint(message) => {
                if message.step() == CheckpointStep::Commit {
                    self.optimizer_changes.supersede();
                }
                return Ok(self.checkpoints.entry(rank).or_default().step(message, store)?.encode_to_vec());
            }
            Command::MultiPrecision => store.set_rule(Rule { multi_precision: true, ..store.rule() }),
            Command::Synchronous => Arc::make_mut(&mut store.policy).is_synchronous = true,
            Command::Compression(body) => {
                Arc::make_mut(&mut store.policy).compression = Some(TwoBit::from_body(&body)?)
            }
            Command::Store(StoreCommand::Average(None)) => {
                Arc::make_mut(&mut store.policy).is_averaged = true
            }
            Command::Store(StoreCommand::Average(Some(keys))) => {
                for slot in keys.into_iter().filter_map(|key| store.slot_of(key)).collect::<Vec<_>>() {
                    store.key(slot).into_iter().for_each(|key| key.value.is_averaged = true);
                }
            }
            Command::Store(StoreCommand::Find(texts)) => {
                return Ok(json(&FoundKeys {
                    leavers: self.leavers.iter().copied().collect(),
                    ..store.find(&texts)
                }));
            }
            Command::Store(StoreCommand::Contributors(key)) => {
                let history = store.slot_of(key).and_then(|slot| store.key(slot)?.history.as_ref());
                return Ok(json(&history.map_or(0, |history| history.applied.contributors)));
            }
            Command::Store(StoreCommand::Leave) => _ = self.leavers.insert(from.without_lane()),
            // These are for the server as a whole, or for the tables' thread.
            Command::Probe | Command::Stop | Command::Profiler(_) | Command::Tables(_) => {}
        }
        Ok(Vec::new())
    }

    /// Drops what workers have exported or staged.
    pub fn forget_checkpoints(&mut self) {
        self.checkpoints.clear();
    }

    fn change_optimizer(
        &mut self,
        rank: u32,
        keys: Option<Vec<u32>>,
        change: OptimizerChange,
        pushes: u64,
        store: &mut Store,
    ) -> Result<()> {
        let command = (&keys, &change);
        if self.optimizer_changes.recognise(rank, &command, pushes).is_none() {
            RuleChange::parse(&change)?.apply(store, keys.as_deref())?;
            self.optimizer_changes.record(rank, &command, pushes);
        }
        Ok(())
    }
}

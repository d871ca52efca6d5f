//! Makes the changes that a shard's owner has logged, in another copy of the shard.

use std::sync::Arc;

use crate::base::json::read_json;
use crate::base::{Buffer, Result, ensure};
use crate::protocol::change::StoreChange;
use crate::protocol::compression::TwoBit;
use crate::protocol::{Outbox, StoreId};
use crate::server::host::BareHost;
use crate::server::key::{Key, KeyHistory};
use crate::server::node::Node;
use crate::server::shard::Shard;
use crate::server::value::{Rule, Value};

impl Shard {
    /// Unless the copy `is_built`, a key that it lacks is still to come, with this change in it.
    pub(super) fn apply_logged<H>(
        &mut self,
        node: &Node<H>,
        id: StoreId,
        change: &StoreChange,
        arrays: Vec<Buffer>,
        is_built: bool,
    ) -> Result<()> {
        let number = self.number;
        let (store, commands) = self.open(id);
        match change {
            StoreChange::Settings { is_synchronous, is_averaged, compression, rule } => {
                let policy = Arc::make_mut(&mut store.policy);
                policy.is_synchronous = *is_synchronous;
                policy.is_averaged = *is_averaged;
                policy.compression = compression.as_deref().map(TwoBit::from_body).transpose()?;
                policy.rule = Rule::restore(rule)?;
                *commands = read_json(arrays.first().map_or(&[], |array| array))?;
            }
            StoreChange::Command(id, command) => {
                commands.execute(id.0, command.clone(), &mut BareHost, store)?;
                commands.done.insert(*id);
            }
            StoreChange::Key(saved) => {
                let value = Value::restore(&saved.info, number, &saved.value, arrays, &store.policy.rule)?;
                let history = KeyHistory { info: saved.info.clone(), applied: saved.applied.clone() };
                store.make_room()?;
                store.insert(saved.info.number, Key::new(value, Some(history)), None);
            }
            &StoreChange::Round { key, dtype, progress, ref pushes } => {
                let Some(slot) = store.slot_of(key) else {
                    ensure!(!is_built, "it logged a round of key {key}, which this copy lacks");
                    return Ok(());
                };
                let policy = store.policy.clone();
                let apply = |value: &mut Value| {
                    value.apply_logged(dtype, arrays, progress, &policy.rule, &policy.pool)
                };
                store.count_logged(slot, pushes);
                store.key(slot).map_or(Ok(()), |key| key.apply_logged_round(apply, pushes))?;
            }
            StoreChange::TableCommands
            | StoreChange::TableCommand(_)
            | StoreChange::Table { .. }
            | StoreChange::Rows(_) => {
                let tables = store.tables.get_or_insert_with(|| node.new_tables(number, id));
                tables.available().map_or(Ok(()), |tables| tables.apply_logged(change, &arrays))?;
            }
            StoreChange::Free => self.free(id, &mut Outbox::default()),
        }
        Ok(())
    }
}

//! The commands for a shard's owner: each that changes a store is carried out once, and logged.

use crate::base::json::json;
use crate::base::{Bytes, Result, bail};
use crate::protocol::change::StoreChange;
use crate::protocol::checkpoint::CheckpointStep;
use crate::protocol::{CallTag, Command, NodeId, Outbox, StoreCommand};
use crate::server::commands::Commands;
use crate::server::host::BareHost;
use crate::server::store::Store;

/// Whether the shard's other copies must carry it out too.
fn is_replicated(command: &Command) -> bool {
    match command {
        Command::Optimizer { is_dry_run, .. } => !is_dry_run,
        Command::Store(command) => matches!(command, StoreCommand::Average(_) | StoreCommand::Leave),
        Command::Control { .. }
        | Command::MultiPrecision
        | Command::Synchronous
        | Command::Compression(_) => true,
        Command::Stop
        | Command::Profiler(_)
        | Command::Probe
        | Command::Checkpoint(_)
        | Command::Tables(_) => false,
    }
}

/// Carries out a command for a store's keys, and returns the reply's body.
pub fn execute(
    (store, commands): &mut (Store, Commands),
    from: NodeId,
    tag: CallTag,
    command: Command,
    out: &mut Outbox,
) -> Result<Vec<u8>> {
    let id = (from.without_lane(), tag.id);
    match &command {
        Command::Control { head, .. } if *head != 0 => {
            bail!("command {head} is for a controller, which a job that survives losses cannot have")
        }
        Command::Checkpoint(message) if message.step() == CheckpointStep::Commit => {
            let reply = commands.execute(from, command, &mut BareHost, store);
            if store.policy.is_logged {
                log_settings(store, commands, out);
                (0..store.len()).for_each(|slot| store.log_key(slot, out));
            }
            reply
        }
        _ if !is_replicated(&command) => commands.execute(from, command, &mut BareHost, store),
        _ if commands.done.contains(id) => Ok(Vec::new()),
        _ => {
            let reply = commands.execute(from, command.clone(), &mut BareHost, store)?;
            commands.done.insert(id);
            if store.policy.is_logged {
                out.log(store.id, StoreChange::Command(id, command), Vec::new());
            }
            Ok(reply)
        }
    }
}

/// Logs all of a store but its keys and tables.
pub fn log_settings(store: &Store, commands: &Commands, out: &mut Outbox) {
    let policy = &store.policy;
    let settings = StoreChange::Settings {
        is_synchronous: policy.is_synchronous,
        is_averaged: policy.is_averaged,
        compression: policy.compression.map(|compression| compression.body()),
        rule: policy.rule.save(),
    };
    out.log(store.id, settings, vec![Bytes::from(json(commands))]);
}

//! A store's side of saving and loading. A load is staged whole before any of it takes effect.

use std::sync::Arc;

use super::optimizers::StoredValues;
use super::value::Rule;
use crate::base::limits::ensure_memory;
use crate::base::{Buffer, Bytes, Result, ensure, error};
use crate::optimizer::{Optimizer, Spec};
use crate::protocol::checkpoint::{BLOCK_BYTES, CheckpointMessage, CheckpointStep};

/// A key that a load is about to replace.
struct Staged {
    key: u32,
    rounds: u64,
    updates: Option<u64>,
    own_rule: Option<Rule>,
    tensors: Vec<Buffer>,
}

/// One worker's save or load in progress.
#[derive(Default)]
pub struct CheckpointSession {
    exported: Vec<Bytes>,
    /// The store's rule after the load, if the file has one.
    rule: Option<Rule>,
    staged: Vec<Staged>,
    /// The settings of the last key that had its own, with their pickle. The next key often shares them.
    latest_spec: Option<(Vec<u8>, Arc<Spec>)>,
}

impl CheckpointSession {
    /// Takes one step, and returns the reply.
    pub fn step(
        &mut self,
        message: CheckpointMessage,
        values: &mut impl StoredValues,
    ) -> Result<CheckpointMessage> {
        let step = CheckpointStep::try_from(message.step)
            .map_err(|_| error!("this server does not know checkpoint command {}", message.step))?;
        let offset = usize::try_from(message.offset).unwrap_or(usize::MAX);
        let outside = || error!("there is no byte {} of part {}", message.offset, message.tensor);
        let rule = values.rule();
        let mut reply = CheckpointMessage::default();
        match step {
            CheckpointStep::Discard => *self = Self::default(),
            CheckpointStep::Count => {
                reply.rounds = values.with_value(message.key, |value| Ok(value.rounds()))?
            }
            CheckpointStep::Describe | CheckpointStep::Export => {
                if step == CheckpointStep::Export {
                    self.exported = values.with_value(message.key, |value| value.export(&rule))?;
                }
                reply = values.with_value(message.key, |value| value.describe(&rule))?;
            }
            CheckpointStep::Read => {
                let tensor = self.exported.get(message.tensor as usize);
                let rest = tensor.and_then(|tensor| tensor.get(offset..)).ok_or_else(outside)?;
                let block = &rest[..rest.len().min(BLOCK_BYTES)];
                // It is copied twice more on its way out.
                ensure_memory(4 * block.len())?;
                reply.bytes = block.to_vec();
            }
            CheckpointStep::GetOptimizer => {
                if let Some(optimizer) = rule.optimizer() {
                    let (updates, carried) = optimizer.progress();
                    reply = CheckpointMessage {
                        bytes: optimizer.spec().to_pickle(),
                        updates: Some(updates),
                        carried,
                        ..reply
                    };
                }
            }
            CheckpointStep::Begin => {
                let restore = |updates| {
                    Ok(Optimizer::restore(
                        Spec::from_pickle(&message.bytes)?.into(),
                        updates,
                        message.carried,
                    )
                    .into())
                };
                *self = Self { rule: message.updates.map(restore).transpose()?, ..Self::default() };
            }
            CheckpointStep::Stage => self.stage(message, values)?,
            CheckpointStep::Write => {
                let tensor =
                    self.staged.last_mut().and_then(|staged| staged.tensors.get_mut(message.tensor as usize));
                let block =
                    tensor.and_then(|tensor| tensor.get_mut(offset..)?.get_mut(..message.bytes.len()));
                block.ok_or_else(outside)?.copy_from_slice(&message.bytes);
            }
            CheckpointStep::Commit => std::mem::take(self).commit(values)?,
        }
        Ok(reply)
    }

    fn stage(&mut self, message: CheckpointMessage, values: &mut impl StoredValues) -> Result<()> {
        let CheckpointMessage { key, rounds, updates, carried, .. } = message;
        ensure!(
            self.staged.last().is_none_or(|last| last.key < key),
            "keys must be staged in ascending order"
        );
        let is_full = self.staged.len() == self.staged.capacity();
        ensure_memory(512 + if is_full { 2 * size_of_val(&self.staged[..]) } else { 0 })?;
        let own_rule = match message.own_optimizer {
            Some(pickle) if pickle.is_empty() => Some(Rule::default()),
            Some(pickle) => {
                Some(Optimizer::restore(self.spec(pickle)?, updates.unwrap_or(0), carried).into())
            }
            None => None,
        };
        let optimizer = own_rule.as_ref().or(self.rule.as_ref()).and_then(Rule::optimizer);
        let tensors = values.with_value(key, |value| value.make_room(&message.tensors, optimizer))?;
        self.staged.push(Staged { key, rounds, updates, own_rule, tensors });
        Ok(())
    }

    fn spec(&mut self, pickle: Vec<u8>) -> Result<Arc<Spec>> {
        let known = self.latest_spec.take().filter(|(latest, _)| *latest == pickle);
        let spec = known.map_or_else(|| Spec::from_pickle(&pickle).map(Arc::new), |(_, spec)| Ok(spec))?;
        Ok(self.latest_spec.insert((pickle, spec)).1.clone())
    }

    fn commit(self, values: &mut impl StoredValues) -> Result<()> {
        for Staged { key, rounds, updates, own_rule, tensors } in self.staged {
            values.with_value(key, |value| {
                let saved_rule = own_rule.as_ref().or(self.rule.as_ref());
                value.import(tensors, rounds, saved_rule.and_then(Rule::optimizer).zip(updates))?;
                // A key for which the file names no optimizer at all keeps the one that it has.
                if saved_rule.is_some() {
                    value.set_own_rule(own_rule);
                }
                Ok(())
            })?;
        }
        self.rule.into_iter().for_each(|rule| values.set_rule(rule));
        Ok(())
    }
}

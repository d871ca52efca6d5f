//! A copy that takes the log from the one before it, applies it, and passes it on.

use super::{Arriving, Replica};
use crate::base::{Buffer, Bytes, Result, bail, ensure, error};
use crate::protocol::change::{Change, StoreChange};
use crate::protocol::recovery::Recovery;
use crate::protocol::{Message, Outbox};
use crate::server::node::Node;
use crate::server::replication::chain::{Chain, Entry};

impl Replica {
    /// Takes a message from the copy before it. An error ends the link.
    pub fn hear_predecessor<H>(
        &mut self,
        node: &mut Node<H>,
        message: Message,
        out: &mut Outbox,
    ) -> Result<()> {
        self.has_heard = true;
        match (message, &mut self.arriving) {
            (Message::Control(control), None) => {
                let Some(Recovery::Change { position, change, arrays: count }) = control.into_recovery()
                else {
                    bail!("it sent a message that is no change to a shard");
                };
                self.arriving = Some(Arriving { position, change, arrays: Vec::new(), count });
            }
            (Message::Request(request), Some(arriving)) if request.values.is_whole() => {
                arriving.arrays.push(request.values.bytes.into_buffer(&self.shard.policy.pool)?)
            }
            _ => bail!("it sent the log of a shard out of order"),
        }
        if let Some(entry) = self.arriving.take_if(|arriving| arriving.arrays.len() == arriving.count)
            && let Err(error) = self.take_entry(node, entry, out)
        {
            self.is_halted = true;
            node.member.abort(
                &error.prefixed(format_args!("cannot keep its copy of shard {}", self.shard.number)),
                out,
            );
        }
        Ok(())
    }

    fn take_entry<H>(
        &mut self,
        node: &Node<H>,
        Arriving { position, change, arrays, .. }: Arriving,
        out: &mut Outbox,
    ) -> Result<()> {
        match position {
            None => self.parts += 1,
            // A new predecessor does not know how much of the log this copy has.
            Some(position) if position <= self.chain.position() => return Ok(()),
            Some(position) => {
                ensure!(position == self.chain.position() + 1, "its log has a gap before entry {position}");
                if self.chain.successor().is_some() {
                    let copy = |array: &Buffer| self.shard.policy.pool.copy_of(array).map(Bytes::from);
                    let arrays = arrays.iter().map(copy).collect::<Result<_>>()?;
                    self.chain.append(Entry { change: change.clone(), arrays }, out);
                } else {
                    self.chain.skip();
                }
            }
        }
        match &*change {
            Change::Begin { .. } | Change::End if self.is_built => {
                return Err(error!("it was sent a second snapshot"));
            }
            Change::Begin { position, freed } => {
                self.chain = Chain::starting_at(*position);
                self.freed.clone_from(freed);
            }
            Change::End => self.is_built = true,
            Change::Store(id, _) if self.freed.contains(id) => {}
            Change::Store(id, change) => {
                self.freed.extend((*change == StoreChange::Free).then_some(id));
                self.shard.apply_logged(node, *id, change, arrays, self.is_built)?;
            }
        }
        Ok(())
    }
}

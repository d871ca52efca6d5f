//! Makes one operation of a push and the pull that follows it. `held` says which pushes still wait for that.

use std::time::Duration;

use super::operations::Operations;
use crate::cluster::Member;
use crate::engine::Array;
use crate::protocol::{Outbox, StoreId};
use crate::trace::Operation;

impl Operations {
    /// Has a pull into `target` travel with the key's push of the call before, if that has been held back.
    pub(super) fn join_push(
        &mut self,
        (store, key): (StoreId, usize),
        target: &Array,
        member: &Member,
        out: &mut Outbox,
    ) -> bool {
        let Some((_, entry)) = self.stores.get_mut(&store).map(|directory| directory.keys.get_mut(key))
        else {
            return false;
        };
        let Some(slot) = entry.last_operation.map(|slot| slot as usize) else { return false };
        let push = &mut self.slots[slot];
        entry.expects_pull = push.operation == Operation::Push
            && self.held.is_of_last_call(push.position.in_worker)
            && !target.layout().is_sparse();
        let is_fused =
            entry.expects_pull && push.is_held && push.is_ready() && push.fuse(&self.engine, target);
        if is_fused {
            push.is_held = false;
            self.start(slot, member, out);
        }
        is_fused
    }

    /// Notes that a call has submitted all its transfers, and sends the pushes that waited for it in vain.
    #[inline]
    pub fn end_call(&mut self, member: &Member, out: &mut Outbox) {
        self.held.end_call();
        self.send_held(member, out);
    }

    /// Sends every push that still waits for its pull.
    pub fn stop_holding(&mut self, member: &Member, out: &mut Outbox) {
        self.held.give_up();
        self.send_held(member, out);
    }

    /// Sends those that have waited long enough by `now`, and returns when others will have.
    pub fn review_held(&mut self, now: Duration, member: &Member, out: &mut Outbox) -> Option<Duration> {
        let deadline = self.held.advance(now);
        self.send_held(member, out);
        deadline
    }

    /// Whether a push has been held back since the last [`review_held`](Self::review_held).
    pub fn has_newly_held(&self) -> bool {
        self.held.needs_the_time()
    }

    #[inline]
    fn send_held(&mut self, member: &Member, out: &mut Outbox) {
        while let Some((slot, number)) = self.held.pop_due() {
            let push = self.slots.get_mut(slot).filter(|push| push.position.in_worker == number);
            if push.is_some_and(|push| std::mem::take(&mut push.is_held)) {
                self.start(slot, member, out);
            }
        }
    }
}

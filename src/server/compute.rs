//! Work for compute threads. Each large key is pinned to one of them, and the growing tables have one of their own.

use std::sync::Arc;

use super::key::{Key, Spares};
use super::policy::Policy;
use super::request::Work;
use super::tables::TableTask;
use super::threads;
use crate::cluster::Member;
use crate::protocol::{Outbox, StoreId};

/// Keys of at least this many bytes are worth the hand-off.
const MIN_BYTES: usize = 256 << 10;

/// Work on one key, or on a store's tables. It owns them until it is given back.
pub struct ComputeTask {
    /// The thread that must run it.
    pub thread: usize,
    /// The id of the shard's copy that it is for, in a job that survives losses.
    pub(super) copy: u32,
    pub(super) store: StoreId,
    pub(super) subject: Subject,
    pub(super) policy: Arc<Policy>,
    pub(super) replies: Outbox,
}

#[expect(clippy::large_enum_variant, reason = "a box would cost each key's task an allocation")]
pub(super) enum Subject {
    Key { slot: usize, key: Key, work: Vec<Work> },
    Tables(Box<TableTask>),
}

impl ComputeTask {
    pub fn is_for_tables(&self) -> bool {
        matches!(self.subject, Subject::Tables(_))
    }

    pub fn run(&mut self) {
        match &mut self.subject {
            Subject::Key { key, work, .. } => {
                let spares = &mut Spares::default();
                work.drain(..).for_each(|work| key.handle(work, &self.policy, spares, &mut self.replies));
            }
            Subject::Tables(task) => task.run(&self.policy, &mut self.replies),
        }
    }
}

/// What a server has for its compute threads to do.
#[derive(Default)]
pub struct ComputeQueue {
    /// The bytes pinned to each thread.
    pub loads: Vec<usize>,
    pub ready: Vec<ComputeTask>,
    /// How many keys are with the threads, or on their way there.
    pub away: usize,
    /// Whether a command waits for them all to come back. Meanwhile no more are handed out.
    pub is_draining: bool,
    /// For the keys that the event loop handles itself.
    pub spares: Spares,
}

impl ComputeQueue {
    /// Decides how many threads the keys get, at the first need of one. By then the workers' links are known.
    pub fn plan_threads(&mut self, member: &Member, cores: usize) {
        // Copies of a shard are the same only if its keys change one at a time.
        if self.loads.is_empty() && member.follower.is_none() {
            self.loads = vec![0; threads::for_sums(member, cores)];
        }
    }

    /// The thread for a new key of this size, if it should have one. That is added to its store's `pinned`.
    pub fn pin(&mut self, bytes: usize, pinned: &mut Vec<(usize, usize)>) -> Option<u8> {
        let lightest = self.loads.iter_mut().enumerate().min_by_key(|(_, load)| **load);
        let (thread, load) = lightest.filter(|_| bytes >= MIN_BYTES)?;
        *load += bytes;
        pinned.push((thread, bytes));
        thread.try_into().ok()
    }

    /// Forgets the keys of a store that has been freed.
    pub fn unpin(&mut self, pinned: &[(usize, usize)]) {
        pinned.iter().for_each(|&(thread, bytes)| self.loads[thread] -= bytes);
    }
}

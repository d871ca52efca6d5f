//! One GPU's unfinished copies, and which of them may start.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::cuda::Event;
use crate::engine::{Blocked, Claim, StorageId};

/// Small copies are made together, up to about this many bytes, because each wait for the GPU costs as much as they.
const BATCH_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    ToHost,
    ToGpu,
}

/// A copy between an array on a GPU and its mirror.
pub struct Job {
    pub direction: Direction,
    pub on_gpu: Claim,
    pub mirror: Claim,
    /// The end of the work that the program had queued when it made the call.
    pub after: Arc<Event>,
}

impl Job {
    fn awaited_storage(&self) -> Option<StorageId> {
        let claims = [&self.on_gpu, &self.mirror];
        claims.into_iter().find(|claim| !claim.has_turn()).map(|claim| claim.array().storage_id())
    }
}

#[derive(Default)]
pub struct Queue {
    /// By their numbers. One that a thread has taken leaves `None` until it has finished.
    jobs: BTreeMap<usize, Option<Job>>,
    issued: usize,
    taken: usize,
    blocked: Blocked,
    /// Those whose turn has come, for each direction.
    due: [VecDeque<usize>; 2],
}

impl Queue {
    /// Jobs must come in the order of their claims.
    pub fn add(&mut self, job: Job) {
        self.jobs.insert(self.issued, Some(job));
        self.place(self.issued);
        self.issued += 1;
    }

    /// Notes that a turn at this storage has ended.
    pub fn release(&mut self, storage: StorageId) {
        self.blocked.release(storage);
        while let Some(number) = self.blocked.pop(|number| self.jobs[&number].as_ref()?.awaited_storage()) {
            self.place(number);
        }
    }

    fn place(&mut self, number: usize) {
        let Some(job) = &self.jobs[&number] else { return };
        match job.awaited_storage() {
            Some(storage) => self.blocked.wait_for(storage, number as u64, number),
            None => self.due[job.direction as usize].push_back(number),
        }
    }

    pub fn has_due(&self, direction: Direction) -> bool {
        !self.due[direction as usize].is_empty()
    }

    /// The next copies to make together, all of one call. A job that is due may still wait for a link to let go of
    /// its mirror.
    pub fn take_batch(&mut self, direction: Direction) -> (Vec<usize>, Vec<Job>) {
        let due = &mut self.due[direction as usize];
        let (mut numbers, mut batch) = (Vec::new(), Vec::<Job>::new());
        let (mut at, mut bytes) = (0, 0);
        while let Some(slot) = due.get(at).and_then(|number| self.jobs.get_mut(number)) {
            let Some(job) = slot.as_ref().filter(|job| job.mirror.is_ready()) else {
                at += 1;
                continue;
            };
            bytes += job.mirror.array().layout().bytes();
            if batch
                .first()
                .is_some_and(|first| bytes > BATCH_BYTES || !Arc::ptr_eq(&first.after, &job.after))
            {
                break;
            }
            batch.extend(slot.take());
            numbers.extend(due.remove(at));
        }
        self.taken += batch.len();
        (numbers, batch)
    }

    pub fn finish(&mut self, numbers: &[usize]) {
        self.taken -= numbers.len();
        for number in numbers {
            self.jobs.remove(number);
        }
    }

    pub fn is_busy(&self) -> bool {
        let is_ready = |number| self.jobs[number].as_ref().is_some_and(|job: &Job| job.mirror.is_ready());
        self.taken > 0 || self.due.iter().flatten().any(is_ready)
    }

    pub fn issued(&self) -> usize {
        self.issued
    }

    pub fn has_finished_before(&self, number: usize) -> bool {
        self.jobs.range(..number).next().is_none()
    }
}

//! One GPU's unfinished copies, and which of them may start.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use super::gate::{ClosedGates, Gate};
use super::mirror::PIECE_BYTES;
use crate::base::{Bytes, Error, Result};
use crate::engine::{Blocked, Claim, StorageId};

/// Small copies are made together, up to about this many bytes, because each wait for the GPU costs as much as they.
const BATCH_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    ToHost,
    ToGpu,
}

/// A copy between an array on a GPU and its mirror.
pub struct CopyTask {
    pub direction: Direction,
    /// A call's views of one storage share a claim, or they would be copied one by one.
    pub on_gpu: Arc<Claim>,
    pub address: u64,
    pub mirror: Claim,
    pub gate: Arc<Gate>,
    /// The pieces that have gone ahead.
    pub copied: Vec<Range<usize>>,
}

/// Part of a copy to the GPU, whose operation is still writing the rest.
pub struct Piece {
    task: usize,
    offset: usize,
    pub address: u64,
    pub bytes: Bytes,
}

impl Piece {
    fn task_in<'a>(&self, tasks: &'a BTreeMap<usize, Option<CopyTask>>) -> Option<&'a CopyTask> {
        tasks.get(&self.task)?.as_ref()
    }
}

/// What a thread does next.
pub enum Batch {
    Tasks(Vec<usize>, Vec<CopyTask>),
    Pieces(Vec<Piece>),
}

impl CopyTask {
    /// Why it is not to be made.
    pub fn cancellation(&self) -> Option<Error> {
        self.gate.outcome()?.clone().err()
    }

    pub fn bytes(&self) -> usize {
        self.mirror.array().layout().bytes()
    }

    /// The ranges that have not gone ahead.
    pub fn uncopied(&mut self) -> Vec<Range<usize>> {
        self.copied.sort_unstable_by_key(|range| range.start);
        let starts = [0].into_iter().chain(self.copied.iter().map(|range| range.end));
        let ends = self.copied.iter().map(|range| range.start).chain([self.bytes()]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|range| !range.is_empty()).collect()
    }

    fn may_touch_gpu(&self) -> bool {
        self.gate.outcome().is_some() && self.on_gpu.has_turn()
    }

    fn awaited_storage(&self) -> Option<StorageId> {
        let claims = [&*self.on_gpu, &self.mirror];
        claims.into_iter().find(|claim| !claim.has_turn()).map(|claim| claim.array().storage_id())
    }
}

#[derive(Default)]
pub struct Queue {
    /// By their numbers. One that a thread has taken leaves `None` until it has finished.
    tasks: BTreeMap<usize, Option<CopyTask>>,
    issued: usize,
    taken: usize,
    /// A task waits for its gate, then for its turns, and then for a thread.
    pub gates: ClosedGates,
    blocked: Blocked,
    /// Those whose turn has come, for each direction.
    due: [VecDeque<usize>; 2],
    /// The copies to the GPU that may be given pieces, and those pieces.
    large_uploads: Vec<(StorageId, usize)>,
    pieces: Vec<Piece>,
}

impl Queue {
    /// Tasks must come in the order of their claims.
    pub fn add(&mut self, task: CopyTask) {
        if task.direction == Direction::ToGpu && task.bytes() > PIECE_BYTES {
            self.large_uploads.push((task.mirror.array().storage_id(), self.issued));
        }
        let gate = task.gate.clone();
        self.tasks.insert(self.issued, Some(task));
        match gate.outcome() {
            Some(_) => self.place(self.issued),
            None => self.gates.add(&gate, self.issued),
        }
        self.issued += 1;
    }

    pub fn open(&mut self, gate: &Arc<Gate>, outcome: Result<()>) {
        self.gates.open_first(gate, outcome).into_iter().for_each(|number| self.place(number));
    }

    /// Fails the tasks behind the closed gates that `is_cancelled` picks.
    pub fn cancel(&mut self, is_cancelled: impl Fn(&Arc<Gate>) -> bool, error: &Error) {
        self.gates.cancel(is_cancelled, error).into_iter().for_each(|number| self.place(number));
    }

    /// Notes that a turn at this storage has ended.
    pub fn release(&mut self, storage: StorageId) {
        self.blocked.release(storage);
        while let Some(number) = self.blocked.pop(|number| self.tasks[&number].as_ref()?.awaited_storage()) {
            self.place(number);
        }
    }

    fn place(&mut self, number: usize) {
        let Some(task) = &self.tasks[&number] else { return };
        match task.awaited_storage() {
            Some(storage) => self.blocked.wait_for(storage, number as u64, number),
            None => self.due[task.direction as usize].push_back(number),
        }
    }

    /// Takes a piece that the operation which has its turn at a `mirror` has written, if a task follows that.
    pub fn add_piece(&mut self, mirror: StorageId, offset: usize, bytes: Bytes) {
        let waiting = self.large_uploads.iter().filter(|(storage, _)| *storage == mirror);
        let next = waiting.filter_map(|&(_, number)| Some((number, self.tasks[&number].as_ref()?))).next();
        if let Some((number, task)) = next.filter(|(_, task)| task.mirror.follows_one_write()) {
            self.pieces.push(Piece {
                task: number,
                offset,
                address: task.address.wrapping_add(offset as u64),
                bytes,
            });
        }
    }

    /// Removes the pieces that may go, and drops those of cancelled tasks.
    fn take_pieces(&mut self) -> Vec<Piece> {
        let due = self
            .pieces
            .extract_if(.., |piece| piece.task_in(&self.tasks).is_some_and(CopyTask::may_touch_gpu));
        due.filter(|piece| piece.task_in(&self.tasks).is_some_and(|task| task.cancellation().is_none()))
            .collect()
    }

    fn has_due_pieces(&self) -> bool {
        self.pieces.iter().filter_map(|piece| piece.task_in(&self.tasks)).any(CopyTask::may_touch_gpu)
    }

    /// Call it before dropping the piece, which holds its task back.
    pub fn finish_piece(&mut self, piece: &Piece, is_copied: bool) {
        self.taken -= 1;
        if let Some(Some(task)) = self.tasks.get_mut(&piece.task).filter(|_| is_copied) {
            task.copied.push(piece.offset..piece.offset + piece.bytes.len());
        }
    }

    pub fn has_due(&self, direction: Direction) -> bool {
        !self.due[direction as usize].is_empty() || (direction == Direction::ToGpu && self.has_due_pieces())
    }

    /// The next copies to make together. A task that is due may still wait for a link to let go of
    /// its mirror.
    pub fn take_batch(&mut self, direction: Direction) -> Option<Batch> {
        if direction == Direction::ToGpu && self.has_due_pieces() {
            let pieces = self.take_pieces();
            self.taken += pieces.len();
            return Some(Batch::Pieces(pieces));
        }
        let due = &mut self.due[direction as usize];
        let (mut numbers, mut batch) = (Vec::new(), Vec::<CopyTask>::new());
        let (mut at, mut bytes) = (0, 0);
        while let Some(slot) = due.get(at).and_then(|number| self.tasks.get_mut(number)) {
            let Some(task) = slot.as_ref().filter(|task| task.mirror.is_ready()) else {
                at += 1;
                continue;
            };
            bytes += task.bytes();
            if !batch.is_empty() && bytes > BATCH_BYTES {
                break;
            }
            batch.extend(slot.take());
            numbers.extend(due.remove(at));
        }
        self.taken += batch.len();
        (!batch.is_empty()).then_some(Batch::Tasks(numbers, batch))
    }

    pub fn finish(&mut self, numbers: &[usize]) {
        self.taken -= numbers.len();
        for number in numbers {
            self.tasks.remove(number);
        }
        self.large_uploads.retain(|(_, number)| !numbers.contains(number));
    }

    pub fn is_busy(&self) -> bool {
        let is_ready =
            |number| self.tasks[number].as_ref().is_some_and(|task: &CopyTask| task.mirror.is_ready());
        self.taken > 0
            || !self.gates.is_empty()
            || self.has_due_pieces()
            || self.due.iter().flatten().any(is_ready)
    }

    pub fn issued(&self) -> usize {
        self.issued
    }

    pub fn has_finished_before(&self, number: usize) -> bool {
        self.tasks.range(..number).next().is_none()
    }
}

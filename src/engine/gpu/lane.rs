//! Makes the copies of one direction, and passes their failures on.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::mirror::PIECE_BYTES;
use super::queue::{CopyTask, Direction, Piece};
use crate::base::{Error, Result};
use crate::cuda::{Gpu, Memcpy, Stream};
use crate::engine::{Access, Engine};
use crate::trace::{COPY_CATEGORY, Event, Name, recorder};

pub struct Lane<'a> {
    direction: Direction,
    stream: &'a Stream,
    engine: &'a Engine,
    name: Name,
}

impl<'a> Lane<'a> {
    pub fn new(gpu: &Gpu, direction: Direction, stream: &'a Stream, engine: &'a Engine) -> Self {
        let name = Name::new(COPY_CATEGORY, &format!("copy {} {gpu}", ["from", "to"][direction as usize]));
        Self { direction, stream, engine, name }
    }

    /// Makes a batch of copies, and lets go of their arrays.
    pub fn run(&self, batch: Vec<CopyTask>) {
        let mut tasks = Vec::with_capacity(batch.len());
        for task in batch {
            match task.cancellation() {
                Some(error) => self.conclude(task, Err(error)),
                None if self.direction == Direction::ToHost && task.bytes() > PIECE_BYTES => {
                    self.download_in_pieces(task)
                }
                None => tasks.push(task),
            }
        }
        if tasks.is_empty() {
            return;
        }
        let outcomes = self.recorded(|| {
            Ok(match self.direction {
                Direction::ToHost => self.download(&tasks),
                Direction::ToGpu => self.upload(&mut tasks),
            })
        });
        let outcomes = outcomes.unwrap_or_else(|error| vec![Err(error); tasks.len()]);
        tasks.into_iter().zip(outcomes).for_each(|(task, outcome)| self.conclude(task, outcome));
    }

    fn conclude(&self, CopyTask { on_gpu, mirror, .. }: CopyTask, outcome: Result<()>) {
        if self.direction == Direction::ToGpu {
            let fault = mirror.take_fault().or_else(|| outcome.err().map(|error| self.engine.fail(error)));
            on_gpu.conclude(fault.as_ref());
        } else if let Some(state) = mirror.array().mirror() {
            state.end_download(outcome).ok();
        }
        drop((Access::from(mirror), Arc::into_inner(on_gpu).map(Access::from)));
    }

    pub fn upload_piece(&self, piece: &Piece) -> Result<()> {
        self.recorded(|| self.stream.copy_one(Memcpy::ToGpu(&piece.bytes, piece.address)))
    }

    fn download(&self, tasks: &[CopyTask]) -> Vec<Result<()>> {
        let mut mirrors: Vec<_> = tasks.iter().map(|task| task.mirror.write()).collect();
        self.stream.copy(tasks.iter().zip(&mut mirrors).map(|(task, to)| Memcpy::ToHost(task.address, to)))
    }

    fn upload(&self, tasks: &mut [CopyTask]) -> Vec<Result<()>> {
        let mut parts = Vec::new();
        // Nothing more is copied for an operation that has failed.
        for (place, task) in tasks.iter_mut().enumerate().filter(|(_, task)| !task.mirror.has_fault()) {
            for range in task.uncopied() {
                parts.push((place, task.address.wrapping_add(range.start as u64), task.mirror.bytes(range)));
            }
        }
        let copied = self.stream.copy(parts.iter().map(|(_, address, from)| Memcpy::ToGpu(from, *address)));
        let mut outcomes = vec![Ok(()); tasks.len()];
        for (&(place, ..), copied) in parts.iter().zip(copied).filter(|(_, copied)| copied.is_err()) {
            outcomes[place] = copied;
        }
        outcomes
    }

    /// Gives up the mirror's claim after the first piece. The window onto it then holds off all but an operation that
    /// can follow the copy.
    fn download_in_pieces(&self, task: CopyTask) {
        let CopyTask { on_gpu, address, mirror, .. } = task;
        let (array, mut window) = (mirror.array().clone(), mirror.write());
        let Some(state) = array.mirror() else { return };
        let mut claim = Some(Access::from(mirror));
        let outcome = self.recorded(|| {
            self.stream.download_in_pieces(address, &mut window, PIECE_BYTES, |filled| {
                state.note_filled(filled);
                if claim.take().is_none() {
                    self.engine.announce_release(array.storage_id());
                }
            })
        });
        // A server may have added the first pieces to its round, and cannot take them out again.
        if let (Err(error), Some(driver)) = (state.end_download(outcome), self.engine.driver()) {
            driver.abort(&format!("a push was cut short: {error}")).ok();
        }
        drop((window, claim, Arc::into_inner(on_gpu).map(Access::from)));
    }

    fn recorded<T>(&self, copy: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = recorder::now();
        let outcome =
            catch_unwind(AssertUnwindSafe(copy)).unwrap_or_else(|panic| Err(Error::from_panic(&*panic)));
        if start != 0 {
            recorder::record(Event::Span { name: self.name, start, end: recorder::now() });
        }
        outcome
    }
}

//! Makes the copies of one direction, and passes their failures on.
//!
//! It sleeps until the program's own work has ended, and only then queues a copy. So nothing of ours ever waits on
//! the GPU, and a copy's span in the timeline is the copy alone.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::mirror::PIECE_BYTES;
use super::queue::{Direction, Job, Piece};
use crate::base::{Error, Result};
use crate::cuda::{Event, Gpu, Memcpy, Stream};
use crate::engine::{Access, Engine};
use crate::trace::{self, COPY_CATEGORY, GPU_WAIT_CATEGORY, Name, recorder};

pub struct Lane<'a> {
    direction: Direction,
    stream: &'a Stream,
    engine: &'a Engine,
    waiting: Name,
    copying: Name,
}

impl<'a> Lane<'a> {
    pub fn new(gpu: &Gpu, direction: Direction, stream: &'a Stream, engine: &'a Engine) -> Self {
        let waiting = Name::new(GPU_WAIT_CATEGORY, &format!("wait for {gpu}"));
        let copying = Name::new(COPY_CATEGORY, &format!("copy {} {gpu}", ["from", "to"][direction as usize]));
        Self { direction, stream, engine, waiting, copying }
    }

    /// Makes some copies of one call, and lets go of their arrays.
    pub fn run(&self, mut jobs: Vec<Job>) {
        if self.direction == Direction::ToHost && jobs[0].bytes() > PIECE_BYTES {
            return jobs.into_iter().for_each(|job| self.download_in_pieces(job));
        }
        let outcomes = self.after(&jobs[0].after.clone(), || {
            Ok(match self.direction {
                Direction::ToHost => self.download(&jobs),
                Direction::ToGpu => self.upload(&mut jobs),
            })
        });
        let outcomes = outcomes.unwrap_or_else(|error| vec![Err(error); jobs.len()]);
        for (Job { on_gpu, mirror, .. }, outcome) in jobs.into_iter().zip(outcomes) {
            if self.direction == Direction::ToGpu {
                let fault =
                    mirror.take_fault().or_else(|| outcome.err().map(|error| self.engine.fail(error)));
                on_gpu.conclude(fault.as_ref());
            } else if let Some(state) = mirror.array().mirror() {
                state.end_download(outcome).ok();
            }
            drop([mirror, on_gpu].map(Access::from));
        }
    }

    pub fn upload_piece(&self, piece: &Piece) -> Result<()> {
        self.after(&piece.after, || self.stream.copy_one(Memcpy::ToGpu(&piece.bytes, piece.address)))
    }

    fn download(&self, jobs: &[Job]) -> Vec<Result<()>> {
        let mut mirrors: Vec<_> = jobs.iter().map(|job| job.mirror.write()).collect();
        self.stream.copy(jobs.iter().zip(&mut mirrors).map(|(job, to)| Memcpy::ToHost(job.address(), to)))
    }

    fn upload(&self, jobs: &mut [Job]) -> Vec<Result<()>> {
        let mut parts = Vec::new();
        // Nothing more is copied for an operation that has failed.
        for (place, job) in jobs.iter_mut().enumerate().filter(|(_, job)| !job.mirror.has_fault()) {
            for range in job.uncopied() {
                parts.push((place, job.address().wrapping_add(range.start as u64), job.mirror.bytes(range)));
            }
        }
        let copied = self.stream.copy(parts.iter().map(|(_, address, from)| Memcpy::ToGpu(from, *address)));
        let mut outcomes = vec![Ok(()); jobs.len()];
        for (&(place, ..), copied) in parts.iter().zip(copied).filter(|(_, copied)| copied.is_err()) {
            outcomes[place] = copied;
        }
        outcomes
    }

    /// Gives up the mirror's claim after the first piece. The window onto it then holds off all but an operation that
    /// can follow the copy.
    fn download_in_pieces(&self, job: Job) {
        let address = job.address();
        let Job { on_gpu, mirror, after, .. } = job;
        let (array, mut window) = (mirror.array().clone(), mirror.write());
        let Some(state) = array.mirror() else { return };
        let mut claim = Some(Access::from(mirror));
        let outcome = self.after(&after, || {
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
        drop((window, claim, Access::from(on_gpu)));
    }

    /// Waits for the program's work, and then runs `copy`.
    fn after<T>(&self, work: &Event, copy: impl FnOnce() -> Result<T>) -> Result<T> {
        let run = || {
            if !work.has_happened() {
                recorded(self.waiting, || work.wait())?;
            }
            recorded(self.copying, copy)
        };
        catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))
    }
}

fn recorded<T>(name: Name, work: impl FnOnce() -> T) -> T {
    let start = recorder::now();
    let outcome = work();
    if start != 0 {
        recorder::record(trace::Event::Span { name, start, end: recorder::now() });
    }
    outcome
}

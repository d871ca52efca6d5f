//! Where the dashboard's statuses and timelines come from: the library's observer, or `recorded`.

use std::fmt;
use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use super::http::{Response, TimelineRequest};
use super::recorded::{self, RecordedJob};
use super::snapshot::Observation;
use crate::base::{Context, Error, Result, ensure};
use crate::node::observer::{JobLocation, Observer, scheduler_address};
use crate::timeline::{Input, Recording};

/// How many intervals a node may take to answer, before the rest are shown without it.
const PATIENCE_INTERVALS: u32 = 5;
/// A large recording is read less often, since the dashboard may share its processor with the job.
const PAUSE_PER_WORK: u32 = 3;

/// The job that a dashboard follows.
#[derive(Clone)]
pub enum Source {
    /// One that has a scheduler.
    Scheduler(JobLocation),
    /// The output folder of `kvscope record`.
    Recording(PathBuf),
}

/// What is kept from one observation to the next.
pub enum Follower {
    Scheduler { job: JobLocation, observer: Option<Box<Observer>> },
    Recording { job: RecordedJob, pause: Duration },
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scheduler(job) => f.write_str(&job.scheduler),
            Self::Recording(folder) => folder.display().fmt(f),
        }
    }
}

impl Source {
    /// Refuses one at which no job could ever appear.
    pub(super) fn check(&self) -> Result<()> {
        match self {
            Self::Scheduler(job) => drop(scheduler_address(&job.scheduler)?),
            Self::Recording(folder) => {
                ensure!(!folder.is_file(), "{self} is a file; give the folder of a recording")
            }
        }
        Ok(())
    }

    pub(super) fn follower(&self) -> Follower {
        match self.clone() {
            Self::Scheduler(job) => Follower::Scheduler { job, observer: None },
            Self::Recording(folder) => {
                Follower::Recording { job: RecordedJob::new(folder), pause: Duration::ZERO }
            }
        }
    }

    /// Captures the next seconds of a job with a scheduler. A recording has the last ones already.
    pub(super) fn timeline(&self, request: &TimelineRequest, stop: &AtomicBool) -> Result<Response> {
        let scratch =
            TempDir::with_prefix("kvscope-dashboard-").context(|| "cannot make a temporary folder")?;
        let path = scratch.path().join(request.file_name);
        let (inputs, gathered) = match self {
            Self::Scheduler(job) => {
                let gathered = job.connect()?.capture(request.duration, stop, &path)?;
                (gathered.files.iter().map(Input::from).collect(), Some(gathered))
            }
            Self::Recording(folder) => (recorded::last_moments(folder, request.duration)?, None),
        };
        Recording::load(&inputs, &|_| {})?.write(&path, &|_| {})?;
        // The open file outlasts its folder.
        let download = File::open(&path).and_then(|file| Response::download(request.file_name, file));
        let download = download.map_err(Error::new)?;
        Ok(match gathered.as_ref().map_or(&[][..], |gathered| &gathered.problems) {
            [] => download,
            all @ [first, ..] => download.with_header(
                "Kvscope-Warning",
                &format!("{} of the traces are missing or end early, such as that of {first}", all.len()),
            ),
        })
    }
}

impl Follower {
    /// Takes about `interval`. When a job has gone, the next in the same place is followed.
    pub fn observe(&mut self, interval: Duration) -> Observation {
        match self {
            Self::Scheduler { job, observer } => {
                let patience = interval.saturating_mul(PATIENCE_INTERVALS);
                let connect = || Ok(Box::new(job.connect()?.with_patience(patience)));
                let connected = observer.take().map_or_else(connect, Ok);
                let status = connected.and_then(|mut connected| {
                    let status = connected.status(interval)?;
                    *observer = Some(connected);
                    Ok(status)
                });
                status
                    .inspect_err(|_| std::thread::sleep(interval))
                    .map_or_else(Observation::Absent, Observation::Running)
            }
            Self::Recording { job, pause } => {
                std::thread::sleep(*pause);
                let started = Instant::now();
                let observation = job.observe().unwrap_or_else(Observation::Absent);
                *pause = interval.max(PAUSE_PER_WORK * started.elapsed());
                observation
            }
        }
    }
}

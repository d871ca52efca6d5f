//! Follows a job under `kvscope record`, which has no scheduler, through the traces that its workers write.
//!
//! The end of each worker's `file` is given to the ordinary report, and `history` samples the rest. So the work of one
//! observation does not grow with the length of the run.

mod file;
mod history;

use std::fs::{File, TryLockError};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use self::file::{RecorderFile, Step, unix_ms};
use self::history::History;
use super::snapshot::Observation;
use crate::analysis::Performance;
use crate::base::{Result, ensure, error, host_name};
use crate::node::observer::JobStatus;
use crate::timeline::{Input, RECORDING_PREFIX, Recording};

/// The recent steps are those of this long, within these bounds on their number.
const RECENT_MS: f64 = 5e3;
const LEAST_STEPS: usize = 8;
const MOST_STEPS: usize = 256;
/// The most that is read of all the traces together, and of each, for an observation and for a timeline.
const RECENT_BYTES: u64 = 128 << 20;
const RECENT_BYTES_EACH: u64 = 2 << 20;
const TIMELINE_BYTES: u64 = 256 << 20;
/// How far one worker's file may be ahead of another's, since each is written at its own moments.
const LEAD_MS: f64 = 1e3;
/// Where no lock can tell, a job has ended when its files have not grown for this long, and for this many steps.
const QUIET_MS: f64 = 60e3;
const QUIET_STEPS: f64 = 10.0;

pub struct RecordedJob {
    folder: PathBuf,
    history: History,
}

impl RecordedJob {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, history: History::default() }
    }

    pub fn observe(&mut self) -> Result<Observation> {
        let files = latest_run(&self.folder)?;
        let now = unix_ms(SystemTime::now());
        let reach = RECENT_BYTES_EACH.min(RECENT_BYTES / files.len() as u64);
        let last_steps = files.iter().filter_map(|file| file.last_step_before(file.length, reach));
        let last = last_steps.min_by_key(|step| step.number);
        let inputs: Vec<Input> = files.iter().map(|file| recent_steps(file, last, reach)).collect();
        // A job that has not made a step has no report.
        let report = Recording::load(&inputs, &|_| {})?.report().unwrap_or_default();
        let mut performance = Performance::from(report);
        if let Some(last) = last {
            performance.steps = u64::from(last.number) + 1;
            performance.idle_ms = (now - last.end_unix_ms).max(0.0);
            let own_last = files[0].last_step_before(files[0].length, reach).unwrap_or(last);
            performance.history = self.history.ranges(&files[0], own_last);
        }
        let is_running = is_locked(&files).unwrap_or_else(|| {
            let patience = QUIET_MS.max(QUIET_STEPS * performance.step_ms);
            files.iter().any(|file| now - file.modified_unix_ms < patience)
        });
        let status = JobStatus { performance: Some(performance), ..JobStatus::default() };
        Ok(if is_running { Observation::Running(status) } else { Observation::Ended(status) })
    }
}

/// Each worker's trace of the last `duration` that it has written.
pub fn last_moments(folder: &Path, duration: Duration) -> Result<Vec<Input>> {
    let files = latest_run(folder)?;
    let excerpt = |file: &RecorderFile| {
        let mut events = Vec::new();
        let mut start = None;
        file.read_back(file.length, TIMELINE_BYTES / files.len() as u64, |event| {
            if let Some(end) = event.end_unix_ms
                && end < *start.get_or_insert(end - duration.as_secs_f64() * 1e3)
            {
                return ControlFlow::Break(());
            }
            events.push(event.text.to_vec());
            ControlFlow::Continue(())
        });
        events.extend(file.names().into_iter().rev());
        events.reverse();
        file.excerpt(&events)
    };
    Ok(files.iter().map(excerpt).collect())
}

/// The traces of the run that began last, by rank. Those of an earlier run or attempt had stopped growing by then.
fn latest_run(folder: &Path) -> Result<Vec<RecorderFile>> {
    ensure!(folder.is_dir(), "there is no folder {}", folder.display());
    let inputs = Input::parse(&[folder]).unwrap_or_default();
    let mut files: Vec<_> = inputs.iter().filter_map(|input| RecorderFile::find(input.path())).collect();
    files.sort_by(|a, b| b.began_unix_ms.total_cmp(&a.began_unix_ms));
    let newest =
        files.first().ok_or_else(|| error!("no worker has begun a trace in {}", folder.display()))?;
    let began = newest.began_unix_ms.min(newest.modified_unix_ms);
    let workers = newest.origin.workers;
    files.retain(|file| file.modified_unix_ms >= began && file.origin.workers == workers);
    files.sort_by_key(|file| file.origin.rank);
    files.dedup_by_key(|file| file.origin.rank);
    Ok(files)
}

/// A worker's recent steps, up to `last`. A loop with no optimizer records no steps, and gives all that is within `reach`.
fn recent_steps(file: &RecorderFile, last: Option<Step>, reach: u64) -> Input {
    let mut events = Vec::new();
    let mut newest_end = None;
    let mut steps = 0;
    file.read_back(file.length, reach, |event| {
        if let Some(step) = event.step {
            let age = *newest_end.get_or_insert(step.end_unix_ms) - step.end_unix_ms;
            if steps >= MOST_STEPS || (steps >= LEAST_STEPS && age >= RECENT_MS) {
                return ControlFlow::Break(());
            }
            if steps == 0 {
                events.clear();
            }
            let is_ahead = age < LEAD_MS && last.is_some_and(|last| step.number > last.number);
            steps += usize::from(!is_ahead);
        }
        events.push(event.text.to_vec());
        ControlFlow::Continue(())
    });
    events.reverse();
    file.excerpt(&events)
}

/// Whether `kvscope record` still holds the lock on a folder of these files. Another host's lock may not show here.
fn is_locked(files: &[RecorderFile]) -> Option<bool> {
    let own_prefix = format!("{RECORDING_PREFIX}{}-", host_name());
    let mut folders: Vec<&Path> = files.iter().filter_map(|file| file.path.parent()).collect();
    folders.dedup();
    let probe = |folder: &Path| match File::open(folder).ok()?.try_lock_shared() {
        Err(TryLockError::WouldBlock) => Some(true),
        Err(TryLockError::Error(_)) => None,
        Ok(()) => folder.file_name()?.to_str()?.starts_with(&own_prefix).then_some(false),
    };
    folders.into_iter().filter_map(probe).max()
}

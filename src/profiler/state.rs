//! The profiler's captures. A flush takes the recorder's events and writes them to each.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread::Thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::capture::{Capture, ClockState};
use super::config::Config;
use super::identity::{DEFAULT_FILE, Identity};
use super::live::LiveTrace;
use super::stats::{Stats, StatsFormat};
use super::window::StepWindow;
use crate::base::clock::Anchor;
use crate::base::{Error, Result};
use crate::trace::binary::CaptureFormat;
use crate::trace::recorder::Collected;
use crate::trace::{Epoch, Name, RoundTrips, recorder};

/// How often an external capture is flushed. Its reader loses at most this much if the node dies.
const EXTERNAL_PERIOD: Duration = Duration::from_millis(250);

/// A capture that someone outside the program asked for.
pub struct ExternalCapture {
    pub capture: Capture,
    pub window: Option<StepWindow>,
}

pub struct State {
    pub config: Config,
    pub identity: Identity,
    /// The file that the program asked for, if it named one.
    pub path: Option<PathBuf>,
    /// Where a file goes that the program did not name.
    pub default_directory: PathBuf,
    pub capture: Option<Capture>,
    pub running: bool,
    pub paused: bool,
    pub external: Vec<ExternalCapture>,
    /// Those among them that were begun on joining a job, and must not run on into another.
    pub job_captures: Vec<LiveTrace>,
    pub flusher: Option<Thread>,
    /// Why the flusher has lost events, for the program's next dump or stop to return.
    pub unreported: Option<Error>,
    stats: Stats,
    /// The first reading of the clocks, from which the rate of the ticks is worked out.
    origin: Anchor,
    round_trips: Arc<Mutex<RoundTrips>>,
}

impl State {
    pub fn new(round_trips: Arc<Mutex<RoundTrips>>) -> Self {
        Self {
            config: Config::default(),
            identity: Identity::default(),
            path: None,
            default_directory: PathBuf::new(),
            capture: None,
            running: false,
            paused: false,
            external: Vec::new(),
            job_captures: Vec::new(),
            flusher: None,
            unreported: None,
            stats: Stats::default(),
            origin: recorder::anchor(),
            round_trips,
        }
    }

    pub fn default_path(&self) -> PathBuf {
        self.default_directory.join(self.identity.file_prefix() + DEFAULT_FILE)
    }

    pub fn path(&self) -> PathBuf {
        self.path.clone().unwrap_or_else(|| self.default_path())
    }

    /// Gives a program that never configured the profiler its file.
    pub fn open(&mut self) -> Result<()> {
        if self.capture.is_none() {
            self.capture = Some(Capture::create(Some(&self.path()), &self.identity, CaptureFormat::Json)?);
        }
        Ok(())
    }

    /// Whether the program's own capture takes events.
    pub fn is_capturing(&self) -> bool {
        self.running && !self.paused
    }

    /// How often to flush without being asked.
    pub fn period(&self) -> Option<Duration> {
        let own = self.config.dump_period.filter(|_| self.is_capturing());
        own.into_iter().chain(self.external.first().map(|_| EXTERNAL_PERIOD)).min()
    }

    /// Makes the recorder and the flusher follow a change.
    pub fn sync_recorder(&self) {
        recorder::set_recording(self.is_capturing() || !self.external.is_empty());
        self.flusher.iter().for_each(Thread::unpark);
    }

    pub fn print_stats(&mut self, format: StatsFormat, reset: bool) -> String {
        let text = if self.config.aggregate_stats { self.stats.print(format) } else { String::new() };
        if reset {
            self.stats = Stats::default();
        }
        text
    }

    pub fn drain_or_warn(&mut self) {
        if let Err(error) = self.drain() {
            log::warn!("{error}");
        }
    }

    /// Hands everything recorded to each capture. Only the program's own can make this fail.
    pub fn drain(&mut self) -> Result<()> {
        let epoch = Epoch::begin();
        let mut collected = recorder::collect();
        let written = self.write(&mut collected);
        recorder::recycle(collected);
        let freed = epoch.free_unused_names();
        let external = self.external.iter_mut().map(|each| &mut each.capture);
        self.capture.iter_mut().chain(external).for_each(|capture| capture.forget(&freed));
        written
    }

    fn write(&mut self, collected: &mut Collected) -> Result<()> {
        let clocks =
            ClockState { first: self.origin, now: recorder::anchor(), round_trips: &self.round_trips };
        self.external.retain_mut(|ExternalCapture { capture, window }| {
            let selected = window.as_mut().and_then(|window| window.select(collected));
            let written = capture.write(selected.as_ref().unwrap_or(collected), &clocks);
            written.inspect_err(|error| log::warn!("{error}")).is_ok()
                && !window.as_ref().is_some_and(StepWindow::has_passed)
        });
        let is_capturing = self.is_capturing();
        recorder::set_recording(is_capturing || !self.external.is_empty());
        let Some(capture) = self.capture.as_mut().filter(|_| is_capturing) else { return Ok(()) };
        if !self.config.memory {
            let memory = [Name::of_memory(), Name::of_resident_memory()];
            collected
                .batches
                .iter_mut()
                .for_each(|batch| batch.events.retain(|event| !memory.contains(&event.name())));
        }
        if self.config.aggregate_stats {
            self.stats.add(collected, &clocks.scale());
        }
        capture.write(collected, &clocks)
    }
}

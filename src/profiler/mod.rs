//! The process's profiler: it turns recording on and off, and writes what was recorded to files.
//!
//! The program has one capture, which MXNet's calls control. The launcher and `kvscope profile`
//! each add an external capture of the same events, which the program never notices.

mod capture;
mod config;
mod file;
mod flight;
mod flusher;
mod identity;
mod live;
mod path;
mod state;
mod stats;
mod table_counters;
mod window;

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use self::capture::Capture;
pub use self::config::{Config, Process};
pub use self::identity::Assignment;
pub use self::live::LiveTrace;
#[cfg(any(test, fuzzing))]
pub use self::path::confine;
use self::state::{ExternalCapture, State};
pub use self::stats::{StatsFormat, combine_stats};
pub use self::table_counters::TableCounters;
use self::window::StepWindow;
use crate::base::Result;
use crate::base::settings::{Environment, Role};
use crate::protocol::ProfilerCommand;
use crate::trace::binary::CaptureFormat;
use crate::trace::{NonFinite, RoundTrip, RoundTrips};

/// The profiler. A process needs only one, because the recorder is shared.
pub struct Profiler {
    state: Mutex<State>,
    /// Apart from the state, so that the event loop never waits for a flush.
    round_trips: Arc<Mutex<RoundTrips>>,
    records_api: AtomicBool,
}

impl Profiler {
    /// A stopped profiler with the default settings.
    pub fn new() -> Arc<Self> {
        let round_trips = Arc::<Mutex<RoundTrips>>::default();
        Arc::new(Self {
            state: Mutex::new(State::new(round_trips.clone())),
            round_trips,
            records_api: AtomicBool::new(false),
        })
    }

    /// Takes the role and the output directory from the environment.
    pub fn locate(&self, env: &Environment) {
        let mut state = self.state.lock();
        state.identity.role = env.text("DMLC_ROLE").and_then(|_| env.role().ok());
        state.default_directory = env.profile_dir();
    }

    /// Takes the first settings from `MXNET_PROFILER_MODE`, and starts if `MXNET_PROFILER_AUTOSTART` is on.
    pub fn autostart(self: &Arc<Self>, env: &Environment) -> Result<()> {
        match env.text("MXNET_PROFILER_MODE").map(|mode| Config::from_mode(&mode)) {
            Some(Ok(config)) => self.state.lock().config = config,
            Some(Err(error)) => log::warn!("{error}"),
            None => {}
        }
        if env.flag("MXNET_PROFILER_AUTOSTART")? {
            self.execute(&ProfilerCommand::State(true))?;
        }
        Ok(())
    }

    /// Notes this node's place in its job. A file with the default name moves to the node's own.
    pub fn joined(&self, assignment: Assignment, shares: Vec<f64>) {
        let state = &mut *self.state.lock();
        state.identity.role = Some(assignment.role);
        let is_first_job = state.identity.assignment.replace(assignment).is_none();
        state.identity.shares = shares;
        state.identity.non_finite.clear();
        // An observer may have reached a newcomer first.
        state
            .external
            .iter_mut()
            .filter(|_| is_first_job)
            .for_each(|each| each.capture.describe(&state.identity));
        let path = state.path();
        if let Some(Err(error)) =
            state.capture.as_mut().map(|capture| capture.move_to(&path, &state.identity))
        {
            log::warn!("{error}");
        }
    }

    /// Notes that this process is about to join a job. It has an incarnation if that survives losses.
    pub fn set_incarnation(&self, incarnation: Option<u32>) {
        let identity = &mut self.state.lock().identity;
        identity.incarnation = incarnation;
        identity.scheduler_started_ms = None;
    }

    /// Notes the scheduler of such a job. One that was restarted learns only then which job it has.
    pub fn note_scheduler(&self, job: u64, started_ms: u64) {
        let State { identity, capture, external, .. } = &mut *self.state.lock();
        identity.scheduler_started_ms = Some(started_ms);
        identity
            .assignment
            .iter_mut()
            .filter(|own| own.role == Role::Scheduler)
            .for_each(|own| own.job = job);
        // A worker's captures may still be those of its last job.
        if identity.assignment.is_some_and(|own| own.job == job) {
            let external = external.iter_mut().map(|each| &mut each.capture);
            capture.iter_mut().chain(external).for_each(|capture| capture.describe(identity));
        }
    }

    /// Notes a round trip to the scheduler.
    pub fn add_round_trip(&self, trip: RoundTrip) {
        self.round_trips.lock().add(trip);
    }

    /// What to add to the monotonic time `now` to get the scheduler's.
    pub fn clock_offset(&self, now: u64) -> i64 {
        self.round_trips.lock().fit(now, now).map_or(0, |alignment| alignment.offset(now as i64))
    }

    /// Adds to the description of every capture of this job, whether it is running or yet to begin.
    pub fn note_non_finite(&self, found: &NonFinite) {
        let state = &mut *self.state.lock();
        state.identity.non_finite.push(found.clone());
        let external = state.external.iter_mut().map(|each| &mut each.capture);
        state.capture.iter_mut().chain(external).for_each(|capture| capture.note_non_finite(found));
    }

    /// Replaces every setting, and begins a new file.
    pub fn configure(&self, config: Config) -> Result<()> {
        let path = config.filename.clone().map(PathBuf::from);
        self.begin_capture(config, path)
    }

    /// Begins a server's file for a capture that a worker's profiler leads. No earlier file is replaced.
    pub fn configure_follower(&self) -> Result<()> {
        let (directory, rank) = {
            let State { identity, default_directory, .. } = &*self.state.lock();
            (default_directory.clone(), identity.assignment.map_or(0, |assignment| assignment.rank))
        };
        path::write_unused(&directory, &format!("profile_ps_{rank}"), "json", |path| {
            self.begin_capture(Config::default(), Some(path.to_owned()))
        })
    }

    /// Carries out a command, and returns the text of its reply. A config is taken to have come over
    /// the network, so its file gets this server's prefix and must lie in the output directory.
    pub fn execute(self: &Arc<Self>, command: &ProfilerCommand) -> Result<String> {
        let mut state = self.state.lock();
        let State { running, paused, .. } = *state;
        match *command {
            ProfilerCommand::Config(ref settings) => {
                let config = Config::parse(settings)?;
                let name = config.filename.as_deref().unwrap_or(identity::DEFAULT_FILE);
                let path = path::confine(&state.default_directory, name, &state.identity.file_prefix())?;
                drop(state);
                self.begin_capture(config, Some(path))?;
            }
            ProfilerCommand::State(true) => {
                state.open()?;
                flusher::ensure_running(self, &mut state)?;
                self.set_state(&mut state, true, false)?;
            }
            ProfilerCommand::State(false) | ProfilerCommand::Unfollow(_) => {
                self.set_state(&mut state, false, false)?
            }
            ProfilerCommand::Pause(paused) => self.set_state(&mut state, running, paused)?,
            ProfilerCommand::Dump(finished) => {
                state.open()?;
                self.set_state(&mut state, running && !finished, paused)?;
            }
            ProfilerCommand::Stats(query) => {
                let format = StatsFormat::new(query.format, query.sort_by, query.ascending)?;
                return state.drain().map(|()| state.print_stats(format, query.reset));
            }
        }
        Ok(String::new())
    }

    /// Writes what has been recorded to the files that are open.
    pub fn flush(&self) -> Result<()> {
        self.state.lock().drain()
    }

    /// Whether the profiler runs, and is configured to take the servers' profilers along.
    pub fn leads_servers(&self) -> bool {
        let state = self.state.lock();
        state.running && state.config.leads_servers
    }

    /// Whether the flushing thread has been started, or the profiler is too busy to say.
    pub fn has_thread(&self) -> bool {
        self.state.try_lock().is_none_or(|state| state.flusher.is_some())
    }

    /// Whether calls of the C API should be recorded.
    #[inline]
    pub fn records_api(&self) -> bool {
        self.records_api.load(Ordering::Relaxed)
    }

    /// The program's own capture, flushed, if it has one.
    pub fn live_trace(&self) -> Result<Option<LiveTrace>> {
        let mut state = self.state.lock();
        state.drain().map(|()| state.capture.as_ref().and_then(Capture::live_trace))
    }

    /// Starts an external capture of these steps. Its file is named after the node in `directory`, where it
    /// replaces no other, or has no name.
    pub fn start_external(
        self: &Arc<Self>,
        directory: Option<&Path>,
        steps: Option<RangeInclusive<u64>>,
        format: CaptureFormat,
    ) -> Result<LiveTrace> {
        let state = &mut *self.state.lock();
        let create = |path: Option<&Path>| Capture::create(path, &state.identity, format);
        let capture = match directory {
            Some(directory) => {
                path::write_unused(directory, &state.identity.name(), format.extension(), |path| {
                    create(Some(path))
                })
            }
            None => create(None),
        }?;
        let live_trace = capture.live_trace().unwrap_or_default();
        flusher::ensure_running(self, state)?;
        state.drain_or_warn();
        state.external.push(ExternalCapture { capture, window: steps.map(StepWindow::new) });
        state.sync_recorder();
        Ok(live_trace)
    }

    /// Ends the captures that were begun for this process's last job, and keeps those of its next in their place.
    pub fn replace_job_captures(&self, start: impl FnOnce() -> Vec<LiveTrace>) {
        let earlier = std::mem::take(&mut self.state.lock().job_captures);
        earlier.iter().for_each(|live_trace| self.stop_external(live_trace));
        let started = start();
        self.state.lock().job_captures = started;
    }

    /// Flushes and ends an external capture. Its trace can still be read.
    pub fn stop_external(&self, live_trace: &LiveTrace) {
        let state = &mut *self.state.lock();
        state.drain_or_warn();
        state.external.retain(|each| !each.capture.live_trace().is_some_and(|own| own.is(live_trace)));
        state.sync_recorder();
    }

    fn begin_capture(&self, config: Config, path: Option<PathBuf>) -> Result<()> {
        let state = &mut *self.state.lock();
        state.drain_or_warn();
        let target = path.clone().unwrap_or_else(|| state.default_path());
        state.capture = Some(Capture::create(Some(&target), &state.identity, CaptureFormat::Json)?);
        state.unreported = None;
        state.config = config;
        state.path = path;
        self.records_api.store(state.is_capturing() && state.config.api, Ordering::Relaxed);
        state.sync_recorder();
        Ok(())
    }

    /// What was recorded up to here is flushed under the old state. The new one holds even if that fails.
    fn set_state(&self, state: &mut State, running: bool, paused: bool) -> Result<()> {
        let flushed = state.drain();
        state.running = running;
        state.paused = paused;
        self.records_api.store(state.is_capturing() && state.config.api, Ordering::Relaxed);
        state.sync_recorder();
        flushed.and(state.unreported.take().map_or(Ok(()), Err))
    }
}

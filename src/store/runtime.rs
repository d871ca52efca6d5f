//! What the stores of one process share.

use std::sync::Arc;

use parking_lot::Mutex;

use super::backend::Registry;
use super::job::CurrentJob;
use crate::base::Result;
use crate::base::settings::Environment;
use crate::engine::Engine;
use crate::profiler::{Config, Profiler};
use crate::protocol::ProfilerCommand;

/// The engine, the profiler and the settings of a process.
pub struct Runtime {
    pub engine: Arc<Engine>,
    pub profiler: Arc<Profiler>,
    pub backends: Registry,
    environment: Mutex<Environment>,
    pub job: Arc<CurrentJob>,
}

impl Runtime {
    /// Also starts the logger, unless the program has one, and the profiler if a setting asks.
    pub fn start() -> Self {
        crate::base::logging::init();
        let (environment, profiler) = (Environment::default(), Profiler::new());
        profiler.locate(&environment);
        if let Err(error) = profiler.autostart(&environment) {
            log::warn!("cannot start the profiler: {error}");
        }
        let engine = Engine::new();
        engine.allocator.set_sharing(expects_to_share(&environment));
        Self {
            engine,
            profiler,
            backends: Registry::default(),
            environment: Mutex::new(environment),
            job: Arc::default(),
        }
    }

    pub fn environment(&self) -> Environment {
        self.environment.lock().clone()
    }

    /// Reads the limit on page-locked memory, before an array that may need some is made.
    pub fn read_pinned_limit(&self) -> Result<()> {
        self.environment.lock().max_pinned_bytes().map(|bytes| self.engine.gpus.pinned.set_limit(bytes))
    }

    /// Whether a job, the profiler or a GPU has ever started a thread. It takes no lock that could be held.
    pub fn has_had_threads(&self) -> bool {
        self.job.has_had_thread() || self.profiler.has_thread() || self.engine.gpus.are_in_use()
    }

    /// Overrides environment variables, for this library only.
    pub fn set_variables(&self, variables: &[(String, String)]) {
        let mut environment = self.environment.lock();
        variables.iter().for_each(|(name, value)| environment.set(name, value));
        self.profiler.locate(&environment);
        if !self.job.has_had_thread() {
            self.engine.allocator.set_sharing(expects_to_share(&environment));
        }
    }

    /// Carries out a command for this process's own profiler, and returns the text of its reply.
    pub fn profile(&self, command: &ProfilerCommand) -> Result<String> {
        // The trace should hold the operations that the program issued while it was running.
        if command.flushes() {
            self.engine.settle();
        }
        let reply = self.profiler.execute(command);
        self.lead_servers().and(reply)
    }

    /// Replaces the settings of this process's own profiler.
    pub fn configure_profiler(&self, config: Config) -> Result<()> {
        self.profiler.configure(config).and_then(|()| self.lead_servers())
    }

    /// Has the servers' profilers follow this process's, if that is configured so.
    pub(super) fn lead_servers(&self) -> Result<()> {
        self.job.active().map_or(Ok(()), |job| job.lead_servers(self.profiler.leads_servers()))
    }
}

/// Whether this process is to be a worker whose arrays a server on its host may use.
fn expects_to_share(environment: &Environment) -> bool {
    environment.text("DMLC_ROLE").is_some_and(|role| role == "worker")
        && environment.shares_memory() == Ok(true)
}

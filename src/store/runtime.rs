//! What the stores of one process share.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::KVStore;
use super::backend::Registry;
use crate::base::settings::Environment;
use crate::base::{Result, ensure};
use crate::engine::Engine;
use crate::net::Descriptors;
use crate::profiler::{Config, Profiler};
use crate::protocol::ProfilerCommand;

/// The engine, the profiler and the settings of a process.
pub struct Runtime {
    pub engine: Arc<Engine>,
    pub profiler: Arc<Profiler>,
    pub backends: Registry,
    environment: Mutex<Environment>,
    /// Held while a distributed store is being made.
    joining: Mutex<()>,
    job: Mutex<Option<Weak<dyn KVStore>>>,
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
        Self {
            engine: Engine::new(),
            profiler,
            backends: Registry::default(),
            environment: Mutex::new(environment),
            joining: Mutex::new(()),
            job: Mutex::new(None),
        }
    }

    pub fn environment(&self) -> Environment {
        self.environment.lock().clone()
    }

    /// Whether a job or the profiler has ever started a thread. It takes no lock that could be held.
    pub fn has_had_threads(&self) -> bool {
        self.joining.is_locked()
            || self.job.try_lock().is_none_or(|job| job.is_some())
            || self.profiler.has_thread()
    }

    /// The sockets of this process's job. It takes no lock that could be held.
    pub fn descriptors(&self) -> Option<Descriptors> {
        Some(self.job.try_lock()?.as_ref()?.upgrade()?.descriptors())
    }

    /// Overrides environment variables, for this library only.
    pub fn set_variables(&self, variables: &[(String, String)]) {
        let mut environment = self.environment.lock();
        variables.iter().for_each(|(name, value)| environment.set(name, value));
        self.profiler.locate(&environment);
    }

    /// Carries out a command for this process's own profiler, and returns the text of its reply.
    pub fn profile(&self, command: &ProfilerCommand) -> Result<String> {
        // The trace should hold the operations that the program issued while it was running.
        if command.flushes() {
            self.engine.settle();
        }
        let reply = self.profiler.obey(command);
        self.lead_servers().and(reply)
    }

    /// Replaces the settings of this process's own profiler.
    pub fn configure_profiler(&self, config: Config) -> Result<()> {
        self.profiler.configure(config).and_then(|()| self.lead_servers())
    }

    fn lead_servers(&self) -> Result<()> {
        let store = self.job.lock().as_ref().and_then(Weak::upgrade);
        store.map_or(Ok(()), |store| store.lead_servers(self.profiler.leads_servers()))
    }

    /// Has `join` make this process's one distributed store.
    pub(super) fn enter_job(
        &self,
        join: impl FnOnce() -> Result<Arc<dyn KVStore>>,
    ) -> Result<Arc<dyn KVStore>> {
        let turn = self
            .joining
            .try_lock()
            .filter(|_| self.job.lock().as_ref().is_none_or(|store| store.strong_count() == 0));
        ensure!(turn.is_some(), "this process already has a distributed store, and can have only one");
        let store = join()?;
        *self.job.lock() = Some(Arc::downgrade(&store));
        self.lead_servers().map(|()| store)
    }
}

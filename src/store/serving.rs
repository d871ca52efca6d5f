//! A distributed store in a server's or the scheduler's process. It holds no keys for its caller.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::interface::{Callbacks, Store};
use crate::base::settings::Settings;
use crate::base::{Error, Result, ensure, error};
use crate::node::{self, Controller, ServerHooks};
use crate::profiler::Profiler;
use crate::server::Updater;

pub struct Serving {
    kind: String,
    settings: Settings,
    profiler: Arc<Profiler>,
    hooks: ServerHooks,
    has_run: AtomicBool,
}

impl Serving {
    pub fn new(kind: String, settings: Settings, profiler: Arc<Profiler>) -> Self {
        Self { kind, settings, profiler, hooks: ServerHooks::default(), has_run: AtomicBool::new(false) }
    }
}

impl Store for Serving {
    fn kind(&self) -> &str {
        &self.kind
    }

    fn rank(&self) -> u32 {
        self.hooks.rank()
    }

    fn workers(&self) -> u32 {
        self.settings.workers
    }

    fn lacks(&self, ability: &str) -> Error {
        error!("only a worker can {ability}, and DMLC_ROLE is {}", self.settings.role)
    }

    fn callbacks(&self, _: &str) -> Result<&dyn Callbacks> {
        Ok(self)
    }
}

impl Callbacks for Serving {
    fn set_updater(&self, updater: Arc<dyn Updater>) -> Result<()> {
        self.hooks.set_updater(updater);
        Ok(())
    }

    fn serve(&self, controller: Option<Controller>) -> Result<()> {
        ensure!(
            !self.has_run.swap(true, Ordering::Relaxed),
            "this store's {} has already been run",
            self.settings.role
        );
        node::serve(&self.settings, &self.profiler, &self.hooks, controller)
    }
}

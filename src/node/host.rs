//! What a server can reach of the process around it: the user's callbacks and the profiler.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;

use super::summary;
use crate::base::settings::Settings;
use crate::cluster::Membership;
use crate::profiler::{Assignment, Profiler};
use crate::protocol::NodeId;
use crate::server::{Host, Updater};
use crate::trace::binary::CaptureFormat;

/// A user's handler for commands. It is given the head and the body.
pub type Controller<'a> = &'a dyn Fn(i32, &[u8]);

/// What a program may read and set while its server runs.
#[derive(Default)]
pub struct ServerHooks {
    rank: AtomicU32,
    updater: Mutex<Option<Arc<dyn Updater>>>,
    /// How many have been set.
    updaters: AtomicU32,
}

impl ServerHooks {
    /// The server's rank, which is 0 until it has joined.
    pub fn rank(&self) -> u32 {
        self.rank.load(Ordering::Relaxed)
    }

    pub fn set_updater(&self, updater: Arc<dyn Updater>) {
        *self.updater.lock() = Some(updater);
        self.updaters.fetch_add(1, Ordering::Release);
    }
}

pub(super) struct ProcessHost<'a> {
    pub settings: &'a Settings,
    pub profiler: &'a Arc<Profiler>,
    pub hooks: &'a ServerHooks,
    pub controller: Option<Controller<'a>>,
    pub seen_updaters: u32,
}

impl Host for ProcessHost<'_> {
    fn joined(&mut self, Membership { id, job, .. }: Membership, shares: Vec<f64>) {
        self.hooks.rank.store(id.rank(), Ordering::Relaxed);
        identify(self.profiler, self.settings, id, job, shares);
    }

    fn control(&mut self, head: i32, body: &[u8]) -> bool {
        self.controller.inspect(|controller| controller(head, body)).is_some()
    }

    #[inline]
    fn new_updater(&mut self) -> Option<Arc<dyn Updater>> {
        let count = self.hooks.updaters.load(Ordering::Acquire);
        (std::mem::replace(&mut self.seen_updaters, count) != count)
            .then(|| self.hooks.updater.lock().clone())?
    }
}

/// Tells the profiler which node this is, and starts the captures that a launcher has asked for.
pub fn identify(profiler: &Arc<Profiler>, settings: &Settings, id: NodeId, job: u64, shares: Vec<f64>) {
    let assignment = Assignment {
        role: id.role(),
        rank: id.rank(),
        job,
        workers: settings.workers,
        servers: settings.servers,
    };
    summary::begin(settings, id, &shares);
    profiler.joined(assignment, shares);
    let binary = settings.binary_capture_dir.as_deref();
    // A launcher gives both variables one directory, because older libraries know only the first.
    let json = settings.capture_dir.as_deref().filter(|&directory| Some(directory) != binary);
    let start = |(variable, directory, format): (&str, Option<&Path>, CaptureFormat)| {
        let started = profiler.start_external(Some(directory?), settings.capture_steps.clone(), format);
        started.inspect_err(|error| log::warn!("{variable}: {error}")).ok()
    };
    let captures = [
        ("KVSCOPE_CAPTURE", json, CaptureFormat::Json),
        ("KVSCOPE_CAPTURE_BINARY", binary, CaptureFormat::Binary),
    ];
    profiler.replace_job_captures(|| captures.into_iter().filter_map(start).collect());
}

//! The event loops of the scheduler and of a server. They run on the caller's thread.

use std::sync::Arc;

use super::compute::ComputeThreads;
use super::event_loop::{EventLoop, probe};
use super::host::{Controller, ProcessHost, ServerHooks, identify};
use crate::base::clock::unix_time;
use crate::base::settings::{Role, Settings};
use crate::base::{HelperThreads, Result, bail};
use crate::cluster::{ResilientScheduler, Scheduler};
use crate::net::{Network, Poller};
use crate::profiler::{Profiler, TableCounters};
use crate::protocol::{Machine, NodeId};
use crate::server::Server;

/// Runs the node that `settings` describe until its job ends.
pub fn serve(
    settings: &Settings,
    profiler: &Arc<Profiler>,
    hooks: &ServerHooks,
    controller: Option<Controller>,
) -> Result<()> {
    let outcome = match settings.role {
        Role::Scheduler => run_scheduler(settings, profiler),
        Role::Server => run_server(ProcessHost { settings, profiler, hooks, controller, seen_updaters: 0 }),
        Role::Worker => bail!("DMLC_ROLE is worker; only a server or the scheduler can serve"),
    };
    if let Err(error) = profiler.flush() {
        log::warn!("{error}");
    }
    outcome
}

fn run_scheduler(settings: &Settings, profiler: &Arc<Profiler>) -> Result<()> {
    let (event_loop, poller, address) = EventLoop::open(settings, profiler, &|| false)?;
    log::info!("the scheduler listens at {address}");
    let job = fastrand::u64(1..);
    identify(profiler, settings, NodeId::SCHEDULER, job, Vec::new());
    match settings.resilience {
        Some(_) => {
            let started = unix_time().saturating_sub(event_loop.router.network.now());
            schedule(event_loop, poller, ResilientScheduler::new(settings, job).started_at(started))
        }
        None => schedule(event_loop, poller, Scheduler::new(settings, address, job)),
    }
}

fn schedule(mut event_loop: EventLoop, mut poller: Poller, mut scheduler: impl Machine) -> Result<()> {
    loop {
        poller.wait(event_loop.timeout());
        event_loop.turn(&mut poller, &mut scheduler);
        if let Some(outcome) = scheduler.outcome() {
            return outcome;
        }
    }
}

fn run_server(host: ProcessHost) -> Result<()> {
    let settings = host.settings;
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let (mut event_loop, mut poller, address) = EventLoop::open(settings, host.profiler, &|| false)?;
    log::info!("a server listens at {address}");
    let mut server = Server::new(settings, address, host, cores, probe(settings), &mut event_loop.router.out);
    let waker = event_loop.waker.clone();
    std::thread::scope(|scope| {
        let mut compute = ComputeThreads::new(scope, &waker);
        let mut io_threads = None;
        let mut table_counters = TableCounters::new(settings.workers);
        loop {
            let EventLoop { router, profiler_thread, .. } = &mut event_loop;
            if io_threads.is_none() {
                io_threads = server.io_threads();
                if let Some(count @ 1..) = io_threads {
                    router.links.spread_over(HelperThreads::new("io", count));
                }
            }
            let out = &mut router.out;
            server.take_profiler_tasks().for_each(|task| profiler_thread.run(task));
            let submitted = server.take_compute_tasks().try_for_each(|task| compute.submit(task));
            submitted.unwrap_or_else(|error| server.abort(&error, out));

            poller.wait_eagerly(event_loop.timeout());

            let EventLoop { router, profiler_thread, .. } = &mut event_loop;
            let out = &mut router.out;
            profiler_thread
                .finished()
                .for_each(|(task, outcome)| server.finish_profiler_task(task, outcome, out));
            compute.finished().for_each(|task| match task {
                Ok(task) => {
                    let is_for_tables = task.is_for_tables();
                    server.finish_compute_task(task, out);
                    if is_for_tables {
                        table_counters.observe(|| server.table_stats());
                    }
                }
                Err(error) => server.abort(&error, out),
            });
            event_loop.turn(&mut poller, &mut server);
            if let Some(outcome) = server.outcome() {
                return outcome;
            }
        }
    })
}

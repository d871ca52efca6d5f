//! This process's place in a distributed job, which all its distributed stores share.
//!
//! A native job outlives its stores for a while, so that a program can create one after another.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};

use parking_lot::Mutex;

use super::interface::Profilers;
use crate::analysis::Performance;
use crate::base::settings::Settings;
use crate::base::{Exclusive, Result, bail, ensure, error};
use crate::engine::Engine;
use crate::net::{Descriptors, Transport};
use crate::node::{WorkerNode, observer};
use crate::profiler::{Config, Profiler, StatsFormat};
use crate::protocol::{Address, BarrierKind, Command, Machine, NodeId, ProfilerCommand, StoreId};
use crate::timeline::{self, Input};
use crate::worker::CallId;

pub struct Job {
    pub node: WorkerNode,
    pub engine: Arc<Engine>,
    pub settings: Settings,
    pub rank: u32,
    pub is_native: bool,
    /// Whether every node knows of growing tables.
    pub has_tables: bool,
    /// The servers that are kvscope's, and those that are stock MXNet's.
    pub ours: Vec<NodeId>,
    pub stock: Vec<NodeId>,
    pub open_stores: AtomicUsize,
    /// How many steps this worker has begun, unless the job survives losses and so counts them together.
    pub steps: AtomicU64,
    /// A stock server aborts if it is told to dump a profiler that never ran.
    has_started_stock_profilers: AtomicBool,
    /// How many captures this worker has led the servers through, and whether the last is running.
    led: Exclusive<(u32, bool)>,
}

impl Job {
    fn join(settings: &Settings, engine: &Arc<Engine>, profiler: &Arc<Profiler>) -> Result<Self> {
        let node = WorkerNode::join(settings, engine, profiler)?;
        let (rank, is_native) = node.inspect(|worker| (worker.member.rank(), worker.member.is_native()));
        let (ours, stock) = node.inspect(|worker| {
            worker
                .member
                .servers()
                .into_iter()
                .partition(|&server| worker.member.is_extended(server) == Some(true))
        });
        Ok(Self {
            has_tables: node.inspect(|worker| worker.member.features().tables),
            node,
            engine: engine.clone(),
            settings: settings.clone(),
            rank,
            is_native,
            ours,
            stock,
            open_stores: AtomicUsize::new(0),
            steps: AtomicU64::new(0),
            has_started_stock_profilers: AtomicBool::new(false),
            led: Exclusive::default(),
        })
    }

    /// Whether it survives losses.
    pub fn is_resilient(&self) -> bool {
        self.settings.resilience.is_some()
    }

    /// Whether this worker has joined a running job, whose set-up it must not repeat.
    pub fn is_late(&self) -> bool {
        self.is_resilient() && self.node.inspect(|worker| worker.member.is_late())
    }

    /// Whether this worker tells the servers a store's settings. Rank 0 does, unless it might be lost first.
    pub fn sends_settings(&self) -> bool {
        self.rank == 0 || self.is_resilient()
    }

    /// How this worker's part in it has ended, if it has.
    pub fn outcome(&self) -> Option<Result<()>> {
        self.node.inspect(Machine::outcome)
    }

    /// Adds a store. Every worker must, and all but the first store wait for that.
    fn open_store(&self, is_async: bool) -> Result<StoreId> {
        let store = self.node.act(|worker, out| worker.open_store(is_async, out))?;
        if store > 0 && !self.is_resilient() {
            let met =
                self.meet(store, if is_async { BarrierKind::CreateAsync } else { BarrierKind::CreateSync });
            met.inspect_err(|_| drop(self.node.act(|worker, out| worker.leave_store(store, out))))?;
        }
        self.open_stores.fetch_add(1, SeqCst);
        Ok(store)
    }

    /// Waits in a store's barrier. A worker can be in only one at a time for each store.
    pub fn meet(&self, store: StoreId, kind: BarrierKind) -> Result<()> {
        self.node.act(|worker, out| {
            worker.member.check_running().map(|()| worker.member.enter_barrier(store, kind, out))
        })?;
        self.node.wait(|worker| worker.member.take_release(store).transpose())
    }

    /// Sends a command about a store to these servers, and returns their replies in rank order.
    pub fn call(&self, store: StoreId, servers: &[NodeId], command: &Command) -> Result<Vec<Vec<u8>>> {
        self.await_replies(self.begin_call(store, servers, command)?)
    }

    pub fn begin_call(&self, store: StoreId, servers: &[NodeId], command: &Command) -> Result<CallId> {
        self.node.act(|worker, out| worker.call(store, servers, command, out))
    }

    pub fn await_replies(&self, call: CallId) -> Result<Vec<Vec<u8>>> {
        self.node.wait(|worker| worker.calls.take_replies(call).transpose())
    }

    pub fn call_all(&self, store: StoreId, command: &Command) -> Result<()> {
        self.call(store, &[&self.ours[..], &self.stock[..]].concat(), command).map(drop)
    }

    pub fn require_our_servers(&self, purpose: &str) -> Result<()> {
        self.stock
            .first()
            .map_or(Ok(()), |server| bail!("{server} is a stock MXNet server, which cannot {purpose}"))
    }

    /// Has the servers' profilers run while this process's does. Stopping waits for their files.
    pub fn lead_servers(&self, is_running: bool) -> Result<()> {
        let led = self.led.with(|(capture, was_running)| {
            if std::mem::replace(was_running, is_running) == is_running {
                return Ok(());
            }
            *capture += u32::from(is_running);
            self.node.act(|worker, _| {
                worker.operations.capture = if is_running { *capture } else { 0 };
                Ok(())
            })?;
            if is_running {
                self.stock.iter().for_each(|server| {
                    log::warn!("{server} is a stock MXNet server, which profile_servers cannot start")
                });
                return Ok(());
            }
            self.call(0, &self.ours, &Command::Profiler(ProfilerCommand::Unfollow(*capture))).map(drop)
        });
        led.unwrap_or_else(|| {
            bail!("a signal handler cannot start or stop the servers' profilers while they are stopping")
        })
    }

    /// Checks what a server would refuse, or abort on, before any server has acted.
    fn check_profiler_command(&self, command: &ProfilerCommand) -> Result<()> {
        match command {
            ProfilerCommand::Config(settings) => {
                let filename = Config::parse(settings)?.filename.unwrap_or_default();
                if filename.contains([':', ',']) {
                    self.require_our_servers("take a filename with a colon or a comma")?;
                }
            }
            ProfilerCommand::Stats(query) => {
                StatsFormat::new(query.format, query.sort_by, query.ascending)?;
                self.require_our_servers("report statistics")?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Stock servers act on every copy of a command, so as on stock only rank 0 sends them one.
    fn goes_to_stock_servers(&self, command: &ProfilerCommand) -> bool {
        let started =
            self.has_started_stock_profilers.fetch_or(*command == ProfilerCommand::State(true), Relaxed);
        self.rank == 0 && (started || !matches!(command, ProfilerCommand::Dump(_)))
    }

    /// Every node's name, and where it listens.
    fn addresses(&self) -> Result<Vec<(String, Address)>> {
        self.node.inspect(|worker| {
            let nodes =
                worker.member.table().iter().map(|(node, address)| (node.to_string(), address.clone()));
            worker.member.check_running().map(|()| nodes.collect())
        })
    }
}

impl Profilers for Job {
    fn profile_servers(&self, command: ProfilerCommand) -> Result<Vec<String>> {
        self.check_profiler_command(&command)?;
        if command.flushes() {
            self.engine.settle();
        }
        let stock = if self.goes_to_stock_servers(&command) { &self.stock[..] } else { &[] };
        let replies = self.call(0, &[&self.ours, stock].concat(), &Command::Profiler(command))?;
        Ok(replies.iter().map(|reply| String::from_utf8_lossy(reply).into_owned()).collect())
    }

    fn collect_profile(&self, path: &Path) -> Result<()> {
        self.engine.settle();
        let gathered = observer::collect(self.addresses()?, &Transport::new(&self.settings)?, path)?;
        ensure!(
            !gathered.files.is_empty() || !gathered.problems.is_empty(),
            "no node has a profile to collect; start the profiler first"
        );
        // A worker that has left takes its trace along, which is no reason to lose the others'.
        gathered.problems.iter().for_each(|problem| log::warn!("cannot collect the profile of {problem}"));
        let inputs: Vec<Input> = gathered.files.iter().map(Input::from).collect();
        let written = timeline::Recording::load(&inputs, &|_| {})
            .and_then(|mut recording| recording.write(path, &|_| {}));
        written.map_err(|error| {
            error!("{error}; the traces are kept in {}, for `kvscope merge`", gathered.keep().display())
        })
    }

    fn performance(&self) -> Result<Performance> {
        let mut nodes = self.addresses()?;
        nodes.retain(|(node, _)| *node != NodeId::SCHEDULER.to_string());
        observer::performance(&nodes, &Transport::new(&self.settings)?, self.is_resilient())
    }
}

/// The job that this process is in, if any.
#[derive(Default)]
pub struct CurrentJob {
    job: Mutex<Option<Arc<Job>>>,
    /// Held while a distributed store is being made.
    creating: Exclusive<()>,
    has_had_thread: AtomicBool,
}

impl CurrentJob {
    /// The job, if this process has a store in it.
    pub fn active(&self) -> Option<Arc<Job>> {
        self.job.lock().clone().filter(|job| job.open_stores.load(SeqCst) > 0)
    }

    /// Whether a job has ever started a thread here.
    pub fn has_had_thread(&self) -> bool {
        self.has_had_thread.load(SeqCst)
    }

    /// The job's sockets. It takes no lock that could be held.
    pub fn descriptors(&self) -> Option<Descriptors> {
        Some(self.job.try_lock()?.as_ref()?.node.descriptors.clone())
    }

    /// Adds a store to the job that `settings` name, and joins that first if need be.
    pub fn open_store(
        &self,
        settings: &Settings,
        is_async: bool,
        engine: &Arc<Engine>,
        profiler: &Arc<Profiler>,
    ) -> Result<(Arc<Job>, StoreId)> {
        let opened = self.creating.with(|()| {
            if let Some(opened) = self.open_in_current(settings, is_async).transpose() {
                return opened;
            }
            self.leave_if_idle();
            let had_thread = self.has_had_thread.swap(true, SeqCst);
            let job = Job::join(settings, engine, profiler)
                .inspect_err(|_| self.has_had_thread.store(had_thread, SeqCst))?;
            let store = job.open_store(is_async)?;
            Ok((self.job.lock().insert(Arc::new(job)).clone(), store))
        });
        opened.unwrap_or_else(|| {
            bail!("a signal handler cannot create a distributed store while another is being created")
        })
    }

    /// Gives nothing if there is no job to go on with.
    fn open_in_current(&self, settings: &Settings, is_async: bool) -> Result<Option<(Arc<Job>, StoreId)>> {
        let Some(job) = self.job.lock().clone() else { return Ok(None) };
        let is_idle = job.open_stores.load(SeqCst) == 0;
        let place = |settings: &Settings| {
            (settings.scheduler_host.clone(), settings.scheduler_port, settings.workers, settings.servers)
        };
        if place(&job.settings) != place(settings) {
            let other =
                error!("this process already has a distributed store in another job; free that one first");
            return if is_idle { Ok(None) } else { Err(other) };
        }
        let lost = || job.node.inspect(|worker| worker.member.lost_node());
        match job.open_store(is_async) {
            Ok(store) => Ok(Some((job, store))),
            Err(_) if is_idle && job.outcome() == Some(Ok(())) => {
                log::warn!(
                    "the job has ended, after it had no store for KVSCOPE_LINGER; waiting for a new scheduler"
                );
                Ok(None)
            }
            // Between two stores, a program may replace its scheduler and servers.
            Err(error) if is_idle && lost().is_some_and(|node| node.worker_rank().is_none()) => {
                log::warn!("{error}; waiting for a new scheduler");
                Ok(None)
            }
            Err(error) => {
                self.forget_if_over();
                Err(error)
            }
        }
    }

    /// Leaves a job in which this process has no store.
    pub fn leave_if_idle(&self) {
        let idle = self.job.lock().take_if(|job| job.open_stores.load(SeqCst) == 0);
        drop(idle);
    }

    /// Lets go of a job that has ended, once this process has no store in it.
    pub fn forget_if_over(&self) {
        let job = self.job.lock().clone();
        if job.is_some_and(|job| job.outcome().is_some()) {
            self.leave_if_idle();
        }
    }
}

//! The nodes of a simulated job. Each is a real state machine on a real router.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;

use super::forgery::Forger;
use super::network::{Event, SimulatedNetwork, SimulatedStream, World};
use super::sabotage::{Flaw, Sabotaged};
use crate::base::Result;
use crate::base::settings::{Role, Settings};
use crate::cluster::{ResilientScheduler, Scheduler};
use crate::engine::Engine;
use crate::net::{LinkOptions, Network};
use crate::protocol::{Address, Machine, NodeId, Outbox};
use crate::routing::Router;
use crate::server::{BareHost, ComputeTask, Server};
use crate::trace::Unrecorded;
use crate::wire::SocketType;
use crate::worker::Worker;

/// A job that is still running after this many microseconds hangs.
const TIME_LIMIT: u64 = 300_000_000;

/// What a simulated worker's caller does.
pub trait Script {
    /// Takes the next step. Returns whether it could.
    fn step(&mut self, worker: &mut Worker, random: &mut Rng, out: &mut Outbox) -> bool;

    /// Whether the worker's process would exit now.
    fn has_exited(&self) -> bool {
        false
    }
}

enum Program<S> {
    Scheduler(Scheduler),
    ResilientScheduler(ResilientScheduler),
    Server(Server<BareHost>, Vec<ComputeTask>),
    Worker(Worker, S),
}

/// What a node is started with.
pub struct Launch {
    pub settings: Settings,
    pub host: usize,
    /// Otherwise it does without the extension, as a stock node does.
    pub is_extended: bool,
    pub flaw: Option<Flaw>,
}

pub struct Node<S> {
    program: Program<S>,
    /// A killed node has none.
    router: Option<Router<SimulatedNetwork>>,
    flaw: Option<Flaw>,
    pub role: Role,
    pub id: Option<NodeId>,
    /// When it starts, and when its timer is next due.
    start: u64,
    timer: Option<u64>,
    pub is_frozen: bool,
    pub has_ended: bool,
}

/// A node is known by its place here, which is also its port. The scheduler's is 0.
pub struct Cluster<S> {
    pub world: Rc<RefCell<World>>,
    pub nodes: Vec<Node<S>>,
    /// The node that has last taken a turn.
    pub last_turn: Option<usize>,
    pub forger: Option<Rc<RefCell<Forger>>>,
}

/// One turn, as `node::event_loop` takes it. Returns whether the node has ended.
fn turn(router: &mut Router<SimulatedNetwork>, machine: &mut impl Machine) -> bool {
    if machine.outcome().is_none() {
        router.read(machine);
    }
    router.advance(router.network.now(), machine);
    machine.outcome().is_some() && router.close(machine)
}

impl<S> Node<S> {
    pub fn machine(&self) -> &dyn Machine {
        match &self.program {
            Program::Scheduler(scheduler) => scheduler,
            Program::ResilientScheduler(scheduler) => scheduler,
            Program::Server(server, _) => server,
            Program::Worker(worker, _) => worker,
        }
    }

    pub fn script(&self) -> Option<&S> {
        if let Program::Worker(_, script) = &self.program { Some(script) } else { None }
    }

    pub fn is_killed(&self) -> bool {
        self.router.is_none()
    }

    pub fn is_healthy(&self) -> bool {
        !self.is_killed() && !self.is_frozen
    }

    /// How it has ended, once it has closed its links.
    pub fn outcome(&self) -> Option<Result<()>> {
        self.machine().outcome().filter(|_| self.has_ended)
    }
}

impl<S: Script> Cluster<S> {
    pub fn new(random: Rng, nearby: f32) -> Self {
        Self {
            world: Rc::new(RefCell::new(World::new(random, nearby))),
            nodes: Vec::new(),
            last_turn: None,
            forger: None,
        }
    }

    pub fn now(&self) -> u64 {
        self.world.borrow().now
    }

    /// Starts a node, and returns its place. A scheduler takes the place of the one before it.
    pub fn start(
        &mut self,
        Launch { settings, host, is_extended, flaw }: Launch,
        script: impl FnOnce(Arc<Engine>) -> S,
    ) -> usize {
        let role = settings.role;
        let place = if role == Role::Scheduler { 0 } else { self.nodes.len() };
        let engine = Engine::new();
        let arena = (role == Role::Worker && self.world.borrow().nearby > 0.0)
            .then(|| engine.allocator.arena().unwrap());
        let start = self.now() + self.world.borrow_mut().random.u64(..50_000);
        let network = SimulatedNetwork { world: self.world.clone(), node: place, arena, start: self.now() };
        let options = LinkOptions {
            token: settings.token.clone(),
            extended: is_extended,
            servers: settings.servers,
            probe: &Unrecorded,
        };
        let mut router = Router::new(&settings, network, options);
        let address = Address { host: format!("host{host}"), port: place as u16 };
        let out = &mut router.out;
        let program = match role {
            Role::Scheduler if settings.resilience.is_some() => {
                Program::ResilientScheduler(ResilientScheduler::new(&settings, 1 + self.now()))
            }
            Role::Scheduler => Program::Scheduler(Scheduler::new(&settings, address, 1)),
            Role::Server => {
                Program::Server(Server::new(&settings, address, BareHost, 2, &Unrecorded, out), Vec::new())
            }
            Role::Worker => Program::Worker(
                Worker::new(&settings, address, engine.clone(), &Unrecorded, out),
                script(engine),
            ),
        };
        self.world.borrow_mut().events.push(Reverse((start, Event::Turn(place))));
        let node = Node {
            program,
            router: Some(router),
            flaw: flaw.filter(|_| role == Role::Server),
            role,
            id: None,
            start,
            timer: None,
            is_frozen: false,
            has_ended: false,
        };
        if place < self.nodes.len() {
            self.nodes[place] = node
        } else {
            self.nodes.push(node)
        }
        place
    }

    /// Lets the next event happen, unless there is none before this time.
    pub fn step(&mut self, until: u64) -> bool {
        let is_due =
            self.world.borrow().events.peek().is_some_and(|Reverse((time, _))| *time < until.min(TIME_LIMIT));
        let next = is_due.then(|| self.world.borrow_mut().events.pop()).flatten();
        let Some(Reverse((time, event))) = next else { return false };
        self.world.borrow_mut().now = time;
        match event {
            Event::Accept(stream) => self.accept(stream),
            Event::Deliver(stream) => {
                let has_ended = self.world.borrow_mut().deliver(stream);
                self.notify(stream ^ 1, has_ended);
            }
            Event::Writable(stream) => self.notify(stream, false),
            Event::Turn(place) => self.turn(place),
            Event::Timer(place) if self.nodes[place].timer.take_if(|due| *due == time).is_some() => {
                self.turn(place);
                self.world.borrow_mut().later(Event::Work(place));
            }
            Event::Timer(_) => {}
            Event::Work(place) => self.work(place),
        }
        true
    }

    /// Runs until nothing is left to happen, or for `limit` events. Returns how many there were.
    pub fn run(&mut self, limit: u64) -> u64 {
        (0..limit).take_while(|_| self.step(u64::MAX)).count() as u64
    }

    pub fn kill(&mut self, place: usize) {
        self.world.borrow_mut().cut(place);
        self.nodes[place].router = None;
    }

    pub fn thaw(&mut self, place: usize) {
        self.nodes[place].is_frozen = false;
        self.turn(place);
        self.world.borrow_mut().later(Event::Work(place));
    }

    /// Asks the scheduler what an observer would.
    pub fn drain(&mut self, server: NodeId) {
        if let Program::ResilientScheduler(scheduler) = &mut self.nodes[0].program {
            scheduler.drain(server.rank()).ok();
        }
        self.turn(0);
    }

    /// A node that is not listening drops the stream, which refuses the dial.
    fn accept(&mut self, stream: usize) {
        let (place, now) = (self.world.borrow().ends[stream].node, self.now());
        let accepted = SimulatedStream { world: self.world.clone(), stream };
        let Some(node) = self.nodes.get_mut(place) else { return };
        let is_listening = now >= node.start && node.machine().outcome().is_none();
        let Some(router) = node.router.as_mut().filter(|_| is_listening) else { return };
        let link = router.links.add(SocketType::Router, None, |_| Ok(accepted)).unwrap();
        self.world.borrow_mut().ends[stream].link = Some(link);
        let has_ended = self.world.borrow_mut().deliver(stream ^ 1);
        self.notify(stream, has_ended);
        self.notify(stream ^ 1, false);
    }

    /// Tells the node at a stream's end that it may read and write.
    fn notify(&mut self, stream: usize, has_ended: bool) {
        let (place, link) = (self.world.borrow().ends[stream].node, self.world.borrow().ends[stream].link);
        if let Some((router, link)) =
            self.nodes.get_mut(place).and_then(|node| node.router.as_mut()).zip(link)
        {
            router.links.refresh(link, has_ended);
            router.links.mark(link, true, true);
            self.turn(place);
            self.world.borrow_mut().later(Event::Work(place));
        }
    }

    fn work(&mut self, place: usize) {
        let Node { program, router: Some(router), is_frozen: false, .. } = &mut self.nodes[place] else {
            return;
        };
        let mut random = self.world.borrow_mut().random.fork();
        let has_progressed = match program {
            Program::Worker(worker, script) => {
                let has_progressed = script.step(worker, &mut random, &mut router.out);
                if script.has_exited() {
                    worker.member.quit();
                }
                has_progressed
            }
            Program::Server(server, tasks) if !tasks.is_empty() => {
                let mut task = tasks.swap_remove(random.usize(..tasks.len()));
                task.run();
                server.finish_compute_task(task, &mut router.out);
                true
            }
            _ => return,
        };
        self.turn(place);
        if has_progressed {
            self.world.borrow_mut().later(Event::Work(place));
        }
    }

    fn turn(&mut self, place: usize) {
        let node = &mut self.nodes[place];
        let Some(router) = node.router.as_mut().filter(|_| !node.is_frozen && !node.has_ended) else {
            return;
        };
        let machine: &mut dyn Machine = match &mut node.program {
            Program::Scheduler(scheduler) => scheduler,
            Program::ResilientScheduler(scheduler) => scheduler,
            Program::Worker(worker, _) => worker,
            Program::Server(server, _) => server,
        };
        node.has_ended =
            turn(router, &mut Sabotaged { machine, flaw: node.flaw, forger: self.forger.as_deref() });
        if let Program::Server(server, tasks) = &mut node.program {
            tasks.extend(server.take_compute_tasks());
        }
        self.last_turn = Some(place);
        node.id = node.id.or(router.table().id);
        let mut world = self.world.borrow_mut();
        // A node that is closing has no deadline, and keeps trying.
        let deadline =
            router.deadline().map_or(world.now + 10_000, |due| router.network.start + due.as_micros() as u64);
        let due = if router.links.are_busy() { 0 } else { deadline }.max(world.now) + 1;
        if !node.has_ended && node.timer.is_none_or(|set| due < set) {
            node.timer = Some(due);
            world.events.push(Reverse((due, Event::Timer(place))));
        }
    }
}

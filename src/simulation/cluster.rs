//! The nodes of a simulated job. Each is a real state machine on a real router.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;

use super::network::{Event, SimulatedNetwork, SimulatedStream, World};
use super::plan::{BIG_ARRAY_BOUND, Plan};
use super::trainer::Trainer;
use crate::base::Result;
use crate::base::settings::{Environment, Role, Settings};
use crate::cluster::Scheduler;
use crate::engine::Engine;
use crate::net::{LinkOptions, Network};
use crate::protocol::{Address, Machine, NodeId};
use crate::routing::Router;
use crate::server::{BareHost, ComputeTask, Server};
use crate::trace::Unrecorded;
use crate::wire::SocketType;
use crate::worker::Worker;

/// A job that is still running after this many microseconds hangs.
const TIME_LIMIT: u64 = 300_000_000;

enum Program {
    Scheduler(Scheduler),
    Server(Server<BareHost>, Vec<ComputeTask>),
    Worker(Worker, Trainer),
}

/// How a node is taken out of its job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Kill,
    Freeze,
}

struct Node {
    program: Program,
    /// A killed node has none.
    router: Option<Router<SimulatedNetwork>>,
    id: Option<NodeId>,
    /// When it starts, and when its timer is next due.
    start: u64,
    timer: Option<u64>,
    is_faulty: bool,
    has_ended: bool,
}

pub struct Cluster<'a> {
    plan: &'a Plan,
    world: Rc<RefCell<World>>,
    nodes: Vec<Node>,
}

/// One turn, as `node::event_loop` takes it. Returns whether the node has ended.
fn turn(router: &mut Router<SimulatedNetwork>, machine: &mut impl Machine) -> bool {
    if machine.outcome().is_none() {
        router.read(machine);
    }
    router.advance(router.network.now(), machine);
    machine.outcome().is_some() && router.close(machine)
}

impl Node {
    fn new(place: usize, role: Role, plan: &Plan, world: &Rc<RefCell<World>>) -> Self {
        let mut environment = Environment::default();
        environment.set("KVSCOPE_TOKEN", if plan.has_token && plan.native { "secret" } else { "" });
        let settings = Settings {
            scheduler_port: 0,
            big_array_bound: BIG_ARRAY_BOUND,
            deterministic: plan.deterministic,
            server_threads: Some(2),
            // Shorter than many a stall, so that healthy jobs are suspected all the time.
            deadlock_timeout: Some(Duration::from_millis(20)),
            heartbeat_timeout: Some(Duration::from_secs(8)),
            linger: Some(Duration::from_millis(50)),
            ..Settings::example(role, plan.workers, plan.servers)
        };
        let engine = Engine::new();
        let arena = (role == Role::Worker && plan.nearby > 0.0).then(|| engine.allocator.arena().unwrap());
        let network = SimulatedNetwork { world: world.clone(), node: place, arena };
        let extended = plan.native || role != Role::Scheduler;
        let options =
            LinkOptions { token: environment.token(), extended, servers: plan.servers, probe: &Unrecorded };
        let mut router = Router::new(&settings, network, options);
        let address = Address { host: format!("host{}", place % plan.hosts), port: place as u16 };
        let out = &mut router.out;
        let program = match role {
            Role::Scheduler => Program::Scheduler(Scheduler::new(&settings, address, 1)),
            Role::Server => {
                Program::Server(Server::new(&settings, address, BareHost, 2, &Unrecorded, out), Vec::new())
            }
            Role::Worker => Program::Worker(
                Worker::new(&settings, address, engine.clone(), &Unrecorded, out),
                Trainer::new(engine),
            ),
        };
        let mut world = world.borrow_mut();
        let start = world.random.u64(..50_000);
        world.events.push(Reverse((start, Event::Turn(place))));
        Self {
            program,
            router: Some(router),
            id: None,
            start,
            timer: None,
            is_faulty: false,
            has_ended: false,
        }
    }

    fn outcome(&self) -> Option<Result<()>> {
        match &self.program {
            Program::Scheduler(scheduler) => scheduler.outcome(),
            Program::Server(server, _) => server.outcome(),
            Program::Worker(worker, _) => worker.outcome(),
        }
    }
}

impl<'a> Cluster<'a> {
    pub fn start(plan: &'a Plan, mut random: Rng) -> Self {
        let mut roles =
            [vec![Role::Server; plan.servers as usize], vec![Role::Worker; plan.workers as usize]].concat();
        random.shuffle(&mut roles);
        let world = World {
            random,
            now: 0,
            events: [].into(),
            ends: Vec::new(),
            fences: [].into(),
            nearby: plan.nearby,
        };
        let world = Rc::new(RefCell::new(world));
        let roles = [Role::Scheduler].into_iter().chain(roles).enumerate();
        let nodes = roles.map(|(place, role)| Node::new(place, role, plan, &world)).collect();
        Self { plan, world, nodes }
    }

    /// Runs until nothing is left to happen, or for `limit` events. Returns how many there were.
    pub fn run(&mut self, limit: u64) -> u64 {
        for count in 0..limit {
            let next = self.world.borrow_mut().events.pop();
            let Some(Reverse((time, event))) = next.filter(|Reverse((time, _))| *time < TIME_LIMIT) else {
                return count;
            };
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
                    self.turn(place)
                }
                Event::Timer(_) => {}
                Event::Work(place) => self.work(place),
            }
        }
        limit
    }

    /// Takes a node that has its id out of the job.
    pub fn strike(&mut self, fault: Fault) -> Option<NodeId> {
        let place = self.world.borrow_mut().random.usize(..self.nodes.len());
        // Until every node has its table, a loss only frees a place.
        let id = self.nodes[place].id.filter(|_| self.nodes.iter().all(|node| node.id.is_some()))?;
        let node = &mut self.nodes[place];
        node.is_faulty = true;
        if fault == Fault::Kill {
            self.world.borrow_mut().cut(place);
            node.router = None;
        }
        Some(id)
    }

    /// How each healthy node has ended.
    pub fn outcomes(&self) -> impl Iterator<Item = (Option<NodeId>, Option<Result<()>>)> {
        let healthy = self.nodes.iter().filter(|node| !node.is_faulty);
        healthy.map(|node| (node.id, node.outcome().filter(|_| node.has_ended)))
    }

    pub fn trainers(&self) -> impl Iterator<Item = &Trainer> {
        self.nodes.iter().filter_map(|node| match &node.program {
            Program::Worker(_, trainer) if !node.is_faulty => Some(trainer),
            _ => None,
        })
    }

    /// A node that is not listening drops the stream, which refuses the dial.
    fn accept(&mut self, stream: usize) {
        let (place, now) = (self.world.borrow().ends[stream].node, self.world.borrow().now);
        let accepted = SimulatedStream { world: self.world.clone(), stream };
        let node = &mut self.nodes[place];
        let is_listening = now >= node.start && node.outcome().is_none();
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
        if let Some((router, link)) = self.nodes[place].router.as_mut().zip(link) {
            router.links.refresh(link, has_ended);
            router.links.mark(link, true, true);
            self.turn(place);
            self.world.borrow_mut().later(Event::Work(place));
        }
    }

    fn work(&mut self, place: usize) {
        let Node { program, router: Some(router), is_faulty: false, .. } = &mut self.nodes[place] else {
            return;
        };
        let mut random = self.world.borrow_mut().random.fork();
        let has_progressed = match program {
            Program::Worker(worker, trainer) => trainer.step(worker, self.plan, &mut random, &mut router.out),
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
        let Some(router) = node.router.as_mut().filter(|_| !node.is_faulty && !node.has_ended) else {
            return;
        };
        node.has_ended = match &mut node.program {
            Program::Scheduler(scheduler) => turn(router, scheduler),
            Program::Worker(worker, _) => turn(router, worker),
            Program::Server(server, tasks) => {
                let has_ended = turn(router, server);
                tasks.extend(server.take_compute_tasks());
                has_ended
            }
        };
        node.id = node.id.or(router.table().id);
        let mut world = self.world.borrow_mut();
        // A node that is closing has no deadline, and keeps trying.
        let deadline = router.deadline().map_or(world.now + 10_000, |due| due.as_micros() as u64);
        let due = if router.links.are_busy() { 0 } else { deadline }.max(world.now) + 1;
        if !node.has_ended && node.timer.is_none_or(|set| due < set) {
            node.timer = Some(due);
            world.events.push(Reverse((due, Event::Timer(place))));
        }
    }
}

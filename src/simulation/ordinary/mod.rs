//! Jobs that end when they lose a node.

mod plan;
mod trainer;

use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;

use self::plan::{BIG_ARRAY_BOUND, Plan};
use self::trainer::Trainer;
use super::cluster::{self, Launch};
use super::seeds;
use crate::base::Result;
use crate::base::settings::{Environment, Role, Settings};
use crate::protocol::NodeId;

type Cluster = cluster::Cluster<Trainer>;

fn start(plan: &Plan, mut random: Rng) -> Cluster {
    let mut roles =
        [vec![Role::Server; plan.servers as usize], vec![Role::Worker; plan.workers as usize]].concat();
    random.shuffle(&mut roles);
    let mut cluster = Cluster::new(random, plan.nearby);
    let mut environment = Environment::default();
    environment.set("KVSCOPE_TOKEN", if plan.has_token && plan.native { "secret" } else { "" });
    let plan = Rc::new(plan.clone());
    for (place, role) in [Role::Scheduler].into_iter().chain(roles).enumerate() {
        let settings = Settings {
            scheduler_port: 0,
            big_array_bound: BIG_ARRAY_BOUND,
            deterministic: plan.deterministic,
            server_threads: Some(2),
            // Shorter than many a stall, so that healthy jobs are suspected all the time.
            deadlock_timeout: Some(Duration::from_millis(20)),
            heartbeat_timeout: Some(Duration::from_secs(8)),
            linger: Some(Duration::from_millis(50)),
            token: environment.token(),
            ..Settings::example(role, plan.workers, plan.servers)
        };
        let is_extended = plan.native || role != Role::Scheduler;
        let launch = Launch { settings, host: place % plan.hosts, is_extended, flaw: None };
        cluster.start(launch, |engine| Trainer::new(engine, plan.clone()));
    }
    cluster
}

/// Kills or freezes a node that has its id.
fn strike(cluster: &mut Cluster, kills: bool) -> Option<NodeId> {
    let place = cluster.world.borrow_mut().random.usize(..cluster.nodes.len());
    // Until every node has its table, a loss only frees a place.
    let id = cluster.nodes[place].id.filter(|_| cluster.nodes.iter().all(|node| node.id.is_some()))?;
    if kills {
        cluster.kill(place)
    } else {
        cluster.nodes[place].is_frozen = true
    }
    Some(id)
}

/// How each healthy node has ended.
fn outcomes(cluster: &Cluster) -> impl Iterator<Item = (Option<NodeId>, Option<Result<()>>)> {
    cluster.nodes.iter().filter(|node| node.is_healthy()).map(|node| (node.id, node.outcome()))
}

fn small_job(random: &mut Rng) -> Plan {
    let (workers, servers) = (random.u32(1..=6), random.u32(1..=4));
    Plan::draw(random, workers, servers)
}

/// Returns how many pulls succeeded.
fn check_pulls(cluster: &Cluster, plan: &Plan, seed: u64) -> usize {
    let expected = plan.expected();
    cluster
        .nodes
        .iter()
        .filter(|node| node.is_healthy())
        .filter_map(|node| node.script())
        .map(|trainer| trainer.check(&expected, seed))
        .sum()
}

fn run_to_the_end(seed: u64, plan: Plan, random: Rng) {
    let mut cluster = start(&plan, random);
    cluster.run(u64::MAX);
    for (node, outcome) in outcomes(&cluster) {
        assert_eq!(outcome, Some(Ok(())), "seed {seed}: {node:?} in {plan:?}");
    }
    assert!(check_pulls(&cluster, &plan, seed) >= plan.workers as usize * plan.sizes.len());
}

#[test]
fn every_push_counts_once_and_every_pull_sees_a_whole_round() {
    for seed in seeds(150) {
        let mut random = Rng::with_seed(seed);
        run_to_the_end(seed, small_job(&mut random), random);
    }
}

#[test]
fn so_they_do_in_chunks_and_in_shared_memory_on_compute_threads() {
    for seed in seeds(12) {
        let mut random = Rng::with_seed(seed);
        let (workers, nearby) = (random.u32(1..=3), [0.0, 0.5, 1.0][seed as usize % 3]);
        let plan = Plan {
            sizes: vec![70_002, 4],
            table: 1,
            rounds: 3,
            nearby,
            ..Plan::draw(&mut random, workers, 2)
        };
        run_to_the_end(seed, plan, random);
    }
}

#[test]
fn so_they_do_with_256_workers_and_16_servers() {
    for seed in seeds(2) {
        let mut random = Rng::with_seed(seed);
        let plan = Plan {
            sizes: vec![4, 102, 10],
            rounds: 2,
            synchronous: seed % 2 == 0,
            ..Plan::draw(&mut random, 256, 16)
        };
        run_to_the_end(seed, plan, random);
    }
}

#[test]
fn when_a_node_dies_or_freezes_the_others_end_and_name_it() {
    let (mut failures, mut checked) = (0, 0);
    for seed in seeds(150) {
        let mut random = Rng::with_seed(seed);
        let plan = Plan { native: true, ..small_job(&mut random) };
        let events = start(&plan, random.clone()).run(u64::MAX);
        let mut cluster = start(&plan, random.clone());
        cluster.run(random.u64(..events));
        let Some(victim) = strike(&mut cluster, seed % 2 == 0) else { continue };
        cluster.run(u64::MAX);
        for (node, outcome) in outcomes(&cluster) {
            match outcome.unwrap_or_else(|| panic!("seed {seed}: {node:?} hangs after {victim} died")) {
                Ok(()) => {}
                Err(error) => {
                    assert!(
                        error.to_string().contains(&victim.to_string()),
                        "seed {seed}: {victim} died: {error}"
                    );
                    failures += 1;
                }
            }
        }
        checked += check_pulls(&cluster, &plan, seed);
    }
    assert!(failures > 150 && checked > 150);
}

#[test]
fn a_deadlock_ends_the_job_and_says_who_waits_for_what() {
    for seed in seeds(60) {
        let mut random = Rng::with_seed(seed);
        let workers = random.u32(2..=6);
        let plan =
            Plan { native: true, synchronous: true, deadlocks: true, ..Plan::draw(&mut random, workers, 2) };
        let mut cluster = start(&plan, random);
        cluster.run(u64::MAX);
        for (node, outcome) in outcomes(&cluster) {
            let error =
                outcome.unwrap_or_else(|| panic!("seed {seed}: {node:?} hangs")).unwrap_err().to_string();
            let expected = [
                format!("worker0 waits for round {} of key", plan.rounds),
                format!("worker{} is in a barrier", workers - 1),
            ];
            assert!(expected.iter().all(|part| error.contains(part)), "seed {seed}: {error}");
        }
    }
}

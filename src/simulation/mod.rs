//! Whole clusters in memory. One seed draws the job, and every split, delay and fault in it.
//!
//! Only the streams and the clock are simulated. Handshakes, routing, heartbeats and transfers are the real ones.

mod cluster;
mod network;
mod plan;
mod trainer;

use fastrand::Rng;

use self::cluster::{Cluster, Fault};
use self::plan::Plan;

/// How many seeds each test tries. `KVSCOPE_SEEDS` asks for more.
fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("KVSCOPE_SEEDS").map_or(usual, |count| count.parse().unwrap())
}

fn small_job(random: &mut Rng) -> Plan {
    let (workers, servers) = (random.u32(1..=6), random.u32(1..=4));
    Plan::draw(random, workers, servers)
}

/// Returns how many pulls succeeded.
fn check_pulls(cluster: &Cluster, plan: &Plan, seed: u64) -> usize {
    let expected = plan.expected();
    cluster.trainers().map(|trainer| trainer.check(&expected, plan, seed)).sum()
}

fn run_to_the_end(seed: u64, plan: Plan, random: Rng) {
    let mut cluster = Cluster::start(&plan, random);
    cluster.run(u64::MAX);
    for (node, outcome) in cluster.outcomes() {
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
        let events = Cluster::start(&plan, random.clone()).run(u64::MAX);
        let mut cluster = Cluster::start(&plan, random.clone());
        cluster.run(random.u64(..events));
        let Some(victim) = cluster.strike([Fault::Kill, Fault::Freeze][seed as usize % 2]) else { continue };
        cluster.run(u64::MAX);
        for (node, outcome) in cluster.outcomes() {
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
        let mut cluster = Cluster::start(&plan, random);
        cluster.run(u64::MAX);
        for (node, outcome) in cluster.outcomes() {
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

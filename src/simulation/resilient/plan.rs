//! A simulated job that is to survive losses.

use std::time::Duration;

use fastrand::Rng;

use super::checker::WORKERS;
use crate::base::settings::{Resilience, Role, Settings};

/// `KVSCOPE_HEARTBEAT_TIMEOUT`, in microseconds.
pub const TIMEOUT: u64 = 2_000_000;

#[derive(Clone, Debug)]
pub struct Plan {
    pub workers: u32,
    pub servers: u32,
    pub replicas: u32,
    pub min_workers: Option<u32>,
    pub hosts: usize,
    pub is_synchronous: bool,
    pub steps: u64,
    /// The number of elements of each key. The last is row-sparse.
    pub sizes: Vec<usize>,
    /// The chance that a worker and a server share memory.
    pub nearby: f32,
    pub faults: usize,
}

impl Plan {
    pub fn draw(random: &mut Rng) -> Self {
        let servers = random.u32(2..=4);
        let workers = random.u32(1..=4);
        // Hosts sum shards of over 4 KiB, and those of 64 KiB are lent.
        let rows = [5, 5, 5, 50, 50, 50, 50, 700][random.usize(..8)];
        Self {
            workers,
            servers,
            replicas: [2, 2, 2, 3][random.usize(..4)].min(servers),
            min_workers: random.bool().then(|| random.u32(1..=workers)),
            hosts: random.usize(1..=3),
            is_synchronous: random.u8(..5) > 0,
            steps: random.u64(3..=10),
            sizes: vec![WORKERS, WORKERS * servers as usize * rows, WORKERS * 8],
            nearby: if rows == 700 { 0.6 } else { 0.0 },
            faults: random.usize(1..=5),
        }
    }

    /// The same job with few steps and little data, for a fuzzer that runs very many.
    pub fn shortened(mut self) -> Self {
        self.sizes[1] = self.sizes[1].min(WORKERS * self.servers as usize * 50);
        Self { steps: self.steps.min(4), nearby: 0.0, ..self }
    }

    pub fn settings(&self, role: Role, incarnation: u32) -> Settings {
        Settings {
            scheduler_port: 0,
            big_array_bound: 50,
            server_threads: Some(1),
            // Shorter than a recovery, so that healthy jobs are suspected all the time.
            deadlock_timeout: Some(Duration::from_millis(200)),
            heartbeat_timeout: Some(Duration::from_micros(TIMEOUT)),
            connect_timeout: Some(Duration::from_micros(5 * TIMEOUT)),
            resilience: Some(Resilience {
                replicas: self.replicas,
                min_workers: self.min_workers,
                incarnation,
            }),
            ..Settings::example(role, self.workers, self.servers)
        }
    }
}

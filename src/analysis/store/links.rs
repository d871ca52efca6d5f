//! How each worker's link compares with the other workers'.

use super::job::RecordedJob;
use super::steps::Steps;
use crate::analysis::statistics::{median, of_the_others};

/// A round trip that is this much longer than its peers' is not chance.
pub const LEAST_DELAY_MS: f64 = 0.3;
/// In bytes per millisecond: 2 Gbit/s. Sound links and built-in optimizers are faster.
pub const SLOW_RATE: f64 = 250e3;

pub struct WorkerLink {
    /// By how much its round trip to some server exceeds the other workers', or 0.
    pub delay_ms: f64,
    /// How long one server takes to receive its pushes of a step, and those of the others.
    pub receiving_ms: f64,
    pub usual_receiving_ms: f64,
    /// Its rate in bytes per millisecond.
    pub rate: f64,
    pub is_throttled: bool,
}

impl WorkerLink {
    pub fn slower_by(&self) -> f64 {
        if self.is_throttled { self.receiving_ms - self.usual_receiving_ms } else { 0.0 }
    }
}

/// Whether moving `bytes` in `ms` is slow, given what the others take for as many.
pub fn is_throttled(bytes: f64, ms: f64, usual_ms: f64) -> bool {
    ms >= if bytes / ms < SLOW_RATE { 2.0 } else { 8.0 } * usual_ms
}

/// `readers` is how many servers get pushes.
pub fn compare(job: &RecordedJob, steps: &Steps, readers: usize) -> Vec<WorkerLink> {
    let readers = readers.max(1) as f64;
    let typical = |worker: usize, figure: fn(&super::steps::WorkerStep) -> f64| {
        median(steps.workers[worker].iter().map(figure)).unwrap_or(0.0)
    };
    let receiving: Vec<f64> =
        (0..job.workers.len()).map(|worker| typical(worker, |step| step.receiving) / readers).collect();
    let link = |(worker, (usual_receiving_ms, delay_ms))| {
        let receiving_ms: f64 = receiving[worker];
        let bytes = typical(worker, |step| step.bytes);
        let matters =
            receiving_ms - usual_receiving_ms >= (typical(worker, |step| step.period) / 20.0).max(0.5);
        let is_throttled = matters && is_throttled(bytes, receiving_ms, usual_receiving_ms);
        WorkerLink { delay_ms, receiving_ms, usual_receiving_ms, rate: bytes / receiving_ms, is_throttled }
    };
    of_the_others(&receiving).into_iter().zip(delays(job)).enumerate().map(link).collect()
}

fn delays(job: &RecordedJob) -> Vec<f64> {
    let mut delays = vec![0f64; job.workers.len()];
    for server in 0..job.servers.len() {
        let known =
            (0..delays.len()).filter_map(|worker| Some((worker, *job.round_trips.get(&(worker, server))?)));
        let (workers, times): (Vec<usize>, Vec<f64>) = known.unzip();
        for ((worker, time), usual) in workers.into_iter().zip(&times).zip(of_the_others(&times)) {
            delays[worker] = delays[worker].max(time - usual);
        }
    }
    delays.into_iter().map(|delay| if delay >= LEAST_DELAY_MS { delay } else { 0.0 }).collect()
}

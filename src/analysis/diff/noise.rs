//! How far apart two runs' averages can be by chance, for `threshold`.
//!
//! A step resembles its neighbours, so steps are not independent samples. The averages of long batches of
//! steps nearly are, and Welch's t-test compares those.

use std::f64::consts::FRAC_PI_2;

use crate::analysis::statistics::{self, median, variance};

const LEAST_BATCHES: usize = 5;
const MOST_BATCHES: usize = 20;
/// Fewer steps than this cannot be batched.
pub const LEAST_BATCHED_STEPS: usize = 2 * LEAST_BATCHES;

/// One time over a run, as the mean and the median of each batch of consecutive steps.
pub struct Batches {
    pub means: Vec<f64>,
    pub medians: Vec<f64>,
}

impl Batches {
    /// Each batch's figures are averaged over the workers. Workers in step with each other share their
    /// noise, so they do not count as more samples. None if any of them has too few steps.
    pub fn new(workers: &[Vec<f64>]) -> Option<Self> {
        let steps = workers.iter().map(Vec::len).min().filter(|&steps| steps >= LEAST_BATCHED_STEPS)?;
        let count = steps.isqrt().clamp(LEAST_BATCHES, MOST_BATCHES);
        let summarise = |average: fn(&[f64]) -> f64| {
            let batch = |at: usize| {
                let of_worker =
                    |ms: &Vec<f64>| average(&ms[at * ms.len() / count..(at + 1) * ms.len() / count]);
                workers.iter().map(of_worker).sum::<f64>() / workers.len() as f64
            };
            (0..count).map(batch).collect()
        };
        Some(Self {
            means: summarise(mean),
            medians: summarise(|ms| median(ms.iter().copied()).unwrap_or_default()),
        })
    }
}

pub fn mean(values: &[f64]) -> f64 {
    statistics::mean(values.iter().copied())
}

/// The difference between the two samples' means that chance exceeds with probability `risk`.
pub fn margin(before: &[f64], after: &[f64], risk: f64) -> f64 {
    let variance_of_mean = |values: &[f64]| variance(values) / values.len() as f64;
    let total = variance_of_mean(before) + variance_of_mean(after);
    if total == 0.0 {
        return 0.0;
    }
    let weight = |values: &[f64]| (variance_of_mean(values) / total).powi(2) / (values.len() - 1) as f64;
    let freedom = (weight(before) + weight(after)).recip().round() as usize;
    critical_t(freedom, risk) * total.sqrt()
}

/// The size that Student's t exceeds with probability `risk`, counting both signs.
fn critical_t(freedom: usize, risk: f64) -> f64 {
    let mut angles = 0.0..FRAC_PI_2;
    for _ in 0..50 {
        let middle = angles.start.midpoint(angles.end);
        if probability_within(freedom, middle) < 1.0 - risk {
            angles.start = middle;
        } else {
            angles.end = middle;
        }
    }
    (freedom as f64).sqrt() * angles.end.tan()
}

/// The probability that |t| is under `sqrt(freedom) * tan(angle)`, which is a finite series in the cosine.
fn probability_within(freedom: usize, angle: f64) -> f64 {
    let (sine, cosine) = angle.sin_cos();
    let is_even = freedom.is_multiple_of(2);
    let mut term = if is_even { 1.0 } else { cosine };
    let mut sum = 0.0;
    for power in (freedom % 2..freedom.saturating_sub(1)).step_by(2) {
        sum += term;
        term *= cosine * cosine * (power + 1) as f64 / (power + 2) as f64;
    }
    if is_even { sine * sum } else { (angle + sine * sum) / FRAC_PI_2 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn critical_values_match_the_printed_tables() {
        let table =
            [(1, 0.05, 12.706), (4, 0.05, 2.776), (5, 0.01, 4.032), (9, 0.001, 4.781), (30, 0.05, 2.042)];
        for (freedom, risk, expected) in table {
            assert!((critical_t(freedom, risk) - expected).abs() < 1e-3, "{freedom} at {risk}");
        }
    }

    #[test]
    fn steps_that_resemble_their_neighbours_seldom_differ_by_chance() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut run = || {
            let mut drift = 0.0;
            let step = |_| {
                drift = 0.7 * drift + random.f64() - 0.5;
                20.0 + drift
            };
            (0..400).map(step).collect::<Vec<f64>>()
        };
        let differ = |a: &[f64], b: &[f64]| usize::from((mean(a) - mean(b)).abs() > margin(a, b, 0.05));
        let mut by_step = 0;
        let mut by_batch = 0;
        for _ in 0..200 {
            let runs = [run(), run()];
            by_step += differ(&runs[0], &runs[1]);
            let [before, after] = runs.map(|steps| Batches::new(&[steps]).unwrap().means);
            by_batch += differ(&before, &after);
        }
        assert!(by_step > 60 && (3..=22).contains(&by_batch), "{by_step} and {by_batch} of 200");
    }

    #[test]
    fn workers_may_have_different_numbers_of_steps() {
        let batches = Batches::new(&[vec![1.0; 10], vec![3.0; 37]]).unwrap();
        assert_eq!(batches.means, [2.0; 5]);
        assert!(Batches::new(&[vec![1.0; 9], vec![3.0; 37]]).is_none());
    }
}

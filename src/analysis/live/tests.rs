//! Summaries that no small job on one host gives: those of many workers with clocks of their own, and senseless ones.

use super::*;
use crate::trace::summary::{KeySummary, RangeSummary, RoundSummary, StepSummary};

const MS: u64 = 1_000_000;

/// A synchronous job whose exchange takes 2 ms. `own_ms` is given the rank and the step.
fn simulate(workers: u32, steps: u64, own_ms: impl Fn(u32, u64) -> u64) -> JobSummaries {
    let length = |step| ((0..workers).map(|rank| own_ms(rank, step)).max().unwrap() + 2) * MS;
    let lengths: Vec<u64> = (0..steps).map(length).collect();
    let summarize = |rank: u32| {
        let step = |(step, &length): (u64, &u64)| StepSummary {
            // One has joined late, and counts from then.
            number: step + if rank == 7 { 1 } else { 1000 },
            age: lengths[step as usize + 1..].iter().sum(),
            length,
            blocked: length - own_ms(rank, step) * MS,
            own_before_push: Some(own_ms(rank, step) * MS),
            ..StepSummary::default()
        };
        let history = vec![RangeSummary { first_step: 1, steps, ..RangeSummary::default() }];
        // The clocks are several exchanges apart.
        let taken_at = 1_000_000 * MS + u64::from(rank % 9) * MS;
        (
            rank,
            Summary {
                taken_at,
                steps: (0..).zip(&lengths).map(step).collect(),
                history,
                ..Summary::default()
            },
        )
    };
    JobSummaries { workers: (0..workers).map(summarize).collect(), ..JobSummaries::default() }
}

fn blamed(performance: &Performance) -> Vec<(&str, Option<&str>)> {
    performance.findings.iter().map(|finding| (finding.kind, finding.node.as_deref())).collect()
}

#[test]
fn one_of_256_workers_is_named_with_its_cost() {
    let jitter = |rank: u32, step: u64| fastrand::Rng::with_seed(u64::from(rank) << 32 | step).u64(100..104);
    let healthy = Performance::of(&simulate(256, 32, jitter));
    assert!(healthy.verdict == Verdict::Clear && healthy.recent_steps == 32);
    assert!((healthy.split.transfer_ms - 2.0).abs() < 0.01);
    for slow in [7, 200] {
        let found = Performance::of(&simulate(256, 24, |rank, step| {
            jitter(rank, step) + 50 * u64::from(rank == slow)
        }));
        assert_eq!(blamed(&found), [("slow_worker", Some(&*format!("worker{slow}")))]);
        assert!((found.findings[0].fixed_step_ms.unwrap() - healthy.step_ms).abs() < 1.0);
    }
}

#[test]
fn a_pause_is_found_until_it_is_no_longer_recent() {
    let own_ms = |rank, step| if (rank, step) == (2, 20) { 900 } else { 48 };
    let found = Performance::of(&simulate(4, 60, own_ms));
    assert_eq!(
        (blamed(&found), &found.findings[0].steps[..]),
        (vec![("pauses", Some("worker2"))], &[1020][..])
    );
    assert_eq!(blamed(&Performance::of(&simulate(4, 110, own_ms))), []);
}

#[test]
fn a_job_that_stands_still_is_not_clear() {
    let mut job = simulate(2, 20, |_, _| 48);
    for summary in job.workers.values_mut() {
        summary.steps.iter_mut().for_each(|step| step.age += 60_000 * MS);
        summary.history[0].age += 60_000 * MS;
    }
    let found = Performance::of(&job);
    assert!(found.verdict == Verdict::Inconclusive && found.recent_steps == 20);
    assert!(found.notes[0].starts_with("no step has ended for 60"), "{}", found.notes[0]);
}

#[test]
fn no_summary_makes_it_panic() {
    for seed in 0..1500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut job = simulate(3, 12, |rank, _| 20 + 9 * u64::from(rank));
        let odds = random.u32(2..200);
        let mut any = |usual: u64| match random.u32(..odds) {
            0 => [0, 1, u64::MAX, u64::from(u32::MAX), random.u64(..) >> random.u32(..64)][random.usize(..5)],
            _ => usual,
        };
        for summary in job.workers.values_mut() {
            summary.phases = vec!["data".to_owned(), "other".to_owned()];
            for step in &mut summary.steps {
                for field in [&mut step.number, &mut step.age, &mut step.length, &mut step.blocked] {
                    *field = any(*field);
                }
                step.own_before_push = step.own_before_push.map(&mut any).filter(|_| any(1) != 0);
                step.phases_before = vec![any(MS), any(MS), any(MS)];
                step.phases_after = vec![any(MS)];
            }
        }
        for rank in 0..2 {
            let mut round = |at: u64| RoundSummary {
                worker: any(at / 12) as u32,
                round: any(at % 12),
                pushes: any(40) as u32,
                bytes: any(1 << 20),
                small_pushes: any(39) as u32,
                small_bytes: any(400),
                table_bytes: any(0),
                has_plain_push: false,
                age: any((12 - at % 12) * 40 * MS),
                last_push: any(MS),
                pushed: any(2 * MS),
                answered: any(9 * MS),
                first_lookup: Some(any(MS)),
                first_reply: Some(any(8 * MS)),
                done: any(9 * MS),
                receiving: any(MS),
                sum: any(MS),
                update: any(MS),
                table_update: any(0),
                lookup: any(0),
            };
            let rounds = (0..36).map(&mut round).collect();
            let summary = Summary {
                taken_at: 1_000_000 * MS,
                rounds,
                round_trips: [(any(0) as u32, any(MS))].into(),
                share: f64::from_bits(any(1f64.to_bits())),
                keys: vec![KeySummary { key: "key".to_owned(), bytes: any(1 << 19), update: any(MS) }],
                ..Summary::default()
            };
            job.servers.insert(rank, summary);
        }
        for summary in job.workers.values_mut().chain(job.servers.values_mut()) {
            summary.taken_at = any(summary.taken_at);
            summary.is_async = any(seed % 2) != 0;
            summary.last_event_age = Some(any(9_000 * MS));
            summary.history.push(RangeSummary {
                first_step: any(1),
                steps: any(9),
                age: any(0),
                length: any(MS),
                longest: any(MS),
                blocked: any(0),
            });
        }
        job.workers.retain(|_, _| seed % 3 != 0);
        let found = Performance::of(&job);
        assert!(
            found.step_ms.is_finite()
                && found.history.iter().all(|range| range.blocked_ms <= range.step_ms * 1.001),
            "seed {seed}"
        );
    }
}

//! Judges a job by what its workers have pushed and seen, and by what its servers say of themselves.
//!
//! Each worker that is ever started has its own elements of every key, and its nth push adds 4ⁿ to them. So any value says
//! how often each push has been counted in it. In the table, each push adds 1 to rows of its own.

use std::collections::BTreeMap;

use crate::protocol::{CopyStatus, NodeId};

/// The most workers that one job ever starts. Element `e` of a key is worker `e % WORKERS`'s.
pub const WORKERS: usize = 12;

/// What is pushed to: a key by its number, or the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Key(usize),
    Table,
}

/// For each worker, how many of its pushes to one target have been something. They always are in order.
pub type Counts = [u32; WORKERS];

/// How many admissions there have been, and the step's number. A job that has lost all its workers may repeat a number.
pub type StepId = (u32, u64);

#[derive(Default)]
pub struct Checker {
    issued: BTreeMap<Target, Counts>,
    answered: BTreeMap<Target, Counts>,
    /// What a synchronous key held after each of the job's steps.
    rounds: BTreeMap<(usize, StepId), Vec<f64>>,
    /// By shard and lane: its owner, where in the log that was first seen, and how much of the log it has answered for.
    tenures: BTreeMap<(u32, u32), (NodeId, u64, u64)>,
    pub violations: Vec<String>,
    pub values_checked: u64,
}

impl Checker {
    pub fn issue(&mut self, target: Target, worker: usize) {
        self.issued.entry(target).or_default()[worker] += 1;
    }

    pub fn answer(&mut self, target: Target, worker: usize) {
        self.answered.entry(target).or_default()[worker] += 1;
    }

    /// The pushes that a read which begins now must see.
    pub fn answered(&self, target: Target) -> Counts {
        self.answered.get(&target).copied().unwrap_or_default()
    }

    pub fn issued(&self, target: Target) -> Counts {
        self.issued.get(&target).copied().unwrap_or_default()
    }

    /// Checks how often a read has found a worker's push counted.
    pub fn check_count(
        &mut self,
        target: Target,
        (worker, push): (usize, u32),
        times: f64,
        required: &Counts,
    ) {
        let [least, most] =
            [required[worker], self.issued(target)[worker]].map(|count| f64::from(push < count));
        if times != least && times != most {
            self.violations
                .push(format!("push {push} of worker {worker} to {target:?} was counted {times} times"));
        }
    }

    pub fn check_key(&mut self, key: usize, values: &[f64], required: &Counts) {
        self.values_checked += 1;
        let mut distinct: Vec<_> =
            values.iter().enumerate().map(|(at, &value)| (at % WORKERS, value as u64)).collect();
        distinct.sort_unstable();
        distinct.dedup();
        for (worker, value) in distinct {
            for push in 0..26 {
                self.check_count(
                    Target::Key(key),
                    (worker, push),
                    (value >> (2 * push) & 3) as f64,
                    required,
                );
            }
        }
    }

    /// All workers must get the same from one step's round.
    pub fn check_round(&mut self, key: usize, step: StepId, values: &[f64]) {
        if self.rounds.entry((key, step)).or_insert_with(|| values.to_vec()) != values {
            self.violations.push(format!("workers got different values of key {key} in step {step:?}"));
        }
    }

    /// No owner may answer for a change that the owner after it did not start with.
    pub fn check_owner(&mut self, server: NodeId, copy: &CopyStatus) {
        let tenure = self.tenures.entry((copy.shard, copy.lane)).or_insert((server, copy.position, 0));
        tenure.2 = copy.confirmed;
        let is_alone = tenure.0 == server;
        let tenures: Vec<_> =
            self.tenures.range((copy.shard, 0)..=(copy.shard, u32::MAX)).map(|(_, tenure)| tenure).collect();
        if !is_alone || tenures.windows(2).any(|pair| pair[0].2 > pair[1].1) {
            self.violations.push(format!("shard {} has had two owners: {:?}", copy.shard, tenures));
        }
    }
}

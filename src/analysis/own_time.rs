//! Each worker's own time, by step and phase. `replay` measures it, a finding changes a copy to remove its cause,
//! and `replay` then says how long the steps would have been.

use std::ops::Range;

use super::run::Run;
use super::statistics::mean;

/// In milliseconds.
#[derive(Clone)]
pub struct OwnTime {
    cells: Vec<f32>,
    /// How many steps the workers before each one have, and last how many all have.
    steps_before: Vec<usize>,
    phases: usize,
}

impl OwnTime {
    pub fn zeroed(run: &Run) -> Self {
        let mut steps_before = vec![0];
        run.workers
            .iter()
            .for_each(|worker| steps_before.push(steps_before[steps_before.len() - 1] + worker.steps.len()));
        Self {
            cells: vec![0.0; steps_before[run.workers.len()] * run.phases.len()],
            steps_before,
            phases: run.phases.len(),
        }
    }

    pub fn workers(&self) -> Range<usize> {
        0..self.steps_before.len() - 1
    }

    pub fn steps(&self, worker: usize) -> Range<usize> {
        0..self.steps_before[worker + 1] - self.steps_before[worker]
    }

    pub fn phases(&self) -> Range<usize> {
        0..self.phases
    }

    /// The place in [`cells`](Self::cells) of a step's first phase.
    pub fn place(&self, worker: usize, step: usize) -> usize {
        (self.steps_before[worker] + step) * self.phases
    }

    pub fn cells(&self) -> &[f32] {
        &self.cells
    }

    /// One step's time in each phase.
    pub fn step(&self, worker: usize, step: usize) -> &[f32] {
        &self.cells[self.place(worker, step)..][..self.phases]
    }

    pub fn step_mut(&mut self, worker: usize, step: usize) -> &mut [f32] {
        let place = self.place(worker, step);
        &mut self.cells[place..][..self.phases]
    }

    pub fn total(&self, worker: usize, step: usize) -> f64 {
        f64::from(self.step(worker, step).iter().sum::<f32>())
    }

    /// The total of each step.
    pub fn totals(&self, worker: usize) -> Vec<f64> {
        self.steps(worker).map(|step| self.total(worker, step)).collect()
    }

    /// One phase's time in each step.
    pub fn series(&self, worker: usize, phase: usize) -> impl Iterator<Item = f64> {
        self.steps(worker).map(move |step| f64::from(self.step(worker, step)[phase]))
    }

    /// Replaces the `usual` part of a worker's time with `even`, which has each step's phases.
    pub fn even_out(&mut self, usual: &OwnTime, worker: usize, even: &[Vec<f64>]) {
        for (step, even) in even.iter().enumerate() {
            let cells = self.step_mut(worker, step).iter_mut().zip(usual.step(worker, step));
            cells.zip(even).for_each(|((ms, usual), &even)| *ms = (*ms - usual + even as f32).max(0.0));
        }
    }

    /// The mean of some workers in one step, for each phase.
    pub fn average(&self, workers: &[usize], step: usize) -> Vec<f64> {
        let phase = |phase| mean(workers.iter().map(|&worker| f64::from(self.step(worker, step)[phase])));
        self.phases().map(phase).collect()
    }
}

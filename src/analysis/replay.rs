//! Runs the model of a `run` again with a cause removed, which gives each finding its cost.
//!
//! The workers' histories are cut into actions, and all are put in the order in which they happened. A transfer
//! begins when its exchange has the launches that it had by its end, and when the worker's transfer before it is
//! over. It then takes the time that it took. A blocked worker resumes when its transfers are over. So with nothing
//! changed the replay is the run itself, and no trace can make it wait for ever.

use std::collections::BTreeSet;

use super::own_time::OwnTime;
use super::report::Split;
use super::run::{Run, Worker, milliseconds};
use super::statistics::mean;

/// Stands for the cell of own time that lies in no step, and is never changed.
const NO_CELL: u32 = u32::MAX;

/// Times are in milliseconds. A transfer is known by its place among those of all the workers.
#[derive(Clone, Copy)]
enum Action {
    Work {
        cell: u32,
        ms: f32,
    },
    Launch {
        transfer: u32,
    },
    End {
        transfer: u32,
        ms: f32,
    },
    /// The end of a blocked time, this long after the worker's last transfer.
    Resume {
        ms: f32,
    },
    BeginStep,
    EndStep,
}

/// An action, and the time at which it was over.
struct Timed {
    time: i64,
    worker: u32,
    action: Action,
}

/// What happens to a worker at some moment. Those of one moment happen in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Transition {
    Launch(u32),
    End(u32),
    Unblock,
    EndPhase(u32),
    EndStep,
    BeginStep,
    BeginPhase(u32),
    Block,
}

pub struct Replay {
    actions: Vec<(u32, Action)>,
    /// For each transfer: its exchange, and whether it contributes.
    transfers: Vec<(u32, bool)>,
    /// As measured.
    pub own: OwnTime,
    /// For each worker and step. The servers' work is not told apart from the transfer.
    pub splits: Vec<Vec<Split>>,
    /// For each worker, how long its transfers take per step, hidden behind its own work or not.
    pub transfer_ms: Vec<f64>,
}

/// Where a replay stands, in milliseconds.
struct Clocks {
    /// For each worker: its time, which stands still while it is blocked, and when its last transfer ended.
    now: Vec<f64>,
    link_free: Vec<f64>,
    /// When each transfer was launched, and each exchange's last contribution so far.
    launched: Vec<f64>,
    ready: Vec<f64>,
}

impl Clocks {
    fn new(workers: usize, transfers: &[(u32, bool)]) -> Self {
        let exchanges = transfers.iter().map(|&(exchange, _)| exchange as usize + 1).max().unwrap_or(0);
        Self {
            now: vec![0.0; workers],
            link_free: vec![0.0; workers],
            launched: vec![0.0; transfers.len()],
            ready: vec![0.0; exchanges],
        }
    }

    fn launch(&mut self, worker: usize, transfer: u32, transfers: &[(u32, bool)]) {
        let (exchange, contributes) = transfers[transfer as usize];
        self.launched[transfer as usize] = self.now[worker];
        if contributes {
            self.ready[exchange as usize] = self.ready[exchange as usize].max(self.now[worker]);
        }
    }

    /// When nothing holds a transfer up any more.
    fn begin(&self, worker: usize, transfer: u32, transfers: &[(u32, bool)]) -> f64 {
        let (exchange, _) = transfers[transfer as usize];
        self.ready[exchange as usize].max(self.launched[transfer as usize]).max(self.link_free[worker])
    }
}

impl Replay {
    pub fn new(run: &Run) -> Self {
        let mut replay = Self {
            actions: Vec::new(),
            transfers: Vec::new(),
            own: OwnTime::zeroed(run),
            splits: run.workers.iter().map(|worker| vec![Split::default(); worker.steps.len()]).collect(),
            transfer_ms: vec![0.0; run.workers.len()],
        };
        let starts = run.workers.iter().flat_map(|worker| {
            let spans = [&worker.steps, &worker.phases, &worker.blocked].map(|spans| spans.first());
            spans
                .into_iter()
                .flatten()
                .map(|span| span.start)
                .chain(worker.transfers.iter().map(|transfer| transfer.launch))
        });
        let origin = starts.min().unwrap_or(0);
        let mut timed = Vec::new();
        for (at, worker) in run.workers.iter().enumerate() {
            replay.cut(at, worker, origin, &mut timed);
        }
        timed.sort_by_key(|timed| timed.time);
        replay.measure(timed, origin);
        replay
    }

    /// Cuts a worker's history into actions, and adds up its own time.
    fn cut(&mut self, at: usize, worker: &Worker, origin: i64, timed: &mut Vec<Timed>) {
        let mut changes = Vec::new();
        let mut add = |start: i64, begin, end: i64, finish| {
            changes.extend([(start, begin), (end.max(start + 1), finish)])
        };
        worker
            .steps
            .iter()
            .for_each(|step| add(step.start, Transition::BeginStep, step.end, Transition::EndStep));
        worker
            .blocked
            .iter()
            .for_each(|span| add(span.start, Transition::Block, span.end, Transition::Unblock));
        for (place, span) in (0..).zip(&worker.phases) {
            add(span.start, Transition::BeginPhase(place), span.end, Transition::EndPhase(place));
        }
        for (place, transfer) in (self.transfers.len() as u32..).zip(&worker.transfers) {
            add(transfer.launch, Transition::Launch(place), transfer.end, Transition::End(place));
            self.transfers.push((transfer.exchange, transfer.contributes));
        }
        changes.sort_unstable();

        let other = self.own.phases().end - 1;
        let mut steps = 0..;
        let mut step = None;
        let mut open_phases = BTreeSet::<u32>::new();
        let mut is_blocked = false;
        let mut since = origin;
        for (time, change) in changes {
            let mut push = |action| timed.push(Timed { time, worker: at as u32, action });
            if !is_blocked && time > since && !matches!(change, Transition::End(_)) {
                let ms = milliseconds(time - std::mem::replace(&mut since, time)) as f32;
                let phase =
                    open_phases.last().map_or(other, |&place| worker.phases[place as usize].number as usize);
                step.into_iter().for_each(|step| self.own.step_mut(at, step)[phase] += ms);
                push(Action::Work {
                    cell: step.map_or(NO_CELL, |step| (self.own.place(at, step) + phase) as u32),
                    ms,
                });
            }
            if is_blocked
                && matches!(change, Transition::Unblock | Transition::BeginStep | Transition::EndStep)
            {
                since = time;
                push(Action::Resume { ms: 0.0 });
            }
            match change {
                Transition::Launch(transfer) => push(Action::Launch { transfer }),
                Transition::End(transfer) => push(Action::End { transfer, ms: 0.0 }),
                Transition::Block | Transition::Unblock => is_blocked = change == Transition::Block,
                Transition::BeginPhase(place) => drop(open_phases.insert(place)),
                Transition::EndPhase(place) => drop(open_phases.remove(&place)),
                Transition::BeginStep => {
                    step = steps.next();
                    push(Action::BeginStep);
                }
                Transition::EndStep => {
                    step = None;
                    push(Action::EndStep);
                }
            }
        }
    }

    /// Follows the run as it was, to learn how long each transfer took and what each blocked time was spent on.
    fn measure(&mut self, timed: Vec<Timed>, origin: i64) {
        let workers = self.splits.len();
        let mut clocks = Clocks::new(workers, &self.transfers);
        // For each worker: how many steps it has begun, whether it is in one, and the last launch that it has
        // waited for since it last worked.
        let mut begun = vec![0; workers];
        let mut is_in_step = vec![false; workers];
        let mut awaited: Vec<Option<f64>> = vec![None; workers];
        self.actions.reserve_exact(timed.len());
        for Timed { time, worker, mut action } in timed {
            let at = worker as usize;
            let time = milliseconds(time - origin);
            let mut unmeasured = Split::default();
            let split = if is_in_step[at] { &mut self.splits[at][begun[at] - 1] } else { &mut unmeasured };
            match &mut action {
                Action::Work { .. } => {
                    split.compute_ms += time - clocks.now[at];
                    clocks.now[at] = time;
                    awaited[at] = None;
                }
                Action::Launch { transfer } => clocks.launch(at, *transfer, &self.transfers),
                Action::End { transfer, ms } => {
                    let begin = clocks.begin(at, *transfer, &self.transfers);
                    *ms = (time - begin) as f32;
                    self.transfer_ms[at] += if is_in_step[at] { time - begin } else { 0.0 };
                    let ready = clocks.ready[self.transfers[*transfer as usize].0 as usize];
                    awaited[at] = (time > clocks.now[at]).then(|| ready.max(awaited[at].unwrap_or(0.0)));
                    clocks.link_free[at] = time;
                }
                Action::Resume { ms } => {
                    *ms = (time - clocks.now[at].max(clocks.link_free[at])) as f32;
                    let all_launched = awaited[at].take().unwrap_or(time).max(clocks.now[at]);
                    split.wait_ms += all_launched - clocks.now[at];
                    split.transfer_ms += time - all_launched;
                    clocks.now[at] = time;
                }
                Action::BeginStep => {
                    begun[at] += 1;
                    is_in_step[at] = true;
                }
                Action::EndStep => is_in_step[at] = false,
            }
            self.actions.push((worker, action));
        }
        self.transfer_ms.iter_mut().zip(begun).for_each(|(ms, steps)| *ms /= steps.max(1) as f64);
    }

    /// Each worker's mean step, had its own time been `own` and had every transfer taken `transfer_share` of its time.
    pub fn steps_with(&self, own: &OwnTime, transfer_share: f64) -> StepTimes {
        let workers = self.splits.len();
        let ratio = |(new, old): (&f32, &f32)| if *old > 0.0 { new / old } else { 1.0 };
        let ratios: Vec<f32> = own.cells().iter().zip(self.own.cells()).map(ratio).collect();
        let mut clocks = Clocks::new(workers, &self.transfers);
        let mut in_steps = vec![0.0; workers];
        for &(worker, action) in &self.actions {
            let at = worker as usize;
            match action {
                Action::Work { cell, ms } => {
                    clocks.now[at] += f64::from(ms * ratios.get(cell as usize).unwrap_or(&1.0))
                }
                Action::Launch { transfer } => clocks.launch(at, transfer, &self.transfers),
                Action::End { transfer, ms } => {
                    clocks.link_free[at] =
                        clocks.begin(at, transfer, &self.transfers) + transfer_share * f64::from(ms);
                }
                Action::Resume { ms } => {
                    clocks.now[at] = clocks.now[at].max(clocks.link_free[at]) + f64::from(ms)
                }
                Action::BeginStep => in_steps[at] -= clocks.now[at],
                Action::EndStep => in_steps[at] += clocks.now[at],
            }
        }
        let stepping = in_steps.iter().zip(&self.splits).filter(|(_, steps)| !steps.is_empty());
        StepTimes(stepping.map(|(ms, steps)| ms / steps.len() as f64).collect())
    }
}

/// The mean step of each worker that has any, in milliseconds.
pub struct StepTimes(Vec<f64>);

impl StepTimes {
    pub fn mean(&self) -> f64 {
        mean(self.0.iter().copied())
    }

    /// How much shorter `fixed` is. Where workers do not wait for each other: for the one that gains most.
    pub fn gain(&self, fixed: &StepTimes, is_async: bool) -> f64 {
        let gains = self.0.iter().zip(&fixed.0).map(|(before, after)| before - after);
        if is_async { gains.fold(0.0, f64::max) } else { mean(gains) }
    }
}

#[cfg(test)]
mod tests {
    use super::super::run::{OTHER_PHASE, Transfer};
    use super::*;
    use crate::timeline::activity::Span;

    const MS: i64 = 1_000_000;

    /// Runs workers that launch a bucket after each of their pieces of work, and then wait for all the buckets.
    fn simulate(pieces: &[Vec<Vec<i64>>], transfer: i64) -> Run<'static> {
        let mut workers: Vec<Worker> = pieces.iter().map(|_| Worker::default()).collect();
        let mut start = 0;
        let mut exchange = 0;
        for step in 0..pieces[0].len() {
            let mut now = vec![start; workers.len()];
            let mut end = start;
            for bucket in 0..pieces[0][step].len() {
                now.iter_mut().zip(pieces).for_each(|(now, pieces)| *now += pieces[step][bucket]);
                end = end.max(*now.iter().max().unwrap()) + transfer;
                for (worker, &launch) in workers.iter_mut().zip(&now) {
                    worker.transfers.push(Transfer { exchange, contributes: true, launch, end });
                }
                exchange += 1;
            }
            for (worker, &now) in workers.iter_mut().zip(&now) {
                worker.blocked.push(Span::unnamed(now, end));
                worker.steps.push(Span { start, end, number: step as u32 });
            }
            start = end;
        }
        Run { workers, phases: vec![OTHER_PHASE.to_owned()], ..Run::default() }
    }

    fn true_step(run: &Run) -> f64 {
        mean(run.workers[0].steps.iter().map(|step| milliseconds(step.length())))
    }

    #[test]
    fn a_replay_is_what_the_changed_job_would_have_done() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut step = || (0..3).map(|_| 2 * random.i64(MS..10 * MS)).collect();
            let mut pieces: Vec<Vec<Vec<i64>>> = (0..4).map(|_| (0..12).map(|_| step()).collect()).collect();
            let transfer = 2 * random.i64(MS..12 * MS);
            let run = simulate(&pieces, transfer);
            let replay = Replay::new(&run);
            let assert_near = |times: StepTimes, twin: &Run| {
                assert!((times.mean() - true_step(twin)).abs() < 1e-3, "seed {seed}: {}", times.mean());
            };
            assert_near(replay.steps_with(&replay.own, 1.0), &run);
            assert_near(replay.steps_with(&replay.own, 0.5), &simulate(&pieces, transfer / 2));

            let mut own = replay.own.clone();
            own.steps(1).for_each(|step| own.step_mut(1, step)[0] /= 2.0);
            pieces[1].iter_mut().flatten().for_each(|piece| *piece /= 2);
            assert_near(replay.steps_with(&own, 1.0), &simulate(&pieces, transfer));
        }
    }

    #[test]
    fn work_beside_a_transfer_is_compute() {
        let run = simulate(&[vec![vec![10 * MS, 10 * MS]], vec![vec![10 * MS, 25 * MS]]], 4 * MS);
        let replay = Replay::new(&run);
        let parts = [0, 1].map(|worker| replay.splits[worker][0].parts().map(|(_, ms)| ms.round()));
        assert_eq!(parts, [[20.0, 4.0, 15.0, 0.0], [35.0, 4.0, 0.0, 0.0]]);
    }
}

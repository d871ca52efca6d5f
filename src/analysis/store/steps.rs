//! Sorts a `job`'s requests into steps, for `tables` and `findings`. A key's nth push, and the pulls after
//! it, belong to step n.

use std::collections::{BTreeMap, BTreeSet};

use super::arrivals::ReplyArrivals;
use super::job::{JobRequest, RecordedJob};
use crate::analysis::statistics::{mean, median, of_the_others, steady_mean};
use crate::timeline::RequestRecord;
use crate::timeline::activity::Span;
use crate::trace::Operation;

/// Past this many steps times nodes, only evenly spaced blocks of steps are looked at.
const MAX_CELLS: usize = 400_000;
const BLOCK: u32 = 50;

/// When one worker's requests of one step happened, in milliseconds.
#[derive(Clone, Copy)]
pub struct RequestTimes {
    pub pushes: u32,
    pub bytes: f64,
    pub has_pull: bool,
    pub first_push: f64,
    pub last_push: f64,
    /// When the last push was whole.
    pub pushed: f64,
    /// When that was answered, and when its first lookup in a growing table began.
    pub answered: f64,
    pub first_lookup: Option<f64>,
    pub done: f64,
}

impl RequestTimes {
    const EMPTY: RequestTimes = RequestTimes {
        pushes: 0,
        bytes: 0.0,
        has_pull: false,
        first_push: f64::MAX,
        last_push: f64::MIN,
        pushed: f64::MIN,
        answered: f64::MIN,
        first_lookup: None,
        done: f64::MIN,
    };

    fn add(&mut self, request: &RequestRecord, is_tables: bool, ms: impl Fn(f32) -> f64) {
        let mut times = Self { has_pull: request.operation.pulls(), done: ms(request.end), ..Self::EMPTY };
        if request.is_push() {
            times.pushes = 1;
            times.bytes = f64::from(request.bytes);
            times.first_push = ms(0.0);
            times.last_push = times.first_push;
            times.pushed = ms(request.ready);
            times.answered = times.done;
        } else if is_tables {
            times.first_lookup = Some(ms(0.0));
        }
        self.absorb(times);
    }

    /// Adds more requests of the same step.
    pub fn absorb(&mut self, more: Self) {
        self.pushes = self.pushes.saturating_add(more.pushes);
        self.bytes += more.bytes;
        self.has_pull |= more.has_pull;
        self.first_push = self.first_push.min(more.first_push);
        self.last_push = self.last_push.max(more.last_push);
        self.pushed = self.pushed.max(more.pushed);
        self.answered = self.answered.max(more.answered);
        self.first_lookup = self.first_lookup.into_iter().chain(more.first_lookup).reduce(f64::min);
        self.done = self.done.max(more.done);
    }
}

#[derive(Clone, Copy)]
pub struct WorkerCell {
    /// As the servers saw it, and as the worker did.
    pub served: RequestTimes,
    pub own: RequestTimes,
    pub receiving: f64,
    /// When its last reply is thought to have arrived, if it has no trace to say.
    pub delivered: f64,
}

impl WorkerCell {
    pub const EMPTY: Self =
        Self { served: RequestTimes::EMPTY, own: RequestTimes::EMPTY, receiving: 0.0, delivered: f64::MIN };
}

/// One server's part in one step, in milliseconds.
#[derive(Clone, Copy, Default)]
pub struct ServerStep {
    pub sum: f64,
    pub update: f64,
    /// The growing tables' part of that, and their lookups.
    pub table_update: f64,
    pub lookup: f64,
    /// From when every worker had begun to push until its last reply. Without rounds: for the first worker.
    pub busy: f64,
    pub done: Option<f64>,
}

/// One worker's part in one step, in milliseconds.
#[derive(Clone, Copy)]
pub struct WorkerStep {
    pub number: u32,
    /// When its last reply came, and how long after that of the step before.
    pub done: f64,
    pub period: f64,
    pub bytes: f64,
    /// Whether it pulled in this step, and in the one before.
    pulls: [bool; 2],
    /// From the last reply of the step before to its first push, and to its last.
    pub to_first_push: f64,
    pub to_last_push: f64,
    /// In the step before, from the answer to its pushes until it began a lookup. A batch is loaded then.
    pub to_lookup: f64,
    /// When its last push was whole.
    pub pushed: f64,
    /// How long the servers were in the middle of reading one of its pushes, added up.
    pub receiving: f64,
    /// How long its replies of the step before were on their way, unseen by the servers.
    pub unseen: f64,
    /// The work of the busiest server.
    pub server_work: f64,
}

/// The complete steps of a job. With rounds, every worker has the same ones.
pub struct Steps {
    pub workers: Vec<Vec<WorkerStep>>,
    pub servers: Vec<Vec<ServerStep>>,
    /// Whether the time between steps is the workers' own account. The servers' includes a round trip.
    pub timed_by_workers: bool,
    /// How many round trips follow each other in a step.
    pub trips: f64,
    pub notes: Vec<String>,
    is_async: bool,
    /// The time from which milliseconds count.
    origin: i64,
}

/// By round.
pub type Cells = BTreeMap<u32, (Vec<WorkerCell>, Vec<ServerStep>)>;

impl Steps {
    pub fn gather(job: &RecordedJob) -> Self {
        let mut notes = Vec::new();
        let (cells, origin) = fill_cells(job, &mut notes);
        let trips = if job.at_servers().any(|record| record.request.operation == Operation::Push) {
            2.0
        } else {
            1.0
        };
        Self::measure(job, &cells, origin, trips, notes)
    }

    /// The times in the `cells` are in milliseconds since the `origin`.
    pub fn measure(job: &RecordedJob, cells: &Cells, origin: i64, trips: f64, notes: Vec<String>) -> Self {
        let usual = |count: &dyn Fn(&WorkerCell) -> u32, worker: usize| {
            median(
                cells
                    .values()
                    .map(|(workers, _)| f64::from(count(&workers[worker])))
                    .filter(|&count| count > 0.0),
            )
        };
        let usual: Vec<_> = (0..job.workers.len())
            .map(|at| (usual(&|cell| cell.served.pushes, at), usual(&|cell| cell.own.pushes, at)))
            .collect();
        let timed_by_workers = usual.iter().all(|(_, own)| own.is_some());
        let workers = vec![Vec::new(); job.workers.len()];
        let servers = vec![Vec::new(); job.servers.len()];
        let mut steps =
            Self { workers, servers, timed_by_workers, trips, notes, is_async: job.is_async, origin };

        for (&number, (workers, servers)) in cells {
            let Some((earlier, _)) = number.checked_sub(1).and_then(|before| cells.get(&before)) else {
                continue;
            };
            let server_work =
                servers.iter().map(|server| server.sum + server.update + server.lookup).fold(0.0, f64::max);
            let measure = |at: usize| {
                let cell = &workers[at];
                let (served, own) = usual[at];
                let [now, before] =
                    [cell, &earlier[at]].map(|cell| if timed_by_workers { cell.own } else { cell.served });
                let whole = f64::from(cell.served.pushes) >= served?
                    && (!timed_by_workers || f64::from(cell.own.pushes) >= own?);
                let unseen = (earlier[at].delivered.min(now.first_push) - before.done).max(0.0);
                (whole && before.pushes > 0).then_some(WorkerStep {
                    number,
                    done: now.done,
                    period: now.done - before.done,
                    bytes: cell.served.bytes,
                    pulls: [now.has_pull, before.has_pull],
                    to_first_push: now.first_push - before.done - unseen,
                    to_last_push: now.last_push - before.done - unseen,
                    to_lookup: before.first_lookup.map_or(0.0, |began| (began - before.answered).max(0.0)),
                    pushed: cell.served.pushed,
                    receiving: cell.receiving,
                    unseen,
                    server_work,
                })
            };
            let measured: Vec<Option<WorkerStep>> = (0..workers.len()).map(measure).collect();
            if !job.is_async && measured.iter().any(Option::is_none) {
                continue;
            }
            if measured[0].is_some() {
                let together = &workers[..if job.is_async { 1 } else { workers.len() }];
                let begun = together.iter().map(|cell| cell.served.first_push).fold(f64::MIN, f64::max);
                for (all, server) in steps.servers.iter_mut().zip(servers) {
                    all.push(ServerStep {
                        busy: server.done.map_or(0.0, |done| (done - begun).max(0.0)),
                        ..*server
                    });
                }
            }
            steps.workers.iter_mut().zip(measured).for_each(|(all, step)| all.extend(step));
        }
        steps
    }

    /// A moment on the timeline's clock.
    pub fn time(&self, ms: f64) -> i64 {
        self.origin.saturating_add((ms * 1e6).round() as i64).clamp(0, i64::MAX / 2)
    }

    /// A worker's steps. If it pushes several times for each pull, as to accumulate gradients, those are one step.
    pub fn spans(&self, worker: usize) -> Vec<Span> {
        let steps = &self.workers[worker];
        let never_pulls = steps.iter().all(|step| !step.pulls[0]);
        let mut start = None;
        let mut spans = Vec::new();
        for (at, step) in steps.iter().enumerate() {
            let [pulls, has_pulled] = step.pulls.map(|pulls| pulls || never_pulls);
            let follows = at > 0 && steps[at - 1].number + 1 == step.number;
            start =
                if has_pulled { Some(self.time(step.done - step.period)) } else { start.filter(|_| follows) };
            let span = |start| Span { start, end: self.time(step.done), number: step.number };
            spans.extend(start.filter(|_| pulls).map(span));
        }
        spans
    }

    /// How many rounds a step of this length has: one, unless a program pushes several times in each.
    pub fn rounds_in(&self, step_ms: f64) -> f64 {
        let round_ms = mean(self.workers.iter().flatten().map(|step| step.period));
        if round_ms > 0.0 && step_ms > 0.0 { step_ms / round_ms } else { 1.0 }
    }

    /// The most steps that any worker has.
    pub fn count(&self) -> usize {
        self.workers.iter().map(Vec::len).max().unwrap_or(0)
    }

    /// For each worker and each of its steps: by how much `figure` exceeds that of the others.
    pub fn excess(&self, figure: impl Fn(&WorkerStep) -> f64) -> Vec<Vec<f64>> {
        let mut all: Vec<Vec<f64>> =
            self.workers.iter().map(|steps| steps.iter().map(&figure).collect()).collect();
        if self.is_async {
            let means: Vec<f64> = all.iter().map(|series| steady_mean(series.iter().copied())).collect();
            all.iter_mut()
                .zip(of_the_others(&means))
                .for_each(|(series, usual)| series.iter_mut().for_each(|value| *value -= usual));
        } else {
            for step in 0..self.count() {
                let usual = of_the_others(&all.iter().map(|series| series[step]).collect::<Vec<_>>());
                all.iter_mut().zip(usual).for_each(|(series, usual)| series[step] -= usual);
            }
        }
        all
    }

    /// How far each worker is behind the others in each of its steps.
    pub fn lateness(&self) -> Vec<Vec<f64>> {
        self.excess(|step| if self.is_async { step.period } else { step.pushed })
    }
}

fn fill_cells(job: &RecordedJob, notes: &mut Vec<String>) -> (Cells, i64) {
    // A key that is not pushed in every step counts its rounds differently, and is left out.
    let mut last_rounds = vec![0; job.keys.len()];
    let mut origin = i64::MAX;
    let mut first_round = u32::MAX;
    for JobRequest { request, .. } in job.at_servers().filter(|record| record.request.is_push()) {
        last_rounds[request.key as usize] = request.round.max(last_rounds[request.key as usize]);
        (origin, first_round) = (origin.min(request.start), first_round.min(request.round));
    }
    // The upper median, since a rare key is likelier than one that is pushed twice.
    let last = -median(last_rounds.iter().filter(|&&round| round > 0).map(|&round| -f64::from(round)))
        .unwrap_or(0.0) as u32;
    let mut regular: Vec<bool> = last_rounds.iter().map(|round| round.abs_diff(last) <= 1).collect();
    // A mixed job's servers may know a key only by number, so the workers' name for it is not there.
    regular.iter_mut().zip(&last_rounds).for_each(|(regular, &round)| *regular |= round == 0);

    let nodes = job.workers.len() + job.servers.len();
    let stride = ((last.saturating_sub(first_round) as usize + 1) * nodes).div_ceil(MAX_CELLS) as u32;
    if stride > 1 {
        notes.push(format!("the run is long, so one block of {BLOCK} steps in every {stride} was measured"));
    }
    let wanted = |&JobRequest { request, .. }: &JobRequest| {
        regular[request.key as usize]
            && request.round > 0
            && (request.round.saturating_sub(first_round) / BLOCK).is_multiple_of(stride)
    };
    let recorded: BTreeSet<usize> = job.at_workers().map(|record| record.worker).collect();
    let arrivals = (job.has_server_traces() && recorded.len() < job.workers.len())
        .then(|| ReplyArrivals::estimate(job, wanted));
    let mut cells = Cells::new();
    let views =
        job.at_servers().map(|record| (record, false)).chain(job.at_workers().map(|record| (record, true)));
    for (record @ JobRequest { worker, server, request }, is_own) in
        views.filter(|(record, _)| wanted(record))
    {
        if cells.len() * nodes > 4 * MAX_CELLS && !cells.contains_key(&request.round) {
            continue;
        }
        let (workers, servers) = cells.entry(request.round).or_insert_with(|| {
            (vec![WorkerCell::EMPTY; job.workers.len()], vec![ServerStep::default(); job.servers.len()])
        });
        let cell = &mut workers[worker];
        let server = &mut servers[server];
        let ms = |moment| request.at(moment).saturating_sub(origin) as f64 / 1e6;
        let is_tables = job.is_tables[request.key as usize];
        let long = |ns: f32| f64::from(ns) / 1e6;
        if is_own { &mut cell.own } else { &mut cell.served }.add(request, is_tables, ms);
        let arrival = arrivals.as_ref().and_then(|arrivals| arrivals.arrival(&record));
        let delivered = arrival.map_or(f64::MIN, |time| time.saturating_sub(origin) as f64 / 1e6);
        cell.delivered = cell.delivered.max(delivered);
        if worker == 0 || !job.is_async {
            server.done = Some(server.done.unwrap_or(f64::MIN).max(delivered).max(ms(request.end)));
        }
        if !is_own && request.is_push() && job.has_server_traces() {
            cell.receiving += long(request.ready);
            server.sum += long(request.sum);
            // Every push of a round carries that round's one update.
            let update = if job.is_async || worker == 0 { long(request.update) } else { 0.0 };
            server.update += update;
            server.table_update += if is_tables { update } else { 0.0 };
        } else if !is_own && request.operation == Operation::Pull {
            server.lookup += long(request.sum);
        }
    }
    (cells, origin)
}

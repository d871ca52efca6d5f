//! A run as a store's requests alone show it. A worker computes from its last reply until its next pushes, and is
//! taken to be blocked from then until their last reply.

use crate::analysis::run::{Run, Transfer, Worker};
use crate::analysis::statistics::{median, steady_mean};
use crate::analysis::store::{RecordedStore, WorkerStep};
use crate::timeline::activity::Span;

pub fn read<'a>(store: &RecordedStore<'a>) -> Run<'a> {
    let RecordedStore { job, steps, links } = store;
    // To a server, the last reply and the first push look like the worker computing while they cross their links.
    let on_the_link = |worker: usize| {
        let crossing =
            job.round_trip_range(worker).map_or(0.0, |(nearest, farthest)| nearest.midpoint(farthest));
        if steps.timed_by_workers { 0.0 } else { crossing + links[worker].slower_by() }
    };
    let on_the_link: Vec<f64> = (0..job.workers.len()).map(on_the_link).collect();
    let [to_first, to_last] =
        [steps.excess(|step| step.to_first_push), steps.excess(|step| step.to_last_push)];
    // A slow backward pass delays the later pushes more. So does a busy socket, but not the first.
    let pushes_as_it_computes = (0..job.workers.len()).any(|worker| {
        let [first, last] = [&to_first, &to_last].map(|excess| steady_mean(excess[worker].iter().copied()));
        let period = median(steps.workers[worker].iter().map(|step| step.period)).unwrap_or(0.0);
        last > (1.25 * first).max(period / 10.0)
            && first - on_the_link[worker] >= 0.2 * last
            && !links[worker].is_throttled
    });
    let computing =
        |step: &WorkerStep| if pushes_as_it_computes { step.to_last_push } else { step.to_first_push };
    let typical = |figure: &dyn Fn(&WorkerStep) -> f64| -> Vec<f64> {
        steps.workers.iter().filter_map(|steps| median(steps.iter().map(figure))).collect()
    };
    // Whoever's reply left a narrow link last starts late, and the servers cannot see who that is.
    let unseen = typical(&|step| step.unseen).into_iter().fold(0.0, f64::max);

    let mut run = Run { is_async: job.is_async, ..Run::empty() };
    let between_pushes = typical(&|step| (step.to_last_push - computing(step) - step.receiving).max(0.0));
    run.doubt_ms = between_pushes.into_iter().reduce(f64::min).unwrap_or(0.0);
    let mut exchanges = 0..;
    for (at, measured) in steps.workers.iter().enumerate() {
        let is_unsure = links[at].is_throttled && !steps.timed_by_workers;
        let mut worker = Worker {
            node: job.worker_name(at),
            doubt_ms: if is_unsure { f64::INFINITY } else { unseen },
            ..Worker::default()
        };
        let launch = |step: &WorkerStep| step.done - step.period + step.unseen + computing(step);
        let own = |ms: f64| (ms - on_the_link[at]).max(0.0);
        let start = |step: &WorkerStep| launch(step) - own(computing(step)) - own(step.to_lookup);
        for (place, step) in measured.iter().enumerate() {
            let next = measured.get(place + 1).filter(|next| next.number == step.number + 1);
            let earliest = worker.steps.last().map_or(0, |last| last.end);
            let end = steps.time(next.map_or(start(step) + step.period, start)).max(earliest + 2);
            let start = steps.time(start(step)).clamp(earliest, end - 2);
            let launch = steps.time(launch(step)).clamp(start + 1, end - 1);
            let exchange = if job.is_async { exchanges.next().unwrap_or(0) } else { place as u32 };
            worker.steps.push(Span { start, end, number: step.number });
            worker.blocked.push(Span::unnamed(launch, end));
            worker.transfers.push(Transfer { exchange, contributes: true, launch, end });
        }
        run.workers.push(worker);
    }
    let period = typical(&|step| step.period).into_iter().fold(0.0, f64::max);
    if run.doubt_ms > period / 10.0 {
        run.notes.push(
            "not every worker recorded when it was blocked, so any compute between a step's pushes counts as transfer".to_owned(),
        );
    }
    run
}

//! A run as its workers recorded it, with a store or without.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::phases::choose_phases;
use crate::analysis::run::{OTHER_PHASE, Run, SEVERAL_JOBS_NOTE, Transfer, Worker};
use crate::analysis::statistics::mean;
use crate::analysis::store::RecordedStore;
use crate::timeline::activity::{Activity, Span, difference, union};
use crate::timeline::{ProcessTrace, Recording, RequestRecord, number_collectives};
use crate::trace::Operation;

pub fn read<'a>(
    recording: &Recording,
    processes: &[&'a ProcessTrace],
    store: Option<&RecordedStore>,
) -> Run<'a> {
    let activities: Vec<&Activity> = processes.iter().map(|process| &process.activity).collect();
    let (phases, places) = number_phases(&activities, &recording.span_names);
    let mut run = Run {
        phases,
        is_async: store.is_some_and(|store| store.job.is_async)
            && activities.iter().all(|activity| {
                activity
                    .collectives
                    .iter()
                    .all(|collective| recording.span_names[collective.span.number as usize] == "barrier")
            }),
        has_exact_waits: true,
        ..Run::default()
    };
    let steps = find_steps(&activities, &recording.span_names, store);
    // A worker is computing while its GPU is, even if its host has run ahead and waits.
    let gpu_waits: Vec<_> = activities.iter().map(|activity| union(activity.gpu_waits.clone(), 2)).collect();
    for ((&process, steps), gpu_waits) in processes.iter().zip(steps).zip(&gpu_waits) {
        let activity = &process.activity;
        let renumber = |span: &Span| Some(Span { number: *places.get(&span.number)?, ..*span });
        let fetches =
            activity.phases.iter().filter(|span| recording.span_names[span.number as usize] == "data");
        run.workers.push(Worker {
            has_busy_loader: 2 * activity.busy_fetches > fetches.count(),
            node: process.origin.node.clone(),
            steps: in_order(steps),
            phases: activity.phases.iter().filter_map(renumber).collect(),
            blocked: difference(&union(activity.blocked.clone(), 2), gpu_waits),
            process: Some(process),
            ..Worker::default()
        });
    }
    add_transfers(&mut run, processes, &activities, &gpu_waits);
    if !run.is_async {
        let most = run.steps();
        keep_common_steps(&mut run.workers);
        // Captures begin and end a step or two apart.
        if most > run.steps() + 2 {
            run.notes.push(format!(
                "{} of {most} steps were left out, because some worker had no data or no trace for them",
                most - run.steps()
            ));
        }
    }
    run.collective_bytes =
        mean(run.workers.iter().zip(&activities).map(|(worker, activity)| bytes_per_step(worker, activity)));
    note_limits(&mut run, processes, recording);
    run
}

/// The run's phases, and the place among them of each name's number.
fn number_phases(activities: &[&Activity], names: &[String]) -> (Vec<String>, FxHashMap<u32, u32>) {
    let mut totals = BTreeMap::<u32, f64>::new();
    for span in activities.iter().flat_map(|activity| &activity.phases) {
        *totals.entry(span.number).or_default() += span.length() as f64;
    }
    let name = |number: u32| &*names[number as usize];
    let phases = choose_phases(totals.iter().map(|(&number, &total)| (name(number), total)).collect());
    let place = |number: u32| phases.iter().position(|phase| phase == name(number) && phase != OTHER_PHASE);
    let places = totals.keys().filter_map(|&number| Some((number, place(number)? as u32))).collect();
    (phases, places)
}

/// Each worker's steps, from the best source that all of them have.
fn find_steps(activities: &[&Activity], names: &[String], store: Option<&RecordedStore>) -> Vec<Vec<Span>> {
    let ends_of = |activity: &Activity, phase: &str| {
        let spans = activity.phases.iter().filter(|span| names[span.number as usize] == phase);
        between(spans.map(|span| span.end))
    };
    let sources: [&dyn Fn(usize) -> Vec<Span>; 6] = [
        &|at| activities[at].marked_steps.clone(),
        &|at| activities[at].optimizer_steps.clone(),
        &|at| store.map(|store| store.steps.spans(at)).unwrap_or_default(),
        &|at| ends_of(activities[at], "optimizer"),
        &|at| ends_of(activities[at], "backward"),
        &|at| between_recurrences(activities[at]),
    ];
    let from = |source: &&dyn Fn(usize) -> Vec<Span>| (0..activities.len()).map(source).collect::<Vec<_>>();
    let complete = sources.iter().map(from).find(|steps| steps.iter().all(|steps| !steps.is_empty()));
    complete.unwrap_or_else(|| vec![Vec::new(); activities.len()])
}

/// The steps between some moments. That before the first moment would be step 0.
fn between(moments: impl Iterator<Item = i64>) -> Vec<Span> {
    let moments: Vec<i64> = moments.collect();
    (1..)
        .zip(moments.windows(2))
        .map(|(number, pair)| Span { start: pair[0], end: pair[1], number })
        .collect()
}

/// A loop with no backward pass is taken to make a step for each of its commonest collective.
fn between_recurrences(activity: &Activity) -> Vec<Span> {
    let mut counts = BTreeMap::<u32, usize>::new();
    activity
        .collectives
        .iter()
        .for_each(|collective| *counts.entry(collective.span.number).or_default() += 1);
    let commonest = counts.into_iter().max_by_key(|&(_, count)| count).map(|(name, _)| name);
    let spans = activity.collectives.iter().map(|collective| collective.span);
    between(spans.filter(|span| Some(span.number) == commonest).map(|span| span.end))
}

/// Those steps that follow each other in time and in number. Rounding may make neighbours overlap a little.
fn in_order(mut steps: Vec<Span>) -> Vec<Span> {
    steps.retain(|step| step.length() > 0);
    steps.dedup_by(|next, kept| {
        next.start = next.start.max(kept.end);
        next.number <= kept.number || next.length() <= 0
    });
    steps
}

fn add_transfers(
    run: &mut Run,
    processes: &[&ProcessTrace],
    activities: &[&Activity],
    gpu_waits: &[Vec<Span>],
) {
    let numbers = number_collectives(activities);
    let mut next = numbers.iter().flatten().max().map_or(0, |last| last + 1);
    let mut rounds = FxHashMap::default();
    for (at, (worker, process)) in run.workers.iter_mut().zip(processes).enumerate() {
        for (collective, &exchange) in process.activity.collectives.iter().zip(&numbers[at]) {
            let Span { start: launch, end, .. } = collective.span;
            worker.transfers.push(Transfer { exchange, contributes: true, launch, end });
        }
        for request in process.requests.iter().filter(|request| request.operation != Operation::Init) {
            // Without rounds, a request waits for no other worker's.
            let round = (request.key, request.round, request.is_async.then_some(at as u32));
            let exchange = *rounds.entry(round).or_insert(next);
            next += u32::from(exchange == next);
            let (launch, end) = (launch_of(request, &gpu_waits[at]), request.at(request.end));
            worker.transfers.push(Transfer { exchange, contributes: request.is_push(), launch, end });
        }
    }
}

/// A request is launched by its call. But one that is queued while the GPU computes is launched when that has ended,
/// or else the others' wait for this GPU would look like a transfer.
fn launch_of(request: &RequestRecord, gpu_waits: &[Span]) -> i64 {
    let sent = request.at(request.ready);
    let begun = &gpu_waits[..gpu_waits.partition_point(|wait| wait.start < sent)];
    begun.last().map_or(request.start, |wait| wait.end.min(sent).max(request.start))
}

/// The number of the step that holds a time.
fn step_at(steps: &[Span], time: i64) -> Option<u32> {
    steps
        .get(steps.partition_point(|step| step.end < time))
        .filter(|step| step.start <= time)
        .map(|step| step.number)
}

/// Gives the steps of one exchange one number. Workers may have begun to count at different steps, and one that runs out
/// of data early falls behind. Then keeps the steps that every worker has.
fn keep_common_steps(workers: &mut [Worker]) {
    // The step of each contribution, and its exchange.
    let launches = |worker: &Worker| -> Vec<(u32, u32)> {
        let contributions = worker.transfers.iter().filter(|transfer| transfer.contributes);
        contributions
            .filter_map(|transfer| Some((step_at(&worker.steps, transfer.launch)?, transfer.exchange)))
            .collect()
    };
    let longest = workers.iter().rev().max_by_key(|worker| worker.steps.len());
    let reference: FxHashMap<u32, u32> =
        longest.map(launches).into_iter().flatten().map(|(step, exchange)| (exchange, step)).collect();
    let mut counts = FxHashMap::<u32, usize>::default();
    for worker in workers.iter_mut() {
        let mut matches: Vec<(u32, u32)> = launches(worker)
            .into_iter()
            .filter_map(|(step, exchange)| Some((step, *reference.get(&exchange)?)))
            .collect();
        matches.sort_unstable();
        // A step with no exchange counts on from the last that has one, or back from the first.
        let renumber = |step: &Span| {
            let known =
                matches.get(matches.partition_point(|&(own, _)| own <= step.number).saturating_sub(1));
            let number = known.map_or(Some(step.number), |&(own, theirs)| {
                step.number.checked_add(theirs)?.checked_sub(own)
            });
            Some(Span { number: number?, ..*step })
        };
        worker.steps = in_order(worker.steps.iter().filter_map(renumber).collect());
        worker.steps.iter().for_each(|step| *counts.entry(step.number).or_default() += 1);
    }
    let all = workers.len();
    workers.iter_mut().for_each(|worker| worker.steps.retain(|step| counts[&step.number] == all));
}

fn bytes_per_step(worker: &Worker, activity: &Activity) -> f64 {
    let inside = activity
        .collectives
        .iter()
        .filter(|collective| step_at(&worker.steps, collective.span.start).is_some());
    inside.map(|collective| f64::from(collective.bytes)).sum::<f64>() / worker.steps.len().max(1) as f64
}

fn note_limits(run: &mut Run, processes: &[&ProcessTrace], recording: &Recording) {
    let present = processes.len();
    let expected = processes.iter().filter_map(|process| process.origin.workers).max().unwrap_or(0) as usize;
    run.lacks_workers = present < expected;
    if run.lacks_workers {
        run.notes.push(format!(
            "only {present} of the job's {expected} workers {} a trace here, so waiting for the rest counts as transfer; \
             give the report every rank's trace",
            if present == 1 { "has" } else { "have" }
        ));
    }
    run.lacks_waits = processes.iter().any(|process| process.activity.has_unseen_collectives);
    if run.lacks_waits {
        run.notes.push(
            "the collectives ran on GPUs and the trace has only the hosts' times, so waiting for other workers counts as \
             compute, and a time that is saved on a host may not shorten the step; torch.profiler with CUDA activity shows it".to_owned(),
        );
    }
    let recorded = recording.processes.iter().filter(|process| !process.activity.phases.is_empty()).count();
    if recorded > present {
        run.notes.push(SEVERAL_JOBS_NOTE.to_owned());
    }
    if run.steps() == 0 {
        run.notes.push(
            "no step is complete on every worker. A step ends at an optimizer's update, at torch.profiler's step(), at \
             kvscope.profiler.step() or KVScopeMarkStep, or with a round of pushes, and the first is not measured".to_owned(),
        );
    }
}

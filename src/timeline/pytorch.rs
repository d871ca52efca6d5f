//! Reads the events of PyTorch's profiler as an `activity`.
//!
//! That profiler does not say when a worker is blocked. So a worker is taken to be blocked where it runs nothing
//! until a collective ends. With NCCL the worker is its GPU: kernels are its work, and the host's steps and phases
//! are moved to when the GPU reached them.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::activity::{Activity, Collective, Span, append, step_number, union};
use super::event::{RawEvent, unquote, whole_number};
use super::names::Numbering;

/// A shorter pause between two operators is the interpreter at work.
const LEAST_IDLE_NS: i64 = 50_000;
/// Gloo wakes the waiting thread before it ends its span, and on a busy host that may be this much before.
const LATEST_END_NS: i64 = 5_000_000;

/// By the part of an annotation's name before any `#`. A program may also use a phase's own name.
const PHASES: [(&str, &str); 3] = [
    ("enumerate(DataLoader)", "data"),
    ("DistributedDataParallel.forward", "forward"),
    ("Optimizer.step", "optimizer"),
];

/// What one process's profiler recorded.
#[derive(Default)]
pub struct ProfilerEvents {
    /// All but the waits and the backward passes, which `into_activity` works out.
    activity: Activity,
    /// When the host ran operators, and when those were the backward pass's.
    operators: Vec<Span>,
    backward: Vec<Span>,
    /// The host's calls of CUDA, and the work that a GPU did, each with its correlation id.
    device_calls: Vec<Span>,
    device_work: Vec<Span>,
    device_collectives: Vec<Collective>,
}

#[derive(Deserialize)]
struct DeviceArguments<'a> {
    #[serde(borrow)]
    correlation: &'a RawValue,
    #[serde(rename = "Process Group Ranks")]
    ranks: Option<String>,
}

/// Operators come in order on each thread, so most join the one before.
fn cover(spans: &mut Vec<Span>, span: Span) {
    match spans
        .last_mut()
        .filter(|last| (last.start..last.end.saturating_add(LEAST_IDLE_NS)).contains(&span.start))
    {
        Some(last) => last.end = last.end.max(span.end),
        None => spans.push(span),
    }
}

impl ProfilerEvents {
    pub fn is_empty(&self) -> bool {
        self.operators.is_empty() && self.activity.is_empty()
    }

    /// Takes in a span, if it is one of this profiler's. Releases before 1.13 spelled the categories differently.
    pub fn take(&mut self, event: &RawEvent, span: Span, names: &mut Numbering) -> bool {
        let device = || event.arguments::<DeviceArguments>();
        let correlated =
            || Some(Span { number: whole_number::<u64>(device()?.correlation.get())? as u32, ..span });
        match event.cat.trim_matches('"') {
            category @ ("user_annotation" | "cpu_op" | "Operator") => {
                self.take_host_span(event, span, category == "user_annotation", names)
            }
            "cuda_runtime" | "cuda_driver" | "Runtime" => self.device_calls.extend(correlated()),
            "kernel" | "Kernel" if event.name.starts_with("\"nccl") => {
                // As in ncclDevKernel_AllReduce_Sum_f32_RING_LL.
                let operation = event.name.split(['_', '(']).nth(1).unwrap_or_default();
                let ranks = device().and_then(|arguments| arguments.ranks).unwrap_or_default();
                let span = Span { number: names.number(&format!("{operation} {ranks}")), ..span };
                self.device_collectives.push(Collective { span, bytes: 0.0 });
            }
            "kernel" | "Kernel" | "gpu_memcpy" | "Memcpy" | "gpu_memset" | "Memset" => {
                self.device_work.extend(correlated())
            }
            "gpu_user_annotation" | "python_function" | "cuda_sync" | "overhead" | "Trace" => {}
            _ => return false,
        }
        true
    }

    fn take_host_span(&mut self, event: &RawEvent, span: Span, is_annotation: bool, names: &mut Numbering) {
        let name = unquote(event.name);
        let kind = name.split('#').next().unwrap_or_default();
        if kind == "ProfilerStep" {
            self.activity.marked_steps.extend(step_number(&name).map(|number| Span { number, ..span }));
        } else if let Some((_, phase)) =
            PHASES.iter().find(|(annotation, phase)| [*annotation, *phase].contains(&kind))
        {
            self.activity.phases.push(Span { number: names.number(phase), ..span });
        } else if let Some(operation) = name.strip_prefix("gloo:") {
            let span = Span { number: names.number(operation), ..span };
            self.activity.collectives.push(Collective { span, bytes: 0.0 });
        } else if name.starts_with("nccl:") {
            self.activity.has_unseen_collectives = true;
        } else if is_annotation {
            self.activity.take(event, span, names);
        } else if !name.ends_with("::wait_tensor") {
            cover(&mut self.operators, span);
            if name.starts_with("autograd::engine::evaluate_function") {
                cover(&mut self.backward, span);
            }
        }
    }

    pub fn absorb(&mut self, other: Self) {
        self.activity.absorb(other.activity);
        append(&mut self.operators, other.operators);
        append(&mut self.backward, other.backward);
        append(&mut self.device_calls, other.device_calls);
        append(&mut self.device_work, other.device_work);
        append(&mut self.device_collectives, other.device_collectives);
    }

    /// Moves it to another clock.
    pub fn convert(&mut self, convert: impl Fn(i64) -> i64) {
        self.activity.convert(&convert);
        let lists = [&mut self.operators, &mut self.backward, &mut self.device_calls, &mut self.device_work];
        let collectives = self.device_collectives.iter_mut().map(|collective| &mut collective.span);
        lists.into_iter().flatten().chain(collectives).for_each(|span| span.convert(&convert));
    }

    /// Adds what it shows to what kvscope recorded of the same process. Where both have a thing, kvscope's is
    /// exact, but only this profiler sees a GPU.
    pub fn add_to(self, recorded: &mut Activity, names: &mut Numbering) {
        let sees_more = !self.device_collectives.is_empty();
        let mut profiled = self.into_activity(names);
        if sees_more {
            *recorded = Activity::default();
        }
        if !recorded.marked_steps.is_empty() {
            profiled.marked_steps.clear();
        }
        if !recorded.optimizer_steps.is_empty() {
            profiled = Activity::default();
        }
        recorded.absorb(profiled);
    }

    fn into_activity(self, names: &mut Numbering) -> Activity {
        let mut activity = self.activity;
        let mut work = union(self.operators, LEAST_IDLE_NS);
        // A profiler that stops just after a step has begun leaves a stub of it.
        activity.marked_steps.retain(|step| {
            work.is_empty()
                || work
                    .get(work.partition_point(|span| span.end <= step.start))
                    .is_some_and(|span| span.start < step.end)
        });
        add_passes(&mut activity, self.backward, names);
        if !self.device_collectives.is_empty() {
            activity.convert(device_clock(self.device_calls, &self.device_work));
            activity.collectives = self.device_collectives;
            activity.has_unseen_collectives = false;
            work = union(self.device_work, LEAST_IDLE_NS);
        }
        activity.blocked = activity
            .collectives
            .iter_mut()
            .filter_map(|collective| wait_for(&mut collective.span, &work))
            .collect();
        activity
    }
}

/// Joins the backward operators between two other phases into one pass. A model that is not wrapped in
/// DistributedDataParallel has no span for its forward pass, which is then all since the phase before.
fn add_passes(activity: &mut Activity, operators: Vec<Span>, names: &mut Numbering) {
    let [forward, backward] = ["forward", "backward"].map(|name| names.number(name));
    let mut spans = std::mem::take(&mut activity.phases);
    spans.extend(operators.into_iter().map(|span| Span { number: backward, ..span }));
    spans.sort_by_key(|span| span.start);
    let mut step_starts: Vec<i64> = activity.marked_steps.iter().map(|step| step.start).collect();
    step_starts.sort_unstable();
    for span in spans {
        let step_start =
            step_starts[..step_starts.partition_point(|&start| start <= span.start)].last().copied();
        let previous = activity.phases.last_mut().filter(|last| Some(last.start) >= step_start);
        match previous {
            _ if span.number != backward => {}
            Some(last) if last.number == backward => {
                last.end = last.end.max(span.end);
                continue;
            }
            Some(last) if last.number == forward => {}
            _ => {
                let since = previous.map(|last| last.end).or(step_start).filter(|&start| start < span.start);
                activity.phases.extend(since.map(|start| Span { start, end: span.start, number: forward }));
            }
        }
        activity.phases.push(span);
    }
}

/// Turns a time on the host into the time at which the GPU had done all that it had been given by then.
fn device_clock(mut calls: Vec<Span>, work: &[Span]) -> impl Fn(i64) -> i64 + use<> {
    calls.sort_unstable_by_key(|call| call.number);
    let launch_of = |work: &Span| {
        let at = calls.binary_search_by_key(&work.number, |call| call.number).ok()?;
        Some((calls[at].start, work.end))
    };
    let mut launches: Vec<(i64, i64)> = work.iter().filter_map(launch_of).collect();
    launches.sort_unstable();
    (1..launches.len()).for_each(|at| launches[at].1 = launches[at].1.max(launches[at - 1].1));
    move |time| {
        let given = &launches[..launches.partition_point(|&(launched, _)| launched < time)];
        given.last().map_or(time, |&(_, done)| done.max(time))
    }
}

/// The longest idle time at the end of a collective, which is made to end with it.
fn wait_for(collective: &mut Span, work: &[Span]) -> Option<Span> {
    let first = work.partition_point(|span| span.start < collective.end.saturating_sub(LATEST_END_NS));
    let idle_before = |at: usize| {
        let start = at.checked_sub(1).map_or(i64::MIN, |before| work[before].end);
        let end = work.get(at).map_or(i64::MAX, |next| next.start);
        Span::unnamed(start.max(collective.start), end.min(collective.end))
    };
    let idle = (first..=work.len()).map(idle_before).take_while(|idle| idle.start < collective.end);
    // An idle time that is shorter than the rest of the collective was not spent waiting for it.
    let waits = idle.filter(|idle| idle.length() >= LEAST_IDLE_NS.max(collective.end - idle.end));
    waits.max_by_key(Span::length).inspect(|wait| collective.end = wait.end)
}

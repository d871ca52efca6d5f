//! The words that the findings share: where the time went, and what to do about it.

use crate::analysis::run::{OTHER_PHASE, Run};
use crate::analysis::text::{SHOWN_STEPS, short_list};
use crate::timeline::activity::GC_PHASE;

const WARM_UP_STEPS: u32 = 2;

/// The phase's name, unless the job has no phases.
pub fn phase_name(run: &Run, phase: usize) -> Option<String> {
    (run.phases.len() > 1).then(|| run.phases[phase].clone())
}

/// Where a worker is during a phase, as in "it is slow in the backward pass".
pub fn place(phase: &str) -> String {
    match phase {
        "data" => "in loading data".to_owned(),
        "forward" | "backward" => format!("in the {phase} pass"),
        "optimizer" => "in the optimizer".to_owned(),
        GC_PHASE => "in Python's garbage collection".to_owned(),
        OTHER_PHASE => "outside the named phases".to_owned(),
        _ => format!("in the phase {phase:?}"),
    }
}

const FOR_GARBAGE: &str = "Call gc.freeze() after setup, or turn automatic collection off and collect on every worker in the same step.";

pub const FOR_GPU: &str = "The time goes to its GPU. Check the size of its batches, the GPU's clock and temperature, and what else runs on it.";

pub fn for_slow_worker(phase: Option<&str>, is_now_and_then: bool) -> &'static str {
    match phase {
        Some("data") => "Check its storage, its share of the data and its loader's workers.",
        Some("forward" | "backward") if is_now_and_then => {
            "Check the size of its batches in those steps, and what else runs on its device."
        }
        Some("forward" | "backward") => {
            "Check the size of its batches, its device's clock and temperature, and what else runs on its host."
        }
        Some("optimizer") => {
            "Check its share of the optimizer's state, and whether its host is short of memory or cores."
        }
        Some(GC_PHASE) => FOR_GARBAGE,
        Some(OTHER_PHASE) => "Look for what only this worker does, such as logging, metrics or saving.",
        _ if is_now_and_then => {
            "Look for what it does only now and then: logging, evaluation, saving, loading data."
        }
        _ => "Check its share of the data, its input pipeline and what else runs on its host.",
    }
}

pub fn for_pauses(phase: Option<&str>, steps: &[u32]) -> &'static str {
    match phase {
        _ if steps.iter().all(|&step| step <= WARM_UP_STEPS) => {
            "That is the job's start, so it is likely compilation or warm-up, and matters less in a longer run."
        }
        Some(GC_PHASE) => FOR_GARBAGE,
        Some("data") => {
            "Look for an epoch's start or a slow read; keep the loader's workers alive, and prefetch more."
        }
        _ => {
            "Look for saving, evaluation or logging in those steps, and do it less often or in the background."
        }
    }
}

pub fn for_imbalance(phase: Option<&str>) -> &'static str {
    match phase {
        Some(GC_PHASE) => FOR_GARBAGE,
        Some("data") => "Prefetch more batches, so that a slow one is hidden.",
        Some("forward" | "backward") => {
            "Give the workers equal work in each step, for instance by sorting or packing sequences by length."
        }
        _ => "Give the workers equal work in each step, and check that they do not compete for cores.",
    }
}

/// As in "steps 3, 9 and 15".
pub fn list_steps(steps: &[u32]) -> String {
    format!("step{} {}", if steps.len() == 1 { "" } else { "s" }, short_list(steps, SHOWN_STEPS))
}

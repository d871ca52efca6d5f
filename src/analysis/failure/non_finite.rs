//! Which worker first pushed NaN or infinity, from what each node's `KVSCOPE_CHECK_FINITE` found.

use std::collections::BTreeSet;

use crate::analysis::report::Finding;
use crate::analysis::text::{SHOWN_NODES, short_list};
use crate::timeline::Recording;
use crate::trace::NonFinite;

/// How far the nodes' wall clocks may be apart.
const CLOCK_ERROR_US: u64 = 1_000_000;

pub fn explain(recording: &Recording) -> Option<Finding> {
    let origins = || recording.processes_at(&recording.current.non_finite).map(|process| &process.origin);
    let latest = origins().max_by_key(|origin| origin.non_finite.last().map(|found| found.unix_us))?;
    let found = origins().filter(|origin| origin.job == latest.job).flat_map(|origin| &origin.non_finite);
    let (pulls, mut pushes): (Vec<&NonFinite>, Vec<&NonFinite>) = found.partition(|found| found.pulled);
    let infected: BTreeSet<&str> = pulls.iter().map(|pull| &*pull.node).collect();
    pushes.retain(|push| !infected.contains(&*push.node));

    let Some(first) = earliest(&pushes) else {
        let pull = earliest(&pulls)?;
        let message = format!(
            "Round {} of key {:?} came back with {} before any worker had pushed such a value. The sum or the \
             optimizer overflowed, unless the source is a worker whose trace is missing or that does not check.",
            pull.round, pull.key, pull.value
        );
        return Some(finding(pull, None, message));
    };
    let others = pushes.iter().filter(|push| push.round == first.round && push.node != first.node);
    let others = Vec::from_iter(others.map(|push| &*push.node).collect::<BTreeSet<_>>());
    let is_everyone = !others.is_empty() && latest.workers == Some(others.len() as u32 + 1);
    let advice = match &others[..] {
        [] => "It was the first to push such a value, so look at its batch and its loss in that step."
            .to_owned(),
        _ if is_everyone => {
            "So did every other worker in that round, so look at what they share: the learning \
                             rate, the loss scale or the model."
                .to_owned()
        }
        others => {
            format!(
                "So did {} in that round. Look at their batches and losses in that step.",
                short_list(others, SHOWN_NODES)
            )
        }
    };
    Some(finding(first, (!is_everyone).then(|| first.node.clone()), format!("{first}. {advice}")))
}

/// Keys need not be in the same round, so the clocks decide between them, unless that is too close to call.
fn earliest<'a>(all: &[&'a NonFinite]) -> Option<&'a NonFinite> {
    let first = all.iter().min_by_key(|found| found.unix_us)?;
    let is_rival =
        |found: &&NonFinite| found.key == first.key || found.unix_us - first.unix_us < CLOCK_ERROR_US;
    all.iter().copied().filter(is_rival).min_by_key(|found| (found.round, found.unix_us))
}

fn finding(found: &NonFinite, node: Option<String>, message: String) -> Finding {
    Finding {
        kind: "non_finite",
        node,
        key: Some(found.key.clone()),
        from_step: found.round.try_into().ok(),
        message,
        ..Finding::default()
    }
}

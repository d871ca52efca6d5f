//! What the flight recorders of a failed job say: who stopped, and at which key and round.

use crate::analysis::report::Finding;
use crate::timeline::Recording;
use crate::trace::flight::Failure;

/// The finding for a job that failed, if the files show one.
pub fn explain(recording: &Recording) -> Option<Finding> {
    let survivors = recording.processes_at(&recording.current.failed);
    let failures: Vec<&Failure> = survivors.filter_map(|process| process.origin.failure.as_ref()).collect();
    // A node that is cut off blames its peers, so the majority decides.
    let support = |failure: &&&Failure| {
        failures.iter().filter(|other| other.lost.is_some() && other.lost == failure.lost).count()
    };
    let Failure { error, lost, .. } = failures.iter().rev().max_by_key(support)?;
    // The finding for such a push says more, and a server that has stopped the job for it is not to blame.
    let mut non_finite = recording.processes.iter().flat_map(|process| &process.origin.non_finite);
    if non_finite.any(|found| error.contains(&found.to_string())) {
        return None;
    }
    let concerns = |node: &String| lost.as_ref().is_none_or(|lost| lost == node);

    let last_push = failures
        .iter()
        .flat_map(|failure| &failure.last_pushes)
        .filter(|push| Some(&push.node) == lost.as_ref());
    let last_push = last_push.max_by_key(|push| push.round);
    let open = failures
        .iter()
        .flat_map(|failure| &failure.open_rounds)
        .filter(|open| open.waiting_for.iter().any(concerns));
    let open =
        open.min_by_key(|open| (open.round, open.waiting_for.iter().any(|node| node.starts_with("server"))));

    let mut message = lost
        .as_ref()
        .map_or_else(|| format!("The job failed: {error}."), |lost| format!("{lost} stopped ({error})."));
    message.extend(
        last_push.map(|push| format!(" Its last push was round {} of key {:?}.", push.round, push.key)),
    );
    message.extend(open.map(|open| {
        format!(
            " Round {} of key {:?} was waiting for {}.",
            open.round,
            open.key,
            open.waiting_for.join(", ")
        )
    }));
    let key = open.map(|open| open.key.clone()).or(last_push.map(|push| push.key.clone()));
    Some(Finding { kind: "failure", node: lost.clone(), key, message, ..Finding::default() })
}

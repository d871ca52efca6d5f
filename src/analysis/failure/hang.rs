//! Who waits for whom in a job that hangs, from the open rounds and barriers that the observer saw.

use crate::analysis::report::Finding;
use crate::analysis::text::{SHOWN_NODES, short_list};
use crate::timeline::Recording;
use crate::trace::Hang;

/// How many different waits a message spells out.
const SHOWN_WAITS: usize = 3;

/// A round or a barrier, with the nodes that it lacks.
struct Wait<'a> {
    key: Option<&'a str>,
    what: String,
    awaited: &'a [String],
}

pub fn explain(recording: &Recording) -> Option<Finding> {
    let hang = recording.processes_at(&recording.current.hung).last()?.origin.hang.as_ref()?;
    let waits = distinct_waits(hang);
    // A node that has joined any of the waits is itself waiting there.
    let mut holders: Vec<&String> = waits.iter().take(1).flat_map(|wait| wait.awaited).collect();
    holders.retain(|node| waits.iter().all(|wait| wait.awaited.contains(node)));
    let silent_servers: Vec<&String> = hang.silent.iter().filter(|node| node.starts_with("server")).collect();
    let is_held_by_servers = !silent_servers.is_empty()
        && !hang.waiting.is_empty()
        && holders.iter().all(|node| hang.waiting.contains(node));

    let mut message = format!("Nothing moved in the {:.1} s that the job was watched.", hang.seconds);
    for Wait { what, awaited, .. } in waits.iter().take(SHOWN_WAITS) {
        message += &format!(" {what} waits for {}.", short_list(awaited, SHOWN_NODES));
    }
    if is_held_by_servers {
        holders = silent_servers;
        message += &format!(" Requests of {} have had no reply.", short_list(&hang.waiting, SHOWN_NODES));
    }
    message += &if holders.is_empty() {
        " The workers wait for each other: check that all push the same keys, and enter the same barriers, in \
         the same order."
            .to_owned()
    } else if holders.iter().all(|node| hang.silent.contains(node)) {
        format!(
            " There was no answer from {}: look for a stopped process or a cut link.",
            short_list(&holders, SHOWN_NODES)
        )
    } else {
        format!(
            " Look at the stack of {}. A long evaluation or checkpoint looks the same, until it ends.",
            short_list(&holders, SHOWN_NODES)
        )
    };
    Some(Finding {
        kind: "hang",
        node: if let [only] = holders[..] { Some(only.clone()) } else { None },
        key: waits.first().filter(|_| !is_held_by_servers).and_then(|wait| wait.key).map(str::to_owned),
        message,
        ..Finding::default()
    })
}

/// The barrier, after the lowest of the rounds that wait for each set of nodes.
fn distinct_waits(hang: &Hang) -> Vec<Wait<'_>> {
    let mut waits: Vec<Wait> = Vec::new();
    for open in hang.open_rounds.iter().filter(|open| !open.waiting_for.is_empty()) {
        if waits.iter().all(|wait| wait.awaited != open.waiting_for) {
            let what = format!("Round {} of key {:?}", open.round, open.key);
            waits.push(Wait { key: Some(&open.key), what, awaited: &open.waiting_for });
        }
    }
    if !hang.barrier_waits_for.is_empty() {
        waits.push(Wait { key: None, what: "A barrier".to_owned(), awaited: &hang.barrier_waits_for });
    }
    waits
}

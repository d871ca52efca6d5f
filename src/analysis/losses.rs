//! What a job's losses and recoveries have cost. The rest of the report is measured where there were none.

use super::report::{EventRow, Evidence, Finding, Report};
use super::run::milliseconds;
use super::text::{SHOWN_NODES, counted, human_ms, short_list};
use crate::timeline::activity::{Span, union};
use crate::timeline::{JobHistory, RecordedEvent, Recording};

/// `origin` is the time that the timeline shows as zero.
pub fn tabulate(history: &JobHistory, origin: i64) -> Vec<EventRow> {
    let length = |span: Span| milliseconds(span.length() / 1000 * 1000);
    let row = |RecordedEvent { name, time, pause, rebuild }: &RecordedEvent| EventRow {
        number: name.number,
        kind: name.kind.clone(),
        node: name.node.clone(),
        detail: name.detail.clone(),
        at_ms: length(Span::unnamed(origin, *time)),
        pause_ms: pause.map(length),
        rebuild_ms: rebuild.map(length),
    };
    history.0.iter().map(row).collect()
}

/// The finding for a job that lost a node in its `training` time. `report` has the figures of its steady steps.
pub fn explain(history: &JobHistory, training: Span, report: &Report) -> Option<Finding> {
    let losses: Vec<&EventRow> =
        report.events.iter().filter(|event| matches!(&*event.kind, "lost" | "restarted")).collect();
    let first = losses.first()?;
    let pauses = union(history.0.iter().filter_map(|event| event.pause).collect(), 1);
    let paused_ms = pauses.iter().fold(0.0, |sum, pause| sum + milliseconds(pause.length()));
    // A pause may have begun before the capture did.
    let start = pauses.first().map_or(training.start, |pause| pause.start.min(training.start));
    let end = pauses.last().map_or(training.end, |pause| pause.end.max(training.end));
    let whole_ms = milliseconds(end - start);
    let ms_per_step = report.step_ms * paused_ms / (whole_ms - paused_ms).max(report.step_ms).max(1e-9);

    let mut message = match &losses[..] {
        [only] if only.kind == "lost" => {
            format!("The job went on after it lost {}: {}.", only.node, only.detail)
        }
        [_] => "The job lost its scheduler, which was restarted.".to_owned(),
        several => {
            let nodes: Vec<&str> = several.iter().map(|event| &*event.node).collect();
            format!("The job had {} losses ({}) and went on.", several.len(), short_list(&nodes, SHOWN_NODES))
        }
    };
    if pauses.is_empty() {
        message += " No worker's trace shows what that cost.";
    } else {
        message += &format!(
            " Training paused for {} ms in all, which is {:.1}% of the time",
            human_ms(paused_ms),
            100.0 * paused_ms / whole_ms.max(1e-9)
        );
        message
            .extend((report.steps > 0).then(|| format!(" and costs {} ms per step", human_ms(ms_per_step))));
        message += ".";
    }
    let rebuilds: Vec<f64> = report.events.iter().filter_map(|event| event.rebuild_ms).collect();
    message.extend(rebuilds.iter().copied().reduce(f64::max).map(|longest| match rebuilds.len() {
        1 => format!(" A copy of a shard took {} ms to build.", human_ms(longest)),
        count => format!(" The slowest of {} took {} ms.", counted(count, "rebuild"), human_ms(longest)),
    }));
    if losses.iter().any(|loss| loss.detail.contains("KVSCOPE_HEARTBEAT_TIMEOUT")) {
        message += " A lower KVSCOPE_HEARTBEAT_TIMEOUT would notice a silent node sooner.";
    }
    let longest = pauses.iter().map(|pause| milliseconds(pause.length())).reduce(f64::max);
    let evidence = |ms| Evidence::pair("the longest pause", ms, "a steady step", report.step_ms);
    Some(Finding {
        kind: "losses",
        node: losses.iter().all(|loss| loss.node == first.node).then(|| first.node.clone()),
        ms_per_step: (ms_per_step * 1000.0).round() / 1000.0,
        message,
        evidence: longest.map(evidence).unwrap_or_default(),
        ..Finding::default()
    })
}

/// Says which part of the capture the steps come from, unless that is all of it.
pub fn note_on_stretch(stretch: Span, training: Span, origin: i64) -> Option<String> {
    let seconds = |time: i64| milliseconds(time.clamp(training.start, training.end) - origin) / 1000.0;
    (!stretch.contains(training)).then(|| {
        format!(
            "the steps are those from {:.2} s to {:.2} s, the longest stretch in which no node came or went and no shard moved",
            seconds(stretch.start),
            seconds(stretch.end)
        )
    })
}

/// Names the server that owned the most shards, if it had more than another.
pub fn note_on_owners(steady: &Recording) -> Option<String> {
    let owners = steady.processes.iter().filter_map(|node| {
        Some((&node.origin.node, *node.origin.shares.get(node.rank_as("server")? as usize)?))
    });
    let (server, most) = owners.clone().max_by(|a, b| a.1.total_cmp(&b.1))?;
    owners.clone().any(|(_, shards)| shards < most).then(|| {
        format!("{server} owned {most} shards, and so had more to do than the others; adding a server would even that out")
    })
}

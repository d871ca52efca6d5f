//! The costs that no one node is to blame for: waiting for whoever is late, and for the exchange.

use super::advice;
use crate::analysis::diagnosis::Diagnosis;
use crate::analysis::own_time::OwnTime;
use crate::analysis::report::{Evidence, Finding, Report};
use crate::analysis::statistics::{largest, mean};
use crate::analysis::text::{human_bytes, human_ms};

/// An exchange smaller than this takes its time in round trips, and not in bytes.
const SMALL_EXCHANGE_BYTES: f64 = 100e3;
/// No network is free, so the fix is one that is this many times as fast.
const FASTER: f64 = 10.0;

/// What spreading each step's work evenly would bring, however little. `usual` is the own time that no other
/// finding explains.
pub fn imbalance(diagnosis: &Diagnosis, usual: &OwnTime) -> Option<Finding> {
    let run = diagnosis.run;
    if run.is_async || run.workers.len() < 2 {
        return None;
    }
    let workers: Vec<usize> = usual.workers().collect();
    let even: Vec<Vec<f64>> = (0..run.steps()).map(|step| usual.average(&workers, step)).collect();
    let saving = diagnosis
        .change_after(usual, |own| usual.workers().for_each(|worker| own.even_out(usual, worker, &even)));
    if run.workers.iter().any(|worker| worker.doubt_ms >= saving.ms) {
        return None;
    }
    let latest: Vec<usize> = (0..even.len())
        .map(|step| largest(usual.workers().map(|worker| usual.total(worker, step))))
        .collect();
    let of_latest =
        |phase: usize| mean((0..even.len()).map(|step| f64::from(usual.step(latest[step], step)[phase])));
    let of_all = |phase: usize| mean(even.iter().map(|even| even[phase]));
    let phase =
        advice::phase_name(run, largest(usual.phases().map(|phase| of_latest(phase) - of_all(phase))));
    let [longest, average] = [usual.phases().map(of_latest).sum(), usual.phases().map(of_all).sum()];
    let is_same_one = 4 * latest.windows(2).filter(|pair| pair[0] == pair[1]).count() >= 3 * latest.len();
    let message = format!(
        "{}{}: the slowest takes {} ms where the average takes {} ms, and the \
         rest wait for it. {}",
        if is_same_one {
            "The workers take unequal times"
        } else {
            "A different worker is late from step to step"
        },
        phase.as_deref().map(|phase| format!(", mostly {}", advice::place(phase))).unwrap_or_default(),
        human_ms(longest),
        human_ms(average),
        advice::for_imbalance(phase.as_deref())
    );
    let evidence = Evidence::pair("each step's slowest worker", longest, "the average worker", average);
    Some(saving.explain(Finding { kind: "imbalance", phase, message, evidence, ..Finding::default() }))
}

/// What the step would gain if transfers were ten times as fast, however little. `stalled_ms` of them are rare stalls.
pub fn network_bound(diagnosis: &Diagnosis, report: &Report, stalled_ms: f64) -> Option<Finding> {
    let run = diagnosis.run;
    if run.lacks_workers {
        return None;
    }
    let exposed_ms = diagnosis.shorten_transfers(f64::MAX).ms - stalled_ms - run.doubt_ms;
    let gain = diagnosis.speed_up_transfers(FASTER).ms;
    let saving = diagnosis.subtract(gain - (1.0 - 1.0 / FASTER) * (stalled_ms + run.doubt_ms));
    let transfer_ms = mean(diagnosis.replay.transfer_ms.iter().copied()) - stalled_ms;
    let bytes = run.collective_bytes + report.servers.iter().map(|server| server.bytes as f64).sum::<f64>();
    let count = mean(run.workers.iter().map(|worker| worker.transfers.len() as f64)) / report.steps as f64;

    let mut message = format!(
        "The exchange holds every worker up for {} ms per step, with none of them late.",
        human_ms(exposed_ms)
    );
    if bytes > 0.0 {
        let rate = human_bytes(1000.0 * bytes / transfer_ms.max(1e-6));
        message += &format!(" Each exchanges {} per step, at {rate}/s.", human_bytes(bytes));
    }
    message += if report.split.server_ms > report.split.transfer_ms {
        " Most of that time is the servers' work: add servers, or give them more cores."
    } else if bytes > 0.0 && bytes < count * SMALL_EXCHANGE_BYTES {
        " That is little, so round trips take the time: make fewer and larger exchanges, or use nearer hosts."
    } else if 2.0 * report.servers.iter().map(|server| server.table_bytes as f64).sum::<f64>() > bytes {
        " Most of it is rows of tables: use faster links or narrower rows, or prefetch the next batch's lookups."
    } else {
        " Use faster links, send 16-bit or compressed gradients, or exchange less often by accumulating them."
    };
    message += " The prediction is for an exchange ten times as fast.";
    let evidence = Evidence::pair(
        "the exchange, with nothing to compute",
        exposed_ms,
        "compute",
        report.split.compute_ms,
    );
    Some(saving.explain(Finding { kind: "network_bound", message, evidence, ..Finding::default() }))
}

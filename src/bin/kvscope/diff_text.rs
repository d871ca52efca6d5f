//! A diff as text for a terminal. Of nodes and keys it shows only what changed, and the JSON has them all.

use kvscope::internal::{
    Change, ChangeVerdict, Diff, LoadChange, Report, Table, TableKind, human_bytes, human_ms,
};

use crate::text::{printable, table, wrap};

/// How many workers are shown for one phase or part that changed in one direction.
const SHOWN_WORKERS: usize = 3;
/// How many rows or names are shown of any other list.
const SHOWN_ROWS: usize = 10;
const TIME_COLUMNS: [&str; 5] = ["before", "after", "change", "noise", "verdict"];

pub fn diff_text(diff: &Diff, [before, after]: [&Report; 2]) -> String {
    let mut text = wrap("Before: ", &before.headline()) + &wrap("After:  ", &after.headline()) + "\n";
    text += &wrap("", &summary(diff));
    for (lead, run) in [("New finding: ", &diff.added), ("Gone: ", &diff.removed)] {
        text.extend(run.findings.iter().map(|finding| wrap(lead, &printable(&finding.message))));
    }
    for (which, run) in [("earlier", &diff.removed), ("later", &diff.added)] {
        for (what, names) in run.name_lists(SHOWN_ROWS) {
            text += &wrap("", &format!("{what} only in the {which} run: {}.", printable(&names)));
        }
    }
    for (lead, notes) in [
        ("Note: ", &diff.notes[..]),
        ("Note on before: ", diff.before.notes),
        ("Note on after: ", diff.after.notes),
    ] {
        text.extend(notes.iter().map(|note| wrap(lead, &(printable(note) + "."))));
    }
    if before.workers.is_empty() || after.workers.is_empty() {
        return text;
    }
    text += &step_table(diff, after);
    if diff.step.verdict != ChangeVerdict::TooFewSteps {
        text += &worker_table(diff);
    }
    text += &load_table("Servers that changed (ms of sums and updates per step)", "server", &diff.servers);
    text + &load_table("Keys that changed (ms per update)", "key", &diff.keys)
}

fn signed_ms(ms: f64) -> String {
    format!("{}{}", if ms >= 0.0005 { "+" } else { "" }, human_ms(ms))
}

fn summary(Diff { step, confidence, .. }: &Diff) -> String {
    let Some(noise_ms) = step.noise_ms else {
        return "There are too few steps to tell whether the step changed.".to_owned();
    };
    let percent = 100.0 * step.change_ms / step.before_ms.max(1e-9);
    let noise = format!("Noise is {} ms, at {:.0}% confidence.", human_ms(noise_ms), 100.0 * confidence);
    if !step.is_real() {
        return format!(
            "The change of {} ms per step ({percent:+.1}%) is within noise. {noise}",
            signed_ms(step.change_ms)
        );
    }
    let direction = if step.verdict == ChangeVerdict::Slower { "slower" } else { "faster" };
    let change = format!("The step is {} ms {direction} ({percent:+.1}%).", human_ms(step.change_ms.abs()));
    if step.change_ms.abs() > noise_ms {
        return format!("{change} {noise}");
    }
    let typical = human_ms(step.established_ms.abs());
    format!(
        "{change} A few long steps make that uncertain, but the typical step is at least {typical} ms {direction}."
    )
}

/// The cells under `TIME_COLUMNS`, after some that say what the row is.
fn row(names: &[&str], change: &Change) -> Vec<String> {
    let is_by_median = change.noise_ms.is_some_and(|noise_ms| change.change_ms.abs() <= noise_ms);
    let verdict = match change.verdict {
        ChangeVerdict::Slower if is_by_median => "typically slower",
        ChangeVerdict::Faster if is_by_median => "typically faster",
        ChangeVerdict::Slower => "slower",
        ChangeVerdict::Faster => "faster",
        ChangeVerdict::WithinNoise => "within noise",
        ChangeVerdict::TooFewSteps => "too few steps",
    };
    let times = [
        human_ms(change.before_ms),
        human_ms(change.after_ms),
        signed_ms(change.change_ms),
        change.noise_ms.map_or(String::new(), human_ms),
        verdict.to_owned(),
    ];
    names.iter().map(|&name| name.to_owned()).chain(times).collect()
}

fn changes_table(title: &str, names: &[&str], rows: Vec<Vec<String>>) -> String {
    table(&Table::new(TableKind::Other, title, &[names, &TIME_COLUMNS].concat(), rows))
}

fn step_table(diff: &Diff, report: &Report) -> String {
    let takes_time = |change: &&Change| change.before_ms.max(change.after_ms) >= 0.0005;
    let mut rows = vec![row(&["step"], &diff.step)];
    for (change, (name, _)) in diff.split.iter().zip(report.split.parts()) {
        if takes_time(&change) {
            rows.push(row(&[&format!("  {name}")], change));
        }
        if change.name == "compute" {
            rows.extend(
                diff.phases
                    .iter()
                    .filter(takes_time)
                    .map(|phase| row(&[&format!("    {}", phase.name)], phase)),
            );
        }
    }
    changes_table("Where a step goes (ms per step)", &["part"], rows)
}

/// A worker's waiting follows from the others' changes, so only its compute and transfer are shown.
fn worker_table(diff: &Diff) -> String {
    // A slowdown in part of a run widens the noise, and the figures behind its finding still matter.
    let is_named = |node: &str, phase: &str| {
        let mut findings = diff.added.findings.iter().chain(&diff.removed.findings);
        findings
            .any(|finding| finding.node.as_deref() == Some(node) && finding.phase.as_deref() == Some(phase))
    };
    let mut changes: Vec<(&str, &Change)> = Vec::new();
    for worker in &diff.workers {
        let is_shown = |change: &&Change| change.is_real() || is_named(worker.node, change.name);
        let has_phase = worker.phases.iter().any(|phase| is_shown(&phase));
        let parts = worker
            .split
            .iter()
            .filter(|part| part.name == "transfer" || part.name == "compute" && !has_phase);
        changes
            .extend(worker.phases.iter().chain(parts).filter(is_shown).map(|change| (worker.node, change)));
    }
    if changes.is_empty() {
        return "\nNo worker's compute or transfer changed beyond noise.\n".to_owned();
    }
    changes.sort_by(|(_, a), (_, b)| b.change_ms.abs().total_cmp(&a.change_ms.abs()));
    let mut rows = Vec::new();
    while let Some(&(_, largest)) = changes.first() {
        let is_alike = |(_, change): &mut (&str, &Change)| {
            change.name == largest.name && change.verdict == largest.verdict
        };
        let alike: Vec<_> = changes.extract_if(.., is_alike).collect();
        let shown = if alike.len() > SHOWN_WORKERS + 1 { SHOWN_WORKERS } else { alike.len() };
        rows.extend(alike[..shown].iter().map(|(node, change)| row(&[node, change.name], change)));
        if shown < alike.len() {
            rows.push(vec![format!("and {} more", alike.len() - shown), largest.name.to_owned()]);
        }
    }
    changes_table("Workers that changed (ms per step)", &["worker", "in"], rows)
}

fn load_table(title: &str, noun: &str, loads: &[LoadChange]) -> String {
    let mut changed: Vec<_> =
        loads.iter().filter(|load| load.time.is_real() || load.resized || load.moved).collect();
    if changed.is_empty() {
        return String::new();
    }
    changed.sort_by(|a, b| {
        let growth = |load: &LoadChange| load.before_bytes.abs_diff(load.after_bytes);
        b.time.established_ms.abs().total_cmp(&a.time.established_ms.abs()).then(growth(b).cmp(&growth(a)))
    });
    let load_row = |load: &&LoadChange| {
        let mut size = human_bytes(load.before_bytes as f64);
        if load.resized {
            size += &format!(" -> {}", human_bytes(load.after_bytes as f64));
        }
        if load.moved {
            size += ", moved";
        }
        row(&[load.time.name, &size], &load.time)
    };
    let mut rows: Vec<_> = changed.iter().take(SHOWN_ROWS).map(load_row).collect();
    if changed.len() > SHOWN_ROWS {
        rows.push(vec![format!("and {} more", changed.len() - SHOWN_ROWS)]);
    }
    changes_table(title, &[noun, "size"], rows)
}

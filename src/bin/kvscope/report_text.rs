//! A report as text for a terminal, for `report` and for the end of a capture. `status` shows a running job's the same way.

use kvscope::internal::{Finding, Performance, PhaseTime, Report, Split, Table, TableKind, human_ms};

use crate::text::{printable, table, wrap};

const SHOWN_KEYS: usize = 10;

pub fn report_text(report: &Report) -> String {
    let mut text = report.headline() + "\n\n";
    text += &findings_text(&report.findings, &report.all_clear());
    text.extend(report.remarks.iter().map(|remark| wrap("Remark: ", &printable(&remark.message))));
    text += &notes_text(&report.notes);
    if !report.workers.is_empty() {
        text += &breakdown(report.step_ms, report.split, &report.phases);
    }
    text.extend(report.text_tables(SHOWN_KEYS).into_iter().map(|whole| table(&abridge(report, whole))));
    text
}

pub fn performance_text(performance: &Performance) -> String {
    let mut text = format!("\n{}\n\n", performance.headline());
    text += &findings_text(&performance.findings, &performance.all_clear());
    text += &notes_text(&performance.notes);
    if performance.recent_steps > 0 {
        text += &breakdown(performance.step_ms, performance.split, &performance.phases);
    }
    text
}

fn findings_text(findings: &[Finding], all_clear: &str) -> String {
    if findings.is_empty() {
        return wrap("", all_clear);
    }
    (1..)
        .zip(findings)
        .map(|(place, finding)| wrap(&format!("{place}. "), &printable(&finding.message)))
        .collect()
}

fn notes_text(notes: &[String]) -> String {
    notes.iter().map(|note| wrap("Note: ", &(printable(note) + "."))).collect()
}

/// The parts of the step, with the phases under compute.
fn breakdown(step_ms: f64, split: Split, phases: &[PhaseTime]) -> String {
    let [compute, blocked @ ..] = split.parts().map(|(name, ms)| (name.to_owned(), ms));
    let blocked = blocked.into_iter().filter(|&(_, ms)| ms > 0.0);
    let phases = phases
        .iter()
        .filter(|time| time.ms >= 0.0005)
        .map(|time| (format!("  {}", printable(&time.phase)), time.ms));
    let rows: Vec<(String, f64)> = [compute].into_iter().chain(phases).chain(blocked).collect();
    let width = rows.iter().map(|(name, _)| name.chars().count() + 1).max().unwrap_or(0).clamp(26, 50);
    let mut text = "\nWhere a step goes\n".to_owned();
    for (name, ms) in rows {
        let share = ms / step_ms.max(1e-9);
        let bar = "#".repeat((30.0 * share.min(1.0)).round() as usize);
        let line = format!("  {name:<width$}{:>8} ms {:>4.0}%  {bar}", human_ms(ms), 100.0 * share);
        text.extend([line.trim_end(), "\n"]);
    }
    text
}

/// Leaves only the notable workers in a table of many.
fn abridge(report: &Report, mut table: Table) -> Table {
    if matches!(table.kind, TableKind::Workers | TableKind::Phases)
        && let Some(caption) = report.notable_workers_caption()
    {
        table.title += &format!(": {caption}");
        table.rows = report.notable_workers().iter().filter_map(|&at| table.rows.get(at).cloned()).collect();
    }
    table
}

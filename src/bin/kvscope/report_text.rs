//! A report as text for a terminal, for `report` and for the end of a capture.

use kvscope::internal::{Report, Table, TableKind, human_ms};

use crate::text::{printable, table, wrap};

const SHOWN_KEYS: usize = 10;

pub fn report_text(report: &Report) -> String {
    let mut text = report.headline() + "\n\n";
    for (place, finding) in (1..).zip(&report.findings) {
        text += &wrap(&format!("{place}. "), &printable(&finding.message));
    }
    if report.findings.is_empty() {
        text += &wrap("", &report.all_clear());
    }
    text.extend(report.remarks.iter().map(|remark| wrap("Remark: ", &printable(&remark.message))));
    text.extend(report.notes.iter().map(|note| wrap("Note: ", &(printable(note) + "."))));
    if !report.workers.is_empty() {
        text += &breakdown(report);
    }
    text.extend(report.text_tables(SHOWN_KEYS).into_iter().map(|whole| table(&abridge(report, whole))));
    text
}

/// The parts of the step, with the phases under compute.
fn breakdown(report: &Report) -> String {
    let [compute, blocked @ ..] = report.split.parts().map(|(name, ms)| (name.to_owned(), ms));
    let blocked = blocked.into_iter().filter(|&(_, ms)| ms > 0.0);
    let phases = report
        .phases
        .iter()
        .filter(|time| time.ms >= 0.0005)
        .map(|time| (format!("  {}", printable(&time.phase)), time.ms));
    let rows: Vec<(String, f64)> = [compute].into_iter().chain(phases).chain(blocked).collect();
    let width = rows.iter().map(|(name, _)| name.chars().count() + 1).max().unwrap_or(0).clamp(26, 50);
    let mut text = "\nWhere a step goes\n".to_owned();
    for (name, ms) in rows {
        let share = ms / report.step_ms.max(1e-9);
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

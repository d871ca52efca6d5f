//! The words and tables that the command's text and the `html` page have in common.

use std::fmt::Display;

use super::performance::Performance;
use super::report::{
    EventRow, KeyRow, LEAST_STEPS, MUCH_WAITING, Report, ServerRow, Split, TableRow, TableSummary, Verdict,
    WorkerRow,
};

/// How many items a [`short_list`] of steps, or of the nodes in a fault, spells out.
pub const SHOWN_STEPS: usize = 6;
pub const SHOWN_NODES: usize = 4;
const SHOWN_EVENTS: usize = 40;

/// A table of text.
pub struct Table {
    /// What it has a row for. A report's rows are in the order of its own lists.
    pub kind: TableKind,
    /// What it shows.
    pub title: String,
    /// The names of the columns.
    pub header: Vec<String>,
    /// The cells, not yet escaped.
    pub rows: Vec<Vec<String>>,
}

impl Table {
    /// A table whose columns have these names.
    pub fn new(
        kind: TableKind,
        title: impl Into<String>,
        header: &[&str],
        rows: impl IntoIterator<Item = Vec<String>>,
    ) -> Self {
        let header = header.iter().map(|&name| name.to_owned()).collect();
        Self { kind, title: title.into(), header, rows: rows.into_iter().collect() }
    }
}

/// What a table has a row for.
#[derive(Clone, Copy, PartialEq)]
pub enum TableKind {
    /// Each worker's split.
    Workers,
    /// Each worker's phases.
    Phases,
    /// Each server's load.
    Servers,
    /// The largest keys.
    Keys,
    /// Each growing table's size and turnover.
    GrowingTables,
    /// Anything else.
    Other,
}

/// What to say of so many steps with no finding. They are known from the `source`.
fn all_clear(verdict: Verdict, steps: usize, split: Split, has_servers: bool, source: &str) -> String {
    let blocked = split.blocked_ms() / (split.compute_ms + split.blocked_ms()).max(1e-9);
    match verdict {
        Verdict::Clear if has_servers => "No worker, link, server or key stands out.".to_owned(),
        Verdict::Clear => "No worker, phase or link stands out.".to_owned(),
        _ if steps < LEAST_STEPS => "There are too few steps for a verdict.".to_owned(),
        _ if blocked >= MUCH_WAITING => format!(
            "Workers are blocked for {:.0}% of the step, but no one cause was found that costs 1 ms and a tenth of it.",
            100.0 * blocked
        ),
        _ => format!("No cause was found, but {source} cannot rule one out."),
    }
}

impl Performance {
    /// The job's speed, in one line.
    pub fn headline(&self) -> String {
        if self.recent_steps == 0 {
            return format!("No recent step to measure, after {}", counted(self.steps as usize, "step"));
        }
        let [mean, median, p99] = [self.step_ms, self.median_step_ms, self.p99_step_ms].map(human_ms);
        let steps = counted(self.steps as usize, "step");
        format!(
            "{mean} ms per step (median {median}, p99 {p99}), over the last {} of {steps}",
            self.recent_steps
        )
    }

    /// What to say when there is no finding.
    pub fn all_clear(&self) -> String {
        all_clear(self.verdict, self.recent_steps, self.split, !self.servers.is_empty(), "the summaries")
    }
}

impl Report {
    /// The job and its speed, in one line.
    pub fn headline(&self) -> String {
        if self.workers.is_empty() {
            let headline = match self.findings.last().map(|finding| finding.kind) {
                Some("losses") => "A job that made no step between its losses",
                Some("hang") => "A job that hangs",
                Some("non_finite") => "A job whose values stopped being finite",
                _ => "The flight recorders of a job that failed",
            };
            return headline.to_owned();
        }
        let mut nodes = counted(self.workers.len(), "worker");
        if !self.servers.is_empty() {
            nodes += &format!(" and {} ({})", counted(self.servers.len(), "server"), self.mode);
        }
        if self.steps == 0 {
            return format!("No complete step of {nodes}");
        }
        let [mean, median, p99] = [self.step_ms, self.median_step_ms, self.p99_step_ms].map(human_ms);
        format!(
            "{mean} ms per step (median {median}, p99 {p99}), over {} of {nodes}",
            counted(self.steps, "step")
        )
    }

    /// What to say when there is no finding.
    pub fn all_clear(&self) -> String {
        all_clear(self.verdict, self.steps, self.split, !self.servers.is_empty(), "this capture")
    }

    /// The tables that the job has rows for.
    pub fn text_tables(&self, most_keys: usize) -> Vec<Table> {
        if self.workers.is_empty() {
            return Vec::from_iter((!self.events.is_empty()).then(|| self.events_table()));
        }
        let keys = if self.keys.len() > most_keys {
            format!("The largest {most_keys} of {} keys (ms per push)", self.keys.len())
        } else {
            "Keys (ms per push)".to_owned()
        };
        let phases =
            ["worker"].into_iter().chain(self.phases.iter().map(|time| &*time.phase)).chain(["blocked"]);
        let with_phases = self.workers.iter().filter(|row| !row.phases.is_empty());
        let mut servers = vec!["server", "keys", "from each worker", "sum", "update"];
        let has_lookups = self.servers.iter().any(|row| row.lookup_ms > 0.0);
        servers.extend(has_lookups.then_some("lookup"));
        let tables = [
            self.events_table(),
            self.workers_table(),
            Table::new(
                TableKind::Phases,
                "Phases (ms per step)",
                &Vec::from_iter(phases),
                with_phases.map(phase_cells),
            ),
            Table::new(
                TableKind::Servers,
                "Servers (ms per step)",
                &servers,
                self.servers.iter().map(|row| server_cells(row, has_lookups)),
            ),
            Table::new(
                TableKind::Keys,
                keys,
                &["key", "on", "size", "wait", "update"],
                self.keys.iter().take(most_keys).map(key_cells),
            ),
            Table::new(
                TableKind::GrowingTables,
                "Tables (ids per step)",
                &TableSummary::HEADER,
                self.tables.iter().map(growing_table_cells),
            ),
        ];
        tables.into_iter().filter(|table| !table.rows.is_empty()).collect()
    }

    fn events_table(&self) -> Table {
        let title = match self.events.len() {
            ..=SHOWN_EVENTS => "Losses and recoveries (ms)".to_owned(),
            all => format!("The first {SHOWN_EVENTS} of {all} losses and recoveries (ms)"),
        };
        let rows = self.events.iter().take(SHOWN_EVENTS).map(event_cells);
        Table::new(TableKind::Other, title, &["event", "at", "pause", "rebuild"], rows)
    }

    fn workers_table(&self) -> Table {
        let has_store = !self.servers.is_empty();
        let cells = |row: &WorkerRow| {
            let split = row.split;
            let mut times = vec![row.step_ms, split.compute_ms, split.transfer_ms, split.wait_ms];
            times.extend(has_store.then_some(split.server_ms).into_iter().chain([row.late_ms]));
            let round_trip = has_store.then(|| row.round_trip_ms.map_or(String::new(), human_ms));
            [row.node.clone()].into_iter().chain(times.into_iter().map(human_ms)).chain(round_trip).collect()
        };
        let mut header = vec!["worker", "step", "compute", "transfer", "waiting"];
        header.extend(if has_store { &["server work", "late by", "round trip"][..] } else { &["late by"] });
        Table::new(TableKind::Workers, "Workers (ms per step)", &header, self.workers.iter().map(cells))
    }
}

fn event_cells(EventRow { kind, node, detail, at_ms, pause_ms, rebuild_ms, .. }: &EventRow) -> Vec<String> {
    let event = match &**kind {
        "took_over" | "copied" => format!("{node} {} {detail}", kind.replace('_', " ")),
        "admitted" => format!("{node} admitted at {detail}"),
        _ => format!("{node} {kind}"),
    };
    let times = [Some(*at_ms), *pause_ms, *rebuild_ms].map(|ms| ms.map(human_ms).unwrap_or_default());
    [event].into_iter().chain(times).collect()
}

fn phase_cells(row: &WorkerRow) -> Vec<String> {
    let times = row.phases.iter().map(|time| time.ms).chain([row.split.blocked_ms()]);
    [row.node.clone()].into_iter().chain(times.map(human_ms)).collect()
}

fn server_cells(row: &ServerRow, has_lookups: bool) -> Vec<String> {
    let mut cells = vec![
        row.node.clone(),
        row.keys.to_string(),
        human_bytes(row.bytes as f64),
        human_ms(row.sum_ms),
        human_ms(row.update_ms),
    ];
    cells.extend(has_lookups.then(|| human_ms(row.lookup_ms)));
    cells
}

impl TableSummary {
    /// The names of the columns of [`cells`](Self::cells).
    pub const HEADER: [&str; 8] =
        ["table", "rows", "size", "new", "evicted", "expired", "hot id", "hot server"];

    /// A row of a table of text, with these texts for the new, the evicted and the expired ids.
    pub fn cells(&self, turnover: [String; 3]) -> Vec<String> {
        let size = [self.table.clone(), self.rows.to_string(), human_bytes(self.bytes as f64)];
        let hot = [
            self.hot_id.as_ref().map(|hot| format!("{} ({:.0}%)", hot.id, 100.0 * hot.share)),
            self.hot_server
                .as_ref()
                .map(|hot| format!("{} ({:.0}% {})", hot.node, 100.0 * hot.share, hot.of)),
        ];
        size.into_iter().chain(turnover).chain(hot.map(Option::unwrap_or_default)).collect()
    }
}

fn growing_table_cells(row: &TableRow) -> Vec<String> {
    let turnover = [row.created_per_step, row.evicted_per_step, row.expired_per_step];
    row.summary.cells(turnover.map(|ids| ids.map(human_count).unwrap_or_default()))
}

fn key_cells(row: &KeyRow) -> Vec<String> {
    let servers =
        if let [only] = &row.servers[..] { only.clone() } else { counted(row.servers.len(), "server") };
    vec![
        row.key.clone(),
        servers,
        human_bytes(row.bytes as f64),
        human_ms(row.wait_ms),
        human_ms(row.update_ms),
    ]
}

/// As in "1 step" and "2 steps".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// As in "a, b and c" and "a, b and 5 more". One item beyond `shown` is spelled out too, being no longer than its count.
pub fn short_list(items: &[impl Display], shown: usize) -> String {
    let mut words: Vec<String> = items.iter().take(shown + 1).map(ToString::to_string).collect();
    if items.len() > words.len() {
        words[shown] = format!("{} more", items.len() - shown);
    }
    match &words[..] {
        [others @ .., last] if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => words.concat(),
    }
}

/// A number of bytes, to three digits or so.
pub fn human_bytes(bytes: f64) -> String {
    let power = (bytes.max(1.0).log10() as usize / 3).min(4);
    let scaled = bytes / 1000f64.powi(power as i32);
    let unit = ["B", "kB", "MB", "GB", "TB"][power];
    format!("{scaled:.*} {unit}", usize::from(power > 0 && scaled < 100.0))
}

/// A mean count: whole from ten on, and otherwise to two digits or so.
pub fn human_count(count: f64) -> String {
    let decimals = [9.95, 0.995].iter().position(|&least| count >= least).unwrap_or(2);
    if count == 0.0 { "0".to_owned() } else { format!("{count:.decimals$}") }
}

/// A number of milliseconds, to three digits or so.
pub fn human_ms(ms: f64) -> String {
    let decimals = [99.95, 9.995, 0.9995].iter().position(|&least| ms.abs() >= least).unwrap_or(3);
    format!("{:.decimals$}", if ms.abs() < 0.0005 { 0.0 } else { ms })
}

/// A time that has passed, with its unit.
pub fn human_seconds(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{seconds:.1} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_list_ends_with_a_count() {
        let lists = [0, 1, 2, 3, 4].map(|length| short_list(&[1, 2, 3, 4][..length], 2));
        assert_eq!(lists, ["", "1", "1 and 2", "1, 2 and 3", "1, 2 and 2 more"]);
    }
}

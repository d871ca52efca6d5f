//! The words and tables that the command's text and the `html` page have in common.

use super::report::{LEAST_STEPS, Report};

/// A table of text.
pub struct Table {
    /// What it shows.
    pub title: String,
    /// The names of the columns.
    pub header: Vec<&'static str>,
    /// The cells, not yet escaped.
    pub rows: Vec<Vec<String>>,
}

impl Report {
    /// The job and its speed, in one line.
    pub fn headline(&self) -> String {
        if self.workers.is_empty() {
            let headline = match self.findings.last().map(|finding| finding.kind) {
                Some("hang") => "A job that hangs",
                Some("non_finite") => "A job whose values stopped being finite",
                _ => "The flight recorders of a job that failed",
            };
            return headline.to_owned();
        }
        let count = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let workers = count(self.workers.len(), "worker");
        let servers = count(self.servers.len(), "server");
        format!(
            "{} ms a step, over {} of {workers} and {servers} ({})",
            human_ms(self.step_ms),
            count(self.steps, "step"),
            self.mode
        )
    }

    /// What to say when there is no finding.
    pub fn all_clear(&self) -> &'static str {
        if self.steps < LEAST_STEPS {
            "There are too few steps for a verdict."
        } else {
            "No worker, link, server or key stands out."
        }
    }

    /// The tables of the workers, the servers and the largest keys.
    pub fn tables(&self, most_keys: usize) -> [Table; 3] {
        let workers = self.workers.iter().map(|row| {
            let times =
                [row.step_ms].into_iter().chain(row.split.parts().map(|(_, ms)| ms)).chain([row.late_ms]);
            [row.node.clone()]
                .into_iter()
                .chain(times.map(human_ms))
                .chain([row.round_trip_ms.map_or(String::new(), human_ms)])
                .collect()
        });
        let servers = self.servers.iter().map(|row| {
            vec![
                row.node.clone(),
                row.keys.to_string(),
                human_bytes(row.bytes as f64),
                human_ms(row.sum_ms),
                human_ms(row.update_ms),
            ]
        });
        let keys = self.keys.iter().take(most_keys).map(|row| {
            let servers = if let [only] = &row.servers[..] {
                only.clone()
            } else {
                format!("{} servers", row.servers.len())
            };
            vec![
                row.key.clone(),
                servers,
                human_bytes(row.bytes as f64),
                human_ms(row.wait_ms),
                human_ms(row.update_ms),
            ]
        });
        let which = if self.keys.len() > most_keys {
            format!("The largest {most_keys} of {} keys", self.keys.len())
        } else {
            "Keys".to_owned()
        };
        [
            Table {
                title: "Workers (ms a step)".to_owned(),
                header: vec![
                    "worker",
                    "step",
                    "compute",
                    "transfer",
                    "waiting",
                    "server work",
                    "late by",
                    "round trip",
                ],
                rows: workers.collect(),
            },
            Table {
                title: "Servers (ms a step)".to_owned(),
                header: vec!["server", "keys", "from each worker", "sum", "update"],
                rows: servers.collect(),
            },
            Table {
                title: which + " (ms a push)",
                header: vec!["key", "on", "size", "wait", "update"],
                rows: keys.collect(),
            },
        ]
    }
}

/// A number of bytes, to three digits or so.
pub fn human_bytes(bytes: f64) -> String {
    let power = (bytes.max(1.0).log10() as usize / 3).min(4);
    let scaled = bytes / 1000f64.powi(power as i32);
    let unit = ["B", "kB", "MB", "GB", "TB"][power];
    format!("{scaled:.*} {unit}", usize::from(power > 0 && scaled < 100.0))
}

/// A number of milliseconds, to three digits or so.
pub fn human_ms(ms: f64) -> String {
    let decimals = [99.95, 9.995, 0.9995].iter().position(|&least| ms.abs() >= least).unwrap_or(3);
    format!("{:.decimals$}", if ms.abs() < 0.0005 { 0.0 } else { ms })
}

//! The tables of `text`, with what the page adds: marks on the blamed rows, and bars for sizes.

use super::bars::percent;
use crate::analysis::report::Report;
use crate::analysis::text::{Table, TableKind};

const SHOWN_KEYS: usize = 25;
/// A longer table is folded until it is clicked.
const MOST_OPEN_ROWS: usize = SHOWN_KEYS;

pub struct PageTable {
    pub table: Table,
    pub is_open: bool,
    pub is_blamed: Vec<bool>,
    /// Each row's bytes, in percent of the most. Workers have none.
    pub sizes: Vec<f64>,
}

impl PageTable {
    pub fn all(report: &Report) -> Vec<Self> {
        report.text_tables(SHOWN_KEYS).into_iter().map(|table| Self::new(report, table)).collect()
    }

    fn new(report: &Report, table: Table) -> Self {
        let bytes: Vec<u64> = match table.kind {
            TableKind::Servers => report.servers.iter().map(|row| row.bytes).collect(),
            TableKind::Keys => report.keys.iter().map(|row| row.bytes).take(SHOWN_KEYS).collect(),
            TableKind::GrowingTables => report.tables.iter().map(|row| row.summary.bytes).collect(),
            _ => Vec::new(),
        };
        let is_blamed = |row: &Vec<String>| match table.kind {
            TableKind::Keys => report.findings.iter().any(|finding| finding.key.as_ref() == row.first()),
            TableKind::GrowingTables => false,
            _ => row.first().is_some_and(|node| report.blames(node)),
        };
        let is_blamed = table.rows.iter().map(is_blamed).collect();
        Self::with_marks(table, is_blamed, &bytes)
    }

    /// `bytes` has a size for each row, or none.
    pub fn with_marks(table: Table, is_blamed: Vec<bool>, bytes: &[u64]) -> Self {
        let most = bytes.iter().copied().max().unwrap_or(0);
        Self {
            is_open: table.rows.len() <= MOST_OPEN_ROWS,
            is_blamed,
            sizes: bytes.iter().map(|&bytes| percent(bytes as f64, most as f64)).collect(),
            table,
        }
    }
}

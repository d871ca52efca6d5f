//! A growing table's figures at one moment, and the counters that stand for them in a trace.
//!
//! `profiler::TableCounters` records them, and `timeline` reads them back.

/// The category of the counters. Each is named `<table>: <figure>`.
pub const TABLE_CATEGORY: &str = "kvscope.table";
/// An id with a smaller share of the uses is never called hot.
pub const HOT_ID_SHARE: f64 = 0.1;

const SEPARATOR: &str = ": ";
/// How the hot id's figure begins. The id follows as a signed number, so that no viewer rounds it.
const HOT_ID_FIGURE: &str = "uses of id ";

/// The figures of one node's part of a table. Counts are since the job began.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TableSample {
    pub rows: u64,
    pub bytes: u64,
    pub steps: u64,
    pub created: u64,
    pub evicted: u64,
    pub expired: u64,
    pub candidates: u64,
    pub fetched: u64,
    pub uses: u64,
    /// The most used id, and at least how many uses it has had.
    pub hot_id: Option<(u64, u64)>,
}

impl TableSample {
    /// Every sample has the first and the last of these, so a reader can tell a whole one. It lacks the others while
    /// they stay zero.
    pub const FIGURES: [&str; 9] =
        ["rows", "bytes", "created", "evicted", "expired", "candidates", "fetched", "uses", "steps"];

    /// In the order of [`FIGURES`](Self::FIGURES).
    pub fn figures_mut(&mut self) -> [&mut u64; 9] {
        let Self { rows, bytes, created, evicted, expired, candidates, fetched, uses, steps, .. } = self;
        [rows, bytes, created, evicted, expired, candidates, fetched, uses, steps]
    }

    pub fn figures(mut self) -> [u64; 9] {
        self.figures_mut().map(|figure| *figure)
    }

    pub fn counter_name(table: &str, figure: &str) -> String {
        [table, figure].join(SEPARATOR)
    }

    /// The table and the figure that a counter's name has.
    pub fn split_counter_name(name: &str) -> Option<(&str, &str)> {
        name.rsplit_once(SEPARATOR)
    }

    pub fn hot_id_figure(id: u64) -> String {
        format!("{HOT_ID_FIGURE}{}", id.cast_signed())
    }

    /// Takes a counter's value. An unknown figure is ignored.
    pub fn set(&mut self, figure: &str, value: u64) {
        if let Some(at) = Self::FIGURES.iter().position(|&known| known == figure) {
            *self.figures_mut()[at] = value;
        } else if let Some(id) = figure.strip_prefix(HOT_ID_FIGURE).and_then(|id| id.parse::<i64>().ok()) {
            self.hot_id = Some((id.cast_unsigned(), value));
        }
    }
}

//! The horizontal axis that the charts share, with a column for each range of steps.

use crate::analysis::report::StepRange;

/// The charts' width, and the room for their labels on the left.
pub const WIDTH: f64 = 960.0;
pub const LEFT: f64 = 90.0;
const MOST_LABELS: usize = 8;

pub struct StepAxis {
    first_steps: Vec<u32>,
    /// From one column to the next.
    pub pitch: f64,
    /// Of a column, which leaves a gap if there is room for one.
    pub width: f64,
}

/// A length in a chart, without the digits that would only make the page larger.
pub fn rounded(length: f64) -> f64 {
    (length * 10.0).round() / 10.0
}

impl StepAxis {
    pub fn new(history: &[StepRange]) -> Option<Self> {
        let pitch = (WIDTH - LEFT) / history.len() as f64;
        (!history.is_empty()).then(|| Self {
            first_steps: history.iter().map(|range| range.first_step).collect(),
            pitch,
            width: rounded(if pitch > 6.0 { pitch - 1.0 } else { pitch }),
        })
    }

    /// A column's left edge.
    pub fn x(&self, column: usize) -> f64 {
        rounded(LEFT + column as f64 * self.pitch)
    }

    pub fn column_of(&self, step: u32) -> usize {
        self.first_steps.partition_point(|&first| first <= step).saturating_sub(1)
    }

    /// Whether any column stands for several steps.
    pub fn is_grouped(&self) -> bool {
        self.first_steps.windows(2).any(|pair| pair[1].abs_diff(pair[0]) > 1)
    }

    /// Some columns' left edges and first steps, clear of the right edge.
    pub fn labels(&self) -> Vec<(f64, u32)> {
        let columns =
            self.first_steps.iter().enumerate().step_by(self.first_steps.len().div_ceil(MOST_LABELS));
        columns.map(|(column, &step)| (self.x(column), step)).filter(|&(x, _)| x < WIDTH - 70.0).collect()
    }
}

//! Keeps the links to servers with uneven shares in step.
//!
//! TCP gives each connection the same part of a host's link. The small shares would go first, and then the
//! servers with the large ones would be the limit, having had too little before. So a link that is ahead for its
//! weight waits, for as long as one that is behind has something to send.

/// How many bytes a link may be ahead.
const LEAD: f64 = (512 << 10) as f64;

/// One link's weight, and how far it has come.
pub(super) struct Pace {
    weight: f64,
    /// Bytes written, over the weight.
    progress: f64,
    pub is_ahead: bool,
}

impl Pace {
    pub fn new(weight: f64) -> Self {
        Self { weight, progress: 0.0, is_ahead: false }
    }

    pub fn progress(&self) -> f64 {
        self.progress
    }

    pub fn wrote(&mut self, bytes: usize) {
        self.progress += bytes as f64 / self.weight;
    }

    /// Measures it against the `slowest` of the links that have a backlog. One without keeps no lead or lag.
    pub fn compare(&mut self, slowest: f64, has_backlog: bool) {
        self.progress = if has_backlog { self.progress - slowest } else { 0.0 };
        self.is_ahead = self.progress * self.weight > LEAD;
    }
}

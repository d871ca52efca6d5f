//! Keeps the links to servers with uneven shares in step.
//!
//! TCP gives each connection the same part of a host's link. The small shares would go first, and then the
//! servers with the large ones would be the limit, having had too little before. So a link that is ahead for its
//! weight waits, for as long as one that is behind has something to send.

/// How many bytes a link may be ahead.
const LEAD: f64 = (64 << 10) as f64;

/// How far it may go before it is compared again.
const MOST_AT_ONCE: f64 = 2.0 * LEAD;

/// One link's weight, and how far it has come.
pub(super) struct Pace {
    weight: f64,
    /// Bytes written, over the weight.
    progress: f64,
    pub is_ahead: bool,
    has_written: bool,
    /// Whether its peer has taken nothing for a while. Nobody waits for it then.
    pub is_stalled: bool,
}

impl Pace {
    pub fn new(weight: f64) -> Self {
        Self { weight, progress: 0.0, is_ahead: false, has_written: false, is_stalled: false }
    }

    pub fn progress(&self) -> f64 {
        self.progress
    }

    pub fn wrote(&mut self, bytes: usize) {
        self.progress += bytes as f64 / self.weight;
        self.is_ahead = self.progress * self.weight > MOST_AT_ONCE;
        (self.has_written, self.is_stalled) = (true, false);
    }

    /// Notes that a heartbeat's period has passed.
    pub fn check_stall(&mut self) {
        self.is_stalled = !std::mem::take(&mut self.has_written) && !self.is_ahead;
    }

    /// Measures it against the `slowest` of the links that have a backlog. One without keeps no lead or lag.
    pub fn compare(&mut self, slowest: f64, has_backlog: bool) {
        self.progress = if has_backlog { self.progress - slowest } else { 0.0 };
        self.is_ahead = self.progress * self.weight > LEAD;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHUNK: usize = 256 << 10;

    /// How many chunks each of two busy links writes in 300 turns, if the second's socket takes one a turn.
    fn chunks_written(paces: &mut [Pace; 2], is_second_frozen: bool) -> [usize; 2] {
        let mut written = [0; 2];
        for _ in 0..300 {
            for (at, pace) in paces.iter_mut().enumerate().filter(|&(at, _)| at == 0 || !is_second_frozen) {
                if !pace.is_ahead {
                    pace.wrote(CHUNK);
                    written[at] += 1;
                }
            }
            let slowest =
                paces.iter().filter(|pace| !pace.is_stalled).map(Pace::progress).fold(f64::MAX, f64::min);
            paces.iter_mut().for_each(|pace| pace.compare(slowest, !pace.is_stalled));
        }
        written
    }

    #[test]
    fn links_write_by_their_weights_but_do_not_wait_for_a_frozen_peer() {
        let paces = &mut [0.1, 0.3].map(Pace::new);
        let [light, heavy] = chunks_written(paces, false);
        assert!(heavy >= 290 && light.abs_diff(heavy / 3) <= 1, "{light} and {heavy}");
        paces.iter_mut().for_each(Pace::check_stall);
        assert!(chunks_written(paces, true)[0] <= 1);
        paces.iter_mut().for_each(Pace::check_stall);
        assert!(chunks_written(paces, true)[0] >= 299);
    }
}

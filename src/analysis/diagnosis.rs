//! What every finding is measured with: the replay of the run, and the least cost that matters.

use super::own_time::OwnTime;
use super::replay::{Replay, StepTimes};
use super::report::Finding;
use super::run::Run;
use super::text::human_ms;

/// A cost matters from this share of the step, and from this many milliseconds.
const LEAST_SHARE: f64 = 0.1;
const LEAST_MS: f64 = 1.0;

pub struct Diagnosis<'a> {
    pub run: &'a Run<'a>,
    pub replay: &'a Replay,
    pub threshold: f64,
    measured: StepTimes,
}

/// What removing a cause would bring.
pub struct Saving {
    /// The cause's cost per step.
    pub ms: f64,
    /// The mean step without it.
    fixed_step_ms: f64,
    /// Whether most of the cost would stay, until other causes are gone too.
    is_hidden: bool,
}

impl Saving {
    /// Puts it into a finding, and at the end of the message.
    pub fn explain(&self, finding: Finding) -> Finding {
        let round = |ms: f64| (ms * 1000.0).round() / 1000.0;
        Finding {
            ms_per_step: round(self.ms),
            fixed_step_ms: Some(round(self.fixed_step_ms)),
            message: format!(
                "{} {} would bring the step to {} ms.",
                finding.message,
                if self.is_hidden { "Other delays hide this one, so fixing it alone" } else { "Fixing this" },
                human_ms(self.fixed_step_ms)
            ),
            ..finding
        }
    }
}

impl<'a> Diagnosis<'a> {
    /// `usual` is the own time without its pauses. One long pause must not make every other cost look small.
    pub fn new(run: &'a Run<'a>, replay: &'a Replay, usual: &OwnTime) -> Self {
        let threshold = LEAST_MS.max(LEAST_SHARE * replay.steps_with(usual, 1.0).mean());
        Self { run, replay, threshold, measured: replay.steps_with(&replay.own, 1.0) }
    }

    /// Every job spends some time on its data and its exchange, so those need twice the cost to be findings.
    pub fn shared_threshold(&self) -> f64 {
        2.0 * self.threshold
    }

    fn saving(&self, fixed: &StepTimes) -> Saving {
        Saving {
            ms: self.measured.gain(fixed, self.run.is_async),
            fixed_step_ms: fixed.mean(),
            is_hidden: false,
        }
    }

    /// The saving of a cause that `fix` removes from the workers' own time.
    pub fn change(&self, fix: impl Fn(&mut OwnTime)) -> Saving {
        let mut own = self.replay.own.clone();
        fix(&mut own);
        self.saving(&self.replay.steps_with(&own, 1.0))
    }

    /// The same for a cause that others may hide, as one slow worker does another. Its cost is what it would be once
    /// those are gone, and the own time is `others_fixed`.
    pub fn change_after(&self, others_fixed: &OwnTime, fix: impl Fn(&mut OwnTime)) -> Saving {
        let mut all_fixed = others_fixed.clone();
        fix(&mut all_fixed);
        let [before, after] = [others_fixed, &all_fixed].map(|own| self.replay.steps_with(own, 1.0));
        let ms = before.gain(&after, self.run.is_async);
        let alone = self.change(fix);
        Saving { ms, is_hidden: alone.ms < ms / 2.0, ..alone }
    }

    /// The saving if the longest worker's transfers took `ms` less per step, and the others' less in proportion.
    pub fn shorten_transfers(&self, ms: f64) -> Saving {
        let longest = self.replay.transfer_ms.iter().copied().fold(1e-9, f64::max);
        self.speed_up_transfers(longest / (longest - ms).clamp(0.0, longest))
    }

    /// The saving if every transfer were `factor` times as fast, which may be infinite.
    pub fn speed_up_transfers(&self, factor: f64) -> Saving {
        self.saving(&self.replay.steps_with(&self.replay.own, 1.0 / factor))
    }

    /// The saving of a cost that holds every worker up in full.
    pub fn subtract(&self, ms: f64) -> Saving {
        Saving { ms, fixed_step_ms: (self.measured.mean() - ms).max(0.0), is_hidden: false }
    }
}

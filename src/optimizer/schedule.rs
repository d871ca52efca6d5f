//! Learning-rate schedules. Each is a pure function of the number of updates so far.

use std::f64::consts::PI;

use super::setting::{Setting, SettingValues, choice, count, lookup, number, updates};
use crate::base::{Result, bail, ensure};

/// How the rate falls once the warm-up is over.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decay {
    Factor,
    MultiFactor,
    Poly,
    Cosine,
}

const WARMUP: &[Setting] = &[
    count("warmup_steps", 0, 0),
    number("warmup_begin_lr", 0.0),
    choice("warmup_mode", &["linear", "constant"]),
];
/// A default of 0 under a minimum of 1 marks a setting that must be given.
const FACTOR: &[Setting] = &[updates("step", 0, 1), number("factor", 1.0), number("stop_factor_lr", 1e-8)];
const MULTI_FACTOR: &[Setting] = &[number("factor", 1.0)];
const POLY: &[Setting] =
    &[count("max_update", 0, 1), number("final_lr", 0.0), number("pwr", 2.0).pickled_as("power")];
const COSINE: &[Setting] = &[count("max_update", 0, 1), number("final_lr", 0.0)];
/// One entry of a multi-factor schedule's `step`.
pub const MILESTONE: Setting = updates("step", 0, 1);

impl Decay {
    pub const ALL: [Decay; 4] = [Decay::Factor, Decay::MultiFactor, Decay::Poly, Decay::Cosine];

    /// MXNet's class is this name followed by `Scheduler`.
    pub fn name(self) -> &'static str {
        match self {
            Decay::Factor => "Factor",
            Decay::MultiFactor => "MultiFactor",
            Decay::Poly => "Poly",
            Decay::Cosine => "Cosine",
        }
    }
}

/// A schedule and its settings.
#[derive(Clone, Debug)]
pub struct Schedule {
    pub decay: Decay,
    pub warmup: SettingValues,
    pub specific: SettingValues,
    /// The rate that the warm-up rises to.
    pub warmup_final_rate: f64,
    /// The rate that the decay starts from.
    pub base_rate: f64,
    /// For `Factor`: the update count at the last decay that `base_rate` already includes.
    pub last_decay: f64,
    /// For `MultiFactor`: the updates after which the rate still has to fall.
    pub milestones: Vec<f64>,
}

impl Schedule {
    pub fn new(decay: Decay, rate: f64) -> Self {
        let specific = SettingValues::defaults(match decay {
            Decay::Factor => FACTOR,
            Decay::MultiFactor => MULTI_FACTOR,
            Decay::Poly => POLY,
            Decay::Cosine => COSINE,
        });
        let warmup = SettingValues::defaults(WARMUP);
        Self {
            decay,
            warmup,
            specific,
            warmup_final_rate: rate,
            base_rate: rate,
            last_decay: 0.0,
            milestones: Vec::new(),
        }
    }

    /// The schedule that callers know as `name`.
    pub fn named(name: &str, rate: f64) -> Result<Self> {
        Ok(Self::new(lookup("lr_scheduler", name, &Decay::ALL, Decay::name)?, rate))
    }

    /// Changes one setting.
    pub fn set(&mut self, name: &str, text: &str) -> Result<()> {
        if self.decay == Decay::MultiFactor && name == MILESTONE.name {
            let list = text.trim_matches(['[', ']', '(', ')']).split_terminator(',');
            self.milestones = list.map(|item| MILESTONE.parse(item)).collect::<Result<_>>()?;
        } else if !self.specific.set(name, text)? && !self.warmup.set(name, text)? {
            let step = (self.decay == Decay::MultiFactor).then_some(MILESTONE.name);
            let known: Vec<_> =
                step.into_iter().chain(self.specific.names()).chain(self.warmup.names()).collect();
            bail!("the {} schedule has no setting {name:?}; it has {}", self.decay.name(), known.join(", "));
        }
        Ok(())
    }

    /// Checks that the settings are complete and agree.
    pub fn check(&self) -> Result<()> {
        let name = self.decay.name();
        for (setting, &value) in self.specific.table.iter().zip(&self.specific.values) {
            ensure!(setting.check(value).is_ok(), "the {name} schedule needs lr_scheduler.{}", setting.name);
        }
        ensure!(self.milestones.is_sorted_by(|a, b| a < b), "the steps of the {name} schedule must ascend");
        let [warmup] = self.warmup.first();
        let ends_in_warmup = self.specific.get("max_update").is_some_and(|last| last <= warmup);
        ensure!(!ends_in_warmup, "the {name} schedule's max_update must be more than its warmup_steps");
        Ok(())
    }

    /// The rate for update number `updates`, counted from 1.
    pub fn rate(&self, updates: f64) -> f64 {
        let [warmup, first_rate, constant] = self.warmup.first();
        if updates < warmup {
            let risen = if constant != 0.0 { 0.0 } else { updates / warmup };
            return first_rate + (self.warmup_final_rate - first_rate) * risen;
        }
        let towards_final = |remaining: &dyn Fn(f64) -> f64| {
            let [last, final_rate] = self.specific.first();
            final_rate
                + (self.base_rate - final_rate) * remaining((updates.min(last) - warmup) / (last - warmup))
        };
        match self.decay {
            Decay::Factor => {
                let [step, factor, floor] = self.specific.first();
                let decays = count_decays(self.last_decay, step, updates);
                if decays == 0.0 { self.base_rate } else { (self.base_rate * factor.powf(decays)).max(floor) }
            }
            Decay::MultiFactor => {
                let [factor] = self.specific.first();
                self.base_rate * factor.powf(self.milestones.partition_point(|&step| step < updates) as f64)
            }
            Decay::Poly => {
                let [_, _, power] = self.specific.first();
                towards_final(&|done| (1.0 - done).powf(power))
            }
            Decay::Cosine => towards_final(&|done| (1.0 + (PI * done).cos()) / 2.0),
        }
    }
}

/// How many times `step` can be added to `sum` before that reaches `updates`.
///
/// MXNet adds in a loop, and with a fractional step its rounding errors decide whether a decay comes
/// one update sooner, so a division would not agree with it. Between two powers of two every
/// addition after the first rounds alike, which lets this loop skip most of them.
fn count_decays(mut sum: f64, step: f64, updates: f64) -> f64 {
    const MANTISSA: u64 = (1 << 52) - 1;
    let mut decays = 0.0;
    while sum + step < updates {
        let next_power_of_two = 2.0 * f64::from_bits(sum.to_bits() & !MANTISSA);
        sum += step;
        let rounded_step = (sum + step) - sum;
        if rounded_step == 0.0 {
            return f64::INFINITY;
        }
        let skipped = (((updates.min(next_power_of_two) - sum) / rounded_step).floor() - 1.0).max(0.0);
        sum += skipped * rounded_step;
        decays += 1.0 + skipped;
    }
    decays
}

#[cfg(test)]
mod tests {
    use super::count_decays;

    #[test]
    fn decays_come_where_repeated_addition_puts_them() {
        let mut random = fastrand::Rng::with_seed(1);
        let ratios = (0..100).map(|_| 1.0 + f64::from(random.u32(..300)) / f64::from(random.u32(1..30)));
        for step in ratios.chain([1.0, 1.1, 60000.0 / 128.0, 50000.0 / 96.0]) {
            let mut sum = 0.0;
            let mut decays = 0.0;
            for updates in (0..5000).map(f64::from) {
                while updates > sum + step {
                    sum += step;
                    decays += 1.0;
                }
                assert_eq!(count_decays(0.0, step, updates), decays, "step {step}, update {updates}");
            }
        }
    }

    #[test]
    fn the_largest_update_count_ends_the_loop() {
        assert!(count_decays(0.0, 1.0, u64::MAX as f64) > 1e15);
    }
}

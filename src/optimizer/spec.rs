//! A rule with all its settings: what a pickle or a caller's list of settings describes.

use std::collections::BTreeMap;

use super::Target;
use super::rules::{RULES, Rule, Sparsity};
use super::schedule::Schedule;
use super::setting::{Setting, SettingValues, flag, lookup, number, optional, updates};
use super::update::Step;
use crate::base::{Result, bail, ensure, error};
use crate::tensor::Layout;

pub(super) const LEARNING_RATE: Setting = number("learning_rate", f64::NAN).pickled_as("lr");
const COMMON: &[Setting] = &[
    number("wd", 0.0),
    number("rescale_grad", 1.0),
    optional("clip_gradient"),
    flag("multi_precision", false),
    updates("begin_num_update", 0, 0),
];

/// A factor for some keys' rate or decay.
#[derive(Clone, Debug, Default)]
pub(super) struct Multipliers {
    pub by_number: BTreeMap<u32, f64>,
    pub by_name: BTreeMap<String, f64>,
}

impl Multipliers {
    fn get(&self, number: u32, name: &str) -> f64 {
        self.by_number.get(&number).or_else(|| self.by_name.get(name)).copied().unwrap_or(1.0)
    }
}

/// An optimizer's description.
#[derive(Clone, Debug)]
pub struct Spec {
    pub(super) rule: &'static Rule,
    pub(super) learning_rate: f64,
    pub(super) common: SettingValues,
    pub(super) specific: SettingValues,
    pub(super) schedule: Option<Schedule>,
    pub(super) rate_multipliers: Multipliers,
    pub(super) decay_multipliers: Multipliers,
    /// Names for key numbers. They take the place of the keys' own names.
    pub(super) names: BTreeMap<u32, String>,
    /// The most updates that any key has already had.
    pub(super) updates: u64,
    /// The updates that each key has already had.
    pub(super) counts: BTreeMap<u32, u64>,
}

impl Spec {
    pub(super) fn defaults(rule: &'static Rule) -> Self {
        Self {
            rule,
            learning_rate: rule.learning_rate,
            common: SettingValues::defaults(COMMON),
            specific: SettingValues::defaults(rule.settings),
            schedule: None,
            rate_multipliers: Multipliers::default(),
            decay_multipliers: Multipliers::default(),
            names: BTreeMap::new(),
            updates: 0,
            counts: BTreeMap::new(),
        }
    }

    /// The optimizer `name`, in any letter case, with these settings and defaults for the rest.
    pub fn new(name: &str, settings: &[(String, String)]) -> Result<Self> {
        let mut spec =
            Self::defaults(lookup("optimizer", name, RULES, |rule| rule.class)?).changed(settings)?;
        spec.updates = spec.first_count(0);
        Ok(spec)
    }

    /// This optimizer with some settings changed.
    pub fn changed(mut self, settings: &[(String, String)]) -> Result<Self> {
        // Settings that replace a whole group come first, wherever they are in the list.
        let given = |wanted: &str| settings.iter().rfind(|(name, _)| name == wanted).map(|(_, text)| text);
        if let Some(text) = given(LEARNING_RATE.name) {
            (self.learning_rate, self.schedule) = (LEARNING_RATE.parse(text)?, None);
        }
        if let Some(name) = given("lr_scheduler") {
            let wanted = !name.eq_ignore_ascii_case("none");
            self.schedule = wanted.then(|| Schedule::named(name, self.learning_rate)).transpose()?;
        }
        for (name, multipliers) in
            [("lr_mult", &mut self.rate_multipliers), ("wd_mult", &mut self.decay_multipliers)]
        {
            if let Some(text) = given(name) {
                ensure!(
                    text.eq_ignore_ascii_case("none"),
                    "the setting {name} is {text:?}; expected None, or {name}.KEY for one key's factor"
                );
                *multipliers = Multipliers::default();
            }
        }
        for (name, text) in settings {
            if ![LEARNING_RATE.name, "lr_scheduler", "lr_mult", "wd_mult"].contains(&name.as_str()) {
                self.set(name, text)?;
            }
        }
        self.check()?;
        Ok(self)
    }

    fn set(&mut self, name: &str, text: &str) -> Result<()> {
        match name.split_once('.') {
            Some(("lr_scheduler", part)) => {
                let schedule = self.schedule.as_mut();
                schedule
                    .ok_or_else(|| error!("the setting {name} needs an lr_scheduler"))?
                    .set(part, text)?;
            }
            Some(("lr_mult", key)) => {
                self.rate_multipliers.by_name.insert(key.to_owned(), number("lr_mult", 1.0).parse(text)?);
            }
            Some(("wd_mult", key)) => {
                self.decay_multipliers.by_name.insert(key.to_owned(), number("wd_mult", 1.0).parse(text)?);
            }
            _ if self.specific.set(name, text)? || self.common.set(name, text)? => {}
            _ => {
                let known: Vec<_> =
                    self.specific.names().chain([LEARNING_RATE.name]).chain(self.common.names()).collect();
                bail!(
                    "the optimizer {} has no setting {name:?}; it has {}, lr_scheduler, lr_mult.KEY and wd_mult.KEY",
                    self.rule.class,
                    known.join(", ")
                );
            }
        }
        Ok(())
    }

    pub(super) fn check(&self) -> Result<()> {
        let [decay] = self.common.first();
        let class = self.rule.class;
        ensure!(
            decay == 0.0 || self.rule.sparsity != Sparsity::RowsOnly,
            "the optimizer {class} takes no wd"
        );
        self.schedule.as_ref().map_or(Ok(()), Schedule::check)
    }

    /// Checks that this optimizer can update a value of this layout.
    pub fn check_layout(&self, layout: &Layout) -> Result<()> {
        let class = self.rule.class;
        ensure!(layout.dtype.is_float(), "the optimizer {class} cannot update {} values", layout.dtype);
        let has_rows = layout.is_sparse() || self.rule.sparsity != Sparsity::RowsOnly;
        ensure!(has_rows, "the optimizer {class} needs row-sparse values, not {layout}");
        Ok(())
    }

    /// The optimizer's class name.
    pub fn class(&self) -> &'static str {
        self.rule.class
    }

    /// Whether stock MXNet has this optimizer.
    pub fn is_stock(&self) -> bool {
        self.rule.module.starts_with("mxnet.")
    }

    /// Whether 16-bit weights keep an `f32` master copy.
    pub fn multi_precision(&self) -> bool {
        self.common.get("multi_precision") == Some(1.0)
    }

    /// The keys, by name, that have a rate or decay multiplier.
    pub fn multiplied_keys(&self) -> impl Iterator<Item = &str> {
        self.rate_multipliers.by_name.keys().chain(self.decay_multipliers.by_name.keys()).map(String::as_str)
    }

    /// Tells servers that know keys only by number what one is called.
    pub fn name_key(&mut self, number: u32, name: String) {
        self.names.insert(number, name);
    }

    /// Whether a row-sparse gradient leaves the other rows and their state alone.
    pub(super) fn is_lazy(&self) -> bool {
        self.rule.sparsity != Sparsity::Densified && self.specific.get("lazy_update") != Some(0.0)
    }

    /// How many updates a key counts as having had before its first.
    pub(super) fn first_count(&self, number: u32) -> u64 {
        self.counts.get(&number).copied().unwrap_or(self.begin_num_update() as u64)
    }

    fn begin_num_update(&self) -> f64 {
        self.common.get("begin_num_update").unwrap_or(0.0)
    }

    /// An update count as MXNet has it. Counters are integers, and leave out `begin_num_update`'s fraction.
    pub(super) fn exact_count(&self, count: u64) -> f64 {
        count as f64 + self.begin_num_update().fract()
    }

    /// The rate, before multipliers, for update number `updates`.
    pub(super) fn rate(&self, updates: u64) -> f64 {
        self.schedule.as_ref().map_or(self.learning_rate, |schedule| schedule.rate(self.exact_count(updates)))
    }

    /// The numbers for one update of one key.
    pub(super) fn step<'a>(&'a self, target: &Target<'a>, count: u64, rate: f64) -> Step<'a> {
        let &Target { number, name, shard, .. } = target;
        let name = self.names.get(&number).map_or(name, String::as_str);
        let [decay, rescale, clip] = self.common.first();
        Step {
            name,
            shard,
            rate: rate * self.rate_multipliers.get(number, name),
            decay: decay * self.decay_multipliers.get(number, name),
            rescale,
            clip: if clip > 0.0 { clip } else { f64::INFINITY },
            count: self.exact_count(count),
            count_since_start: count.saturating_sub(self.first_count(number)) as f64,
            sparse: false,
            carried: 0.0,
            settings: &self.specific,
        }
    }
}

//! What a table is created with.

use std::str::FromStr;

use super::first_values::Distribution;
use super::hash::seed_of;
use super::usage::MAX_EXPIRY;
use crate::base::{Result, bail, ensure, error};
use crate::tensor::DType;

const MAX_WIDTH: u32 = 1 << 16;
const MAX_NAME_BYTES: usize = 1 << 10;

/// A table's settings. `docs/tables.md` explains them.
#[derive(Clone, Debug)]
pub struct TableSettings {
    pub name: String,
    pub width: usize,
    pub dtype: DType,
    pub init: Distribution,
    pub seed: u64,
    /// Whether an id without a row reads as zeros, and not as its first value.
    pub is_absent_zero: bool,
    pub admit_after: u32,
    pub max_candidates: u64,
    pub expire_after: Option<u32>,
    pub max_rows: Option<u64>,
    pub max_bytes: Option<u64>,
    /// Whether a full table makes room for a new id, and does not refuse it.
    pub evicts: bool,
    /// All of them as they were given.
    pub given: Vec<(String, String)>,
}

/// The settings that a caller has given, and which have been asked for.
struct Given<'a> {
    settings: &'a [(String, String)],
    known: Vec<&'static str>,
}

impl<'a> Given<'a> {
    fn text(&mut self, name: &'static str) -> Option<&'a str> {
        self.known.push(name);
        self.settings.iter().rfind(|(given, _)| given == name).map(|(_, text)| text.trim())
    }

    fn parsed<T: FromStr>(
        &mut self,
        name: &'static str,
        expected: &str,
        is_valid: impl Fn(&T) -> bool,
    ) -> Result<Option<T>> {
        let parse = |text: &str| {
            let value = text.parse().ok().filter(&is_valid);
            value.ok_or_else(|| error!("the setting {name} is {text:?}; expected {expected}"))
        };
        self.text(name).map(parse).transpose()
    }

    fn number(&mut self, name: &'static str, default: f32) -> Result<f32> {
        Ok(self.parsed(name, "a finite number", |value: &f32| value.is_finite())?.unwrap_or(default))
    }

    fn count(&mut self, name: &'static str, most: u64) -> Result<Option<u64>> {
        self.parsed(name, &format!("a whole number from 1 to {most}"), |count| (1..=most).contains(count))
    }

    fn choice(&mut self, name: &'static str, choices: &[&str]) -> Result<Option<String>> {
        let expected = format!("one of {}", choices.join(", "));
        self.parsed(name, &expected, |text: &String| choices.contains(&text.as_str()))
    }

    fn distribution(&mut self) -> Result<Distribution> {
        Ok(match self.choice("init", &["normal", "uniform", "constant"])?.as_deref() {
            Some("constant") => Distribution::Constant(self.number("init.value", 0.0)?),
            Some("uniform") => {
                let (low, high) = (self.number("init.low", 0.0)?, self.number("init.high", 1.0)?);
                ensure!(low <= high, "init.low is {low}, which is more than init.high, {high}");
                ensure!((high - low).is_finite(), "init.low and init.high are too far apart for float32");
                Distribution::Uniform { low, high }
            }
            _ => {
                let (mean, deviation) = (self.number("init.mean", 0.0)?, self.number("init.std", 1.0)?);
                ensure!(deviation >= 0.0, "init.std is {deviation}, which is negative");
                Distribution::Normal { mean, deviation }
            }
        })
    }
}

impl TableSettings {
    pub fn parse(name: &str, width: u32, settings: &[(String, String)]) -> Result<Self> {
        ensure!((1..=MAX_NAME_BYTES).contains(&name.len()), "a table's name has 1 to {MAX_NAME_BYTES} bytes");
        ensure!((1..=MAX_WIDTH).contains(&width), "the width is {width}; expected 1 to {MAX_WIDTH}");
        let mut given = Given { settings, known: Vec::new() };
        let (max_rows, max_bytes) = (given.count("max_rows", u64::MAX)?, given.count("max_bytes", u64::MAX)?);
        let has_cap = max_rows.or(max_bytes).is_some();
        let table = Self {
            given: settings.to_vec(),
            name: name.to_owned(),
            width: width as usize,
            dtype: match given.choice("dtype", &["float32", "float16", "bfloat16"])?.as_deref() {
                Some("float16") => DType::F16,
                Some("bfloat16") => DType::BF16,
                _ => DType::F32,
            },
            init: given.distribution()?,
            seed: given.parsed("seed", "a whole number of at least 0", |_| true)?.unwrap_or(seed_of(name)),
            is_absent_zero: given.choice("absent", &["initial", "zeros"])?.is_some_and(|how| how == "zeros"),
            admit_after: given.count("admit_after", u32::MAX.into())?.unwrap_or(1) as u32,
            max_candidates: given.count("max_candidates", u32::MAX.into())?.unwrap_or(1 << 20),
            expire_after: given.count("expire_after", MAX_EXPIRY.into())?.map(|steps| steps as u32),
            max_rows,
            max_bytes,
            evicts: given.choice("when_full", &["evict", "refuse"])?.map_or(has_cap, |how| how == "evict"),
        };
        if let Some((unknown, _)) = settings.iter().find(|(name, _)| !given.known.contains(&name.as_str())) {
            let reason = if unknown.starts_with("init.") { " with this init" } else { "" };
            bail!("it has no setting {unknown:?}{reason}; it has {}", given.known.join(", "));
        }
        Ok(table)
    }

    /// The name of a setting in which it differs from another table's.
    pub fn difference(&self, other: &Self) -> Option<&'static str> {
        let comparisons = [
            ("width", self.width == other.width),
            ("dtype", self.dtype == other.dtype),
            ("init", self.init == other.init),
            ("seed", self.seed == other.seed),
            ("absent", self.is_absent_zero == other.is_absent_zero),
            ("admit_after", self.admit_after == other.admit_after),
            ("max_candidates", self.max_candidates == other.max_candidates),
            ("expire_after", self.expire_after == other.expire_after),
            ("max_rows", self.max_rows == other.max_rows),
            ("max_bytes", self.max_bytes == other.max_bytes),
            ("when_full", self.evicts == other.evicts),
        ];
        comparisons.into_iter().find(|&(_, is_equal)| !is_equal).map(|(name, _)| name)
    }
}

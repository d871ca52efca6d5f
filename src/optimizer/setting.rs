//! One setting of an optimizer or schedule: its names, its default and the values it takes.
//!
//! Every value is held as an `f64`: a flag as 0 or 1, a choice as its position, "none" as NaN.

use crate::base::settings::parse_bool;
use crate::base::{Result, bail, ensure, error};

/// The values that a setting takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Domain {
    Number,
    /// A number, or none.
    Optional,
    /// A number of updates of at least this much. Scripts get one by division, so it may have a fraction.
    Updates(u32),
    /// A whole number of at least this much.
    Integer(u32),
    Boolean,
    Choice(&'static [&'static str]),
}

/// The description of a setting.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    /// The name that callers use, which is the argument's name in MXNet's Python.
    pub name: &'static str,
    /// The attribute that holds it in a pickle.
    pub attribute: &'static str,
    pub domain: Domain,
    pub default: f64,
}

pub const fn number(name: &'static str, default: f64) -> Setting {
    Setting { name, attribute: name, domain: Domain::Number, default }
}

pub const fn optional(name: &'static str) -> Setting {
    Setting { domain: Domain::Optional, ..number(name, f64::NAN) }
}

pub const fn updates(name: &'static str, default: u32, least: u32) -> Setting {
    Setting { domain: Domain::Updates(least), ..number(name, default as f64) }
}

pub const fn count(name: &'static str, default: u32, least: u32) -> Setting {
    Setting { domain: Domain::Integer(least), ..number(name, default as f64) }
}

pub const fn flag(name: &'static str, default: bool) -> Setting {
    Setting { domain: Domain::Boolean, ..number(name, default as u8 as f64) }
}

/// The first choice is the default.
pub const fn choice(name: &'static str, choices: &'static [&'static str]) -> Setting {
    Setting { domain: Domain::Choice(choices), ..number(name, 0.0) }
}

impl Setting {
    /// This setting, stored in pickles under another name.
    pub const fn pickled_as(self, attribute: &'static str) -> Self {
        Self { attribute, ..self }
    }

    /// Reads a value that a caller wrote.
    pub fn parse(&self, text: &str) -> Result<f64> {
        let value = match self.domain {
            Domain::Optional if text.eq_ignore_ascii_case("none") => return Ok(f64::NAN),
            Domain::Boolean => parse_bool(text).map(f64::from),
            Domain::Choice(choices) => choices.iter().position(|&choice| choice == text).map(|at| at as f64),
            _ => text.trim().parse().ok(),
        };
        value
            .and_then(|value| self.check(value).ok())
            .ok_or_else(|| self.invalid_value(format_args!("{text:?}")))
    }

    /// Passes a number that this setting can take.
    pub fn check(&self, value: f64) -> Result<f64> {
        let allowed = match self.domain {
            Domain::Integer(least) => value.fract() == 0.0 && value >= f64::from(least),
            Domain::Updates(least) => value.is_finite() && value >= f64::from(least),
            Domain::Optional => !value.is_nan(),
            _ => value.is_finite(),
        };
        if allowed { Ok(value) } else { Err(self.invalid_value(value)) }
    }

    /// The error for a value that this setting cannot take.
    pub fn invalid_value(&self, value: impl std::fmt::Display) -> crate::base::Error {
        let expected = match self.domain {
            Domain::Number => "a finite number".to_owned(),
            Domain::Optional => "a number or None".to_owned(),
            Domain::Updates(least) => format!("a number of at least {least}"),
            Domain::Integer(least) => format!("a whole number of at least {least}"),
            Domain::Boolean => "true or false".to_owned(),
            Domain::Choice(choices) => format!("one of {}", choices.join(", ")),
        };
        error!("the setting {} is {value}; expected {expected}", self.name)
    }
}

/// A value for each setting of a table.
#[derive(Clone, Debug)]
pub struct SettingValues {
    pub table: &'static [Setting],
    pub values: Vec<f64>,
}

impl SettingValues {
    pub fn defaults(table: &'static [Setting]) -> Self {
        Self { table, values: table.iter().map(|setting| setting.default).collect() }
    }

    pub fn get(&self, name: &str) -> Option<f64> {
        self.table.iter().position(|setting| setting.name == name).map(|at| self.values[at])
    }

    /// The first `N` values, in the table's order.
    pub fn first<const N: usize>(&self) -> [f64; N] {
        std::array::from_fn(|at| self.values[at])
    }

    /// Sets `name` from text. Returns whether the table has that name.
    pub fn set(&mut self, name: &str, text: &str) -> Result<bool> {
        let Some(at) = self.table.iter().position(|setting| setting.name == name) else { return Ok(false) };
        self.values[at] = self.table[at].parse(text)?;
        Ok(true)
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.table.iter().map(|setting| setting.name)
    }
}

/// The entry of `table` whose name is `wanted` in any letter case, or an error that lists them.
pub fn lookup<T: Copy>(what: &str, wanted: &str, table: &[T], name: fn(T) -> &'static str) -> Result<T> {
    ensure!(!wanted.is_empty(), "the {what} has no name");
    if let Some(&found) = table.iter().find(|&&entry| name(entry).eq_ignore_ascii_case(wanted)) {
        return Ok(found);
    }
    let known: Vec<_> = table.iter().map(|&entry| name(entry).to_ascii_lowercase()).collect();
    bail!("unknown {what} {wanted:?}; expected one of {}", known.join(", "))
}

//! How a checkpoint differs from the store that is to load it.

use serde::Serialize;

use crate::base::{Error, Result};

/// The names of the keys and tables that cannot be loaded.
#[derive(Default, Serialize)]
pub struct Differences {
    missing: Vec<String>,
    unexpected: Vec<String>,
    mismatched: Vec<String>,
    /// Each in words.
    #[serde(skip)]
    reasons: Vec<String>,
}

impl Differences {
    /// `kind` is `key` or `table`.
    pub fn add_missing(&mut self, kind: &str, name: &str) {
        self.missing.push(name.to_owned());
        self.reasons.push(format!("it lacks the {kind} {name:?}"));
    }

    pub fn add_unexpected(&mut self, kind: &str, name: &str) {
        self.unexpected.push(name.to_owned());
        self.reasons.push(format!("it has the {kind} {name:?}, which this store has not initialised"));
    }

    pub fn add_mismatched(&mut self, name: &str, reason: String) {
        self.mismatched.push(name.to_owned());
        self.reasons.push(reason);
    }

    pub fn check_none(&self) -> Result<()> {
        const SHOWN: usize = 5;
        if self.reasons.is_empty() {
            return Ok(());
        }
        let shown = self.reasons[..self.reasons.len().min(SHOWN)].join("; ");
        let more = self.reasons.len().checked_sub(SHOWN + 1).map(|more| format!("; and {} more", more + 1));
        Err(Error::new(format_args!(
            "{shown}{}. A partial load takes what fits: strict=False, or KVSCOPE_LOAD_PARTIAL",
            more.unwrap_or_default()
        )))
    }
}

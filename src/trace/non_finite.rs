//! What `KVSCOPE_CHECK_FINITE` finds. A worker or a server makes it, its node logs it, and a trace's
//! description carries it to the report.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A worker's first push, or its first pull, that held NaN or infinity.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct NonFinite {
    pub node: String,
    /// A worker that pulls such values before it pushes any has only passed them on.
    pub pulled: bool,
    pub key: String,
    pub round: u64,
    /// `NaN` or `infinity`.
    pub value: String,
    /// When it was found, by the wall clock of the node that found it.
    pub unix_us: u64,
}

impl fmt::Display for NonFinite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { node, key, round, value, .. } = self;
        let verb = if self.pulled { "pulled" } else { "pushed" };
        write!(f, "{node} {verb} {value} in round {round} of key {key:?}")
    }
}

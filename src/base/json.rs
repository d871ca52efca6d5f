//! JSON for the small messages whose form matters more than their speed.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::{Error, Result};
use super::limits::ensure_memory;

/// For types that always have a JSON form.
pub fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("its maps have numbers or text as keys")
}

pub fn read_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    ensure_memory(16 * bytes.len())?;
    serde_json::from_slice(bytes).map_err(Error::new)
}

//! A message in ps-lite's terms: a header, and for data the frames of keys, values and lengths.

use smallvec::SmallVec;

use super::header::Header;
use crate::transfer::Source;

/// The keys frame. Only row-sparse requests have more than two.
pub type Keys = SmallVec<[u64; 2]>;

#[derive(Debug, Default)]
pub struct Packet {
    pub header: Header,
    pub frames: Option<Frames>,
}

#[derive(Debug, Default)]
pub struct Frames {
    pub keys: Keys,
    pub values: Source,
    /// Only stock nodes need these, and a pull request has none.
    pub lens: Option<Vec<i32>>,
}

impl From<Header> for Packet {
    fn from(header: Header) -> Self {
        Self { header, frames: None }
    }
}

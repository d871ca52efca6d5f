//! ps-lite's numbers for a request's type, for a key on a server, and for a message that may come twice.

use super::header::{ControlKind, Header};
use crate::base::{Result, error};
use crate::protocol::NodeId;
use crate::tensor::DType;

/// How a request's values are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueForm {
    Dense = 0,
    Rows = 1,
    TwoBit = 2,
    /// A request for growing tables, which has no key. Only kvscope nodes know it.
    Tables = 3,
}

/// What the `head` of a data request says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    pub form: ValueForm,
    pub dtype: DType,
}

impl Head {
    /// The two numbers in one, by Cantor's pairing.
    pub fn code(self) -> i32 {
        let sum = self.form as i32 + self.dtype.code();
        sum * (sum + 1) / 2 + self.dtype.code()
    }

    pub fn from_code(code: i32) -> Result<Self> {
        let known = (0..1 << 10).contains(&code).then(|| {
            let sum = ((8 * code + 1).isqrt() - 1) / 2;
            let dtype = code - sum * (sum + 1) / 2;
            let form = *[ValueForm::Dense, ValueForm::Rows, ValueForm::TwoBit, ValueForm::Tables]
                .get((sum - dtype) as usize)?;
            Some(Self { form, dtype: DType::from_code(dtype).ok()? })
        });
        known.flatten().ok_or_else(|| error!("unknown request type {code}"))
    }
}

/// The numbers by which keys and rows go on the wire. Each server owns an equal range of the 64-bit numbers.
#[derive(Clone, Copy, Debug)]
pub struct Addressing {
    range: u64,
}

impl Addressing {
    pub fn new(servers: u32) -> Self {
        Self { range: u64::MAX / u64::from(servers.max(1)) }
    }

    pub(super) fn encode(self, server: u32, number: u64) -> u64 {
        (self.range * u64::from(server)).wrapping_add(number)
    }

    pub(super) fn split(self, wire_key: u64) -> (u32, u64) {
        ((wire_key / self.range) as u32, wire_key % self.range)
    }

    /// The server and the key that `wire_key` stands for.
    pub(super) fn decode(self, wire_key: u64) -> Result<(u32, u32)> {
        let (server, number) = self.split(wire_key);
        i32::try_from(number).map(|number| (server, number as u32)).map_err(|_| {
            error!(
                "the wire key {wire_key} belongs to another server; do all nodes agree on DMLC_NUM_SERVER?"
            )
        })
    }
}

/// What a stock node knows one of its messages by, under `PS_RESEND`, apart from its two ends.
#[derive(Clone, Copy, Debug)]
pub struct Signature(u64);

impl Signature {
    /// Some messages are never repeated, and have none.
    pub(super) fn of(header: &Header) -> Option<Self> {
        let kind = header.control.as_ref().map(|control| control.kind());
        let id = header.id.filter(|_| !matches!(kind, Some(ControlKind::Ack | ControlKind::AddNode)))?;
        let app = header.app.map_or(u16::MAX, |app| app as u16);
        Some(Self(u64::from(app) << 48 | u64::from((id as u32) << 1) | u64::from(header.request)))
    }

    /// The number that acknowledges the message.
    pub fn between(self, from: NodeId, to: NodeId) -> u64 {
        self.0 | u64::from(from.number() as u8) << 40 | u64::from(to.number() as u8) << 32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heads_match_those_seen_from_stock_workers() {
        use {DType::*, ValueForm::*};
        for (code, form, dtype) in [
            (0, Dense, F32),
            (2, Dense, F64),
            (5, Dense, F16),
            (1, Rows, F32),
            (8, Rows, F16),
            (3, TwoBit, F32),
        ] {
            assert_eq!(Head::from_code(code), Ok(Head { form, dtype }));
        }
        assert!(Head::from_code(10).is_err());
    }
}

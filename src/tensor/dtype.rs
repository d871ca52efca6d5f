//! Element types, numbered as in MXNet.

use std::fmt;

use crate::base::{Result, error};

/// The type of an array's elements. Its number is the C API's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Deserialize, serde::Serialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the names say it all")]
pub enum DType {
    F32 = 0,
    F64 = 1,
    F16 = 2,
    U8 = 3,
    I32 = 4,
    I8 = 5,
    I64 = 6,
    Bool = 7,
    BF16 = 12,
}

impl DType {
    /// Every type.
    pub(crate) const ALL: [DType; 9] = {
        use DType::*;
        [F32, F64, F16, U8, I32, I8, I64, Bool, BF16]
    };

    /// The type that the C API and the wire call `code`.
    pub(crate) fn from_code(code: i32) -> Result<Self> {
        let known = Self::ALL.into_iter().find(|dtype| dtype.code() == code);
        known.ok_or_else(|| error!("unknown dtype {code}; expected 0 to 7, or 12"))
    }

    /// The number that the C API and the wire use.
    pub(crate) fn code(self) -> i32 {
        self as i32
    }

    /// Bytes per element.
    pub(crate) fn size(self) -> usize {
        match self {
            DType::U8 | DType::I8 | DType::Bool => 1,
            DType::F16 | DType::BF16 => 2,
            DType::F32 | DType::I32 => 4,
            DType::F64 | DType::I64 => 8,
        }
    }

    /// Whether an optimizer can update values of this type.
    pub(crate) fn is_float(self) -> bool {
        matches!(self, DType::F32 | DType::F64) || self.is_half()
    }

    /// Whether this is one of the 16-bit float types.
    pub(crate) fn is_half(self) -> bool {
        matches!(self, DType::F16 | DType::BF16)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            DType::F32 => "float32",
            DType::F64 => "float64",
            DType::F16 => "float16",
            DType::U8 => "uint8",
            DType::I32 => "int32",
            DType::I8 => "int8",
            DType::I64 => "int64",
            DType::Bool => "bool",
            DType::BF16 => "bfloat16",
        })
    }
}

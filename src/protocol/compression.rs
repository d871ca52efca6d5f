//! Two-bit gradient compression, bit for bit as MXNet's.
//!
//! Each element becomes `11` (plus the threshold), `10` (minus it) or `00`, four to a byte with the
//! first in the top bits. What the rounding loses stays in a residual for the next push.

use crate::base::{Result, ensure, error};
use crate::tensor::kernels::vectorized;

/// Compressed values are padded to whole 32-bit words.
pub const ELEMENTS_PER_WORD: usize = 16;

/// The size of `elements` elements, compressed.
pub fn compressed_len(elements: usize) -> usize {
    elements.div_ceil(ELEMENTS_PER_WORD) * 4
}

/// The compression of one store.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TwoBit {
    threshold: f32,
}

impl TwoBit {
    fn new(threshold: &str) -> Result<Self> {
        let parsed = threshold.trim().parse().ok().filter(|&t: &f32| t > 0.0 && t.is_finite());
        Ok(Self {
            threshold: parsed
                .ok_or_else(|| error!("the threshold is {threshold:?}; expected a number above 0"))?,
        })
    }

    /// Reads a caller's `type` and `threshold`.
    pub fn from_settings(settings: &[(String, String)]) -> Result<Self> {
        let (mut kind, mut threshold) = (None, "0.5");
        for (name, value) in settings {
            match name.as_str() {
                "type" => kind = Some(value),
                "threshold" => threshold = value,
                _ => log::warn!(
                    "ignoring the compression setting {name:?}; only type and threshold have an effect"
                ),
            }
        }
        let kind = kind.ok_or_else(|| error!("gradient compression needs a type, which must be 2bit"))?;
        ensure!(kind == "2bit", "unknown compression type {kind:?}; expected 2bit");
        let compression = Self::new(threshold)?;
        Self::from_body(&compression.body())
            .map_err(|_| error!("the threshold {threshold} is 0 to six decimals"))?;
        Ok(compression)
    }

    /// The body of the command that tells servers. They see the threshold to six decimals.
    pub fn body(self) -> String {
        format!("1,{:.6}", self.threshold)
    }

    pub fn from_body(body: &str) -> Result<Self> {
        Self::new(body.strip_prefix("1,").ok_or_else(|| error!("unknown gradient compression {body:?}"))?)
    }

    /// Adds `gradient` to `residual`, and moves what it can from there into `packed`.
    pub fn compress(self, gradient: &[f32], residual: &mut [f32], packed: &mut [u8]) {
        let code = |(gradient, residual): (&f32, &mut f32)| {
            let sum = *residual + gradient;
            let (up, down) = (sum >= self.threshold, sum <= -self.threshold);
            *residual = sum
                - if up {
                    self.threshold
                } else if down {
                    -self.threshold
                } else {
                    0.0
                };
            u8::from(up | down) << 1 | u8::from(up)
        };
        vectorized(
            #[inline(always)]
            || {
                for ((gradient, residual), packed) in
                    gradient.chunks(256).zip(residual.chunks_mut(256)).zip(packed.chunks_mut(64))
                {
                    let mut codes = [0u8; 256];
                    codes
                        .iter_mut()
                        .zip(gradient.iter().zip(residual))
                        .for_each(|(slot, pair)| *slot = code(pair));
                    for (byte, [a, b, c, d]) in packed.iter_mut().zip(codes.as_chunks().0) {
                        *byte = a << 6 | b << 4 | c << 2 | d;
                    }
                }
            },
        );
    }

    /// Fills `gradient` from `packed`.
    pub fn expand(self, packed: &[u8], gradient: &mut [f32]) {
        let levels = [0.0, 0.0, -self.threshold, self.threshold];
        for (four, byte) in gradient.chunks_mut(4).zip(packed) {
            four.iter_mut()
                .zip([6, 4, 2, 0])
                .for_each(|(value, shift)| *value = levels[usize::from(byte >> shift & 3)]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packs_as_seen_on_the_wire_and_keeps_the_rest() {
        let compression = TwoBit { threshold: 0.5 };
        let (mut residual, mut packed, mut expanded) = ([0.0; 9], [0xff; 4], [9.0; 9]);
        compression.compress(
            &[0.5, -2.0, 0.25, 0.0, -0.5, -0.25, 0.0, 0.75, 0.0],
            &mut residual,
            &mut packed,
        );
        assert_eq!(packed, [0xe0, 0x83, 0, 0]);
        assert_eq!(residual, [0.0, -1.5, 0.25, 0.0, 0.0, -0.25, 0.0, 0.25, 0.0]);
        compression.expand(&packed, &mut expanded);
        assert_eq!(expanded, [0.5, -0.5, 0.0, 0.0, -0.5, 0.0, 0.0, 0.5, 0.0]);
    }
}

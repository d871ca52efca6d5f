//! How a row's values and its optimizer's state lie together, in 32-bit words.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};

use super::hash::Random;
use crate::optimizer::RowState;
use crate::tensor::DType;
use crate::tensor::kernels::{narrow, widen};

/// The values come first, padded to a whole word. Each array of state follows, in `f32`.
#[derive(Clone, Copy, PartialEq)]
pub struct RecordLayout {
    pub width: usize,
    pub dtype: DType,
    pub state: RowState,
}

impl RecordLayout {
    #[inline(always)]
    pub fn value_words(self) -> usize {
        (self.width * self.dtype.size()).div_ceil(4)
    }

    #[inline(always)]
    pub fn words(self) -> usize {
        self.value_words() + self.state.arrays * self.state.width
    }

    /// Where an array of state lies.
    #[inline(always)]
    pub fn state_words(self, array: usize) -> Range<usize> {
        let start = self.value_words() + array * self.state.width;
        start..start + self.state.width
    }

    #[inline(always)]
    pub fn read_values(self, record: &[u32], values: &mut [f32]) {
        match self.dtype {
            DType::F32 => values.copy_from_slice(cast_slice(&record[..self.width])),
            half => widen(half, values, &cast_slice(record)[..2 * self.width]),
        }
    }

    /// Rounds to the nearest.
    #[inline(always)]
    pub fn write_values(self, record: &mut [u32], values: &[f32]) {
        match self.dtype {
            DType::F32 => record[..self.width].copy_from_slice(cast_slice(values)),
            half => narrow(half, &mut cast_slice_mut(record)[..2 * self.width], values),
        }
    }

    /// Rounds up or down at random, so that updates too small for 16 bits still add up on average.
    pub fn write_values_at_random(self, record: &mut [u32], values: &[f32], mut random: Random) {
        let round = if self.dtype == DType::F16 { round_to_f16 } else { round_to_bf16 };
        for (halves, values) in cast_slice_mut::<_, u16>(record).chunks_mut(2).zip(values.chunks(2)) {
            for ((half, &value), chance) in halves.iter_mut().zip(values).zip(random.fractions()) {
                *half = round(value, chance);
            }
        }
    }
}

fn round_to_f16(value: f32, chance: f32) -> u16 {
    round_at_random(value, chance, f16::from_f32(value).to_bits(), |bits| f16::from_bits(bits).to_f32())
}

fn round_to_bf16(value: f32, chance: f32) -> u16 {
    round_at_random(value, chance, bf16::from_f32(value).to_bits(), |bits| bf16::from_bits(bits).to_f32())
}

/// Takes the neighbour on the value's other side as often as the value is near to it.
#[inline]
fn round_at_random(value: f32, chance: f32, nearest: u16, widen: impl Fn(u16) -> f32) -> u16 {
    let near = widen(nearest);
    if near == value || !near.is_finite() {
        return nearest;
    }
    // Below the sign, a float's bits count up with its size.
    let other = if near.abs() < value.abs() { nearest + 1 } else { nearest - 1 };
    if chance < (value - near) / (widen(other) - near) { other } else { nearest }
}

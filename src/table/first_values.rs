//! A row's first value, which depends only on its table's seed and its id.
//!
//! It takes no function from the system's library, so every server gets the same bits, and in vectors.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, PI};

use super::hash::Random;
use crate::tensor::kernels::vectorized;

/// So many pairs of values are made at once.
const LANES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Distribution {
    Constant(f32),
    Uniform { low: f32, high: f32 },
    Normal { mean: f32, deviation: f32 },
}

impl Distribution {
    pub fn fill(self, seed: u64, id: u64, row: &mut [f32]) {
        let random = Random::new(seed, id);
        match self {
            Self::Constant(value) => row.fill(value),
            Self::Uniform { low, high } => fill_pairs(random, row, |first, second| {
                [low + first * (high - low), low + second * (high - low)]
            }),
            // Box and Muller's method.
            Self::Normal { mean, deviation } => fill_pairs(
                random,
                row,
                #[inline(always)]
                |first, second| {
                    let radius = deviation * (-2.0 * logarithm(1.0 - first)).sqrt();
                    let (x, y) = on_circle(second);
                    [mean + radius * x, mean + radius * y]
                },
            ),
        }
    }
}

/// `shape` makes two values of two fractions.
fn fill_pairs(mut random: Random, row: &mut [f32], shape: impl Fn(f32, f32) -> [f32; 2]) {
    vectorized(
        #[inline(always)]
        || {
            for block in row.chunks_mut(2 * LANES) {
                let mut fractions = [[0.0; 2]; LANES];
                for pair in &mut fractions {
                    *pair = random.fractions();
                }
                let mut values = [[0.0; LANES]; 2];
                for lane in 0..LANES {
                    [values[0][lane], values[1][lane]] = shape(fractions[lane][0], fractions[lane][1]);
                }
                block.copy_from_slice(&values.as_flattened()[..block.len()]);
            }
        },
    );
}

/// The polynomial with these coefficients, from the highest down.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    coefficients.into_iter().fold(0.0, |sum, coefficient| sum * x + coefficient)
}

/// The natural logarithm of a positive number, by the series of artanh for a mantissa near 1.
#[inline(always)]
fn logarithm(x: f32) -> f32 {
    let exponent = (x.to_bits() as i32 - FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let mantissa = f32::from_bits((x.to_bits() as i32 - (exponent << 23)) as u32);
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    exponent as f32 * LN_2 + ratio * polynomial(ratio * ratio, [2.0 / 9.0, 2.0 / 7.0, 0.4, 2.0 / 3.0, 2.0])
}

/// The point at a fraction of the way round the unit circle, by Taylor's series for half its angle.
#[inline(always)]
fn on_circle(fraction: f32) -> (f32, f32) {
    let half = (fraction - 0.5) * PI;
    let square = -half * half;
    let sine = half
        * polynomial(square, [1.0 / 39916800.0, 1.0 / 362880.0, 1.0 / 5040.0, 1.0 / 120.0, 1.0 / 6.0, 1.0]);
    let cosine = polynomial(square, [1.0 / 3628800.0, 1.0 / 40320.0, 1.0 / 720.0, 1.0 / 24.0, 0.5, 1.0]);
    (cosine * cosine - sine * sine, 2.0 * sine * cosine)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_series_agree_with_the_systems_functions() {
        for fraction in (0..1 << 24).step_by(4099).chain([(1 << 24) - 1]).map(|n| n as f32 / (1 << 24) as f32)
        {
            let (ours, exact) = (logarithm(1.0 - fraction), (1.0 - fraction).ln());
            assert!(ours <= 0.0 && (ours - exact).abs() <= -1e-6 * exact, "{fraction}");
            let ((x, y), angle) = (on_circle(fraction), (fraction - 0.5) * 2.0 * PI);
            assert!((x - angle.cos()).hypot(y - angle.sin()) < 2e-6, "{fraction}");
        }
    }
}

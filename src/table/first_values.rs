//! A row's first value, which depends only on its table's seed and its id.

use super::hash::Random;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Distribution {
    Constant(f32),
    Uniform { low: f32, high: f32 },
    Normal { mean: f32, deviation: f32 },
}

impl Distribution {
    pub fn fill(self, seed: u64, id: u64, row: &mut [f32]) {
        match self {
            Self::Constant(value) => row.fill(value),
            Self::Uniform { low, high } => {
                fill_pairs(Random::new(seed, id), row, |pair| pair.map(|part| low + part * (high - low)))
            }
            // Box and Muller's method.
            Self::Normal { mean, deviation } => fill_pairs(Random::new(seed, id), row, |[first, second]| {
                let radius = deviation * (-2.0 * (1.0 - first).ln()).sqrt();
                let (sine, cosine) = (std::f32::consts::TAU * second).sin_cos();
                [mean + radius * cosine, mean + radius * sine]
            }),
        }
    }
}

fn fill_pairs(mut random: Random, row: &mut [f32], shape: impl Fn([f32; 2]) -> [f32; 2]) {
    for pair in row.chunks_mut(2) {
        pair.iter_mut().zip(shape(random.fractions())).for_each(|(place, value)| *place = value);
    }
}

//! Arithmetic on single rows, which are too short for the loops and the calls that the compiler would make.

use crate::tensor::kernels::vectorized;

/// How many rows ahead of its work a pass over scattered rows fetches them.
pub const ROWS_AHEAD: usize = 16;

/// Runs `work` with wide vectors, and with a usual width as a constant. Mark the closure `#[inline(always)]`.
#[inline(always)]
pub fn with_width<R>(width: usize, mut work: impl FnMut(usize) -> R) -> R {
    vectorized(
        #[inline(always)]
        || match width {
            16 => work(16),
            32 => work(32),
            _ => work(width),
        },
    )
}

#[inline(always)]
pub fn copy<T: Copy>(to: &mut [T], from: &[T]) {
    match to.len() {
        1 => to[0] = from[0],
        _ => to.copy_from_slice(from),
    }
}

#[inline(always)]
pub fn add_scaled(sum: &mut [f32], term: &[f32], factor: f32) {
    let ((sums, last_sums), (terms, last_terms)) = (sum.as_chunks_mut::<8>(), term.as_chunks::<8>());
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum = std::array::from_fn(|lane| sum[lane] + factor * term[lane]);
    }
    last_sums.iter_mut().zip(last_terms).for_each(|(sum, term)| *sum += factor * term);
}

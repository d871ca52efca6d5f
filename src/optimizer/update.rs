//! What a rule's kernel works with: the numbers of one step, and one fused pass over the data.

use bytemuck::{Pod, cast_slice_mut};
use num_traits::Float;

use super::setting::SettingValues;
use crate::base::{Buffer, Result};
use crate::tensor::kernels::{PREFETCHED_ROWS, prefetch, vectorized};

/// The types that kernels compute in.
pub trait Real: Float + Pod + Into<f64> {
    /// The nearest value to `value`.
    fn of(value: f64) -> Self;

    /// This value, limited to `-bound..=bound`. NaN stays NaN.
    #[inline(always)]
    fn clipped(self, bound: Self) -> Self {
        let capped = if self > bound { bound } else { self };
        if capped < -bound { -bound } else { capped }
    }

    /// -1, 0 or 1.
    #[inline(always)]
    fn sign(self) -> Self {
        let indicator = |holds| if holds { Self::one() } else { Self::zero() };
        indicator(self > Self::zero()) - indicator(self < Self::zero())
    }
}

impl Real for f32 {
    fn of(value: f64) -> Self {
        value as f32
    }
}

impl Real for f64 {
    fn of(value: f64) -> Self {
        value
    }
}

/// The numbers for one update of one key.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub name: &'a str,
    pub shard: u32,
    /// The learning rate, after the schedule and the key's multiplier.
    pub rate: f64,
    /// The weight decay, after the key's multiplier.
    pub decay: f64,
    pub rescale: f64,
    /// The bound on each gradient element; infinite without clipping.
    pub clip: f64,
    /// The key's update count, this one included.
    pub count: f64,
    /// The same, without the updates that the settings say came before.
    pub count_since_start: f64,
    /// Whether the gradient came as rows, even if it has since been made dense.
    pub sparse: bool,
    /// What the rule's `carry` returned.
    pub carried: f64,
    /// The rule's own settings.
    pub settings: &'a SettingValues,
}

impl Step<'_> {
    /// Rescales and clips a gradient element.
    pub fn gradient<T: Real>(&self) -> impl Fn(T) -> T + Copy + use<T> {
        let [rescale, clip] = [self.rescale, self.clip].map(T::of);
        move |g| (g * rescale).clipped(clip)
    }

    /// Rescales a gradient element, adds its weight's decay, and then clips.
    pub fn decayed_gradient<T: Real>(&self) -> impl Fn(T, T) -> T + Copy + use<T> {
        let [rescale, decay, clip] = [self.rescale, self.decay, self.clip].map(T::of);
        move |g, w| (g * rescale + w * decay).clipped(clip)
    }
}

/// A value as MXNet's operators hold it. Their settings are `f32`, and `1 - 0.999f32` is far
/// enough from `0.001` to show in the weights.
pub fn round_to_f32(value: f64) -> f64 {
    f64::from(value as f32)
}

/// One key's weights, gradient and optimizer state.
pub struct Update<'a, T> {
    pub weights: &'a mut [T],
    /// The element that a dense `gradient` starts at. Only elementwise rules see any but 0.
    pub first: usize,
    pub gradient: &'a [T],
    /// The rows that `gradient` holds, if not all of them.
    pub rows: Option<&'a [i64]>,
    /// Elements per row.
    pub width: usize,
    pub slots: &'a mut Vec<Buffer>,
}

impl<T: Real> Update<'_, T> {
    /// Makes sure of `count` state arrays of `len` elements. New ones are zero.
    pub fn reserve(&mut self, count: usize, len: usize) -> Result<()> {
        self.slots.reserve_exact(count.saturating_sub(self.slots.len()));
        while self.slots.len() < count {
            self.slots.push(Buffer::zeroed(len * size_of::<T>())?);
        }
        Ok(())
    }

    /// Calls `rule(weight, gradient, state)` on every element that has a gradient, in one pass.
    /// The state is that element of the first `N` state arrays.
    #[inline(always)]
    pub fn each<const N: usize>(&mut self, mut rule: impl FnMut(&mut T, T, &mut [T; N])) -> Result<()> {
        self.reserve(N, self.weights.len())?;
        let mut slots = self.slots.iter_mut();
        let mut state: [&mut [T]; N] =
            std::array::from_fn(|_| slots.next().map(|slot| cast_slice_mut(slot)).unwrap_or_default());
        let (rows, width) = self.rows.map_or((&[0][..], self.gradient.len()), |rows| (rows, self.width));
        let (weights, first, gradient) = (&mut *self.weights, self.first, self.gradient);
        vectorized(
            #[inline(always)]
            move || {
                for (at, (&row, gradient)) in rows.iter().zip(gradient.chunks_exact(width.max(1))).enumerate()
                {
                    if let Some(&later) = rows.get(at + PREFETCHED_ROWS) {
                        let span = later as usize * width..(later as usize + 1) * width;
                        state.iter().for_each(|slot| prefetch(&slot[span.clone()]));
                        prefetch(&weights[span]);
                    }
                    let start = first + row as usize * width;
                    let span = start..start + gradient.len();
                    let state = state.each_mut().map(|slot| &mut slot[span.clone()]);
                    for_each_block(&mut weights[span], gradient, state, &mut rule);
                }
            },
        );
        Ok(())
    }
}

/// Works in blocks held in locals, which the compiler can see do not overlap and so vectorizes.
#[inline(always)]
fn for_each_block<T: Real, const N: usize>(
    weights: &mut [T],
    gradient: &[T],
    mut state: [&mut [T]; N],
    rule: &mut impl FnMut(&mut T, T, &mut [T; N]),
) {
    const LANES: usize = 16;
    let whole = weights.len() / LANES * LANES;
    for at in (0..whole).step_by(LANES) {
        let load = |values: &[T]| -> [T; LANES] { std::array::from_fn(|lane| values[at..at + LANES][lane]) };
        let (mut w, g) = (load(weights), load(gradient));
        let mut s: [[T; LANES]; N] = std::array::from_fn(|slot| load(state[slot]));
        for lane in 0..LANES {
            let mut element = std::array::from_fn(|slot| s[slot][lane]);
            rule(&mut w[lane], g[lane], &mut element);
            (0..N).for_each(|slot| s[slot][lane] = element[slot]);
        }
        weights[at..at + LANES].copy_from_slice(&w);
        (0..N).for_each(|slot| state[slot][at..at + LANES].copy_from_slice(&s[slot]));
    }
    for at in whole..weights.len() {
        let mut element = std::array::from_fn(|slot| state[slot][at]);
        rule(&mut weights[at], gradient[at], &mut element);
        state.iter_mut().zip(element).for_each(|(slot, value)| slot[at] = value);
    }
}

/// The sum of the squares of `values`.
pub fn sum_of_squares<T: Real>(values: &[T]) -> f64 {
    vectorized(
        #[inline(always)]
        || {
            let square = |&value: &T| value.into() * value.into();
            let (blocks, rest) = values.as_chunks::<16>();
            let mut sums = [0f64; 16];
            for block in blocks {
                sums.iter_mut().zip(block).for_each(|(sum, value)| *sum += square(value));
            }
            sums.into_iter().chain(rest.iter().map(square)).sum()
        },
    )
}

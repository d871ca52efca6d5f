//! Vector kernels over raw elements. The instruction set is chosen at run time.
//!
//! Slices must be aligned for their element type and hold equally many elements.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use multiversion::multiversion;

use super::DType;

/// Elements converted at a time: enough to fill vectors, few enough to stay in the first cache.
const BLOCK: usize = 1024;

/// Runs `work` compiled for the widest vectors that this processor has.
///
/// Only code inlined into `work` benefits, so mark the closure `#[inline(always)]`. NEON needs no
/// entry, because every 64-bit Arm target has it.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2+fma"))]
pub fn vectorized<R, F: FnOnce() -> R>(work: F) -> R {
    work()
}

fn combine<T: Pod>(sum: &mut [u8], part: &[u8], add: impl Fn(T, T) -> T) {
    let (sum, part): (&mut [T], &[T]) = (cast_slice_mut(sum), cast_slice(part));
    vectorized(
        #[inline(always)]
        || sum.iter_mut().zip(part).for_each(|(sum, &part)| *sum = add(*sum, part)),
    );
}

/// Divides floats by a count. Other types stay as they are.
pub fn divide(dtype: DType, values: &mut [u8], count: u32) {
    fn map<T: Pod>(values: &mut [u8], change: impl Fn(T) -> T) {
        vectorized(
            #[inline(always)]
            || cast_slice_mut::<_, T>(values).iter_mut().for_each(|value| *value = change(*value)),
        );
    }
    let divisor = count as f32;
    match dtype {
        _ if count <= 1 || values.is_empty() => {}
        DType::F32 => map(values, |value: f32| value / divisor),
        DType::F64 => map(values, |value: f64| value / f64::from(count)),
        DType::F16 => map(values, |value: f16| f16::from_f32(value.to_f32() / divisor)),
        DType::BF16 => map(values, |value: bf16| bf16::from_f32(value.to_f32() / divisor)),
        _ => {}
    }
}

/// Adds `part` to `sum`, element by element. Integers wrap, and booleans are or-ed.
pub fn add(dtype: DType, sum: &mut [u8], part: &[u8]) {
    debug_assert_eq!(sum.len(), part.len());
    match dtype {
        DType::F32 => combine(sum, part, |a: f32, b| a + b),
        DType::F64 => combine(sum, part, |a: f64, b| a + b),
        DType::U8 | DType::I8 => combine(sum, part, u8::wrapping_add),
        DType::I32 => combine(sum, part, i32::wrapping_add),
        DType::I64 => combine(sum, part, i64::wrapping_add),
        DType::Bool => combine(sum, part, |a: u8, b| u8::from(a | b != 0)),
        DType::F16 | DType::BF16 => {
            let mut wide = [0f32; BLOCK];
            for (sum, part) in sum.chunks_mut(2 * BLOCK).zip(part.chunks(2 * BLOCK)) {
                let wide = &mut wide[..sum.len() / 2];
                widen(dtype, wide, sum);
                add_widened(dtype, wide, part);
                narrow(dtype, sum, wide);
            }
        }
    }
}

/// Makes `sum` the sum of `first` and `second`. Reading both in one pass keeps more of memory busy.
pub fn add_into(dtype: DType, sum: &mut [u8], first: &[u8], second: &[u8]) {
    if dtype != DType::F32 {
        sum.copy_from_slice(first);
        return add(dtype, sum, second);
    }
    let (sum, [first, second]): (&mut [f32], [&[f32]; 2]) =
        (cast_slice_mut(sum), [first, second].map(cast_slice));
    vectorized(
        #[inline(always)]
        || sum.iter_mut().zip(first).zip(second).for_each(|((sum, a), b)| *sum = a + b),
    );
}

/// Copies bytes that will not be read soon, without first fetching what they replace.
pub fn copy_past_cache(to: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};
        if let (Ok(to), Ok(from)) =
            (bytemuck::try_cast_slice_mut::<_, __m128i>(to), bytemuck::try_cast_slice(from))
        {
            // SAFETY: every x86-64 processor has these, the casts checked the alignment, and the fence
            // comes before any other access.
            return unsafe {
                to.iter_mut().zip(from).for_each(|(to, &from)| _mm_stream_si128(to, from));
                _mm_sfence();
            };
        }
    }
    to.copy_from_slice(from);
}

/// How many rows ahead of its work a pass over scattered rows should [`prefetch`].
pub const PREFETCHED_ROWS: usize = 8;

/// Starts to fetch the beginning of `values` into the cache. The processor follows on from there.
#[inline(always)]
pub fn prefetch<T>(values: &[T]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(last) = size_of_val(values).min(512).checked_sub(1) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 processor has it, and it is only a hint about an address inside `values`.
        let fetch = |offset| unsafe { _mm_prefetch::<_MM_HINT_T0>(values.as_ptr().cast::<i8>().add(offset)) };
        (0..last.div_ceil(64)).for_each(|line| fetch(64 * line));
        fetch(last);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = values;
}

/// Adds the 16-bit floats in `part` to `sum` without rounding to 16 bits.
pub fn add_widened(dtype: DType, sum: &mut [f32], part: &[u8]) {
    let mut wide = [0f32; BLOCK];
    for (sum, part) in sum.chunks_mut(BLOCK).zip(part.chunks(2 * BLOCK)) {
        let wide = &mut wide[..sum.len()];
        widen(dtype, wide, part);
        add(DType::F32, cast_slice_mut(sum), cast_slice(wide));
    }
}

/// Converts 16-bit floats to `f32`.
pub fn widen(dtype: DType, wide: &mut [f32], halves: &[u8]) {
    debug_assert!(dtype.is_half());
    match dtype {
        DType::F16 => cast_slice::<_, f16>(halves).convert_to_f32_slice(wide),
        _ => convert(wide, cast_slice(halves), bf16::to_f32),
    }
}

/// Rounds `f32` to the nearest 16-bit floats.
pub fn narrow(dtype: DType, halves: &mut [u8], wide: &[f32]) {
    debug_assert!(dtype.is_half());
    match dtype {
        DType::F16 => cast_slice_mut::<_, f16>(halves).convert_from_f32_slice(wide),
        _ => convert(cast_slice_mut(halves), wide, bf16::from_f32),
    }
}

fn convert<A: Copy, B>(to: &mut [B], from: &[A], convert: impl Fn(A) -> B) {
    vectorized(
        #[inline(always)]
        || to.iter_mut().zip(from).for_each(|(to, &from)| *to = convert(from)),
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum<T: Pod>(dtype: DType, a: &[T], b: &[T]) -> Vec<T> {
        let mut sum = a.to_vec();
        add(dtype, cast_slice_mut(&mut sum), cast_slice(b));
        sum
    }

    #[test]
    fn float_sums_match_scalar_arithmetic_at_every_tail_length() {
        let mut random = fastrand::Rng::with_seed(1);
        for len in (0..70).chain([BLOCK - 1, BLOCK, 2 * BLOCK + 3]) {
            let [a, b] = [(); 2].map(|()| (0..len).map(|_| random.f32() - 0.5).collect::<Vec<_>>());
            macro_rules! check {
                ($dtype:expr, $from:expr) => {
                    let [a, b] = [&a, &b].map(|v| v.iter().copied().map($from).collect::<Vec<_>>());
                    let expected: Vec<_> = a.iter().zip(&b).map(|(a, b)| a + b).collect();
                    assert_eq!(sum($dtype, &a, &b), expected);
                };
            }
            {
                check!(DType::F32, f32::from);
            }
            {
                check!(DType::F64, f64::from);
            }
            {
                check!(DType::F16, f16::from_f32);
            }
            {
                check!(DType::BF16, bf16::from_f32);
            }
        }
    }

    #[test]
    fn integers_wrap_and_booleans_stay_boolean() {
        assert_eq!(sum(DType::I8, &[127i8, -3], &[1, 1]), [-128, -2]);
        assert_eq!(sum(DType::I32, &[i32::MAX, 2], &[1, 3]), [i32::MIN, 5]);
        assert_eq!(sum(DType::I64, &[1i64 << 60], &[1]), [(1 << 60) + 1]);
        assert_eq!(sum(DType::Bool, &[0u8, 1, 1], &[0, 0, 1]), [0, 1, 1]);
    }
}

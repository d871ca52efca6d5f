//! Looks for NaN and infinity among raw elements, for the workers' and the servers' checks.

use std::cmp::Ordering;
use std::ops::BitAnd;

use bytemuck::{Pod, pod_read_unaligned};
use half::{bf16, f16};

use super::DType;
use super::kernels::vectorized;

/// `NaN` if there is one among the elements, or else `infinity` if there is one. They need not be aligned.
pub fn find_non_finite(dtype: DType, elements: &[u8]) -> Option<&'static str> {
    // Without its sign, a float's bits are in the order of its size, and those of a NaN come last.
    let against_infinity = match dtype {
        DType::F32 => largest(elements, u32::MAX >> 1).cmp(&f32::INFINITY.to_bits()),
        DType::F64 => largest(elements, u64::MAX >> 1).cmp(&f64::INFINITY.to_bits()),
        DType::F16 => largest(elements, u16::MAX >> 1).cmp(&f16::INFINITY.to_bits()),
        DType::BF16 => largest(elements, u16::MAX >> 1).cmp(&bf16::INFINITY.to_bits()),
        DType::U8 | DType::I8 | DType::I32 | DType::I64 | DType::Bool => return None,
    };
    match against_infinity {
        Ordering::Less => None,
        Ordering::Equal => Some("infinity"),
        Ordering::Greater => Some("NaN"),
    }
}

fn largest<T: Pod + Ord + BitAnd<Output = T>>(elements: &[u8], mask: T) -> T {
    let masked = |element| pod_read_unaligned::<T>(element) & mask;
    vectorized(
        #[inline(always)]
        || elements.chunks_exact(size_of::<T>()).map(masked).fold(T::zeroed(), T::max),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode(dtype: DType, value: f64) -> Vec<u8> {
        match dtype {
            DType::F32 => (value as f32).to_ne_bytes().into(),
            DType::F16 => f16::from_f64(value).to_ne_bytes().into(),
            DType::BF16 => bf16::from_f64(value).to_ne_bytes().into(),
            _ => value.to_ne_bytes().into(),
        }
    }

    #[test]
    fn one_element_is_found_in_any_place_and_any_float_type() {
        for (dtype, most) in [
            (DType::F32, f32::MAX.into()),
            (DType::F64, f64::MAX),
            (DType::F16, f16::MAX.into()),
            (DType::BF16, bf16::MAX.into()),
        ] {
            for (value, expected) in [
                (-most, None),
                (f64::NEG_INFINITY, Some("infinity")),
                (f64::INFINITY, Some("infinity")),
                (f64::NAN, Some("NaN")),
                (-f64::NAN, Some("NaN")),
            ] {
                for place in [0, 64, 130] {
                    let mut bytes = vec![0];
                    bytes.extend(
                        (0..131).flat_map(|at| encode(dtype, if at == place { value } else { most })),
                    );
                    assert_eq!(find_non_finite(dtype, &bytes[1..]), expected, "{value} as {dtype}");
                }
            }
        }
        assert_eq!(find_non_finite(DType::I32, &f32::NAN.to_ne_bytes()), None);
        assert_eq!(find_non_finite(DType::F32, &[]), None);
    }
}

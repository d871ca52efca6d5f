//! Which servers hold which part of a key's value.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::compression::ELEMENTS_PER_WORD;
use crate::tensor::{DType, Layout};

/// Whether a value is whole on one server or split over all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    Whole(u32),
    Split,
}

impl Home {
    /// Stock MXNet's choice, which every worker of a mixed job works out for itself.
    pub fn stock(number: u32, layout: &Layout, servers: u32, big_array_bound: u64) -> Self {
        if layout.shape.elements() as u64 >= big_array_bound {
            return Home::Split;
        }
        // Stock multiplies in 32 bits. Where that overflows to a negative remainder it crashes, so
        // any answer will do there.
        Home::Whole((number as i32).wrapping_mul(9973).rem_euclid(servers as i32) as u32)
    }
}

/// Rank 0's choice in a native job: each small value goes to the server that holds least.
pub struct Balancer {
    bytes: Vec<u64>,
}

impl Balancer {
    pub fn new(servers: u32) -> Self {
        Self { bytes: vec![0; servers as usize] }
    }

    pub fn place(&mut self, layout: &Layout, big_array_bound: u64) -> Home {
        // A split value loads all servers alike, so it need not be counted.
        if layout.shape.elements() as u64 >= big_array_bound {
            return Home::Split;
        }
        let lightest = (0..self.bytes.len()).min_by_key(|&server| self.bytes[server]).unwrap_or(0);
        self.bytes[lightest] += layout.bytes() as u64;
        Home::Whole(lightest as u32)
    }
}

/// One server's part of a value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    pub server: u32,
    pub elements: Range<usize>,
}

impl Shard {
    pub fn bytes(&self, dtype: DType) -> Range<usize> {
        self.elements.start * dtype.size()..self.elements.end * dtype.size()
    }
}

/// All the parts of a value, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement(pub SmallVec<[Shard; 2]>);

impl Placement {
    /// A native job splits a table at its rows when each server gets at least this many, which
    /// keeps the shares within 2% of each other and lets row-sparse gradients address them.
    const ROWS_TO_ALIGN: usize = 64;

    #[inline]
    pub fn new(home: Home, layout: &Layout, servers: u32, compressed: bool, native: bool) -> Self {
        let total = layout.shape.elements();
        if let Home::Whole(server) = home {
            return Self(smallvec![Shard { server, elements: 0..total }]);
        }
        let grain = match layout.shape.rows() {
            _ if layout.is_sparse() => layout.shape.row_width(),
            _ if compressed => ELEMENTS_PER_WORD,
            rows if native && rows >= Self::ROWS_TO_ALIGN * servers as usize => layout.shape.row_width(),
            _ => 1,
        };
        let grains = total.div_ceil(grain.max(1));
        // The floating-point rounding is part of the protocol.
        let cut = |server: u32| (grains as f64 / f64::from(servers) * f64::from(server)).round() as usize;
        let edge = |server| (cut(server) * grain).min(total);
        Self((0..servers).map(|server| Shard { server, elements: edge(server)..edge(server + 1) }).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::{Shape, StorageType};

    fn layout(extents: &[usize]) -> Layout {
        Layout::dense(Shape::new(extents).unwrap(), DType::F32)
    }

    fn ends(layout: &Layout, compressed: bool, native: bool) -> Vec<usize> {
        Placement::new(Home::Split, layout, 3, compressed, native)
            .0
            .iter()
            .map(|shard| shard.elements.end)
            .collect()
    }

    #[test]
    fn splits_fall_on_elements_words_or_rows() {
        assert_eq!(ends(&layout(&[10, 10]), false, false), [33, 67, 100]);
        assert_eq!(ends(&layout(&[10, 10]), true, false), [32, 80, 100]);
        assert_eq!(
            ends(&Layout { storage: StorageType::RowSparse, ..layout(&[10, 10]) }, true, false),
            [30, 70, 100]
        );
        assert_eq!(ends(&layout(&[10, 10]), false, true), [33, 67, 100]);
        assert_eq!(ends(&layout(&[200, 10]), false, true), [670, 1330, 2000]);
    }

    #[test]
    fn alternating_weights_and_biases_spread_over_the_servers() {
        let mut balancer = Balancer::new(2);
        let homes = [5000, 50, 4000, 40, 900, 9].map(|size| balancer.place(&layout(&[size]), 1_000_000));
        assert_eq!(homes, [0, 1, 1, 1, 1, 1].map(Home::Whole));
    }
}

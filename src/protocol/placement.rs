//! Which servers hold which part of a key's value.

use std::ops::Range;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::compression::ELEMENTS_PER_WORD;
use crate::tensor::{DType, Layout};
use crate::transfer::MAX_SHARD_BYTES;

/// Whether a value is whole on one server or split over several.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
pub enum Home {
    Whole(u32),
    /// Evenly, over all.
    Split,
    /// By rank: the element at which each server's part ends. A server may have none.
    Cut(Arc<Vec<usize>>),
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

    /// Whether it can be that of such a value, in a job with this many servers.
    pub fn suits(&self, layout: &Layout, compressed: bool, servers: u32) -> bool {
        match self {
            Home::Whole(server) => *server < servers,
            Home::Split => true,
            Home::Cut(ends) => {
                let total = layout.shape.elements();
                let grain = uneven_grain(layout, ends.len(), compressed);
                ends.len() == servers as usize
                    && ends.is_sorted()
                    && ends.last() == Some(&total)
                    && total > 0
                    && ends.iter().all(|&end| end == total || end.is_multiple_of(grain))
            }
        }
    }
}

/// Rank 0's choice in a native job: a large value is split by the servers' shares, and a small one goes
/// to the server that holds least for its share.
pub struct Balancer {
    bytes: Vec<u64>,
    /// The shares of keys that hosts do not sum and of those that they do, unless they are even.
    shares: [Option<Vec<f64>>; 2],
}

impl Balancer {
    pub fn new(servers: u32, shares: [Option<Vec<f64>>; 2]) -> Self {
        Self { bytes: vec![0; servers as usize], shares }
    }

    pub fn place(&mut self, layout: &Layout, traits: KeyTraits, big_array_bound: u64) -> Home {
        // A table's traffic does not go by its size, and it may need every server's memory.
        let shares =
            self.shares[usize::from(traits.is_host_summed)].as_deref().filter(|_| !layout.is_sparse());
        // A split value loads all servers by their shares, so it need not be counted.
        if layout.shape.elements() as u64 >= big_array_bound {
            let cut =
                shares.filter(|_| layout.bytes() > 0).map(|shares| cut(layout, traits.is_compressed, shares));
            let fits = |ends: &Vec<usize>| {
                parts(ends).all(|shard| shard.bytes(layout.dtype).len() <= MAX_SHARD_BYTES)
            };
            return cut.filter(fits).map_or(Home::Split, |ends| Home::Cut(Arc::new(ends)));
        }
        let load = |server: usize| {
            (self.bytes[server] + layout.bytes().max(1) as u64) as f64
                / shares.map_or(1.0, |shares| shares[server])
        };
        let lightest = (0..self.bytes.len()).min_by(|&a, &b| load(a).total_cmp(&load(b))).unwrap_or(0);
        self.bytes[lightest] += layout.bytes() as u64;
        Home::Whole(lightest as u32)
    }
}

/// How a key's pushes travel.
#[derive(Clone, Copy)]
pub struct KeyTraits {
    pub is_compressed: bool,
    pub is_host_summed: bool,
}

/// A native job splits a table at its rows when each server gets at least this many, which
/// keeps the shares within 2% of each other and lets row-sparse gradients address them.
const ROWS_TO_ALIGN: usize = 64;

/// How many elements stay together when a value is split.
fn grain(layout: &Layout, servers: usize, compressed: bool, native: bool) -> usize {
    match layout.shape.rows() {
        _ if layout.is_sparse() => layout.shape.row_width(),
        _ if compressed => ELEMENTS_PER_WORD,
        rows if native && rows >= ROWS_TO_ALIGN * servers => layout.shape.row_width(),
        _ => 1,
    }
}

/// As [`grain`], for an uneven split. It falls between rows whenever an even one does, for row-sparse pushes.
fn uneven_grain(layout: &Layout, servers: usize, compressed: bool) -> usize {
    let has_even_rows = !compressed && layout.shape.rows().is_multiple_of(servers);
    if has_even_rows { layout.shape.row_width() } else { grain(layout, servers, compressed, true) }.max(1)
}

/// Where each server's part of a value ends.
fn cut(layout: &Layout, compressed: bool, shares: &[f64]) -> Vec<usize> {
    let total = layout.shape.elements();
    let grain = uneven_grain(layout, shares.len(), compressed);
    let all: f64 = shares.iter().sum();
    let mut so_far = 0.0;
    let end = |share: &f64| {
        so_far += share;
        ((total.div_ceil(grain) as f64 * so_far / all).round() as usize * grain).min(total)
    };
    shares.iter().map(end).collect()
}

fn parts(ends: &[usize]) -> impl Iterator<Item = Shard> {
    let starts = [0].into_iter().chain(ends.iter().copied());
    let shards =
        (0..).zip(starts.zip(ends)).map(|(server, (start, &end))| Shard { server, elements: start..end });
    shards.filter(|shard| !shard.elements.is_empty())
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
    #[inline]
    pub fn new(home: &Home, layout: &Layout, servers: u32, compressed: bool, native: bool) -> Self {
        let total = layout.shape.elements();
        match home {
            &Home::Whole(server) => return Self(smallvec![Shard { server, elements: 0..total }]),
            Home::Cut(ends) => return Self(parts(ends).collect()),
            Home::Split => {}
        }
        let grain = grain(layout, servers as usize, compressed, native);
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

    const PLAIN: KeyTraits = KeyTraits { is_compressed: false, is_host_summed: false };

    fn layout(extents: &[usize]) -> Layout {
        Layout::dense(Shape::new(extents).unwrap(), DType::F32)
    }

    fn ends(layout: &Layout, compressed: bool, native: bool) -> Vec<usize> {
        Placement::new(&Home::Split, layout, 3, compressed, native)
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
        let mut balancer = Balancer::new(2, [None, None]);
        let homes =
            [5000, 50, 4000, 40, 900, 9].map(|size| balancer.place(&layout(&[size]), PLAIN, 1_000_000));
        assert_eq!(homes, [0, 1, 1, 1, 1, 1].map(Home::Whole));
    }
}

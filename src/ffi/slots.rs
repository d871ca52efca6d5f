//! A table whose entries C refers to by number.
//!
//! A handle holds the kind of its table, a slot and that slot's generation. Slots are never
//! deallocated, so a freed, foreign or made-up handle is an error instead of a crash, and a lookup
//! takes no lock. Handles stay under 2^47, which some languages require of a pointer.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::base::{Error, Result, ensure, error};

const SLOT_BITS: u32 = 26;
const GENERATION_BITS: u32 = 18;
/// A table starts with `1 << FIRST_BITS` slots, and each further segment doubles it.
const FIRST_BITS: u32 = 6;
/// How many freed slots wait before one is used again, so that generations come round slowly.
const QUARANTINE: usize = 256;

/// What a handle refers to.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Array = 1,
    Store,
    Domain,
    Duration,
    Counter,
    Lookup,
}

impl Kind {
    pub fn of(handle: *mut c_void) -> Option<Self> {
        let number = handle.addr() >> (SLOT_BITS + GENERATION_BITS);
        [Kind::Array, Kind::Store, Kind::Domain, Kind::Duration, Kind::Counter, Kind::Lookup]
            .into_iter()
            .find(|&kind| kind as usize == number)
    }

    fn noun(self) -> &'static str {
        match self {
            Kind::Array => "an array",
            Kind::Store => "a store",
            Kind::Domain => "a profiler domain",
            Kind::Duration => "a profiler task, frame or event",
            Kind::Counter => "a profiler counter",
            Kind::Lookup => "a lookup",
        }
    }
}

/// Threads that use neighbouring handles must not share a cache line.
#[derive(Default)]
#[repr(align(64))]
struct Slot<T> {
    /// The handle that is valid for this slot, or zero.
    handle: AtomicUsize,
    value: T,
}

impl<T> Slot<T> {
    #[inline]
    fn is_for(&self, handle: *mut c_void) -> bool {
        self.handle.load(Ordering::Acquire) == handle.addr() && !handle.is_null()
    }
}

struct FreeList {
    /// The last handles of the free slots.
    freed: VecDeque<usize>,
    used: usize,
}

/// Values of `T`, which must be changeable through a shared reference.
pub struct Slots<T> {
    kind: Kind,
    /// Most programs need no more than these, and a span's cost is mostly that of finding its slot.
    first: OnceLock<[Slot<T>; 1 << FIRST_BITS]>,
    segments: [OnceLock<Box<[Slot<T>]>>; (SLOT_BITS - FIRST_BITS) as usize],
    free_list: Mutex<FreeList>,
}

/// The segment of a handle's slot and its place there, unless it is among the first.
fn locate(handle: usize) -> Option<(usize, usize)> {
    let slot = handle & ((1 << SLOT_BITS) - 1);
    let bits = slot.checked_ilog2()?;
    Some((bits.checked_sub(FIRST_BITS)? as usize, slot - (1 << bits)))
}

impl<T: Default> Slots<T> {
    pub const fn new(kind: Kind) -> Self {
        Self {
            kind,
            first: OnceLock::new(),
            segments: [const { OnceLock::new() }; _],
            free_list: Mutex::new(FreeList { freed: VecDeque::new(), used: 0 }),
        }
    }

    /// Takes a slot, has `fill` set its value, and returns its handle.
    pub fn insert(&self, fill: impl FnOnce(&T)) -> Result<*mut c_void> {
        let mut free_list = self.free_list.lock();
        let reused = if free_list.freed.len() > QUARANTINE { free_list.freed.pop_front() } else { None };
        ensure!(reused.is_some() || free_list.used < 1 << SLOT_BITS, "there are too many handles; free some");
        let numbers = reused.map_or(free_list.used, |last| last + (1 << SLOT_BITS));
        free_list.used += usize::from(reused.is_none());
        drop(free_list);
        let kind_shift = SLOT_BITS + GENERATION_BITS;
        let handle = (self.kind as usize) << kind_shift | numbers & ((1 << kind_shift) - 1);
        let slots = |segment| {
            std::iter::repeat_with(Slot::default).take(1usize << (FIRST_BITS as usize + segment)).collect()
        };
        let slot = match locate(handle) {
            Some((segment, place)) => &self.segments[segment].get_or_init(|| slots(segment))[place],
            None => &self.first.get_or_init(|| std::array::from_fn(|_| Slot::default()))
                [handle % (1 << FIRST_BITS)],
        };
        fill(&slot.value);
        slot.handle.store(handle, Ordering::Release);
        Ok(std::ptr::without_provenance_mut(handle))
    }

    #[inline]
    fn slot(&self, handle: *mut c_void) -> Result<&Slot<T>> {
        let early = self.first.get().map(|slots| &slots[handle.addr() % slots.len()]);
        match early.filter(|slot| slot.is_for(handle)) {
            Some(slot) => Ok(slot),
            None => self.later_slot(handle),
        }
    }

    #[cold]
    fn later_slot(&self, handle: *mut c_void) -> Result<&Slot<T>> {
        let slot =
            locate(handle.addr()).and_then(|(segment, place)| self.segments[segment].get()?.get(place));
        slot.filter(|slot| slot.is_for(handle)).ok_or_else(|| self.refusal(handle))
    }

    #[inline]
    pub fn get(&self, handle: *mut c_void) -> Result<&T> {
        self.slot(handle).map(|slot| &slot.value)
    }

    /// Ends a handle, and has `empty` take what its slot holds.
    pub fn remove<R>(&self, handle: *mut c_void, empty: impl FnOnce(&T) -> R) -> Result<R> {
        let slot = self.slot(handle)?;
        slot.handle
            .compare_exchange(handle.addr(), 0, Ordering::AcqRel, Ordering::Acquire)
            .map_err(|_| self.refusal(handle))?;
        let taken = empty(&slot.value);
        self.free_list.lock().freed.push_back(handle.addr());
        Ok(taken)
    }

    /// Why `handle` is not in this table.
    #[cold]
    pub fn refusal(&self, handle: *mut c_void) -> Error {
        let wanted = self.kind.noun();
        match Kind::of(handle) {
            _ if handle.is_null() => error!("the handle of {wanted} is a null pointer"),
            Some(kind) if kind == self.kind => error!("the handle of {wanted} has already been freed"),
            Some(kind) => error!("the handle is that of {}, where {wanted} was expected", kind.noun()),
            None => error!("{handle:p} is not the handle of {wanted}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_freed_handle_stays_invalid_while_its_slot_is_reused() {
        let table = Slots::<AtomicUsize>::new(Kind::Array);
        let insert = |value| table.insert(|slot| slot.store(value, Ordering::Relaxed)).unwrap();
        let kept: Vec<_> = (0..40_000).map(insert).collect();
        let first = insert(0);
        table.remove(first, |_| ()).unwrap();
        for value in 0..10 * QUARANTINE {
            let handle = insert(value);
            assert!(table.get(first).unwrap_err().to_string().contains("freed"));
            assert_eq!(table.remove(handle, |slot| slot.load(Ordering::Relaxed)), Ok(value));
        }
        assert!(table.free_list.lock().used <= kept.len() + QUARANTINE + 2);
        assert!(
            kept.iter().enumerate().all(|(value, &handle)| table
                .get(handle)
                .unwrap()
                .load(Ordering::Relaxed)
                == value)
        );
    }
}

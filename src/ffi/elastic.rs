//! Training with workers that may come and go. Every call also works in a job whose workers never change.

use std::ffi::{c_char, c_int};

use super::guard::api;
use super::handles::{KVStoreHandle, store};
use super::pointer::{self, optional_texts, slice_mut, text, versioned};

const ABILITY: &str = "train with other workers";

/// A step that a worker has begun.
#[repr(C)]
pub struct KVScopeStep {
    /// The caller sets this to `sizeof(KVScopeStep)`.
    pub struct_size: usize,
    /// The job's number for the step, from 0.
    pub step: u64,
    /// How many workers take part in it.
    pub workers: u32,
    /// This worker's place among them, in the order of their ranks.
    pub place: u32,
    /// How many of them have joined at this boundary.
    pub newcomers: u32,
    /// Whether this worker is one of those.
    pub is_newcomer: c_int,
}

/// Begins a step. In a job with `KVSCOPE_MIN_WORKERS`, every worker must call it at the top of each step, because new
/// workers are let in only there.
///
/// It usually just counts. While a worker waits to join, or the job is below its minimum, it waits for this worker's
/// operations in all stores, and for the other workers to reach the same boundary.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeNextStep(handle: KVStoreHandle, out: *mut KVScopeStep) -> c_int {
    api!(KVScopeNextStep, || {
        let struct_size = unsafe { versioned(out.cast_const(), 1, "out") }?[0].struct_size;
        let step = store(handle)?.elastic(ABILITY)?.next_step()?;
        unsafe { pointer::out(out, "out") }?.set(KVScopeStep {
            struct_size,
            step: step.number,
            workers: step.workers,
            place: step.place,
            newcomers: step.newcomers,
            is_newcomer: step.is_newcomer.into(),
        })
    })
}

/// Stores in `*count` how many workers take part in rounds now. The first `capacity` of their ranks go to `ranks`, ascending.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeGetMembers(
    handle: KVStoreHandle,
    ranks: *mut u32,
    capacity: usize,
    count: *mut usize,
) -> c_int {
    api!(KVScopeGetMembers, || {
        let (room, count) = unsafe { (slice_mut(ranks, capacity, "ranks")?, pointer::out(count, "count")?) };
        let members = store(handle)?.elastic(ABILITY)?.members();
        room.iter_mut().zip(&members).for_each(|(place, &rank)| *place = rank);
        count.set(members.len())
    })
}

/// Whether this worker has joined a running job, and has yet to return from `KVScopeNextStep`.
///
/// Until then it can run the program's set-up without disturbing the job. Initialising a key only looks it up. Setting an
/// optimizer, a barrier, loading a checkpoint and editing a table's rows do nothing. A push is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeIsLate(handle: KVStoreHandle, out: *mut c_int) -> c_int {
    api!(KVScopeIsLate, || unsafe { pointer::out(out, "out") }?
        .set(store(handle)?.elastic(ABILITY).is_ok_and(|elastic| elastic.is_late()).into()))
}

/// Waits for this worker's operations, and stores how many workers pushed in the last round of a key or a table. An
/// integer key is written in decimal.
///
/// A lost worker's last push may have reached only some of a key's shards. The count is then the least.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeGetContributors(
    handle: KVStoreHandle,
    key: *const c_char,
    out: *mut u32,
) -> c_int {
    api!(KVScopeGetContributors, || unsafe {
        pointer::out(out, "out")?.set(store(handle)?.elastic(ABILITY)?.contributors(text(key, "key")?)?)
    })
}

/// From now on, the servers divide each round's sum by the number of workers that have pushed in it, before any optimizer
/// sees it. That holds for the `num` keys in `keys`, or if that is null for every float key of the store, later ones too.
///
/// Tables are always averaged. The job must have only kvscope's nodes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeAverageKeys(
    handle: KVStoreHandle,
    num: u32,
    keys: *const *const c_char,
) -> c_int {
    api!(KVScopeAverageKeys, || {
        let keys = unsafe { optional_texts(num, keys, "keys") }?;
        store(handle)?.elastic(ABILITY)?.average(keys.as_deref())
    })
}

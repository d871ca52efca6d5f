//! Gives one call's arrays on GPUs their mirrors, and issues the copies around it.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::gate::Gate;
use super::queue::{CopyTask, Direction};
use super::{GpuMemory, Mirror};
use crate::base::{Context, Result};
use crate::engine::storage::{Body, Storage};
use crate::engine::{Array, Memory, check_not_awaited};

/// A view of an array on a GPU that one call uses.
struct View<'a> {
    on_gpu: &'a Array,
    memory: &'a GpuMemory,
    mirror: Array,
    /// Whether the call needs a copy in each direction.
    is_copied: [bool; 2],
    gate: Arc<Gate>,
}

/// The mirrors of one call's arrays, by the arrays' addresses.
pub struct Mirrors(FxHashMap<*const Array, Array>);

impl Mirrors {
    /// Runs a `call` of a store on the mirrors of its `arrays`, each of which is written or read. The copies come
    /// after the work on the caller's streams, and this waits for neither.
    pub fn around<'a>(
        arrays: impl Iterator<Item = (&'a Array, bool)>,
        call: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        let mut mirrors = Self(FxHashMap::default());
        let mut views = Vec::<View>::new();
        let mut places = FxHashMap::default();
        let mut gates = FxHashMap::default();
        for (on_gpu, is_written) in arrays {
            let Some(memory) = on_gpu.gpu_memory() else { continue };
            check_not_awaited([(on_gpu, is_written)])?;
            let place = *places.entry((on_gpu.storage_id(), extent(on_gpu))).or_insert(views.len());
            if place == views.len() {
                let gpu = memory.copier.gpu;
                let gate = match gates.entry(gpu.id()) {
                    Entry::Occupied(gate) => gate.into_mut(),
                    Entry::Vacant(slot) => slot.insert(Gate::new(gpu)?),
                };
                let mirror =
                    take_mirror(on_gpu, memory).context(|| format!("cannot copy an array of {gpu}"))?;
                views.push(View { on_gpu, memory, mirror, is_copied: [false; 2], gate: gate.clone() });
            }
            let view = &mut views[place];
            view.is_copied[if is_written { Direction::ToGpu } else { Direction::ToHost } as usize] = true;
            mirrors.0.insert(on_gpu, Array::whole(view.mirror.storage.clone(), on_gpu.layout().clone()));
        }
        issue(&views, Direction::ToHost);
        let outcome = call(&mirrors).map(|()| issue(&views, Direction::ToGpu));
        if let Err(error) = &outcome {
            // Nobody needs the copies of a call that was refused, so no later wait is to depend on the stream.
            for view in views.iter().filter(|view| gates.remove(&view.memory.copier.gpu.id()).is_some()) {
                view.memory.copier.cancel(|gate| Arc::ptr_eq(gate, &view.gate), error);
            }
        }
        views.iter().for_each(offer_mirror);
        outcome
    }

    /// What the store is to use for one of the call's arrays.
    pub fn on_host<'a>(&'a self, array: &'a Array) -> &'a Array {
        self.0.get(&std::ptr::from_ref(array)).unwrap_or(array)
    }
}

fn issue(views: &[View], direction: Direction) {
    let Some(first) = views.first() else { return };
    let (issuer, is_upload) = (first.on_gpu.engine().issuer(), direction == Direction::ToGpu);
    let mut claims = FxHashMap::default();
    let mut tasks = Vec::new();
    for View { on_gpu, memory, mirror, gate, .. } in
        views.iter().filter(|view| view.is_copied[direction as usize])
    {
        let claim = claims
            .entry(on_gpu.storage_id())
            .or_insert_with(|| Arc::new(issuer.claim_one(on_gpu, is_upload)));
        let task = CopyTask {
            direction,
            on_gpu: claim.clone(),
            address: on_gpu.gpu_address().map_or(0, |(_, address)| address),
            mirror: issuer.claim_one(mirror, !is_upload),
            gate: gate.clone(),
            copied: Vec::new(),
        };
        tasks.push((memory, task));
    }
    // The last task of a storage must be the last to hold its claim.
    drop(claims);
    tasks.into_iter().for_each(|(memory, task)| memory.copier.issue(task));
}

fn extent(view: &Array) -> (usize, usize) {
    (view.offset, view.layout().bytes())
}

/// A mirror that no other call can use until this one has issued all its operations.
fn take_mirror(array: &Array, memory: &GpuMemory) -> Result<Array> {
    let (engine, layout) = (array.engine(), array.layout().clone());
    let offered = memory.mirrors.lock().remove(&extent(array));
    if let Some(storage) = offered.as_ref().and_then(Weak::upgrade) {
        return Ok(Array::whole(storage, layout));
    }
    let elements = match engine.gpus.pinned.stage(layout.bytes(), memory.copier.gpu, &engine.allocator) {
        Some(block) => Memory::from(block),
        None => engine.pool().take(layout.bytes())?.into(),
    };
    let mirror = Mirror::new(memory.copier.clone());
    Ok(Array::whole(Storage::with_mirror(engine, Body::Dense(elements), Some(Box::new(mirror))), layout))
}

/// Lets later calls queue behind this one at its mirror, while that lasts. So a backlog takes no more memory.
fn offer_mirror(view: &View) {
    let mut mirrors = view.memory.mirrors.lock();
    if mirrors.len() == mirrors.capacity() {
        mirrors.retain(|_, storage| storage.strong_count() > 0);
    }
    mirrors.insert(extent(view.on_gpu), Arc::downgrade(&view.mirror.storage));
}

//! Creating a store, asking about it, and coordinating with the rest of its job.

use std::ffi::{c_char, c_int};

use super::guard::api;
use super::handles::{KVStoreHandle, STORES, StoreObject, store};
use super::pointer::{self, bytes, c_string, settings, text};
use super::process::runtime;
use crate::base::settings::Role;
use crate::base::{Result, ensure};
use crate::protocol::Group;
use crate::protocol::compression::TwoBit;

/// Creates a store of the given `type`, in any letter case.
///
/// `local` and `device` live in this process and need no settings. `dist_sync`, `dist_device_sync`
/// and `dist_async` belong to the job that the `DMLC_*` variables describe. On a worker this call
/// then waits for every node to start. In a job with no stock MXNet nodes a worker may create more
/// of them, at once or in turn, each with its own keys; every worker must do so in the same order. On a
/// server or the scheduler it returns at once, and `MXKVStoreRunServer` joins the job. Any other type
/// is a backend: `teststore`, one from `KVScopeRegisterBackend`, or a plugin such as `mpi`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStoreCreate(r#type: *const c_char, out: *mut KVStoreHandle) -> c_int {
    api!(MXKVStoreCreate, || {
        let (name, out) = unsafe { (text(r#type, "type")?, pointer::out(out, "out")?) };
        super::plugin::load(name)?;
        let store = crate::store::create(name, runtime())?;
        let address = store.coordination("name its scheduler").ok().and_then(|job| job.scheduler_address());
        let scheduler_address = address.map(|address| c_string(address.as_bytes()));
        out.set(STORES.insert(StoreObject {
            kind: c_string(store.kind().as_bytes()),
            scheduler_address,
            store,
        })?)
    })
}

/// Finishes the store's operations and frees it. With its last distributed store, a worker waits for the
/// others to free theirs too. The handle is gone even if this reports a failure. A null handle is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn MXKVStoreFree(handle: KVStoreHandle) -> c_int {
    api!(MXKVStoreFree, || {
        let closed = STORES.remove(handle)?.map_or(Ok(()), |object| object.store.close());
        runtime().engine.gpus.pinned.trim();
        closed
    })
}

/// Stores the store's type, in lower case, in `*type`. The text lasts as long as the store.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStoreGetType(handle: KVStoreHandle, r#type: *mut *const c_char) -> c_int {
    api!(MXKVStoreGetType, || unsafe { pointer::out(r#type, "type") }?.set(STORES.get(handle)?.kind.as_ptr()))
}

/// Stores this node's rank among those of its role, counted from 0, in `*ret`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStoreGetRank(handle: KVStoreHandle, ret: *mut c_int) -> c_int {
    api!(MXKVStoreGetRank, || unsafe { pointer::out(ret, "ret") }?.set(store(handle)?.rank() as c_int))
}

/// Stores the number of workers in `*ret`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStoreGetGroupSize(handle: KVStoreHandle, ret: *mut c_int) -> c_int {
    api!(MXKVStoreGetGroupSize, || unsafe { pointer::out(ret, "ret") }?
        .set(store(handle)?.workers() as c_int))
}

/// Stores the address of the job's scheduler in `*out`, as the `HOST:PORT` that `kvscope status` takes. The
/// text lasts as long as the store. It is null unless this is a worker's distributed store.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeGetSchedulerAddress(handle: KVStoreHandle, out: *mut *const c_char) -> c_int {
    api!(KVScopeGetSchedulerAddress, || {
        let object = STORES.get(handle)?;
        let address = object.scheduler_address.as_ref().map_or(std::ptr::null(), |address| address.as_ptr());
        unsafe { pointer::out(out, "out") }?.set(address)
    })
}

unsafe fn has_role(role: Role, ret: *mut c_int) -> Result<()> {
    unsafe { pointer::out(ret, "ret") }?.set((runtime().environment().role()? == role).into())
}

/// Stores 1 in `*ret` if `DMLC_ROLE` is `worker` or is not set, and otherwise 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStoreIsWorkerNode(ret: *mut c_int) -> c_int {
    api!(MXKVStoreIsWorkerNode, || unsafe { has_role(Role::Worker, ret) })
}

/// Stores 1 in `*ret` if `DMLC_ROLE` is `server`, and otherwise 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStoreIsServerNode(ret: *mut c_int) -> c_int {
    api!(MXKVStoreIsServerNode, || unsafe { has_role(Role::Server, ret) })
}

/// Stores 1 in `*ret` if `DMLC_ROLE` is `scheduler`, and otherwise 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStoreIsSchedulerNode(ret: *mut c_int) -> c_int {
    api!(MXKVStoreIsSchedulerNode, || unsafe { has_role(Role::Scheduler, ret) })
}

/// Waits until every worker has called it. It does not wait for pushes and pulls.
#[unsafe(no_mangle)]
pub extern "C" fn MXKVStoreBarrier(handle: KVStoreHandle) -> c_int {
    api!(MXKVStoreBarrier, || store(handle)?.coordination("enter a barrier")?.barrier())
}

/// With 0, lets `MXKVStoreFree` return without waiting for the other workers.
#[unsafe(no_mangle)]
pub extern "C" fn MXKVStoreSetBarrierBeforeExit(handle: KVStoreHandle, barrier_before_exit: c_int) -> c_int {
    api!(MXKVStoreSetBarrierBeforeExit, || {
        if let Ok(coordination) = store(handle)?.coordination("wait for others") {
            coordination.set_barrier_before_exit(barrier_before_exit != 0);
        }
        Ok(())
    })
}

/// Sends a command to every server and waits for their replies.
///
/// Ids 1 to 5 are the protocol's own. Any other goes to the servers' controller; without one, 0 is
/// read as an optimizer's pickle and the rest are ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStoreSendCommmandToServers(
    handle: KVStoreHandle,
    cmd_id: c_int,
    cmd_body: *const c_char,
) -> c_int {
    api!(MXKVStoreSendCommmandToServers, || store(handle)?
        .coordination("send commands")?
        .command(cmd_id, unsafe { bytes(cmd_body, "cmd_body") }?))
}

/// Stores in `*number` how many nodes this worker knows to be dead. `node_id` is one node's id, or a
/// sum of 1 (the scheduler), 2 (servers) and 4 (workers). `timeout_sec` has no effect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStoreGetNumDeadNode(
    handle: KVStoreHandle,
    node_id: c_int,
    number: *mut c_int,
    timeout_sec: c_int,
) -> c_int {
    let _ = timeout_sec;
    api!(MXKVStoreGetNumDeadNode, || {
        ensure!(node_id >= 0, "the node id is {node_id}");
        let number = unsafe { pointer::out(number, "number") }?;
        let dead =
            store(handle)?.coordination("know of others").map_or(0, |job| job.dead_nodes(Group(node_id)));
        number.set(dead as c_int)
    })
}

/// Compresses pushes of dense float32 values. The settings are `type`, which must be `2bit`, and
/// `threshold` (default 0.5). Every worker must call it, before it initialises any key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStoreSetGradientCompression(
    handle: KVStoreHandle,
    num_params: u32,
    keys: *mut *const c_char,
    vals: *mut *const c_char,
) -> c_int {
    api!(MXKVStoreSetGradientCompression, || store(handle)?
        .transfers("compress gradients")?
        .set_compression(TwoBit::from_settings(&unsafe { settings(num_params, keys, vals) }?)?))
}

//! Setting and changing the optimizer of a store, or of some of its keys.

use std::ffi::{c_char, c_int};

use super::guard::api;
use super::handles::{KVStoreHandle, store};
use super::pointer::{settings, text, texts};
use crate::base::Result;
use crate::store::OptimizerCall;

fn change(handle: KVStoreHandle, keys: Option<&[&str]>, call: OptimizerCall) -> Result<()> {
    let ability =
        if matches!(call, OptimizerCall::Set(..)) { "set an optimizer" } else { "change an optimizer" };
    store(handle)?.optimizers(ability)?.change_optimizer(keys, call)
}

/// Makes the store update its values with the optimizer `name`, such as `sgd` or `adam`, and
/// discards any earlier optimizer's state. With the name `none`, a round's sum replaces the value again.
/// Keys that have optimizers of their own keep them.
///
/// The `n` settings have MXNet's names, such as `learning_rate`, `momentum`, `wd`, `rescale_grad`
/// and `clip_gradient`; docs/optimizers.md lists them all. The call waits for this worker's earlier
/// pushes. One worker may make it, or all of them: their copies count once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeSetOptimizer(
    handle: KVStoreHandle,
    name: *const c_char,
    n: c_int,
    keys: *const *const c_char,
    vals: *const *const c_char,
) -> c_int {
    api!(KVScopeSetOptimizer, || unsafe {
        change(handle, None, OptimizerCall::Set(text(name, "name")?, &settings(n, keys, vals)?))
    })
}

/// Changes `n` of the optimizer's settings from the next round on, and keeps its state. Setting
/// `learning_rate` ends any schedule, and `lr_mult` or `wd_mult` set to `None` clears those multipliers.
/// It waits and counts as `KVScopeSetOptimizer` does. Stock
/// MXNet servers cannot do this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeUpdateOptimizer(
    handle: KVStoreHandle,
    n: c_int,
    keys: *const *const c_char,
    vals: *const *const c_char,
) -> c_int {
    api!(KVScopeUpdateOptimizer, || change(
        handle,
        None,
        OptimizerCall::Update(&unsafe { settings(n, keys, vals) }?)
    ))
}

/// Gives each of `num` initialised keys an optimizer of its own, in place of the store's optimizer or
/// updater. Write an integer key in decimal. Each key then has its own state, counts and schedule.
///
/// With a null `name`, or `none`, a round's sum replaces the value. With `default`, the keys go back to the
/// store's. The rest is as in `KVScopeSetOptimizer`. The job must have no stock MXNet nodes.
///
/// The list may also name growing tables. They take `sgd`, `adagrad`, `groupadagrad`, `adam`, `adamw` or `ftrl`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeSetKeyOptimizer(
    handle: KVStoreHandle,
    num: u32,
    store_keys: *const *const c_char,
    name: *const c_char,
    n: c_int,
    keys: *const *const c_char,
    vals: *const *const c_char,
) -> c_int {
    api!(KVScopeSetKeyOptimizer, || unsafe {
        let name = if name.is_null() { "none" } else { text(name, "name")? };
        change(
            handle,
            Some(&texts(num, store_keys, "store_keys")?),
            OptimizerCall::Set(name, &settings(n, keys, vals)?),
        )
    })
}

/// As `KVScopeUpdateOptimizer`, for the optimizers that `KVScopeSetKeyOptimizer` gave to these keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeUpdateKeyOptimizer(
    handle: KVStoreHandle,
    num: u32,
    store_keys: *const *const c_char,
    n: c_int,
    keys: *const *const c_char,
    vals: *const *const c_char,
) -> c_int {
    api!(KVScopeUpdateKeyOptimizer, || unsafe {
        change(
            handle,
            Some(&texts(num, store_keys, "store_keys")?),
            OptimizerCall::Update(&settings(n, keys, vals)?),
        )
    })
}

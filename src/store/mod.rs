//! The stores behind the C API. `interface` says what a [`Store`] can do.
//!
//! A `local` store works on its caller's thread. A worker's `dist` store hands its calls to the node of
//! its `job`. In a server's or the scheduler's process the store is only `serving`. Any other is a `backend`.
//! The first two also have growing `tables`.

mod any_device;
pub mod backend;
mod built_in;
mod checkpoint;
mod dist;
mod elastic;
mod interface;
mod job;
mod job_servers;
mod local;
mod resilient;
mod runtime;
mod serving;
mod tables;
mod transfer_list;

use std::sync::Arc;

pub use self::any_device::AnyDevice;
use self::built_in::BuiltIn;
pub use self::checkpoint::export;
pub use self::interface::{OptimizerCall, Store};
pub use self::runtime::Runtime;
pub use self::tables::{Lookup, Tables};
pub use self::transfer_list::TransferList;
use crate::base::settings::{Role, Settings};
use crate::base::{Context, Result, error};

/// Creates a store of a built-in or a registered type, named in any letter case.
pub fn create(name: &str, runtime: &Runtime) -> Result<Arc<dyn Store>> {
    let kind = name.to_ascii_lowercase();
    match BuiltIn::named(&kind) {
        Some(BuiltIn::Local) => Ok(Arc::new(local::Local::new(kind, runtime.engine.clone()))),
        Some(BuiltIn::Dist { synchronous }) => {
            let settings = Settings::read(&runtime.environment())?;
            match settings.role {
                Role::Worker => {
                    let opened = runtime.job.open_store(
                        &settings,
                        !synchronous,
                        &runtime.engine,
                        &runtime.profiler,
                    )?;
                    let store = dist::Dist::new(kind, !synchronous, opened, runtime.job.clone())?;
                    runtime.lead_servers().inspect_err(|_| drop(store.close()))?;
                    Ok(Arc::new(store))
                }
                _ => Ok(Arc::new(serving::Serving::new(kind, settings, runtime.profiler.clone()))),
            }
        }
        None => {
            let Some(made) = runtime.backends.create(&kind) else {
                return Err(error!(
                    "unknown store type {name:?}; expected local, device, dist_sync, dist_device_sync, dist_async, \
                     {}, or the name of a plugin in KVSCOPE_PLUGIN_PATH",
                    runtime.backends.names().join(", ")
                ));
            };
            let made = made.context(|| format!("cannot create a {kind} store"))?;
            Ok(Arc::new(backend::BackendStore::new(kind, made, runtime.engine.clone(), &runtime.profiler)?))
        }
    }
}

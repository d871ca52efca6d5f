//! A parameter server that explains its own speed.
//!
//! The main interface is the C API in `include/kvscope/c_api.h`, which is MXNet 1.9.1's KVStore and
//! profiler API with a few additions. This crate's Rust interface is kept small on purpose.

mod analysis;
mod base;
mod cluster;
mod cuda;
mod dashboard;
mod engine;
mod ffi;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod net;
mod node;
mod optimizer;
mod profiler;
mod protocol;
mod routing;
mod server;
mod shm;
#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, allow(dead_code, unused_imports, reason = "fuzzing uses only a part"))]
mod simulation;
mod store;
mod table;
mod tensor;
mod timeline;
mod trace;
mod transfer;
mod wire;
mod worker;

pub use base::{Error, ErrorKind, Result};
pub use store::backend::{Backend, Tensor};
pub use tensor::DType;

/// What the `kvscope` command is made of. It is no part of the API, and changes without notice.
#[doc(hidden)]
pub mod internal {
    pub use crate::analysis::{
        Change, ChangeVerdict, Diff, Finding, HistoryRange, KINDS, LoadChange, Performance, PhaseTime,
        Report, ServerPerformance, Split, Table, TableKind, TableSummary, Verdict, WorkerPerformance,
        human_bytes, human_ms, human_seconds,
    };
    pub use crate::base::host_name;
    pub use crate::base::settings::{Environment, parse_steps};
    pub use crate::dashboard::{ALERT_RULES, Dashboard, Source};
    pub use crate::net::{BlockingTls, TlsAcceptor};
    pub use crate::node::observer::{
        Census, EventStatus, Gathered, JobLocation, JobStatus, NodeStatus, Observer, ResilienceStatus,
    };
    pub use crate::timeline::{Input, RECORDING_PREFIX, Recording, is_pftrace};
    pub use crate::trace::binary::CaptureFormat;
}

/// Runs the scheduler or a server, as the `DMLC_*` environment variables say, until its job ends.
pub fn serve() -> Result<()> {
    let runtime = ffi::runtime();
    let settings = base::settings::Settings::read(&runtime.environment())?;
    node::serve(&settings, &runtime.profiler, &node::ServerHooks::default(), None)
}

/// Makes `MXKVStoreCreate` know a store type `name`, in any letter case. `create` makes each store.
/// The name is letters, digits and underscores, and must be new.
pub fn register_backend<B: Backend + 'static>(
    name: &str,
    create: impl Fn() -> Result<B> + Send + Sync + 'static,
) -> Result<()> {
    ffi::runtime().backends.register(name, std::sync::Arc::new(move || Ok(Box::new(create()?))))
}

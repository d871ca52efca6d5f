//! What gets recorded, the per-thread recorder, and the two forms of a trace file: `chrome` and `binary`.
//!
//! The profiler writes such files, and the timeline reads them.

mod alignment;
pub mod binary;
pub mod chrome;
mod description;
mod event;
pub mod flight;
mod fused;
mod hang;
mod lanes;
pub mod marks;
mod names;
mod non_finite;
pub mod phases;
pub mod recorder;
pub mod recovery;
pub mod summary;
mod table_sample;
pub mod text;

pub use alignment::{Alignment, RoundTrip, RoundTrips};
pub use description::{ClockSample, Description, FORMAT_VERSION, Origin};
pub use event::{Event, MarkerScope, Operation, Request, Side};
pub use hang::Hang;
pub use names::{Epoch, Label, LazyName, Name, NameRef};
pub use non_finite::NonFinite;
pub use table_sample::{HOT_ID_SHARE, TABLE_CATEGORY, TableSample};

use crate::base::clock::Ticks;

/// How the state machines, which have no clock or globals of their own, time and record requests.
pub trait Probe: Send + Sync {
    /// The current ticks, or zero while nothing is being timed.
    fn now(&self) -> Ticks;
    /// Whether a request that began at `start` belongs in a capture. One that does not may still be timed, for a summary.
    fn is_captured(&self, start: Ticks) -> bool {
        start != 0
    }
    /// Records a finished request.
    fn record(&self, request: &Request);
    /// Records the requests of a batch as one, where they were not timed singly. So many of them are pushes.
    fn record_batch(&self, _batch: &Request, _pushes: u32) {}
    /// What a key with this label is called in records.
    fn name(&self, key: &str) -> Name;
}

/// The probe that feeds this process's recorder.
pub struct Recorded;

impl Probe for Recorded {
    fn now(&self) -> Ticks {
        recorder::now()
    }

    fn is_captured(&self, start: Ticks) -> bool {
        recorder::has_recorded_since(start)
    }

    fn record(&self, request: &Request) {
        recorder::record_request(request);
    }

    fn name(&self, key: &str) -> Name {
        Name::of_key(key)
    }
}

/// A probe for work that is never recorded.
pub struct Unrecorded;

impl Probe for Unrecorded {
    fn now(&self) -> Ticks {
        0
    }

    fn record(&self, _: &Request) {}

    fn name(&self, _: &str) -> Name {
        Name::UNKNOWN
    }
}

/// The category of a node's own gauges.
pub const NODE_CATEGORY: &str = "node";
/// How the name of a server's gauge of one link begins. The worker's rank follows.
pub const ROUND_TRIP_GAUGE: &str = "round trip (us) to worker";
/// The category of the counter of bytes held by arrays.
pub const MEMORY_CATEGORY: &str = "Device Storage";
/// The category of spans around calls of the C API.
pub const API_CATEGORY: &str = "MXNET_C_API";
/// The category of a program's steps, which are named `step N`.
pub const STEP_CATEGORY: &str = "kvscope.step";
/// The category of the parts of a step, such as `data` and `forward`.
pub const PHASE_CATEGORY: &str = "kvscope.phase";
/// The category of the spans in which a thread waits for other nodes.
pub const BLOCKED_CATEGORY: &str = "kvscope.blocked";
/// The category of the operations that every worker takes part in, from call to return.
pub const COLLECTIVE_CATEGORY: &str = "kvscope.collective";
/// The category of the spans in which a copy waits for the work that the program has queued on a GPU.
pub const GPU_WAIT_CATEGORY: &str = "kvscope.gpu_wait";
/// The category of copies to and from a GPU.
pub const COPY_CATEGORY: &str = "kvscope.copy";

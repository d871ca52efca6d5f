//! Reads trace files, aligns their clocks and merges them into one timeline. `analysis` reports on what it read.
//!
//! The command and the store's profile collection call it. It reads the format that `trace` defines.
//!
//! Files are streamed twice: `scan` learns their processes, clocks and requests, from which `recording`
//! is built, and `merge` copies their events. Only the requests, at 56 bytes each, and the workers'
//! `activity` are held in memory.

pub mod activity;
mod align;
mod causal;
mod collectives;
mod correction;
mod derived;
mod event;
mod history;
mod input;
mod jobs;
mod json;
mod json_writer;
mod merge;
mod names;
mod output;
mod overlaps;
mod pair;
mod perfetto;
mod process;
mod pytorch;
mod recording;
mod recoveries;
mod repair;
mod request;
mod rounds;
mod scan;
mod steady;
mod table_history;
mod writer;

pub use self::collectives::number_collectives;
pub use self::event::unquote;
pub use self::history::{JobHistory, RecordedEvent};
pub use self::input::{Input, RECORDING_PREFIX};
pub use self::output::replace_file;
pub use self::pair::NodePair;
pub use self::perfetto::is_pftrace;
pub use self::process::ProcessTrace;
pub use self::recording::Recording;
pub use self::request::RequestRecord;

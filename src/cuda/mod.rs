//! The CUDA driver, which is loaded when a program first names a GPU. Every call into it is made here.
//!
//! We work in the device's primary context, as the CUDA runtime and PyTorch do, and leave the thread's current
//! context as we found it. `engine` builds arrays and their copies on this.

mod driver;
mod gpu;
mod memory;
mod stream;

pub use self::gpu::Gpu;
pub use self::memory::{Allocation, PageLock};
pub use self::stream::{Event, Memcpy, Stream, set_callers_stream};

//! The process's resource limits. Passing one must be an error that names it, and never a signal.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::error::{Error, ErrorKind, Result, error};
use super::free_memory::{Allowance, allowances};

/// Rust aborts when a small allocation fails, so this much is always left for those.
const HEADROOM: usize = 8 << 20;
/// The kernel may refuse this much even to a process without limits, if the host does not have it.
const HUGE: usize = 1 << 30;
/// How much may be asked for between two looks at the limits.
const UNCHECKED_BYTES: usize = 1 << 20;

/// The limit on this process's address space or data, if it has one.
pub fn memory_limit() -> Option<u64> {
    [Resource::As, Resource::Data].into_iter().filter_map(|resource| getrlimit(resource).current).min()
}

/// Checks that about `bytes` can be allocated. Call it before any work whose size a caller or a peer chose.
pub fn ensure_memory(bytes: usize) -> Result<()> {
    static LEFT: AtomicUsize = AtomicUsize::new(0);
    if LEFT.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_ok() {
        return Ok(());
    }
    if (bytes >= HUGE || memory_limit().is_some()) && !can_map(bytes.saturating_add(HEADROOM)) {
        return Err(out_of_memory(bytes));
    }
    LEFT.store(UNCHECKED_BYTES, Relaxed);
    Ok(())
}

/// Checks that `bytes` can be kept for good, with room left for the work of a step. Unlike [`ensure_memory`] it also
/// looks at the host and the cgroup, which never refuse memory but end the process. That takes a moment.
pub fn ensure_lasting_memory(bytes: usize) -> Result<()> {
    let reserve = |total: u64| (total / 10).clamp(4 * HEADROOM as u64, 1 << 30);
    if memory_limit().is_some_and(|limit| !can_map(bytes.saturating_add(reserve(limit) as usize))) {
        return Err(out_of_memory(bytes));
    }
    let allowances = if bytes < UNCHECKED_BYTES / 16 { Vec::new() } else { allowances("/".as_ref()) };
    match allowances.into_iter().find(|each| each.free < reserve(each.total) + bytes as u64) {
        Some(Allowance { owner, total, free }) => {
            Err(error!("out of memory: this {owner} has {free} of its {total} bytes left")
                .with_kind(ErrorKind::Exhausted))
        }
        None => Ok(()),
    }
}

fn can_map(len: usize) -> bool {
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses an unused address, and nothing else learns of it.
    unsafe {
        mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE)
            .and_then(|start| munmap(start, len))
            .is_ok()
    }
}

/// Gives the system the pages that have been freed in the middle of the heap, which glibc would keep.
pub fn trim_heap() {
    // SAFETY: it has no preconditions.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// The error for an allocation of `bytes` that failed.
pub fn out_of_memory(bytes: usize) -> Error {
    let limit =
        memory_limit().map(|limit| format!(" within this process's limit of {limit} (ulimit -v or -d)"));
    error!("out of memory: cannot allocate {bytes} bytes{}", limit.unwrap_or_default())
        .with_kind(ErrorKind::Exhausted)
}

/// Checks that a file may grow to `len` bytes. Past the limit the kernel would end the process.
pub fn ensure_file_size(len: u64) -> io::Result<()> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if len > limit => Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!("{len} bytes are over this process's limit of {limit} for a file (ulimit -f)"),
        )),
        _ => Ok(()),
    }
}

/// The error for a system call that failed. If this process has run out of something, it says of what.
pub fn explain(cause: io::Error) -> Error {
    let exhausted = match Errno::from_io_error(&cause) {
        Some(Errno::MFILE) => {
            let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            error!("out of file descriptors: this process's limit is {limit} (ulimit -n)")
        }
        Some(Errno::NFILE) => error!("out of file descriptors: this host's limit is reached (fs.file-max)"),
        Some(Errno::NOMEM | Errno::NOBUFS) => error!("out of memory: {cause}"),
        _ => return Error::new(cause),
    };
    exhausted.with_kind(ErrorKind::Exhausted)
}

//! Sends large values without copying them: their pages go through a kernel pipe into the socket.
//!
//! The kernel reads those pages until the peer has them, and on one machine until the peer has read them. So
//! the link's encoder keeps each such value until the peer's receipt for it arrives.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::pipe::{IoSliceRaw, PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice, vmsplice};
use socket2::Socket;

use crate::base::WriteSignalGuard;
use crate::transfer::CHUNK_BYTES;

/// A link has a pipe only while its socket is too full to empty that. Without one it copies.
const MOST_PIPES: usize = 16;

struct KernelPipe {
    read_end: OwnedFd,
    write_end: OwnedFd,
}

#[derive(Default)]
struct Spares {
    idle: Vec<KernelPipe>,
    /// How many more may be made. None, once the system has refused to splice.
    allowance: usize,
}

/// A node's pipes. Clones share them.
#[derive(Clone)]
pub(super) struct PipePool(Arc<Mutex<Spares>>);

impl PipePool {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Spares { idle: Vec::new(), allowance: MOST_PIPES })))
    }

    fn take(&self) -> Option<KernelPipe> {
        let mut spares = self.0.lock();
        spares.idle.pop().or_else(|| {
            spares.allowance = spares.allowance.checked_sub(1)?;
            let (read_end, write_end) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)
                .inspect_err(|_| spares.allowance += 1)
                .ok()?;
            // A chunk that does not start on a page has one page more. A smaller pipe only takes more calls.
            fcntl_setpipe_size(&write_end, 2 * CHUNK_BYTES).ok();
            Some(KernelPipe { read_end, write_end })
        })
    }

    fn give_up(&self, cause: io::Error) {
        log::debug!("values are copied into sockets from now on: {cause}");
        *self.0.lock() = Spares::default();
    }
}

/// One socket's use of the pipes.
pub(super) struct Splicer {
    pool: PipePool,
    /// The pipe that holds the first bytes of the last call's, and how many.
    held: Option<(KernelPipe, usize)>,
}

impl Drop for Splicer {
    fn drop(&mut self) {
        self.pool.0.lock().allowance += usize::from(self.held.is_some());
    }
}

impl Splicer {
    pub fn new(pool: PipePool) -> Self {
        Self { pool, held: None }
    }

    /// Writes the start of `bytes`, as `write` does. The next call must go on from there. Returns nothing if
    /// they have to be copied after all.
    pub fn write(&mut self, socket: &Socket, bytes: &[u8]) -> Option<io::Result<usize>> {
        let (pipe, held) = self.held.take().or_else(|| self.fill(bytes))?;
        let moved = {
            // Unlike `sendmsg`, this call has no flag against SIGPIPE.
            let _signals = WriteSignalGuard::new();
            splice(&pipe.read_end, None, socket, None, held, SpliceFlags::NONBLOCK).map_err(io::Error::from)
        };
        match moved {
            Ok(count) if count == held => self.pool.0.lock().idle.push(pipe),
            Ok(count) => self.held = Some((pipe, held - count)),
            Err(cause) if is_refusal(&cause) => {
                self.pool.give_up(cause);
                return None;
            }
            Err(_) => self.held = Some((pipe, held)),
        }
        Some(moved)
    }

    fn fill(&self, bytes: &[u8]) -> Option<(KernelPipe, usize)> {
        let pipe = self.pool.take()?;
        // SAFETY: this is a pipe's writing end, so the kernel only reads the bytes.
        let filled =
            unsafe { vmsplice(&pipe.write_end, &[IoSliceRaw::from_slice(bytes)], SpliceFlags::NONBLOCK) };
        filled.map(|count| (pipe, count)).map_err(|cause| self.pool.give_up(cause.into())).ok()
    }
}

/// Whether a sandbox or an old kernel does not allow the call at all.
fn is_refusal(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::Unsupported | ErrorKind::PermissionDenied | ErrorKind::InvalidInput)
}

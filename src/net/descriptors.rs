//! The numbers of a reactor's sockets, so that a forked child can let go of them.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use socket2::Socket;

/// A set of open sockets. Clones share it.
#[derive(Clone, Default)]
pub struct Descriptors(Arc<Mutex<FxHashSet<RawFd>>>);

/// A socket's place in the set. It must be dropped before the socket is.
pub struct Listed(Descriptors, RawFd);

impl Descriptors {
    pub(super) fn list(&self, socket: &Socket) -> Listed {
        self.0.lock().insert(socket.as_raw_fd());
        Listed(self.clone(), socket.as_raw_fd())
    }

    /// Closes this process's copies. While a child held them, the peers would not see the parent die.
    ///
    /// # Safety
    /// The reactor must never be used or dropped again, as is so in a forked child.
    pub unsafe fn close_all(&self) {
        for descriptor in self.0.try_lock().iter_mut().flat_map(|set| set.drain()) {
            // SAFETY: the descriptor is open, and by the contract its owner will not close it again.
            unsafe { rustix::io::close(descriptor) };
        }
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}

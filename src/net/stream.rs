//! What links need from the world around them.

use std::io::{self, IoSlice, IoSliceMut};
use std::time::Duration;

use crate::base::{Error, Result};
use crate::protocol::{Address, LinkId};
use crate::shm::SharedMemory;

/// A value that is the same at both ends of an encrypted stream, unless someone between them has decrypted it.
pub type ChannelBinding = [u8; 32];

/// A non-blocking byte stream in each direction. Dropping it closes both.
pub trait Stream {
    fn read(&mut self, parts: &mut [IoSliceMut]) -> io::Result<usize>;

    /// The next call must go on from where this one stopped, even if that was `WouldBlock`.
    fn write(&mut self, parts: &[IoSlice]) -> io::Result<usize>;

    /// Whether [`splice`](Self::splice) is any cheaper than a write.
    fn can_splice(&self) -> bool {
        false
    }

    /// Writes `head` and then `values`, whose memory the stream may go on reading until the peer has read
    /// them. The next call must go on from where this one stopped.
    fn splice(&mut self, head: &[IoSlice], values: &[u8]) -> io::Result<usize> {
        self.write(&[head, &[IoSlice::new(values)]].concat())
    }

    /// Takes back the spliced values that the peer has not read.
    fn reset(&mut self) {}

    /// Fails if the peer has [`reset`](Self::reset) the stream, so that what was just read may be anything.
    fn check_intact(&self) -> io::Result<()> {
        Ok(())
    }

    /// Whether the host that was dialled has yet to answer.
    fn is_connecting(&self) -> bool {
        false
    }

    /// Tells the peer that nothing more will be written.
    fn close_write(&mut self) -> io::Result<()>;

    /// The worker's arena, if both ends can reach it.
    fn shared_memory(&self) -> Option<SharedMemory>;

    /// Whether the next read may make the stream writable, with no event to say so.
    fn is_undecided(&self) -> bool {
        false
    }

    /// Whether the stream has ended because one end does not accept what the other sent.
    fn is_rejected(&self) -> bool {
        false
    }

    /// An encrypted stream has one, once anything has been read from it.
    fn channel_binding(&self) -> Option<ChannelBinding> {
        None
    }

    /// Takes in whatever an event would have announced.
    fn refresh(&mut self) {}
}

/// A source of streams and of the time.
pub trait Network {
    type Stream: Stream;

    /// The time since the node started.
    fn now(&self) -> Duration;

    /// Starts to connect. A failure may also show later, as the stream's end.
    fn dial(&mut self, link: LinkId, address: &Address) -> Result<Self::Stream>;

    /// After every stream has been dropped: an error if some peer may still write this node's memory.
    fn hazard(&self) -> Option<Error> {
        None
    }
}

//! Links: connections that shake hands and then carry messages. This module knows nothing of jobs.
//!
//! [`Links`] runs over any [`Stream`] and has no socket of its own, so the simulation uses it too. The
//! [`Reactor`] and its [`Poller`] provide the real streams, on a mio event loop.

mod descriptors;
mod handshake;
mod link;
mod links;
mod lookup;
mod pacing;
mod pipe;
mod poller;
mod reactor;
mod splice;
mod stream;
mod tls;
mod transport;

pub use descriptors::Descriptors;
pub use link::Receiver;
pub use links::{Activity, Ending, LinkOptions, Links};
pub use poller::Poller;
pub use reactor::{Connection, Reactor};
pub use stream::{Network, Stream};
pub use tls::{BlockingTls, TlsAcceptor};
pub use transport::{Transport, address_of_interface, address_towards, resolve};

//! TLS 1.3 on TCP sockets, by rustls.
//!
//! `config` turns a job's token or certificates into [`Tls`], which makes a `session` for each socket. A link's
//! `pipe` reads and writes through that, so everything above it sees an ordinary stream. `blocking` is the same
//! session for the launcher and its agents, which have threads and no event loop.

mod blocking;
mod config;
mod failure;
mod session;
#[cfg(test)]
mod tests;

pub use blocking::{BlockingTls, TlsAcceptor};
pub use config::Tls;
pub use session::TlsSession;

//! A `session` whose calls wait, for the launcher and its agents.
//!
//! They have no secret in common yet, so only the launcher has a certificate. An agent proves itself inside.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustls::ServerConfig;
use rustls::server::WebPkiClientVerifier;
use socket2::Socket;

use super::config::{client_builder, derive_certificate, server_config, trust};
use super::failure::Credentials;
use super::session::TlsSession;
use crate::base::{Context, Error, Result};

/// The listening end, with a key that exists only in this process.
pub struct TlsAcceptor {
    config: Arc<ServerConfig>,
    /// What callers must be told to expect. It is no secret.
    pub certificate: Vec<u8>,
}

impl TlsAcceptor {
    /// Makes a new key.
    pub fn new() -> Result<Self> {
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).context(|| "cannot make a key")?;
        let own = derive_certificate(&secret)?;
        let certificate = own.cert[0].to_vec();
        let config = server_config(WebPkiClientVerifier::no_client_auth(), Arc::new(own.into()))?;
        Ok(Self { config, certificate })
    }

    /// Shakes hands with a caller.
    pub fn accept(&self, stream: TcpStream) -> Result<BlockingTls> {
        BlockingTls::open(TlsSession::server(self.config.clone(), Credentials::Launcher)?, stream)
    }
}

/// An encrypted connection. One clone may read while another writes. Reads keep to the stream's timeout.
#[derive(Clone)]
pub struct BlockingTls {
    socket: Arc<Socket>,
    session: Arc<Mutex<TlsSession>>,
}

impl BlockingTls {
    /// Shakes hands with the [`TlsAcceptor`] that has this certificate, and no other.
    pub fn connect(stream: TcpStream, certificate: &[u8]) -> Result<Self> {
        let config = client_builder(trust(vec![certificate.to_vec().into()])?)?.with_no_client_auth();
        Self::open(TlsSession::client(Arc::new(config), Credentials::Launcher)?, stream)
    }

    fn open(mut session: TlsSession, stream: TcpStream) -> Result<Self> {
        let socket = Socket::from(stream);
        session.shake_hands(&socket).and_then(|()| socket.set_nonblocking(true)).map_err(Error::new)?;
        Ok(Self { socket: Arc::new(socket), session: Arc::new(Mutex::new(session)) })
    }

    /// Repeats a call until it goes through. The session is free for the other direction in between.
    fn retry(
        &self,
        direction: PollFlags,
        mut call: impl FnMut(&mut TlsSession, &Socket) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match call(&mut self.session.lock(), &self.socket) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
            let timeout = self.socket.read_timeout()?.filter(|_| direction == PollFlags::IN);
            let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
            if retry_on_intr(|| poll(&mut [PollFd::new(&self.socket, direction)], timeout.as_ref()))? == 0 {
                return Err(ErrorKind::TimedOut.into());
            }
        }
    }
}

impl Read for BlockingTls {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.retry(PollFlags::IN, |session, socket| session.read(socket, &mut [IoSliceMut::new(bytes)]))
    }
}

impl Write for BlockingTls {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(PollFlags::OUT, |session, socket| session.write(socket, &[IoSlice::new(bytes)]))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

//! The real network: listeners and sockets on a mio poll.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Interest, Poll, Registry, Token, Waker};
use rustix::net::{SendAncillaryBuffer, SendFlags, SocketFlags, accept_with, connect_unspec, sendmsg};
use socket2::Socket;

use super::descriptors::{Descriptors, Listed};
use super::links::Links;
use super::lookup::NameLookup;
use super::pipe::Pipe;
use super::poller::Poller;
use super::splice::{PipePool, Splicer};
use super::stream::{ChannelBinding, Network, Stream};
use super::tls::TlsSession;
use super::transport::{Listener, Transport, is_same_user, least_round_trip, resolve};
use crate::base::clock::monotonic_ns;
use crate::base::limits::explain;
use crate::base::{Context, Error, Result, error};
use crate::protocol::{Address, LinkId};
use crate::shm::{Arena, BYTES, ROOM, SharedMemory};
use crate::wire::SocketType;

const WAKER: Token = Token(0);
const LISTENERS: Token = Token(1);
/// How soon to try again to accept a connection that could not be.
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);

/// A pipe that the poll watches.
pub struct Connection {
    _listed: Listed,
    pipe: Pipe,
    registry: Arc<Registry>,
    token: Token,
    /// Only on TCP without TLS.
    splicer: Option<Splicer>,
}

impl Connection {
    /// The shortest recent round trip, on a TCP link.
    pub fn least_round_trip(&self) -> Option<Duration> {
        least_round_trip(&self.pipe.socket)
    }
}

impl Stream for Connection {
    fn read(&mut self, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        let was_undecided = self.pipe.is_undecided();
        let outcome = self.pipe.read(parts);
        if was_undecided && self.pipe.rings().is_some() {
            // Otherwise each wake-up that the peer reads would wake this end too, as room to write.
            self.registry.reregister(
                &mut SourceFd(&self.pipe.socket.as_raw_fd()),
                self.token,
                Interest::READABLE,
            )?;
        }
        outcome
    }

    fn write(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        self.pipe.write(parts)
    }

    fn can_splice(&self) -> bool {
        self.splicer.is_some()
    }

    fn splice(&mut self, head: &[IoSlice], values: &[u8]) -> io::Result<usize> {
        let socket = &self.pipe.socket;
        if !head.is_empty() {
            let flags = SendFlags::NOSIGNAL | SendFlags::MORE;
            return Ok(sendmsg(socket, head, &mut SendAncillaryBuffer::default(), flags)?);
        }
        let spliced = self.splicer.as_mut().and_then(|splicer| splicer.write(socket, values));
        spliced.unwrap_or_else(|| self.pipe.write(&[IoSlice::new(values)]))
    }

    fn reset(&mut self) {
        // Unlike a close, this takes effect even if a forked child has the socket too.
        connect_unspec(&self.pipe.socket).ok();
    }

    fn check_intact(&self) -> io::Result<()> {
        // A write may have taken the socket's error already, but it has no peer any more.
        self.pipe.socket.peer_addr().map(drop).map_err(|_| ErrorKind::ConnectionReset.into())
    }

    fn is_connecting(&self) -> bool {
        self.pipe.socket.peer_addr().is_err()
    }

    fn close_write(&mut self) -> io::Result<()> {
        self.pipe.socket.shutdown(Shutdown::Write)
    }

    fn shared_memory(&self) -> Option<SharedMemory> {
        self.pipe.shared_memory().cloned()
    }

    fn is_undecided(&self) -> bool {
        self.pipe.is_undecided()
    }

    fn is_rejected(&self) -> bool {
        self.pipe.tls().is_some_and(TlsSession::has_failed)
    }

    fn channel_binding(&self) -> Option<ChannelBinding> {
        self.pipe.tls()?.channel_binding()
    }

    fn refresh(&mut self) {
        self.pipe.drain_wake_ups();
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.pipe.revoke_arena();
        // A child that has been forked, and has yet to exec, may hold the socket open, and with it its place in the poll.
        self.registry.deregister(&mut SourceFd(&self.pipe.socket.as_raw_fd())).ok();
        self.pipe.socket.shutdown(Shutdown::Both).ok();
    }
}

/// Makes a node's connections, and says which of them are ready.
pub struct Reactor {
    registry: Arc<Registry>,
    transport: Transport,
    pipes: PipePool,
    followed: Option<NameLookup>,
    pub descriptors: Descriptors,
    /// What a worker offers to the servers on its host.
    pub arena: Option<Arena>,
    /// The one that anyone dials, and then perhaps the one for workers on this host.
    listeners: Vec<(Listed, Listener)>,
    /// Why connections may be waiting that could not be accepted, and since when.
    pub accept_failure: Option<(Error, Duration)>,
    /// When the node started, on the monotonic clock.
    pub started_ns: u64,
}

impl Reactor {
    /// A reactor with no sockets, its poller, and a waker that interrupts the poller.
    pub fn new(transport: Transport) -> Result<(Self, Poller, Waker)> {
        let poll = Poll::new().map_err(explain)?;
        let waker = Waker::new(poll.registry(), WAKER).map_err(explain)?;
        let reactor = Self {
            registry: Arc::new(poll.registry().try_clone().map_err(explain)?),
            transport,
            pipes: PipePool::new(),
            followed: None,
            descriptors: Descriptors::default(),
            arena: None,
            listeners: Vec::new(),
            accept_failure: None,
            started_ns: monotonic_ns(),
        };
        Ok((reactor, Poller::new(poll), waker))
    }

    /// Says that this address will be dialled repeatedly, and that its name may come to mean another host.
    pub fn follow(&mut self, address: Address) {
        self.followed = NameLookup::new(address, resolve);
    }

    /// Starts listening, and returns the port.
    pub fn listen(&mut self, address: SocketAddr) -> Result<u16> {
        self.transport.listen(address).and_then(|listener| self.add_listener(listener)).map_err(explain)
    }

    /// Lets the workers on this host reach the listener at `address` through shared memory.
    pub fn listen_nearby(&mut self, address: SocketAddr) -> io::Result<()> {
        self.add_listener(self.transport.listen_nearby(address)?).map(drop)
    }

    pub fn stop_listening(&mut self) {
        self.listeners.clear();
        self.accept_failure = None;
    }

    fn add_listener(&mut self, listener: Listener) -> io::Result<u16> {
        self.registry.register(&mut SourceFd(&listener.socket.as_raw_fd()), LISTENERS, Interest::READABLE)?;
        let port = listener.port;
        self.listeners.push((self.descriptors.list(&listener.socket), listener));
        Ok(port)
    }

    /// The pipe of a socket that no memory is shared over.
    fn pipe(&self, socket: Socket, side: SocketType) -> Result<Pipe> {
        let Some(tls) = self.transport.tls.as_ref().filter(|_| !self.transport.unix) else {
            return Ok(Pipe::plain(socket));
        };
        Ok(Pipe::encrypted(socket, if side == SocketType::Dealer { tls.dial()? } else { tls.accept()? }))
    }

    fn watch(&self, link: LinkId, pipe: Pipe) -> Result<Connection> {
        let token = Token(link as usize);
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.registry.register(&mut SourceFd(&pipe.socket.as_raw_fd()), token, interest).map_err(explain)?;
        let is_tcp = || pipe.socket.local_addr().is_ok_and(|address| address.as_socket().is_some());
        let can_splice = self.transport.zero_copy && pipe.tls().is_none() && is_tcp();
        Ok(Connection {
            splicer: can_splice.then(|| Splicer::new(self.pipes.clone())),
            _listed: self.descriptors.list(&pipe.socket),
            pipe,
            registry: self.registry.clone(),
            token,
        })
    }

    /// Tells the `links` what the last wait found, and adds those that have been accepted.
    pub fn notice(&mut self, poller: &mut Poller, links: &mut Links<Connection>) {
        if std::mem::take(&mut links.have_streams_changed) {
            let rings = links.streams().filter_map(|(id, stream)| Some((id, stream.pipe.rings()?.clone())));
            poller.rings = rings.collect();
        }
        let mut may_accept = self.accept_failure.is_some();
        for event in &poller.events {
            may_accept |= event.token() == LISTENERS;
            let id = event.token().0 as LinkId;
            links.refresh(id, event.is_read_closed() || event.is_error());
            links.mark(id, event.is_readable(), event.is_writable());
        }
        for (id, rings) in &poller.rings {
            let news = rings.take_news();
            if news != 0 {
                links.mark(*id, news & BYTES != 0, news & ROOM != 0);
            }
        }
        if may_accept {
            let since = self.accept_failure.take().map(|(_, since)| since);
            if let Err(error) =
                (0..self.listeners.len()).try_for_each(|listener| self.accept(listener, links))
            {
                if since.is_none() {
                    log::warn!("cannot accept a connection: {error}");
                }
                self.accept_failure = Some((error, since.unwrap_or(self.now())));
            }
        }
    }

    /// Accepts every connection that waits at one listener.
    fn accept(&self, listener: usize, links: &mut Links<Connection>) -> Result<()> {
        loop {
            let accepted =
                accept_with(&self.listeners[listener].1.socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
            let socket = match accepted.map_err(io::Error::from) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                accepted => accepted.map_err(explain)?.into(),
            };
            let most = self.transport.max_strangers;
            if links.has_strangers(most) {
                log::debug!("closed a connection at once, because {most} strangers are connected");
            } else if listener == 0 {
                let pipe = self.pipe(socket, SocketType::Router)?;
                links.add(SocketType::Router, None, |link| self.watch(link, pipe))?;
            } else if is_same_user(&socket) {
                links.add(SocketType::Router, None, |link| self.watch(link, Pipe::await_offer(socket)))?;
            }
        }
    }

    /// How long the poller may sleep, as far as the sockets are concerned.
    pub fn timeout(&self, links: &Links<Connection>) -> Option<Duration> {
        match links.are_busy() || links.have_streams_changed {
            true => Some(Duration::ZERO),
            false => self.accept_failure.as_ref().map(|_| ACCEPT_PAUSE),
        }
    }
}

impl Network for Reactor {
    type Stream = Connection;

    fn now(&self) -> Duration {
        Duration::from_nanos(monotonic_ns() - self.started_ns)
    }

    fn dial(&mut self, link: LinkId, address: &Address) -> Result<Connection> {
        let now = self.now();
        let target = match self.followed.as_mut().filter(|lookup| lookup.name == *address) {
            Some(lookup) => lookup.address(now)?,
            None => resolve(&address.host, address.port)?,
        };
        let nearby = self.arena.as_ref().and_then(|arena| {
            let offered = self.transport.dial_nearby(target).and_then(|socket| Pipe::offer(socket, arena));
            offered.inspect_err(|cause| log::trace!("no shared memory with {address}: {cause}")).ok()
        });
        let dial = || self.pipe(self.transport.dial(target).map_err(explain)?, SocketType::Dealer);
        let pipe = nearby.map_or_else(dial, Ok);
        pipe.and_then(|pipe| self.watch(link, pipe)).context(|| format!("cannot connect to {address}"))
    }

    fn hazard(&self) -> Option<Error> {
        self.arena.as_ref().filter(|arena| !arena.is_usable()).map(|_| {
            error!("a server is frozen in the middle of a write, so part of an output may still change if it wakes")
        })
    }
}

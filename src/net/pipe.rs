//! A link's two byte streams: a socket, perhaps under TLS, or on one host rings in shared memory.
//!
//! A worker offers the rings and its arena with the first byte on a Unix socket, and the server answers
//! with one byte. If it declines, the socket carries the streams. Otherwise the socket carries only
//! wake-ups, and its closing still shows that the peer has gone.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use socket2::Socket;

use super::tls::TlsSession;
use super::transport::send;
use crate::shm::{Arena, End, PeerArena, Rings, Segment, SharedMemory};

/// The layout of the rings. A server that accepts them repeats it.
const VERSION: u8 = 1;

/// How long a server gets to finish the write that it has begun, and how long once it has closed its socket.
const WRITE_TIME: Duration = Duration::from_secs(1);
const LAST_WRITE_TIME: Duration = Duration::from_millis(100);

/// Room for the two descriptors of an offer.
type Ancillary = [MaybeUninit<u8>; rustix::cmsg_space!(ScmRights(2))];

enum Carrier {
    Socket,
    Tls(Box<TlsSession>),
    Offered(Arc<Rings>, Arena),
    AwaitingOffer,
    Rings(Arc<Rings>, SharedMemory),
}

pub(super) struct Pipe {
    pub socket: Socket,
    carrier: Carrier,
    /// Whether the socket beside the rings has closed.
    is_closed: bool,
}

impl Pipe {
    fn new(socket: Socket, carrier: Carrier) -> Self {
        Self { socket, carrier, is_closed: false }
    }

    pub fn plain(socket: Socket) -> Self {
        Self::new(socket, Carrier::Socket)
    }

    pub fn encrypted(socket: Socket, session: TlsSession) -> Self {
        Self::new(socket, Carrier::Tls(Box::new(session)))
    }

    /// A worker's end, on a connected Unix socket.
    pub fn offer(socket: Socket, arena: &Arena) -> io::Result<Self> {
        let segment = Rings::segment()?;
        let rings = Rings::open(&segment, End::Worker)?;
        let files = [segment.as_fd(), arena.segment().as_fd()];
        let mut space: Ancillary = [MaybeUninit::uninit(); _];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(&files));
        sendmsg(&socket, &[IoSlice::new(&[VERSION])], &mut ancillary, SendFlags::NOSIGNAL)?;
        Ok(Self::new(socket, Carrier::Offered(Arc::new(rings), arena.clone())))
    }

    /// A server's end.
    pub fn await_offer(socket: Socket) -> Self {
        Self::new(socket, Carrier::AwaitingOffer)
    }

    /// Whether the two ends have yet to agree on what carries the streams.
    pub fn is_undecided(&self) -> bool {
        matches!(self.carrier, Carrier::Offered(..) | Carrier::AwaitingOffer)
            || self.tls().is_some_and(TlsSession::is_handshaking)
    }

    pub fn tls(&self) -> Option<&TlsSession> {
        if let Carrier::Tls(session) = &self.carrier { Some(session) } else { None }
    }

    pub fn rings(&self) -> Option<&Arc<Rings>> {
        if let Carrier::Rings(rings, _) = &self.carrier { Some(rings) } else { None }
    }

    pub fn shared_memory(&self) -> Option<&SharedMemory> {
        if let Carrier::Rings(_, shared) = &self.carrier { Some(shared) } else { None }
    }

    /// Reads the offer or the answer to it. A peer that has closed is left for the next read to find.
    fn decide(&mut self) -> io::Result<Carrier> {
        let mut byte = [0];
        let mut space: Ancillary = [MaybeUninit::uninit(); _];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        recvmsg(&self.socket, &mut [IoSliceMut::new(&mut byte)], &mut ancillary, RecvFlags::CMSG_CLOEXEC)?;
        if let Carrier::Offered(rings, arena) = &self.carrier {
            return Ok(match byte {
                [VERSION] => Carrier::Rings(rings.clone(), SharedMemory::Own(arena.clone())),
                _ => Carrier::Socket,
            });
        }
        let accept = |message| {
            let (RecvAncillaryMessage::ScmRights(files), [VERSION]) = (message, byte) else { return None };
            let mut segments = files.map(Segment::received);
            let rings = Arc::new(Rings::open(&segments.next()?.ok()?, End::Server).ok()?);
            let arena = PeerArena::new(segments.next()?.ok()?, rings.clone());
            Some(Carrier::Rings(rings, SharedMemory::Peer(arena)))
        };
        let accepted = ancillary.drain().next().and_then(accept);
        self.send_byte(if accepted.is_some() { VERSION } else { 0 });
        Ok(accepted.unwrap_or(Carrier::Socket))
    }

    /// Empties the socket beside the rings, so that the next wake-up fits and a close is seen. It must
    /// be done at each of the socket's events, even while the link is left unread.
    pub fn drain_wake_ups(&mut self) {
        // A peer that sends more than this raises more events.
        for _ in (0..16).take_while(|_| matches!(self.carrier, Carrier::Rings(..))) {
            match (&self.socket).read(&mut [0; 1024]) {
                Ok(1..) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                _ => return self.is_closed = true,
            }
        }
    }

    /// On a worker's end: takes the arena out of the server's reach. If that fails, the arena is retired.
    pub fn revoke_arena(&mut self) {
        let Carrier::Rings(rings, SharedMemory::Own(arena)) = &self.carrier else { return };
        let (rings, arena) = (rings.clone(), arena.clone());
        let began = Instant::now();
        while !rings.fence().close() {
            self.drain_wake_ups();
            // A server that was killed in mid-write has closed its socket, and never finishes.
            if self.is_closed && began.elapsed() > LAST_WRITE_TIME {
                return;
            }
            if began.elapsed() > WRITE_TIME {
                return arena.retire();
            }
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// It fails only if the peer has gone, which reading finds, or has wake-ups that it has yet to hear.
    fn send_byte(&self, byte: u8) {
        rustix::net::send(&self.socket, &[byte], SendFlags::NOSIGNAL).ok();
    }

    pub fn read(&mut self, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        if let Carrier::Tls(session) = &mut self.carrier {
            return session.read(&self.socket, parts);
        }
        if self.is_undecided() {
            self.carrier = self.decide()?;
            self.drain_wake_ups();
        }
        let Carrier::Rings(rings, _) = &self.carrier else { return (&self.socket).read_vectored(parts) };
        match self.moved(rings.read(parts)?) {
            Err(_) if self.is_closed => Ok(0),
            outcome => outcome,
        }
    }

    pub fn write(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        match &mut self.carrier {
            Carrier::Socket => send(&self.socket, parts),
            Carrier::Tls(session) => session.write(&self.socket, parts),
            Carrier::Rings(rings, _) => rings.write(parts).and_then(|moved| self.moved(moved)),
            _ => Err(ErrorKind::WouldBlock.into()),
        }
    }

    fn moved(&self, (count, peer_sleeps): (usize, bool)) -> io::Result<usize> {
        if peer_sleeps {
            self.send_byte(0);
        }
        if count > 0 { Ok(count) } else { Err(ErrorKind::WouldBlock.into()) }
    }
}

#[cfg(test)]
mod tests {
    use socket2::{Domain, Type};

    use super::*;

    fn pair() -> [Pipe; 2] {
        let (near, far) = Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap();
        let mut pipes = [Pipe::await_offer(far), Pipe::offer(near, &Arena::new().unwrap()).unwrap()];
        pipes.iter_mut().for_each(|pipe| assert_eq!(read(pipe).unwrap_err().kind(), ErrorKind::WouldBlock));
        pipes
    }

    fn read(pipe: &mut Pipe) -> io::Result<usize> {
        pipe.read(&mut [IoSliceMut::new(&mut [0; 8])])
    }

    #[test]
    fn an_arena_that_a_frozen_server_is_writing_is_retired() {
        let [server, mut worker] = pair();
        let Some(SharedMemory::Own(arena)) = worker.shared_memory().cloned() else { panic!("no arena") };
        server.rings().unwrap().fence().pass(|| worker.revoke_arena());
        assert!(!arena.is_usable());
    }

    #[test]
    fn a_close_behind_wake_ups_is_seen_after_the_last_bytes() {
        let [mut server, mut worker] = pair();
        (0..10_000).for_each(|_| worker.send_byte(0));
        worker.write(&[IoSlice::new(b"bye")]).unwrap();
        drop(worker);
        server.drain_wake_ups();
        assert_eq!([(); 2].map(|()| read(&mut server).unwrap()), [3, 0]);
    }
}

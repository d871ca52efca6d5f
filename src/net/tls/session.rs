//! One socket's encryption. Its reads and writes behave as the socket's own do, and carry out the handshake.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::Ipv4Addr;
use std::ops::Range;
use std::sync::Arc;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};
use socket2::Socket;

use super::failure::{Credentials, explain};
use crate::base::{Error, Result};
use crate::net::stream::ChannelBinding;
use crate::net::transport::send;
use crate::wire::Opening;

/// The most that one write encrypts. It is still in the cache when the kernel copies it.
const WRITE_BYTES: usize = 128 << 10;
/// rustls reads 4 KiB at a time, so the socket is read into a buffer that doubles while reads keep filling it.
const FIRST_BUFFER: usize = 2 << 10;
const LARGEST_BUFFER: usize = 128 << 10;

pub struct TlsSession {
    connection: Connection,
    credentials: Credentials,
    /// What has been read from the socket, and the part of it that rustls has yet to see.
    buffer: Vec<u8>,
    unread: Range<usize>,
    /// What the peer's first bytes were, once there are any.
    opening: Option<Opening>,
    /// How many bytes have been encrypted that [`write`](Self::write) has yet to report.
    unreported: usize,
    failure: Option<String>,
}

struct SocketWriter<'a>(&'a Socket);

impl Write for SocketWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        send(self.0, parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl TlsSession {
    pub(super) fn client(config: Arc<ClientConfig>, credentials: Credentials) -> Result<Self> {
        // No name is checked, and an address is not sent.
        let connection = ClientConnection::new(config, ServerName::from(Ipv4Addr::UNSPECIFIED));
        Ok(Self::new(connection.map_err(Error::new)?.into(), credentials))
    }

    pub(super) fn server(config: Arc<ServerConfig>, credentials: Credentials) -> Result<Self> {
        Ok(Self::new(ServerConnection::new(config).map_err(Error::new)?.into(), credentials))
    }

    fn new(mut connection: Connection, credentials: Credentials) -> Self {
        connection.set_buffer_limit(Some(WRITE_BYTES));
        Self {
            connection,
            credentials,
            buffer: vec![0; FIRST_BUFFER],
            unread: 0..0,
            opening: None,
            unreported: 0,
            failure: None,
        }
    }

    pub fn is_handshaking(&self) -> bool {
        self.connection.is_handshaking()
    }

    /// What only the two ends of this session know, once it is open (RFC 9266).
    pub fn channel_binding(&self) -> Option<ChannelBinding> {
        self.connection.export_keying_material([0; _], b"EXPORTER-Channel-Binding", Some(b"")).ok()
    }

    /// Whether TLS itself has ended the session, and not the socket.
    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Has new keys taken over, as rustls does by itself after 16 million records.
    #[cfg(test)]
    pub(super) fn refresh_keys(&mut self) {
        self.connection.refresh_traffic_keys().unwrap();
    }

    fn check(&self) -> io::Result<()> {
        self.failure.clone().map_or(Ok(()), |cause| Err(io::Error::new(ErrorKind::InvalidData, cause)))
    }

    /// Does the whole handshake on a socket that blocks.
    pub(super) fn shake_hands(&mut self, socket: &Socket) -> io::Result<()> {
        self.flush(socket)?;
        while self.is_handshaking() {
            if self.unread.is_empty() && self.fill(socket)? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            self.decrypt(socket)?;
        }
        Ok(())
    }

    /// Fills `parts`, unless the socket runs empty first. A session's end is the socket's: the messages inside
    /// say whether it came too soon.
    pub fn read(&mut self, socket: &Socket, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        self.check()?;
        let mut count = 0;
        let mut is_drained = false;
        for mut part in parts.iter_mut().map(|part| &mut part[..]) {
            while !part.is_empty() {
                match self.connection.reader().read(part) {
                    Ok(0) => return Ok(count),
                    Ok(taken) => {
                        count += taken;
                        part = &mut part[taken..];
                    }
                    Err(_) if !self.unread.is_empty() => self.decrypt(socket)?,
                    Err(_) if is_drained && count > 0 => return Ok(count),
                    Err(_) => match self.fill(socket) {
                        Ok(filled @ 1..) => is_drained = filled < self.buffer.len(),
                        ending if count == 0 => return ending,
                        _ => return Ok(count),
                    },
                }
            }
        }
        Ok(count)
    }

    /// Reads the socket once.
    fn fill(&mut self, mut socket: &Socket) -> io::Result<usize> {
        if self.unread.end == self.buffer.len() && self.buffer.len() < LARGEST_BUFFER {
            self.buffer.resize(2 * self.buffer.len(), 0);
        }
        self.unread = 0..socket.read(&mut self.buffer)?;
        self.opening.get_or_insert_with(|| Opening::of(&self.buffer[self.unread.clone()]));
        Ok(self.unread.end)
    }

    /// Gives rustls some of what has been read, and sends its answer to a handshake or to a failure.
    fn decrypt(&mut self, socket: &Socket) -> io::Result<()> {
        let is_open = !self.is_handshaking();
        match self.connection.read_tls(&mut &self.buffer[self.unread.clone()])? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count => self.unread.start += count,
        }
        if let Err(error) = self.connection.process_new_packets() {
            self.failure = Some(explain(&error, self.credentials, self.opening.unwrap_or_default(), is_open));
        }
        if !is_open || self.has_failed() {
            // The next write sends what is left, or finds out why it cannot.
            self.flush(socket).ok();
        }
        self.check()
    }

    /// Bytes count as written only once the socket has their records, so the caller alone knows what is still to
    /// be sent. After `WouldBlock` it must offer the same bytes again.
    pub fn write(&mut self, socket: &Socket, parts: &[IoSlice]) -> io::Result<usize> {
        self.check()?;
        self.flush(socket)?;
        if self.is_handshaking() {
            return Err(ErrorKind::WouldBlock.into());
        }
        if self.unreported == 0 {
            self.unreported = self.connection.writer().write_vectored(parts)?;
            self.flush(socket)?;
        }
        let count = self.unreported.min(parts.iter().map(|part| part.len()).sum());
        self.unreported -= count;
        Ok(count)
    }

    fn flush(&mut self, socket: &Socket) -> io::Result<()> {
        while self.connection.wants_write() {
            self.connection.write_tls(&mut SocketWriter(socket))?;
        }
        Ok(())
    }
}

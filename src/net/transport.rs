//! Opening sockets, and finding the addresses to open them on.

use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};
use socket2::{Domain, SockAddr, Socket, Type};

use super::tls::Tls;
use crate::base::limits::explain;
use crate::base::settings::{Environment, Settings, Token};
use crate::base::{Context, Result, error};

/// How many strangers may be connected while every member is shaking hands too.
const SPARE_LINKS: usize = 128;
/// The most that a socket holds before the network takes it. No urgent message can overtake those bytes.
const UNSENT_BYTES: u32 = 512 << 10;

/// The first address of `host`. Stock nodes speak only IPv4, so that comes first.
pub fn resolve(host: &str, port: u16) -> Result<SocketAddr> {
    let addresses = (host, port).to_socket_addrs().context(|| format!("cannot resolve the host {host:?}"))?;
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| error!("the host {host:?} has no address"))
}

/// The address of the network interface `name`.
pub fn address_of_interface(name: &str) -> Result<IpAddr> {
    let interfaces = if_addrs::get_if_addrs().context(|| "cannot list the network interfaces")?;
    let addresses =
        interfaces.iter().filter(|interface| interface.name == name).map(|interface| interface.ip());
    addresses
        .min_by_key(IpAddr::is_ipv6)
        .ok_or_else(|| error!("no network interface {name:?} has an address"))
}

/// This host's address on the route to `peer`. Nothing is sent.
pub fn address_towards(peer: SocketAddr) -> Result<IpAddr> {
    let probe = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" });
    let local = probe.and_then(|probe| probe.connect(peer).and_then(|()| probe.local_addr()));
    Ok(local.map_err(explain).context(|| format!("no route to {peer}"))?.ip())
}

/// The shortest round trip that the kernel has lately seen on a TCP socket. Unlike the average, it
/// does not grow when the peer's program is slow to answer.
pub(super) fn least_round_trip(socket: &Socket) -> Option<Duration> {
    /// Where `tcpi_min_rtt` lies in Linux's `tcp_info`, in 32-bit words. libc's struct stops short of it.
    const MIN_RTT: usize = 37;
    let mut info = [0u32; MIN_RTT + 1];
    let mut len = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `info`, which has that many.
    unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            info.as_mut_ptr().cast(),
            &mut len,
        )
    };
    (1..u32::MAX).contains(&info[MIN_RTT]).then(|| Duration::from_micros(info[MIN_RTT].into()))
}

/// Writes to a socket. Without the flag, a closed peer would kill the host process with SIGPIPE.
pub(super) fn send(socket: &Socket, parts: &[IoSlice]) -> io::Result<usize> {
    Ok(sendmsg(socket, parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)?)
}

/// How this node's sockets are made.
#[derive(Clone, Debug, Default)]
pub struct Transport {
    /// Under `DMLC_LOCAL` a port names the Unix socket `/tmp/<port>`, as on stock.
    pub unix: bool,
    /// The TCP congestion control, if not the usual one.
    pub congestion: Option<String>,
    /// Whether large values are spliced into TCP sockets.
    pub zero_copy: bool,
    pub token: Option<Token>,
    /// What encrypts every TCP socket, if anything does.
    pub tls: Option<Tls>,
    /// How many links may be open to peers that are not known to be members.
    pub max_strangers: usize,
}

/// A listening socket.
pub struct Listener {
    pub(super) socket: Socket,
    pub(super) port: u16,
    path: Option<PathBuf>,
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.path.as_ref().map(std::fs::remove_file) {
            log::debug!("cannot remove the socket file: {error}");
        }
    }
}

fn socket_path(port: u16) -> PathBuf {
    format!("/tmp/{port}").into()
}

/// Whether the far end of a Unix socket belongs to this process's user. Anyone may take any abstract name.
pub(super) fn is_same_user(socket: &Socket) -> bool {
    rustix::net::sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

impl Transport {
    pub fn new(settings: &Settings) -> Result<Self> {
        let max_strangers = SPARE_LINKS + (settings.workers + settings.servers) as usize;
        Ok(Self {
            unix: settings.unix_sockets,
            congestion: settings.congestion.clone(),
            zero_copy: settings.zero_copy,
            token: settings.token.clone(),
            tls: settings.tls.as_ref().map(Tls::new).transpose()?,
            max_strangers,
        })
    }

    /// That of an observer, which only dials.
    pub fn for_observer(env: &Environment) -> Result<Self> {
        let tls = env.tls()?.as_ref().map(Tls::new).transpose()?;
        Ok(Self { unix: env.flag("DMLC_LOCAL")?, token: env.token(), tls, ..Self::default() })
    }

    fn socket(&self, address: SocketAddr) -> io::Result<(Socket, SockAddr)> {
        let target = if self.unix { SockAddr::unix(socket_path(address.port()))? } else { address.into() };
        let socket = Socket::new(target.domain(), Type::STREAM.nonblocking(), None)?;
        if self.unix {
            return Ok((socket, target));
        }
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_notsent_lowat(UNSENT_BYTES)?;
        match &self.congestion {
            Some(name) => socket.set_tcp_congestion(name.as_bytes()).map_err(|cause| {
                io::Error::other(format!(
                    "KVSCOPE_TCP_CONGESTION is {name:?}, which the kernel refuses: {cause}"
                ))
            })?,
            // Loopback has no congestion, and an algorithm that paces, such as BBR, only slows it.
            None if address.ip().is_loopback() => {
                let accepted = ["cubic", "reno"]
                    .into_iter()
                    .find(|name| socket.set_tcp_congestion(name.as_bytes()).is_ok());
                log::trace!("congestion control on loopback: {accepted:?}");
            }
            None => {}
        }
        Ok((socket, target))
    }

    /// Listens at `address`. Port 0 picks a free one. Accepted sockets inherit the options.
    pub(super) fn listen(&self, mut address: SocketAddr) -> io::Result<Listener> {
        if self.unix && address.port() == 0 {
            let mut ports = std::iter::repeat_with(|| fastrand::u16(10_000..)).take(1000);
            address
                .set_port(ports.find(|&port| !socket_path(port).exists()).ok_or(io::ErrorKind::AddrInUse)?);
        }
        let path = self.unix.then(|| socket_path(address.port()));
        if let Some(path) = &path {
            let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
            if is_socket
                && UnixStream::connect(path).is_err_and(|e| e.kind() == io::ErrorKind::ConnectionRefused)
            {
                std::fs::remove_file(path)?;
            }
        }
        let (socket, target) = self.socket(address)?;
        socket.set_reuse_address(true)?;
        socket.bind(&target)?;
        socket.listen(4096)?;
        let port = socket.local_addr()?.as_socket().unwrap_or(address).port();
        Ok(Listener { socket, port, path })
    }

    /// The socket by which a server at `address` is reached from its own host. An abstract name leaves
    /// no file behind, and is seen only within one network namespace.
    fn nearby_socket(&self, address: SocketAddr) -> io::Result<(Socket, SockAddr)> {
        let name = format!("\0kvscope/{}/{address}", if self.unix { "unix" } else { "tcp" });
        Ok((Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?, SockAddr::unix(name)?))
    }

    /// Listens for the workers on this host, beside the listener at `address`.
    pub(super) fn listen_nearby(&self, address: SocketAddr) -> io::Result<Listener> {
        let (socket, name) = self.nearby_socket(address)?;
        socket.bind(&name)?;
        socket.listen(4096)?;
        Ok(Listener { socket, port: address.port(), path: None })
    }

    /// Connects to the server at `address`, if it is on this host and shares memory.
    pub(super) fn dial_nearby(&self, address: SocketAddr) -> io::Result<Socket> {
        let (socket, name) = self.nearby_socket(address)?;
        socket.connect(&name)?;
        if is_same_user(&socket) { Ok(socket) } else { Err(io::ErrorKind::PermissionDenied.into()) }
    }

    /// Starts to connect. The socket becomes writable, or fails, when that is over.
    pub(super) fn dial(&self, address: SocketAddr) -> io::Result<Socket> {
        let (socket, target) = self.socket(address)?;
        match socket.connect(&target) {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => Err(error),
            // A socket that dials a free port on its own host can be given that very port.
            _ if !self.unix && socket.local_addr()? == target => Err(io::ErrorKind::ConnectionRefused.into()),
            _ => Ok(socket),
        }
    }
}

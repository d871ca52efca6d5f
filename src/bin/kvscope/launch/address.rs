//! Finds the one address at which a cluster's hosts reach this machine, for `remote`, and the route back to
//! it, for an `agent`.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use kvscope::{Error, Result};
use socket2::{SockRef, TcpKeepalive};

pub const ADVICE: &str =
    "set DMLC_PS_ROOT_URI to an address of the launcher's machine that every host can reach";

/// The address that the user's settings name, if they name one.
pub fn chosen() -> Result<Option<IpAddr>> {
    let setting = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    if let Some(host) = setting("DMLC_PS_ROOT_URI") {
        let ip = resolve(&host).map(|address| address.ip()).filter(|&ip| is_own(ip));
        let refusal =
            || Error::new(format!("DMLC_PS_ROOT_URI is {host:?}, which is not an address of this machine"));
        return ip.map(Some).ok_or_else(refusal);
    }
    let Some(name) = setting("DMLC_INTERFACE") else { return Ok(None) };
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let addresses =
        interfaces.iter().filter(|interface| interface.name == name).map(|interface| interface.ip());
    let refusal = || Error::new(format!("DMLC_INTERFACE is {name:?}, which has no address on this machine"));
    addresses.min_by_key(IpAddr::is_ipv6).map(Some).ok_or_else(refusal)
}

/// The first of these views of this machine that is not loopback. Without one, every host is this one.
pub fn first_outside(views: impl IntoIterator<Item = IpAddr>) -> Result<IpAddr> {
    match views.into_iter().map(|ip| ip.to_canonical()).find(|ip| !ip.is_loopback()) {
        Some(ip) if !is_own(ip) => {
            Err(Error::new(format!("the hosts see this machine as {ip}, which is not its address; {ADVICE}")))
        }
        outside => Ok(outside.unwrap_or(Ipv4Addr::LOCALHOST.into())),
    }
}

/// This machine's address on the way to these hosts.
pub fn facing(hosts: &[String]) -> Result<IpAddr> {
    first_outside(hosts.iter().filter_map(|host| towards(resolve(host)?).ok()))
}

/// This machine's address on the route to `peer`. Nothing is sent.
pub fn towards(peer: SocketAddr) -> io::Result<IpAddr> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let probe = UdpSocket::bind((any, 0))?;
    probe.connect(peer).and_then(|()| probe.local_addr()).map(|address| address.ip())
}

fn resolve(host: &str) -> Option<SocketAddr> {
    (host, 1).to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6)
}

fn is_own(ip: IpAddr) -> bool {
    !ip.is_unspecified() && UdpSocket::bind((ip, 0)).is_ok()
}

/// Has the connection fail once the other host has been unreachable for a minute.
pub fn keep_alive(stream: TcpStream) -> io::Result<TcpStream> {
    let period = Duration::from_secs(15);
    let probes = TcpKeepalive::new().with_time(period).with_interval(period).with_retries(3);
    SockRef::from(&stream).set_tcp_keepalive(&probes)?;
    stream.set_nodelay(true).map(|()| stream)
}

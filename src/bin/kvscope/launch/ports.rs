//! Ports for nodes that have yet to start: every node of a local job, or a cluster's scheduler.

use std::io;
use std::net::{IpAddr, SocketAddr};

use kvscope::{Error, Result};
use socket2::{Domain, Socket, Type};

use crate::limits::explain;

/// A port that no other program can be given, but that a node can still listen at.
pub struct Reservation {
    pub address: SocketAddr,
    _socket: Socket,
}

/// Reserves ports, in ascending order. Stock nodes' ranks follow the ports, and so match their labels.
pub fn reserve(ip: IpAddr, count: usize) -> Result<Vec<Reservation>> {
    let any_port = SocketAddr::new(ip, 0);
    let one = || {
        let socket = Socket::new(Domain::for_address(any_port), Type::STREAM, None)?;
        socket.bind(&any_port.into())?;
        socket.set_reuse_address(true)?;
        Ok(Reservation { address: socket.local_addr()?.as_socket().unwrap_or(any_port), _socket: socket })
    };
    let reserved: io::Result<Vec<_>> = std::iter::repeat_with(one).take(count).collect();
    let mut reserved = reserved
        .map_err(|cause| Error::new(format!("cannot reserve {count} ports at {ip}: {}", explain(&cause))))?;
    reserved.sort_by_key(|reservation| reservation.address);
    Ok(reserved)
}

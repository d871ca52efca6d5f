//! Where the agents of mpirun and srun call the launcher, and how the `rendezvous` tells them from strangers.

use std::io::BufReader;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use kvscope::internal::TlsAcceptor;
use kvscope::{Error, Result};
use sha2::{Digest, Sha256};

use crate::console::warn;
use crate::launch::address;
use crate::launch::agent::announcement::Announcements;
use crate::launch::agent::channel::{AgentHello, encrypted_halves, plain_halves};
use crate::launch::agent::connection::PendingAgent;
use crate::launch::tls::random_secret;

/// How long a caller may take over its hello.
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a spawner may take to bring an agent's announcement.
const ANNOUNCEMENT_TIMEOUT: Duration = Duration::from_secs(30);

/// It is open only until all the agents have called.
pub struct AgentListener {
    pub socket: TcpListener,
    pub address: SocketAddr,
    pub callers: Arc<CallerCheck>,
}

impl AgentListener {
    pub fn open(ip: IpAddr, has_tls: bool) -> Result<Self> {
        let callers = Arc::new(CallerCheck {
            key: random_secret()?,
            tls: has_tls.then(TlsAcceptor::new).transpose()?,
            announcements: Announcements::default(),
            announcement_timeout: ANNOUNCEMENT_TIMEOUT,
        });
        let opened = TcpListener::bind((ip, 0)).and_then(|socket| {
            socket.set_nonblocking(true)?;
            Ok(Self { address: socket.local_addr()?, socket, callers })
        });
        opened.map_err(|cause| Error::new(format!("cannot listen at {ip}: {cause}")))
    }
}

/// What a caller must show: the key, and under TLS also a secret that it has announced.
pub struct CallerCheck {
    pub key: String,
    tls: Option<TlsAcceptor>,
    announcements: Announcements,
    announcement_timeout: Duration,
}

impl CallerCheck {
    pub fn certificate(&self) -> Option<Vec<u8>> {
        self.tls.as_ref().map(|tls| tls.certificate.clone())
    }

    /// Where the spawners' output must go, if agents announce themselves.
    pub fn announcements(&self) -> Option<&Announcements> {
        self.tls.as_ref().map(|_| &self.announcements)
    }

    /// The caller and its task, if it is an agent.
    pub fn greet(&self, stream: TcpStream) -> Option<(usize, PendingAgent)> {
        let stream = address::keep_alive(stream).ok()?;
        let socket = stream.try_clone().ok()?;
        let peer = socket.peer_addr().ok()?;
        let refuse = |cause: &str| warn(format!("refused a connection from {peer}: {cause}"));
        socket.set_read_timeout(Some(HELLO_TIMEOUT)).ok()?;
        let (reader, writer) = match &self.tls {
            Some(tls) => {
                encrypted_halves(tls.accept(stream).map_err(|cause| refuse(&cause.to_string())).ok()?)
            }
            None => plain_halves(stream).ok()?,
        };
        let mut reader = Box::new(BufReader::new(reader));
        let hello = AgentHello::read(&mut reader)?.ok()?;
        socket.set_read_timeout(None).ok()?;
        // The time that comparing digests takes says nothing about the key.
        let &(_, task) =
            hello.claim.as_ref().filter(|(given, _)| Sha256::digest(given) == Sha256::digest(&self.key))?;
        if let Some(announcements) = self.announcements()
            && !announcements.redeem(hello.secret.as_ref()?, self.announcement_timeout)
        {
            refuse(
                "mpirun or srun has not vouched for it; with TLS, their tasks' output must not be redirected",
            );
            return None;
        }
        Some((task, PendingAgent { hello, reader, writer }))
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use kvscope::internal::BlockingTls;

    use super::*;

    fn listener(has_tls: bool) -> AgentListener {
        let mut listener = AgentListener::open(Ipv4Addr::LOCALHOST.into(), has_tls).unwrap();
        listener.socket.set_nonblocking(false).unwrap();
        Arc::get_mut(&mut listener.callers).unwrap().announcement_timeout = Duration::ZERO;
        listener
    }

    /// The task that a caller gets, who uses TLS if it has a `certificate`.
    fn task_for(listener: &AgentListener, hello: AgentHello, certificate: Option<Vec<u8>>) -> Option<usize> {
        let stream = TcpStream::connect(listener.address).unwrap();
        std::thread::spawn(move || match certificate {
            Some(certificate) => hello.write(BlockingTls::connect(stream, &certificate).unwrap()).unwrap(),
            None => hello.write(stream).unwrap(),
        });
        listener.callers.greet(listener.socket.accept().unwrap().0).map(|(task, _)| task)
    }

    #[test]
    fn only_a_caller_with_the_key_gets_a_task() {
        let listener = listener(false);
        let task_for = |claim| task_for(&listener, AgentHello { claim, ..AgentHello::default() }, None);
        assert_eq!(task_for(None), None);
        assert_eq!(task_for(Some((random_secret().unwrap(), 3))), None);
        assert_eq!(task_for(Some((listener.callers.key.clone(), 3))), Some(3));
    }

    #[test]
    fn under_tls_the_bootstrap_is_not_enough() {
        let listener = listener(true);
        let callers = &listener.callers;
        let hello = |secret: &str| AgentHello {
            claim: Some((callers.key.clone(), 3)),
            secret: Some(secret.to_owned()),
            ..AgentHello::default()
        };
        callers.announcements.filter(|_| {})(crate::launch::agent::announcement::line("secret").as_bytes());
        assert_eq!(task_for(&listener, hello("secret"), None), None);
        assert_eq!(task_for(&listener, hello("guess"), callers.certificate()), None);
        assert_eq!(task_for(&listener, hello("secret"), callers.certificate()), Some(3));
    }
}

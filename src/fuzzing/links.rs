//! Feeds bytes through the links and the router of a node of a job with two workers and one server.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::rc::Rc;
use std::time::Duration;

use crate::base::Result;
use crate::base::settings::{Environment, Role, Settings};
use crate::cluster::Scheduler;
use crate::engine::Engine;
use crate::net::{LinkOptions, Network, Stream};
use crate::protocol::{Address, LinkId, Machine, Status};
use crate::routing::Router;
use crate::server::{BareHost, Server};
use crate::shm::SharedMemory;
use crate::trace::Unrecorded;
use crate::wire::SocketType;
use crate::worker::Worker;

/// Reads what the fuzzer gives it, and swallows what is written.
#[derive(Clone, Default)]
struct Script(Rc<RefCell<VecDeque<u8>>>);

impl Stream for Script {
    fn read(&mut self, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        let bytes = &mut *self.0.borrow_mut();
        bytes.make_contiguous();
        match parts.iter_mut().map(|part| bytes.read(part)).sum::<io::Result<_>>()? {
            0 => Err(ErrorKind::WouldBlock.into()),
            count => Ok(count),
        }
    }

    fn write(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        Ok(parts.iter().map(|part| part.len()).sum())
    }

    fn close_write(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn shared_memory(&self) -> Option<SharedMemory> {
        None
    }
}

/// Every link of the node, in the order in which they were made.
#[derive(Default)]
struct Scripts {
    links: Vec<(LinkId, Script)>,
    now: Duration,
}

impl Scripts {
    fn add(&mut self, link: LinkId) -> Result<Script> {
        let script = Script::default();
        self.links.push((link, script.clone()));
        Ok(script)
    }
}

impl Network for Scripts {
    type Stream = Script;

    fn now(&self) -> Duration {
        self.now
    }

    fn dial(&mut self, link: LinkId, _: &Address) -> Result<Script> {
        self.add(link)
    }
}

/// The first byte chooses the node's role. Each `~` and the byte after it choose one of eight links
/// for the bytes that follow. Those that the node has not dialled are accepted when they are first chosen.
pub fn links(bytes: &[u8]) {
    if let Some((&role, bytes)) = bytes.split_first() {
        serde_json::to_vec(&status_after(role, bytes)).unwrap();
    }
}

fn status_after(role: u8, bytes: &[u8]) -> Status {
    let mut env = Environment::default();
    env.set("DMLC_ROLE", ["scheduler", "server", "worker"][usize::from(role) % 3]);
    [
        ("DMLC_NUM_WORKER", "2"),
        ("DMLC_NUM_SERVER", "1"),
        ("DMLC_PS_ROOT_URI", "h"),
        ("DMLC_PS_ROOT_PORT", "1"),
    ]
    .into_iter()
    .for_each(|(name, value)| env.set(name, value));
    let settings = Settings::read(&env).unwrap();
    let address = Address { host: "h".to_owned(), port: 1 };
    let options = LinkOptions { token: None, extended: true, servers: 1, probe: &Unrecorded };
    let mut router = Router::new(&settings, Scripts::default(), options);
    let out = &mut router.out;
    match settings.role {
        Role::Scheduler => play(Scheduler::new(&settings, address, 1), router, bytes),
        Role::Server => play(Server::new(&settings, address, BareHost, 0, &Unrecorded, out), router, bytes),
        Role::Worker => play(Worker::new(&settings, address, Engine::new(), &Unrecorded, out), router, bytes),
    }
}

fn play(mut machine: impl Machine, mut router: Router<Scripts>, bytes: &[u8]) -> Status {
    router.advance(Duration::ZERO, &mut machine);
    for (&choice, piece) in bytes.split(|&byte| byte == b'~').filter_map(<[u8]>::split_first) {
        let Router { network, links, .. } = &mut router;
        while network.links.len() <= usize::from(choice) % 8 {
            links.add(SocketType::Router, None, |link| network.add(link)).unwrap();
        }
        let (link, Script(script)) = &network.links[usize::from(choice) % 8];
        script.borrow_mut().extend(piece);
        links.mark(*link, true, true);
        network.now += Duration::from_millis(200);
        router.read(&mut machine);
        router.take_queries();
        router.advance(router.network.now, &mut machine);
        if machine.outcome().is_some() {
            break;
        }
    }
    machine.status()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seeds_get_past_the_handshakes() {
        let status = |seed: &[u8]| status_after(seed[0], &seed[1..]);
        assert_eq!(status(include_bytes!("../../fuzz/seeds/links/scheduler")).members.len(), 3);
        assert_eq!(status(include_bytes!("../../fuzz/seeds/links/server")).keys, 2);
    }
}

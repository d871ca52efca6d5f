//! Follows a name whose address may change, as a restarted scheduler's does. The `reactor` dials it again and
//! again from the event loop, which must not wait for a name server while rounds go on.

use std::net::{IpAddr, SocketAddr};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::base::Result;
use crate::protocol::Address;

/// The least time between two lookups. Every node of a job makes them.
const PERIOD: Duration = Duration::from_millis(500);

type Resolver = fn(&str, u16) -> Result<SocketAddr>;

pub struct NameLookup {
    pub name: Address,
    resolve: Resolver,
    /// The latest address that was found. It outlasts failed lookups, since only the name server may be down.
    found: Option<SocketAddr>,
    running: Option<JoinHandle<Result<SocketAddr>>>,
    next_due: Duration,
}

impl NameLookup {
    /// There is none for a host that is an address already.
    pub fn new(name: Address, resolve: Resolver) -> Option<Self> {
        let is_name = name.host.parse::<IpAddr>().is_err();
        is_name.then_some(Self { name, resolve, found: None, running: None, next_due: Duration::ZERO })
    }

    /// The latest known address. Once there is one this never waits, and a thread looks for the next.
    pub fn address(&mut self, now: Duration) -> Result<SocketAddr> {
        if let Some(Ok(outcome)) = self.running.take_if(|thread| thread.is_finished()).map(JoinHandle::join) {
            self.found = outcome.inspect_err(|cause| log::debug!("{cause}")).ok().or(self.found);
        }
        let Some(found) = self.found else {
            self.next_due = now + PERIOD;
            return Ok(*self.found.insert((self.resolve)(&self.name.host, self.name.port)?));
        };
        if self.running.is_none() && now >= self.next_due {
            self.next_due = now + PERIOD;
            let name = self.name.clone();
            let resolve = self.resolve;
            let thread = std::thread::Builder::new().name("kvscope-lookup".into());
            self.running = thread.spawn(move || resolve(&name.host, name.port)).ok();
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::{Condvar, Mutex};

    use super::*;
    use crate::base::error;

    static ANSWER: Mutex<Option<Result<SocketAddr>>> = Mutex::new(None);
    static ANSWERED: Condvar = Condvar::new();

    /// A name server that is silent until the test gives it an answer.
    fn slow_server(_: &str, _: u16) -> Result<SocketAddr> {
        let mut answer = ANSWER.lock();
        ANSWERED.wait_while_for(&mut answer, |answer| answer.is_none(), Duration::from_secs(60));
        answer.take().expect("somebody waited for a lookup")
    }

    fn answer(lookup: &NameLookup, answer: Result<SocketAddr>) {
        *ANSWER.lock() = Some(answer);
        ANSWERED.notify_all();
        while lookup.running.as_ref().is_some_and(|thread| !thread.is_finished()) {
            std::thread::yield_now();
        }
    }

    #[test]
    fn the_last_address_serves_while_the_name_server_is_slow_or_fails() {
        let [old, new] = ["10.0.0.1:9", "10.0.0.2:9"].map(|text| text.parse().unwrap());
        let mut lookup = NameLookup::new(Address { host: "name".into(), port: 9 }, slow_server).unwrap();
        answer(&lookup, Err(error!("not yet")));
        assert!(lookup.address(Duration::ZERO).is_err());
        answer(&lookup, Ok(old));
        assert_eq!(lookup.address(Duration::ZERO).unwrap(), old);
        assert_eq!(lookup.address(PERIOD / 2).unwrap(), old);
        assert!(lookup.running.is_none());

        assert_eq!(lookup.address(PERIOD).unwrap(), old);
        answer(&lookup, Err(error!("gone")));
        assert_eq!(lookup.address(2 * PERIOD).unwrap(), old);
        answer(&lookup, Ok(new));
        assert_eq!(lookup.address(2 * PERIOD).unwrap(), new);
    }
}

//! An observer's connection to one node. Its calls block.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::base::{Context, Error, Result, bail, ensure, error};
use crate::net::{Connection, LinkOptions, Links, Network, Poller, Reactor, Receiver, Transport};
use crate::protocol::{Address, Answer, Control, Inquiry, LinkId, Message, Status};
use crate::shm::SharedMemory;
use crate::trace::Unrecorded;
use crate::transfer::ReadTarget;
use crate::wire::{Destination, Hello, Placer, Signature, SocketType};

/// How long a node may take over one answer.
pub const PATIENCE: Duration = Duration::from_secs(20);
/// The same in a job that survives losses, where a frozen node is to be expected and must not hold up the rest.
pub const SHORT_PATIENCE: Duration = Duration::from_secs(2);
/// How often a wait looks whether the node is still in its job.
const LOOK_PERIOD: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Inbox {
    hello: Option<Hello>,
    reply: Option<Result<Answer>>,
}

impl Placer for Inbox {
    fn place(&mut self, _: Destination, _: usize, _: Option<Signature>) -> Result<ReadTarget> {
        bail!("it sent values to an observer")
    }
}

impl Receiver for Inbox {
    fn hello(&mut self, hello: Hello, _: Option<SharedMemory>) -> Result<bool> {
        self.hello = Some(hello);
        Ok(true)
    }

    fn message(&mut self, message: Message, _: Option<Signature>) -> Result<()> {
        if let Message::Control(control) = message
            && let Control::Answer(answer) = *control
        {
            self.reply = Some(answer);
        }
        Ok(())
    }
}

pub struct NodeClient {
    reactor: Reactor,
    poller: Poller,
    links: Links<Connection>,
    link: LinkId,
    inbox: Inbox,
    /// Why the link ended. The last answer may have come in the same read.
    ending: Option<Error>,
    patience: Duration,
    is_gone: Arc<AtomicBool>,
}

impl NodeClient {
    /// Connects. A stock node answers no inquiries, so there is no client for one.
    pub fn open(address: &Address, transport: &Transport, patience: Duration) -> Result<Option<Self>> {
        Self::open_until(address, transport, patience, Arc::default())
    }

    /// The same, but no call waits on once `is_gone` is set.
    pub fn open_until(
        address: &Address,
        transport: &Transport,
        patience: Duration,
        is_gone: Arc<AtomicBool>,
    ) -> Result<Option<Self>> {
        let (mut reactor, poller, _) = Reactor::new(transport.clone())?;
        let mut links = Links::new(LinkOptions {
            token: transport.token.clone(),
            extended: true,
            servers: 1,
            probe: &Unrecorded,
        });
        let link = links.add(SocketType::Dealer, None, |link| reactor.dial(link, address))?;
        let mut client =
            Self { reactor, poller, links, link, inbox: Inbox::default(), ending: None, patience, is_gone };
        Ok(client.wait(|inbox| inbox.hello)?.extended.then_some(client))
    }

    pub fn ask(&mut self, inquiry: Inquiry) -> Result<Answer> {
        self.try_ask(inquiry)?
    }

    /// The outer error is the link's, and the inner one is the node's refusal.
    pub fn try_ask(&mut self, inquiry: Inquiry) -> Result<Result<Answer>> {
        self.links.send(self.link, Control::Inquiry(Ok(inquiry)).into());
        self.wait(|inbox| inbox.reply.take())
    }

    pub fn status(&mut self) -> Result<Status> {
        serde_json::from_slice(&self.ask(Inquiry::Status)?.body).context(|| "its status is malformed")
    }

    fn wait<T>(&mut self, ready: impl Fn(&mut Inbox) -> Option<T>) -> Result<T> {
        let deadline = Instant::now() + self.patience;
        let mut readable = Vec::new();
        loop {
            self.ending.clone().map_or(Ok(()), Err)?;
            ensure!(!self.is_gone.load(Ordering::Relaxed), "it has left the job");
            self.links.flush();
            let left = deadline
                .checked_duration_since(Instant::now())
                .ok_or_else(|| error!("no answer in {:?}", self.patience))?;
            self.poller.wait(Some(self.reactor.timeout(&self.links).unwrap_or(left).min(LOOK_PERIOD)));
            self.reactor.notice(&mut self.poller, &mut self.links);
            self.links.take_readable(&mut readable);
            let read = readable.drain(..).try_for_each(|link| self.links.read(link, &mut self.inbox));
            self.ending = read.err().map(|ending| ending.cause);
            if let Some(outcome) = ready(&mut self.inbox) {
                return Ok(outcome);
            }
        }
    }
}

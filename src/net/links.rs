//! A node's links, and which of them can make progress.

use rustc_hash::FxHashMap;

use super::handshake::Handshake;
use super::link::{Link, Receiver};
use super::pacing::Pace;
use super::stream::Stream;
use crate::base::settings::Token;
use crate::base::{Error, HelperThreads, Result};
use crate::protocol::{LinkId, Message, NodeId};
use crate::trace::Probe;
use crate::wire::{Addressing, SocketType};

/// Lower numbers are left for whatever else a poll watches.
const FIRST_LINK: LinkId = 2;

/// Why a link has ended.
pub struct Ending {
    pub cause: Error,
    /// Whether the two ends disagreed about the token or TLS, so that trying again is no use.
    pub is_refusal: bool,
}

/// A link's signs of life.
pub struct Activity {
    pub link: LinkId,
    /// Grows while the peer shows any.
    pub count: u64,
    /// Whether the handshake is over.
    pub is_open: bool,
}

/// What all of a node's links have in common.
pub struct LinkOptions {
    pub token: Option<Token>,
    /// Whether this end speaks the kvscope extension. Only a simulated stock node does not.
    pub extended: bool,
    /// How many servers the job has.
    pub servers: u32,
    pub probe: &'static dyn Probe,
}

pub struct Links<S: Stream> {
    options: LinkOptions,
    links: FxHashMap<LinkId, Link<S>>,
    next_link: LinkId,
    /// Whether a stream has ended or decided on its carrier, since that was last taken note of.
    pub(super) have_streams_changed: bool,
    /// The links that are readable, and those with bytes for a writable stream.
    to_read: Vec<LinkId>,
    to_write: Vec<LinkId>,
    /// The links that have been given weights.
    paced: Vec<LinkId>,
    /// What moves large values, if that is not done link by link.
    bulk_mover: Option<BulkMover<S>>,
}

type BulkMover<S> = Box<dyn Fn(&mut [&mut Link<S>]) + Send>;

impl<S: Stream + Send + 'static> Links<S> {
    /// From now on, large values that several links have at once are moved side by side. The threads touch
    /// nothing but a link's own buffers, and no message is ever handled on one.
    pub fn spread_over(&mut self, threads: HelperThreads) {
        let probe = self.options.probe;
        self.bulk_mover = Some(Box::new(move |links| threads.for_each(links, |link| link.move_bulk(probe))));
    }
}

impl<S: Stream> Links<S> {
    pub fn new(options: LinkOptions) -> Self {
        Self {
            options,
            links: FxHashMap::default(),
            next_link: FIRST_LINK,
            have_streams_changed: false,
            to_read: Vec::new(),
            to_write: Vec::new(),
            paced: Vec::new(),
            bulk_mover: None,
        }
    }

    /// Adds a link over the stream that `open` makes. A dialler that has an id says so in `identity`.
    pub fn add(
        &mut self,
        side: SocketType,
        identity: Option<NodeId>,
        open: impl FnOnce(LinkId) -> Result<S>,
    ) -> Result<LinkId> {
        let LinkOptions { token, extended, servers, .. } = &self.options;
        let handshake = Handshake::new(token.clone(), side, identity, *extended)?;
        let id = self.next_link;
        self.links.insert(id, Link::new(open(id)?, handshake, Addressing::new(*servers)));
        self.next_link += 1;
        Ok(id)
    }

    /// Closes a link at once, with whatever it had queued.
    pub fn close(&mut self, id: LinkId) {
        self.have_streams_changed |= self.links.remove(&id).is_some();
    }

    pub fn stream(&self, id: LinkId) -> Option<&S> {
        self.links.get(&id).map(|link| &link.stream)
    }

    pub(super) fn streams(&self) -> impl Iterator<Item = (LinkId, &S)> {
        self.links.iter().map(|(&id, link)| (id, &link.stream))
    }

    /// Whether at least `count` peers are not known to be members.
    pub(super) fn has_strangers(&self, count: usize) -> bool {
        self.links.len() >= count
            && self.links.values().filter(|link| !link.decoder.is_trusted).count() >= count
    }

    /// Notes that a stream can now be read, or written.
    pub fn mark(&mut self, id: LinkId, readable: bool, writable: bool) {
        let Some(link) = self.links.get_mut(&id) else { return };
        if (readable || link.hung_up) && !std::mem::replace(&mut link.readable, true) {
            self.to_read.push(id);
        }
        if writable && !std::mem::replace(&mut link.writable, true) {
            self.to_write.push(id);
        }
    }

    /// Notes that a stream has had an event, perhaps that its peer has closed.
    pub fn refresh(&mut self, id: LinkId, hung_up: bool) {
        if let Some(link) = self.links.get_mut(&id) {
            link.hung_up |= hung_up;
            link.stream.refresh();
        }
    }

    /// Has the next [`flush`](Self::flush) try every link, for a node that cannot wait for events now.
    pub fn assume_writable(&mut self) {
        self.links.values_mut().for_each(|link| link.writable = true);
        self.to_write.extend(self.links.keys());
    }

    /// Whether there is something to do without waiting for an event.
    pub fn are_busy(&self) -> bool {
        !(self.to_read.is_empty() && self.to_write.is_empty())
    }

    /// Moves the links that have something to read into `links`. Each must then be read or paused.
    pub fn take_readable(&mut self, links: &mut Vec<LinkId>) {
        links.append(&mut self.to_read);
    }

    /// Reads one turn's worth from a link. On an error the link has been closed.
    pub fn read(&mut self, id: LinkId, receiver: &mut impl Receiver) -> Result<(), Ending> {
        let Some(link) = self.links.get_mut(&id) else { return Ok(()) };
        let could_write = link.can_write();
        self.have_streams_changed |= link.stream.is_undecided();
        link.is_paused = false;
        if let Err(cause) = link.read(receiver, self.bulk_mover.is_some(), self.options.probe) {
            let refusal = link.refusal(&cause);
            if refusal.is_some() {
                // Our hello lets the peer work out for itself what is wrong.
                link.writable = true;
                link.write(self.options.probe);
            }
            self.close(id);
            return Err(Ending { is_refusal: refusal.is_some(), cause: refusal.unwrap_or(cause) });
        }
        self.to_read.extend(link.readable.then_some(id));
        self.to_write.extend((link.can_write() && !could_write).then_some(id));
        Ok(())
    }

    /// Queues a message, and returns how many bytes the link has ready to write.
    #[inline]
    pub fn send(&mut self, id: LinkId, message: Message) -> usize {
        let Some(link) = self.links.get_mut(&id) else { return 0 };
        let could_write = link.can_write();
        link.encoder.push(message);
        self.to_write.extend((link.can_write() && !could_write).then_some(id));
        link.encoder.ready_bytes()
    }

    /// Leaves a readable link unread. It is not offered again until it has been [`read`](Self::read).
    /// Unless the peer is to blame, its unread heartbeats are taken on trust.
    pub fn pause(&mut self, id: LinkId, is_peers_fault: bool) {
        if let Some(link) = self.links.get_mut(&id) {
            link.is_paused = true;
            link.activity += u64::from(!is_peers_fault);
        }
    }

    /// About how many bytes wait for a link behind those being written. None do for one that has failed.
    pub fn backlog(&self, id: LinkId) -> usize {
        self.links.get(&id).filter(|link| !link.hung_up).map_or(0, |link| link.encoder.backlog())
    }

    /// Lets a link's peer send large messages.
    pub fn trust(&mut self, id: LinkId) {
        self.links.entry(id).and_modify(|link| link.decoder.is_trusted = true);
    }

    pub fn activity(&self) -> impl Iterator<Item = Activity> {
        self.links.iter().map(|(&id, link)| Activity {
            link: id,
            count: link.activity,
            is_open: link.handshake.is_over(),
        })
    }

    /// Writes one turn's worth to every link that has bytes for a writable stream.
    pub fn flush(&mut self) {
        if let Some(move_bulk) = self.bulk_mover.as_ref().filter(|_| self.are_busy()) {
            let busy = self.links.iter_mut().filter_map(|(&id, link)| link.has_bulk().then_some((id, link)));
            let (ids, mut links): (Vec<_>, Vec<_>) =
                busy.map(|(id, link)| ((id, link.readable), link)).unzip();
            move_bulk(&mut links);
            for ((id, was_readable), link) in ids.into_iter().zip(links) {
                self.to_read.extend((link.readable && !was_readable).then_some(id));
            }
        }
        self.to_write.retain(|id| {
            let Some(link) = self.links.get_mut(id) else { return false };
            let was_readable = link.readable;
            if self.bulk_mover.is_none() || !link.has_bulk() {
                link.write(self.options.probe);
            }
            self.to_read.extend((link.readable && !was_readable).then_some(*id));
            link.can_write()
        });
        self.review_pace();
    }

    /// Has a link write in proportion to `weight`, whenever others with weights have a backlog too.
    pub fn weigh(&mut self, id: LinkId, weight: f64) {
        if let Some(link) = self.links.get_mut(&id) {
            self.paced.extend(link.pace.replace(Pace::new(weight)).is_none().then_some(id));
        }
    }

    /// Stops waiting for the links that have been stuck since the last call, so that a frozen peer does not
    /// silence the others' links.
    pub fn check_stalls(&mut self) {
        for id in &self.paced {
            if let Some(pace) = self.links.get_mut(id).and_then(|link| link.pace.as_mut()) {
                pace.check_stall();
            }
        }
    }

    fn review_pace(&mut self) {
        let has_backlog =
            |link: &Link<S>| link.has_backlog() && link.pace.as_ref().is_some_and(|pace| !pace.is_stalled);
        let busy = self.paced.iter().filter_map(|id| self.links.get(id)).filter(|link| has_backlog(link));
        let slowest = busy.filter_map(|link| link.pace.as_ref().map(Pace::progress)).fold(f64::MAX, f64::min);
        for id in &self.paced {
            let Some(link) = self.links.get_mut(id) else { continue };
            let (could_write, has_backlog) = (link.can_write(), has_backlog(link));
            link.pace.iter_mut().for_each(|pace| pace.compare(slowest, has_backlog));
            self.to_write.extend((link.can_write() && !could_write).then_some(*id));
        }
    }

    /// One step of closing every link, after what it has queued unless `is_late`. Returns whether all have closed.
    pub fn wind_down(&mut self, is_late: bool) -> bool {
        let mut scratch = vec![0; 64 << 10];
        self.links.retain(|_, link| !link.wind_down(&mut scratch, self.options.probe) && !is_late);
        self.to_read.clear();
        self.to_write.clear();
        self.have_streams_changed = true;
        self.links.is_empty()
    }
}

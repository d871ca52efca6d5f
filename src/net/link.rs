//! One connection: a stream between an encoder and a decoder.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};

use smallvec::SmallVec;

use super::handshake::Handshake;
use super::pacing::Pace;
use super::stream::Stream;
use crate::base::clock::Ticks;
use crate::base::{Error, Result, bail};
use crate::protocol::Message;
use crate::shm::SharedMemory;
use crate::trace::Probe;
use crate::wire::{Addressing, Decoder, Encoder, Hello, Incoming, Placer, Signature};

/// The most that one link reads, and writes, before the others get their turn.
const TURN_BYTES: usize = 1 << 20;
/// This much in one direction is worth another thread's time.
const BULK_BYTES: usize = 32 << 10;
const MAX_SLICES: usize = 64;

/// Takes what arrives on a link. An error ends the link.
pub trait Receiver: Placer {
    /// Returns whether the peer may send large messages.
    fn hello(&mut self, hello: Hello, shared: Option<SharedMemory>) -> Result<bool>;
    fn message(&mut self, message: Message, signature: Option<Signature>) -> Result<()>;
    /// Whether the rest should wait for the link's next turn.
    fn has_had_enough(&self) -> bool {
        false
    }
}

pub(super) struct Link<S: Stream> {
    pub stream: S,
    pub encoder: Encoder,
    pub decoder: Decoder,
    pub handshake: Handshake,
    pub pace: Option<Pace>,
    /// Grows while the peer shows signs of life.
    pub activity: u64,
    /// Whether it is left unread for now.
    pub is_paused: bool,
    /// Readiness is edge-triggered, so it is remembered until a call finds it used up.
    pub readable: bool,
    pub writable: bool,
    /// The peer has closed, so reading must go on until it says so.
    pub hung_up: bool,
    /// Whether the decoder may hold whole messages that the last turn left.
    has_leftovers: bool,
    /// How many spliced values have been read since the last receipt.
    unreceipted: u32,
    /// When bytes were last read, if that was being recorded.
    read_at: Ticks,
    /// Why writing failed. The link lives until what the peer last said has been read.
    broken: Option<io::Error>,
}

impl<S: Stream> Drop for Link<S> {
    fn drop(&mut self) {
        if self.encoder.has_spliced() {
            self.stream.reset();
        }
    }
}

impl<S: Stream> Link<S> {
    pub fn new(stream: S, handshake: Handshake, addressing: Addressing) -> Self {
        let mut encoder = Encoder::new(handshake.side, handshake.own, addressing);
        encoder.may_splice = stream.can_splice();
        Self {
            stream,
            encoder,
            decoder: Decoder::new(handshake.own.extended, addressing),
            handshake,
            pace: None,
            activity: 0,
            is_paused: false,
            readable: false,
            writable: false,
            hung_up: false,
            has_leftovers: false,
            unreceipted: 0,
            read_at: 0,
            broken: None,
        }
    }

    /// Reads one turn's worth, but if it `leaves_bulk` not the large values. An error means that the link has ended.
    pub fn read(&mut self, receiver: &mut impl Receiver, leaves_bulk: bool, probe: &dyn Probe) -> Result<()> {
        if std::mem::take(&mut self.has_leftovers) {
            self.deliver(receiver)?;
        }
        let mut budget = TURN_BYTES;
        while self.readable && budget > 0 && !self.has_leftovers && !(leaves_bulk && self.can_read_bulk()) {
            match self.read_once(budget, probe)? {
                Ok(0) => match self.broken.take() {
                    Some(error) if error.kind() != ErrorKind::BrokenPipe => bail!("{error}"),
                    _ => bail!("its connection closed"),
                },
                Ok(count) => {
                    budget = budget.saturating_sub(count);
                    self.deliver(receiver)?;
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.readable = false;
                    self.broken.take().map_or(Ok(()), |error| Err(Error::new(error)))?;
                }
                Err(error) => bail!("{error}"),
            }
        }
        if self.unreceipted > 0 {
            self.encoder.send_receipt(std::mem::take(&mut self.unreceipted));
        }
        Ok(())
    }

    /// Gives the decoder what one call of the stream does, with at most `budget` bytes of values.
    fn read_once(&mut self, budget: usize, probe: &dyn Probe) -> Result<io::Result<usize>> {
        let [values, staging] = self.decoder.space()?;
        let (values, staging) = match values.len() > budget {
            true => (&mut values[..budget], &mut staging[..0]),
            false => (values, staging),
        };
        let room = values.len() + staging.len();
        // A write may have been turned down only because the stream was undecided.
        self.writable |= self.stream.is_undecided();
        let outcome = self.stream.read(&mut [IoSliceMut::new(values), IoSliceMut::new(staging)]);
        if let Ok(count @ 1..) = outcome {
            // A short read emptied the socket, which saves the call that would say so.
            self.readable = count == room || self.hung_up;
            self.activity += count as u64;
            self.decoder.advance(count);
            // Read any earlier, the clock could show a message arriving before it was sent.
            self.read_at = probe.now();
        }
        Ok(outcome)
    }

    fn can_read_bulk(&mut self) -> bool {
        let is_ready = self.readable && !(self.is_paused || self.hung_up || self.has_leftovers);
        is_ready && self.decoder.missing_values() >= BULK_BYTES
    }

    /// Whether [`move_bulk`](Self::move_bulk) is worth a thread.
    pub fn has_bulk(&mut self) -> bool {
        self.can_read_bulk() || (self.can_write() && self.has_backlog())
    }

    /// Writes a turn's worth, and reads the large values that are arriving. The next
    /// [`read`](Self::read) hands those over, or finds out what has gone wrong.
    pub fn move_bulk(&mut self, probe: &dyn Probe) {
        self.write(probe);
        if self.can_read_bulk() {
            self.has_leftovers = true;
            match self.read_once(TURN_BYTES, probe) {
                Ok(Ok(1..)) => {}
                Ok(Err(error)) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
                Ok(Err(error)) if error.kind() == ErrorKind::Interrupted => {}
                Ok(Err(error)) => (self.broken, self.hung_up) = (Some(error), true),
                Ok(Ok(0)) | Err(_) => self.hung_up = true,
            }
        }
    }

    /// Hands over what has arrived whole, until the receiver has had enough.
    fn deliver(&mut self, receiver: &mut impl Receiver) -> Result<()> {
        while let Some(incoming) = self.decoder.next(receiver, self.read_at)? {
            let admitted = match incoming {
                Incoming::Message(message, signature) if self.handshake.is_over() => {
                    receiver.message(message, signature).map(|()| None)?
                }
                Incoming::Spliced(message) if self.handshake.is_over() => {
                    self.stream.check_intact().map_err(Error::new)?;
                    self.unreceipted += 1;
                    receiver.message(message, None).map(|()| None)?
                }
                Incoming::Message(..) | Incoming::Spliced(_) => {
                    bail!("it sent a message without proving KVSCOPE_TOKEN")
                }
                Incoming::Receipt(count) => self.encoder.take_receipt(count).map(|()| None)?,
                Incoming::Hello(hello) => {
                    self.handshake.hello(hello, self.stream.channel_binding(), &mut self.encoder)?
                }
                Incoming::Proof(proof) => Some(self.handshake.check(&proof, &mut self.encoder)?),
            };
            if let Some(hello) = admitted {
                self.decoder.is_trusted = receiver.hello(hello, self.stream.shared_memory())?;
                self.encoder.open(hello);
            }
            if receiver.has_had_enough() {
                (self.has_leftovers, self.readable) = (true, true);
                break;
            }
        }
        Ok(())
    }

    /// If the link ended because the two ends disagree about the token or TLS, an error that says so.
    pub fn refusal(&self, cause: &Error) -> Option<Error> {
        match self.stream.is_rejected() || self.decoder.has_met_tls() {
            true => Some(cause.clone()).filter(|_| !self.handshake.is_over()),
            false => self.handshake.refusal(cause),
        }
    }

    /// Whether a call of [`write`](Self::write) would make progress.
    pub fn can_write(&self) -> bool {
        let is_ahead = self.pace.as_ref().is_some_and(|pace| pace.is_ahead);
        self.writable && self.broken.is_none() && self.encoder.ready_bytes() > 0 && !is_ahead
    }

    /// Whether it has large values to write.
    pub fn has_backlog(&self) -> bool {
        self.encoder.ready_bytes() >= BULK_BYTES
    }

    /// Writes one turn's worth.
    pub fn write(&mut self, probe: &dyn Probe) {
        let mut budget = TURN_BYTES;
        while self.can_write() && budget > 0 {
            let mut offered = 0;
            let mut slices = SmallVec::<[IoSlice; MAX_SLICES]>::new();
            let mut spliced = None;
            for (bytes, is_spliced) in self.encoder.slices().take(MAX_SLICES) {
                if is_spliced {
                    spliced = Some(bytes).filter(|_| offered < budget);
                    break;
                }
                let len = bytes.len().min(budget - offered);
                slices.push(IoSlice::new(&bytes[..len]));
                offered += len;
            }
            let sent = match spliced {
                Some(values) => self.stream.splice(&slices, values),
                None => self.stream.write(&slices),
            };
            drop(slices);
            match sent {
                Ok(count) => {
                    self.encoder.advance(count, probe);
                    self.pace.iter_mut().for_each(|pace| pace.wrote(count));
                    budget = budget.saturating_sub(count);
                    // Its heartbeats go unread, but a frozen peer would soon stop taking bytes.
                    self.activity += u64::from(self.is_paused);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.writable = false,
                Err(error) => (self.broken, self.readable, self.hung_up) = (Some(error), true, true),
            }
        }
    }

    /// One step of closing: write what is left, then wait for the peer to close too. Returns
    /// whether that is over. Closing with bytes unread would reset the connection instead, and
    /// could lose our last words.
    pub fn wind_down(&mut self, scratch: &mut [u8], probe: &dyn Probe) -> bool {
        self.writable = true;
        self.pace = None;
        self.write(probe);
        if self.encoder.is_empty() && self.stream.close_write().is_err() {
            return true;
        }
        for _ in 0..TURN_BYTES / scratch.len() {
            self.stream.refresh();
            let count = match self.stream.read(&mut [IoSliceMut::new(scratch)]) {
                Ok(0) => return true,
                Ok(count) => count,
                Err(error) => {
                    return ![ErrorKind::WouldBlock, ErrorKind::Interrupted].contains(&error.kind());
                }
            };
            // On a link opened just now, our messages still wait for the peer's hello.
            if let Some(hello) =
                self.decoder.skim(&scratch[..count]).filter(|_| !self.handshake.needs_proof())
            {
                self.encoder.open(hello);
            }
        }
        false
    }
}

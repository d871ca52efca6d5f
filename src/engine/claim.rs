//! Claims: an operation's place in the queue for an array, and then its right to touch it.
//!
//! A claim is a ticket. It notes how many reads and writes were issued before it, and is ready
//! when the ones it conflicts with have finished. Dropping it finishes it. A window onto the array
//! may outlive its claim, and holds off what conflicts with it until it is dropped too.

use std::cell::Cell;
use std::ops::{Deref, Range};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::MutexGuard;
use rustc_hash::FxHashMap;

use super::{Array, Fault, StorageId};
use crate::base::{Bytes, BytesMut, Result, ensure};

/// Up to this many arrays of one operation are compared with each other one by one.
const FEW: usize = 8;

thread_local! {
    /// The storage that this thread is waiting for, and whether to write it. A signal handler may run meanwhile.
    static AWAITED: Cell<Option<(StorageId, bool)>> = const { Cell::new(None) };
}

/// Fails if a claim on one of these arrays, each with whether it is written, would wait for its own thread.
#[inline]
pub fn check_not_awaited<'a>(arrays: impl IntoIterator<Item = (&'a Array, bool)>) -> Result<()> {
    let Some((storage, is_written)) = AWAITED.get() else { return Ok(()) };
    let conflicts =
        arrays.into_iter().any(|(array, write)| array.storage_id() == storage && (write || is_written));
    ensure!(
        !conflicts,
        "a signal handler cannot use an array that the call it has interrupted is waiting for"
    );
    Ok(())
}

/// Takes the claims of one operation. No other operation is issued while it lives.
pub struct Issuer<'a> {
    _turn: MutexGuard<'a, ()>,
}

impl<'a> Issuer<'a> {
    pub(super) fn new(turn: MutexGuard<'a, ()>) -> Self {
        Self { _turn: turn }
    }

    /// Claims everything that one operation reads and writes. A storage that appears more than
    /// once gets one ticket, since the operation would otherwise wait for itself. So the outputs
    /// must be kept as long as the inputs are.
    pub fn claim<'b>(
        &self,
        reads: impl IntoIterator<Item = &'b Array>,
        writes: impl IntoIterator<Item = &'b Array>,
    ) -> (Claims, Claims) {
        let mut taken = [Claims::new(), Claims::new()];
        // Most operations have an array or two, and so never touch the map.
        let mut later = FxHashMap::default();
        let wanted = writes.into_iter().map(|array| (array, true));
        for (count, (array, write)) in wanted.chain(reads.into_iter().map(|array| (array, false))).enumerate()
        {
            let first =
                taken[1].iter().chain(&taken[0]).take(FEW).find(|claim| claim.array().shares_storage(array));
            let claim =
                match first.map(|first| first.ticket).or_else(|| later.get(&array.storage_id()).copied()) {
                    Some(ticket) => Claim { ticket, is_holder: false, array: array.clone(), write },
                    None => Claim::take(array, write),
                };
            if count >= FEW {
                later.insert(array.storage_id(), claim.ticket);
            }
            taken[usize::from(write)].push(claim);
        }
        taken.into()
    }

    /// Claims an array for an operation that has no other of the same storage.
    pub(super) fn claim_one(&self, array: &Array, write: bool) -> Claim {
        Claim::take(array, write)
    }

    /// Adds an output to an operation that has claimed only `source`, if the output is free at once. It may
    /// be the source itself. So the operation waits for nothing more, and overtakes nothing.
    pub fn add_output(&self, source: &mut Claim, output: &Array) -> Option<Claim> {
        let storage = &output.storage;
        let is_source = source.array.shares_storage(output);
        let unfinished = storage.issued.total() - storage.finished.total();
        if unfinished != u64::from(is_source) || !storage.readers.is_closed() || !storage.writers.is_closed()
        {
            return None;
        }
        let claim = Claim::take(output, true);
        if is_source {
            *source =
                Claim { ticket: claim.ticket, is_holder: false, array: source.array.clone(), write: false };
        }
        Some(claim)
    }
}

/// The claims of one operation on its inputs, or on its outputs.
pub type Claims = smallvec::SmallVec<[Claim; 1]>;

#[derive(Clone, Copy)]
struct Ticket {
    write: bool,
    reads_before: u64,
    writes_before: u64,
}

/// A claim on one array. It must be kept until it is ready, even by an operation that has failed.
pub struct Claim {
    ticket: Ticket,
    /// Whether the ticket is this claim's own, and not that of another in its operation.
    is_holder: bool,
    array: Array,
    write: bool,
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.is_holder {
            // Finishing out of turn would let later claims in beside earlier ones.
            debug_assert!(self.has_turn() || std::thread::panicking());
            let storage = &self.array.storage;
            storage.finished.of(self.ticket.write).fetch_add(1, SeqCst);
            if let Some(copier) = storage.copier() {
                copier.release(storage.id());
            }
        }
    }
}

impl Claim {
    /// The caller must hold the [`Issuer`].
    fn take(array: &Array, write: bool) -> Self {
        let issued = &array.storage.issued;
        let (reads_before, writes_before) = (issued.reads.load(SeqCst), issued.writes.load(SeqCst));
        issued.of(write).fetch_add(1, SeqCst);
        Self {
            ticket: Ticket { write, reads_before, writes_before },
            is_holder: true,
            array: array.clone(),
            write,
        }
    }

    /// Whether every earlier claim that conflicts with this one has been dropped.
    pub fn has_turn(&self) -> bool {
        let (Ticket { write, reads_before, writes_before }, finished) =
            (self.ticket, &self.array.storage.finished);
        finished.writes.load(SeqCst) == writes_before
            && (!write || finished.reads.load(SeqCst) == reads_before)
    }

    /// The array claimed.
    pub fn array(&self) -> &Array {
        &self.array
    }

    /// Whether every earlier operation that conflicts with this one has finished. Ask only
    /// before taking a window.
    pub fn is_ready(&self) -> bool {
        let storage = &self.array.storage;
        self.has_turn() && storage.writers.is_closed() && (!self.ticket.write || storage.readers.is_closed())
    }

    /// The same, except that a GPU is still copying into the array.
    pub fn is_ready_but_filling(&self) -> bool {
        let storage = &self.array.storage;
        self.has_turn()
            && storage.mirror.as_ref().is_some_and(|mirror| mirror.is_filling())
            && (!self.ticket.write || storage.readers.is_closed())
    }

    /// Whether it waits for one write only.
    pub(super) fn follows_one_write(&self) -> bool {
        self.array.storage.finished.writes.load(SeqCst) + 1 == self.ticket.writes_before
    }

    fn memory(&self, range: Range<usize>) -> NonNull<[u8]> {
        assert!(self.has_turn(), "an array was touched out of turn");
        let whole = self.array.memory();
        assert!(range.start <= range.end && range.end <= whole.len());
        // SAFETY: the range was just checked to lie inside the array.
        NonNull::slice_from_raw_parts(unsafe { whole.cast::<u8>().add(range.start) }, range.len())
    }

    /// These bytes of a dense array. What conflicts with them waits while they last.
    pub fn bytes(&self, range: Range<usize>) -> Bytes {
        // SAFETY: the ticket was ready, and the window keeps the memory alive and other operations' writes
        // out. This operation writes a range only after it has finished reading it.
        unsafe { Bytes::lent(self.memory(range), self.array.storage.readers.open()) }
    }

    /// These bytes of a dense array, to write. What conflicts with them waits while they last.
    pub fn bytes_mut(&self, range: Range<usize>) -> BytesMut {
        assert!(self.write, "an array claimed for reading was written");
        // SAFETY: the ticket was ready, and the window keeps the memory alive and other operations out.
        // This operation borrows overlapping windows only one after the other.
        unsafe { BytesMut::lent(self.memory(range), self.array.storage.writers.open()) }
    }

    /// All of a dense array.
    pub fn read(&self) -> Bytes {
        self.bytes(0..self.array.memory().len())
    }

    /// All of a dense array, to write.
    pub fn write(&self) -> BytesMut {
        self.bytes_mut(0..self.array.memory().len())
    }

    /// Copies `values` over the bytes of a dense array from `offset` on. They must lie elsewhere.
    #[inline]
    pub fn overwrite(&self, offset: usize, values: &[u8]) {
        assert!(self.write, "an array claimed for reading was written");
        let mut to = self.memory(offset..offset + values.len());
        // SAFETY: the ticket was ready, and the claim keeps the memory alive and other operations out. This
        // operation has finished reading the range.
        unsafe { to.as_mut() }.copy_from_slice(values);
    }

    /// Copies another claimed dense array of the same size over this one. They may overlap.
    pub(super) fn move_from(&self, source: &Claim) {
        assert!(self.write, "an array claimed for reading was written");
        let all = 0..self.array.memory().len();
        let (to, from) = (self.memory(all.clone()), source.memory(all));
        // SAFETY: both ranges are claimed and equally long, and `copy_from` allows overlap.
        unsafe { to.cast::<u8>().copy_from(from.cast(), to.len()) };
    }

    /// Records how the write ended. A fault surfaces at the array's next wait or copy.
    pub fn conclude(&self, fault: Option<&Fault>) {
        if let Some(fault) = fault {
            *self.array.storage.fault.lock() = Some(fault.clone());
        }
    }

    pub(super) fn has_fault(&self) -> bool {
        self.array.storage.fault.lock().is_some()
    }

    pub(super) fn take_fault(&self) -> Option<Fault> {
        self.array.storage.fault.lock().take()
    }
}

/// A ready claim that is held outside the driver: by a caller, or by a GPU's copier.
pub struct Access(Option<Claim>);

impl Access {
    /// Waits for the array.
    pub(super) fn acquire(array: &Array, write: bool) -> Result<Self> {
        check_not_awaited([(array, write)])?;
        let engine = &array.storage.engine;
        let claim = engine.issuer().claim_one(array, write);
        if !claim.is_ready() {
            let outer = AWAITED.replace(Some((array.storage_id(), write)));
            let waited = engine.wait_until(&|| claim.is_ready());
            AWAITED.set(outer);
            if let Err(error) = waited {
                // Its turn will never come, so it must never end.
                std::mem::forget(claim);
                return Err(error);
            }
        }
        Ok(Self(Some(claim)))
    }

    /// Waits for the array, and reports the failure of an operation that should have written it.
    pub(super) fn wait(array: &Array, write: bool) -> Result<Self> {
        let access = Self::acquire(array, write)?;
        if !write {
            access.check_downloaded()?;
        }
        access.take_fault().and_then(|fault| fault.report()).map_or(Ok(access), Err)
    }
}

impl From<Claim> for Access {
    /// For a claim whose turn has come, so that dropping it wakes whoever waits behind it.
    fn from(claim: Claim) -> Self {
        Self(Some(claim))
    }
}

impl Deref for Access {
    type Target = Claim;

    fn deref(&self) -> &Claim {
        self.0.as_ref().expect("the claim leaves only in drop")
    }
}

impl Drop for Access {
    fn drop(&mut self) {
        let Some(storage) = self.0.take().map(|claim| claim.array.storage.clone()) else { return };
        // Read in this order, the tallies can only err towards waking someone needlessly.
        let finished = storage.finished.total();
        if storage.issued.total() != finished {
            storage.engine.announce_release(storage.id());
        }
    }
}

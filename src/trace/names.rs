//! Interned names, so that recording an event never copies text.
//!
//! Keys and the library's own names stay for the life of the process. A program may make up a new name
//! for every span, so those are reference counted ([`NameRef`]). Recorded events hold no reference;
//! instead the profiler frees a name only after a flush that began when it was already unused.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use super::recorder;

/// How many unused names may gather before the profiler is woken to free them.
const WAKE_NAMES: usize = 8 << 10;

/// A number that stands for a [`Label`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Name(u32);

/// The text behind a [`Name`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Label {
    /// The domain, or the kind of thing named.
    pub category: Arc<str>,
    pub text: Arc<str>,
}

struct Entry {
    label: Label,
    references: u64,
    /// While the name is listed as unused: the epoch in which a reference was last dropped.
    released: Option<Epoch>,
}

/// A stretch of time between the starts of two flushes.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Epoch(u64);

struct Interner {
    /// Name n is at n - 1.
    entries: Vec<Option<Entry>>,
    names: BTreeMap<Label, Name>,
    /// Names whose last reference was dropped. Events that are not yet written may still carry them.
    unused: Vec<Name>,
    vacant: Vec<Name>,
    epoch: Epoch,
}

static INTERNER: Mutex<Interner> = Mutex::new(Interner::new());

impl Interner {
    const fn new() -> Self {
        Self {
            entries: Vec::new(),
            names: BTreeMap::new(),
            unused: Vec::new(),
            vacant: Vec::new(),
            epoch: Epoch(0),
        }
    }

    fn entry(&mut self, name: Name) -> Option<&mut Entry> {
        self.entries.get_mut(name.index().checked_sub(1)?)?.as_mut()
    }

    fn acquire(&mut self, label: Label) -> Name {
        let name = *self.names.entry(label).or_insert_with_key(|label| {
            let name = self.vacant.pop().unwrap_or_else(|| {
                self.entries.push(None);
                Name(self.entries.len() as u32)
            });
            self.entries[name.index() - 1] =
                Some(Entry { label: label.clone(), references: 0, released: None });
            name
        });
        self.entry(name).expect("a listed name has an entry").references += 1;
        name
    }

    fn release(&mut self, name: Name) {
        let epoch = self.epoch;
        let entry = self.entry(name).expect("a referenced name has an entry");
        entry.references -= 1;
        if entry.references == 0 && entry.released.replace(epoch).is_none() {
            self.unused.push(name);
        }
    }

    fn next_epoch(&mut self) -> Epoch {
        self.epoch.0 += 1;
        self.epoch
    }

    fn free_unused_before(&mut self, epoch: Epoch) -> Vec<Name> {
        let mut freed = Vec::new();
        self.unused.retain(|&name| {
            let slot = &mut self.entries[name.index() - 1];
            let entry = slot.as_mut().expect("an unused name has an entry");
            if entry.references > 0 {
                entry.released = None;
                return false;
            }
            if entry.released >= Some(epoch) {
                return true;
            }
            self.names.remove(&entry.label);
            *slot = None;
            freed.push(name);
            false
        });
        self.vacant.extend(&freed);
        freed
    }
}

impl Epoch {
    /// Begins an epoch. Call it before collecting the recorded events.
    pub fn begin() -> Self {
        INTERNER.lock().next_epoch()
    }

    /// Frees and returns the names that have been unused since before this epoch. Call it once the
    /// collected events are written. The same numbers will come to stand for other labels.
    pub fn free_unused_names(self) -> Vec<Name> {
        INTERNER.lock().free_unused_before(self)
    }
}

impl Name {
    /// Stands in until the real name is known.
    pub const UNKNOWN: Name = Name(0);

    /// The name for `text` in `category`, for the life of the process. Equal labels get equal names.
    pub fn new(category: &str, text: &str) -> Self {
        Self::permanent(Label { category: category.into(), text: text.into() })
    }

    /// The name of a store's key.
    pub fn of_key(key: &str) -> Self {
        static CATEGORY: LazyLock<Arc<str>> = LazyLock::new(|| "key".into());
        Self::permanent(Label { category: CATEGORY.clone(), text: key.into() })
    }

    /// Takes a reference that is never dropped.
    fn permanent(label: Label) -> Self {
        INTERNER.lock().acquire(label)
    }

    /// The name of the counter of bytes held by arrays.
    pub fn of_memory() -> Self {
        Self::new(super::MEMORY_CATEGORY, "Memory: cpu/0")
    }

    /// The name of the gauge of a node's resident memory.
    pub fn of_resident_memory() -> Self {
        Self::new(super::NODE_CATEGORY, "resident memory")
    }

    /// The name of a server's gauge of the shortest recent round trip to a worker.
    pub fn of_round_trip(worker: u32) -> Self {
        Self::new(super::NODE_CATEGORY, &format!("{}{worker}", super::ROUND_TRIP_GAUGE))
    }

    /// The text that this name stands for.
    pub fn label(self) -> Label {
        let known = INTERNER.lock().entry(self).map(|entry| entry.label.clone());
        known.unwrap_or_else(|| Label { category: "".into(), text: "?".into() })
    }

    /// The name with this [`index`](Self::index) in a file. Its label is in the file too.
    pub(super) fn from_index(index: u32) -> Self {
        Self(index)
    }

    /// A small number, for tables with an entry per name.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A counted reference to a name. Events recorded before it is dropped keep their label.
pub struct NameRef(Name);

impl NameRef {
    pub fn new(label: Label) -> Self {
        Self(INTERNER.lock().acquire(label))
    }

    pub fn name(&self) -> Name {
        self.0
    }
}

impl Drop for NameRef {
    fn drop(&mut self) {
        let mut interner = INTERNER.lock();
        interner.release(self.0);
        let many = interner.unused.len() >= WAKE_NAMES;
        drop(interner);
        if many {
            recorder::wake_reader();
        }
    }
}

/// The label of one of the program's objects. It is interned when the object first records an event,
/// so an object that lives while the profiler is off leaves nothing behind.
#[derive(Default)]
pub struct LazyName {
    /// The number of the reference below, or zero. Recording reads only this.
    interned: AtomicU32,
    state: Mutex<Option<(Label, Option<NameRef>)>>,
}

impl LazyName {
    /// Gives it a label, or takes its label away.
    pub fn set(&self, label: Option<Label>) {
        let mut state = self.state.lock();
        self.interned.store(0, Ordering::Relaxed);
        *state = label.map(|label| (label, None));
    }

    #[inline]
    pub fn get(&self) -> Name {
        match self.interned.load(Ordering::Acquire) {
            0 => self.intern(),
            number => Name(number),
        }
    }

    #[cold]
    fn intern(&self) -> Name {
        let mut state = self.state.lock();
        let Some((label, reference)) = &mut *state else { return Name::UNKNOWN };
        let name = reference.get_or_insert_with(|| NameRef::new(label.clone())).name();
        self.interned.store(name.0, Ordering::Release);
        name
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn label(text: &str) -> Label {
        Label { category: "test".into(), text: text.into() }
    }

    #[test]
    fn a_name_outlives_the_flush_during_which_it_was_released() {
        let mut interner = Interner::new();
        let name = interner.acquire(label("a"));
        interner.release(name);
        let first = interner.next_epoch();
        assert_eq!(interner.acquire(label("a")), name);
        interner.release(name);
        assert_eq!(interner.free_unused_before(first), []);

        let second = interner.next_epoch();
        assert_eq!(interner.free_unused_before(second), [name]);
        assert_eq!(interner.acquire(label("b")), name);
        assert_ne!(interner.acquire(label("a")), name);
    }

    #[test]
    fn a_name_that_is_in_use_again_is_kept_until_its_next_release() {
        let mut interner = Interner::new();
        let name = interner.acquire(label("a"));
        interner.release(name);
        interner.acquire(label("a"));
        let first = interner.next_epoch();
        assert_eq!(interner.free_unused_before(first), []);

        interner.release(name);
        let second = interner.next_epoch();
        assert_eq!(interner.free_unused_before(second), [name]);
    }
}

//! Keys as users name them.

use std::fmt;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::placement::Home;
use crate::base::limits::ensure_memory;
use crate::base::{Result, ensure, error};
use crate::tensor::Layout;

/// A worker numbers its stores from 0, in the order in which it creates them.
pub type StoreId = u32;

/// A key of a store. One store uses only numbers, or only names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Key<'a> {
    /// A number. In a distributed store it is not negative.
    Number(i32),
    /// Any text.
    Name(&'a str),
}

impl Key<'_> {
    /// The key as plain text, for traces and an optimizer's multipliers.
    pub(crate) fn text(self) -> String {
        match self {
            Key::Number(number) => number.to_string(),
            Key::Name(name) => name.to_owned(),
        }
    }

    pub(crate) fn name_bytes(self) -> usize {
        if let Key::Name(name) = self { name.len() } else { 0 }
    }

    /// The key in traces and in a job's status, where those of several stores meet.
    pub(crate) fn label(self, store: StoreId) -> String {
        if store == 0 { self.text() } else { format!("store{store}/{}", self.text()) }
    }
}

impl fmt::Display for Key<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Key::Number(number) => write!(f, "key {number}"),
            Key::Name(name) => write!(f, "key {name:?}"),
        }
    }
}

/// A [`Key`] to keep. Clones share the name.
#[derive(Clone)]
pub enum OwnedKey {
    Number(i32),
    Name(Arc<str>),
}

impl OwnedKey {
    pub fn as_key(&self) -> Key<'_> {
        match self {
            OwnedKey::Number(number) => Key::Number(*number),
            OwnedKey::Name(name) => Key::Name(name),
        }
    }

    /// As [`Key::text`], with no allocation.
    pub fn text_in<'a>(&'a self, digits: &'a mut itoa::Buffer) -> &'a str {
        match self {
            OwnedKey::Number(number) => digits.format(*number),
            OwnedKey::Name(name) => name,
        }
    }
}

impl From<Key<'_>> for OwnedKey {
    fn from(key: Key) -> Self {
        match key {
            Key::Number(number) => OwnedKey::Number(number),
            Key::Name(name) => OwnedKey::Name(name.into()),
        }
    }
}

/// What rank 0 tells a key's servers, and the other workers.
#[derive(Clone, Debug, PartialEq, serde::Deserialize, serde::Serialize)]
pub struct KeyInfo {
    /// The key's number on the wire.
    pub number: u32,
    /// The key, if it is a string.
    pub name: Option<String>,
    pub layout: Layout,
    pub home: Home,
    /// Whether pushes are compressed, which decides where a split value is cut.
    pub is_compressed: bool,
    /// Whether each host sums its workers' pushes before they leave it.
    pub is_host_summed: bool,
}

impl KeyInfo {
    pub fn key(&self) -> Key<'_> {
        self.name.as_deref().map_or(Key::Number(self.number as i32), Key::Name)
    }
}

/// Something for each key of a store, in the order of initialisation.
pub struct KeyTable<T> {
    numbers: FxHashMap<i32, u32>,
    names: FxHashMap<Arc<str>, u32>,
    entries: Vec<(OwnedKey, T)>,
}

impl<T> Default for KeyTable<T> {
    fn default() -> Self {
        Self { numbers: FxHashMap::default(), names: FxHashMap::default(), entries: Vec::new() }
    }
}

impl<T> KeyTable<T> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn name_bytes(&self) -> usize {
        self.names.keys().map(|name| name.len()).sum()
    }

    pub fn has_names(&self) -> bool {
        !self.names.is_empty()
    }

    fn find(&self, key: Key) -> Result<Option<usize>> {
        let (found, others_exist, others) = match key {
            Key::Number(number) => (self.numbers.get(&number), self.has_names(), "string"),
            Key::Name(name) => (self.names.get(name), !self.numbers.is_empty(), "integer"),
        };
        ensure!(
            !others_exist,
            "cannot use {key}: this store has {others} keys, and the two kinds do not mix"
        );
        Ok(found.map(|&index| index as usize))
    }

    /// The position of a key that has been initialised.
    pub fn index(&self, key: Key) -> Result<usize> {
        self.find(key)?.ok_or_else(|| error!("{key} has not been initialised"))
    }

    /// The key that `text` stands for, where an integer is written in decimal.
    pub fn parse<'a>(&self, text: &'a str) -> Key<'a> {
        text.parse().ok().filter(|_| !self.has_names()).map_or(Key::Name(text), Key::Number)
    }

    /// Checks that all these keys can be inserted, and makes room for them.
    pub fn reserve<'a>(&mut self, keys: impl ExactSizeIterator<Item = Key<'a>>) -> Result<()> {
        let needed = self.len() + keys.len();
        ensure!(u32::try_from(needed).is_ok(), "a store holds at most {} keys", u32::MAX);
        // Tables that grow are for a moment there twice, and the new one has room for twice as many.
        let growth = if needed > self.entries.capacity() { needed * 2 * (size_of::<T>() + 64) } else { 0 };
        ensure_memory(growth + keys.len() * 128)?;
        self.entries.reserve(keys.len());
        let mut seen = FxHashSet::default();
        let mut name_bytes = 0;
        for key in keys {
            ensure!(self.find(key)?.is_none() && seen.insert(key), "{key} has already been initialised");
            name_bytes += key.name_bytes();
        }
        let room = self.entries.capacity() - self.len();
        match seen.iter().next() {
            Some(Key::Name(_)) => self.names.reserve(room),
            Some(Key::Number(_)) => self.numbers.reserve(room),
            None => {}
        }
        ensure_memory(name_bytes)
    }

    /// Adds a key that [`reserve`](Self::reserve) has passed.
    pub fn insert(&mut self, key: OwnedKey, value: T) {
        let index = self.entries.len() as u32;
        match &key {
            OwnedKey::Number(number) => self.numbers.insert(*number, index),
            OwnedKey::Name(name) => self.names.insert(name.clone(), index),
        };
        self.entries.push((key, value));
    }

    pub fn get(&self, index: usize) -> (Key<'_>, &T) {
        let (key, value) = &self.entries[index];
        (key.as_key(), value)
    }

    pub fn get_mut(&mut self, index: usize) -> (Key<'_>, &mut T) {
        let (key, value) = &mut self.entries[index];
        (key.as_key(), value)
    }
}

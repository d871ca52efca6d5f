//! One call's lists of keys and arrays, grouped by key.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::base::{Result, ensure};
use crate::engine::Array;
use crate::protocol::Key;
use crate::worker::Transfer;

/// Keys with their arrays, as a caller lists them. A key may repeat.
pub type Entries<'a> = &'a [(Key<'a>, &'a Array)];

struct Group<'a> {
    key: Key<'a>,
    sources: SmallVec<[&'a Array; 1]>,
    targets: SmallVec<[&'a Array; 1]>,
    rows: Option<&'a Array>,
}

/// The transfers of one call.
pub struct TransferList<'a>(SmallVec<[Group<'a>; 1]>);

impl<'a> TransferList<'a> {
    /// Pushes the sum of each key's `sources`, and then pulls into all its `targets`.
    pub fn new(sources: Entries<'a>, targets: Entries<'a>) -> Self {
        let most = sources.len().max(targets.len());
        let mut groups = SmallVec::<[Group; 1]>::with_capacity(most);
        let mut places = FxHashMap::with_capacity_and_hasher(most.saturating_sub(1), Default::default());
        let listed =
            sources.iter().map(|entry| (entry, true)).chain(targets.iter().map(|entry| (entry, false)));
        for (&(key, array), is_source) in listed {
            // Most calls have one key, and so never touch the map.
            let place = match groups.first() {
                Some(first) if first.key != key => *places.entry(key).or_insert(groups.len()),
                _ => 0,
            };
            if place == groups.len() {
                groups.push(Group { key, sources: SmallVec::new(), targets: SmallVec::new(), rows: None });
            }
            let group = &mut groups[place];
            if is_source { &mut group.sources } else { &mut group.targets }.push(array);
        }
        Self(groups)
    }

    /// Pushes the sum of each key's `arrays`, and then pulls into them all.
    pub fn in_place(arrays: Entries<'a>) -> Self {
        let mut list = Self::new(arrays, &[]);
        list.0.iter_mut().for_each(|group| group.targets = SmallVec::from_slice(&group.sources));
        list
    }

    /// As [`new`](Self::new), for a call that must push and pull the same keys.
    pub fn exchange(sources: Entries<'a>, targets: Entries<'a>) -> Result<Self> {
        let list = Self::new(sources, targets);
        for Group { key, sources, targets, .. } in &list.0 {
            ensure!(!sources.is_empty(), "{key} has an output but no value to push");
            ensure!(!targets.is_empty(), "{key} has a value to push but no output");
        }
        Ok(list)
    }

    /// Pulls into each target the rows that its array of ids names.
    pub fn rows(targets: Entries<'a>, ids: Entries<'a>) -> Self {
        let group = |(&(key, target), &(_, ids))| Group {
            key,
            sources: SmallVec::new(),
            targets: [target].into(),
            rows: Some(ids),
        };
        Self(targets.iter().zip(ids).map(group).collect())
    }

    /// The same transfers, with other arrays.
    pub fn map<'b>(&self, replace: impl Fn(&'b Array) -> &'b Array) -> TransferList<'b>
    where
        'a: 'b,
    {
        let all = |arrays: &[&'a Array]| arrays.iter().map(|array| replace(array)).collect();
        let group = |Group { key, sources, targets, rows }: &Group<'a>| Group {
            key: *key,
            sources: all(sources),
            targets: all(targets),
            rows: rows.map(&replace),
        };
        TransferList(self.0.iter().map(group).collect())
    }

    /// Every array, and whether it is written.
    pub fn arrays(&self) -> impl Iterator<Item = (&Array, bool)> {
        self.0.iter().flat_map(|Group { sources, targets, rows, .. }| {
            sources
                .iter()
                .chain(rows)
                .map(|&array| (array, false))
                .chain(targets.iter().map(|&array| (array, true)))
        })
    }

    pub fn transfers(&self) -> impl ExactSizeIterator<Item = Transfer<'_>> + Clone {
        self.0.iter().map(|group| Transfer {
            key: group.key,
            sources: &group.sources,
            targets: &group.targets,
            rows: group.rows,
        })
    }
}

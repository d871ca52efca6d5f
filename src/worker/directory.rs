//! The keys of one of a worker's stores: their layouts, their numbers on the wire and their servers.
//!
//! In a mixed job every worker works these out for itself, as stock does. In a native job rank 0
//! decides, and the others look each key up by name in what it has published.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::completions::Completions;
use super::pushes::LastPush;
use super::relay_lanes::RelayLanes;
use crate::base::limits::ensure_memory;
use crate::base::{Buffer, Error, Result, bail, ensure, error};
use crate::cluster::Member;
use crate::engine::{Array, Fault};
use crate::protocol::compression::TwoBit;
use crate::protocol::{
    Balancer, FoundKeys, Home, Key, KeyInfo, KeyTable, KeyTraits, MAX_MESSAGE_BYTES, NodeId, Placement,
};
use crate::tensor::{DType, Layout};
use crate::trace::Name;
use crate::transfer::MAX_SHARD_BYTES;

/// A name must fit in a message, with room for the rest of the key's description.
const MAX_NAME_BYTES: usize = MAX_MESSAGE_BYTES - (1 << 10);

/// Where a key's requests go.
#[derive(Clone)]
pub struct Route {
    pub number: u32,
    pub is_host_summed: bool,
    pub home: Home,
}

pub struct Entry {
    pub layout: Layout,
    /// Unknown until rank 0 has published it.
    pub route: Option<Result<Route>>,
    pub compression: Option<TwoBit>,
    /// What compression has rounded away so far.
    pub residual: Option<Box<Buffer>>,
    pub pushes: u64,
    pub last_push: LastPush,
    /// Unknown until it is first recorded.
    pub trace_name: Name,
    /// The slot of its latest operation, if that has not finished.
    pub last_operation: Option<u32>,
    /// Whether its last push was followed at once by a pull, so that the next is worth holding back for one.
    pub expects_pull: bool,
    pub relay_lanes: RelayLanes,
    /// The failure of a push, for the next pull to report.
    pub fault: Option<Fault>,
}

impl Entry {
    /// Whether its values travel as they lie in a dense array.
    pub fn is_plain(&self) -> bool {
        self.compression.is_none() && !self.layout.is_sparse()
    }

    #[inline]
    pub fn placement(&self, home: &Home, member: &Member) -> Placement {
        Placement::new(
            home,
            &self.layout,
            member.settings().servers,
            self.compression.is_some(),
            member.is_native(),
        )
    }

    /// The description that goes to its servers and to the other workers.
    pub fn describe(&self, key: Key, route: &Route) -> KeyInfo {
        let Route { number, home, is_host_summed } = route.clone();
        let name = identity(key).0;
        KeyInfo {
            number,
            name,
            layout: self.layout.clone(),
            home,
            is_compressed: self.compression.is_some(),
            is_host_summed,
        }
    }
}

/// A key, and where its value lies.
pub struct KeyLocation {
    pub text: String,
    /// Its number on the wire.
    pub number: u32,
    pub layout: Layout,
    pub placement: Placement,
}

#[derive(Default)]
pub struct Directory {
    pub keys: KeyTable<Entry>,
    pub completions: Completions,
    pub is_async: bool,
    /// Whether it is being freed, and takes no more operations.
    pub is_closing: bool,
    /// How many pushes have been issued, of any key.
    pub pushes: u64,
    /// Rank 0's, from its first key on.
    balancer: Option<Balancer>,
    compression: Option<TwoBit>,
    /// Keys that rank 0 has published and this worker has not yet declared. Their names have moved out.
    published: FxHashMap<(Option<String>, u32), KeyInfo>,
    /// In a job that survives losses: above every number that this worker has given a key, which may not be stored yet.
    next_number: u32,
    /// Why rank 0 will publish no more.
    closed: Option<String>,
}

fn identity(key: Key) -> (Option<String>, u32) {
    match key {
        Key::Number(number) => (None, number as u32),
        Key::Name(name) => (Some(name.to_owned()), 0),
    }
}

impl Directory {
    /// Where a key that has been initialised lies.
    pub fn locate(&self, index: usize, member: &Member) -> Result<KeyLocation> {
        let (key, entry) = self.keys.get(index);
        let Route { number, home, .. } =
            entry.route.clone().unwrap_or_else(|| bail!("{key} has not been initialised by rank 0"))?;
        Ok(KeyLocation {
            text: key.text(),
            number,
            layout: entry.layout.clone(),
            placement: entry.placement(&home, member),
        })
    }

    /// Compresses the pushes of all dense `f32` keys.
    pub fn set_compression(&mut self, compression: TwoBit) -> Result<()> {
        ensure!(self.keys.is_empty(), "gradient compression must be set before the first key is initialised");
        self.compression = Some(compression);
        Ok(())
    }

    /// Adds all these keys, or none, and returns their indices.
    pub fn declare(&mut self, keys: &[(Key, &Array)], member: &Member) -> Result<Range<usize>> {
        let first = self.keys.len();
        for (index, &(key, value)) in (first..).zip(keys) {
            check_limits(key, value.layout(), member.settings().servers)?;
            if !member.is_native() {
                let entry = self.entry_for(value.layout());
                check_stock_limits(key, &entry, stock_route(key, index, &entry.layout, member), member)?;
            }
        }
        self.keys.reserve(keys.iter().map(|&(key, _)| key))?;
        for (index, &(key, value)) in (first..).zip(keys) {
            let mut entry = self.entry_for(value.layout());
            entry.route = match stock_route(key, index, &entry.layout, member) {
                route if !member.is_native() => Some(Ok(route)),
                _ if member.follower.is_some() => None,
                route if member.rank() == 0 => Some(Ok(self.place(route.number, &entry, member))),
                _ => {
                    let published =
                        self.published.remove(&identity(key)).map(|info| follow(key, &info, &entry));
                    published.or_else(|| self.closed.as_ref().map(|why| Err(never_published(key, why))))
                }
            };
            self.keys.insert(key.into(), entry);
        }
        if self.published.is_empty() {
            self.published = FxHashMap::default();
        }
        Ok(first..self.keys.len())
    }

    /// In a job that survives losses, takes each shard's answer about the keys with these indices. Those that some shard
    /// still lacks are returned, and have no route unless this worker `leads` and so is to store them.
    pub fn take_found(
        &mut self,
        indices: &[usize],
        found: &[FoundKeys],
        leads: bool,
        member: &Member,
    ) -> Vec<usize> {
        self.next_number = found.iter().map(|shard| shard.next_number).fold(self.next_number, u32::max);
        let mut missing = Vec::new();
        for (at, &index) in indices.iter().enumerate() {
            let held = |shard: usize| found.get(shard)?.keys.get(at)?.as_ref();
            let (key, entry) = self.keys.get(index);
            let known = (0..found.len()).find_map(held).map(|info| {
                ensure!(
                    info.home.suits(&info.layout, info.is_compressed, member.settings().servers),
                    "a server has misplaced {key}"
                );
                follow(key, info, entry)
            });
            let is_whole = |route: &Route| {
                entry
                    .placement(&route.home, member)
                    .0
                    .iter()
                    .all(|shard| held(shard.server as usize).is_some())
            };
            let is_missing =
                known.as_ref().is_none_or(|route| route.as_ref().is_ok_and(|route| !is_whole(route)));
            missing.extend(is_missing.then_some(index));
            let route = match (known, key) {
                _ if is_missing && !leads => continue,
                (Some(route), _) => route,
                (None, key) => {
                    let number = if let Key::Number(number) = key { number as u32 } else { self.next_number };
                    self.next_number = self.next_number.saturating_add(1);
                    Ok(self.place(number, &self.entry_for(&entry.layout), member))
                }
            };
            self.keys.get_mut(index).1.route = Some(route);
        }
        missing
    }

    /// Rank 0's choice of a key's route in a native job.
    fn place(&mut self, number: u32, entry: &Entry, member: &Member) -> Route {
        let (settings, topology) = (member.settings(), member.topology());
        let balancer = self.balancer.get_or_insert_with(|| {
            Balancer::new(settings.servers, [false, true].map(|is_summed| topology.shares(is_summed)))
        });
        // Only a key's own servers know whether its 16-bit floats are to be summed in 32 bits.
        let is_host_summed =
            topology.has_host_sums() && !self.is_async && entry.is_plain() && !entry.layout.dtype.is_half();
        let traits = KeyTraits { is_compressed: entry.compression.is_some(), is_host_summed };
        Route {
            number,
            is_host_summed,
            home: balancer.place(&entry.layout, traits, settings.big_array_bound),
        }
    }

    fn entry_for(&self, layout: &Layout) -> Entry {
        Entry {
            layout: layout.clone(),
            route: None,
            compression: self.compression.filter(|_| layout.dtype == DType::F32 && !layout.is_sparse()),
            residual: None,
            pushes: 0,
            last_push: LastPush::never(layout.bytes()),
            trace_name: Name::UNKNOWN,
            last_operation: None,
            expects_pull: false,
            relay_lanes: RelayLanes::default(),
            fault: None,
        }
    }

    /// Fails if the initialisation of any of these keys is known to have.
    pub fn check_initialised(&mut self, indices: Range<usize>) -> Result<()> {
        let check = |index| {
            let (_, entry) = self.keys.get_mut(index);
            if let Some(error) = entry.fault.take().and_then(|fault| fault.report()) {
                entry.route = Some(Err(error));
            }
            entry.route.clone().transpose().map(drop)
        };
        indices.map(check).fold(Ok(()), Result::and)
    }

    /// The failure of a push that no call has returned yet.
    pub fn report_failure(&self) -> Option<Error> {
        (0..self.keys.len()).find_map(|index| self.keys.get(index).1.fault.as_ref()?.report())
    }

    /// What rank 0 announces of those of these keys that it has stored.
    pub fn publication(&self, indices: Range<usize>) -> Vec<KeyInfo> {
        let describe =
            |(key, entry): (Key, &Entry)| Some(entry.describe(key, entry.route.as_ref()?.as_ref().ok()?));
        indices.map(|index| self.keys.get(index)).filter_map(describe).collect()
    }

    /// Takes in one of rank 0's announcements.
    pub fn learn(&mut self, keys: Vec<KeyInfo>, closed: Option<String>, servers: u32) -> Result<()> {
        for mut info in keys {
            ensure!(
                info.home.suits(&info.layout, info.is_compressed, servers),
                "it placed a key on a server that the job lacks, or cut it where it cannot be"
            );
            if let Ok(index) = self.keys.index(info.key()) {
                let (key, entry) = self.keys.get_mut(index);
                entry.route = entry.route.take().or_else(|| Some(follow(key, &info, entry)));
                continue;
            }
            let growth =
                if self.published.len() == self.published.capacity() { 3 * self.published.len() } else { 1 };
            ensure_memory(growth * 2 * size_of::<KeyInfo>())?;
            let number = if info.name.is_some() { 0 } else { info.number };
            self.published.insert((info.name.take(), number), info);
        }
        if let Some(why) = &closed {
            for index in 0..self.keys.len() {
                let (key, entry) = self.keys.get_mut(index);
                entry.route.get_or_insert_with(|| Err(never_published(key, why)));
            }
            self.closed = closed;
        }
        Ok(())
    }
}

fn never_published(key: Key, why: &str) -> Error {
    error!("{key} was never initialised by rank 0, and {why}")
}

/// The route that stock MXNet gives the key at this index.
fn stock_route(key: Key, index: usize, layout: &Layout, member: &Member) -> Route {
    let number = if let Key::Number(number) = key { number as u32 } else { index as u32 };
    Route {
        number,
        is_host_summed: false,
        home: Home::stock(number, layout, member.settings().servers, member.settings().big_array_bound),
    }
}

/// The route that rank 0 chose, if it initialised the key as this worker did.
fn follow(key: Key, published: &KeyInfo, entry: &Entry) -> Result<Route> {
    let (ours, theirs) = (&entry.layout, &published.layout);
    ensure!(ours == theirs, "{key} was initialised as {ours} here, but as {theirs} by worker0");
    ensure!(
        published.is_compressed == entry.compression.is_some(),
        "this worker and worker0 disagree on the compression of {key}"
    );
    Ok(Route {
        number: published.number,
        is_host_summed: published.is_host_summed,
        home: published.home.clone(),
    })
}

fn check_limits(key: Key, layout: &Layout, servers: u32) -> Result<()> {
    match key {
        Key::Number(..0) => bail!("cannot initialise {key}: a distributed store's keys must not be negative"),
        Key::Name(name) if name.len() > MAX_NAME_BYTES => {
            bail!(
                "cannot initialise a key whose name has {} bytes: the limit is {MAX_NAME_BYTES}",
                name.len()
            )
        }
        _ => {}
    }
    ensure!(
        layout.bytes() / servers as usize <= MAX_SHARD_BYTES,
        "cannot initialise {key}: a server's share of a key is at most {} GiB",
        MAX_SHARD_BYTES >> 30
    );
    Ok(())
}

/// Refuses what would make a stock server abort.
fn check_stock_limits(key: Key, entry: &Entry, route: Route, member: &Member) -> Result<()> {
    let layout = &entry.layout;
    for shard in &entry.placement(&route.home, member).0 {
        let server = NodeId::server(shard.server);
        let bytes = shard.bytes(layout.dtype).len();
        let last_row =
            u64::from(route.number) + (shard.elements.len() / layout.shape.row_width().max(1)) as u64;
        let limit = match layout.dtype {
            _ if member.is_extended(server) == Some(true) => continue,
            _ if bytes > i32::MAX as usize => "a share of 2 GiB or more".to_owned(),
            _ if bytes == 0 => "an empty share".to_owned(),
            _ if layout.is_sparse() && last_row > i32::MAX as u64 => "row numbers this large".to_owned(),
            DType::F32 | DType::F64 | DType::F16 => continue,
            other => format!("{other} values"),
        };
        bail!("cannot initialise {key}: {server} is a stock MXNet server, which cannot hold {limit}");
    }
    Ok(())
}

//! One server's part of a table: which ids get a row, what a lookup reads, and which rows go.

use super::admission::Candidates;
use super::eviction::Victims;
use super::hash::IdHasher;
use super::index::BATCH;
use super::record::RecordLayout;
use super::row_math::{ROWS_AHEAD, with_width};
use super::rows::Rows;
use super::settings::TableSettings;
use super::shards::Shards;
use super::slab::HEADER_WORDS;
use super::stats::{HotIds, TableStats};
use super::usage::Usage;
use crate::base::limits::ensure_memory;
use crate::base::{Error, ErrorKind, Result, ensure, error};
use crate::optimizer::{RowOptimizer, RowState, Spec};
use crate::tensor::kernels::prefetch;

/// What `max_bytes` counts for a row besides its record: its header, and its share of the index at its emptiest.
const ROW_OVERHEAD: u64 = 24;
/// Each step looks at least at this many rows for expired ones.
const LEAST_SWEPT: u32 = 64 << 10;

/// A change that has been checked.
pub enum OptimizerPlan {
    Set(Option<RowOptimizer>),
    /// Other settings, from [`RowOptimizer::changed`].
    Update(Spec),
}

pub struct TablePart {
    pub(super) settings: TableSettings,
    pub(super) shards: Shards,
    pub(super) layout: RecordLayout,
    pub(super) rows: Rows,
    pub(super) candidates: Candidates,
    pub(super) optimizer: Option<RowOptimizer>,
    /// Only the counts are kept up to date.
    pub(super) counts: TableStats,
    pub(super) hot_ids: HotIds,
    /// What `room` last gave.
    room: u64,
    /// Why it could not grow. It is tried again in the next lookup.
    lack: Option<Error>,
    has_warned: bool,
    /// The slots below the first number are still to be looked at for expired rows, at so many in each step.
    sweep: (u32, u32),
    victims: Victims,
    row: Vec<f32>,
}

impl TablePart {
    pub fn new(settings: TableSettings, shards: Shards) -> Result<Self> {
        ensure_memory(64 << 10)?;
        let layout =
            RecordLayout { width: settings.width, dtype: settings.dtype, state: RowState::default() };
        Ok(Self {
            rows: Rows::new(IdHasher::new(&settings.name), layout.words()),
            candidates: Candidates::new(shards.share_of(settings.max_candidates)),
            optimizer: None,
            counts: TableStats::default(),
            hot_ids: HotIds::default(),
            room: 0,
            lack: None,
            has_warned: false,
            sweep: (0, 0),
            victims: Victims::new(settings.seed),
            row: vec![0.0; settings.width],
            settings,
            shards,
            layout,
        })
    }

    pub fn settings(&self) -> &TableSettings {
        &self.settings
    }

    /// The most rows of the whole table.
    pub(super) fn cap(&self) -> u64 {
        let by_bytes =
            self.settings.max_bytes.map(|bytes| bytes / (4 * self.layout.words() as u64 + ROW_OVERHEAD));
        by_bytes.into_iter().chain(self.settings.max_rows).min().unwrap_or(u64::MAX)
    }

    /// The most rows here. With none at all, its ids could never be trained.
    fn room(&self) -> u64 {
        self.shards.share_of(self.cap()).max(1)
    }

    pub fn stats(&self) -> TableStats {
        let hottest = self.hot_ids.hottest();
        TableStats {
            name: self.settings.name.clone(),
            rows: self.rows.len().into(),
            bytes: (self.rows.bytes() + self.candidates.bytes()) as u64,
            candidates: self.candidates.len() as u64,
            hot_id: hottest.map(|(id, _)| id),
            hot_uses: hottest.map_or(0, |(_, uses)| uses),
            ..self.counts.clone()
        }
    }

    /// Replaces the optimizer, and so gives every row fresh state.
    pub fn set_optimizer(&mut self, optimizer: Option<RowOptimizer>) -> Result<()> {
        let state = optimizer.as_ref().map(RowOptimizer::state).unwrap_or_default();
        let layout = RecordLayout { state, ..self.layout };
        self.rows.reshape(layout.words(), layout.value_words())?;
        (self.layout, self.optimizer) = (layout, optimizer);
        Ok(())
    }

    pub fn optimizer(&self) -> Result<&RowOptimizer> {
        let lack =
            || error!("it has no optimizer; name it in KVScopeSetKeyOptimizer, or in set_optimizer's keys");
        self.optimizer.as_ref().ok_or_else(lack)
    }

    /// How much memory it would take to copy the rows for another optimizer.
    pub fn bytes_to_set(&self, optimizer: Option<&RowOptimizer>) -> usize {
        let words =
            RecordLayout { state: optimizer.map(RowOptimizer::state).unwrap_or_default(), ..self.layout }
                .words();
        if words == self.layout.words() { 0 } else { 4 * (HEADER_WORDS + words) * self.rows.len() as usize }
    }

    pub fn change_optimizer(&mut self, plan: OptimizerPlan) -> Result<()> {
        match plan {
            OptimizerPlan::Set(optimizer) => return self.set_optimizer(optimizer),
            OptimizerPlan::Update(spec) => {
                self.optimizer.iter_mut().for_each(|optimizer| optimizer.spec = spec.clone())
            }
        }
        Ok(())
    }

    pub fn check_ids(&self, ids: &[u64]) -> Result<()> {
        if self.shards.are_all() {
            return Ok(());
        }
        let stray = ids.iter().find(|&&id| !self.shards.contains(self.rows.hasher().shard(id)));
        stray.map_or(Ok(()), |id| Err(error!("the id {id} belongs to another server")))
    }

    #[inline]
    pub(super) fn has_expired(&self, usage: Usage) -> bool {
        self.settings.expire_after.is_some_and(|steps| usage.age(self.counts.steps) > steps)
    }

    /// Writes each id's row to `rows`, and never reads those. A lookup for training has the `uses` of each id.
    pub fn look_up(&mut self, ids: &[u64], uses: Option<&[u32]>, rows: &mut [f32]) -> Result<()> {
        ensure_memory(16 * ids.len())?;
        let mut slots = self.rows.find_all(ids);
        let dropped = self.counts.evicted + self.counts.expired;
        match uses {
            Some(uses) => self.use_rows(ids, uses, &mut slots)?,
            None => slots.iter_mut().for_each(|slot| {
                *slot = slot.filter(|&slot| !self.has_expired(self.rows.slab().usage(slot)))
            }),
        }
        if self.counts.evicted + self.counts.expired > dropped {
            slots.iter_mut().zip(ids).for_each(|(slot, &id)| *slot = self.rows.find_again(id, *slot));
        }
        self.counts.fetched += ids.len() as u64;
        let slab = self.rows.slab();
        let mut absent = vec![0; self.layout.value_words()];
        with_width(
            self.layout.width,
            #[inline(always)]
            |width| {
                let layout = RecordLayout { width, ..self.layout };
                for (at, row) in rows.chunks_exact_mut(width).enumerate() {
                    if let Some(&Some(later)) = slots.get(at + ROWS_AHEAD) {
                        prefetch(&slab.record(later)[..absent.len()]);
                    }
                    if slots[at].is_none() && !self.settings.is_absent_zero {
                        self.settings.init.fill(self.settings.seed, ids[at], &mut self.row);
                        self.layout.write_values(&mut absent, &self.row);
                    }
                    layout.read_values(slots[at].map_or(&absent, |slot| slab.record(slot)), row);
                }
            },
        );
        if uses.is_some() {
            self.rows.remember(ids, slots);
        }
        Ok(())
    }

    /// Counts the uses of the rows that exist, which makes them poor victims, and only then makes new ones.
    fn use_rows(&mut self, ids: &[u64], uses: &[u32], slots: &mut [Option<u32>]) -> Result<()> {
        let now = self.counts.steps;
        let mut missing = Vec::new();
        for (at, (&slot, &count)) in slots.iter().zip(uses).enumerate() {
            match slot.map(|slot| (slot, self.rows.slab().usage(slot))) {
                Some((slot, usage)) if !self.has_expired(usage) => {
                    self.rows.touch(slot, usage.used(now, count))
                }
                _ => missing.push(at),
            }
        }
        self.counts.uses += uses.iter().copied().map(u64::from).sum::<u64>();
        if let Some((&id, &count)) = ids.iter().zip(uses).max_by_key(|&(_, &count)| count) {
            self.hot_ids.count(id, count.into());
        }
        self.begin_adding();
        for batch in missing.chunks(BATCH) {
            self.rows.prefetch_ids(batch.iter().map(|&at| ids[at]));
            batch.iter().try_for_each(|&at| self.admit(ids[at], uses[at]).map(|slot| slots[at] = slot))?;
        }
        Ok(())
    }

    /// Forgets what was found out when rows were last added.
    pub(super) fn begin_adding(&mut self) {
        self.room = self.room();
        self.lack = None;
        self.victims.reconsider();
    }

    /// Counts the sightings of an id that was found to have no live row, and makes one if those are enough.
    fn admit(&mut self, id: u64, mut sightings: u32) -> Result<Option<u32>> {
        match self.rows.find(id) {
            Some(slot) if self.has_expired(self.rows.slab().usage(slot)) => self.expire(slot),
            Some(slot) => return Ok(Some(slot)),
            None => {}
        }
        if self.settings.admit_after > 1 {
            sightings = sightings.saturating_add(self.candidates.take(id));
            if sightings < self.settings.admit_after {
                self.candidates.put(id, sightings);
                return Ok(None);
            }
        }
        let slot = self.make_room(id, Usage::default().used(self.counts.steps, sightings))?;
        self.start_row(id, slot);
        Ok(Some(slot))
    }

    /// Gives a new row its first value.
    pub(super) fn start_row(&mut self, id: u64, slot: u32) {
        self.settings.init.fill(self.settings.seed, id, &mut self.row);
        let record = self.rows.record_mut(slot);
        record.fill(0);
        self.layout.write_values(record, &self.row);
    }

    /// A new slot for an id, if the cap and the memory allow one.
    pub(super) fn grow(&mut self, id: u64, usage: Usage) -> Option<u32> {
        if u64::from(self.rows.len()) >= self.room || self.lack.is_some() {
            return None;
        }
        let slot = self.rows.insert(id, usage, None).map_err(|lack| self.lack = Some(lack)).ok()?;
        self.counts.created += 1;
        Some(slot)
    }

    /// A new slot for an id, or a victim's.
    fn make_room(&mut self, id: u64, usage: Usage) -> Result<u32> {
        if let Some(slot) = self.grow(id, usage) {
            return Ok(slot);
        }
        let held = self.rows.len();
        let victim = self.settings.evicts.then(|| self.victims.next(&self.rows, self.counts.steps)).flatten();
        if victim.is_none() {
            let full = || error!("it has its share of the cap of {} rows", self.cap());
            let cause = self.lack.clone().unwrap_or_else(full).with_kind(ErrorKind::Exhausted);
            return Err(
                cause.prefixed(format_args!("it is full at {held} rows here, and refuses the id {id}"))
            );
        }
        if let Some(lack) = self.lack.as_ref().filter(|_| !self.has_warned) {
            log::warn!("the table {:?} evicts rows beyond {held}: {lack}", self.settings.name);
            self.has_warned = true;
        }
        let slot = self.rows.insert(id, usage, victim)?;
        self.counts.evicted += 1;
        self.counts.created += 1;
        Ok(slot)
    }

    fn expire(&mut self, slot: u32) {
        self.victims.reconsider();
        self.rows.remove(slot);
        self.counts.expired += 1;
    }

    /// Looks at some rows for expired ones. It goes through them all in half the `steps` that one takes to expire.
    fn sweep(&mut self, steps: u32) {
        let (mut end, mut quota) = self.sweep;
        if end == 0 {
            end = self.rows.len();
            quota = end.div_ceil(steps.div_ceil(2)).max(LEAST_SWEPT);
        }
        self.sweep = (end.saturating_sub(quota), quota);
        // It goes down, so that the row which fills a gap has been looked at already.
        for slot in (self.sweep.0..end.min(self.rows.len())).rev() {
            if self.has_expired(self.rows.slab().usage(slot)) {
                self.expire(slot);
            }
        }
    }

    /// Counts a step. It drops rows that have expired, and those beyond the cap after a load or a larger optimizer.
    pub fn end_step(&mut self) {
        self.counts.steps += 1;
        self.rows.forget_lookups();
        self.settings.expire_after.into_iter().for_each(|steps| self.sweep(steps));
        self.begin_adding();
        while self.settings.evicts
            && u64::from(self.rows.len()) > self.room
            && let Some(victim) = self.victims.next(&self.rows, self.counts.steps)
        {
            self.victims.reconsider();
            self.rows.remove(victim);
            self.counts.evicted += 1;
        }
    }

    /// Sets rows to `values`, with fresh state.
    pub fn set_rows(&mut self, ids: &[u64], values: &[f32]) -> Result<()> {
        let (width, now) = (self.layout.width, self.counts.steps);
        ensure!(
            values.len() == ids.len() * width,
            "{} values are not {} rows of {width}",
            values.len(),
            ids.len()
        );
        self.check_ids(ids)?;
        self.begin_adding();
        for (at, (&id, values)) in ids.iter().zip(values.chunks_exact(width)).enumerate() {
            if at % BATCH == 0 {
                self.rows.prefetch_ids(ids[at..].iter().copied());
            }
            let found = self.rows.find(id).inspect(|_| self.victims.reconsider());
            found
                .into_iter()
                .for_each(|slot| self.rows.touch(slot, self.rows.slab().usage(slot).used(now, 1)));
            let slot = found.map_or_else(|| self.make_room(id, Usage::default().used(now, 1)), Ok)?;
            self.candidates.take(id);
            let record = self.rows.record_mut(slot);
            record.fill(0);
            self.layout.write_values(record, values);
        }
        Ok(())
    }

    /// The rows of those ids that have one, and the ids that do not.
    pub fn read_rows(&self, ids: &[u64]) -> Result<(Vec<f32>, Vec<u64>)> {
        ensure_memory(ids.len().saturating_mul(64 + 16 * self.layout.width))?;
        let (slab, mut rows, mut absent) = (self.rows.slab(), Vec::new(), Vec::new());
        for (&id, slot) in ids.iter().zip(self.rows.find_all(ids)) {
            let Some(slot) = slot.filter(|&slot| !self.has_expired(slab.usage(slot))) else {
                absent.push(id);
                continue;
            };
            let start = rows.len();
            rows.resize(start + self.layout.width, 0.0);
            self.layout.read_values(slab.record(slot), &mut rows[start..]);
        }
        Ok((rows, absent))
    }

    pub fn remove_rows(&mut self, ids: &[u64]) {
        for &id in ids {
            self.candidates.take(id);
            self.rows.find(id).into_iter().for_each(|slot| self.rows.remove(slot));
        }
    }

    /// The ids that have rows, from the shard `first` on, until there are `enough`. Also gives the next shard, if any.
    pub fn list_ids(&self, first: usize, enough: usize) -> Result<(Vec<u64>, Option<usize>)> {
        ensure_memory(64 * enough)?;
        let mut ids = Vec::new();
        for shard in self.shards.iter().filter(|&shard| shard >= first) {
            if ids.len() >= enough {
                return Ok((ids, Some(shard)));
            }
            ids.extend(
                self.rows.ids_of(shard).filter(|&(_, usage)| !self.has_expired(usage)).map(|(id, _)| id),
            );
        }
        Ok((ids, None))
    }
}

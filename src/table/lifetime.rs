//! When an id gets a row, and when that goes: admission, the cap, and expiry.

use super::part::TablePart;
use super::usage::Usage;
use crate::base::{ErrorKind, Result, error};

/// Each step looks at least at this many rows for expired ones.
const LEAST_SWEPT: u32 = 64 << 10;

impl TablePart {
    /// Forgets what was found out when rows were last added.
    pub(super) fn begin_adding(&mut self) {
        // With no row at all, this server's ids could never be trained.
        self.room = self.shards.share_of(self.cap()).max(1);
        self.lack = None;
        self.victims.reconsider();
    }

    /// Counts the sightings of an id that was found to have no live row, and makes one if those are enough.
    pub(super) fn admit(&mut self, id: u64, mut sightings: u32) -> Result<Option<u32>> {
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
    pub(super) fn make_room(&mut self, id: u64, usage: Usage) -> Result<u32> {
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
}

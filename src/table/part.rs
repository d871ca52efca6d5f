//! One server's part of a table, with its optimizer. `lookup`, `step`, `lifetime`, `edit` and `file` work on it.

use super::admission::Candidates;
use super::eviction::Victims;
use super::hash::IdHasher;
use super::record::RecordLayout;
use super::rows::Rows;
use super::settings::TableSettings;
use super::shards::Shards;
use super::slab::HEADER_WORDS;
use super::stats::{HotIds, TableStats};
use super::usage::Usage;
use crate::base::limits::ensure_memory;
use crate::base::{Error, Result, error};
use crate::optimizer::{RowOptimizer, RowState, Spec};

/// What `max_bytes` counts for a row besides its record: its header, and its share of the index at its emptiest.
const ROW_OVERHEAD: u64 = 24;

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
    /// The most rows here, as of when rows were last added.
    pub(super) room: u64,
    /// Why it could not grow. It is tried again in the next lookup.
    pub(super) lack: Option<Error>,
    pub(super) has_warned: bool,
    /// The slots below the first number are still to be looked at for expired rows, at so many in each step.
    pub(super) sweep: (u32, u32),
    pub(super) victims: Victims,
    pub(super) row: Vec<f32>,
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
}

//! A stored value, and a sum that was applied to it, as the shard's other copies are sent them.

use bytemuck::cast_slice;

use super::rule::{Rule, Update};
use super::stored::Value;
use crate::base::{Buffer, Bytes, Pool, Result, bail, ensure};
use crate::optimizer::{Optimizer, Spec};
use crate::protocol::KeyInfo;
use crate::protocol::change::{Progress, SavedRule, SavedValue};
use crate::protocol::tables::read_numbers;
use crate::tensor::{DType, Elements, Rows, Sum};

impl Rule {
    pub fn progress(&self) -> Option<Progress> {
        self.optimizer()
            .map(Optimizer::progress)
            .map(|(updates, carried)| (updates, carried.map(f64::to_bits)))
    }

    fn set_progress(&self, progress: Option<Progress>) {
        if let Some((optimizer, (updates, carried))) = self.optimizer().zip(progress) {
            optimizer.set_progress(updates, carried.map(f64::from_bits));
        }
    }

    pub fn save(&self) -> SavedRule {
        let pickle = self.optimizer().map(|optimizer| optimizer.spec().to_pickle_text());
        SavedRule { optimizer: pickle.zip(self.progress()), multi_precision: self.multi_precision }
    }

    pub fn restore(saved: &SavedRule) -> Result<Self> {
        let mut rule = Self { multi_precision: saved.multi_precision, ..Self::default() };
        if let Some((pickle, progress)) = &saved.optimizer {
            rule.update = Update::Optimizer(Optimizer::new(Spec::from_pickle(pickle.as_bytes())?.into()));
            rule.set_progress(Some(*progress));
        }
        Ok(rule)
    }
}

impl Value {
    /// All of it, given its store's rule.
    pub fn save(&self, default: &Rule) -> Result<(SavedValue, Vec<Bytes>)> {
        let rule = self.rule(default);
        let state = rule.optimizer().and_then(|optimizer| optimizer.state(&self.state));
        let mut arrays = vec![self.bytes()];
        for array in self.master.as_deref().into_iter().chain(state.into_iter().flat_map(|(_, slots)| slots))
        {
            arrays.push(Buffer::copy_of(array)?.into());
        }
        let saved = SavedValue {
            layout: self.layout.clone(),
            width: self.width,
            rounds: self.rounds,
            is_averaged: self.is_averaged,
            has_master: self.master.is_some(),
            own_rule: self.own_rule().map(Rule::save),
            updates: state.map(|(updates, _)| updates),
            progress: rule.progress(),
        };
        Ok((saved, arrays))
    }

    pub fn restore(
        info: &KeyInfo,
        shard: u32,
        saved: &SavedValue,
        arrays: Vec<Buffer>,
        default: &Rule,
    ) -> Result<Self> {
        let key = info.key();
        let mut arrays = arrays.into_iter();
        let data = arrays.next().filter(|data| data.len() == saved.layout.bytes());
        let Some(data) = data else { bail!("the value of {key} has another size") };
        let mut value = Self::new(key.into(), info.number, shard, saved.layout.clone(), data);
        value.master = saved.has_master.then(|| arrays.next().map(Box::new)).flatten();
        let has_room = value.master.as_ref().is_none_or(|master| master.len() == 2 * value.data.len());
        let is_divided = saved.width.is_none_or(|width| saved.layout.shape.elements().is_multiple_of(width));
        ensure!(has_room && is_divided, "the copy of {key} is malformed");
        value.width = saved.width;
        value.rounds = saved.rounds;
        value.is_averaged = saved.is_averaged;
        value.set_own_rule(saved.own_rule.as_ref().map(Rule::restore).transpose()?);
        let rule = value.rule(default).clone();
        rule.set_progress(saved.progress);
        if let Some((optimizer, updates)) = rule.optimizer().zip(saved.updates) {
            value.state = optimizer.adopt(updates, arrays.collect());
        }
        Ok(value)
    }

    /// The type and the arrays of a sum that [`apply`](Self::apply) has returned.
    pub fn spent_sum(&self, sum: Option<Sum>, pool: &Pool) -> Result<(DType, Vec<Bytes>)> {
        Ok(match sum {
            None => (self.layout.dtype, vec![self.bytes()]),
            Some(Sum { dtype, elements: Elements::Dense(values) }) => (dtype, vec![values.into()]),
            Some(Sum { dtype, elements: Elements::Rows(Rows { ids, values }) }) => {
                (dtype, vec![values.into(), pool.copy_of(cast_slice(&ids))?.into()])
            }
        })
    }

    /// Applies such a sum as another copy has, whose optimizer had made this `progress`.
    pub fn apply_logged(
        &mut self,
        dtype: DType,
        mut arrays: Vec<Buffer>,
        progress: Option<Progress>,
        default: &Rule,
        pool: &Pool,
    ) -> Result<()> {
        let own = self.layout.dtype;
        ensure!(
            dtype == own || (dtype == DType::F32 && own.is_half()),
            "a sum for {} is in {dtype}",
            self.key()
        );
        let ids = (arrays.len() == 2).then(|| arrays.pop()).flatten();
        let values = arrays.pop().unwrap_or_default();
        let elements = match ids {
            Some(ids) => {
                let rows = Rows { ids: read_numbers(&ids)?, values };
                self.accept_rows(&rows, dtype).map(|()| Elements::Rows(rows))?
            }
            None if values.len() == self.layout.shape.elements() * dtype.size() => Elements::Dense(values),
            None => bail!("a sum for {} has another size", self.key()),
        };
        self.rule(default).set_progress(progress);
        self.apply(Sum { dtype, elements }, default, pool).map(drop)
    }
}

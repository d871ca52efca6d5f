//! A stored value as the arrays that a checkpoint holds.

use std::sync::Arc;

use bytemuck::cast_slice_mut;

use super::rule::Rule;
use super::stored::Value;
use crate::base::{Buffer, Bytes, Context, Result, ensure, error};
use crate::optimizer::{Optimizer, State};
use crate::protocol::checkpoint::{CheckpointMessage, TensorForm};
use crate::tensor::{DType, kernels};

impl Value {
    /// The tensors that come before the optimizer's state.
    fn own_forms(&self) -> Vec<TensorForm> {
        let dtypes = [self.layout.dtype].into_iter().chain(self.layout.dtype.is_half().then_some(DType::F32));
        dtypes.map(|dtype| TensorForm { dtype: dtype.code(), per_row: false }).collect()
    }

    /// The form of each of this optimizer's state arrays.
    fn state_form(&self, optimizer: &Optimizer) -> TensorForm {
        let dtype = if self.layout.dtype == DType::F64 { DType::F64 } else { DType::F32 };
        TensorForm { dtype: dtype.code(), per_row: optimizer.has_state_per_row() }
    }

    fn size_of(&self, form: TensorForm) -> Result<usize> {
        let shape = &self.layout.shape;
        Ok(DType::from_code(form.dtype)?.size() * if form.per_row { shape.rows() } else { shape.elements() })
    }

    pub fn describe(&self, default: &Rule) -> Result<CheckpointMessage> {
        let mut message =
            CheckpointMessage { tensors: self.own_forms(), rounds: self.rounds, ..Default::default() };
        let optimizer = self.rule(default).optimizer();
        if let Some((optimizer, (updates, slots))) =
            optimizer.and_then(|optimizer| Some((optimizer, optimizer.state(&self.state)?)))
        {
            optimizer.check_state(slots.len()).context(|| format!("cannot save {} now", self.key()))?;
            message.tensors.extend(slots.iter().map(|_| self.state_form(optimizer)));
            message.updates = Some(updates);
        }
        if self.own_rule.is_some() {
            message.own_optimizer =
                Some(optimizer.map(|optimizer| optimizer.spec().to_pickle()).unwrap_or_default());
            message.carried = optimizer.and_then(|optimizer| optimizer.progress().1);
        }
        Ok(message)
    }

    /// The tensors as they are now. Later updates leave them alone.
    pub fn export(&self, default: &Rule) -> Result<Vec<Bytes>> {
        let optimizer = self.rule(default).optimizer();
        let mut tensors = vec![self.bytes()];
        if let Some(master) = &self.master {
            tensors.push(Buffer::copy_of(master)?.into());
        } else if self.layout.dtype.is_half() {
            let mut master = Buffer::zeroed(2 * self.data.len())?;
            kernels::widen(self.layout.dtype, cast_slice_mut(&mut master), &self.data);
            tensors.push(master.into());
        }
        for slot in optimizer
            .and_then(|optimizer| optimizer.state(&self.state))
            .into_iter()
            .flat_map(|(_, slots)| slots)
        {
            tensors.push(Buffer::copy_of(slot)?.into());
        }
        Ok(tensors)
    }

    /// Checks that `forms` suit this value under `optimizer`, and returns a buffer for each.
    pub fn make_room(&self, forms: &[TensorForm], optimizer: Option<&Optimizer>) -> Result<Vec<Buffer>> {
        let misfit = || error!("its arrays for {} do not suit that key and the optimizer", self.key());
        let state = forms.strip_prefix(&self.own_forms()[..]).ok_or_else(misfit)?;
        ensure!(
            state.iter().all(|&form| optimizer.is_some_and(|optimizer| form == self.state_form(optimizer))),
            "{}",
            misfit()
        );
        optimizer.map_or(Ok(()), |optimizer| optimizer.check_state(state.len())).map_err(|_| misfit())?;
        forms.iter().map(|&form| Buffer::zeroed(self.size_of(form)?)).collect()
    }

    /// Takes over the buffers that [`make_room`](Self::make_room) gave. `owner` is the optimizer that the
    /// state among them belongs to, with its count for this key.
    pub fn import(
        &mut self,
        buffers: Vec<Buffer>,
        rounds: u64,
        owner: Option<(&Optimizer, u64)>,
    ) -> Result<()> {
        let mut buffers = buffers.into_iter();
        self.data =
            Arc::new(buffers.next().ok_or_else(|| error!("no weights were staged for {}", self.key()))?);
        self.master = if self.layout.dtype.is_half() { buffers.next().map(Box::new) } else { None };
        self.state = owner
            .map_or_else(State::default, |(optimizer, updates)| optimizer.adopt(updates, buffers.collect()));
        self.rounds = rounds;
        self.filled_rows = None;
        Ok(())
    }
}

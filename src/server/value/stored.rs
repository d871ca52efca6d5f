//! A key's value with its optimizer's state, and the update of all of it at once.

use std::sync::Arc;

use bytemuck::cast_slice_mut;

use super::rule::{Rule, Update, Updater};
use crate::base::{Buffer, Bytes, Context, Pool, Result, ensure};
use crate::engine::Array;
use crate::optimizer::{State, Target};
use crate::protocol::{Key, OwnedKey};
use crate::tensor::{DType, Elements, Layout, Rows, Shape, StorageType, Sum, kernels};

/// A sum up to this size is copied into the value. Taking its buffer would scatter small values about.
const COPIED_BYTES: usize = 1 << 10;

/// A key's value, or one server's shard of it. Row-sparse values are held as whole tables.
pub struct Value {
    pub(super) key: OwnedKey,
    pub(super) number: u32,
    pub(super) shard: u32,
    pub(super) layout: Layout,
    /// Elements per row. A server learns it for a dense key from the first row-sparse push.
    pub(super) width: Option<usize>,
    /// Replies share this until they are written, so a change may have to copy it first.
    pub(super) data: Arc<Buffer>,
    /// For 16-bit floats under an update rule: the value in `f32`.
    pub(super) master: Option<Box<Buffer>>,
    /// The only rows that may be non-zero, when that is known.
    pub(super) filled_rows: Option<Box<[i64]>>,
    /// How many sums have been applied.
    pub(super) rounds: u64,
    /// What it goes by in place of its store's rule.
    pub(super) own_rule: Option<Arc<Rule>>,
    pub(super) state: State,
    /// Whether each sum is divided by the number of its contributors, whatever the store says.
    pub is_averaged: bool,
}

impl Value {
    pub fn new(key: OwnedKey, number: u32, shard: u32, layout: Layout, data: Buffer) -> Self {
        Self {
            key,
            number,
            shard,
            width: (layout.is_sparse() || layout.shape.extents().len() > 1).then(|| layout.shape.row_width()),
            layout,
            data: Arc::new(data),
            master: None,
            filled_rows: None,
            rounds: 0,
            own_rule: None,
            state: State::default(),
            is_averaged: false,
        }
    }

    pub fn key(&self) -> Key<'_> {
        self.key.as_key()
    }

    pub fn owned_key(&self) -> OwnedKey {
        self.key.clone()
    }

    pub fn rounds(&self) -> u64 {
        self.rounds
    }

    /// The rule that it goes by, given its store's.
    pub fn rule<'a>(&'a self, default: &'a Rule) -> &'a Rule {
        self.own_rule().unwrap_or(default)
    }

    pub fn own_rule(&self) -> Option<&Rule> {
        self.own_rule.as_deref()
    }

    pub fn set_own_rule(&mut self, rule: Option<Rule>) {
        self.own_rule = rule.map(Arc::new);
    }

    /// Frees what an optimizer remembers of it, so that the next starts afresh.
    pub fn clear_state(&mut self) {
        self.state = State::default();
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The whole value as it is now. Later updates leave the result alone.
    pub fn bytes(&self) -> Bytes {
        self.data.clone().into()
    }

    /// A copy of these rows.
    pub fn rows(&self, ids: Vec<i64>, pool: &Pool) -> Result<Rows> {
        ensure!(
            self.layout.is_sparse(),
            "cannot pull rows of {}, which was initialised as dense",
            self.key()
        );
        Rows::check_ids(&ids, self.layout.shape.rows())
            .context(|| format!("cannot pull rows of {}", self.key()))?;
        Rows::gather(&self.data, ids, self.layout.row_bytes(), pool)
    }

    /// Checks that `rows` of this type fit this value.
    pub fn accept_rows(&mut self, rows: &Rows, dtype: DType) -> Result<()> {
        let (elements, size) = (self.layout.shape.elements(), dtype.size());
        if rows.ids.is_empty() && rows.values.is_empty() {
            return Ok(());
        }
        let width = self.width.unwrap_or(rows.row_bytes() / size);
        ensure!(
            elements.is_multiple_of(width),
            "rows of {width} elements do not divide {}; initialise it as row-sparse",
            self.key()
        );
        let table_rows = elements.checked_div(width).unwrap_or(self.layout.shape.rows());
        rows.check(table_rows, width * size).context(|| format!("cannot push rows of {}", self.key()))?;
        self.width = Some(width);
        Ok(())
    }

    /// Checks that its rule, given its store's, can change this value.
    pub fn check(&self, default: &Rule) -> Result<()> {
        let Some(optimizer) = self.rule(default).optimizer() else { return Ok(()) };
        optimizer.spec().check_layout(&self.layout).context(|| format!("cannot push {}", self.key()))
    }

    /// Applies a sum of pushes by its rule, given its store's. Returns the sum, unless it has become the value or been
    /// handed to a callback.
    pub fn apply(&mut self, mut sum: Sum, default: &Rule, pool: &Pool) -> Result<Option<Sum>> {
        self.check(default)?;
        let own_rule = self.own_rule.clone();
        let &Rule { ref update, multi_precision } = own_rule.as_deref().unwrap_or(default);
        self.rounds += 1;
        let dtype = self.layout.dtype;
        let widened = dtype.is_half()
            && (matches!(update, Update::Optimizer(_))
                || (multi_precision && matches!(update, Update::Callback(_))));
        sum.convert(if widened { DType::F32 } else { dtype }, pool)?;
        if !widened {
            self.master = None;
        } else if self.master.is_none() {
            let master = self.master.insert(Buffer::zeroed(2 * self.data.len())?.into());
            kernels::widen(dtype, cast_slice_mut(master), &self.data);
        }
        let spent = match update {
            Update::Replace => return self.replace(sum, pool),
            Update::Callback(updater) => self.call(&**updater, sum, pool).map(|()| None)?,
            Update::Optimizer(optimizer) => {
                let weights = match &mut self.master {
                    Some(master) => &mut **master,
                    None => exclusive(&mut self.data, pool)?,
                };
                let digits = &mut itoa::Buffer::new();
                let name = self.key.text_in(digits);
                let width = self.width.unwrap_or(1);
                let target =
                    Target { number: self.number, name, shard: self.shard, dtype: sum.dtype, width, weights };
                optimizer.update(target, sum.view(), &mut self.state, pool)?;
                Some((sum, optimizer.is_lazy()))
            }
        };
        self.filled_rows = None;
        let changed_rows = match &spent {
            Some((Sum { elements: Elements::Rows(rows), .. }, true)) => Some(&rows.ids[..]),
            _ => None,
        };
        self.narrow_master(changed_rows, multi_precision, pool).map(|()| spent.map(|(sum, _)| sum))
    }

    /// Rounds the master's changed rows, or all of it, into the value.
    fn narrow_master(&mut self, rows: Option<&[i64]>, keep_digits: bool, pool: &Pool) -> Result<()> {
        let Some(master) = &mut self.master else { return Ok(()) };
        let (master, data): (&mut [f32], _) = (cast_slice_mut(master), exclusive(&mut self.data, pool)?);
        let (rows, width) = rows.map_or((&[0][..], master.len()), |rows| (rows, self.width.unwrap_or(1)));
        for start in rows.iter().map(|&row| row as usize * width) {
            let (wide, halves) = (&mut master[start..][..width], &mut data[2 * start..][..2 * width]);
            kernels::narrow(self.layout.dtype, halves, wide);
            if !keep_digits {
                kernels::widen(self.layout.dtype, wide, halves);
            }
        }
        Ok(())
    }

    fn replace(&mut self, sum: Sum, pool: &Pool) -> Result<Option<Sum>> {
        match sum.elements {
            Elements::Dense(buffer) => {
                match Arc::get_mut(&mut self.data) {
                    Some(data) if data.len() <= COPIED_BYTES => data.copy_from_slice(&buffer),
                    Some(data) => *data = buffer,
                    None => self.data = Arc::new(buffer),
                }
                self.filled_rows = None;
                Ok(None)
            }
            Elements::Rows(ref rows) => {
                let table = exclusive(&mut self.data, pool)?;
                let row_bytes = self.width.unwrap_or(1) * self.layout.dtype.size();
                match &self.filled_rows {
                    Some(filled) => {
                        filled.iter().for_each(|&id| table[id as usize * row_bytes..][..row_bytes].fill(0))
                    }
                    None => table.fill(0),
                }
                rows.scatter(table);
                self.filled_rows = Some(rows.ids[..].into());
                Ok(Some(sum))
            }
        }
    }

    /// Lends the value to the callback as an array, without a copy.
    fn call(&mut self, updater: &dyn Updater, sum: Sum, pool: &Pool) -> Result<()> {
        let (engine, layout) = (updater.engine(), Layout::dense(self.layout.shape.clone(), sum.dtype));
        let pushed = match sum.elements {
            Elements::Dense(buffer) => Array::over(engine, buffer.into(), layout.clone())?,
            Elements::Rows(rows) => {
                let width = self.width.unwrap_or(1);
                let flat = layout.shape.row_width() != width;
                let shape = if flat {
                    Shape::new(&[layout.shape.elements() / width, width])?
                } else {
                    layout.shape.clone()
                };
                Array::from_rows(
                    engine,
                    Layout { shape, dtype: sum.dtype, storage: StorageType::RowSparse },
                    rows,
                )
            }
        };
        let key = self.key.as_key();
        let weights = match &mut self.master {
            Some(master) => &mut **master,
            None => exclusive(&mut self.data, pool)?,
        };
        Array::lend(engine, weights, layout, |stored| updater.update(key, self.number, pushed, stored))
    }
}

/// The buffer, for writing. It is copied first if a reply still shares it.
pub(super) fn exclusive<'a>(shared: &'a mut Arc<Buffer>, pool: &Pool) -> Result<&'a mut Buffer> {
    if Arc::get_mut(shared).is_none() {
        *shared = Arc::new(pool.copy_of(shared)?);
    }
    Ok(Arc::get_mut(shared).expect("a fresh copy has one owner"))
}

//! Arrays and their views.

use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;

use super::storage::{Body, Memory, Storage, StorageId};
use super::{Access, Engine};
use crate::base::{Buffer, Result, ensure};
use crate::tensor::{Layout, Rows, Shape};

/// A dense or row-sparse array. Clones and views share their storage.
#[derive(Clone)]
pub struct Array {
    pub(super) storage: Arc<Storage>,
    /// Where a view starts in its storage, in bytes.
    pub(super) offset: usize,
    layout: Layout,
}

impl Array {
    /// An array of zeros.
    pub fn zeros(engine: &Arc<Engine>, layout: Layout) -> Result<Self> {
        if layout.is_sparse() {
            ensure!(!layout.shape.extents().is_empty(), "a row-sparse array needs at least one dimension");
            return Ok(Self::from_rows(engine, layout, Rows::default()));
        }
        Self::over(engine, Memory::zeroed(engine, layout.bytes())?, layout)
    }

    /// A dense array whose elements are `memory`.
    pub fn over(engine: &Arc<Engine>, memory: Memory, layout: Layout) -> Result<Self> {
        let storage = Storage::new(engine, Body::Dense(memory));
        let memory = storage.memory();
        ensure!(memory.len() == layout.bytes(), "{} bytes cannot hold {layout}", memory.len());
        let aligned = memory.is_empty() || memory.addr().get().is_multiple_of(layout.dtype.size());
        ensure!(aligned, "the memory is not aligned for {}", layout.dtype);
        Ok(Self::whole(storage, layout))
    }

    pub(super) fn whole(storage: Arc<Storage>, layout: Layout) -> Self {
        Self { storage, offset: 0, layout }
    }

    /// Lets `borrower` use `buffer` as an array, and leaves the result in `buffer`. That takes a
    /// copy only if the borrower keeps the array.
    pub fn lend(
        engine: &Arc<Engine>,
        buffer: &mut Buffer,
        layout: Layout,
        borrower: impl FnOnce(Array) -> Result<()>,
    ) -> Result<()> {
        let mut array = Self::over(engine, std::mem::take(buffer).into(), layout)?;
        let outcome = borrower(array.clone());
        *buffer = match Arc::get_mut(&mut array.storage).and_then(Storage::take_buffer) {
            Some(returned) => returned,
            None => Buffer::copy_of(&Access::acquire(&array, false)?.read())?,
        };
        outcome
    }

    /// A row-sparse array that holds `rows`.
    pub fn from_rows(engine: &Arc<Engine>, layout: Layout, rows: Rows) -> Self {
        Self::whole(Storage::new(engine, Body::Sparse(Mutex::new(Arc::new(rows)))), layout)
    }

    /// The shape, element type and storage type.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The engine that orders this array's operations.
    pub fn engine(&self) -> &Arc<Engine> {
        &self.storage.engine
    }

    pub fn storage_id(&self) -> StorageId {
        self.storage.id()
    }

    /// Whether the two arrays are views of one storage.
    pub fn shares_storage(&self, other: &Array) -> bool {
        Arc::ptr_eq(&self.storage, &other.storage)
    }

    /// Whether writing one array could change the other without being the same memory exactly.
    pub fn partly_overlaps(&self, other: &Array) -> bool {
        let [(a, a_len), (b, b_len)] =
            [self, other].map(|array| (array.memory().addr().get(), array.memory().len()));
        (a, a_len) != (b, b_len) && a < b + b_len && b < a + a_len
    }

    #[inline]
    pub fn is_on_gpu(&self) -> bool {
        self.storage.is_on_gpu
    }

    /// Where a dense array's elements are in host memory. They never move. An array on a GPU has none there.
    pub fn memory(&self) -> NonNull<[u8]> {
        let whole = self.storage.memory();
        let len = if self.layout.is_sparse() || self.is_on_gpu() { 0 } else { self.layout.bytes() };
        NonNull::slice_from_raw_parts(
            whole.cast::<u8>().map_addr(|start| start.saturating_add(self.offset)),
            len,
        )
    }

    /// The address of a dense array's elements, on the host or on its GPU, for the program to keep.
    pub fn expose(&self) -> *mut u8 {
        self.storage.expose();
        let on_gpu =
            self.gpu_address().map(|(_, address)| std::ptr::without_provenance_mut(address as usize));
        on_gpu.unwrap_or_else(|| self.memory().as_ptr().cast())
    }

    /// Waits for earlier writes, and holds off later ones while the result lives.
    pub fn read(&self) -> Result<Access> {
        Access::wait(self, false)
    }

    /// Waits for earlier reads and writes, and holds off later ones while the result lives.
    pub fn write(&self) -> Result<Access> {
        Access::wait(self, true)
    }

    /// A view of the rows `begin..end`.
    pub fn slice(&self, begin: usize, end: usize) -> Result<Self> {
        let mut extents = self.layout.shape.extents().to_vec();
        let fits = begin <= end && extents.first().is_some_and(|&rows| end <= rows);
        ensure!(fits, "rows {begin} to {end} are outside the shape {}", self.layout.shape);
        extents[0] = end - begin;
        self.view(begin * self.layout.row_bytes(), Shape::new(&extents)?)
    }

    /// A view of one row. The row of a vector has the shape (1).
    pub fn at(&self, index: usize) -> Result<Self> {
        let shape = &self.layout.shape;
        ensure!(index < shape.rows(), "row {index} is outside the shape {shape}");
        let row = self.slice(index, index + 1)?;
        if shape.extents().len() > 1 { row.reshape(Shape::new(&shape.extents()[1..])?) } else { Ok(row) }
    }

    /// A view of the first elements under another shape.
    pub fn reshape(&self, shape: Shape) -> Result<Self> {
        let current = &self.layout.shape;
        ensure!(shape.elements() <= current.elements(), "the shape {shape} has more elements than {current}");
        self.view(0, shape)
    }

    fn view(&self, offset: usize, shape: Shape) -> Result<Self> {
        ensure!(!self.layout.is_sparse(), "a row-sparse array has no views");
        let layout = Layout::dense(shape, self.layout.dtype);
        Ok(Self { storage: self.storage.clone(), offset: self.offset + offset, layout })
    }
}

//! Nameless files, and the mappings of them. The system calls that place memory are all here.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};

use crate::base::limits::ensure_file_size;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A nameless file that can grow and never shrink, so that no mapping of it loses its pages.
pub struct Segment(File);

impl Segment {
    pub fn new() -> io::Result<Self> {
        let file = fs::memfd_create("kvscope", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok(Self(file.into()))
    }

    /// A peer's segment, if it is one.
    pub fn received(file: OwnedFd) -> io::Result<Self> {
        // A file of huge pages can be sealed too, but may have no page to give.
        let is_plain = fs::fstatfs(&file)?.f_type == libc::TMPFS_MAGIC as fs::FsWord;
        match is_plain && fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            true => Ok(Self(file.into())),
            false => Err(io::Error::other("the segment is not sealed")),
        }
    }

    pub fn len(&self) -> io::Result<usize> {
        usize::try_from(self.0.metadata()?.len()).map_err(io::Error::other)
    }

    /// Makes the file this long. That takes no memory yet.
    pub fn grow(&self, len: usize) -> io::Result<()> {
        ensure_file_size(len as u64)?;
        self.0.set_len(len as u64)
    }

    /// Gives a range its pages. A lack of memory is an error here, where at first touch it is a signal.
    pub fn commit(&self, offset: usize, len: usize) -> io::Result<()> {
        Ok(fs::fallocate(&self.0, FallocateFlags::empty(), offset as u64, len as u64)?)
    }

    /// Gives a range's pages back to the system.
    pub(super) fn release(&self, offset: usize, len: usize) {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fs::fallocate(&self.0, punch, offset as u64, len as u64).ok();
    }

    /// Maps a range that lies inside the file.
    pub fn map(&self, offset: usize, len: usize) -> io::Result<Mapping> {
        // SAFETY: the kernel chooses an unused address.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, &self.0, offset as u64) };
        Mapping::new(start?, len)
    }

    /// Maps a range that lies inside the file, if the system would also allow as much private memory.
    pub(super) fn map_accounted(&self, offset: usize, len: usize) -> io::Result<Mapping> {
        let mapping = Mapping::private(len)?;
        // SAFETY: nothing else knows of the new mapping.
        unsafe { self.map_over(&mapping, offset, MapFlags::SHARED) }.map(|()| mapping)
    }

    /// Puts the file's pages from `offset` on in the place of `mapping`'s.
    ///
    /// # Safety
    /// No other thread may be using the mapping.
    pub(super) unsafe fn map_over(
        &self,
        mapping: &Mapping,
        offset: usize,
        flags: MapFlags,
    ) -> io::Result<()> {
        let Mapping(memory) = mapping;
        let flags = flags | MapFlags::FIXED;
        // SAFETY: the contract.
        unsafe { mm::mmap(memory.as_ptr().cast(), memory.len(), READ_WRITE, flags, &self.0, offset as u64) }?;
        Ok(())
    }
}

impl AsFd for Segment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Mapped pages. Their users decide who may touch them when.
pub struct Mapping(NonNull<[u8]>);

// SAFETY: a mapping hands out only a raw pointer, and any thread may unmap it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(start: *mut libc::c_void, len: usize) -> io::Result<Self> {
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self(NonNull::slice_from_raw_parts(start, len)))
    }

    /// Zeros that belong to this process alone.
    fn private(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel chooses an unused address.
        Self::new(unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE) }?, len)
    }

    pub fn memory(&self) -> NonNull<[u8]> {
        self.0
    }

    /// The `len` bytes from `offset` on, if all of them lie inside.
    pub fn part(&self, offset: usize, len: usize) -> Option<NonNull<[u8]>> {
        offset.checked_add(len).filter(|&end| end <= self.0.len())?;
        // SAFETY: the offset was just checked.
        Some(NonNull::slice_from_raw_parts(unsafe { self.0.cast::<u8>().add(offset) }, len))
    }

    /// A private copy.
    pub(super) fn copy(&self) -> io::Result<Self> {
        let copy = Self::private(self.0.len())?;
        // SAFETY: both mappings are live and equally long. A write in progress only makes the copy stale.
        unsafe { copy.0.cast::<u8>().copy_from_nonoverlapping(self.0.cast(), self.0.len()) };
        Ok(copy)
    }

    /// Puts the pages of a [`copy`](Self::copy) in the place of these.
    ///
    /// # Safety
    /// No other thread of this process may be using these.
    pub(super) unsafe fn replace(&self, copy: Self) -> io::Result<()> {
        let ([from, to], len) = ([copy.0, self.0].map(|memory| memory.as_ptr().cast()), self.0.len());
        assert_eq!(copy.0.len(), len);
        // SAFETY: the contract, and the copy is forgotten once it has moved.
        unsafe { mm::mremap_fixed(from, len, len, MremapFlags::MAYMOVE, to) }?;
        std::mem::forget(copy);
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: whoever has a pointer into the mapping keeps it alive.
        unsafe { mm::munmap(self.0.as_ptr().cast(), self.0.len()) }.ok();
    }
}

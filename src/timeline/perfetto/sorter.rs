//! Sorts what `events` cannot write yet, in bounded memory: sorted runs go to a nameless file in `TMPDIR`.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use byteorder::{NativeEndian, ReadBytesExt, WriteBytesExt};

/// What items are sorted by. Those with equal keys keep their order.
pub type Key = [u64; 3];

pub struct Sorter {
    /// How many bytes may gather in memory.
    limit: usize,
    items: Vec<(Key, Range<usize>)>,
    bytes: Vec<u8>,
    file: Option<File>,
    /// Where each run is in the file.
    runs: Vec<Range<u64>>,
}

impl Sorter {
    pub fn new(limit: usize) -> Self {
        Self { limit, items: Vec::new(), bytes: Vec::new(), file: None, runs: Vec::new() }
    }

    pub fn push(&mut self, key: Key, item: &[u8]) -> io::Result<()> {
        self.items.push((key, self.bytes.len()..self.bytes.len() + item.len()));
        self.bytes.extend_from_slice(item);
        if self.bytes.len() + size_of_val(&*self.items) < self.limit {
            return Ok(());
        }
        self.spill().map_err(|cause| {
            let directory = std::env::temp_dir();
            io::Error::other(format!("cannot sort its events in {} (TMPDIR): {cause}", directory.display()))
        })
    }

    fn spill(&mut self) -> io::Result<()> {
        let mut file = self.file.take().map_or_else(tempfile::tempfile, Ok)?;
        let start = file.stream_position()?;
        self.write_run(BufWriter::with_capacity(64 << 10, &file))?;
        self.runs.push(start..file.stream_position()?);
        self.file = Some(file);
        Ok(())
    }

    fn write_run(&mut self, mut run: impl Write) -> io::Result<()> {
        self.items.sort_unstable_by_key(|(key, bytes)| (*key, bytes.start, bytes.end));
        for (key, bytes) in self.items.drain(..) {
            key.into_iter()
                .chain([bytes.len() as u64])
                .try_for_each(|word| run.write_u64::<NativeEndian>(word))?;
            run.write_all(&self.bytes[bytes])?;
        }
        self.bytes.clear();
        run.flush()
    }

    /// Gives every item to `visit`, in order.
    pub fn drain(&mut self, mut visit: impl FnMut(Key, Vec<u8>) -> io::Result<()>) -> io::Result<()> {
        let mut last_run = Vec::new();
        self.write_run(&mut last_run)?;
        let mut runs: Vec<Box<dyn BufRead>> = Vec::new();
        if let Some(file) = &self.file {
            for range in self.runs.drain(..) {
                runs.push(Box::new(BufReader::new(FilePart { file, range })));
            }
        }
        runs.push(Box::new(&last_run[..]));
        let mut heads = BinaryHeap::new();
        for (at, run) in runs.iter_mut().enumerate() {
            heads.extend(read_item(run)?.map(|(key, item)| Reverse((key, at, item))));
        }
        while let Some(Reverse((key, at, item))) = heads.pop() {
            visit(key, item)?;
            heads.extend(read_item(&mut runs[at])?.map(|(key, item)| Reverse((key, at, item))));
        }
        Ok(())
    }
}

fn read_item(run: &mut impl BufRead) -> io::Result<Option<(Key, Vec<u8>)>> {
    if run.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut key = Key::default();
    run.read_u64_into::<NativeEndian>(&mut key)?;
    let mut item = vec![0; run.read_u64::<NativeEndian>()? as usize];
    run.read_exact(&mut item).map(|()| Some((key, item)))
}

struct FilePart<'a> {
    file: &'a File,
    range: Range<u64>,
}

impl Read for FilePart<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = (self.range.end - self.range.start).min(buffer.len() as u64) as usize;
        self.file
            .read_at(&mut buffer[..len], self.range.start)
            .inspect(|&count| self.range.start += count as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_come_out_in_a_stable_order_from_memory_and_from_the_file() {
        for (limit, spills) in [(1 << 20, false), (20_000, true)] {
            let mut random = fastrand::Rng::with_seed(1);
            let mut items: Vec<(Key, Vec<u8>)> = (0..3000)
                .map(|at: u32| ([(); 3].map(|()| random.u64(..4)), at.to_string().into_bytes()))
                .collect();
            let mut sorter = Sorter::new(limit);
            items.iter().for_each(|(key, item)| sorter.push(*key, item).unwrap());
            assert_eq!(sorter.runs.len() > 1, spills);
            let mut sorted = Vec::new();
            let keep = |key, item| {
                sorted.push((key, item));
                Ok(())
            };
            sorter.drain(keep).unwrap();
            items.sort_by_key(|&(key, _)| key);
            assert_eq!(sorted, items);
        }
    }
}

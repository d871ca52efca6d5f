//! Reads a binary capture a block at a time, for `json`. It trusts nothing in the file.

use std::io::{ErrorKind, Read};

use rustc_hash::FxHashMap;

use super::{
    BLOCK_HEADER_BYTES, COUNTER, HEADER_BYTES, LABEL, MAGIC, MARKER, OPERATIONS, Previous, REQUEST, SCOPES,
    SIDES, SPAN, THREAD, VERSION,
};
use crate::base::clock::{Anchor, Scale};
use crate::base::{Error, Result, bail, ensure, error};
use crate::trace::recorder::{BACKLOG_BYTES, ThreadInfo};
use crate::trace::{Description, Event, Label, Name, Request};

/// The most that a block may take, in the file or in memory. No flush comes near it.
const MAX_BLOCK_BYTES: usize = 4 * BACKLOG_BYTES;

/// What one flush wrote. Its names are the file's own, and mean nothing to this process.
pub struct Block {
    pub description: Description,
    pub scale: Scale,
    /// The names that are new, or that stand for something else from this block on.
    pub labels: Vec<(Name, Label)>,
    pub threads: Vec<ThreadInfo>,
    /// Each with its thread's place in `threads`.
    pub events: Vec<(usize, Event)>,
    pub requests: Vec<Request>,
}

impl Block {
    fn memory(&self) -> usize {
        size_of_val(&*self.labels)
            + size_of_val(&*self.threads)
            + size_of_val(&*self.events)
            + size_of_val(&*self.requests)
    }
}

pub struct Decoder<R> {
    source: R,
    pub pid: u32,
    /// Where the next block begins.
    position: u64,
    /// The file's numbers may be huge, so they are counted afresh.
    names: FxHashMap<u64, Name>,
}

/// The part of a block that is still to be read.
struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn byte(&mut self) -> Result<u8> {
        self.0.split_off_first().copied().ok_or_else(|| error!("a record is incomplete"))
    }

    fn number(&mut self) -> Result<u64> {
        prost::encoding::decode_varint(&mut self.0).map_err(|_| error!("a number is malformed"))
    }

    /// Reads a number that was written as its difference from `last`, which it then replaces.
    fn difference(&mut self, last: &mut u64) -> Result<u64> {
        let number = self.number()?;
        *last = last.wrapping_add(number >> 1 ^ (number & 1).wrapping_neg());
        Ok(*last)
    }

    fn text(&mut self) -> Result<&'a str> {
        let len = usize::try_from(self.number()?).unwrap_or(usize::MAX);
        let text = self.0.split_off(..len).ok_or_else(|| error!("a text is incomplete"))?;
        std::str::from_utf8(text).map_err(|_| error!("a text is not UTF-8"))
    }

    fn anchor(&mut self) -> Result<Anchor> {
        Ok(Anchor { ticks: self.number()?, monotonic_ns: self.number()?, unix_ns: 0 })
    }
}

fn pick<T: Copy>(list: &[T], place: u8, what: &str) -> Result<T> {
    list.get(usize::from(place)).copied().ok_or_else(|| error!("{place} is no {what}"))
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|byte| bytes[at + byte]))
}

/// The next `len` bytes, or as many as there are. Memory is taken only for bytes that exist.
fn read_up_to(source: &mut impl Read, len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match source.take(len as u64).read_to_end(&mut bytes) {
        Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => bail!("the file ends inside it"),
        outcome => outcome.map(|_| bytes).map_err(Error::new),
    }
}

impl<R: Read> Decoder<R> {
    /// Reads the header of a file that begins as a binary capture does.
    pub fn new(mut source: R) -> Result<Self> {
        let header = read_up_to(&mut source, HEADER_BYTES)?;
        ensure!(header.len() == HEADER_BYTES, "it is a binary capture that ends inside its header");
        let version = word(&header, MAGIC.len());
        ensure!(
            version <= VERSION,
            "it is a binary capture of version {version}, and this kvscope reads up to {VERSION}; upgrade kvscope"
        );
        let pid = word(&header, MAGIC.len() + 4);
        Ok(Self { source, pid, position: HEADER_BYTES as u64, names: FxHashMap::default() })
    }

    /// The next block, unless the file ends here.
    pub fn next_block(&mut self) -> Result<Option<Block>> {
        let position = self.position;
        let block =
            self.read_contents().and_then(|contents| contents.map(|bytes| self.parse(&bytes)).transpose());
        block.map_err(|cause| error!("the block at byte {position} cannot be read: {cause}"))
    }

    fn read_contents(&mut self) -> Result<Option<Vec<u8>>> {
        let header = read_up_to(&mut self.source, BLOCK_HEADER_BYTES)?;
        if header.is_empty() {
            return Ok(None);
        }
        ensure!(header.len() == BLOCK_HEADER_BYTES, "the file ends inside it");
        let len = word(&header, 0) as usize;
        ensure!(len <= MAX_BLOCK_BYTES, "its length is over the limit of {} MiB", MAX_BLOCK_BYTES >> 20);
        let contents = read_up_to(&mut self.source, len)?;
        ensure!(contents.len() == len, "the file ends inside it");
        ensure!(crc32fast::hash(&contents) == word(&header, 4), "its checksum is wrong");
        self.position += (BLOCK_HEADER_BYTES + len) as u64;
        Ok(Some(contents))
    }

    fn parse(&mut self, contents: &[u8]) -> Result<Block> {
        let mut cursor = Cursor(contents);
        let mut block = Block {
            description: serde_json::from_str(cursor.text()?)
                .map_err(|cause| error!("its description is malformed: {cause}"))?,
            scale: Scale::between(cursor.anchor()?, cursor.anchor()?),
            labels: Vec::new(),
            threads: Vec::new(),
            events: Vec::new(),
            requests: Vec::new(),
        };
        let mut previous = Previous::default();
        while !cursor.0.is_empty() {
            ensure!(block.memory() <= MAX_BLOCK_BYTES, "it has more records than a flush can have");
            match cursor.byte()? {
                LABEL => {
                    let unused = Name::from_index(self.names.len() as u32);
                    let name = *self.names.entry(cursor.number()?).or_insert(unused);
                    block
                        .labels
                        .push((name, Label { category: cursor.text()?.into(), text: cursor.text()?.into() }));
                }
                THREAD => {
                    let number = cursor.number()? as u32;
                    block.threads.push(ThreadInfo { number, name: Some(cursor.text()?.to_owned()) });
                }
                kind @ (SPAN | COUNTER | MARKER) => {
                    let thread =
                        block.threads.len().checked_sub(1).ok_or_else(|| error!("an event has no thread"))?;
                    block.events.push((thread, self.event(kind, &mut cursor, &mut previous)?));
                }
                kind @ REQUEST.. => block.requests.push(self.request(kind, &mut cursor, &mut previous)?),
                kind => bail!("{kind} is no kind of record"),
            }
        }
        Ok(block)
    }

    fn name(&self, cursor: &mut Cursor) -> Result<Name> {
        let number = cursor.number()?;
        self.names.get(&number).copied().ok_or_else(|| error!("name {number} has no label"))
    }

    fn event(&self, kind: u8, cursor: &mut Cursor, previous: &mut Previous) -> Result<Event> {
        let name = self.name(cursor)?;
        let at = cursor.difference(&mut previous.start)?;
        Ok(match kind {
            SPAN => Event::Span { name, start: at, end: cursor.difference(&mut { at })? },
            COUNTER => Event::Counter { name, at, value: cursor.difference(&mut 0)? as i64 },
            _ => Event::Marker { name, at, scope: pick(&SCOPES, cursor.byte()?, "marker's scope")? },
        })
    }

    fn request(&self, measured: u8, cursor: &mut Cursor, previous: &mut Previous) -> Result<Request> {
        let flags = cursor.byte()?;
        let key = self.name(cursor)?;
        let peer = cursor.number()? as u32;
        let id = cursor.difference(&mut previous.id)? as u32;
        let round = cursor.difference(&mut previous.round)?;
        let bytes = cursor.number()?;
        let start = cursor.difference(&mut previous.start)?;
        let mut last = start;
        let mut time = |bit: u8| if measured & 1 << bit == 0 { Ok(0) } else { cursor.difference(&mut last) };
        Ok(Request {
            is_tables: false,
            operation: pick(&OPERATIONS, flags & 3, "operation")?,
            side: pick(&SIDES, flags >> 2 & 3, "side of a request")?,
            is_async: flags & 1 << 4 != 0,
            key,
            peer,
            id,
            round,
            bytes,
            start,
            ready: time(0)?,
            sum: [time(1)?, time(2)?],
            update: [time(3)?, time(4)?],
            reply: time(5)?,
            end: time(6)?,
        })
    }
}

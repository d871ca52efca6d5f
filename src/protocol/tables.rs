//! What a worker asks of a server's growing tables. Lookups and steps are requests, and the rest are commands.
//!
//! Each is a [`frame`]: a head in JSON, and then arrays of numbers. `docs/protocol.md` describes them.

use std::ops::Range;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::command::NameValues;
use super::key::{Key, StoreId};
use crate::base::limits::ensure_memory;
use crate::base::{Context, Error, Result, ensure, error};
use crate::table::{SavedTable, TableStats};
use crate::trace::Operation;

/// What an envelope has in place of a key. No key has this number.
pub const TABLES_KEY: u32 = u32::MAX;
const MAX_HEAD_BYTES: usize = 16 << 20;

/// The length of a head in 8 bytes, and the head, padded with spaces to a multiple of 8.
pub fn frame(head: &impl Serialize) -> Result<Vec<u8>> {
    let mut json = serde_json::to_vec(head).map_err(Error::new)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    ensure!(json.len() <= MAX_HEAD_BYTES, "a message about tables has a head of over {MAX_HEAD_BYTES} bytes");
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}

/// Where the head of a frame that begins with these bytes ends.
pub fn frame_len(bytes: &[u8]) -> Result<usize> {
    let len = bytes.first_chunk().map(|&len| u64::from_le_bytes(len) as usize);
    let len = len.filter(|&len| len <= MAX_HEAD_BYTES && len.is_multiple_of(8));
    len.map(|len| 8 + len).ok_or_else(|| error!("a message about tables has no head"))
}

/// The head of a frame, and where the rest begins.
pub fn unframe<Head: DeserializeOwned>(bytes: &[u8]) -> Result<(Head, usize)> {
    let end = frame_len(bytes)?;
    let json = bytes.get(8..end).ok_or_else(|| error!("a message about tables ends inside its head"))?;
    ensure_memory(16 * json.len())?;
    Ok((serde_json::from_slice(json).context(|| "a message about tables has a malformed head")?, end))
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RequestKind {
    /// Reply with each id's row.
    Evaluate,
    /// The same, and count the uses that follow each segment's ids.
    Train,
    /// Take part in each table's round, with the gradient that follows each segment's ids.
    Step,
    /// Take no more part in the tables' rounds, and reply once every worker has said so.
    Join,
}

impl RequestKind {
    pub fn is_lookup(self) -> bool {
        matches!(self, Self::Evaluate | Self::Train)
    }

    /// What traces call it.
    pub fn operation(self) -> Operation {
        if self.is_lookup() { Operation::Pull } else { Operation::Push }
    }
}

/// The head of a request.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct TableRequest {
    pub kind: RequestKind,
    /// How many steps of its first table the worker has made, for traces.
    pub round: u64,
    pub segments: Vec<Segment>,
}

/// What a request has for one table.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Segment {
    pub table: String,
    pub width: u32,
    /// How many distinct ids. `None` is a step without a gradient, which is not the same as an empty gradient.
    pub ids: Option<u32>,
}

/// Where a segment's arrays lie in a request.
#[derive(Clone)]
pub struct SegmentRanges {
    pub ids: Range<usize>,
    /// The uses or the gradient.
    pub numbers: Range<usize>,
}

impl TableRequest {
    /// The ranges of each segment if the head ends at `start`, and the length of the whole.
    pub fn layout(&self, start: usize) -> (Vec<SegmentRanges>, usize) {
        let mut end = start;
        let mut next = |len: usize| {
            let range = end..end.saturating_add(len);
            end = range.end.checked_next_multiple_of(8).unwrap_or(usize::MAX);
            range
        };
        let place = |segment: &Segment| {
            let count = segment.ids.unwrap_or(0) as usize;
            let each = match self.kind {
                RequestKind::Train => 4,
                RequestKind::Step => 4 * segment.width as usize,
                RequestKind::Evaluate | RequestKind::Join => 0,
            };
            SegmentRanges { ids: next(8 * count), numbers: next(count.saturating_mul(each)) }
        };
        (self.segments.iter().map(place).collect(), end)
    }

    /// How many bytes its reply has.
    pub fn reply_len(&self) -> usize {
        let len = |segment: &Segment| {
            (4 * segment.width as usize).saturating_mul(segment.ids.unwrap_or(0) as usize)
        };
        self.segments.iter().filter(|_| self.kind.is_lookup()).map(len).fold(0, usize::saturating_add)
    }

    /// What traces call its tables, in place of a key.
    pub fn label(&self, store: StoreId) -> String {
        let text = match &self.segments[..] {
            [] => "no table".to_owned(),
            [only] => only.table.clone(),
            [first, rest @ ..] => format!("{}+{}", first.table, rest.len()),
        };
        Key::Name(&text).label(store)
    }
}

/// What becomes of the optimizers of some tables.
#[derive(Clone, Debug, Hash, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TableOptimizer {
    /// A new one from the text of its pickle, or none.
    Set(Option<String>),
    Update(NameValues),
}

/// The head of a command.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TableCommand {
    /// Every worker sends it, and the first counts.
    Create {
        table: String,
        width: u32,
        settings: NameValues,
    },
    /// `steps` is how many the sender has made, which tells a late copy from a new command.
    Optimizer {
        tables: Vec<String>,
        change: TableOptimizer,
        steps: u64,
        /// Whether the server is only to say if it could make the change.
        #[serde(default)]
        is_dry_run: bool,
    },
    Describe {
        table: String,
    },
    /// The reply is followed by some of the ids that have rows, from this shard on.
    ListIds {
        table: String,
        shard: usize,
    },
    /// So many ids follow, and then their rows.
    SetRows {
        table: String,
        ids: usize,
    },
    /// The ids follow. The reply is followed by the rows of those that have one.
    ReadRows {
        table: String,
    },
    /// The ids follow.
    RemoveRows {
        table: String,
    },
    /// Write a file for the save `number`. With a `base`, it holds only the changes since that save.
    Save {
        table: String,
        directory: PathBuf,
        file_stem: String,
        number: u64,
        base: Option<u64>,
    },
    /// Read the saved table, and keep it aside.
    Stage {
        table: String,
        directory: PathBuf,
        saved: SavedTable,
    },
    /// Put the sender's staged tables in place, or forget them.
    Commit,
    Discard,
}

/// The head of a command's reply. It has what that command asks for.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct TableReply {
    pub stats: TableStats,
    /// The save that a delta could follow.
    pub last_save: Option<u64>,
    pub next_shard: Option<usize>,
    /// The ids that have no row.
    pub absent: Vec<u64>,
    pub saved: Option<SavedTable>,
    /// In a job that survives losses: how many workers its last round had.
    pub contributors: u32,
}

/// Numbers from bytes at any alignment.
pub fn read_numbers<T: bytemuck::Pod>(bytes: &[u8]) -> Result<Vec<T>> {
    ensure!(bytes.len().is_multiple_of(size_of::<T>()), "a message about tables ends inside a number");
    ensure_memory(bytes.len()).map(|()| bytemuck::pod_collect_to_vec(bytes))
}

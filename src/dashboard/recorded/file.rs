//! A trace that the PyTorch recorder is still writing. It has its description first, and then an event on each line, in
//! the order of their ends. So any part of it can be read without the rest.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::timeline::Input;
use crate::timeline::activity::{OPTIMIZER_STEP_CATEGORY, step_number};
use crate::trace::{Description, Origin};

const START: &[u8] = b"{\"kvscope\":";
const MAX_DESCRIPTION: u64 = 4 << 10;
const BLOCK: u64 = 16 << 10;
/// How much of a file's start is searched for the names of its tracks, which are given at their first use.
const NAMES_WITHIN: u64 = 256 << 10;

pub struct RecorderFile {
    pub path: PathBuf,
    pub origin: Origin,
    pub began_unix_ms: f64,
    pub modified_unix_ms: f64,
    /// As it was when the file was found.
    pub length: u64,
    description: Box<RawValue>,
    /// What turns an event's time into milliseconds since 1970.
    clock_offset_ms: f64,
}

pub struct Event<'a> {
    pub text: &'a [u8],
    /// A track's name has no time.
    pub end_unix_ms: Option<f64>,
    pub step: Option<Step>,
}

#[derive(Clone, Copy)]
pub struct Step {
    pub number: u32,
    pub end_unix_ms: f64,
    pub ms: f64,
}

#[derive(Deserialize)]
struct Fields<'a> {
    #[serde(borrow, default)]
    cat: Cow<'a, str>,
    #[serde(borrow)]
    name: Cow<'a, str>,
    ts: Option<f64>,
    #[serde(default)]
    dur: f64,
}

pub fn unix_ms(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64() * 1e3
}

impl RecorderFile {
    /// Gives nothing for any other kind of file.
    pub fn find(path: &Path) -> Option<Self> {
        let metadata = path.metadata().ok().filter(|metadata| metadata.is_file())?;
        let start = read_start(path, MAX_DESCRIPTION).ok()?;
        let mut values = serde_json::Deserializer::from_slice(start.strip_prefix(START)?).into_iter();
        let description: Box<RawValue> = values.next()?.ok()?;
        let Description { origin, clock, .. } = serde_json::from_str(description.get()).ok()?;
        let clock = clock.first().filter(|_| origin.rank.is_some())?;
        Some(Self {
            path: path.to_owned(),
            origin,
            began_unix_ms: clock.unix_us as f64 / 1e3,
            modified_unix_ms: unix_ms(metadata.modified().ok()?),
            length: metadata.len(),
            description,
            clock_offset_ms: (clock.unix_us as f64 - clock.monotonic_us as f64) / 1e3,
        })
    }

    /// Visits the events that lie within `reach` bytes before `end`, the latest first. It stops if the file cannot be read.
    pub fn read_back<T>(
        &self,
        end: u64,
        reach: u64,
        mut visit: impl FnMut(Event) -> ControlFlow<T>,
    ) -> Option<T> {
        let file = File::open(&self.path).ok()?;
        let mut at = end;
        let mut line_end = Vec::new();
        while at > end.saturating_sub(reach) {
            // The block grows with a long line, so that this is not copied again and again.
            let mut block = vec![0; at.min(BLOCK + line_end.len() as u64) as usize];
            at -= block.len() as u64;
            file.read_exact_at(&mut block, at).ok()?;
            block.append(&mut line_end);
            let whole = block.iter().position(|&byte| byte == b'\n').unwrap_or(block.len());
            let mut events = block[whole..].rsplit(|&byte| byte == b'\n').filter_map(|line| self.event(line));
            if let ControlFlow::Break(found) = events.try_for_each(&mut visit) {
                return Some(found);
            }
            block.truncate(whole);
            line_end = block;
        }
        None
    }

    pub fn last_step_before(&self, end: u64, reach: u64) -> Option<Step> {
        self.read_back(end, reach, |event| event.step.map_or(ControlFlow::Continue(()), ControlFlow::Break))
    }

    /// The events that name its process and its tracks.
    pub fn names(&self) -> Vec<Vec<u8>> {
        let start = read_start(&self.path, NAMES_WITHIN).unwrap_or_default();
        let events = start.split(|&byte| byte == b'\n').filter_map(|line| self.event(line));
        events.filter(|event| event.end_unix_ms.is_none()).map(|event| event.text.to_vec()).collect()
    }

    /// A whole trace that has only these events.
    pub fn excerpt(&self, events: &[Vec<u8>]) -> Input {
        let description = self.description.get().as_bytes();
        let text = [START, description, b",\"traceEvents\":[\n", &events.join(&b",\n"[..]), b"\n]}\n"];
        Input::in_memory(&self.path, text.concat())
    }

    /// A line that is half written is no event.
    fn event<'a>(&self, line: &'a [u8]) -> Option<Event<'a>> {
        let text = line.strip_suffix(b",").unwrap_or(line);
        let Fields { cat, name, ts, dur } = serde_json::from_slice(text).ok()?;
        let end_unix_ms = ts.map(|ts| (ts + dur) / 1e3 + self.clock_offset_ms);
        let step = || Some(Step { number: step_number(&name)?, end_unix_ms: end_unix_ms?, ms: dur / 1e3 });
        Some(Event { text, end_unix_ms, step: (cat == OPTIMIZER_STEP_CATEGORY).then(step).flatten() })
    }
}

fn read_start(path: &Path, length: u64) -> io::Result<Vec<u8>> {
    let mut start = Vec::with_capacity(length as usize);
    File::open(path)?.take(length).read_to_end(&mut start)?;
    Ok(start)
}

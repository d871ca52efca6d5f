//! The first pass over a file: its processes, tracks, requests, activity and clock. `recording` joins the results.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::activity::{Activity, Span};
use super::event::{RawEvent, nanoseconds, unquote, whole_number};
use super::input::{Input, OnProgress};
use super::json;
use super::names::Names;
use super::pytorch::ProfilerEvents;
use super::recoveries::Recoveries;
use super::repair::Repairs;
use super::request::RequestRecord;
use super::table_history::TableHistories;
use crate::base::{Context, Error, Result, ensure};
use crate::trace::recovery::EVENT_CATEGORY;
use crate::trace::{Description, Origin, ROUND_TRIP_GAUGE, TABLE_CATEGORY};

/// The most threads, and the most processes, that one file may have.
const MAX_TRACKS: usize = 1 << 20;

type ByText<T> = FxHashMap<Box<str>, T>;

/// One of a file's own pids.
#[derive(Default)]
pub struct FileProcess {
    pid: String,
    name: Option<String>,
    /// Whether it has the `process_sort_index` that a merge would give it.
    has_sort_index: bool,
    pub earliest: Option<i64>,
    pub requests: Vec<RequestRecord>,
    pub activity: Activity,
    pub profiled: ProfilerEvents,
    pub round_trips: BTreeMap<u32, f64>,
    pub tables: TableHistories,
    pub recoveries: Recoveries,
}

/// One of a file's threads.
pub struct Track {
    /// Its place among the file's sources.
    pub source: usize,
    /// Its tid in the timeline. A scan counts from zero.
    pub number: u32,
    pub name: String,
    pub is_used: bool,
    /// Whether it has only spans, in order of their starts and each before those inside it.
    pub is_in_order: bool,
    /// The start and the duration of its last event.
    last: (i64, i64),
}

impl Track {
    fn note_order(&mut self, kind: u8, start: i64, duration: i64) {
        let (last_start, last_duration) = std::mem::replace(&mut self.last, (start, duration));
        let follows =
            start > last_start || (start == last_start && (duration <= last_duration || last_duration == 0));
        self.is_in_order &= kind == b'X' && follows;
    }
}

/// A file's threads, by the text of their pid and tid.
#[derive(Default)]
pub struct Tracks {
    sources: ByText<(usize, ByText<usize>)>,
    pub all: Vec<Track>,
}

impl Tracks {
    /// The place of an event's track in [`all`](Self::all).
    pub fn find(&self, event: &RawEvent) -> Option<usize> {
        self.sources.get(event.pid)?.1.get(event.tid).copied()
    }
}

/// All that the first pass learns of a file.
#[derive(Default)]
pub struct FileScan {
    pub description: Option<Description>,
    pub base_time: Option<i64>,
    pytorch: Origin,
    pub cut_short: bool,
    /// Why the rest of a binary capture was left out.
    pub damage: Option<Error>,
    pub repairs: Repairs,
    /// How many events have no time that can be read.
    untimed: u64,
    /// How many have a duration that cannot be read, and how many requests have such arguments.
    bad_durations: u64,
    bad_requests: u64,
    pub sources: Vec<FileProcess>,
    pub tracks: Tracks,
    has_requests: bool,
    /// Whether it is a timeline that has lost its description.
    pub is_bare_timeline: bool,
}

#[derive(Deserialize)]
struct NameArguments {
    name: String,
}

#[derive(Deserialize)]
struct OrderArguments {
    sort_index: usize,
}

#[derive(Deserialize)]
struct GaugeArguments {
    value: f64,
}

/// Reads a file through. An error names it.
pub fn scan(input: &Input, names: &mut Names, progress: OnProgress) -> Result<FileScan> {
    let read = input.open(progress).and_then(|mut text| {
        let scanned = scan_text(&mut text, names)?;
        Ok(FileScan { damage: text.damage(), ..scanned })
    });
    read.context(|| input.path.display())
}

fn scan_text(source: impl std::io::Read, names: &mut Names) -> Result<FileScan> {
    let mut scanned = FileScan::default();
    let mut objects = 0u64;
    let metadata = json::read(source, |event| {
        objects += 1;
        event.kind().map_or(Ok(()), |kind| scanned.take(kind, event, names))
    })?;
    ensure!(
        objects == 0 || !scanned.sources.is_empty(),
        "it is JSON but not a trace: none of its objects has a \"ph\""
    );
    let json::FileMetadata { description, base_time, pytorch, cut_short, repairs } = metadata;
    let mut scanned = FileScan { description, base_time, pytorch, cut_short, repairs, ..scanned };
    let is_as_merged =
        |(pid, source): (usize, &FileProcess)| source.pid.parse() == Ok(pid) && source.has_sort_index;
    scanned.is_bare_timeline = scanned.description.is_none()
        && scanned.tracks.all.iter().any(|track| track.is_used)
        && (1..).zip(&scanned.sources).all(is_as_merged);
    // Another tool's processes become one, so their names move to their threads.
    if !scanned.is_ours() && scanned.sources.len() > 1 {
        for track in &mut scanned.tracks.all {
            if let Some(process) = &scanned.sources[track.source].name {
                track.name = format!("{process}: {}", track.name);
            }
        }
    }
    Ok(scanned)
}

impl FileScan {
    pub fn is_merged(&self) -> bool {
        self.is_bare_timeline
            || self.description.as_ref().is_some_and(|description| !description.nodes.is_empty())
    }

    /// What could not be read of events that are valid JSON.
    pub fn losses(&self) -> impl Iterator<Item = String> {
        let Self { untimed, bad_durations, bad_requests, .. } = *self;
        let losses = [
            (untimed, format!("left out {untimed} of its events, for lack of a valid \"ts\"")),
            (
                bad_durations,
                format!("gave {bad_durations} of its spans no length, for lack of a valid \"dur\""),
            ),
            (
                bad_requests,
                format!("cannot analyse {bad_requests} of its requests, for lack of valid \"args\""),
            ),
        ];
        losses.into_iter().filter(|&(count, _)| count > 0).map(|(_, loss)| loss)
    }

    /// Whether kvscope wrote it. One that was cut short has lost its description.
    pub fn is_ours(&self) -> bool {
        self.description.is_some() || self.has_requests || self.is_bare_timeline
    }

    pub fn earliest(&self) -> Option<i64> {
        self.sources.iter().filter_map(|source| source.earliest).min()
    }

    /// Whether it is PyTorch's profiler's or `kvscope record`'s, and so may be a second trace of a store's worker.
    pub fn is_companion(&self) -> bool {
        let is_recorded = |description: &Description| {
            description.origin.workers.is_some() && description.origin.servers.is_none()
        };
        !self.is_merged()
            && self.description.as_ref().map_or_else(|| self.host_process().is_some(), is_recorded)
    }

    /// PyTorch gives each GPU a pid too.
    fn host_process(&self) -> Option<&FileProcess> {
        self.sources.iter().find(|source| !source.profiled.is_empty())
    }

    /// Who recorded the events of one of the file's sources.
    pub fn origin(&self, input: &Input, source: Option<&FileProcess>) -> Origin {
        let described = self.description.as_ref().and_then(|description| match &description.nodes[..] {
            [] => Some(Origin {
                clock_error_us: description.alignment.as_ref().map(|fit| fit.error_us),
                ..description.origin.clone()
            }),
            nodes => nodes.get(source?.pid.parse::<usize>().ok()?.checked_sub(1)?).cloned(),
        });
        let guessed = || {
            let node = source?.name.clone().filter(|_| self.is_ours())?;
            let role = node.trim_end_matches(|letter: char| letter.is_ascii_digit());
            let rank = node[role.len()..].parse().ok();
            Some(Origin {
                role: rank.map(|_| role.to_owned()),
                rank,
                node: node.clone(),
                ..Origin::default()
            })
        };
        let profiled = || Origin {
            node: self.pytorch.rank.map(|rank| format!("worker{rank}")).unwrap_or_default(),
            role: self.pytorch.rank.map(|_| "worker".to_owned()),
            ..self.pytorch.clone()
        };
        let mut origin = described.or_else(guessed).unwrap_or_else(profiled);
        if !self.is_merged() {
            let own = if self.is_ours() { source } else { self.host_process() };
            origin.pid = own.and_then(|source| whole_number(&source.pid));
        }
        match &input.label {
            Some(label) if self.is_merged() => origin.node = format!("{label}: {}", origin.node),
            None if origin.rank.is_some() || self.is_merged() => {}
            _ => origin.node = input.name(),
        }
        origin
    }

    fn track(&mut self, event: &RawEvent) -> Result<usize> {
        if let Some(known) = self.tracks.find(event) {
            return Ok(known);
        }
        let at = self.tracks.all.len();
        ensure!(at < MAX_TRACKS, "it has more than {MAX_TRACKS} threads");
        let (source, threads) = self.tracks.sources.entry(event.pid.into()).or_insert_with(|| {
            self.sources.push(FileProcess { pid: event.pid.to_owned(), ..FileProcess::default() });
            (self.sources.len() - 1, FxHashMap::default())
        });
        threads.insert(event.tid.into(), at);
        // Perfetto counts an empty name as an error.
        let name = if event.tid.starts_with('"') && event.tid != "\"\"" {
            unquote(event.tid).into_owned()
        } else {
            format!("thread {}", threads.len())
        };
        self.tracks.all.push(Track {
            source: *source,
            number: at as u32,
            name,
            is_used: false,
            is_in_order: true,
            last: (i64::MIN, 0),
        });
        Ok(at)
    }

    fn take(&mut self, kind: u8, event: &RawEvent, names: &mut Names) -> Result<()> {
        let at = self.track(event)?;
        let track = &mut self.tracks.all[at];
        let source = &mut self.sources[track.source];
        if kind == b'M' {
            match (event.name, event.arguments()) {
                ("\"process_name\"", Some(NameArguments { name })) => source.name = Some(name),
                ("\"process_sort_index\"", _) => {
                    let place = event.arguments().map(|OrderArguments { sort_index }| sort_index);
                    source.has_sort_index = place == Some(track.source) && event.ts.is_empty();
                }
                ("\"thread_name\"", Some(NameArguments { name })) if !name.is_empty() => track.name = name,
                _ => {}
            }
            return Ok(());
        }
        let start = nanoseconds(event.ts);
        self.untimed += u64::from(start.is_none());
        let Some(start) = start.filter(|_| !event.is_derived()) else { return Ok(()) };
        track.is_used = true;
        source.earliest = Some(source.earliest.map_or(start, |earliest| earliest.min(start)));
        let duration = nanoseconds(event.dur);
        self.bad_durations += u64::from(kind == b'X' && duration.is_none() && !event.dur.is_empty());
        let duration = duration.unwrap_or(0).max(0);
        track.note_order(kind, start, duration);
        match (kind, event.cat) {
            (b'X', "\"request\"") => {
                let request =
                    RequestRecord::begin(event, start, duration, track.number, |key| names.keys.number(key));
                self.has_requests |= request.is_some();
                // One that stays inside a local store has no peer.
                self.bad_requests += u64::from(request.is_none() && event.args.contains("\"peer\""));
                source.requests.extend(request);
            }
            // A request's phases follow it at once.
            (b'X', "\"phase\"") => {
                if let Some(request) =
                    source.requests.last_mut().filter(|request| request.track == track.number)
                {
                    request.add_phase(event.name, start, duration);
                }
            }
            (b'X', _) => {
                let span = Span::unnamed(start, start + duration);
                if !source.recoveries.take_span(event.cat, event.name, span)
                    && !source.profiled.take(event, span, &mut names.spans)
                {
                    source.activity.take(event, span, &mut names.spans);
                }
            }
            (b'i', category) if unquote(category) == EVENT_CATEGORY => {
                source.recoveries.take_event(&unquote(event.name), start);
            }
            (b'C', "\"node\"") if Recoveries::is_gauge(event.name) => {
                if let Some(GaugeArguments { value }) = event.arguments()
                    && source.recoveries.take_count(start, value as u32)
                {
                    source.tables.note_move();
                }
            }
            (b'C', "\"node\"") => {
                let worker =
                    unquote(event.name).strip_prefix(ROUND_TRIP_GAUGE).and_then(|rank| rank.parse().ok());
                if let Some((worker, GaugeArguments { value })) = worker.zip(event.arguments()) {
                    let least = source.round_trips.entry(worker).or_insert(f64::MAX);
                    *least = least.min(1000.0 * value);
                }
            }
            (b'C', category) if unquote(category) == TABLE_CATEGORY => {
                if let Some(GaugeArguments { value }) = event.arguments() {
                    source.tables.take(&unquote(event.name), start, value as u64);
                }
            }
            _ => {}
        }
        Ok(())
    }
}

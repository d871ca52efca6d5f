//! The second pass: copies the events of a `recording`'s files to one `writer`, with new times and small
//! ids.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use rustc_hash::FxHashMap;
use serde_json::json;

use super::event::{RawEvent, nanoseconds, unquote};
use super::input::OnProgress;
use super::output::replace_file;
use super::process::ProcessTrace;
use super::recording::{Recording, TraceFile};
use super::writer::{TraceWriter, TrackId};
use super::{derived, json};
use crate::base::{Context, Error, Result, ensure};
use crate::trace::lanes::Nested;
use crate::trace::text::{put, put_microseconds};
use crate::trace::{ClockSample, Description, FORMAT_VERSION, Origin};

impl Recording {
    /// Writes the timeline to `path`, zipped if that ends in `.gz`. The file appears only when whole.
    pub fn write(&mut self, path: &Path, progress: OnProgress) -> Result<()> {
        let failure = || format!("cannot write {}", path.display());
        let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let is_input = |file: &TraceFile| file.input.path.canonicalize().is_ok_and(|input| input == target);
        ensure!(!self.files.iter().any(is_input), "{}: it is one of the files being merged", failure());
        ensure!(
            target.metadata().ok().is_none_or(|target| target.is_file()),
            "{}: it is not a regular file",
            failure()
        );
        target.parent().map_or(Ok(()), std::fs::create_dir_all).context(failure)?;
        let written = replace_file(path, |file| {
            if path.extension().is_some_and(|extension| extension == "gz") {
                let mut zipped = GzEncoder::new(file, Compression::fast());
                self.write_to(&mut zipped, progress)?;
                zipped.try_finish().map_err(Error::new)
            } else {
                self.write_to(file, progress)
            }
        });
        written.context(failure)
    }

    fn write_to(&mut self, sink: &mut dyn Write, progress: OnProgress) -> Result<()> {
        // The description has only microseconds to say where the timeline starts.
        let origin_us = self.origin / 1000;
        let mut out = TraceWriter::new(sink, origin_us * 1000);
        self.write_names(&mut out).map_err(Error::new)?;
        let mut next_track = self
            .files
            .iter()
            .flat_map(|file| &file.tracks.all)
            .map(|track| track.number + 1)
            .max()
            .unwrap_or(1);
        for (number, file) in self.files.iter().enumerate() {
            let mut copier = EventCopier {
                file,
                number,
                processes: &self.processes,
                out: &mut out,
                next_track: &mut next_track,
                pending: None,
                lanes: FxHashMap::default(),
            };
            let source = file.input.open(progress).context(|| file.input.path.display())?;
            json::read(source, |event| copier.copy(event).map_err(Error::new))?;
            copier.release().map_err(Error::new)?;
        }
        self.write_derived(&mut out).map_err(Error::new)?;
        let description = Description {
            version: FORMAT_VERSION,
            origin: Origin { node: "timeline".to_owned(), ..Origin::default() },
            clock: vec![ClockSample { monotonic_us: 0, unix_us: origin_us as u64 }],
            alignment: None,
            nodes: self.processes.iter().map(|process| process.origin.clone()).collect(),
        };
        out.text.extend(description.ending());
        out.flush().map_err(Error::new)
    }

    fn write_names(&self, out: &mut TraceWriter) -> io::Result<()> {
        for (process, ProcessTrace { origin, .. }) in self.processes.iter().enumerate() {
            out.metadata(TrackId { process, track: 0 }, "process_name", json!({"name": origin.node}))?;
            out.metadata(
                TrackId { process, track: 0 },
                "process_sort_index",
                json!({"sort_index": process}),
            )?;
        }
        for file in &self.files {
            for track in file.tracks.all.iter().filter(|track| track.is_used) {
                let place = TrackId { process: file.processes[track.source], track: track.number };
                out.metadata(place, "thread_name", json!({"name": track.name}))?;
            }
        }
        Ok(())
    }

    fn write_derived(&mut self, out: &mut TraceWriter) -> io::Result<()> {
        derived::write_arrows(&self.processes, out)?;
        for (at, process) in self.processes.iter_mut().enumerate() {
            process.requests.sort_unstable_by_key(|request| request.start);
            let written = derived::write_counters(at, process, out);
            process.requests.sort_unstable_by_key(|request| (request.peer, request.id));
            written?;
        }
        Ok(())
    }
}

/// A begin event, held until the next event shows whether that is its end.
struct PendingBegin {
    /// `B`, or `b` for an asynchronous span.
    kind: u8,
    name: String,
    track: usize,
    time: i64,
    /// Its other fields.
    fields: Vec<u8>,
}

impl PendingBegin {
    fn is_ended_by(&self, event: &RawEvent) -> bool {
        let ends = match (self.kind, event.kind()) {
            (b'B', Some(b'E')) => true,
            (b'b', Some(b'e')) => event.name == self.name,
            _ => false,
        };
        ends && event.args.is_empty()
    }
}

/// Copies the events of one file.
struct EventCopier<'a, 'b> {
    file: &'a TraceFile,
    number: usize,
    processes: &'a [ProcessTrace],
    out: &'a mut TraceWriter<'b>,
    next_track: &'a mut u32,
    pending: Option<PendingBegin>,
    /// For each track, its lanes and the further tracks that they took.
    lanes: FxHashMap<usize, (Nested, Vec<u32>)>,
}

impl EventCopier<'_, '_> {
    fn place(&self, track: usize) -> TrackId {
        let track = &self.file.tracks.all[track];
        TrackId { process: self.file.processes[track.source], track: track.number }
    }

    fn copy(&mut self, event: &RawEvent) -> io::Result<()> {
        let kind = event.kind().filter(|&kind| kind != b'M' && !event.is_derived());
        // A track is unknown if the file has grown since it was scanned.
        let (Some(kind), Some(own_time), Some(track)) =
            (kind, nanoseconds(event.ts), self.file.tracks.find(event))
        else {
            return Ok(());
        };
        let place = self.place(track);
        let timebase = &self.file.timebase;
        let corrections = &self.processes[place.process].corrections;
        let convert =
            |time| corrections.iter().fold(timebase.convert(time), |time, correction| correction.apply(time));
        let time = convert(own_time);
        if let Some(pending) =
            self.pending.take_if(|pending| pending.track == track && pending.is_ended_by(event))
        {
            return self.write_pair(pending, time);
        }
        self.release()?;
        if kind.eq_ignore_ascii_case(&b'B') && !self.file.is_ours {
            let start = self.out.text.len();
            self.write_fields(event);
            self.pending = Some(PendingBegin {
                kind,
                name: event.name.to_owned(),
                track,
                time,
                fields: self.out.text.split_off(start),
            });
            return Ok(());
        }
        self.out.open(event.ph, place, Some(time));
        // Converting both ends keeps spans nested however the clock is stretched.
        if let Some(duration) = nanoseconds(event.dur).or((kind == b'X').then_some(0)) {
            put_microseconds(
                &mut self.out.text,
                ",\"dur\":",
                (convert(own_time + duration) - time).max(0) as u64,
            );
        }
        self.write_fields(event);
        self.out.close()
    }

    fn write_fields(&mut self, event: &RawEvent) {
        self.out.field("\"cat\"", event.cat);
        self.out.field("\"name\"", event.name);
        for &(name, value) in &event.rest {
            match name {
                // Ids must fit Perfetto, and must not meet those of another file.
                "\"id\"" | "\"bind_id\"" => {
                    let mut hasher = DefaultHasher::new();
                    (self.number, unquote(value)).hash(&mut hasher);
                    put(
                        &mut self.out.text,
                        &[",", name, &format!(":\"0x{:x}\"", hasher.finish() >> 16 | 1 << 48)],
                    );
                }
                _ => self.out.field(name, value),
            }
        }
        self.out.field("\"args\"", event.args);
    }

    /// Writes a held begin event as it was.
    fn release(&mut self) -> io::Result<()> {
        let Some(PendingBegin { kind, track, time, fields, .. }) = self.pending.take() else { return Ok(()) };
        self.out.open(if kind == b'B' { "\"B\"" } else { "\"b\"" }, self.place(track), Some(time));
        self.out.text.extend(fields);
        self.out.close()
    }

    /// MXNet writes each span as a begin and its end, and lets those of one thread overlap.
    fn write_pair(
        &mut self,
        PendingBegin { track, time, fields, .. }: PendingBegin,
        end: i64,
    ) -> io::Result<()> {
        let mut place = self.place(track);
        let end = end.max(time);
        let (lanes, tracks) =
            self.lanes.entry(track).or_insert_with(|| (Nested::default(), vec![place.track]));
        let lane = lanes.place(time as u64, end as u64);
        if lane == tracks.len() {
            tracks.push(std::mem::replace(self.next_track, *self.next_track + 1));
            let name = format!("{} ({})", self.file.tracks.all[track].name, lane + 1);
            self.out.metadata(
                TrackId { track: tracks[lane], ..place },
                "thread_name",
                json!({"name": name}),
            )?;
        }
        place.track = tracks[lane];
        self.out.open("\"X\"", place, Some(time));
        put_microseconds(&mut self.out.text, ",\"dur\":", (end - time) as u64);
        self.out.text.extend(fields);
        self.out.close()
    }
}

//! The second pass: copies the events of a `recording`'s files to one `writer`, with new times and small
//! ids. Another tool's file takes one more pass, for `overlaps`.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use smallvec::SmallVec;

use super::event::{RawEvent, nanoseconds, unquote};
use super::input::OnProgress;
use super::json_writer::JsonWriter;
use super::output::replace_file;
use super::overlaps::{SpanMover, SpanSurvey};
use super::perfetto::{PerfettoWriter, is_pftrace};
use super::process::ProcessTrace;
use super::recording::{Recording, ScannedFile};
use super::request::RequestRecord;
use super::writer::{TimelineEvent, TimelineWriter, TrackId};
use super::{derived, json};
use crate::base::{Context, Error, Result, ensure};
use crate::trace::{ClockSample, Description, FORMAT_VERSION, Origin};

impl Recording {
    /// Writes the timeline to `path`: as JSON, zipped if that ends in `.gz`, or in Perfetto's format if it
    /// ends in `.pftrace`. The file appears only when whole.
    pub fn write(&mut self, path: &Path, progress: OnProgress) -> Result<()> {
        let failure = || format!("cannot write {}", path.display());
        let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let is_input = |file: &ScannedFile| file.input.path.canonicalize().is_ok_and(|input| input == target);
        ensure!(!self.files.iter().any(is_input), "{}: it is one of the files being merged", failure());
        ensure!(
            target.metadata().ok().is_none_or(|target| target.is_file()),
            "{}: it is not a regular file",
            failure()
        );
        target.parent().map_or(Ok(()), std::fs::create_dir_all).context(failure)?;
        let written = replace_file(path, |file| {
            if is_pftrace(path) {
                self.write_to(&mut PerfettoWriter::new(file, self.start()), progress)
            } else if path.extension().is_some_and(|extension| extension == "gz") {
                let mut zipped = GzEncoder::new(file, Compression::fast());
                self.write_to(&mut JsonWriter::new(&mut zipped, self.start()), progress)?;
                zipped.try_finish().map_err(Error::new)
            } else {
                self.write_to(&mut JsonWriter::new(file, self.start()), progress)
            }
        });
        written.context(failure)
    }

    /// The time that is written as zero. The description has only microseconds to say it in.
    fn start(&self) -> i64 {
        self.origin / 1000 * 1000
    }

    fn write_to(&mut self, out: &mut dyn TimelineWriter, progress: OnProgress) -> Result<()> {
        self.write_names(out).map_err(Error::new)?;
        let mut next_track = self
            .files
            .iter()
            .flat_map(|file| &file.tracks.all)
            .map(|track| track.number + 1)
            .max()
            .unwrap_or(1);
        for (number, file) in self.files.iter().enumerate() {
            let mut survey = SpanSurvey::default();
            // Our own files have their spans on tracks that suit them.
            if !file.is_ours {
                self.copy_file(number, &mut survey, &|_| {})?;
            }
            let tracks = file.tracks.all.iter().map(|track| {
                (TrackId { process: file.processes[track.source], track: track.number }, &*track.name)
            });
            let mut mover = SpanMover::new(survey, tracks, &mut next_track, out).map_err(Error::new)?;
            self.copy_file(number, &mut mover, progress)?;
        }
        self.write_derived(out).map_err(Error::new)?;
        let description = Description {
            version: FORMAT_VERSION,
            origin: Origin { node: "timeline".to_owned(), ..Origin::default() },
            clock: vec![ClockSample { monotonic_us: 0, unix_us: (self.start() / 1000) as u64 }],
            alignment: None,
            nodes: self.processes.iter().map(|process| process.origin.clone()).collect(),
        };
        out.finish(&description).map_err(Error::new)
    }

    fn copy_file(&self, number: usize, out: &mut dyn TimelineWriter, progress: OnProgress) -> Result<()> {
        let file = &self.files[number];
        let mut copier = EventCopier { file, number, processes: &self.processes, out, pending: None };
        let source = file.input.open(progress).context(|| file.input.path.display())?;
        json::read(source, |event| copier.copy(event).map_err(Error::new))?;
        copier.release().map_err(Error::new)
    }

    fn write_names(&self, out: &mut dyn TimelineWriter) -> io::Result<()> {
        for (process, name) in self.nodes().iter().enumerate() {
            out.name_process(process, name)?;
        }
        for file in &self.files {
            for track in file.tracks.all.iter().filter(|track| track.is_used) {
                let place = TrackId { process: file.processes[track.source], track: track.number };
                out.name_track(place, &track.name)?;
            }
        }
        Ok(())
    }

    fn write_derived(&mut self, out: &mut dyn TimelineWriter) -> io::Result<()> {
        derived::write_arrows(&self.processes, out)?;
        for (at, process) in self.processes.iter_mut().enumerate() {
            process.requests.sort_unstable_by_key(|request| request.start);
            let written = derived::write_counters(at, process, out);
            process.requests.sort_unstable_by_key(RequestRecord::order);
            written?;
        }
        Ok(())
    }
}

/// A begin event, held until the next event shows whether that is its end.
struct PendingBegin {
    /// `B`, or `b` for an asynchronous span.
    kind: u8,
    track: usize,
    time: i64,
    cat: String,
    name: String,
    args: String,
    rest: Vec<(String, String)>,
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

    fn write(
        &self,
        kind: u8,
        place: TrackId,
        duration: Option<u64>,
        out: &mut dyn TimelineWriter,
    ) -> io::Result<()> {
        let Self { time, cat, name, args, .. } = self;
        let rest: Vec<_> = self.rest.iter().map(|(name, value)| (&**name, &**value)).collect();
        out.event(&TimelineEvent {
            kind,
            place,
            time: *time,
            duration,
            cat,
            name,
            args,
            rest: &rest,
            is_in_order: false,
        })
    }
}

/// Copies the events of one file.
struct EventCopier<'a> {
    file: &'a ScannedFile,
    number: usize,
    processes: &'a [ProcessTrace],
    out: &'a mut dyn TimelineWriter,
    pending: Option<PendingBegin>,
}

impl EventCopier<'_> {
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
        let ids: SmallVec<[_; 2]> =
            event.rest.iter().map(|&(name, value)| self.small_id(name, value)).collect();
        let rest: SmallVec<[_; 2]> = event
            .rest
            .iter()
            .zip(&ids)
            .map(|(&(name, value), id)| (name, id.as_deref().unwrap_or(value)))
            .collect();
        if kind.eq_ignore_ascii_case(&b'B') && !self.file.is_ours {
            self.pending = Some(PendingBegin {
                kind,
                track,
                time,
                cat: event.cat.to_owned(),
                name: event.name.to_owned(),
                args: event.args.to_owned(),
                rest: rest.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect(),
            });
            return Ok(());
        }
        // Converting both ends keeps spans nested however the clock is stretched.
        let duration = nanoseconds(event.dur)
            .or((kind == b'X').then_some(0))
            .map(|duration| (convert(own_time + duration) - time).max(0) as u64);
        let &RawEvent { cat, name, args, .. } = event;
        let is_in_order = self.file.tracks.all[track].is_in_order;
        self.out.event(&TimelineEvent {
            kind,
            place,
            time,
            duration,
            cat,
            name,
            args,
            rest: &rest,
            is_in_order,
        })
    }

    /// What replaces the field's value, if that is an id. Ids must fit Perfetto, and must not meet those of
    /// another file.
    fn small_id(&self, name: &str, value: &str) -> Option<String> {
        matches!(name, "\"id\"" | "\"bind_id\"").then(|| {
            let mut hasher = DefaultHasher::new();
            (self.number, unquote(value)).hash(&mut hasher);
            format!("\"0x{:x}\"", hasher.finish() >> 16 | 1 << 48)
        })
    }

    /// Writes a held begin event as it was.
    fn release(&mut self) -> io::Result<()> {
        let Some(begin) = self.pending.take() else { return Ok(()) };
        begin.write(begin.kind, self.place(begin.track), None, self.out)
    }

    /// MXNet writes each span as a begin and its end, and lets those of one thread overlap.
    fn write_pair(&mut self, begin: PendingBegin, end: i64) -> io::Result<()> {
        begin.write(b'X', self.place(begin.track), Some((end - begin.time).max(0) as u64), self.out)
    }
}

//! A set of trace files on one clock, built from what `scan` found in each. `merge` writes it out as a
//! timeline, and `report` analyses its requests.

use std::collections::BTreeMap;

use super::align::{self, Timebase};
use super::causal;
use super::input::{Input, OnProgress};
use super::process::ProcessTrace;
use super::scan::{self, FileScan, KeyNumbers};
use crate::base::{Result, ensure};
use crate::trace::Origin;

/// Perfetto takes a thread whose id is its process's for the main one.
const FIRST_TRACK: u32 = 100_001;

/// A file that has been scanned.
pub struct TraceFile {
    pub input: Input,
    pub timebase: Timebase,
    pub tracks: scan::Tracks,
    /// Which process each of the file's own pids belongs to.
    pub processes: Vec<usize>,
    pub is_ours: bool,
}

/// Some trace files, with their clocks aligned.
pub struct Recording {
    pub(super) files: Vec<TraceFile>,
    /// The scheduler, the servers, the workers and then anything else.
    pub(crate) processes: Vec<ProcessTrace>,
    pub(crate) keys: Vec<String>,
    /// The time of the first event, in nanoseconds since 1970.
    pub(super) origin: i64,
    pub(crate) warnings: Vec<String>,
}

impl Recording {
    /// Scans the files.
    pub fn load(inputs: &[Input], progress: OnProgress) -> Result<Self> {
        let mut names = KeyNumbers::default();
        let mut warnings = Vec::new();
        let mut files = Vec::new();
        for input in inputs {
            match scan::scan(input, &mut names, progress) {
                Ok(scanned) => files.push((input.clone(), scanned)),
                Err(error) if input.from_folder => warnings.push(format!("skipped {error}")),
                Err(error) => return Err(error),
            }
        }
        // A folder often holds the result of an earlier merge beside what that was made from.
        let is_old_merge = |(input, scanned): &(Input, FileScan)| input.from_folder && scanned.is_merged();
        if !files.iter().all(is_old_merge) {
            files.retain(|file| !is_old_merge(file));
        }
        ensure!(
            !files.is_empty(),
            "there is no trace to read{}",
            warnings.iter().map(|why| format!("; {why}")).collect::<String>()
        );
        let cut = files.iter().filter(|(_, scanned)| scanned.cut_short);
        warnings.extend(cut.map(|(input, _)| {
            format!("{} was cut short; its complete events were kept", input.path.display())
        }));
        warnings.extend(files.iter().filter_map(|(input, scanned)| {
            Some(format!(
                "{}: {}; the events before it were kept",
                input.path.display(),
                scanned.damage.as_ref()?
            ))
        }));
        warnings.extend(files.iter().filter_map(|(input, scanned)| {
            Some(format!("{}: {}", input.path.display(), scanned.repairs.warning()?))
        }));
        let untimed = files.iter().filter(|(_, scanned)| scanned.untimed > 0);
        warnings.extend(untimed.map(|(input, scanned)| {
            format!(
                "{}: left out {} of its events, for lack of a valid \"ts\"",
                input.path.display(),
                scanned.untimed
            )
        }));

        let mut recording = Self {
            files: Vec::new(),
            processes: Vec::new(),
            keys: names.into_keys(),
            origin: i64::MAX,
            warnings,
        };
        let timebases = align::timebases(&files.iter().map(|(_, scanned)| scanned).collect::<Vec<_>>());
        files
            .into_iter()
            .zip(timebases)
            .for_each(|((input, scanned), timebase)| recording.add(input, scanned, timebase));
        recording.origin = if recording.origin == i64::MAX { 0 } else { recording.origin };
        recording.put_in_order();
        if !causal::keep_causal(&mut recording.processes) {
            recording.warnings.push(
                "the clocks could not be aligned, so some replies seem to precede their requests".to_owned(),
            );
        }
        let lossy =
            recording.processes.iter().map(|process| &process.origin).filter(|origin| origin.dropped > 0);
        recording.warnings.extend(
            lossy.map(|origin| format!("{} dropped {} events while recording", origin.node, origin.dropped)),
        );
        Ok(recording)
    }

    /// What was repaired, skipped or lost.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The names of the timeline's processes.
    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.processes.iter().map(|process| &*process.origin.node)
    }

    fn add(&mut self, input: Input, mut scanned: FileScan, timebase: Timebase) {
        if let Some(earliest) = scanned.earliest {
            self.origin = self.origin.min(timebase.convert(earliest));
        }
        let first_track =
            FIRST_TRACK + self.files.iter().map(|file| file.tracks.all.len() as u32).sum::<u32>();
        scanned.tracks.all.iter_mut().for_each(|track| track.number += first_track);
        let sources = std::mem::take(&mut scanned.sources);
        let mut processes = Vec::new();
        let mut whole_file = None;
        if !scanned.is_merged() {
            whole_file = Some(self.process_for(scanned.origin(&input, sources.first())));
        }
        for mut source in sources {
            let at = whole_file.unwrap_or_else(|| self.process_for(scanned.origin(&input, Some(&source))));
            for request in &mut source.requests {
                request.convert(|time| timebase.convert(time));
                request.track += first_track;
            }
            let process = &mut self.processes[at];
            if process.requests.is_empty() {
                std::mem::swap(&mut process.requests, &mut source.requests);
            }
            process.requests.extend(source.requests);
            process.round_trips.extend(source.round_trips);
            processes.push(at);
        }
        self.files.push(TraceFile {
            input,
            timebase,
            is_ours: scanned.is_ours(),
            tracks: scanned.tracks,
            processes,
        });
    }

    /// Several captures of one node share its process.
    fn process_for(&mut self, origin: Origin) -> usize {
        let same = |process: &ProcessTrace| {
            origin.job.is_some() && (&process.origin.job, &process.origin.node) == (&origin.job, &origin.node)
        };
        let Some(at) = self.processes.iter().position(same) else {
            self.processes.push(ProcessTrace {
                origin,
                requests: Vec::new(),
                round_trips: BTreeMap::new(),
                corrections: Vec::new(),
            });
            return self.processes.len() - 1;
        };
        let known = &mut self.processes[at].origin;
        known.dropped = known.dropped.saturating_add(origin.dropped);
        known.clock_error_us = known.clock_error_us.zip(origin.clock_error_us).map(|(a, b)| a.max(b));
        known.add_faults(origin);
        at
    }

    fn put_in_order(&mut self) {
        let mut numbered: Vec<_> = self.processes.drain(..).enumerate().collect();
        numbered.sort_by_cached_key(|(_, ProcessTrace { origin, .. })| {
            let role = ["scheduler", "server", "worker"]
                .iter()
                .position(|&role| origin.role.as_deref() == Some(role));
            (role.unwrap_or(usize::MAX), origin.rank, origin.node.len(), origin.node.clone())
        });
        let mut places = vec![0; numbered.len()];
        numbered.iter().enumerate().for_each(|(place, &(old, _))| places[old] = place);
        self.files
            .iter_mut()
            .flat_map(|file| &mut file.processes)
            .for_each(|process| *process = places[*process]);
        self.processes.extend(numbered.into_iter().map(|(_, process)| process));
        for process in &mut self.processes {
            process.requests.sort_unstable_by_key(|request| (request.peer, request.id));
        }
    }
}

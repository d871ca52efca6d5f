//! A set of trace files on one clock, built from what `scan` found in each. `merge` writes it out as a
//! timeline, and `analysis` reports on it.

use std::collections::BTreeMap;

use super::activity::append;
use super::align::{self, Timebase};
use super::causal;
use super::collectives::{ReferenceWorker, clock_correction};
use super::input::{Input, OnProgress};
use super::jobs::{CurrentJob, latest_workers};
use super::names::Names;
use super::process::ProcessTrace;
use super::pytorch::ProfilerEvents;
use super::request::RequestRecord;
use super::scan::{self, FileScan};
use crate::base::{Result, ensure};
use crate::trace::{Description, Origin};

/// Perfetto takes a thread whose id is its process's for the main one.
const FIRST_TRACK: u32 = 100_001;

/// A file that has been scanned.
pub struct ScannedFile {
    pub input: Input,
    pub timebase: Timebase,
    pub tracks: scan::Tracks,
    /// Which process each of the file's own pids belongs to.
    pub processes: Vec<usize>,
    pub is_ours: bool,
    description: Option<Description>,
}

/// Some trace files, with their clocks aligned.
pub struct Recording {
    pub(super) files: Vec<ScannedFile>,
    /// The scheduler, the servers, the workers and then anything else.
    pub(crate) processes: Vec<ProcessTrace>,
    pub(crate) current: CurrentJob,
    pub(crate) keys: Vec<String>,
    /// The names of phases and collectives.
    pub(crate) span_names: Vec<String>,
    /// The time of the first event, in nanoseconds since 1970.
    pub(crate) origin: i64,
    pub(crate) warnings: Vec<String>,
}

impl Recording {
    /// Scans the files.
    pub fn load(inputs: &[Input], progress: OnProgress) -> Result<Self> {
        let mut names = Names::default();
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
        let bare = files.iter().filter(|(_, scanned)| scanned.is_bare_timeline && !scanned.cut_short);
        warnings.extend(bare.map(|(input, _)| {
            format!(
                "{} lacks its \"kvscope\" member, so its nodes are known only by their names",
                input.path.display()
            )
        }));
        warnings.extend(files.iter().filter_map(|(input, scanned)| {
            Some(format!("{}: {}", input.path.display(), scanned.repairs.warning()?))
        }));
        for (input, scanned) in &files {
            warnings.extend(scanned.losses().map(|loss| format!("{}: {loss}", input.path.display())));
        }

        let mut recording = Self {
            files: Vec::new(),
            processes: Vec::new(),
            current: CurrentJob::default(),
            keys: names.keys.into_names(),
            span_names: Vec::new(),
            origin: 0,
            warnings,
        };
        files.sort_by_key(|(_, scanned)| scanned.is_companion());
        let timebases = align::timebases(&files.iter().map(|(_, scanned)| scanned).collect::<Vec<_>>());
        let mut profiled = Vec::new();
        for ((input, scanned), timebase) in files.into_iter().zip(timebases) {
            recording.add(input, scanned, timebase, &mut profiled);
        }
        for (process, profiled) in recording.processes.iter_mut().zip(profiled) {
            profiled.add_to(&mut process.activity, &mut names.spans);
        }
        recording.span_names = names.spans.into_names();
        recording.put_in_order();
        let workers = latest_workers(&recording.processes);
        recording.align_by_collectives(&workers);
        recording.origin =
            recording.processes.iter().filter_map(|process| process.earliest).min().unwrap_or(0);
        if !causal::keep_causal(&mut recording.processes) {
            recording.warnings.push(
                "the clocks could not be aligned, so some replies seem to precede their requests".to_owned(),
            );
        }
        recording.current = CurrentJob::choose(&recording.processes, workers);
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

    /// The names of the timeline's processes. One that has replaced another is told from it, as `worker1 (2)`.
    pub fn nodes(&self) -> Vec<String> {
        let mut counts = BTreeMap::<_, u32>::new();
        let name = |ProcessTrace { origin, .. }: &ProcessTrace| {
            let count = counts.entry((origin.job.clone(), origin.node.clone())).or_default();
            *count += u32::from(origin.incarnation.is_some());
            if *count > 1 { format!("{} ({count})", origin.node) } else { origin.node.clone() }
        };
        self.processes.iter().map(name).collect()
    }

    /// The processes in one of the current job's lists.
    pub(crate) fn processes_at(&self, places: &[usize]) -> impl Iterator<Item = &ProcessTrace> {
        places.iter().map(|&at| &self.processes[at])
    }

    /// `profiled` has what PyTorch's profiler recorded of each process.
    fn add(
        &mut self,
        input: Input,
        mut scanned: FileScan,
        mut timebase: Timebase,
        profiled: &mut Vec<ProfilerEvents>,
    ) {
        let first_track =
            FIRST_TRACK + self.files.iter().map(|file| file.tracks.all.len() as u32).sum::<u32>();
        scanned.tracks.all.iter_mut().for_each(|track| track.number += first_track);
        let whole_file = (!scanned.is_merged()).then(|| {
            let origin = scanned.origin(&input, scanned.sources.first());
            let may_join = scanned.is_companion() && input.label.is_none();
            may_join
                .then(|| self.join(&origin, &mut timebase))
                .flatten()
                .unwrap_or_else(|| self.process_for(origin))
        });
        let mut processes = Vec::new();
        for mut source in std::mem::take(&mut scanned.sources) {
            let at = whole_file.unwrap_or_else(|| self.process_for(scanned.origin(&input, Some(&source))));
            let convert = |time| timebase.convert(time);
            for request in &mut source.requests {
                request.convert(convert);
                request.track += first_track;
            }
            source.activity.convert(convert);
            source.profiled.convert(convert);
            source.recoveries.convert(convert);
            let process = &mut self.processes[at];
            process.recoveries.absorb(source.recoveries);
            process.earliest = process.earliest.into_iter().chain(source.earliest.map(convert)).min();
            append(&mut process.requests, source.requests);
            process.activity.absorb(source.activity);
            process.round_trips.extend(source.round_trips);
            process.tables.absorb(source.tables);
            profiled.resize_with(self.processes.len(), ProfilerEvents::default);
            profiled[at].absorb(source.profiled);
            processes.push(at);
        }
        self.files.push(ScannedFile {
            input,
            timebase,
            is_ours: scanned.is_ours(),
            description: scanned.description,
            tracks: scanned.tracks,
            processes,
        });
    }

    /// Finds the process that a companion file is a further trace of, and puts the file on its clock.
    fn join(&mut self, companion: &Origin, timebase: &mut Timebase) -> Option<usize> {
        let is_same = |ProcessTrace { origin, .. }: &ProcessTrace| {
            let is_worker = origin.role.as_deref().is_none_or(|role| role == "worker");
            let is_same_host =
                origin.host == companion.host || origin.host.is_empty() || companion.host.is_empty();
            let is_same_rank = origin.rank.zip(companion.rank).is_none_or(|(a, b)| a == b);
            origin.pid.is_some() && origin.pid == companion.pid && is_worker && is_same_host && is_same_rank
        };
        let at = self.processes.iter().position(is_same)?;
        let file = self.files.iter().find(|file| file.processes.contains(&at))?;
        let known = &mut self.processes[at].origin;
        if !file.is_ours && known.rank.is_none() {
            return None;
        }
        if known.rank.is_none() && companion.rank.is_some() {
            *known = Origin { dropped: known.dropped, ..companion.clone() };
        }
        file.description.iter().for_each(|description| timebase.follow(&file.timebase, description));
        Some(at)
    }

    fn align_by_collectives(&mut self, workers: &[usize]) {
        let Some((&reference, others)) = workers.split_first() else { return };
        let reference = ReferenceWorker::new(&self.processes[reference]);
        let correction_of =
            |&at: &usize| Some((at, clock_correction(&self.processes[at], &reference, &self.span_names)?));
        let corrections: Vec<_> = others.iter().filter_map(correction_of).collect();
        if !corrections.is_empty() {
            workers.iter().for_each(|&at| self.processes[at].origin.clock_error_us = Some(0.0));
        }
        let mut has_warned = false;
        for (at, (correction, error_us)) in corrections {
            let process = &mut self.processes[at];
            let seconds = correction.knots[0].unsigned_abs() / 1_000_000_000;
            if seconds > 60 && !std::mem::replace(&mut has_warned, true) {
                let node = &process.origin.node;
                self.warnings.push(format!("{node} was moved by {seconds} s to match the first worker; check that both are from one run"));
            }
            process.earliest = process.earliest.map(|time| correction.apply(time));
            process.origin.clock_error_us = Some(error_us);
            process.correct(correction);
        }
    }

    /// Several captures of one node share its process. One that has replaced it has another.
    fn process_for(&mut self, origin: Origin) -> usize {
        let same = |process: &ProcessTrace| {
            let known = &process.origin;
            origin.job.is_some()
                && (&known.job, &known.node, known.incarnation)
                    == (&origin.job, &origin.node, origin.incarnation)
        };
        let Some(at) = self.processes.iter().position(same) else {
            self.processes.push(ProcessTrace { origin, ..ProcessTrace::default() });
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
        numbered.sort_by_cached_key(|(_, ProcessTrace { origin, earliest, .. })| {
            let role = ["scheduler", "server", "worker"]
                .iter()
                .position(|&role| origin.role.as_deref() == Some(role));
            (
                role.unwrap_or(usize::MAX),
                origin.rank,
                origin.node.len(),
                origin.node.clone(),
                origin.incarnation.and(*earliest),
            )
        });
        let mut places = vec![0; numbered.len()];
        numbered.iter().enumerate().for_each(|(place, &(old, _))| places[old] = place);
        self.files
            .iter_mut()
            .flat_map(|file| &mut file.processes)
            .for_each(|process| *process = places[*process]);
        self.processes.extend(numbered.into_iter().map(|(_, process)| process));
        for process in &mut self.processes {
            process.requests.sort_unstable_by_key(RequestRecord::order);
            process.activity.put_in_order();
        }
    }
}

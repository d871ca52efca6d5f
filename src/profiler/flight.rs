//! Writes a node's flight recorder out as a trace of its own.

use serde_json::json;

use super::Profiler;
use super::file::TraceFile;
use super::path::write_unused;
use crate::base::Result;
use crate::trace::flight::{Failure, Flight};
use crate::trace::{Description, FORMAT_VERSION, Origin, recorder};

impl Profiler {
    /// Writes `flight_<node>.json`, with a number if that exists. `started` is the monotonic time that the entries count from.
    pub fn write_flight(&self, flight: Option<&Flight>, started: u64, failure: Failure) -> Result<()> {
        let (origin, directory) = {
            let state = self.state.lock();
            (state.identity.origin(), state.default_directory.clone())
        };
        // Its job may well go on without it.
        let what = if origin.incarnation.is_some() { "this node has stopped" } else { "the job has failed" };
        let (now, pid) = (recorder::anchor(), std::process::id());
        let marker = |name: String, ns: u64, arguments| json!({"ph": "i", "s": "t", "cat": "flight", "name": name, "pid": pid, "tid": 1, "ts": ns / 1000, "args": arguments});
        let requests = flight.into_iter().flat_map(Flight::recent).map(|(entry, at)| {
            let (operation, key) = (entry.operation.name(), entry.key.label().text);
            let peer = entry.worker.map(|rank| format!("worker{rank}"));
            let arguments = json!({"op": operation, "key": *key, "round": entry.round, "peer": peer});
            marker(format!("{operation} {key}"), started + at.as_nanos() as u64, arguments)
        });
        let events: Vec<String> =
            [json!({"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": origin.node}})]
                .into_iter()
                .chain(requests)
                .chain([marker(
                    (if origin.incarnation.is_some() { "the node stopped" } else { "the job failed" })
                        .to_owned(),
                    now.monotonic_ns,
                    json!({"error": failure.error}),
                )])
                .map(|event| event.to_string())
                .collect();
        let stem = format!("flight_{}", origin.node);
        let description = Description {
            version: FORMAT_VERSION,
            origin: Origin { failure: Some(failure), ..origin },
            clock: vec![now.into()],
            alignment: self.round_trips.lock().fit(now.monotonic_ns, now.monotonic_ns),
            nodes: Vec::new(),
        };
        let opening = format!("{{\"traceEvents\":[\n{}", events.join(",\n"));
        write_unused(&directory, &stem, "json", |path| {
            TraceFile::create(Some(path), opening.as_bytes(), &description.ending())?;
            log::warn!("{what}; `kvscope report` can read {}", path.display());
            Ok(())
        })
    }
}

//! `kvscope profile` and `kvscope status`, which look at a running job through the library's observer.
//! `traces` merges what a profile gathers.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use clap::Args;
use kvscope::internal::{
    Environment, Input, JobStatus, NodeStatus, Observer, Table, TableKind, TableSummary, human_bytes,
    local_schedulers,
};
use kvscope::{Error, Result};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::console::{print_error, try_print, warn};
use crate::resilience_text::resilience_text;
use crate::text::{table, wrap};
use crate::traces::finish_capture;

const SHOWN_ROUNDS: usize = 10;

#[derive(Args)]
pub struct JobAddress {
    /// The job's scheduler [default: DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT, or else that of
    /// your only job on this host].
    #[arg(long, value_name = "HOST:PORT")]
    scheduler: Option<String>,
}

#[derive(Args)]
pub struct ProfileOptions {
    #[command(flatten)]
    target: JobAddress,
    /// How long to record, such as 5s or 500ms. Ctrl-C ends it early and keeps what there is.
    #[arg(long, default_value = "5s", value_parser = parse_duration)]
    duration: Duration,
    /// Where to write the timeline. A name that ends in .pftrace gives Perfetto's smaller format.
    #[arg(short, long, value_name = "FILE", default_value = "timeline.json")]
    output: PathBuf,
}

#[derive(Args)]
pub struct StatusOptions {
    #[command(flatten)]
    target: JobAddress,
    /// Keep showing the status until the job ends.
    #[arg(long)]
    watch: bool,
    /// Print JSON, one line each time.
    #[arg(long)]
    json: bool,
    /// How long to measure the rates for.
    #[arg(long, default_value = "1s", value_parser = parse_duration)]
    interval: Duration,
}

/// A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration =
        seconds.or_else(|| humantime::parse_duration(text).ok()).filter(|duration| !duration.is_zero());
    duration.ok_or_else(|| "expected a time above zero, such as 5s or 500ms".to_owned())
}

impl JobAddress {
    pub fn connect(&self) -> Result<Observer> {
        let inherited = || {
            Some(format!(
                "{}:{}",
                std::env::var("DMLC_PS_ROOT_URI").ok()?,
                std::env::var("DMLC_PS_ROOT_PORT").ok()?
            ))
        };
        match self.scheduler.clone().or_else(inherited) {
            Some(scheduler) => Observer::connect(&scheduler),
            None => only_local_job().and_then(|(scheduler, env)| Observer::connect_with(&scheduler, &env)),
        }
    }
}

fn only_local_job() -> Result<(String, Environment)> {
    let mut found = local_schedulers();
    if let Some(port) = std::env::var("DMLC_PS_ROOT_PORT").ok().filter(|port| !port.is_empty()) {
        found.retain(|scheduler, _| scheduler.ends_with(&format!(":{port}")));
    }
    let problem = match &Vec::from_iter(found.keys().map(String::as_str))[..] {
        &[scheduler] => return Ok((scheduler.to_owned(), found[scheduler].clone())),
        [] => "you have no scheduler or server on this host".to_owned(),
        several => format!("you have several jobs on this host ({})", several.join(", ")),
    };
    Err(Error::new(format!("{problem}; say which job with --scheduler HOST:PORT")))
}

pub fn profile(options: &ProfileOptions) -> Result<()> {
    let mut observer = options.target.connect()?;
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        // The first signal ends the capture, and a second ends the command.
        let registered = signal_hook::flag::register_conditional_default(signal, stop.clone());
        registered.and_then(|_| signal_hook::flag::register(signal, stop.clone())).map_err(Error::new)?;
    }
    print_error(&format!("Recording for {}...", humantime::format_duration(options.duration)));
    let gathered = observer.capture(options.duration, &stop, &options.output)?;
    gathered
        .problems
        .iter()
        .for_each(|problem| warn(format!("the trace is missing or ends early for {problem}")));
    let inputs: Vec<Input> = gathered.files.iter().map(Input::from).collect();
    finish_capture(&inputs, || gathered.keep(), &options.output)
}

pub fn status(options: &StatusOptions) -> Result<()> {
    let mut observer = options.target.connect()?;
    let clear = if options.watch && std::io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "" };
    let mut status = observer.status(options.interval)?;
    loop {
        let is_read = try_print(&if options.json {
            serde_json::to_string(&status).map_err(Error::new)? + "\n"
        } else {
            format!("{clear}{}", status_text(&status))
        })?;
        match (options.watch && is_read).then(|| observer.status(options.interval)) {
            Some(Ok(next)) => status = next,
            Some(Err(cause)) => break warn(format!("the job has ended: {cause}")),
            None => break,
        }
    }
    Ok(())
}

fn node_row(
    NodeStatus { node, address, stock, state, error, activity }: &NodeStatus,
    has_states: bool,
) -> Vec<String> {
    let figures = activity.as_ref().filter(|_| node != "scheduler").map(|activity| {
        let bytes = activity.bytes as f64 + activity.table_bytes as f64;
        let holds = if node.starts_with("server") { human_bytes(bytes) } else { String::new() };
        let [bytes_in, bytes_out] = [activity.bytes_in_per_second, activity.bytes_out_per_second]
            .map(|rate| human_bytes(rate) + "/s");
        [activity.keys.to_string(), holds, activity.requests_per_second.to_string(), bytes_in, bytes_out]
    });
    let kind = if *stock {
        "stock MXNet"
    } else if error.is_some() {
        "no answer"
    } else {
        "kvscope"
    };
    let state = has_states.then(|| state.unwrap_or_default());
    [node, address, kind]
        .into_iter()
        .chain(state)
        .map(str::to_owned)
        .chain(figures.into_iter().flatten())
        .collect()
}

fn status_text(status: &JobStatus) -> String {
    let has_states = status.resilience.is_some();
    let mut header = vec!["node", "address", "kind", "state", "keys", "holds", "requests/s", "in", "out"];
    header.retain(|&column| has_states || column != "state");
    let rows = status.nodes.iter().map(|node| node_row(node, has_states));
    let mut text = table(&Table::new(TableKind::Other, "Nodes", &header, rows));
    text.extend(status.resilience.as_ref().map(resilience_text));
    if !status.tables.is_empty() {
        let cells = |table: &TableSummary| {
            table.cells([table.created, table.evicted, table.expired].map(|ids| ids.to_string()))
        };
        let (title, rows) = ("Tables (ids since the job began)", status.tables.iter().map(cells));
        text += &table(&Table::new(TableKind::GrowingTables, title, &TableSummary::HEADER, rows));
    }
    let rounds = status.nodes.iter().flat_map(|node| {
        let open = node.activity.iter().flat_map(|activity| &activity.open_rounds);
        open.map(|open| {
            vec![open.key.clone(), node.node.clone(), open.round.to_string(), open.waiting_for.join(", ")]
        })
    });
    let count = rounds.clone().count();
    let rows = rounds.take(SHOWN_ROUNDS);
    text += &match count {
        0 => "\nNo round is open.\n".to_owned(),
        _ => {
            let title = if count > SHOWN_ROUNDS {
                format!("{SHOWN_ROUNDS} of {count} open rounds")
            } else {
                "Open rounds".to_owned()
            };
            table(&Table::new(TableKind::Other, title, &["key", "on", "round", "waiting for"], rows))
        }
    };
    if status.unregistered > 0 {
        text += &format!("The job has not begun: it is waiting for {} more nodes.\n", status.unregistered);
    } else if !status.barrier_waits_for.is_empty() {
        text += &wrap("", &format!("A barrier is waiting for {}.", status.barrier_waits_for.join(", ")));
    }
    text.extend(
        status
            .nodes
            .iter()
            .filter_map(|node| Some(format!("{} does not answer: {}\n", node.node, node.error.as_ref()?))),
    );
    text
}

//! `kvscope profile` and `kvscope status`, which look at a running job through the library's observer.
//! `traces` merges what a profile gathers.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use kvscope::internal::{
    Environment, Input, JobLocation, JobStatus, NodeStatus, Observer, Table, TableKind, human_bytes,
};
use kvscope::{Error, Result};

use crate::console::{print_error, try_print, warn};
use crate::report_text::performance_text;
use crate::resilience_text::resilience_text;
use crate::signals::stop_flag;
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
        self.find()?.connect()
    }

    pub fn find(&self) -> Result<JobLocation> {
        let env = Environment::default();
        let inherited =
            || Some(format!("{}:{}", env.text("DMLC_PS_ROOT_URI")?, env.text("DMLC_PS_ROOT_PORT")?));
        let given = self.scheduler.clone().or_else(inherited);
        given.map_or_else(only_local_job, |scheduler| Ok(JobLocation::at(scheduler)))
    }
}

fn only_local_job() -> Result<JobLocation> {
    let mut found = JobLocation::all_local();
    if let Some(port) = Environment::default().text("DMLC_PS_ROOT_PORT") {
        found.retain(|job| job.scheduler.ends_with(&format!(":{port}")));
    }
    let problem = match &Vec::from_iter(found.iter().map(|job| job.scheduler.as_str()))[..] {
        [_] => return Ok(found.remove(0)),
        [] => "you have no scheduler or server on this host".to_owned(),
        several => format!("you have several jobs on this host ({})", several.join(", ")),
    };
    Err(Error::new(format!("{problem}; say which job with --scheduler HOST:PORT")))
}

pub fn profile(options: &ProfileOptions) -> Result<()> {
    let mut observer = options.target.connect()?;
    let stop = stop_flag()?;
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
    text.extend(status.growing_tables().as_ref().map(table));
    let rounds = status.open_rounds(SHOWN_ROUNDS);
    text += &if rounds.rows.is_empty() { "\nNo round is open.\n".to_owned() } else { table(&rounds) };
    text.extend(status.wait_sentence().map(|sentence| wrap("", &sentence)));
    text.extend(status.silence_sentences().map(|sentence| sentence + "\n"));
    text.extend(status.performance.as_ref().map(performance_text));
    text
}

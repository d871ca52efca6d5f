//! `kvscope dashboard`, which serves the library's live page and metrics until it is told to stop.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use kvscope::Result;
use kvscope::internal::{ALERT_RULES, Dashboard, Source};

use crate::console::{print, print_error};
use crate::observe::{JobAddress, parse_duration};
use crate::signals::stop_flag;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    target: JobAddress,
    /// Follow the job that `kvscope record` is writing to this folder, instead of a scheduler's.
    #[arg(long, value_name = "DIR", conflicts_with = "scheduler")]
    recording: Option<PathBuf>,
    /// Where to serve. Anywhere but loopback, clients must give KVSCOPE_DASHBOARD_TOKEN, or else KVSCOPE_TOKEN.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8642")]
    listen: String,
    /// A further name by which clients reach the dashboard, such as a proxy's. It may be given several times.
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// How often to look at the job.
    #[arg(long, default_value = "1s", value_parser = parse_duration)]
    interval: Duration,
    /// Print Prometheus's alert rules for the metrics, and exit.
    #[arg(long, exclusive = true)]
    alert_rules: bool,
}

pub fn run(options: Options) -> Result<()> {
    if options.alert_rules {
        return print(ALERT_RULES);
    }
    let source = match options.recording {
        Some(folder) => Source::Recording(folder),
        None => Source::Scheduler(options.target.find()?),
    };
    let stop = stop_flag()?;
    let dashboard = Dashboard::bind(source, &options.listen, options.allow_host)?;
    print(&format!("The dashboard is at http://{}/\n", dashboard.address()?))?;
    dashboard.run(options.interval, &stop, print_error)
}

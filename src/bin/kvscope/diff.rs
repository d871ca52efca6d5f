//! `kvscope diff`: reads two runs through `traces`, prints what changed, and applies `--max-slowdown`.

use std::ffi::{OsStr, OsString};
use std::process::ExitCode;

use clap::Args;
use kvscope::internal::{Change, Diff, Input, Report};
use kvscope::{Error, Result};

use crate::console::{print, warn};
use crate::diff_text::diff_text;
use crate::gate;
use crate::traces::load_report;

#[derive(Args)]
pub struct Options {
    /// The earlier run: a timeline, a folder, or a list of traces with commas.
    before: OsString,
    /// The later run.
    after: OsString,
    /// Print JSON instead of text.
    #[arg(long)]
    json: bool,
    /// Exit with status 3 if the mean step is slower by more than this, such as 5%, and beyond noise.
    ///
    /// It is an error, with status 1, if there are too few steps to tell.
    #[arg(long, value_name = "PERCENT", allow_hyphen_values = true, value_parser = parse_percent)]
    max_slowdown: Option<f64>,
}

/// The sign is required, since 0.05 could mean either 5% or 0.05%.
fn parse_percent(text: &str) -> std::result::Result<f64, &'static str> {
    text.trim()
        .strip_suffix('%')
        .and_then(|number| number.trim_end().parse::<f64>().ok())
        .filter(|percent| percent.is_finite() && *percent >= 0.0)
        .ok_or("give a percentage of zero or more, such as 5%")
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let before = load("earlier", &options.before)?;
    let after = load("later", &options.after)?;
    let diff = Diff::new(&before, &after);
    print(&if options.json {
        serde_json::to_string_pretty(&diff).map_err(Error::new)? + "\n"
    } else {
        diff_text(&diff, [&before, &after])
    })?;
    let Some(limit) = options.max_slowdown else { return Ok(ExitCode::SUCCESS) };
    // The steps that a run made before it broke say nothing of the rest.
    match after.findings.iter().find(|finding| finding.is_fault()) {
        Some(fault) => Ok(gate::fail(&format!("--max-slowdown: the later run has a {} finding", fault.kind))),
        None => check_slowdown(&diff.step, limit),
    }
}

fn load(which: &str, argument: &OsStr) -> Result<Report> {
    Input::parse(&[argument])
        .and_then(|inputs| load_report(&inputs))
        .map_err(|error| Error::new(format!("the {which} run: {error}")))
}

fn check_slowdown(step: &Change, limit: f64) -> Result<ExitCode> {
    let Some(noise_ms) = step.noise_ms.filter(|_| step.before_ms > 0.0) else {
        return Err(Error::new("--max-slowdown: there are too few steps to tell; record a longer run"));
    };
    let percent = |ms: f64| 100.0 * ms / step.before_ms;
    let change = percent(step.change_ms);
    if percent(step.established_ms) > limit {
        return Ok(gate::fail(&format!(
            "--max-slowdown: the step is {change:.1}% slower, which is over {limit}%"
        )));
    }
    if change + percent(noise_ms) > limit {
        warn(format!(
            "--max-slowdown: passed, but a change of {change:+.1}% with noise of {:.1}% does not rule out {limit}%",
            percent(noise_ms)
        ));
    }
    Ok(ExitCode::SUCCESS)
}

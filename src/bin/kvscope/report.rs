//! `kvscope report`: reads the traces through `traces`, prints the report, and applies `--fail-on`.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Arg, Args, Command};
use kvscope::internal::{Input, KINDS, Report, Verdict};
use kvscope::{Error, Result};

use crate::console::{print, warn};
use crate::gate;
use crate::report_text::report_text;
use crate::traces::load_report;

const ANY_KIND: &str = "any";

#[derive(Args)]
pub struct Options {
    /// A timeline, or anything that `kvscope merge` takes.
    #[arg(value_name = "FILE", required = true)]
    files: Vec<OsString>,
    /// Print JSON instead of text.
    #[arg(long)]
    json: bool,
    /// Also write the report as one self-contained page.
    #[arg(long, value_name = "OUT")]
    html: Option<PathBuf>,
    /// Exit with status 3 if there is a finding of this kind. Repeat it, or list kinds with commas.
    #[arg(long, value_name = "KIND", value_delimiter = ',', value_parser = KindParser::new())]
    fail_on: Vec<String>,
}

/// Reads a kind of finding in any letter case, with hyphens for its underscores, and with spaces around it.
#[derive(Clone)]
struct KindParser(PossibleValuesParser);

impl KindParser {
    fn new() -> Self {
        Self(PossibleValuesParser::new([ANY_KIND].into_iter().chain(KINDS)))
    }
}

impl TypedValueParser for KindParser {
    type Value = String;

    fn parse_ref(
        &self,
        command: &Command,
        option: Option<&Arg>,
        text: &OsStr,
    ) -> clap::error::Result<String> {
        let kind = text.to_string_lossy().trim().to_lowercase().replace('-', "_");
        self.0.parse_ref(command, option, kind.as_ref())
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        self.0.possible_values()
    }
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let inputs = Input::parse(&options.files)?;
    let report = load_report(&inputs)?;
    if let Some(path) = &options.html {
        write_page(&report, path, &inputs)?;
    }
    print(&if options.json {
        serde_json::to_string_pretty(&report).map_err(Error::new)? + "\n"
    } else {
        report_text(&report)
    })?;
    Ok(check_findings(&report, &options.fail_on))
}

fn write_page(report: &Report, path: &Path, inputs: &[Input]) -> Result<()> {
    let is_input = path.canonicalize().is_ok_and(|page| {
        inputs.iter().any(|input| input.path().canonicalize().is_ok_and(|input| input == page))
    });
    if is_input {
        return Err(Error::new(format!("cannot write {}: it is one of the traces", path.display())));
    }
    report.write_html(path)
}

fn check_findings(report: &Report, forbidden: &[String]) -> ExitCode {
    let is_forbidden = |kind: &&str| forbidden.iter().any(|name| name == kind || name == ANY_KIND);
    let mut found: Vec<&str> =
        report.findings.iter().map(|finding| finding.kind).filter(is_forbidden).collect();
    found.sort_unstable();
    found.dedup();
    if !found.is_empty() {
        return gate::fail(&format!("--fail-on: the report found {}", found.join(", ")));
    }
    if !forbidden.is_empty() && report.verdict == Verdict::Inconclusive {
        warn("--fail-on: nothing was found, but this capture cannot rule a finding out");
    }
    ExitCode::SUCCESS
}

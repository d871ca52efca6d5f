//! `kvscope merge`, over the library's timeline. `launch` and `observe` end with the same merge, and
//! `report` and `diff` read their runs here.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use kvscope::internal::{Input, Recording, Report};
use kvscope::{Error, Result};

use crate::console::{print, warn};
use crate::report_text::report_text;
use crate::text::{printable, shell_line};

/// Work on fewer bytes than this is over before a progress bar could be read.
const LONG_WORK_BYTES: u64 = 100 << 20;

#[derive(Args)]
pub struct MergeOptions {
    /// Traces or binary captures, folders of them, or NAME=FILE to name a process. They may be gzipped.
    #[arg(value_name = "FILE", required_unless_present = "profile_path")]
    files: Vec<OsString>,
    /// More files, as NAME=FILE,NAME=FILE.
    #[arg(long = "profile_path", alias = "profile-path", value_name = "LIST")]
    profile_path: Vec<OsString>,
    /// Where to write the timeline. A name that ends in .gz is gzipped, and .pftrace gives Perfetto's
    /// smaller format.
    #[arg(
        short,
        long,
        visible_alias = "timeline_path",
        alias = "timeline-path",
        value_name = "OUT",
        default_value = "timeline.json"
    )]
    output: PathBuf,
}

/// A bar for reading the inputs this many times. It shows only on a terminal.
fn progress_bar(inputs: &[Input], passes: u64) -> ProgressBar {
    let total = passes * inputs.iter().map(Input::work).sum::<u64>();
    let style = ProgressStyle::with_template("{wide_bar} {percent}% ({eta} left)")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = if total < LONG_WORK_BYTES { ProgressBar::hidden() } else { ProgressBar::new(total) };
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

fn write_timeline(inputs: &[Input], output: &Path) -> Result<Recording> {
    let bar = progress_bar(inputs, 2);
    let mut recording = Recording::load(inputs, &|bytes| bar.inc(bytes))?;
    recording.write(output, &|bytes| bar.inc(bytes))?;
    Ok(recording)
}

fn announce_timeline(recording: &Recording, output: &Path) -> Result<()> {
    recording.warnings().iter().for_each(warn);
    let nodes = recording.nodes();
    let nodes =
        if nodes.len() > 8 { format!("{} processes", nodes.len()) } else { printable(&nodes.join(", ")) };
    print(&format!("Wrote {} ({nodes}). Open it at https://ui.perfetto.dev\n", output.display()))
}

/// Merges the traces of a capture into `output`, and prints the report if the job pushed anything.
///
/// The `inputs` lie in a temporary directory, which goes when `keep` is dropped without being called. A
/// capture cannot be made again, so that happens only once the timeline is written. Traces that are kept are
/// left as JSON where there is room for that.
pub fn finish_capture(inputs: &[Input], keep: impl FnOnce() -> PathBuf, output: &Path) -> Result<()> {
    let recording = match write_timeline(inputs, output) {
        Err(error) if !inputs.is_empty() => {
            // One that stays binary merges just as well.
            inputs.iter().for_each(|input| drop(input.convert_to_json()));
            return Err(Error::new(format!(
                "{error}; the traces are kept, and this merges them: kvscope merge {} -o {}",
                shell_line(&[unhide(&keep())]).display(),
                shell_line(&[output]).display()
            )));
        }
        written => written?,
    };
    announce_and_report(&recording, output)
}

/// The same for traces that stay where they are.
pub fn merge_and_report(inputs: &[Input], output: &Path) -> Result<()> {
    announce_and_report(&write_timeline(inputs, output)?, output)
}

fn announce_and_report(recording: &Recording, output: &Path) -> Result<()> {
    announce_timeline(recording, output)?;
    match recording.report() {
        Ok(report) => print(&format!("\n{}", report_text(&report))),
        Err(error) => print(&format!("No report: {error}.\n")),
    }
}

/// Gives a temporary directory a name that `ls` shows, if the disk allows, and returns its path.
fn unhide(directory: &Path) -> PathBuf {
    let name = directory.file_name().unwrap_or_default().to_string_lossy();
    let visible = directory.with_file_name(format!("traces-{}", name.trim_start_matches(".kvscope-")));
    std::fs::rename(directory, &visible).map_or_else(|_| directory.to_owned(), |()| visible)
}

pub fn merge(options: MergeOptions) -> Result<()> {
    let inputs = Input::parse(&[options.files, options.profile_path].concat())?;
    announce_timeline(&write_timeline(&inputs, &options.output)?, &options.output)
}

/// Reads the traces of one run and analyses them.
pub fn load_report(inputs: &[Input]) -> Result<Report> {
    let bar = progress_bar(inputs, 1);
    Recording::load(inputs, &|bytes| bar.inc(bytes))?.report()
}

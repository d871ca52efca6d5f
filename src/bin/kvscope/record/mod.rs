//! `kvscope record`: runs any PyTorch job with a recorder in each of its interpreters, and reports on it.
//!
//! `injection` gets the recorder in, `folder` is where it writes, and `traces` merges the result.

mod folder;
mod injection;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, ExitStatus};

use clap::Args;
use kvscope::internal::{Input, Recording};
use kvscope::{Error, Result};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use self::folder::RecordingFolder;
use self::injection::Injection;
use crate::console::warn;
use crate::traces::merge_and_report;

#[derive(Args)]
pub struct Options {
    /// The folder for the workers' traces and timeline.json. This host's earlier recording there is replaced.
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// The job, such as: torchrun --nproc-per-node 4 train.py
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Runs the job to its end. Its timeline is written even if it fails.
pub fn run(options: &Options) -> Result<ExitCode> {
    let folder = RecordingFolder::create(&options.output)?;
    let injection = Injection::create()?;
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]);
    injection.apply(&mut command, folder.path())?;
    let (status, was_stopped) = run_to_end(command)?;
    if !status.success() && !was_stopped && !folder.is_empty() {
        folder.note_failure(&format!("its command ended with {status}")).unwrap_or_else(warn);
    }
    let reported = report(&folder, options);
    if status.success() {
        return reported.map(|()| ExitCode::SUCCESS);
    }
    // The job's own failure matters more.
    reported.unwrap_or_else(warn);
    warn(format!("the job ended with {status}; a report judges only the steps that it completed"));
    Ok(ExitCode::from(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8))
}

fn report(folder: &RecordingFolder, options: &Options) -> Result<()> {
    if folder.is_empty() {
        return Err(Error::new(
            "nothing was recorded, because no Python process of the command ran a backward pass or a collective. \
             The recorder reaches a process through PYTHONPATH, so it misses one that is started with \
             `python -I`, `-E` or `-S`, in a container or on another host; run `kvscope record` there, or call \
             kvscope.torch.watch(DIR) in the script",
        ));
    }
    // A job that failed before it made a step must not cost a good recording.
    let earlier = folder.earlier_recordings();
    if !earlier.is_empty() && has_steps(folder) {
        earlier.iter().for_each(|path| drop(std::fs::remove_dir_all(path)));
    }
    merge_and_report(&Input::parse(&[&options.output])?, &options.output.join("timeline.json"))
}

fn has_steps(folder: &RecordingFolder) -> bool {
    Input::parse(&[folder.path()])
        .and_then(|inputs| Recording::load(&inputs, &|_| {})?.report())
        .is_ok_and(|report| report.steps > 0)
}

/// Returns the job's status, and whether it was asked to stop.
///
/// Passes on the signals that are sent to this process alone. Those of a terminal reach the job by themselves.
fn run_to_end(mut command: Command) -> Result<(ExitStatus, bool)> {
    let watched = [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];
    let watched = watched.into_iter().filter(|&signal| signal == SIGCHLD || !is_ignored(signal));
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(watched).map_err(Error::new)?;
    let mut job = command
        .spawn()
        .map_err(|cause| Error::new(format!("cannot run {}: {cause}", command.get_program().display())))?;
    let mut was_stopped = false;
    loop {
        if let Some(status) = job.try_wait().map_err(Error::new)? {
            // The merge may be long, and its traces are safe, so from here a request to stop is obeyed.
            for signal in [SIGINT, SIGTERM] {
                let always = std::sync::Arc::new(true.into());
                signal_hook::flag::register_conditional_default(signal, always).map_err(Error::new)?;
            }
            return Ok((status, was_stopped));
        }
        for caught in signals.wait().filter(|caught| caught.si_signo != SIGCHLD) {
            was_stopped |= matches!(caught.si_signo, SIGHUP | SIGINT | SIGTERM);
            let is_from_terminal = caught.si_code == libc::SI_KERNEL && caught.si_signo != SIGHUP;
            if let Some(signal) = Signal::from_named_raw(caught.si_signo).filter(|_| !is_from_terminal) {
                kill_process(Pid::from_child(&job), signal).ok();
            }
        }
    }
}

/// Whether this process was started with the signal ignored, as `nohup` does. The job inherits that unless it is caught.
fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

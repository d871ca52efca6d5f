//! The `kvscope` command. It reads the arguments, calls `launch`, `observe`, `traces` or the library, and
//! reports the error.

// `eprintln!` and `println!` panic if the reader has gone.
#![deny(clippy::print_stderr, clippy::print_stdout)]

mod console;
mod dashboard;
mod diff;
mod diff_text;
mod drain;
mod gate;
mod launch;
mod limits;
mod observe;
mod preemption;
mod record;
mod report;
mod report_text;
mod resilience_text;
mod signals;
mod text;
mod traces;

use std::process::ExitCode;

use clap::Parser;
use kvscope::internal::Environment;

/// A parameter server that explains its own speed.
#[derive(Parser)]
#[command(name = "kvscope", version)]
enum Cli {
    /// Run the scheduler or a server, as the DMLC_* environment variables say.
    ///
    /// It needs DMLC_ROLE (scheduler or server), DMLC_NUM_WORKER, DMLC_NUM_SERVER,
    /// DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT, and exits when its job ends. With KVSCOPE_GRACE_PERIOD
    /// it serves for that many seconds after SIGTERM, so that the workers can save.
    Serve {
        /// Fail unless KVSCOPE_TLS is on. A release without TLS ignores that variable, but refuses this flag.
        #[arg(long, hide = true)]
        require_tls: bool,
    },
    /// Run a job: a scheduler, the servers, and COMMAND as each worker.
    ///
    /// The job runs on this machine's loopback, or on a cluster through ssh, mpirun, srun or kubectl. Output is
    /// labelled by node. The exit status is that of the first node to fail, and no process is left behind.
    Launch(Box<launch::Options>),
    /// Run one node for a launcher on another host.
    #[command(hide = true)]
    Agent,
    /// Run any PyTorch job unmodified, record its steps, and say why they are slow.
    ///
    /// The job needs no kvscope store, and its interpreter no kvscope package. On several hosts, run it on each,
    /// and give all their folders to `kvscope report`. The exit status is the job's.
    Record(record::Options),
    /// Record every node of a running job for a while, and write one timeline.
    Profile(observe::ProfileOptions),
    /// Show a running job's nodes, their load, and who each open round is waiting for.
    Status(observe::StatusOptions),
    /// Serve a live page and Prometheus's metrics for a running job.
    ///
    /// It waits for the job if that has not begun, and goes on serving when it has ended.
    Dashboard(dashboard::Options),
    /// Move a server's shards to the others while the job runs, and wait until it has left.
    ///
    /// The job must have KVSCOPE_REPLICAS or KVSCOPE_MIN_WORKERS.
    Drain(drain::Options),
    /// Merge traces from kvscope, MXNet or PyTorch into one timeline, with their clocks aligned.
    Merge(traces::MergeOptions),
    /// Say where a step's time goes, and which worker, link, server or key makes it slow.
    Report(report::Options),
    /// Say what changed between two runs, by phase, node and key, and whether it is more than noise.
    Diff(diff::Options),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    limits::catch_file_size_signal();
    // These have a connection to every node, and no child to inherit the limit.
    if matches!(cli, Cli::Serve { .. } | Cli::Profile(_) | Cli::Status(_) | Cli::Dashboard(_)) {
        limits::allow_open_files(u64::MAX);
    }
    let outcome = match cli {
        Cli::Serve { require_tls } => serve(require_tls),
        Cli::Launch(options) => return launch::run(&options).unwrap_or_else(fail),
        Cli::Record(options) => return record::run(&options).unwrap_or_else(fail),
        Cli::Agent => launch::run_agent(),
        Cli::Profile(options) => observe::profile(&options),
        Cli::Status(options) => observe::status(&options),
        Cli::Dashboard(options) => dashboard::run(options),
        Cli::Drain(options) => drain::run(&options),
        Cli::Merge(options) => traces::merge(options),
        Cli::Report(options) => return report::run(&options).unwrap_or_else(fail),
        Cli::Diff(options) => return diff::run(&options).unwrap_or_else(fail),
    };
    outcome.map_or_else(fail, |()| ExitCode::SUCCESS)
}

fn serve(require_tls: bool) -> kvscope::Result<()> {
    if require_tls && !Environment::default().flag("KVSCOPE_TLS")? {
        return Err(kvscope::Error::new("the job was launched with TLS, but KVSCOPE_TLS is not set here"));
    }
    preemption::outlast_signals()?;
    kvscope::serve()
}

fn fail(error: kvscope::Error) -> ExitCode {
    console::warn(error);
    ExitCode::FAILURE
}

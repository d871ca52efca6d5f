//! `kvscope launch`: a whole job, on this machine or on a cluster.
//!
//! `options` gives a `job`, whose nodes are started here or by `remote`. The `supervisor` waits for them,
//! and asks `replacement` what to do about one that is lost.
//! On `kubernetes` the cluster does all that.
//! This file restarts a failed job, and hands its traces to the merge.

mod address;
mod agent;
mod condition;
mod exit;
mod hostfile;
mod job;
mod kubernetes;
mod login;
mod node;
mod options;
mod ports;
mod process;
mod remote;
mod replacement;
mod supervisor;
mod tls;
mod torch;
mod variables;

use std::net::Ipv4Addr;
use std::path::Path;
use std::process::ExitCode;

use kvscope::internal::Input;
use kvscope::{Error, Result};
use tempfile::TempDir;

pub use self::agent::run_agent;
use self::job::{JobSpec, NodeName};
use self::kubernetes::KubernetesLauncher;
use self::node::SupervisedNode;
pub use self::options::Options;
use self::remote::RemoteLauncher;
use self::supervisor::{JobOutcome, Supervisor};
use self::torch::TorchRank;
use crate::console::warn;
use crate::limits;
use crate::signals::Signals;
use crate::traces::finish_capture;

/// Runs the job to its end. Its profile is written even if it fails.
pub fn run(options: &Options) -> Result<ExitCode> {
    let job = options.job()?;
    limits::allow_open_files(job.open_files());
    if let Some(kubernetes) = options.kubernetes()? {
        let launcher = KubernetesLauncher::new(kubernetes)?;
        return match kubernetes.dry_run {
            true => launcher.print_manifests(&job).map(|()| ExitCode::SUCCESS),
            false => run_job(options, job, |job, signals| launcher.run(job, signals)),
        };
    }
    let cluster = options.cluster()?;
    cluster.as_ref().map_or(Ok(()), RemoteLauncher::copy_directory)?;
    let run_job = |traces| {
        run_job(options, job, |job, signals| match &cluster {
            Some(cluster) => cluster.run(job, traces, signals),
            None => run_locally(job, traces, signals),
        })
    };
    let Some(timeline) = options.timeline() else { return run_job(None) };
    let directory =
        timeline.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let made = std::fs::create_dir_all(directory)
        .and_then(|()| TempDir::with_prefix_in(".kvscope-", directory.canonicalize()?));
    let traces =
        made.map_err(|cause| Error::new(format!("cannot write to {}: {cause}", directory.display())))?;
    let status = run_job(Some(traces.path()));
    let profiled = match Input::parse(&[traces.path()]) {
        Ok(inputs) => finish_capture(&inputs, || traces.keep(), &timeline),
        Err(_) if status.is_err() => Ok(()),
        Err(_) => Err(Error::new("there is no profile, because no node joined the job")),
    };
    if matches!(status, Ok(ExitCode::SUCCESS)) {
        return profiled.and(status);
    }
    // The job's own failure matters more.
    profiled.unwrap_or_else(warn);
    status
}

/// Runs the job until it succeeds or has no restarts left.
fn run_job(
    options: &Options,
    mut job: JobSpec,
    run_once: impl Fn(&JobSpec, &Signals) -> Result<JobOutcome>,
) -> Result<ExitCode> {
    let signals = Signals::watch()?;
    loop {
        match run_once(&job, &signals)? {
            JobOutcome::Failed(_) if job.restart < options.restarts => job.restart += 1,
            JobOutcome::Failed(status) => return Ok(ExitCode::from(status)),
            JobOutcome::Interrupted(signal) => return Ok(ExitCode::from(128 + signal as u8)),
            JobOutcome::Succeeded => return Ok(ExitCode::SUCCESS),
        }
        warn(format!("restarting the job ({} of {})", job.restart, options.restarts));
    }
}

fn run_locally(job: &JobSpec, traces: Option<&Path>, signals: &Signals) -> Result<JobOutcome> {
    let nodes: Vec<NodeName> = job.nodes().collect();
    let ports = ports::reserve(Ipv4Addr::LOCALHOST.into(), nodes.len())?;
    let scheduler = job.scheduler_at(&ports[0]);
    let master = ports::reserve(Ipv4Addr::LOCALHOST.into(), 1)?.remove(0);
    let torch_ranks = TorchRank::on_hosts(master.address, &vec!["localhost"; job.workers.into()]);
    let mut supervisor = Supervisor::new(job, signals);
    for (node, reservation) in nodes.into_iter().zip(&ports) {
        let mut command = job.command(node, scheduler, traces)?;
        command.env("DMLC_NODE_HOST", "127.0.0.1").env("PORT", reservation.address.port().to_string());
        if let (NodeName::Worker(rank), true) = (node, job.sets_torch_variables) {
            torch_ranks[usize::from(rank)].apply(&mut command);
        }
        supervisor.add(SupervisedNode::local(node, command)?);
    }
    Ok(supervisor.wait(scheduler))
}

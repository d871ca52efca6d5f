//! Has mpirun or srun be the `spawner`, with the agents as its tasks.
//!
//! Workers and servers are separate runs where that is possible. The workers' world is then theirs alone,
//! with the ranks and the size that the store has, and the servers take none of their slots.

use std::io::Write;
use std::ops::Range;
use std::process::{Command, Stdio};

use kvscope::{Error, Result};
use tempfile::NamedTempFile;

use crate::launch::agent::channel::BOOTSTRAP_VARIABLE;
use crate::launch::hostfile::{HostEntry, in_worker_order};
use crate::launch::job::JobSpec;

/// A command that lacks only the program to run, and the tasks that it runs.
pub type TaskRun = (Command, Range<usize>);

fn task_ranges(job: &JobSpec) -> [Range<usize>; 2] {
    let workers = usize::from(job.workers);
    [0..workers, workers..workers + usize::from(job.servers)]
}

/// The runs of mpirun. `files` must outlive them.
pub fn mpirun(hosts: &[HostEntry], job: &JobSpec, files: &mut Vec<NamedTempFile>) -> Result<Vec<TaskRun>> {
    let mut run = |tasks: Range<usize>, hosts: Vec<&HostEntry>, mapping: &[&str]| {
        let mut command = Command::new("mpirun");
        // Each run would otherwise bind its first task to the same core.
        command.args([
            "-n",
            &tasks.len().to_string(),
            "--oversubscribe",
            "--bind-to",
            "none",
            "-x",
            BOOTSTRAP_VARIABLE,
        ]);
        command.args(job.resilience.map(|_| "--enable-recovery"));
        if !hosts.is_empty() {
            let file = write_hostfile(&hosts)
                .map_err(|cause| Error::new(format!("cannot write a host file for mpirun: {cause}")))?;
            command.arg("--hostfile").arg(file.path());
            files.push(file);
        }
        // In a Slurm allocation each mpirun is a step, and the second would wait for the first to end.
        command.args(mapping).env("SLURM_OVERLAP", "1");
        Ok((command, tasks))
    };
    let [workers, servers] = task_ranges(job);
    Ok(vec![
        run(workers, in_worker_order(hosts, job.servers).collect(), &[])?,
        run(servers, hosts.iter().collect(), &["--map-by", "node"])?,
    ])
}

/// Open MPI reads only its own spelling.
fn write_hostfile(hosts: &[&HostEntry]) -> std::io::Result<NamedTempFile> {
    let mut file = NamedTempFile::with_prefix("kvscope-hosts-")?;
    for host in hosts {
        let port = host.port.map(|port| format!(" port={port}")).unwrap_or_default();
        writeln!(file, "{}{} slots={}{port}", host.user_prefix(), host.name, host.slots)?;
    }
    Ok(file)
}

/// The runs of srun. Outside an allocation there is one, since a second might wait for the first to end.
pub fn srun(hosts: &[HostEntry], job: &JobSpec) -> Vec<TaskRun> {
    let allocated = std::env::var("SLURM_JOB_NUM_NODES").ok().and_then(|count| count.parse().ok());
    let run = |tasks: Range<usize>, options: &[&str]| {
        let mut command = Command::new("srun");
        command.arg(format!("--ntasks={}", tasks.len())).arg("--export=ALL");
        match job.resilience {
            Some(_) => command.args(["--kill-on-bad-exit=0", "--no-kill"]),
            None => command.arg("--kill-on-bad-exit=1"),
        };
        // Slurm wants a task on every node that it is asked for.
        let names: Vec<&str> = hosts.iter().take(tasks.len()).map(|host| host.name.as_str()).collect();
        let nodes = if names.is_empty() { allocated } else { Some(names.len()) };
        command.args(nodes.map(|nodes| format!("--nodes={}", tasks.len().min(nodes))));
        command.args((!names.is_empty()).then(|| format!("--nodelist={}", names.join(",")))).args(options);
        (command, tasks)
    };
    let [workers, servers] = task_ranges(job);
    if allocated.is_none() {
        return vec![run(workers.start..servers.end, &["--job-name=kvscope", "--distribution=cyclic"])];
    }
    let mut servers =
        run(servers, &["--job-name=servers", "--overlap", "--overcommit", "--distribution=cyclic"]);
    // This is the workers' count, which would pack the servers on the first nodes or leave them no room.
    servers.0.env_remove("SLURM_NTASKS_PER_NODE");
    vec![run(workers, &["--job-name=workers", "--overlap"]), servers]
}

/// The addresses of Slurm's nodes. If there is no answer, srun will say why.
pub fn slurm_nodes() -> Vec<String> {
    let listing =
        Command::new("sinfo").args(["--noheader", "--Node", "--format=%o"]).stderr(Stdio::null()).output();
    let listing = listing.map(|listing| listing.stdout).unwrap_or_default();
    String::from_utf8_lossy(&listing).split_whitespace().map(str::to_owned).collect()
}

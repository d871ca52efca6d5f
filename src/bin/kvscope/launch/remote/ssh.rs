//! Places nodes on the hosts of a host file, with one ssh as the `spawner` of each.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::slice;

use kvscope::{Error, Result};

use super::spawner::{Spawner, agent_command};
use crate::launch::hostfile::{HostEntry, HostFile, in_worker_order};
use crate::launch::job::JobSpec;
use crate::launch::process;
use crate::signals::{self, STOPS, WARNINGS};
use crate::text::shell_line;

/// By default an sshd begins to drop connections once ten are logging in.
const LOGINS_AT_ONCE: usize = 8;
/// Nobody could answer a prompt. A shared connection that began here would be killed with the job.
const OPTIONS: [&str; 5] =
    ["-T", "-oBatchMode=yes", "-oControlMaster=no", "-oServerAliveInterval=15", "-oConnectTimeout=30"];

fn options(host: &HostEntry) -> Vec<String> {
    OPTIONS.map(str::to_owned).into_iter().chain(host.port.map(|port| format!("-p{port}"))).collect()
}

/// The host of each task.
pub fn place<'a>(hosts: &'a [HostEntry], job: &JobSpec) -> Vec<&'a HostEntry> {
    let slots =
        in_worker_order(hosts, job.servers).flat_map(|host| std::iter::repeat_n(host, host.slots.into()));
    slots.cycle().take(job.workers.into()).chain(hosts.iter().cycle().take(job.servers.into())).collect()
}

/// The ssh that runs an agent on this host. `programs` are the places where kvscope may be.
pub fn command(host: &HostEntry, programs: &[OsString]) -> Command {
    let mut command = Command::new("ssh");
    command
        .args(options(host))
        .arg(host.user_prefix() + &host.name)
        .arg(shell_line(&agent_command(programs)));
    // A signal to every process of the job would otherwise end the node with its connection.
    signals::ignore_in(&mut command, [&STOPS[..], &WARNINGS].concat());
    command
}

/// The spawners for tasks on these hosts, in groups that may start together.
pub fn batches(file: &HostFile, places: &[&HostEntry], programs: &[OsString]) -> Vec<Vec<Spawner>> {
    let mut batches = Vec::new();
    for (task, host) in places.iter().enumerate() {
        let batch = places[..task].iter().filter(|other| other.name == host.name).count() / LOGINS_AT_ONCE;
        batches.resize_with(batches.len().max(batch + 1), Vec::new);
        batches[batch].push(Spawner {
            name: format!("ssh {}", host.name),
            command: command(host, programs),
            tasks: task..task + 1,
            is_tolerant: false,
            hint: file.hint(slice::from_ref(host)),
        });
    }
    batches
}

/// A remote path as ssh and rsync take it. Both start in the home directory.
pub fn from_home(path: &Path) -> OsString {
    Path::new(".").join(path.strip_prefix("~").unwrap_or(path)).into()
}

/// Copies the working directory's contents to `destination` on each host. The hosts take turns, since
/// they may share that directory.
pub fn copy_directory(file: &HostFile, destination: &Path) -> Result<()> {
    let destination = from_home(destination);
    let mut remote_rsync = shell_line(&["mkdir".as_ref(), "-p".as_ref(), destination.as_os_str()]);
    remote_rsync.push(" && rsync");
    for host in &file.hosts {
        let name = if host.name.contains(':') { format!("[{}]", host.name) } else { host.name.clone() };
        let mut target = OsString::from(format!("{}{name}:", host.user_prefix()));
        target.push(&destination);
        let mut rsync = Command::new("rsync");
        rsync
            .args(["--archive", "--compress", "--protect-args", "--rsh"])
            .arg(format!("ssh {}", options(host).join(" ")))
            .args(["--rsync-path".as_ref(), remote_rsync.as_os_str(), "./".as_ref(), &target]);
        let status = process::run_to_end("rsync", rsync)?;
        if !status.success() {
            return Err(Error::new(format!(
                "rsync could not copy this directory to {} ({status}){}",
                target.display(),
                file.hint(slice::from_ref(host))
            )));
        }
    }
    Ok(())
}

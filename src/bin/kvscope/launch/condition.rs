//! What `/proc` shows of a node's processes. The `supervisor` asks, here or through an `agent`, when an
//! exit status is not enough to tell whether a node is worth waiting for.

use std::collections::HashSet;
use std::fs;

use rustix::process::{Pid, getpgid, getpid};

#[derive(Clone, Copy, prost::Message)]
pub struct Condition {
    /// One of the node's processes has a connection to the scheduler.
    #[prost(bool, tag = "1")]
    pub is_connected: bool,
    /// One of them has been stopped by a signal.
    #[prost(bool, tag = "2")]
    pub is_frozen: bool,
    /// None is left. A wrapper script may die of a signal long before the program that it runs.
    #[prost(bool, tag = "3")]
    pub is_gone: bool,
}

/// Finds a node's processes, for as long as their `ProcessGroup` exists.
#[derive(Clone, Copy)]
pub struct ProcessTree {
    pub leader: Pid,
    /// It is in the node's group, but is not the node's.
    pub guard: Option<Pid>,
}

impl ProcessTree {
    pub fn condition(self, scheduler_port: u16) -> Condition {
        // Those whose parents have died are our children.
        let mut processes = children(getpid());
        processes.retain(|&pid| getpgid(Some(pid)) == Ok(self.leader) && Some(pid) != self.guard);
        let mut visited = 0;
        while let Some(&pid) = processes.get(visited) {
            processes.extend(children(pid));
            visited += 1;
        }
        let states: Vec<char> = processes.iter().copied().filter_map(state).collect();
        let connections = sockets_connected_to(scheduler_port);
        Condition {
            is_connected: processes
                .iter()
                .flat_map(|&pid| open_files(pid))
                .any(|file| connections.contains(&file)),
            is_frozen: states.contains(&'T'),
            is_gone: states.iter().all(|&state| state == 'Z'),
        }
    }
}

pub fn children(parent: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists: String =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
}

/// The letter that `ps` shows. It follows the program's name, which may hold anything.
fn state(pid: Pid) -> Option<char> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.chars().next()
}

fn open_files(pid: Pid) -> impl Iterator<Item = String> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    descriptors.filter_map(|descriptor| Some(fs::read_link(descriptor.path()).ok()?.to_str()?.to_owned()))
}

/// This host's established connections to a port, named as in [`open_files`].
fn sockets_connected_to(port: u16) -> HashSet<String> {
    const ESTABLISHED: &str = "01";
    let peer_ending = format!(":{port:04X}");
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(|path| fs::read_to_string(path).unwrap_or_default());
    let socket = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, _, peer, ESTABLISHED, _, _, _, _, _, inode, ..] if peer.ends_with(&peer_ending) => {
            Some(format!("socket:[{inode}]"))
        }
        _ => None,
    };
    tables.iter().flat_map(|table| table.lines()).filter_map(socket).collect()
}

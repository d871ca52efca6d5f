//! How many threads a server has besides its event loop, on a host with some number of cores.

use crate::cluster::Member;

/// More compute threads than this would only wait for memory.
const MOST_FOR_SUMS: usize = 8;
const MOST_FOR_SOCKETS: usize = 4;
const CORES_PER_IO_THREAD: usize = 4;

/// The servers on one host share its cores.
fn own_cores(member: &Member, cores: usize) -> usize {
    cores / member.count_on_own_host().max(1)
}

/// Sockets keep two of a server's cores busy, and shared memory none.
pub fn for_sums(member: &Member, cores: usize) -> usize {
    let own = own_cores(member, cores);
    let usual = if member.shares_memory_with_all_workers() && own > 1 { own } else { own.saturating_sub(2) };
    member.settings().server_threads.unwrap_or(usual.min(MOST_FOR_SUMS))
}

/// Workers wait for their lookups, and so leave the cores free.
pub fn for_tables(member: &Member, cores: usize) -> usize {
    member.settings().server_threads.unwrap_or(own_cores(member, cores).min(MOST_FOR_SUMS)).max(1)
}

pub fn for_sockets(member: &Member, cores: usize) -> usize {
    let usual = own_cores(member, cores) / CORES_PER_IO_THREAD;
    member.settings().io_threads.unwrap_or(usual.min(MOST_FOR_SOCKETS))
}

//! Finds the jobs that have a scheduler or a server on this host, for a `job` that nobody has named.
//!
//! It reads the environments of this user's processes. So nothing is left behind by a job that is killed, and
//! another user cannot pose as one.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Each job's scheduler, as `HOST:PORT`. Only nodes in this network namespace count.
pub fn local_schedulers() -> BTreeSet<String> {
    let user = rustix::process::geteuid().as_raw();
    let network = fs::read_link("/proc/self/ns/net").ok();
    let is_ours = |process: &Path| {
        fs::metadata(process).is_ok_and(|metadata| metadata.uid() == user)
            && fs::read_link(process.join("ns/net")).ok() == network
    };
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.path());
    processes
        .filter(|process| is_ours(process))
        .filter_map(|process| scheduler_of(&fs::read(process.join("environ")).ok()?))
        .collect()
}

/// The scheduler that a process with this environment belongs to, if it is a server or the scheduler itself.
fn scheduler_of(environment: &[u8]) -> Option<String> {
    let value = |name: &str| {
        let mut entries = environment.split(|&byte| byte == 0).filter_map(|entry| str::from_utf8(entry).ok());
        entries.find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    };
    matches!(value("DMLC_ROLE")?, "scheduler" | "server").then_some(())?;
    Some(format!("{}:{}", value("DMLC_PS_ROOT_URI")?, value("DMLC_PS_ROOT_PORT")?))
}

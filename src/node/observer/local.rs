//! Finds the jobs that have a scheduler or a server on this host, for a `job` that nobody has named.
//!
//! It reads the environments of this user's processes. So nothing is left behind by a job that is killed, and
//! another user cannot pose as one.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::base::settings::{Environment, TLS_FILES, parse_bool};

/// Each job's scheduler, as `HOST:PORT`, and what to reach it with: the job's own keys if it uses TLS, since
/// the launcher may have made them. Only nodes in this network namespace count.
pub fn local_schedulers() -> BTreeMap<String, Environment> {
    let user = rustix::process::geteuid().as_raw();
    let network = fs::read_link("/proc/self/ns/net").ok();
    let is_ours = |process: &Path| {
        fs::metadata(process).is_ok_and(|metadata| metadata.uid() == user)
            && fs::read_link(process.join("ns/net")).ok() == network
    };
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.path());
    processes.filter(|process| is_ours(process)).filter_map(|process| job_of(&process)).collect()
}

/// The job that a process belongs to, if it is a server or the scheduler itself.
fn job_of(process: &Path) -> Option<(String, Environment)> {
    let environment = fs::read(process.join("environ")).ok()?;
    let value = |name: &str| {
        let mut entries = environment.split(|&byte| byte == 0).filter_map(|entry| str::from_utf8(entry).ok());
        entries
            .find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
            .filter(|value| !value.is_empty())
    };
    matches!(value("DMLC_ROLE")?, "scheduler" | "server").then_some(())?;
    let mut env = Environment::default();
    if value("KVSCOPE_TLS").and_then(parse_bool) == Some(true) {
        env.set("KVSCOPE_TLS", "1");
        env.set("KVSCOPE_TOKEN", value("KVSCOPE_TOKEN").unwrap_or_default());
        let directory = std::fs::read_link(process.join("cwd")).unwrap_or_default();
        for name in TLS_FILES {
            let path = value(name).map(|path| directory.join(path)).unwrap_or_default();
            env.set(name, &path.to_string_lossy());
        }
    }
    Some((format!("{}:{}", value("DMLC_PS_ROOT_URI")?, value("DMLC_PS_ROOT_PORT")?), env))
}

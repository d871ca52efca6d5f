//! Where a `job` is. One that nobody has named is found by its scheduler or a server on this host.
//!
//! That search reads the environments of this user's processes. So nothing is left behind by a job that is killed, and
//! another user cannot pose as one.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::job::Observer;
use crate::base::Result;
use crate::base::settings::{Environment, TLS_FILES, parse_bool};

/// Where a job's scheduler is, and how to reach it.
#[derive(Clone)]
pub struct JobLocation {
    /// `HOST:PORT`
    pub scheduler: String,
    is_local: bool,
}

impl JobLocation {
    /// A job that is reached with this process's token and TLS settings.
    pub fn at(scheduler: String) -> Self {
        Self { scheduler, is_local: false }
    }

    /// This user's jobs on this host. One that uses TLS is reached with its own keys, since the launcher may have
    /// made them.
    pub fn all_local() -> Vec<Self> {
        local_jobs().into_keys().map(|scheduler| Self { scheduler, is_local: true }).collect()
    }

    /// The settings that hold the token of the job that is there now.
    pub fn environment(&self) -> Environment {
        self.is_local.then(|| local_jobs().remove(&self.scheduler)).flatten().unwrap_or_default()
    }

    /// Connects to its scheduler.
    pub fn connect(&self) -> Result<Observer> {
        Observer::connect(&self.scheduler, &self.environment())
    }
}

/// By their schedulers. Only nodes in this network namespace count.
fn local_jobs() -> BTreeMap<String, Environment> {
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

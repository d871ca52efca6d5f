//! Runs a whole job on Kubernetes, its scheduler included. There are no agents: the cluster starts and replaces
//! the nodes, and the launcher only watches.
//!
//! This file has `kubectl` create the `manifests`, lets the `monitor` follow the job, and deletes it.

mod kubectl;
mod logs;
mod manifests;
mod monitor;
mod options;
mod pod;
mod progress;
mod watch;

use std::cell::OnceCell;
use std::time::Duration;

use kvscope::{Error, Result};

use self::kubectl::Kubectl;
use self::manifests::{Manifests, RUN_LABEL, list};
use self::monitor::Monitor;
pub use self::options::KubernetesOptions;
use super::job::{JobSpec, NodeName};
use super::supervisor::{GRACE, JobOutcome};
use super::tls::random_secret;
use super::variables;
use crate::console::{print, warn};
use crate::signals::{STOPS, Signals};
use crate::text::shell_line;

const ALL_KINDS: &str = "jobs,pods,services,secrets";
/// A pod on a lost machine would be waited for for ever.
const DELETE_TIMEOUT: &str = "--timeout=30s";

pub struct KubernetesLauncher<'a> {
    options: &'a KubernetesOptions,
    name: String,
    spare_token: String,
    /// Where the first attempt ran.
    kubectl: OnceCell<Kubectl>,
}

/// Up to 64 random hexadecimal digits.
fn random_text(length: usize) -> Result<String> {
    Ok(random_secret()?[..length].to_owned())
}

impl<'a> KubernetesLauncher<'a> {
    pub fn new(options: &'a KubernetesOptions) -> Result<Self> {
        if options.image.is_none() {
            return Err(Error::new("--launcher kubernetes needs an image: --image IMAGE"));
        }
        Ok(Self {
            options,
            name: options.name.clone().unwrap_or(format!("kvscope-{}", random_text(8)?)),
            spare_token: random_secret()?,
            kubectl: OnceCell::new(),
        })
    }

    fn manifests<'b>(&'b self, job: &'b JobSpec, run: Option<&'b str>) -> Manifests<'b> {
        Manifests { options: self.options, job, name: &self.name, spare_token: &self.spare_token, run }
    }

    pub fn print_manifests(&self, job: &JobSpec) -> Result<()> {
        let manifests = self.manifests(job, None);
        print(&list(&[manifests.service_and_secret()?.to_vec(), manifests.jobs()?].concat()))
    }

    /// Runs the job once, and leaves nothing of it.
    pub fn run(&self, job: &JobSpec, signals: &Signals) -> Result<JobOutcome> {
        let start_timeout = start_timeout(job)?;
        let run = random_text(16)?;
        let manifests = self.manifests(job, Some(&run));
        // The Jobs wait for the others, so that no pod starts with another job's Secret.
        let batches = [list(&manifests.service_and_secret()?), list(&manifests.jobs()?)];
        let current = Kubectl::new(self.options.context.as_deref(), self.options.namespace.as_deref())?;
        let kubectl = self.kubectl.get_or_init(|| current);
        let selector = format!("--selector={RUN_LABEL}={run}");
        let check = ["get", ALL_KINDS, &selector, "--output=name"];
        kubectl.run("use the cluster", &check, String::new(), signals)?;
        if let Some(signal) =
            std::iter::from_fn(|| signals.next(Duration::ZERO)).find(|signal| STOPS.contains(signal))
        {
            return Ok(JobOutcome::Interrupted(signal));
        }

        let create = |batch| kubectl.run("create the job", &["create", "--filename=-"], batch, signals);
        let outcome = batches.into_iter().try_for_each(create).map(|()| {
            warn(format!("created the job {}", self.name));
            Monitor::new(job, &self.name, kubectl, &selector, signals).wait(start_timeout)
        });
        if let Err(cause) = delete(kubectl, &selector, signals) {
            let mut words = vec!["delete", ALL_KINDS, &selector];
            words.extend(kubectl.target.iter().map(String::as_str));
            warn(cause);
            warn(format!(
                "some of the job may be left; to delete it: kubectl {}",
                shell_line(&words).display()
            ));
        }
        outcome
    }
}

/// Deletes a job's objects, and waits until its pods have gone.
fn delete(kubectl: &Kubectl, selector: &str, signals: &Signals) -> Result<()> {
    let objects = ["delete", "jobs,services,secrets", selector, "--wait=false"];
    kubectl.run("delete the job", &objects, String::new(), signals)?;
    // The scheduler and the servers would take their whole grace period.
    let grace_period = format!("--grace-period={}", GRACE.as_secs());
    let pods = ["delete", "pods", selector, &grace_period, DELETE_TIMEOUT];
    kubectl.run("delete the job's pods", &pods, String::new(), signals)
}

/// The scheduler's pod gets as long to start as the scheduler would give the others.
fn start_timeout(job: &JobSpec) -> Result<Duration> {
    let env = variables::environment(&job.given_variables(NodeName::Scheduler));
    Ok(env.connect_timeout()?.unwrap_or(Duration::MAX))
}

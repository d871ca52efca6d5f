//! Follows a job that Kubernetes runs, as the `supervisor` does one of processes. It hands what the `watch`
//! finds to `progress` and `logs`, and decides how long to wait for each stage of the job's end.

use std::time::{Duration, Instant};

use signal_hook::consts::{SIGCHLD, SIGINT};
use signal_hook::low_level::signal_name;

use super::kubectl::Kubectl;
use super::logs::Logs;
use super::manifests::ROLE_LABEL;
use super::pod::Pod;
use super::progress::Progress;
use super::watch::{Inquiry, PodWatch};
use crate::console::warn;
use crate::launch::job::JobSpec;
use crate::launch::supervisor::{JobOutcome, SHUTDOWN_TIMEOUT, UNENDED_JOB, list_losses};
use crate::signals::{Signals, WARNINGS};

const POLL_PERIOD: Duration = Duration::from_millis(50);
/// How long the other nodes get to report a failure. A kubelet takes some seconds to tell of an exit.
const REPORT_TIME: Duration = Duration::from_secs(5);
/// How long the ended pods' logs may take to arrive.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Monitor<'a> {
    job: &'a JobSpec,
    kubectl: &'a Kubectl,
    selector: &'a str,
    signals: &'a Signals,
    watch: PodWatch<'a>,
    inquiry: Inquiry<'a>,
    logs: Logs<'a>,
    progress: Progress<'a>,
    /// The first request to stop.
    interruption: Option<i32>,
    /// Whether a Ctrl-C has followed it.
    is_hurried: bool,
}

impl<'a> Monitor<'a> {
    pub fn new(
        job: &'a JobSpec,
        name: &'a str,
        kubectl: &'a Kubectl,
        selector: &'a str,
        signals: &'a Signals,
    ) -> Self {
        Self {
            job,
            kubectl,
            selector,
            signals,
            watch: PodWatch::new(kubectl, selector),
            inquiry: Inquiry::new(kubectl, selector),
            logs: Logs::new(kubectl),
            progress: Progress::new(job, name),
            interruption: None,
            is_hurried: false,
        }
    }

    /// Waits for the job to end. Its scheduler's pod has `start_timeout` to start.
    pub fn wait(mut self, start_timeout: Duration) -> JobOutcome {
        self.wait_for_verdict(start_timeout);
        self.progress.is_stopping = true;
        let failure = self.progress.failure();
        let unstarted = self.progress.unstarted();
        if self.interruption.is_some() {
            self.let_workers_save();
        } else if failure.is_none() && !self.progress.is_approved() && self.progress.losses.is_empty() {
            warn(UNENDED_JOB);
        }
        let earlier = self.interruption;
        self.wait_until(DRAIN_TIMEOUT, |job| {
            // A pod that has no exit code still runs, or has gone with its machine.
            let is_complete = |pod: &Pod| pod.code().is_none() || !job.logs.is_open(pod);
            job.is_hurried || job.interruption != earlier || job.progress.pods().all(is_complete)
        });
        list_losses(&self.progress.losses, self.interruption.is_none() && failure.is_none());
        match (self.interruption, failure) {
            (Some(signal), _) => JobOutcome::Interrupted(signal),
            (None, Some((message, status))) => {
                [message].into_iter().chain(unstarted).for_each(warn);
                JobOutcome::Failed(status)
            }
            (None, None) => JobOutcome::Succeeded,
        }
    }

    fn wait_for_verdict(&mut self, start_timeout: Duration) {
        // A scheduler that runs keeps this time itself, and knows whether the job can go on without some pods.
        let is_decided = |job: &Self| job.is_aborting() || job.progress.have_workers_left();
        let has_scheduler = |job: &Self| is_decided(job) || !job.progress.awaits_scheduler();
        while !is_decided(self) {
            if !self.wait_until(start_timeout, has_scheduler) {
                self.wait_until(Duration::MAX, |job| job.is_aborting() || !job.watch.is_blind());
                if !has_scheduler(self) {
                    let late = if self.progress.has_lost_scheduler() {
                        "the scheduler's replacement"
                    } else {
                        "the job"
                    };
                    self.progress.fail(format!(
                        "{late} did not start within {start_timeout:?} (KVSCOPE_CONNECT_TIMEOUT)"
                    ));
                }
            }
            self.wait_until(Duration::MAX, |job| is_decided(job) || job.progress.awaits_scheduler());
        }
        let has_ended = |job: &Self| !job.progress.pods().any(Pod::is_running);
        self.wait_until(SHUTDOWN_TIMEOUT, |job| {
            // A server that was replaced as the job finished has nothing to join.
            let is_late = |pod: &Pod| pod.predecessors > 0 && job.progress.is_approved();
            job.is_aborting() || job.progress.pods().all(|pod| !pod.is_running() || is_late(pod))
        });
        if self.progress.has_failed() {
            self.wait_until(REPORT_TIME, |job| job.interruption.is_some() || has_ended(job));
            // A worker that was evicted with the one that failed may still be saving.
            let is_saving = |pod: &Pod| pod.node.is_worker() && pod.is_running() && pod.is_deleted;
            self.wait_until(self.job.grace_period, |job| {
                job.interruption.is_some() || !job.progress.pods().any(is_saving)
            });
        }
    }

    /// Deletes the workers' Job alone, so that they get `SIGTERM` and their grace period while the others stay.
    fn let_workers_save(&mut self) {
        let grace_period = self.job.grace_period;
        let have_left = |job: &Self| !job.progress.pods().any(|pod| pod.node.is_worker() && pod.is_running());
        if grace_period.is_zero() || have_left(self) {
            return;
        }
        let name = self.interruption.and_then(signal_name).unwrap_or_default();
        warn(format!(
            "got {name}; the workers get SIGTERM, and have {grace_period:?} to exit, or until Ctrl-C"
        ));
        let workers = format!("{},{ROLE_LABEL}=worker", self.selector);
        let deletion = ["delete", "jobs", &workers, "--wait=false"];
        if let Err(cause) = self.kubectl.run("stop the workers", &deletion, String::new(), self.signals) {
            warn(cause);
        } else if !self.wait_until(grace_period + REPORT_TIME, |job| job.is_hurried || have_left(job)) {
            warn("the grace period is over");
        }
    }

    fn is_aborting(&self) -> bool {
        self.progress.has_failed() || self.interruption.is_some()
    }

    /// Waits until `done` holds or `limit` passes, and says which.
    fn wait_until(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let started = Instant::now();
        loop {
            self.take_news();
            if done(self) {
                return true;
            }
            let Some(left) = limit.checked_sub(started.elapsed()) else { return false };
            match self.signals.next(left.min(POLL_PERIOD)) {
                Some(SIGCHLD) | None => {}
                Some(signal) if WARNINGS.contains(&signal) => {
                    warn(format!(
                        "ignored {}, which Kubernetes cannot send to a pod",
                        signal_name(signal).unwrap_or_default()
                    ));
                }
                Some(signal) if self.interruption.is_none() => self.interruption = Some(signal),
                Some(signal) => self.is_hurried |= signal == SIGINT,
            }
        }
    }

    fn take_news(&mut self) {
        self.watch.changes().into_iter().for_each(|change| self.progress.apply(change));
        self.progress.pods().for_each(|pod| self.logs.follow(pod));
        if !self.progress.is_stopping {
            let [jobs, events] = self.inquiry.poll(self.progress.awaits_pods());
            jobs.inspect(|list| self.progress.note_jobs(list));
            events.inspect(|list| self.progress.note_events(list));
            self.progress.explain_obstacles();
        }
    }
}

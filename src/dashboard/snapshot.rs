//! What the dashboard knows of its job. `source` observes it, and `page` and `metrics` show it.

use std::time::{Duration, Instant};

use crate::analysis::Performance;
use crate::base::Error;
use crate::node::observer::JobStatus;

/// How long past its interval an observation may take before the page says so.
const GRACE: Duration = Duration::from_secs(6);
/// A job's nodes leave one by one. So when it has ended, the fullest of its last few statuses is shown.
const KEPT_STATUSES: usize = 3;

pub enum Observation {
    Running(JobStatus),
    /// The last status of a recorded job, whose files outlast it.
    Ended(JobStatus),
    /// Why no job was found.
    Absent(Error),
}

#[derive(PartialEq)]
pub enum JobState {
    /// No job has been seen yet, for this reason.
    Awaited(Option<Error>),
    Running,
    /// With the error that showed it, if one did.
    Ended(Option<Error>),
}

pub struct Snapshot {
    pub state: JobState,
    /// The latest last. One stays when the job has ended.
    statuses: Vec<JobStatus>,
    observed: Instant,
    interval: Duration,
}

impl Snapshot {
    pub fn new(interval: Duration) -> Self {
        Self { state: JobState::Awaited(None), statuses: Vec::new(), observed: Instant::now(), interval }
    }

    /// Returns a sentence if the job's state has changed.
    pub fn update(&mut self, observation: Observation) -> Option<String> {
        let state = match observation {
            Observation::Running(status) => {
                let kept = if self.state == JobState::Running { KEPT_STATUSES - 1 } else { 0 };
                self.statuses.drain(..self.statuses.len().saturating_sub(kept));
                self.statuses.push(status);
                JobState::Running
            }
            Observation::Ended(status) => {
                self.statuses = vec![status];
                JobState::Ended(None)
            }
            Observation::Absent(_) if matches!(self.state, JobState::Ended(_)) => return None,
            Observation::Absent(cause) if self.statuses.is_empty() => JobState::Awaited(Some(cause)),
            Observation::Absent(cause) => {
                let answers =
                    |status: &JobStatus| status.nodes.iter().filter(|node| node.activity.is_some()).count();
                let fullest = self
                    .statuses
                    .drain(..)
                    .max_by_key(|status| (status.performance.is_some(), answers(status)));
                self.statuses.extend(fullest);
                JobState::Ended(Some(cause))
            }
        };
        self.observed = Instant::now();
        let has_changed = std::mem::replace(&mut self.state, state) != self.state;
        has_changed.then(|| self.state.sentence())
    }

    pub fn status(&self) -> Option<&JobStatus> {
        self.statuses.last()
    }

    pub fn performance(&self) -> Option<&Performance> {
        self.status()?.performance.as_ref()
    }

    /// The status, unless the job has ended.
    pub fn current(&self) -> Option<&JobStatus> {
        self.status().filter(|_| self.state == JobState::Running)
    }

    /// Since the last observation.
    pub fn age(&self) -> Duration {
        self.observed.elapsed()
    }

    /// Whether the next observation should have come. The scheduler may be frozen, or the disk slow.
    pub fn is_stale(&self) -> bool {
        self.state == JobState::Running && self.age() > self.interval.saturating_add(GRACE)
    }
}

impl JobState {
    pub fn sentence(&self) -> String {
        match self {
            Self::Awaited(None) => "Waiting for the job.".to_owned(),
            Self::Awaited(Some(cause)) => format!("Waiting for the job: {cause}."),
            Self::Running => "The job is running.".to_owned(),
            Self::Ended(None) => "The job has ended.".to_owned(),
            Self::Ended(Some(cause)) => format!("The job has ended ({cause})."),
        }
    }
}

//! What the dashboard knows of its job. `source` observes it, and `page` and `metrics` show it.

use std::time::{Duration, Instant};

use crate::analysis::Performance;
use crate::base::Error;
use crate::node::observer::JobStatus;

/// How long past its interval an observation may take before the page says so.
const GRACE: Duration = Duration::from_secs(4);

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
    /// It stays when the job has ended.
    pub status: Option<JobStatus>,
    /// The one before, if every node answered then and some do not now. That is how an ordinary end looks.
    last_whole: Option<JobStatus>,
    observed: Instant,
    interval: Duration,
}

impl Snapshot {
    pub fn new(interval: Duration) -> Self {
        Self {
            state: JobState::Awaited(None),
            status: None,
            last_whole: None,
            observed: Instant::now(),
            interval,
        }
    }

    /// Returns a sentence if the job's state has changed.
    pub fn update(&mut self, observation: Observation) -> Option<String> {
        let is_whole = |status: &JobStatus| status.nodes.iter().all(|node| node.error.is_none());
        let state = match observation {
            Observation::Running(status) => {
                let is_partial = !is_whole(&status);
                self.last_whole = self.status.replace(status).filter(|old| is_partial && is_whole(old));
                JobState::Running
            }
            Observation::Ended(status) => {
                self.status = Some(status);
                JobState::Ended(None)
            }
            Observation::Absent(_) if matches!(self.state, JobState::Ended(_)) => return None,
            Observation::Absent(cause) => {
                self.status = self.last_whole.take().or(self.status.take());
                if self.status.is_some() {
                    JobState::Ended(Some(cause))
                } else {
                    JobState::Awaited(Some(cause))
                }
            }
        };
        if state == JobState::Running || state != self.state {
            self.observed = Instant::now();
        }
        let has_changed = std::mem::replace(&mut self.state, state) != self.state;
        has_changed.then(|| self.state.sentence())
    }

    pub fn performance(&self) -> Option<&Performance> {
        self.status.as_ref()?.performance.as_ref()
    }

    /// The status, unless the job has ended.
    pub fn current(&self) -> Option<&JobStatus> {
        self.status.as_ref().filter(|_| self.state == JobState::Running)
    }

    /// Since the job was last seen running, or its state last changed.
    pub fn age(&self) -> Duration {
        self.observed.elapsed()
    }

    /// Whether the next observation should have come, which means that some node is slow to answer.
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

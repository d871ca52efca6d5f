//! What a job's requests say about its servers, links and keys.
//!
//! `job` holds the requests, and `steps` sorts them by round. `links`, `tables` and `findings` draw on both.
//! `summaries` gives the same steps from what servers keep with no capture.

mod arrivals;
pub mod findings;
mod job;
mod links;
mod steps;
pub mod summaries;
pub mod tables;

use self::job::RecordedJob;
use self::links::WorkerLink;
use self::steps::Steps;
pub use self::steps::WorkerStep;
use crate::timeline::Recording;

pub struct RecordedStore<'a> {
    pub job: RecordedJob<'a>,
    pub steps: Steps,
    pub links: Vec<WorkerLink>,
}

impl<'a> RecordedStore<'a> {
    /// None if no job pushed.
    pub fn new(recording: &'a Recording) -> Option<Self> {
        let job = RecordedJob::new(recording)?;
        let steps = Steps::gather(&job);
        let mut has_pushes = vec![false; job.servers.len()];
        job.at_servers().for_each(|record| has_pushes[record.server] |= record.request.is_push());
        let readers = has_pushes.into_iter().filter(|&has_pushes| has_pushes).count();
        Some(Self { links: links::compare(&job, &steps, readers), job, steps })
    }
}

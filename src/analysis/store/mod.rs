//! What a job's requests say about its servers, links and keys.
//!
//! `job` picks the requests, `steps` sorts them by round, and `tables` and `findings` draw on both.

mod arrivals;
pub mod findings;
pub mod job;
pub mod steps;
pub mod tables;

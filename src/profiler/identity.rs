//! Which node a trace comes from.

use crate::base::host_name;
use crate::base::settings::Role;
use crate::trace::{NonFinite, Origin};

pub const DEFAULT_FILE: &str = "profile.json";

/// A node's place in its job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Assignment {
    pub role: Role,
    pub rank: u32,
    /// Zero under a stock scheduler.
    pub job: u64,
    pub workers: u32,
    pub servers: u32,
}

/// All that is known so far about this process.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Identity {
    /// Unknown for a process that is not part of a job.
    pub role: Option<Role>,
    pub assignment: Option<Assignment>,
    /// As in [`Origin`].
    pub shares: Vec<f64>,
    pub non_finite: Vec<NonFinite>,
    pub incarnation: Option<u32>,
    pub scheduler_started_ms: Option<u64>,
}

impl Identity {
    /// The name of the process in a trace.
    pub fn name(&self) -> String {
        match (self.role, self.assignment) {
            (_, Some(Assignment { role, rank, .. })) if role != Role::Scheduler => format!("{role}{rank}"),
            (Some(role), _) => role.to_string(),
            (None, _) => "process".to_owned(),
        }
    }

    /// How a trace describes the process.
    pub fn origin(&self) -> Origin {
        Origin {
            node: self.name(),
            role: self.role.map(|role| role.to_string()),
            rank: self.assignment.map(|assignment| assignment.rank),
            job: self
                .assignment
                .filter(|assignment| assignment.job != 0)
                .map(|assignment| format!("{:016x}", assignment.job)),
            workers: self.assignment.map(|assignment| assignment.workers),
            servers: self.assignment.map(|assignment| assignment.servers),
            shares: self.shares.clone(),
            host: host_name(),
            incarnation: self.incarnation,
            scheduler_started_ms: self.scheduler_started_ms,
            non_finite: self.non_finite.clone(),
            ..Origin::default()
        }
    }

    /// What keeps this node's file apart from those of others in the same directory.
    pub fn file_prefix(&self) -> String {
        match (self.role, self.assignment) {
            (None, _) => String::new(),
            (Some(role), None) => format!("{role}_pid{}_", std::process::id()),
            (_, Some(Assignment { role: Role::Server, rank, .. })) => format!("rank{rank}_"),
            (_, Some(_)) => self.name() + "_",
        }
    }
}

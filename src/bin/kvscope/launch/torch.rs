//! The variables that torchrun would give a worker, so that `torch.distributed` starts under our launcher too.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::process::Command;

use serde::{Deserialize, Serialize};

use super::variables::is_set_for;

/// One worker's place, as PyTorch sees it.
#[derive(Clone, Deserialize, Serialize)]
pub struct TorchRank {
    /// Where worker 0 is to listen for the others.
    master: SocketAddr,
    rank: usize,
    workers: usize,
    local_rank: usize,
    local_workers: usize,
}

impl TorchRank {
    /// The places of workers that run on these hosts, in rank order.
    pub fn on_hosts(master: SocketAddr, hosts: &[&str]) -> Vec<Self> {
        let mut counts = HashMap::<&str, usize>::new();
        let mut local_ranks = Vec::new();
        for host in hosts {
            let count = counts.entry(host).or_default();
            local_ranks.push(*count);
            *count += 1;
        }
        let place = |(rank, local_rank)| {
            let local_workers = counts[hosts[rank]];
            Self { master, rank, workers: hosts.len(), local_rank, local_workers }
        };
        local_ranks.into_iter().enumerate().map(place).collect()
    }

    /// What the user gave with `--env` stays. So does an inherited address, but not an outer job's ranks.
    pub fn apply(&self, command: &mut Command) {
        for (name, value) in
            [("MASTER_ADDR", self.master.ip().to_string()), ("MASTER_PORT", self.master.port().to_string())]
        {
            if !is_set_for(command, name) {
                command.env(name, value);
            }
        }
        for (name, value) in [
            ("RANK", self.rank),
            ("WORLD_SIZE", self.workers),
            ("LOCAL_RANK", self.local_rank),
            ("LOCAL_WORLD_SIZE", self.local_workers),
        ] {
            if command.get_envs().all(|(given, _)| given != name) {
                command.env(name, value.to_string());
            }
        }
    }
}

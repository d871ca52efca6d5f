//! What a worker's store knows of the workers that it trains with, whose number may change.

use std::sync::atomic::Ordering::Relaxed;

use super::dist::Dist;
use super::interface::{Elastic, Store};
use crate::base::json::read_json;
use crate::base::{Result, ensure};
use crate::cluster::Step;
use crate::protocol::{Command, NodeId, StoreCommand};
use crate::tensor::DType;

impl Elastic for Dist {
    fn next_step(&self) -> Result<Step> {
        if self.job.is_resilient() {
            return self.job.begin_step_together();
        }
        self.job.node.inspect(|worker| worker.member.check_running())?;
        Ok(Step::of_fixed_job(self.job.steps.fetch_add(1, Relaxed), self.workers(), self.rank()))
    }

    fn members(&self) -> Vec<u32> {
        let members = self
            .job
            .node
            .inspect(|worker| worker.member.follower.as_ref().map(|follower| follower.members()));
        members.unwrap_or_else(|| (0..self.workers()).collect())
    }

    fn is_late(&self) -> bool {
        self.job.is_late()
    }

    fn contributors(&self, key: &str) -> Result<u32> {
        let shards = (!self.tables.has(key)).then(|| self.locate(key)).transpose()?;
        self.job.node.drain(self.id)?;
        if !self.job.settings.is_elastic() {
            let is_async = self
                .job
                .node
                .inspect(|worker| worker.operations.store(self.id).map(|store| store.is_async))?;
            return Ok(if is_async { 1 } else { self.workers() });
        }
        let Some(location) = shards else { return self.tables.contributors(key) };
        let shards: Vec<NodeId> =
            location.placement.0.iter().map(|shard| NodeId::server(shard.server)).collect();
        let replies =
            self.job.call(self.id, &shards, &Command::Store(StoreCommand::Contributors(location.number)))?;
        replies.iter().try_fold(u32::MAX, |least, reply| Ok(least.min(read_json(reply)?)))
    }

    fn average(&self, keys: Option<&[&str]>) -> Result<()> {
        self.job.require_our_servers("average a round's pushes")?;
        let has_averages = self.job.node.inspect(|worker| worker.member.features().averages);
        ensure!(
            has_averages,
            "only a job with no stock MXNet nodes and no older kvscope can average a round's pushes"
        );
        let number = |text: &&str| {
            let key = self.locate(text)?;
            check_averaged_type(text, key.layout.dtype).map(|()| key.number)
        };
        let numbers = keys
            .map(|keys| keys.iter().filter(|key| !self.tables.has(key)).map(number).collect())
            .transpose()?;
        // Pushes issued before this call are not averaged.
        self.job.node.drain(self.id)?;
        self.job.call_all(self.id, &Command::Store(StoreCommand::Average(numbers)))
    }
}

pub(super) fn check_averaged_type(key: &str, dtype: DType) -> Result<()> {
    ensure!(dtype.is_float(), "cannot average key {key:?}, which is {dtype}");
    Ok(())
}

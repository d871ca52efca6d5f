//! What a worker's store does differently in a job that survives losses, where no single worker can be counted on.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::job::Job;
use super::transfer_list::Entries;
use crate::base::json::read_json;
use crate::base::{Error, Result, error};
use crate::cluster::Step;
use crate::protocol::{Command, FoundKeys, StoreCommand, StoreId};
use crate::worker::Worker;

/// How long a worker waits before it looks again for keys that another is to store: at first, and at most.
const PAUSES: [Duration; 2] = [Duration::from_micros(500), Duration::from_millis(64)];

impl Job {
    /// Finds where the declared keys lie. The leading worker first stores those that are not there yet, and if it is lost
    /// the next one does.
    pub fn find_or_store(&self, store: StoreId, indices: Range<usize>, values: Entries) -> Result<()> {
        let mut missing: Vec<usize> = indices.clone().collect();
        let began = Instant::now();
        let mut pause = PAUSES[0];
        loop {
            // The shards get this view before the question, so no earlier leader can add a key after their answers.
            let view = self.node.inspect(|worker| worker.member.view().cloned());
            let texts = missing.iter().map(|index| values[index - indices.start].0.text()).collect();
            let replies = self.call(store, &self.ours, &Command::Store(StoreCommand::Find(texts)))?;
            let found = replies.iter().map(|reply| read_json(reply)).collect::<Result<Vec<FoundKeys>>>()?;
            let leader = view.zip(found.first()).and_then(|(view, found)| view.leader(&found.leavers));
            let leads = leader.is_some_and(|leader| leader.rank() == self.rank);
            missing = self.node.act(|Worker { operations, member, .. }, _| {
                Ok(operations.store_mut(store)?.take_found(&missing, &found, leads, member))
            })?;
            if leads {
                return self.node.act(|worker, out| {
                    let value = |index: usize| &values[index - indices.start..][..1];
                    missing
                        .iter()
                        .try_for_each(|&index| worker.send_values(store, index..index + 1, value(index), out))
                });
            }
            let Some(first) = missing.first() else { return Ok(()) };
            if let Some(timeout) = self.settings.connect_timeout.filter(|&timeout| began.elapsed() > timeout)
            {
                let (key, leader) = (
                    values[first - indices.start].0,
                    leader.map_or("another worker".to_owned(), |id| id.to_string()),
                );
                return self.give_up_on(
                    store,
                    &missing,
                    error!("{leader} has not initialised {key} in {timeout:?} (KVSCOPE_CONNECT_TIMEOUT)"),
                );
            }
            self.node.pause(pause)?;
            pause = PAUSES[1].min(2 * pause);
        }
    }

    fn give_up_on(&self, store: StoreId, indices: &[usize], error: Error) -> Result<()> {
        self.node.act(|worker, _| {
            let keys = &mut worker.operations.store_mut(store)?.keys;
            indices.iter().for_each(|&index| keys.get_mut(index).1.route = Some(Err(error.clone())));
            Err(error)
        })
    }

    /// Begins a step, once the newcomers and the minimum of workers that the job waits for are there.
    pub fn begin_step_together(&self) -> Result<Step> {
        let begin = || {
            self.node.act(|worker, out| {
                worker.member.check_running()?;
                Ok(worker.member.follower.as_mut().and_then(|follower| follower.begin_step(out)))
            })
        };
        loop {
            if let Some(step) = begin()? {
                return Ok(step);
            }
            self.node.drain_all()?;
            self.node.act(|worker, out| {
                worker.member.follower.iter_mut().for_each(|follower| follower.reach_boundary(out));
                Ok(())
            })?;
            self.node.wait(|worker| {
                Ok(worker.member.follower.as_ref().filter(|follower| follower.may_begin_step()).map(drop))
            })?;
        }
    }

    /// Waits until this worker could exit without being taken for lost, and then tells the shards that it has left a store.
    /// In the other order, it might be replaced by a worker that finds the store freed.
    pub fn finish_leaving(&self, store: StoreId) -> Result<()> {
        let has_settled = |worker: &mut Worker| {
            worker.member.follower.as_ref().is_some_and(|follower| follower.has_settled())
        };
        let settled = self.node.wait(|worker| Ok(has_settled(worker).then_some(())));
        let left = settled.and_then(|()| self.call_all(store, &Command::Store(StoreCommand::Leave)));
        // The scheduler may have ended the job as soon as every worker had left.
        self.outcome().unwrap_or(left)
    }

    /// Runs a load. The job cannot go on without a worker that is lost meanwhile.
    pub fn while_loading<T>(&self, load: impl FnOnce() -> Result<T>) -> Result<T> {
        let note = |begins| {
            self.node.act(|worker, out| {
                worker.member.follower.iter_mut().for_each(|follower| follower.note_load(begins, out));
                Ok(())
            })
        };
        note(true)?;
        let loaded = load();
        note(false).and(loaded)
    }

    /// Runs `work` until no shard has changed hands meanwhile. What a worker has exported or staged stays behind in that case.
    pub fn with_steady_owners<T>(&self, mut work: impl FnMut() -> Result<T>) -> Result<T> {
        let lanes = || {
            let view = self.node.inspect(|worker| worker.member.view().cloned());
            view.map(|view| Vec::from_iter((0..view.shape.shards).map(|shard| view.owner(shard).lane)))
        };
        loop {
            let before = lanes();
            let outcome = work();
            if lanes() == before {
                return outcome;
            }
        }
    }
}

//! What a store can do, job by job. Each kind of store has some of these, and refuses the rest by name.

use std::path::Path;
use std::sync::Arc;

use super::checkpoint::Differences;
use super::tables::Tables;
use super::transfer_list::{Entries, TransferList};
use crate::analysis::Performance;
use crate::base::{Error, Result, bail, error};
use crate::cluster::Step;
use crate::node::Controller;
use crate::optimizer::Spec;
use crate::protocol::compression::TwoBit;
use crate::protocol::{Group, ProfilerCommand};
use crate::server::{RuleChange, Updater};

/// A key-value store. Ask it for one of its parts with the `ability` that is wanted, for the error.
pub trait Store: Send + Sync {
    /// The name that it was created with, in lower case.
    fn kind(&self) -> &str;

    fn rank(&self) -> u32 {
        0
    }

    /// How many workers share the store.
    fn workers(&self) -> u32 {
        1
    }

    /// Whether it has an optional ability, named in lower case.
    fn is_capable(&self, capability: &str) -> bool {
        capability == "optimizer"
    }

    /// Finishes what was started, and leaves the job.
    fn close(&self) -> Result<()> {
        Ok(())
    }

    /// The error for something that this store cannot do.
    fn lacks(&self, ability: &str) -> Error {
        error!("a {} store cannot {ability}", self.kind())
    }

    fn transfers(&self, ability: &str) -> Result<&dyn Transfers> {
        Err(self.lacks(ability))
    }

    /// Whether it has a key with this text.
    fn has_key(&self, _text: &str) -> bool {
        false
    }

    fn tables(&self, ability: &str) -> Result<&Arc<Tables>> {
        Err(self.lacks(ability))
    }

    fn optimizers(&self, ability: &str) -> Result<&dyn Optimizers> {
        Err(self.lacks(ability))
    }

    fn callbacks(&self, ability: &str) -> Result<&dyn Callbacks> {
        Err(self.lacks(ability))
    }

    fn checkpoints(&self, ability: &str) -> Result<&dyn Checkpoints> {
        Err(self.lacks(ability))
    }

    fn coordination(&self, ability: &str) -> Result<&dyn Coordination> {
        Err(self.lacks(ability))
    }

    fn elastic(&self, ability: &str) -> Result<&dyn Elastic> {
        Err(self.lacks(ability))
    }

    fn profilers(&self, ability: &str) -> Result<&dyn Profilers> {
        Err(self.lacks(ability))
    }
}

/// Moving values in and out.
pub trait Transfers {
    /// Gives keys their first values: all of them, or on an error none.
    fn init(&self, values: Entries) -> Result<()>;

    /// Starts pushes and pulls: all of them, or if one does not fit its key none.
    fn transfer(&self, list: &TransferList, priority: i32) -> Result<()>;

    /// Initialises keys, and starts to pull them into `outputs`.
    fn broadcast(&self, values: Entries, outputs: Entries, priority: i32) -> Result<()> {
        // Outputs that do not fit must be refused before the keys exist.
        for transfer in TransferList::exchange(values, outputs)?.transfers() {
            transfer.check_fit(transfer.sources[0].layout())?;
        }
        self.init(values)?;
        self.transfer(&TransferList::new(&[], outputs), priority)
    }

    fn set_compression(&self, compression: TwoBit) -> Result<()>;
}

/// What a program asks of an optimizer.
#[derive(Clone, Copy)]
pub enum OptimizerCall<'a> {
    /// A new one with this name, and so new state. The name may also be `none`, or for keys `default`.
    Set(&'a str, &'a [(String, String)]),
    /// Some settings change, and the state stays.
    Update(&'a [(String, String)]),
}

impl OptimizerCall<'_> {
    pub fn read(self, is_for_keys: bool) -> Result<RuleChange> {
        let (name, settings) = match self {
            OptimizerCall::Set(name, settings) => (name, settings),
            OptimizerCall::Update(settings) => return Ok(RuleChange::Update(settings.to_vec())),
        };
        let change = match &*name.to_ascii_lowercase() {
            "none" => RuleChange::PlainSums,
            "default" if is_for_keys => RuleChange::Inherit,
            _ => return Ok(RuleChange::Set(Spec::new(name, settings)?.into())),
        };
        settings
            .first()
            .map_or(Ok(change), |(setting, _)| bail!("the optimizer {name} has no setting {setting:?}"))
    }
}

pub trait Optimizers {
    /// Acts on the optimizers of these `keys`, with integers in decimal, or else on the store's.
    fn change_optimizer(&self, keys: Option<&[&str]>, call: OptimizerCall) -> Result<()>;
}

/// The program's own update rule and command handler.
pub trait Callbacks {
    fn set_updater(&self, updater: Arc<dyn Updater>) -> Result<()>;

    /// Runs this process's server or scheduler until the job ends.
    fn serve(&self, controller: Option<Controller>) -> Result<()>;
}

pub trait Checkpoints {
    /// Saves the keys and tables with these names, or all. With `is_delta`, tables add to what is at `path`.
    fn save(&self, path: &str, names: Option<&[&str]>, is_delta: bool) -> Result<()>;

    /// Loads the keys and tables with these names, or all. Unless it `is_partial`, nothing may differ.
    fn load(&self, path: &str, names: Option<&[&str]>, is_partial: bool) -> Result<Differences>;

    /// How many sums have been applied to a key, or how many steps a table has had.
    fn update_count(&self, key: &str) -> Result<u64>;
}

/// Dealing with the other nodes of a job. A store that is alone has nothing to do.
pub trait Coordination {
    /// Waits until every worker has called this.
    fn barrier(&self) -> Result<()> {
        Ok(())
    }

    /// Sends every server a command, and waits for their replies.
    fn command(&self, _head: i32, _body: &[u8]) -> Result<()> {
        Ok(())
    }

    /// Whether [`Store::close`] waits for the other workers.
    fn set_barrier_before_exit(&self, _wait: bool) {}

    /// Where the job's scheduler listens, as `HOST:PORT`.
    fn scheduler_address(&self) -> Option<String> {
        None
    }

    /// How many nodes are known to be dead, among a group or as the node with this id.
    fn dead_nodes(&self, _among: Group) -> u32 {
        0
    }
}

/// Training with workers that may come and go.
pub trait Elastic {
    /// Begins a step. Newcomers are let in only here.
    fn next_step(&self) -> Result<Step>;

    /// The ranks of the workers that take part in rounds.
    fn members(&self) -> Vec<u32>;

    /// Whether this worker has joined a running job, and has yet to begin a step.
    fn is_late(&self) -> bool;

    /// How many workers the last round of a key or a table had.
    fn contributors(&self, key: &str) -> Result<u32>;

    /// Has each sum of these keys, or of all, divided by the number of its contributors.
    fn average(&self, keys: Option<&[&str]>) -> Result<()>;
}

/// The profilers of a job's other nodes.
pub trait Profilers {
    /// Has every server's profiler act, and returns their replies in rank order.
    fn profile_servers(&self, command: ProfilerCommand) -> Result<Vec<String>>;

    /// Merges the captures of every node that has one into a file.
    fn collect_profile(&self, path: &Path) -> Result<()>;

    /// Asks every node for its summary, and explains the recent steps.
    fn performance(&self) -> Result<Performance>;
}

//! Where a store's tables lie: on the servers of its job, or in this process.

use crate::base::Result;
use crate::protocol::StoreId;
use crate::worker::{Exchange, Outcome};

pub trait Servers: Send + Sync {
    fn count(&self) -> u32;

    /// The store's number in its job.
    fn store(&self) -> StoreId {
        0
    }

    /// Whether this worker has joined a running job, and so is to leave the rows alone while it sets itself up.
    fn is_late(&self) -> bool {
        false
    }

    /// Comes before a table is created.
    fn prepare(&self) -> Result<()> {
        Ok(())
    }

    /// Starts all of these, or none.
    fn start(&self, exchanges: Vec<Exchange>) -> Result<Vec<Outcome>>;

    /// Waits until each has ended, in whatever way.
    fn wait(&self, outcomes: &[Outcome]) -> Result<()>;

    /// Sends each of some servers its command, and returns the replies once all have come.
    fn execute(&self, commands: Vec<(u32, Vec<u8>)>) -> Result<Vec<Vec<u8>>>;
}

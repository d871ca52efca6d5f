//! Tells a new command from another rank's copy of one already carried out.
//!
//! Every rank of a job usually runs the same script, so one call in it reaches a server once per
//! rank, at different times. Each rank has a place in the log of commands carried out. A command is a
//! copy if it equals an entry that its rank has not yet passed, and comes no later in that rank's
//! training. One that does come later is new, unless it only repeats what is in force.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::protocol::change::RequestId;

/// How many commands a rank may lag behind and still have its copies recognised.
const LOG_LIMIT: usize = 4096;

/// The latest commands that were carried out, by their senders' numbers for them. One comes again if its answer is lost.
#[derive(Default, Deserialize, Serialize)]
pub struct DoneCommands(VecDeque<RequestId>);

impl DoneCommands {
    pub fn contains(&self, id: RequestId) -> bool {
        self.0.contains(&id)
    }

    pub fn insert(&mut self, id: RequestId) {
        self.0.drain(..self.0.len().saturating_sub(LOG_LIMIT - 1));
        self.0.push_back(id);
    }
}

/// The log of one kind of command.
#[derive(Default, Deserialize, Serialize)]
pub struct CommandDedup {
    /// Digests of the latest commands that were carried out, and how many pushes their senders had made.
    /// The first has the number `first`.
    log: VecDeque<(u64, u64)>,
    /// Whether something other than a command has since replaced what the last entry did.
    is_superseded: bool,
    first: u64,
    /// For each rank, the number of the first entry that it has not sent.
    places: FxHashMap<u32, u64>,
}

fn digest(command: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    command.hash(&mut hasher);
    hasher.finish()
}

impl CommandDedup {
    /// The number that the next command to be carried out will get.
    pub fn next_number(&self) -> u64 {
        self.first + self.log.len() as u64
    }

    /// If `command` is a copy, the original's number.
    pub fn original(&self, rank: u32, command: &impl Hash, pushes: u64) -> Option<u64> {
        let in_force = self.next_number().checked_sub(1).filter(|_| !self.is_superseded);
        let place = self.places.get(&rank).copied().unwrap_or(0);
        let digest = digest(command);
        let (number, _) = (self.first..).zip(&self.log).find(|&(number, &(entry, made))| {
            number >= place && entry == digest && (pushes <= made || Some(number) == in_force)
        })?;
        Some(number)
    }

    /// As [`original`](Self::original), and moves `rank` past that.
    pub fn recognise(&mut self, rank: u32, command: &impl Hash, pushes: u64) -> Option<u64> {
        let number = self.original(rank, command, pushes)?;
        self.places.insert(rank, number + 1);
        Some(number)
    }

    /// Notes that no entry is in force any more.
    pub fn supersede(&mut self) {
        self.is_superseded = true;
    }

    /// Notes that `rank`'s command was carried out.
    pub fn record(&mut self, rank: u32, command: &impl Hash, pushes: u64) {
        if self.log.len() == LOG_LIMIT {
            self.log.pop_front();
            self.first += 1;
        }
        self.log.push_back((digest(command), pushes));
        self.is_superseded = false;
        self.places.insert(rank, self.next_number());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_call_counts_once_however_the_ranks_interleave() {
        let mut dedup = CommandDedup::default();
        let mut executed = String::new();
        for (rank, command) in
            [(0, 'a'), (0, 'b'), (1, 'a'), (0, 'a'), (1, 'b'), (1, 'a'), (1, 'a'), (0, 'a'), (2, 'c')]
        {
            if dedup.recognise(rank, &command, 0).is_none() {
                dedup.record(rank, &command, 0);
                executed.push(command);
            }
        }
        assert_eq!(executed, "abaac");
    }

    #[test]
    fn a_command_from_later_in_training_is_new_unless_it_is_in_force() {
        let mut dedup = CommandDedup::default();
        dedup.record(0, &'a', 0);
        dedup.record(0, &'b', 0);
        assert_eq!([dedup.recognise(1, &'a', 5), dedup.recognise(2, &'b', 5)], [None, Some(1)]);
        dedup.supersede();
        assert_eq!([dedup.recognise(3, &'b', 5), dedup.recognise(4, &'b', 0)], [None, Some(1)]);
    }
}

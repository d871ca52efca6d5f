//! When a key's pushes may go through their host's sum, in a job that survives losses.
//!
//! All workers of a host must choose alike in each round, but after a loss some ask again for a round that others are past.
//! So on a new lane they push straight to the owner, until that has ended a round there. They all see that answer.

use crate::cluster::Member;

/// By shard: the last lane on which a round has ended.
#[derive(Default)]
#[expect(clippy::box_collection, reason = "every key of every job has one, and nearly all are empty")]
pub struct RelayLanes(Option<Box<Vec<u32>>>);

impl RelayLanes {
    #[inline]
    pub fn allow(&self, shard: u32, member: &Member) -> bool {
        member.view().is_none_or(|view| {
            self.0.as_ref().is_some_and(|lanes| lanes[shard as usize] == view.owner(shard).lane)
        })
    }

    pub fn note_round(&mut self, shard: u32, member: &Member) {
        if let Some(view) = member.view() {
            self.0.get_or_insert_with(|| Box::new(vec![0; view.shards.len()]))[shard as usize] =
                view.owner(shard).lane;
        }
    }
}

//! Passes workers' probes on through the links that a relay's sums take, so that no deadlock is reported
//! while a sum or its answer is still on its way.

use crate::protocol::{CallTag, Command, Message, NodeId, Outbox};

struct Waiting {
    from: NodeId,
    tag: CallTag,
    /// The id of our own probes and how many of them are unanswered, once they have been sent.
    sent: Option<(i32, usize)>,
}

#[derive(Default)]
pub struct RelayedProbes {
    waiting: Vec<Waiting>,
    last_id: i32,
}

impl RelayedProbes {
    /// A worker has one probe at a time.
    pub fn add(&mut self, from: NodeId, tag: CallTag) {
        self.waiting.retain(|probe| probe.from != from);
        self.waiting.push(Waiting { from, tag, sent: None });
    }

    /// Probes the `owners` for the workers that have asked since the last call.
    pub fn send(&mut self, owners: impl ExactSizeIterator<Item = u32>, out: &mut Outbox) {
        let mut unsent = self.waiting.iter_mut().filter(|probe| probe.sent.is_none()).peekable();
        let Some(tag) = unsent.peek().map(|probe| probe.tag) else { return };
        self.last_id = (self.last_id + 1) % i32::MAX;
        let tag = CallTag { id: self.last_id, priority: i32::MIN, ..tag };
        unsent.for_each(|probe| probe.sent = Some((tag.id, owners.len())));
        owners.for_each(|owner| {
            out.send(NodeId::server(owner), Message::Command(tag, Box::new(Command::Probe)))
        });
    }

    /// Takes an owner's answer to our probe with this id.
    pub fn answer(&mut self, id: i32, out: &mut Outbox) {
        self.waiting.retain_mut(|probe| {
            let Some((_, unanswered)) = probe.sent.as_mut().filter(|(sent, _)| *sent == id) else {
                return true;
            };
            *unanswered -= 1;
            if *unanswered == 0 {
                out.send(probe.from, Message::Done(probe.tag, Vec::new()));
            }
            *unanswered > 0
        });
    }
}

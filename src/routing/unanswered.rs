//! What a worker has asked of one shard, kept until it is answered so that the shard's next owner can be asked too.
//!
//! Nothing is copied. A reply may overwrite its own request's values, but it leaves only when every copy of the shard
//! has the round, and a request that comes again after that is recognised without a look at them.

use rustc_hash::FxHashMap;

use crate::protocol::{Encoding, Message, NodeId, Refused};

#[derive(Default)]
pub struct Unanswered {
    /// By id, each with its place in the order of sending.
    messages: FxHashMap<i32, (u64, Message)>,
    count: u64,
    /// Whether the link has shaken hands and been given all of them.
    is_sent: bool,
}

impl Unanswered {
    /// Keeps a request or a command, and gives back whatever is to be sent now.
    pub fn keep(&mut self, message: Message) -> Option<Message> {
        let id = match &message {
            Message::Request(request) => request.envelope.id,
            Message::Command(tag, _) => tag.id,
            _ => return Some(message),
        };
        let copy = duplicate(&message).filter(|_| self.is_sent);
        self.count += 1;
        self.messages.entry(id).or_insert((self.count, message));
        copy
    }

    /// Notes that the link is being replaced. The worker asks for the parts of host sums anew, in another way.
    pub fn reconnect(&mut self, shard: NodeId) {
        self.is_sent = false;
        self.messages.retain(|_, (_, message)| match message {
            Message::Request(request) => {
                request.envelope.server == shard.rank() && request.encoding != Encoding::OnHost
            }
            _ => true,
        });
    }

    /// Lets go of what `answer` answers.
    pub fn settle(&mut self, answer: &Message) {
        let id = match answer {
            Message::Reply(reply) => reply.envelope.id,
            Message::Done(tag, _) | Message::Refusal(Refused::Command(tag), _) => tag.id,
            &Message::Refusal(Refused::Request { id, .. }, _) => id,
            _ => return,
        };
        self.messages.remove(&id);
    }

    /// Takes them all, in order, to be sent and kept anew.
    pub fn take(&mut self) -> Vec<Message> {
        self.is_sent = true;
        let mut messages: Vec<_> = std::mem::take(&mut self.messages).into_values().collect();
        messages.sort_by_key(|&(place, _)| place);
        messages.into_iter().map(|(_, message)| message).collect()
    }
}

fn duplicate(message: &Message) -> Option<Message> {
    match message {
        Message::Request(request) => Some(Message::Request(request.attempt())),
        Message::Command(tag, command) => Some(Message::Command(*tag, command.clone())),
        _ => None,
    }
}

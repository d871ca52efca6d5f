//! Changes recovery messages just before a node takes them, so that they are well formed but senseless.
//!
//! `fuzzing::recovery` orders the forgeries, and `sabotage` shows the forger every message of a job.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::base::Buffer;
use crate::protocol::recovery::Recovery;
use crate::protocol::{Control, Message, NodeId, Peer};
use crate::transfer::{Chunk, Source};

/// The messages by their names in JSON, and then the changes that are parts of a snapshot, and the arrays that
/// follow a change.
pub const KINDS: [&str; 11] = [
    "join",
    "member_status",
    "view",
    "ask_view",
    "proceed",
    "release",
    "duplicate",
    "change",
    "confirm",
    "snapshot",
    ARRAY,
];
const ARRAY: &str = "array";
/// Those of the first nodes' ids, and the edges of each type and of each limit.
const NUMBERS: [u64; 16] = [
    0,
    1,
    2,
    3,
    8,
    9,
    10,
    11,
    12,
    13,
    65_536,
    i32::MAX as u64,
    u32::MAX as u64,
    (1 << 62) - 1,
    u64::MAX - 1,
    u64::MAX,
];
/// What a message's enumerations may hold.
const WORDS: &str = "Scheduler Server Worker active late waiting idle draining lost joined admitted finished \
                     drained copied took_over recovered end free table_commands F16 F32 F64 U8 I64 Dense RowSparse";

pub enum Edit {
    /// Changes one of the message's values, in one of the ways that suit its type.
    Value {
        place: usize,
        way: usize,
    },
    /// Delivers the job's latest message of this kind instead, whoever that was for.
    Replay(&'static str),
    Replace(Box<Recovery>),
}

pub struct Forgery {
    pub kind: &'static str,
    /// How many messages of that kind pass first.
    pub skips: usize,
    pub edit: Edit,
}

#[derive(Default)]
pub struct Forger {
    pub pending: Vec<Forgery>,
    latest: BTreeMap<&'static str, Recovery>,
    /// How many messages of each kind have been delivered changed.
    pub forged: BTreeMap<&'static str, usize>,
}

impl Forger {
    pub fn intercept(&mut self, from: Peer, message: &mut Message) {
        match message {
            Message::Control(control) => {
                if let Control::Recovery(recovery) = &mut **control {
                    self.forge_message(recovery);
                }
            }
            Message::Request(request) if from.node.is_some_and(is_server) && request.values.is_whole() => {
                self.forge_array(&mut request.values);
            }
            _ => {}
        }
    }

    /// The edits that are due for the next message of a kind.
    fn take_due(&mut self, kind: &str) -> Vec<Edit> {
        let is_due = |forgery: &mut Forgery| {
            forgery.kind == kind && forgery.skips.checked_sub(1).map(|left| forgery.skips = left).is_none()
        };
        self.pending.extract_if(.., is_due).map(|forgery| forgery.edit).collect()
    }

    fn forge_message(&mut self, recovery: &mut Recovery) {
        let kind = kind_of(recovery);
        let original = recovery.clone();
        for edit in self.take_due(kind) {
            let forged = match edit {
                Edit::Value { place, way } => with_changed_value(recovery, place, way),
                Edit::Replay(kind) => self.latest.get(kind).cloned(),
                Edit::Replace(other) => Some(*other),
            };
            forged.into_iter().for_each(|forged| *recovery = forged);
        }
        if *recovery != original {
            *self.forged.entry(kind).or_default() += 1;
        }
        self.latest.insert(kind, original);
    }

    fn forge_array(&mut self, array: &mut Chunk) {
        for edit in self.take_due(ARRAY) {
            let Edit::Value { place, way } = edit else { continue };
            let mut bytes = array.bytes.to_vec();
            let at = place % (bytes.len() + 1);
            match way % 4 {
                0 => bytes.truncate(at),
                1 => bytes.extend_from_within(at..),
                _ => {
                    bytes[at..].iter_mut().take(way % 9).for_each(|byte| *byte = NUMBERS[way / 16 % 16] as u8)
                }
            }
            *array = Chunk::whole(Source::Owned(Buffer::copy_of(&bytes).unwrap()));
            *self.forged.entry(ARRAY).or_default() += 1;
        }
    }
}

fn is_server(node: NodeId) -> bool {
    node != NodeId::SCHEDULER && node.worker_rank().is_none()
}

fn kind_of(recovery: &Recovery) -> &'static str {
    match recovery {
        Recovery::Join(_) => "join",
        Recovery::MemberStatus(_) => "member_status",
        Recovery::View(_) => "view",
        Recovery::AskView => "ask_view",
        Recovery::Proceed { .. } => "proceed",
        Recovery::Release { .. } => "release",
        Recovery::Duplicate { .. } => "duplicate",
        Recovery::Change { position: None, .. } => "snapshot",
        Recovery::Change { .. } => "change",
        Recovery::Confirm { .. } => "confirm",
    }
}

/// The first way, from `way` on, that gives a message which the parser accepts.
fn with_changed_value(recovery: &Recovery, place: usize, way: usize) -> Option<Recovery> {
    let json = serde_json::to_value(recovery).unwrap();
    let mut pointers = Vec::new();
    list_values(&json, String::new(), &mut pointers);
    let pointer = &pointers[place % pointers.len()];
    (way..way + 32).find_map(|way| {
        let mut changed = json.clone();
        change(changed.pointer_mut(pointer)?, way);
        serde_json::from_slice(&serde_json::to_vec(&changed).ok()?).ok().filter(|forged| forged != recovery)
    })
}

fn list_values(value: &Value, pointer: String, pointers: &mut Vec<String>) {
    let mut descend =
        |name: &dyn std::fmt::Display, inner| list_values(inner, format!("{pointer}/{name}"), pointers);
    match value {
        Value::Array(items) => items.iter().enumerate().for_each(|(at, item)| descend(&at, item)),
        Value::Object(members) => members.iter().for_each(|(name, member)| descend(name, member)),
        _ => {}
    }
    pointers.push(pointer);
}

fn change(value: &mut Value, way: usize) {
    let choice = way / 4;
    let edge = NUMBERS[choice % NUMBERS.len()];
    match (&mut *value, way % 4) {
        (Value::Bool(truth), _) => *truth = !*truth,
        (Value::Number(number), 0) => *value = number.as_u64().unwrap_or(0).wrapping_add(1).into(),
        (Value::Number(number), 1) => *value = number.as_i64().unwrap_or(0).wrapping_sub(1).into(),
        (Value::Number(_) | Value::Null, 2) => *value = edge.into(),
        (Value::Number(_), _) if !choice.is_multiple_of(4) => *value = edge.into(),
        (Value::String(_), _) => *value = WORDS.split(' ').cycle().nth(way).into(),
        (Value::Array(items), _) if items.is_empty() => items.push(edge.into()),
        (Value::Array(items), 0) => drop(items.remove(choice % items.len())),
        (Value::Array(items), 1) => items.push(items[choice % items.len()].clone()),
        (Value::Array(items), 2) => items.reverse(),
        (Value::Array(items), _) => items.clear(),
        (Value::Object(members), 0) => members.clear(),
        _ => *value = Value::Null,
    }
}

//! A request as one node saw it, which `scan` folds back together from its spans.

use std::borrow::Cow;

use serde::Deserialize;

use super::event::RawEvent;
use crate::trace::Operation;

/// The `args` of a request's span.
#[derive(Deserialize)]
struct RequestArguments<'a> {
    op: &'a str,
    #[serde(borrow)]
    key: Cow<'a, str>,
    round: u64,
    bytes: u64,
    peer: &'a str,
    id: u32,
    #[serde(default, rename = "async")]
    is_async: bool,
}

/// A request. Its moments are in nanoseconds after `start`.
#[derive(Clone, Copy)]
pub struct RequestRecord {
    pub start: i64,
    pub track: u32,
    pub id: u32,
    /// A place in the recording's list of keys.
    pub key: u32,
    pub round: u32,
    pub bytes: f32,
    /// The rank of the node at the other end.
    pub peer: u16,
    pub operation: Operation,
    pub is_async: bool,
    /// When a worker sent it; when a server had all of it.
    pub ready: f32,
    /// When a server queued its reply; when that began to reach the worker.
    pub reply: f32,
    pub end: f32,
    /// How long a server spent adding it to the sum or looking its rows up, waiting for the round, and updating.
    pub sum: f32,
    pub wait: f32,
    pub update: f32,
}

const _: () = assert!(size_of::<RequestRecord>() == 56);

impl RequestRecord {
    /// The request that a span stands for, if it went between two nodes.
    pub fn begin(
        event: &RawEvent,
        start: i64,
        duration: i64,
        track: u32,
        number_key: impl FnOnce(&str) -> u32,
    ) -> Option<Self> {
        let RequestArguments { op, key, round, bytes, peer, id, is_async } = event.arguments()?;
        let operations = [Operation::Init, Operation::Push, Operation::Pull, Operation::PushPull];
        Some(Self {
            start,
            track,
            id,
            peer: peer.trim_start_matches(char::is_alphabetic).parse().ok()?,
            operation: operations.into_iter().find(|operation| operation.name() == op)?,
            key: number_key(&key),
            round: round as u32,
            bytes: bytes as f32,
            is_async,
            ready: 0.0,
            reply: duration as f32,
            end: duration as f32,
            sum: 0.0,
            wait: 0.0,
            update: 0.0,
        })
    }

    /// Takes in one of the spans inside it.
    pub fn add_phase(&mut self, name: &str, start: i64, duration: i64) {
        let within = |time: i64| (time as f32).clamp(0.0, self.end);
        let offset = within(start.saturating_sub(self.start));
        let duration = within(duration);
        match name {
            "\"receive\"" if offset == 0.0 => self.ready = duration,
            "\"in flight\"" => self.ready = offset,
            "\"receive\"" | "\"reply\"" => self.reply = offset,
            "\"sum\"" | "\"lookup\"" => self.sum = duration,
            "\"wait\"" => self.wait = duration,
            "\"update\"" => self.update = duration,
            _ => {}
        }
    }

    /// Moves it to another clock.
    pub fn convert(&mut self, convert: impl Fn(i64) -> i64) {
        let own = self.start;
        let start = convert(self.start);
        for moment in [&mut self.ready, &mut self.reply, &mut self.end] {
            *moment = (convert(own.saturating_add(*moment as i64)) - start).max(0) as f32;
        }
        self.start = start;
    }

    /// What a process's requests are sorted by. A server with two shards of a key answers one id twice.
    pub fn order(&self) -> (u16, u32, i64) {
        (self.peer, self.id, self.at(self.reply))
    }

    /// The time of one of its moments.
    pub fn at(&self, moment: f32) -> i64 {
        self.start.saturating_add(moment as i64)
    }

    /// Whether it is a step's push, and not a key's first value.
    pub fn is_push(&self) -> bool {
        matches!(self.operation, Operation::Push | Operation::PushPull)
    }
}

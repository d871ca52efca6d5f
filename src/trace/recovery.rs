//! How a trace shows what happens to a job that survives losses. `node::recovery` records it, and `timeline` reads it back.

use std::fmt;

/// The category of the markers of events. Each node records an event when it learns of it.
pub const EVENT_CATEGORY: &str = "kvscope.event";
/// The category of the span in which an event held a worker up.
pub const PAUSE_CATEGORY: &str = "kvscope.pause";
/// The category of the span in which a server built its copy of a shard.
pub const REBUILD_CATEGORY: &str = "kvscope.rebuild";
/// A server's gauge of how many shards it owns.
pub const SHARDS_GAUGE: &str = "shards owned";
/// A worker's gauge of how many workers take part in rounds.
pub const WORKERS_GAUGE: &str = "workers in the job";

const NUMBER_OPENING: &str = " (event ";

/// An event, as its marker is named: `server1 took over: shard 0 (event 2)`.
#[derive(Clone, Debug, PartialEq)]
pub struct EventName {
    pub number: u64,
    pub node: String,
    /// As in the JSON of `status` and of the report, such as `took_over`.
    pub kind: String,
    /// It may be empty.
    pub detail: String,
}

impl EventName {
    pub fn parse(name: &str) -> Option<Self> {
        let (text, number) = split_number(name)?;
        let (summary, detail) = text.split_once(": ").unwrap_or((text, ""));
        let (node, kind) = summary.split_once(' ')?;
        Some(Self { number, node: node.to_owned(), kind: kind.replace(' ', "_"), detail: detail.to_owned() })
    }

    /// As in "server1 took over".
    pub fn summary(&self) -> String {
        format!("{} {}", self.node, self.kind.replace('_', " "))
    }

    /// The name of the span of its pause.
    pub fn of_pause(&self) -> String {
        format!("pause: {}{NUMBER_OPENING}{})", self.summary(), self.number)
    }

    /// The name of the span that ends with this event, if it is a copy's.
    pub fn of_rebuild(&self) -> String {
        format!("building {}{NUMBER_OPENING}{})", self.detail, self.number)
    }
}

impl fmt::Display for EventName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.detail.is_empty() { "" } else { ": " };
        write!(f, "{}{separator}{}{NUMBER_OPENING}{})", self.summary(), self.detail, self.number)
    }
}

/// Takes the event's number off the end of a marker's or a span's name.
pub fn split_number(name: &str) -> Option<(&str, u64)> {
    let (text, number) = name.strip_suffix(')')?.rsplit_once(NUMBER_OPENING)?;
    Some((text, number.parse().ok()?))
}

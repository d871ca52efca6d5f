//! Commands from a worker to the servers, and the text in which MXNet's programs write them.

use serde::{Deserialize, Serialize};

use super::checkpoint::CheckpointMessage;
use super::key::KeyInfo;
use super::node_id::NodeId;
use crate::base::{Context, Result, bail, error};

/// Names and values, in the order given.
pub type NameValues = Vec<(String, String)>;

/// A command to a server.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub enum Command {
    /// For the server's controller. Without one, head 0 is an optimizer's pickle.
    Control {
        head: i32,
        body: Vec<u8>,
    },
    /// For these keys, or for the store. A kvscope server acts on it even if it has a controller.
    /// `pushes` is how many the sender has made, which tells a late copy from a new command.
    Optimizer {
        keys: Option<Vec<u32>>,
        change: OptimizerChange,
        pushes: u64,
        /// Whether the server is only to say if it would make the change.
        is_dry_run: bool,
    },
    MultiPrecision,
    Stop,
    Synchronous,
    Compression(String),
    Profiler(ProfilerCommand),
    /// Does nothing, but only after everything before it. Only kvscope servers know this and those below.
    Probe,
    #[serde(skip)]
    Checkpoint(CheckpointMessage),
    /// The frame of a [`TableCommand`](super::tables::TableCommand).
    Tables(Vec<u8>),
    Store(StoreCommand),
}

/// What workers that may come and go ask of a store. Other jobs know only `Average`.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum StoreCommand {
    /// Divide each sum of these keys, or of all, by the number of its contributors.
    Average(Option<Vec<u32>>),
    /// Reply with the [`FoundKeys`] of these texts.
    Find(Vec<String>),
    /// Reply with the number of contributors to the last round of this key.
    Contributors(u32),
    /// The sender will ask for nothing more.
    Leave,
}

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct FoundKeys {
    pub keys: Vec<Option<KeyInfo>>,
    /// It is above the number of every key that the shard has.
    pub next_number: u32,
    /// The workers that have left the store, and so will add no keys to it.
    pub leavers: Vec<NodeId>,
}

/// What becomes of an optimizer. Stock servers know only the first.
#[derive(Clone, Debug, PartialEq, Hash, Deserialize, Serialize)]
pub enum OptimizerChange {
    /// A new one, from its pickle.
    Set(Vec<u8>),
    /// Some settings change, and the state stays.
    Update(NameValues),
    /// There is none: a round's sum replaces the value.
    PlainSums,
    /// Keys go back to the store's.
    Inherit,
}

/// A command to a profiler.
#[derive(Clone, Debug, PartialEq, Hash, Deserialize, Serialize)]
pub enum ProfilerCommand {
    Config(NameValues),
    /// Run, or stop.
    State(bool),
    /// Pause, or resume.
    Pause(bool),
    /// Flush, and if true also stop.
    Dump(bool),
    /// Reply with the aggregate statistics. Only kvscope servers know this one.
    Stats(StatsQuery),
    /// Stop following the sender's capture of this number. Only kvscope servers know this one.
    Unfollow(u32),
}

/// The arguments of `MXAggregateProfileStatsPrintEx`.
#[derive(Clone, Copy, Debug, PartialEq, Hash, Deserialize, Serialize)]
pub struct StatsQuery {
    pub reset: bool,
    pub format: i32,
    pub sort_by: i32,
    pub ascending: bool,
}

impl Command {
    /// About how many bytes it has.
    pub fn weight(&self) -> usize {
        let text =
            |settings: &NameValues| settings.iter().map(|(name, value)| name.len() + value.len() + 16).sum();
        match self {
            Command::Control { body, .. } | Command::Tables(body) => body.len(),
            Command::Compression(body) => body.len(),
            Command::Optimizer { keys, change, .. } => {
                5 * keys.as_ref().map_or(0, Vec::len)
                    + match change {
                        OptimizerChange::Set(pickle) => pickle.len(),
                        OptimizerChange::Update(settings) => text(settings),
                        _ => 0,
                    }
            }
            Command::Profiler(ProfilerCommand::Config(settings)) => 2 * text(settings),
            Command::Checkpoint(message) => prost::Message::encoded_len(message),
            Command::Store(StoreCommand::Find(texts)) => texts.iter().map(|text| 6 * text.len() + 3).sum(),
            Command::Store(StoreCommand::Average(Some(keys))) => 11 * keys.len(),
            _ => 0,
        }
    }

    /// The command that MXNet numbers `head`.
    pub fn from_code(head: i32, body: Vec<u8>) -> Result<Self> {
        let text = |body| String::from_utf8(body).map_err(|_| error!("the command's text is not UTF-8"));
        Ok(match head {
            1 => Command::MultiPrecision,
            2 => Command::Stop,
            3 => Command::Synchronous,
            4 => Command::Compression(text(body)?),
            5 => Command::Profiler(ProfilerCommand::from_body(&text(body)?)?),
            _ => Command::Control { head, body },
        })
    }
}

impl ProfilerCommand {
    /// The command that MXNet numbers `kind`, with its argument as text.
    pub fn new(kind: i32, argument: &str) -> Result<Self> {
        let switch = || match argument {
            "0" | "1" => Ok(argument == "1"),
            _ => bail!("the argument of profiler command {kind} is {argument:?}; expected \"0\" or \"1\""),
        };
        Ok(match kind {
            0 => Self::Config(parse_profiler_config(argument)?),
            1 => Self::State(switch()?),
            2 => Self::Pause(switch()?),
            3 => Self::Dump(switch()?),
            _ => bail!(
                "unknown profiler command {kind}; expected 0 (config), 1 (state), 2 (pause) or 3 (dump)"
            ),
        })
    }

    /// Whether it writes out, or reports on, what has been recorded.
    pub fn flushes(&self) -> bool {
        !matches!(self, Self::Config(_) | Self::State(true) | Self::Pause(false))
    }

    /// The argument, followed by one digit for the kind.
    pub fn body(&self) -> String {
        match self {
            Self::Config(settings) => {
                let pairs: Vec<_> = settings.iter().map(|(name, value)| format!("{name}:{value}")).collect();
                let text = pairs.join(",");
                // A reader drops one comma at the end, where a stock worker always writes one.
                let end = if text.ends_with(',') { ",0" } else { "0" };
                text + end
            }
            Self::State(run) => format!("{}1", u8::from(*run)),
            Self::Pause(paused) => format!("{}2", u8::from(*paused)),
            Self::Dump(finished) => format!("{}3", u8::from(*finished)),
            Self::Unfollow(capture) => format!("{capture}5"),
            Self::Stats(StatsQuery { reset, format, sort_by, ascending }) => {
                format!("{},{format},{sort_by},{},4", u8::from(*reset), u8::from(*ascending))
            }
        }
    }

    fn from_body(body: &str) -> Result<Self> {
        let kind = body.chars().next_back().and_then(|last| last.to_digit(10));
        let kind = kind.ok_or_else(|| error!("the profiler command {body:?} does not end in a digit"))?;
        let argument = &body[..body.len() - 1];
        let numbers: Option<Vec<i32>> = argument.split_terminator(',').map(|n| n.parse().ok()).collect();
        match (kind, numbers.as_deref()) {
            (4, Some(&[reset, format, sort_by, ascending])) => {
                Ok(Self::Stats(StatsQuery { reset: reset != 0, format, sort_by, ascending: ascending != 0 }))
            }
            (5, _) => argument.parse().map(Self::Unfollow).context(|| "malformed number of a capture"),
            _ => Self::new(kind as i32, argument),
        }
    }
}

/// Reads `key:value,key:value`. The format has no quoting, so a comma starts a new pair only when
/// a word and a colon follow it; any other comma or colon belongs to the value.
fn parse_profiler_config(text: &str) -> Result<NameValues> {
    let is_word = |name: &str| !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphabetic() || b == b'_');
    let mut settings = NameValues::new();
    for piece in text.split_terminator(',') {
        match (piece.split_once(':').filter(|(name, _)| is_word(name)), settings.last_mut()) {
            (Some((name, value)), _) => settings.push((name.to_owned(), value.to_owned())),
            (None, Some((_, value))) => value.extend([",", piece]),
            (None, None) => bail!("the profiler config {text:?} is not of the form key:value,key:value"),
        }
    }
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(pairs: &[(&str, &str)]) -> NameValues {
        pairs.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect()
    }

    #[test]
    fn a_comma_at_the_end_of_the_last_value_is_sent_on() {
        let command = ProfilerCommand::Config(pairs(&[("filename", "a,")]));
        assert_eq!(ProfilerCommand::from_body(&command.body()), Ok(command));
    }

    #[test]
    fn a_stock_workers_file_name_keeps_its_colons_and_commas() {
        for name in ["run-12:30.json", "a,b.json", "a,,1:2.json"] {
            let command = ProfilerCommand::from_body(&format!("filename:{name},profile_all:True,0"));
            assert_eq!(
                command,
                Ok(ProfilerCommand::Config(pairs(&[("filename", name), ("profile_all", "True")])))
            );
        }
    }
}

//! Commands as headers.

use prost::Message as _;

use super::header::{Extension, Header, KeyList, Purpose, SettingEntry};
use crate::base::json::{json, read_json};
use crate::base::{Context, Result};
use crate::protocol::checkpoint::CheckpointMessage;
use crate::protocol::{CallTag, Command, Message, NameValues, OptimizerChange, ProfilerCommand, Refused};

const PROFILER: i32 = 5;

pub fn tag_of(header: &Header) -> CallTag {
    CallTag {
        id: header.id.unwrap_or(0),
        store: header.customer as u32,
        priority: header.priority,
        is_for_profiler: header.head == PROFILER,
    }
}

pub fn reply_header(CallTag { id, store, priority, is_for_profiler }: CallTag) -> Header {
    let head = if is_for_profiler { PROFILER } else { 0 };
    Header {
        head,
        command: true,
        app: Some(0),
        id: Some(id),
        customer: store as i32,
        priority,
        ..Header::default()
    }
}

fn extension(purpose: Purpose, settings: NameValues) -> Extension {
    let settings = settings.into_iter().map(|(name, value)| SettingEntry { name, value }).collect();
    Extension { purpose: purpose as i32, settings, ..Extension::default() }
}

pub fn write(tag: CallTag, command: Command) -> Header {
    let only = |purpose| Some(extension(purpose, Vec::new()));
    let (head, body, extension) = match command {
        Command::Control { head, body } => (head, body, None),
        Command::Optimizer { keys, change, pushes, is_dry_run } => {
            let (purpose, body, settings) = match change {
                OptimizerChange::Set(pickle) => (Purpose::SetOptimizer, pickle, Vec::new()),
                OptimizerChange::Update(settings) => (Purpose::UpdateOptimizer, Vec::new(), settings),
                OptimizerChange::PlainSums => (Purpose::PlainSums, Vec::new(), Vec::new()),
                OptimizerChange::Inherit => (Purpose::InheritOptimizer, Vec::new(), Vec::new()),
            };
            let key_list = keys.map(|numbers| KeyList { numbers });
            (
                0,
                body,
                Some(Extension { key_list, offset: pushes, is_dry_run, ..extension(purpose, settings) }),
            )
        }
        Command::Probe => (0, Vec::new(), only(Purpose::Probe)),
        Command::Checkpoint(message) => (0, message.encode_to_vec(), only(Purpose::Checkpoint)),
        Command::Tables(body) => (0, body, only(Purpose::Tables)),
        Command::Store(command) => (0, json(&command), only(Purpose::Store)),
        Command::MultiPrecision => (1, Vec::new(), None),
        Command::Stop => (2, Vec::new(), None),
        Command::Synchronous => (3, Vec::new(), None),
        Command::Compression(body) => (4, body.into_bytes(), None),
        Command::Profiler(command) => {
            let body = command.body().into_bytes();
            let settings =
                if let ProfilerCommand::Config(settings) = command { Some(settings) } else { None };
            (PROFILER, body, settings.map(|settings| extension(Purpose::Plain, settings)))
        }
    };
    Header { head, body, extension: extension.map(Box::new), request: true, ..reply_header(tag) }
}

pub fn read(header: Header) -> Message {
    let tag = tag_of(&header);
    match parse(header) {
        Ok(command) => Message::Command(tag, Box::new(command)),
        Err(error) => Message::Malformed(Refused::Command(tag), error),
    }
}

fn parse(Header { head, body, extension, .. }: Header) -> Result<Command> {
    let Some(extension) = extension else { return Command::from_code(head, body) };
    let purpose = extension.purpose();
    let settings = extension.settings.into_iter().map(|entry| (entry.name, entry.value)).collect();
    let change = match purpose {
        Purpose::SetOptimizer => OptimizerChange::Set(body),
        Purpose::UpdateOptimizer => OptimizerChange::Update(settings),
        Purpose::PlainSums => OptimizerChange::PlainSums,
        Purpose::InheritOptimizer => OptimizerChange::Inherit,
        Purpose::Probe => return Ok(Command::Probe),
        Purpose::Tables => return Ok(Command::Tables(body)),
        Purpose::Store => return read_json(&body).map(Command::Store).context(|| "malformed command"),
        Purpose::Checkpoint => {
            return CheckpointMessage::decode(&*body)
                .map(Command::Checkpoint)
                .context(|| "malformed checkpoint command");
        }
        _ if head == PROFILER => return Ok(Command::Profiler(ProfilerCommand::Config(settings))),
        _ => return Command::from_code(head, body),
    };
    Ok(Command::Optimizer {
        keys: extension.key_list.map(|list| list.numbers),
        change,
        pushes: extension.offset,
        is_dry_run: extension.is_dry_run,
    })
}

//! Chooses how each kind of message is written, and tells the kinds apart again.
//!
//! ps-lite has no error reply, and a stock node would read one as success. It is sent a *notice*,
//! which it prints, and then a *kill*, which makes it abort instead of training on a wrong value.

use super::header::{self, ControlKind, Extension, Header, Purpose};
use super::numbering::Addressing;
use super::packet::Packet;
use super::{command, control, data};
use crate::base::clock::Ticks;
use crate::base::{Error, ErrorKind, Result};
use crate::protocol::{Control, Message, Refused};

/// Hands `write` the packets that say `message` to a kvscope node if `extended`, and otherwise to a stock one.
#[inline]
pub fn to_packets(message: Message, extended: bool, addressing: Addressing, mut write: impl FnMut(Packet)) {
    let header = match message {
        Message::Request(request) => return write(data::write_request(request, extended, addressing)),
        Message::Reply(reply) => return write(data::write_reply(reply, extended, addressing)),
        // It is a frame of its own, and only for kvscope nodes.
        Message::Batch(_) => return,
        Message::Command(tag, command) => command::write(tag, *command),
        Message::Done(tag, body) => Header { body, ..command::reply_header(tag) },
        Message::Refusal(refused, error) | Message::Malformed(refused, error) => match refused {
            _ if extended => write_refusal(refused, &error),
            _ => {
                log::error!("refused a request from a stock worker: {error}");
                write(notice(&error).into());
                match refused {
                    Refused::Command(tag) if tag.is_for_profiler => command::reply_header(tag),
                    _ => kill(),
                }
            }
        },
        Message::Control(control) => match *control {
            Control::Abort(failure) if !extended => {
                write(notice(&failure.error).into());
                kill()
            }
            control => control::write(control),
        },
    };
    write(header.into());
}

/// What a packet says. `arrived` is when its first and its last byte were read. An error ends the link.
#[inline]
pub fn to_message(packet: Packet, arrived: [Ticks; 2], addressing: Addressing) -> Result<Message> {
    let header = &packet.header;
    if header.control.is_some() || header.purpose().is_control() {
        return control::read(packet.header).map(Message::from);
    }
    Ok(match (header.request, header.command, header.error()) {
        (true, true, _) => command::read(packet.header),
        (true, false, _) => data::read_request(packet, arrived, addressing)?,
        (false, _, Some(error)) => read_refusal(header, error),
        (false, true, None) => Message::Done(command::tag_of(header), packet.header.body),
        (false, false, None) => Message::Reply(data::read_reply(packet, arrived[0])?),
    })
}

const ERROR_KINDS: [ErrorKind; 4] =
    [ErrorKind::Refused, ErrorKind::TryAgain, ErrorKind::JobFailed, ErrorKind::Exhausted];

fn write_refusal(refused: Refused, error: &Error) -> Header {
    let header = match refused {
        Refused::Command(tag) => command::reply_header(tag),
        Refused::Request { id, priority } => {
            Header { app: Some(0), id: Some(id), priority, ..Header::default() }
        }
    };
    let error_kind = ERROR_KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0) as u32;
    header.with(Extension { error: Some(error.to_string()), error_kind, ..Extension::default() })
}

fn read_refusal(header: &Header, error: &str) -> Message {
    let kind = header.extension.as_ref().and_then(|extension| ERROR_KINDS.get(extension.error_kind as usize));
    let refused = match header.command {
        true => Refused::Command(command::tag_of(header)),
        false => Refused::Request { id: header.id.unwrap_or(0), priority: header.priority },
    };
    Message::Refusal(refused, Error::new(error).with_kind(kind.copied().unwrap_or(ErrorKind::Refused)))
}

fn notice(error: &Error) -> Header {
    let acknowledgement = Header::control(ControlKind::Ack, header::Control::default());
    Header { body: format!("kvscope: {error}").into_bytes(), ..acknowledgement }
}

/// Neither a control message nor one for an application.
fn kill() -> Header {
    Header::default()
}

impl Purpose {
    fn is_control(self) -> bool {
        use Purpose::*;
        matches!(self, Abort | Open | Leave | End | Publish | Ping | Inquiry | Stuck | Recovery)
    }
}

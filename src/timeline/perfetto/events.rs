//! The `writer` of a timeline in Perfetto's format. Each event becomes what Perfetto makes of its JSON.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};

use prost::Message;
use rustc_hash::FxHashMap;
use serde_json::Value;

use super::interner::Interner;
use super::messages::{
    COUNTER, CounterDescriptor, INSTANT, LegacyEvent, ProcessDescriptor, SLICE_BEGIN, ThreadDescriptor,
    TracePacket, TrackDescriptor, TrackEvent,
};
use super::packets::{NEVER, PacketWriter};
use super::sorter::Sorter;
use crate::timeline::event::unquote;
use crate::timeline::writer::{TimelineEvent, TimelineWriter, TrackId};
use crate::trace::Description;

const SORTER_BYTES: usize = 16 << 20;
/// In place of a track, it sorts an event after all the spans, one of which it may have to attach to.
const AFTER_SPANS: u64 = u64::MAX;

// A process, a thread and a counter each have a track, and no two tracks may have the same uuid.
fn process_uuid(process: usize) -> u64 {
    3 * process as u64 + 1
}

fn thread_uuid(place: TrackId) -> u64 {
    3 * u64::from(place.track) + 2
}

fn counter_uuid(counter: usize) -> u64 {
    3 * counter as u64 + 3
}

pub struct PerfettoWriter<'a> {
    packets: PacketWriter<'a>,
    /// The time that is written as zero.
    origin: i64,
    interner: Interner,
    sorter: Sorter,
    /// The uuid of each process's counter of each name.
    counters: FxHashMap<(usize, String), u64>,
    /// For each track, the begin events that wait for their ends, with their times.
    begun: BTreeMap<u64, Vec<(u64, TrackEvent)>>,
    /// The last `args` and their annotations. A request's phases repeat them.
    last_arguments: (String, Vec<Vec<u8>>),
}

impl<'a> PerfettoWriter<'a> {
    pub fn new(sink: &'a mut dyn Write, origin: i64) -> Self {
        Self {
            packets: PacketWriter::new(sink),
            origin,
            interner: Interner::default(),
            sorter: Sorter::new(SORTER_BYTES),
            counters: FxHashMap::default(),
            begun: BTreeMap::new(),
            last_arguments: Default::default(),
        }
    }

    fn describe(&mut self, track: TrackDescriptor) -> io::Result<()> {
        self.packets.packet(TracePacket { track_descriptor: Some(track), ..TracePacket::default() })
    }

    /// The event's track, category, name and arguments. Any new texts among them are written.
    fn translate(&mut self, event: &TimelineEvent) -> io::Result<TrackEvent> {
        let mut out = TrackEvent { track_uuid: thread_uuid(event.place), ..TrackEvent::default() };
        if !event.cat.is_empty() {
            (out.category_iid, out.category) = self.interner.category(&unquote(event.cat));
        }
        if !event.name.is_empty() {
            (out.name_iid, out.name) = self.interner.name(&unquote(event.name));
        }
        if self.last_arguments.0 != event.args {
            self.last_arguments = (event.args.to_owned(), self.interner.arguments(event.args));
        }
        out.debug_annotations = self.last_arguments.1.clone();
        if let interned_data @ Some(_) = self.interner.take_new() {
            self.packets.packet(TracePacket { interned_data, ..TracePacket::default() })?;
        }
        Ok(out)
    }

    fn span(&mut self, start: u64, end: u64, begin: TrackEvent, is_in_order: bool) -> io::Result<()> {
        let track = begin.track_uuid;
        let begin =
            TrackEvent { r#type: if end > start { SLICE_BEGIN } else { INSTANT }, ..begin }.encode_to_vec();
        match is_in_order {
            true => self.packets.span(track, start, end, begin),
            // Of spans that begin together, the longest is the outermost.
            false => self.sorter.push([track, start, NEVER - end], &begin),
        }
    }

    /// Each member of the `args` is a counter of its own.
    fn counter(&mut self, time: u64, event: &TimelineEvent) -> io::Result<()> {
        let Ok(Value::Object(members)) = serde_json::from_str(event.args) else { return Ok(()) };
        let id = field(event, "\"id\"").map(|id| format!(" id: {}", unquote(id))).unwrap_or_default();
        for (member, value) in members {
            let Some(value) = value.as_f64().or_else(|| value.as_str()?.parse().ok()) else { continue };
            let name = format!("{}{id} {member}", unquote(event.name));
            let counter = TrackEvent {
                r#type: COUNTER,
                track_uuid: self.counter_track((event.place.process, name))?,
                double_counter_value: Some(value),
                ..TrackEvent::default()
            };
            self.packets.event(time, counter.encode_to_vec())?;
        }
        Ok(())
    }

    fn counter_track(&mut self, counter: (usize, String)) -> io::Result<u64> {
        if let Some(&uuid) = self.counters.get(&counter) {
            return Ok(uuid);
        }
        let uuid = counter_uuid(self.counters.len());
        self.describe(TrackDescriptor {
            uuid,
            name: Some(counter.1.clone()),
            parent_uuid: Some(process_uuid(counter.0)),
            counter: Some(CounterDescriptor {}),
            ..TrackDescriptor::default()
        })?;
        self.counters.insert(counter, uuid);
        Ok(uuid)
    }
}

impl TimelineWriter for PerfettoWriter<'_> {
    fn name_process(&mut self, process: usize, name: &str) -> io::Result<()> {
        let described = ProcessDescriptor {
            pid: process as i32 + 1,
            legacy_sort_index: Some(process as i32),
            process_name: name.to_owned(),
        };
        self.describe(TrackDescriptor {
            uuid: process_uuid(process),
            process: Some(described),
            ..Default::default()
        })
    }

    fn name_track(&mut self, place: TrackId, name: &str) -> io::Result<()> {
        let thread = ThreadDescriptor {
            pid: place.process as i32 + 1,
            tid: place.track.into(),
            thread_name: name.to_owned(),
        };
        self.describe(TrackDescriptor {
            uuid: thread_uuid(place),
            thread: Some(thread),
            ..Default::default()
        })
    }

    fn event(&mut self, event: &TimelineEvent) -> io::Result<()> {
        let time = event.since(self.origin);
        match event.kind {
            b'X' => {
                let begin = TrackEvent { legacy_event: bound_arrow(event), ..self.translate(event)? };
                self.span(time, time + event.duration.unwrap_or(0), begin, event.is_in_order)
            }
            b'B' => {
                let begin = TrackEvent { legacy_event: bound_arrow(event), ..self.translate(event)? };
                self.begun.entry(begin.track_uuid).or_default().push((time, begin));
                Ok(())
            }
            b'E' => {
                let end = self.translate(event)?;
                let Some((start, mut begin)) = self.begun.get_mut(&end.track_uuid).and_then(Vec::pop) else {
                    return Ok(());
                };
                begin.debug_annotations.extend(end.debug_annotations);
                self.span(start, time.max(start), begin, false)
            }
            b'C' => self.counter(time, event),
            // Instants, asynchronous spans and arrows.
            b'i' | b'I' | b'R' | b'b' | b'n' | b'e' | b's' | b't' | b'f' => {
                let encoded = TrackEvent { legacy_event: Some(legacy(event)), ..self.translate(event)? }
                    .encode_to_vec();
                match event.is_in_order {
                    true => self.packets.event(time, encoded),
                    false => self.sorter.push([AFTER_SPANS, time, 0], &encoded),
                }
            }
            // Perfetto draws no other kind.
            _ => Ok(()),
        }
    }

    /// The format has no place for the description.
    fn finish(&mut self, _: &Description) -> io::Result<()> {
        for (start, begin) in std::mem::take(&mut self.begun).into_values().flatten() {
            self.span(start, NEVER, begin, false)?;
        }
        self.sorter.drain(|[track, time, before_never], event| match track {
            AFTER_SPANS => self.packets.event(time, event),
            _ => self.packets.span(track, time, NEVER - before_never, event),
        })?;
        self.packets.finish()
    }
}

fn field<'a>(event: &TimelineEvent<'a>, name: &str) -> Option<&'a str> {
    event.rest.iter().find(|(other, _)| *other == name).map(|&(_, value)| value)
}

/// The number for an id, which is JSON.
fn id_number(id: &str) -> u64 {
    id.parse().unwrap_or_else(|_| {
        let mut hasher = DefaultHasher::new();
        id.hash(&mut hasher);
        hasher.finish()
    })
}

/// The arrow that a span itself begins or ends, if there is one.
fn bound_arrow(event: &TimelineEvent) -> Option<LegacyEvent> {
    let is_set = |name| i32::from(field(event, name) == Some("true"));
    let bind_id = Some(id_number(field(event, "\"bind_id\"")?));
    let flow_direction = is_set("\"flow_in\"") + 2 * is_set("\"flow_out\"");
    (flow_direction != 0).then(|| LegacyEvent { bind_id, flow_direction, ..LegacyEvent::default() })
}

fn legacy(event: &TimelineEvent) -> LegacyEvent {
    let id2 = field(event, "\"id2\"").and_then(|id| serde_json::from_str::<Value>(id).ok());
    let scoped_id = |scope| Some(id_number(&id2.as_ref()?.get(scope)?.to_string()));
    let is_instant = matches!(event.kind, b'i' | b'I' | b'R');
    LegacyEvent {
        phase: if is_instant { b'i' } else { event.kind }.into(),
        unscoped_id: field(event, "\"id\"").map(id_number).or_else(|| scoped_id("global")),
        local_id: scoped_id("local"),
        bind_to_enclosing: field(event, "\"bp\"") == Some("\"e\""),
        instant_event_scope: match field(event, "\"s\"") {
            _ if !is_instant => 0,
            Some("\"g\"") => 1,
            Some("\"p\"") => 2,
            _ => 3,
        },
        ..bound_arrow(event).unwrap_or_default()
    }
}

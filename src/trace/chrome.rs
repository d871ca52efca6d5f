//! Writes events as Chrome trace JSON. Each event is one line, and starts with the comma before it.
//!
//! The profiler calls it for a JSON capture, and `binary` when it reads a binary one.

use rustc_hash::FxHashMap;

use super::phases::{self, Phase};
use crate::base::clock::{Scale, Ticks};
use crate::trace::lanes::{Disjoint, Nested};
use crate::trace::recorder::ThreadInfo;
use crate::trace::text::{put, put_microseconds, put_number};
use crate::trace::{Event, Label, MarkerScope, Name, Request, Side};

/// A label, escaped for the inside of a JSON string.
struct EscapedLabel {
    category: String,
    text: String,
}

/// A thread of the program, or the requests of one peer: some lanes, each with a track.
#[derive(Default)]
struct TrackGroup<L> {
    lanes: L,
    tracks: Vec<u32>,
}

/// The events of one file.
pub struct ChromeWriter {
    out: Output,
    labels: Vec<Option<EscapedLabel>>,
    threads: FxHashMap<u32, TrackGroup<Nested>>,
    peers: FxHashMap<(Side, u32), TrackGroup<Disjoint>>,
    /// The end that all the events of one request share.
    arguments: Vec<u8>,
}

struct Output {
    text: Vec<u8>,
    /// `,"pid":123,"tid":`
    place: String,
    tracks: u32,
}

fn escape(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

impl EscapedLabel {
    fn new(label: &Label) -> Self {
        Self { category: escape(&label.category), text: escape(&label.text) }
    }
}

fn slot(labels: &mut Vec<Option<EscapedLabel>>, name: Name) -> &mut Option<EscapedLabel> {
    if labels.len() <= name.index() {
        labels.resize_with(name.index() + 1, || None);
    }
    &mut labels[name.index()]
}

fn label(labels: &mut Vec<Option<EscapedLabel>>, name: Name) -> &EscapedLabel {
    slot(labels, name).get_or_insert_with(|| EscapedLabel::new(&name.label()))
}

impl Output {
    /// Writes all of an event but its last fields and its closing brace.
    #[inline]
    fn open(&mut self, kind: &str, category: &str, name: &[&str], track: u32, at: u64) {
        put(&mut self.text, &[",\n{\"ph\":\"", kind, "\",\"cat\":\"", category, "\",\"name\":\""]);
        put(&mut self.text, name);
        self.text.push(b'"');
        put_number(&mut self.text, &self.place, track);
        put_microseconds(&mut self.text, ",\"ts\":", at);
    }

    #[inline]
    fn span(&mut self, category: &str, name: &[&str], track: u32, start: u64, end: u64, rest: &[u8]) {
        self.open("X", category, name, track, start);
        put_microseconds(&mut self.text, ",\"dur\":", end - start);
        self.text.extend_from_slice(rest);
    }

    fn metadata(&mut self, kind: &str, track: u32, name: &str) {
        put(&mut self.text, &[",\n{\"ph\":\"M\",\"name\":\"", kind, "\""]);
        put_number(&mut self.text, &self.place, track);
        put(&mut self.text, &[",\"args\":{\"name\":\"", &escape(name), "\"}}"]);
    }

    /// The track of a lane. A new one is named first.
    #[inline]
    fn track(&mut self, tracks: &mut Vec<u32>, lane: usize, name: impl Fn() -> String) -> u32 {
        while tracks.len() <= lane {
            self.tracks += 1;
            tracks.push(self.tracks);
            let suffix = if tracks.len() > 1 { format!(" ({})", tracks.len()) } else { String::new() };
            self.metadata("thread_name", self.tracks, &(name() + &suffix));
        }
        tracks[lane]
    }
}

impl ChromeWriter {
    /// A writer whose text is the start of a file.
    pub fn new(pid: u32, process: &str) -> Self {
        let mut out = Output { text: Vec::new(), place: format!(",\"pid\":{pid},\"tid\":"), tracks: 0 };
        out.metadata("process_name", 0, process);
        // The first event has no comma before it.
        out.text.splice(..1, *b"{\"traceEvents\":[");
        Self {
            out,
            labels: Vec::new(),
            threads: FxHashMap::default(),
            peers: FxHashMap::default(),
            arguments: Vec::new(),
        }
    }

    /// What a flush's requests must be sorted by. Several threads end one peer's requests, and lanes are
    /// reused only in order of time.
    pub fn request_order(request: &Request) -> Ticks {
        request.end
    }

    /// Has `name` stand for `label`, whatever it stands for in this process.
    pub fn set_label(&mut self, name: Name, label: &Label) {
        *slot(&mut self.labels, name) = Some(EscapedLabel::new(label));
    }

    /// Drops the cached labels of names that have been freed.
    pub fn forget(&mut self, names: &[Name]) {
        for name in names {
            self.labels.get_mut(name.index()).and_then(Option::take);
        }
    }

    /// The text written since it was last cleared.
    pub fn text(&mut self) -> &mut Vec<u8> {
        &mut self.out.text
    }

    pub fn name_process(&mut self, name: &str) {
        self.out.metadata("process_name", 0, name);
    }

    /// Writes the events of one thread.
    pub fn events(&mut self, source: &ThreadInfo, events: &[Event], scale: &Scale) {
        let out = &mut self.out;
        let thread = self.threads.entry(source.number).or_default();
        let thread_name = || source.name().to_owned();
        for event in events {
            let EscapedLabel { category, text } = label(&mut self.labels, event.name());
            match *event {
                Event::Span { start, end, .. } => {
                    let (start, end) = scale.interval(start, end);
                    let track = out.track(&mut thread.tracks, thread.lanes.place(start, end), thread_name);
                    out.span(category, &[text], track, start, end, b"}");
                }
                Event::Counter { at, value, .. } => {
                    let track = out.track(&mut thread.tracks, 0, thread_name);
                    out.open("C", category, &[text], track, scale.ns(at));
                    put_number(&mut out.text, ",\"args\":{\"value\":", value);
                    put(&mut out.text, &["}}"]);
                }
                Event::Marker { at, scope, .. } => {
                    let track = out.track(&mut thread.tracks, 0, thread_name);
                    out.open("i", category, &[text], track, scale.ns(at));
                    let scope = match scope {
                        MarkerScope::Global => "g",
                        MarkerScope::Process => "p",
                        MarkerScope::Thread => "t",
                    };
                    put(&mut out.text, &[",\"s\":\"", scope, "\"}"]);
                }
            }
        }
    }

    /// Writes a span for the request, and inside it one for each phase.
    pub fn request(&mut self, request: &Request, scale: &Scale) {
        let (whole, phases) = phases::expand(request, scale);
        let key = &label(&mut self.labels, request.key).text;
        let arguments = &mut self.arguments;
        let (direction, peer) = match request.side {
            Side::Worker => ("to ", "server"),
            Side::Server => ("from ", "worker"),
            Side::Local => ("store", ""),
        };
        arguments.clear();
        put(arguments, &[",\"args\":{\"op\":\"", whole.name, "\",\"key\":\"", key]);
        put_number(arguments, "\",\"round\":", request.round);
        put_number(arguments, ",\"bytes\":", request.bytes);
        if request.side != Side::Local {
            put(arguments, &[",\"peer\":\""]);
            put_number(arguments, peer, request.peer);
            put_number(arguments, "\",\"id\":", request.id);
        }
        put(arguments, &[if request.is_async { ",\"async\":true}}" } else { "}}" }]);

        let group = self.peers.entry((request.side, request.peer)).or_default();
        let name = || {
            if peer.is_empty() { direction.to_owned() } else { format!("{direction}{peer}{}", request.peer) }
        };
        let track = self.out.track(&mut group.tracks, group.lanes.place(whole.start, whole.end), name);
        self.out.span("request", &[whole.name, " ", key], track, whole.start, whole.end, arguments);
        for Phase { name, start, end } in phases {
            self.out.span("phase", &[name], track, start, end, arguments);
        }
    }
}

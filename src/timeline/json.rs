//! Streams the events of a Chrome trace, in object or array form, through a bounded buffer. Both passes,
//! `scan` and `merge`, read through it.

use std::io::{ErrorKind, Read};

use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Deserializer;

use super::event::{RawEvent, whole_number};
use super::repair::{self, MAX_EVENT_BYTES, Repairs};
use crate::base::{Error, Result, bail, ensure, error};
use crate::trace::{Description, FORMAT_VERSION, Origin};

const READ_BYTES: usize = 1 << 20;
/// The most that one event, or one other member of the file, may take.
const MAX_VALUE_BYTES: usize = 64 << 20;

/// What a file holds beside its events.
#[derive(Default)]
pub struct FileMetadata {
    pub description: Option<Description>,
    /// PyTorch counts its timestamps from this many nanoseconds after 1970.
    pub base_time: Option<i64>,
    /// What PyTorch says of the process.
    pub pytorch: Origin,
    pub cut_short: bool,
    pub repairs: Repairs,
}

/// Why reading stopped early.
enum ReadError {
    CutShort,
    /// The next value is not what it should be.
    BadValue(Error),
    Failed(Error),
}

impl From<Error> for ReadError {
    fn from(error: Error) -> Self {
        ReadError::Failed(error)
    }
}

struct JsonReader<R> {
    source: R,
    buffer: Vec<u8>,
    /// The next byte to look at, and how many bytes came before the buffer.
    at: usize,
    passed: u64,
    ended: bool,
    has_events: bool,
}

/// Calls `visit` with each event.
pub fn read(source: impl Read, mut visit: impl FnMut(&RawEvent) -> Result<()>) -> Result<FileMetadata> {
    let mut reader =
        JsonReader { source, buffer: Vec::new(), at: 0, passed: 0, ended: false, has_events: false };
    let mut metadata = FileMetadata::default();
    match reader.file(&mut metadata, &mut visit) {
        Ok(()) => ensure!(reader.has_events, "it is JSON but not a trace: it has no traceEvents"),
        Err(ReadError::CutShort) if reader.has_events => metadata.cut_short = true,
        Err(ReadError::CutShort) if reader.position() == 0 => bail!("the file is empty"),
        Err(ReadError::CutShort) => bail!("it ends before any event"),
        Err(ReadError::BadValue(error) | ReadError::Failed(error)) => return Err(error),
    }
    Ok(metadata)
}

impl<R: Read> JsonReader<R> {
    fn file(
        &mut self,
        metadata: &mut FileMetadata,
        visit: &mut dyn FnMut(&RawEvent) -> Result<()>,
    ) -> Result<(), ReadError> {
        self.refill()?;
        if self.buffer.starts_with(b"\xff\xfe") || self.buffer.starts_with(b"\xfe\xff") {
            return Err(error!("it is UTF-16; save it as UTF-8").into());
        }
        self.at = if self.buffer.starts_with(b"\xef\xbb\xbf") { 3 } else { 0 };
        match self.peek()? {
            b'[' => self.events(&mut metadata.repairs, visit)?,
            b'{' => self.members(metadata, visit)?,
            _ => return Err(error!("it is not a Chrome trace: it does not begin with {{ or [").into()),
        }
        match self.peek() {
            Err(ReadError::CutShort) => Ok(()),
            other => Err(other.map_or_else(
                |stop| stop,
                |_| self.malformed("there is more after the end of the trace").into(),
            )),
        }
    }

    fn members(
        &mut self,
        metadata: &mut FileMetadata,
        visit: &mut dyn FnMut(&RawEvent) -> Result<()>,
    ) -> Result<(), ReadError> {
        self.at += 1;
        while self.next_item(b'}')? {
            let name: String = self.value()?;
            if self.peek()? != b':' {
                return Err(self.malformed("expected a colon").into());
            }
            self.at += 1;
            match name.as_str() {
                "traceEvents" if self.peek()? == b'[' => self.events(&mut metadata.repairs, visit)?,
                "kvscope" => metadata.description = Some(describe(self.value()?)?),
                "baseTimeNanoseconds" => metadata.base_time = number_in(&name, &self.value()?)?,
                "distributedInfo" => {
                    let info = self.value::<serde_json::Value>()?;
                    // PyTorch gives -1 for a process outside the group.
                    let count = |name| -> Result<Option<u32>> {
                        Ok(number_in(name, &info[name])?.and_then(|number| number.try_into().ok()))
                    };
                    metadata.pytorch.rank = count("rank")?;
                    metadata.pytorch.workers = count("world_size")?;
                }
                "host_name" => {
                    metadata.pytorch.host =
                        self.value::<serde_json::Value>()?.as_str().unwrap_or_default().into()
                }
                _ => drop(self.value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }

    fn events(
        &mut self,
        repairs: &mut Repairs,
        visit: &mut dyn FnMut(&RawEvent) -> Result<()>,
    ) -> Result<(), ReadError> {
        (self.at, self.has_events) = (self.at + 1, true);
        while self.next_item(b']')? {
            let parsed = self.parse(|text| {
                let mut events = Deserializer::from_slice(text).into_iter::<RawEvent>();
                events
                    .next()
                    .transpose()
                    .map(|event| event.map(|event| (visit(&event), events.byte_offset())))
            });
            match parsed {
                Err(ReadError::BadValue(error)) => self.recover(error, repairs, visit)?,
                visited => visited??,
            }
        }
        Ok(())
    }

    /// Repairs the malformed event that comes next, or else moves on to the one after it.
    fn recover(
        &mut self,
        error: Error,
        repairs: &mut Repairs,
        visit: &mut dyn FnMut(&RawEvent) -> Result<()>,
    ) -> Result<(), ReadError> {
        if self.buffer.len() - self.at < MAX_EVENT_BYTES
            && let Err(failed @ ReadError::Failed(_)) = self.refill()
        {
            return Err(failed);
        }
        let text = &self.buffer[self.at..];
        if let Some((escaped, used)) = repair::escape_strings(text)
            && let Ok(event) = serde_json::from_str::<RawEvent>(&escaped)
        {
            self.at += used;
            repairs.repaired += 1;
            return Ok(visit(&event)?);
        }
        self.at += repair::next_event(text).ok_or(error)?;
        repairs.skipped += 1;
        Ok(())
    }

    /// Moves to the next item of an array or object, or past its `closer`. Writers that append to a
    /// file leave stray commas, so any number will do.
    fn next_item(&mut self, closer: u8) -> Result<bool, ReadError> {
        while self.peek()? == b',' {
            self.at += 1;
        }
        let closed = self.peek()? == closer;
        self.at += usize::from(closed);
        Ok(!closed)
    }

    fn value<T: DeserializeOwned>(&mut self) -> Result<T, ReadError> {
        self.parse(|text| {
            let mut values = Deserializer::from_slice(text).into_iter::<T>();
            // A number at the end of the buffer may go on.
            Ok(values
                .next()
                .transpose()?
                .map(|value| (value, values.byte_offset()))
                .filter(|&(_, used)| used < text.len()))
        })
    }

    /// Calls `parse` with more and more text, until it returns a result and how much that took.
    fn parse<T>(
        &mut self,
        mut parse: impl FnMut(&[u8]) -> serde_json::Result<Option<(T, usize)>>,
    ) -> Result<T, ReadError> {
        loop {
            match parse(&self.buffer[self.at..]) {
                Ok(Some((value, used))) => {
                    self.at += used;
                    return Ok(value);
                }
                // The parser does not always know a number that was cut from one that is wrong.
                Err(error) if !error.is_eof() && !self.is_at_cut(&error) => {
                    let error = error.to_string();
                    let cause = error.rsplit_once(" at line ").map_or("", |(cause, _)| cause);
                    return Err(ReadError::BadValue(self.malformed(cause)));
                }
                _ => self.refill()?,
            }
        }
    }

    fn is_at_cut(&self, error: &serde_json::Error) -> bool {
        let mut lines =
            self.buffer[self.at..].split(|&byte| byte == b'\n').skip(error.line().saturating_sub(1));
        error.is_syntax()
            && lines.next().is_some_and(|line| error.column() >= line.len())
            && lines.next().is_none()
    }

    /// The next byte that is not white space.
    fn peek(&mut self) -> Result<u8, ReadError> {
        loop {
            match self.buffer.get(self.at) {
                Some(byte) if byte.is_ascii_whitespace() => self.at += 1,
                Some(&byte) => return Ok(byte),
                None => self.refill()?,
            }
        }
    }

    fn refill(&mut self) -> Result<(), ReadError> {
        self.passed += self.buffer.drain(..std::mem::take(&mut self.at)).len() as u64;
        let held = self.buffer.len();
        if held > MAX_VALUE_BYTES {
            return Err(self
                .malformed(&format!("a value is over the limit of {} MiB", MAX_VALUE_BYTES >> 20))
                .into());
        }
        let wanted = if self.ended { 0 } else { READ_BYTES.max(held) };
        match self.source.by_ref().take(wanted as u64).read_to_end(&mut self.buffer) {
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => return Err(Error::new(error).into()),
            outcome => self.ended |= outcome.is_err(),
        }
        if self.buffer.len() > held { Ok(()) } else { Err(ReadError::CutShort) }
    }

    fn position(&self) -> u64 {
        self.passed + self.at as u64
    }

    fn malformed(&self, cause: &str) -> Error {
        error!("it is not a valid trace: at byte {}, {cause}", self.position())
    }
}

/// The value of a member that may be missing. Without it the file would be another process's, or from another time.
fn number_in(name: &str, member: &serde_json::Value) -> Result<Option<i64>> {
    let number = whole_number(&member.to_string());
    ensure!(number.is_some() || member.is_null(), "its {name} is {member}, which is not a whole number");
    Ok(number)
}

fn describe(member: serde_json::Value) -> Result<Description> {
    let version = member["version"].as_u64().unwrap_or(0);
    ensure!(
        version <= FORMAT_VERSION.into(),
        "its format version is {version}, and this kvscope reads up to {FORMAT_VERSION}; upgrade kvscope"
    );
    serde_json::from_value(member).map_err(|cause| error!("its kvscope member is malformed: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRACE: &str = "\u{feff}{\"schema\": 1.5,\r\n\"traceEvents\": [\r\n{\"ph\":\"X\",\"name\":\"é\\\"]\",\"ts\":-1.25e2},\r\n\
                         {\"ph\":\"i\",\"args\":{\"a\":[true,null]}}, ],\"baseTimeNanoseconds\":1234}";

    fn count(text: &[u8]) -> Result<(usize, FileMetadata)> {
        let mut events = 0;
        let metadata = read(text, |_| {
            events += 1;
            Ok(())
        });
        metadata.map(|metadata| (events, metadata))
    }

    #[test]
    fn a_trace_cut_anywhere_keeps_its_complete_events() {
        let ends: Vec<usize> = ["e2}", "]}}"].iter().map(|end| TRACE.find(end).unwrap() + 3).collect();
        for cut in TRACE.find('[').unwrap() + 1..=TRACE.len() {
            let (events, metadata) = count(&TRACE.as_bytes()[..cut]).unwrap();
            assert_eq!(
                (events, metadata.cut_short),
                (ends.iter().filter(|&&end| end <= cut).count(), cut < TRACE.len())
            );
            assert!(metadata.base_time.is_none_or(|time| time == 1234));
        }
    }

    #[test]
    fn events_may_straddle_the_buffer() {
        let event = format!("{{\"name\":\"{}\",\"ts\":12.5}},", "x".repeat(READ_BYTES / 1000));
        assert_eq!(count(format!("[{}]", event.repeat(3000)).as_bytes()).unwrap().0, 3000);
    }

    /// The names of the events, when the one between two good ones is `event`.
    fn names_around(event: &[u8], padding: usize) -> (Vec<String>, Repairs) {
        let first = format!("{{\"traceEvents\": [{{\"name\": \"first\"}},{}", " ".repeat(padding));
        let text =
            [first.as_bytes(), event, b",\n{\"name\": \"last\"}], \"baseTimeNanoseconds\": 5}"].concat();
        let mut names = Vec::new();
        let metadata = read(&text[..], |event| {
            names.push(super::super::event::unquote(event.name).into_owned());
            Ok(())
        });
        let metadata = metadata.unwrap();
        assert_eq!((metadata.base_time, metadata.cut_short), (Some(5), false));
        (names, metadata.repairs)
    }

    #[test]
    fn a_name_that_was_not_escaped_is_repaired_wherever_the_buffer_ends() {
        let names: [&[u8]; 8] = [
            b"say \"hi\"",
            b"5\" disk",
            b"\"",
            b"f(\"a\", \"b\")",
            b"d[\"k\"] {\"a\": 1}",
            b"tab\tand\nline\x01",
            b"C:\\Users\\user",
            b"caf\xe9",
        ];
        for name in names {
            let event =
                [b"{\n  \"ph\": \"X\", \"name\": \"", name, b"\",\n  \"args\": {\"a\": [\"x\\\"\", {}]}\n}"]
                    .concat();
            for padding in [0, READ_BYTES - 70, READ_BYTES - 80] {
                let (read, repairs) = names_around(&event, padding);
                assert_eq!(read, ["first", &String::from_utf8_lossy(name), "last"]);
                assert_eq!(repairs, Repairs { repaired: 1, skipped: 0 });
            }
        }
    }

    #[test]
    fn an_event_that_cannot_be_repaired_is_skipped() {
        for event in [
            r#"{"name": "a", "args": {"group": , "b": {"name": 1}}}"#,
            r#"{"name": "{"a": "b", "c": 1}", "ts": 1}"#,
        ] {
            let (names, repairs) = names_around(event.as_bytes(), 0);
            assert_eq!(names, ["first", "last"]);
            assert_eq!(repairs, Repairs { repaired: 0, skipped: 1 });
        }
    }

    #[test]
    fn other_files_are_refused_with_the_cause() {
        for (text, cause) in [
            ("", "empty"),
            ("a,b\n1,2", "does not begin"),
            ("{\"a\": 1}", "no traceEvents"),
            ("[1, 2]", "expected a trace event"),
            ("[{\"a\": x}, {}]", "at byte 1"),
            ("[] []", "more after the end"),
            ("{\"traceEvents\":[],\"kvscope\":{\"version\":99}}", "upgrade kvscope"),
            ("{\"traceEvents\":[],\"distributedInfo\":{\"rank\":\"n/a\"}}", "its rank is \"n/a\""),
        ] {
            let error = count(text.as_bytes()).err().unwrap().to_string();
            assert!(error.contains(cause), "{text:?}: {error}");
        }
    }
}

//! Prints each pod's log behind its node's name, for the `monitor`. A stream may break at any time, so each
//! one after the first goes on from the timestamp at which the last one ended.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::kubectl::{Call, Kubectl};
use super::manifests::CONTAINER;
use super::pod::Pod;
use crate::console::{LabelledOutput, OutputStream, warn};

/// The pause before another stream doubles with each failure in a row, from the first of these to the second.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];
/// How often to ask for the rest of an ended pod's log.
const LAST_ATTEMPTS: u32 = 2;
const MAX_TIMESTAMP: u64 = 64;

/// How far a log has been printed.
#[derive(Clone, Default)]
struct LogPosition {
    /// The latest line's. One machine's timestamps sort as text.
    timestamp: String,
    /// How many bytes have had that timestamp.
    bytes: usize,
}

impl LogPosition {
    /// Hands `print` what a stream has beyond this position, without the timestamps.
    fn advance(&mut self, mut stream: impl BufRead, mut print: impl FnMut(&[u8])) -> io::Result<()> {
        let mut repeated = Some(self.clone());
        loop {
            let mut word = Vec::new();
            stream.by_ref().take(MAX_TIMESTAMP).read_until(b' ', &mut word)?;
            if word.is_empty() || stream.fill_buf()?.is_empty() {
                return Ok(());
            }
            let timestamp = std::str::from_utf8(&word).ok().and_then(|word| word.strip_suffix(' '));
            match timestamp.filter(|text| text.len() >= 20 && text.as_bytes()[10] == b'T') {
                Some(timestamp) => {
                    repeated.take_if(|end| *timestamp > *end.timestamp);
                    let is_old = repeated.as_ref().is_some_and(|end| *timestamp < *end.timestamp);
                    if is_old {
                        stream.skip_until(b'\n')?;
                        continue;
                    } else if timestamp != self.timestamp {
                        *self = Self { timestamp: timestamp.to_owned(), bytes: 0 };
                    }
                }
                // The kubelet's own complaints have none.
                None => print(&word),
            }
            self.print_line(&mut stream, repeated.as_mut().map_or(&mut 0, |end| &mut end.bytes), &mut print)?;
        }
    }

    /// Prints up to the next line's end, but for the first `repeated` bytes.
    fn print_line(
        &mut self,
        stream: &mut impl BufRead,
        repeated: &mut usize,
        print: &mut impl FnMut(&[u8]),
    ) -> io::Result<()> {
        loop {
            let piece = stream.fill_buf()?.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default();
            let skipped = piece.len().min(*repeated);
            *repeated -= skipped;
            if skipped < piece.len() {
                self.bytes += piece.len() - skipped;
                print(&piece[skipped..]);
            }
            let is_last = piece.last().is_none_or(|&byte| byte == b'\n');
            let length = piece.len();
            stream.consume(length);
            if is_last {
                return Ok(());
            }
        }
    }
}

struct PodLog {
    printer: Arc<Mutex<(LogPosition, LabelledOutput)>>,
    /// The stream, and whether the pod had ended before it began. Only such a one is sure to have everything.
    stream: Option<(Call<()>, bool)>,
    paused_until: Instant,
    last_attempts: u32,
    /// The pause after the last stream, if that one failed.
    failure_pause: Option<Duration>,
}

impl PodLog {
    fn new(pod: &Pod) -> Self {
        let output = LabelledOutput::new(&pod.node.to_string(), OutputStream::Out);
        Self {
            printer: Arc::new(Mutex::new((LogPosition::default(), output))),
            stream: None,
            paused_until: Instant::now(),
            last_attempts: 0,
            failure_pause: None,
        }
    }

    /// Returns whether the log is over.
    fn advance(&mut self, kubectl: &Kubectl, pod: &Pod) -> bool {
        let has_ended = !pod.is_running();
        let (outcome, is_last) = match &mut self.stream {
            Some((call, is_last)) => (call.poll(), *is_last),
            None if Instant::now() < self.paused_until && (!has_ended || self.last_attempts > 0) => {
                return false;
            }
            None => (self.open(kubectl, pod).err().map(Err), has_ended),
        };
        let Some(outcome) = outcome else { return false };
        self.stream = None;
        self.last_attempts += u32::from(is_last);
        // A deleted pod's log goes with it.
        if let (Err(cause), None, false) = (&outcome, self.failure_pause, pod.is_deleted) {
            warn(format!("cannot read the log of {}: {cause}; trying again", pod.node));
        }
        let pause = self.failure_pause.map_or(PAUSES[0], |pause| PAUSES[1].min(2 * pause));
        self.failure_pause = outcome.is_err().then_some(pause);
        self.paused_until = Instant::now() + self.failure_pause.unwrap_or(PAUSES[0]);
        let is_over = is_last && (outcome.is_ok() || pod.is_deleted || self.last_attempts == LAST_ATTEMPTS);
        if is_over {
            self.printer.lock().1.write(&[]);
        }
        is_over
    }

    fn open(&mut self, kubectl: &Kubectl, pod: &Pod) -> kvscope::Result<()> {
        let mut arguments =
            ["logs", &pod.name, "--container", CONTAINER, "--timestamps"].map(str::to_owned).to_vec();
        arguments.extend(pod.is_running().then(|| "--follow".to_owned()));
        let since = self.printer.lock().0.timestamp.clone();
        arguments.extend((!since.is_empty()).then(|| format!("--since-time={since}")));
        let printer = self.printer.clone();
        let call = kubectl.start(&arguments, Vec::new(), move |stream| {
            let (position, output) = &mut *printer.lock();
            position.advance(stream, |text| output.write(text))
        })?;
        self.stream = Some((call, !pod.is_running()));
        Ok(())
    }
}

/// The logs of a job's pods.
pub struct Logs<'a> {
    kubectl: &'a Kubectl,
    /// By the pod's uid. There is none once it is over.
    logs: BTreeMap<String, Option<PodLog>>,
}

impl<'a> Logs<'a> {
    pub fn new(kubectl: &'a Kubectl) -> Self {
        Self { kubectl, logs: BTreeMap::new() }
    }

    pub fn follow(&mut self, pod: &Pod) {
        let has_run =
            pod.is_running() || pod.exit().is_some_and(|exit| exit.code.is_some() && !exit.is_hopeless);
        if has_run && !self.logs.contains_key(&pod.uid) {
            self.logs.insert(pod.uid.clone(), Some(PodLog::new(pod)));
        }
        if let Some(log) = self.logs.get_mut(&pod.uid) {
            log.take_if(|log| log.advance(self.kubectl, pod));
        }
    }

    /// Whether some of this pod's log may be still to come.
    pub fn is_open(&self, pod: &Pod) -> bool {
        self.logs.get(&pod.uid).is_some_and(Option::is_some)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOG: &str = "2030-01-01T00:00:00.100000000Z one\n\
                       2030-01-01T00:00:00.200000000Z two words\n\
                       2030-01-01T00:00:00.200000000Z \n\
                       2030-01-01T00:00:00.200000000Z two words\n\
                       2030-01-01T00:00:00.300000000Z unfinished";

    #[test]
    fn a_stream_that_breaks_anywhere_is_resumed_without_a_gap_or_a_repeat() {
        for cut in 0..=LOG.len() {
            let mut position = LogPosition::default();
            let mut printed = Vec::new();
            for stream in [&LOG[..cut], &LOG[..cut / 2], LOG, LOG] {
                let stream = io::BufReader::with_capacity(3, stream.as_bytes());
                position.advance(stream, |text| printed.extend_from_slice(text)).unwrap();
            }
            assert_eq!(String::from_utf8_lossy(&printed), "one\ntwo words\n\ntwo words\nunfinished", "{cut}");
        }
    }

    #[test]
    fn a_line_without_a_timestamp_is_printed_whole() {
        let mut printed = Vec::new();
        let line = b"unable to retrieve container logs\n";
        LogPosition::default().advance(&line[..], |text| printed.extend_from_slice(text)).unwrap();
        assert_eq!(printed, line);
    }
}

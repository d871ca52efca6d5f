//! Runs `kubectl`, which is the launcher's only way to the cluster. Objects go through its input, never in
//! its arguments.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use kvscope::{Error, Result};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;

use crate::console::print_error;
use crate::launch::process::die_with_us;
use crate::limits::explain;
use crate::signals::{STOPS, Signals};

const POLL_PERIOD: Duration = Duration::from_millis(5);
/// How long a call may take. With its own `--request-timeout`, kubectl would not find a pod's credentials.
const TIMEOUT: Duration = Duration::from_secs(120);
/// The same after a request to stop. A second Ctrl-C should not leave the job running.
const HURRIED_TIMEOUT: Duration = Duration::from_secs(10);
/// How much of kubectl's messages is kept.
const MAX_MESSAGES: u64 = 16 << 10;

/// kubectl for one cluster and namespace.
#[derive(Default)]
pub struct Kubectl {
    /// The options that choose those.
    pub target: Vec<String>,
}

impl Kubectl {
    /// Fixes the context and the namespace, since the user may switch to others while the job runs. A launcher
    /// in a pod has no context.
    pub fn new(context: Option<&str>, namespace: Option<&str>) -> Result<Self> {
        let given = Self { target: Vec::from_iter(context.map(|name| format!("--context={name}"))) };
        let view =
            given.start(&["config", "view", "--minify", "--output=json"], Vec::new(), read_all)?.wait();
        let config: Value = view.ok().and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default();
        let current = &config["contexts"][0];
        let context = context.or(current["name"].as_str());
        let namespace = namespace.or(current["context"]["namespace"].as_str()).or(context.map(|_| "default"));
        let options = [("context", context), ("namespace", namespace)];
        let target = options.into_iter().filter_map(|(option, value)| Some(format!("--{option}={}", value?)));
        Ok(Self { target: target.collect() })
    }

    /// Applies the strategic merge patch in `file`, without asking any cluster.
    pub fn patch_locally(object: &Value, file: &Path) -> Result<Value> {
        let options =
            ["patch", "--local", "--filename=-", "--type=strategic", "--output=json", "--patch-file"];
        let arguments = [&options.map(OsStr::new)[..], &[file.as_os_str()]].concat();
        let patched = Self::default().start(&arguments, object.to_string().into(), read_all)?.wait();
        patched
            .and_then(|text| serde_json::from_slice(&text).map_err(Error::new))
            .map_err(|cause| Error::new(format!("cannot apply the patch {}: {cause}", file.display())))
    }

    /// Runs it to its end, and prints its warnings. A request to stop stays queued, and shortens the wait.
    pub fn run(&self, what: &str, arguments: &[&str], input: String, signals: &Signals) -> Result<()> {
        let mut call = self.start(arguments, input.into(), read_all)?;
        let mut deadline = Instant::now() + TIMEOUT;
        let mut stop = None;
        let outcome = loop {
            match call.poll() {
                Some(outcome) => break outcome,
                None if Instant::now() > deadline => break Err(Error::new("gave up waiting for kubectl")),
                None => {}
            }
            if let Some(signal) = signals.next(POLL_PERIOD).filter(|signal| STOPS.contains(signal)) {
                stop.get_or_insert(signal);
                deadline = deadline.min(Instant::now() + HURRIED_TIMEOUT);
            }
        };
        stop.map(|signal| signals.sender().send(signal));
        outcome.map_err(|cause| Error::new(format!("cannot {what}: {cause}")))?;
        call.messages().lines().for_each(|line| print_error(&format!("[kubectl] {line}")));
        Ok(())
    }

    /// Starts it. A thread gives it the `input`, and then has `read` take its output.
    pub fn start<T: Send + 'static>(
        &self,
        arguments: &[impl AsRef<OsStr>],
        input: Vec<u8>,
        read: impl FnOnce(BufReader<ChildStdout>) -> io::Result<T> + Send + 'static,
    ) -> Result<Call<T>> {
        let start = || {
            let messages = tempfile::tempfile()?;
            let mut command = Command::new("kubectl");
            command.args(&self.target).args(arguments);
            // In a group of its own, it does not get the terminal's Ctrl-C.
            command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(messages.try_clone()?)
                .process_group(0);
            die_with_us(&mut command);
            let mut call = Call { child: command.spawn()?, reader: None, messages, is_reaped: false };
            let pipes = call.child.stdin.take().zip(call.child.stdout.take());
            let (mut stdin, stdout) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
            call.reader = Some(std::thread::Builder::new().spawn(move || {
                // If it does not take its input, its status says why.
                stdin.write_all(&input).ok();
                drop(stdin);
                read(BufReader::new(stdout))
            })?);
            Ok(call)
        };
        start().map_err(|cause: io::Error| Error::new(format!("cannot run kubectl: {}", explain(&cause))))
    }
}

fn read_all(mut output: BufReader<ChildStdout>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    output.read_to_end(&mut bytes).map(|_| bytes)
}

/// One run of kubectl. Dropping it kills that.
pub struct Call<T> {
    child: Child,
    reader: Option<JoinHandle<io::Result<T>>>,
    messages: File,
    is_reaped: bool,
}

impl<T> Call<T> {
    /// What was read, once and only once kubectl has ended.
    pub fn poll(&mut self) -> Option<Result<T>> {
        self.reader.as_ref().filter(|reader| reader.is_finished())?;
        let status = self.child.try_wait().transpose()?;
        self.is_reaped = true;
        let read = self.reader.take()?.join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into()));
        let messages = self.messages();
        // It logs each attempt that it repeats, in lines such as `E0131 12:00:00.123456 ...`.
        let is_log = |line: &str| line.starts_with(['E', 'W', 'I']) && line.get(1..5).is_some_and(is_number);
        let lines: Vec<&str> = messages.lines().map(str::trim).filter(|line| !is_log(line)).collect();
        Some(match (status, read) {
            (Ok(status), Ok(value)) if status.success() => Ok(value),
            (Ok(status), _) if !status.success() && !lines.is_empty() => Err(Error::new(lines.join(" "))),
            (Err(cause), _) | (_, Err(cause)) => {
                Err(Error::new(format!("cannot read from kubectl: {cause}")))
            }
            (Ok(status), _) => Err(Error::new(format!("kubectl failed ({status})"))),
        })
    }

    /// For a call that needs no cluster, and so ends soon.
    fn wait(mut self) -> Result<T> {
        loop {
            match self.poll() {
                Some(outcome) => return outcome,
                None => std::thread::sleep(POLL_PERIOD),
            }
        }
    }

    fn messages(&self) -> String {
        let mut file = &self.messages;
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.take(MAX_MESSAGES).read_to_end(&mut bytes)).ok();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

fn is_number(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

impl<T> Drop for Call<T> {
    fn drop(&mut self) {
        // The group is ours until its leader is reaped.
        if !self.is_reaped {
            kill_process_group(Pid::from_child(&self.child), Signal::KILL).ok();
            self.child.wait().ok();
        }
    }
}

//! The launcher's end of the `channel` to one agent. It stands in for a local process in the supervisor.

use std::fs::File;
use std::io::{self, BufRead, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use kvscope::internal::CaptureFormat;
use kvscope::{Error, Result};
use parking_lot::Mutex;
use signal_hook::consts::SIGCHLD;

use super::channel::{AgentHello, AgentMessage, Assignment};
use crate::console::{LabelledOutput, OutputStream, warn};
use crate::launch::condition::Condition;
use crate::launch::exit::NodeExit;
use crate::launch::job::NodeName;
use crate::signals::STOPS;

/// What an agent is to run.
pub struct RemoteTask {
    pub node: NodeName,
    pub host: String,
    pub assignment: Assignment,
    /// Where the node's traces go, but for their extensions.
    pub trace: Option<PathBuf>,
}

/// An agent that has said hello, and waits to be started.
pub struct PendingAgent {
    pub hello: AgentHello,
    pub reader: Box<dyn BufRead + Send>,
    pub writer: File,
}

#[derive(Default)]
struct AgentState {
    exit: Mutex<Option<NodeExit>>,
    condition: Mutex<Condition>,
    /// Whether someone else has signalled the agent, and whether to stop.
    is_warned: AtomicBool,
    is_stopping: AtomicBool,
    received: AtomicU64,
    closed: AtomicBool,
    /// When a ping was sent, if nothing has arrived since.
    pinged: Mutex<Option<Instant>>,
    /// Whether a message is being printed or stored. That can block, and then nothing more is read.
    is_busy: AtomicBool,
}

/// A node that an agent runs.
pub struct AgentConnection {
    pub host: String,
    writer: File,
    state: Arc<AgentState>,
}

impl AgentConnection {
    /// Starts the node. `wake` gets `SIGCHLD` when its state changes.
    pub fn start(
        task: &RemoteTask,
        predecessors: u32,
        agent: PendingAgent,
        wake: Sender<i32>,
    ) -> Result<Self> {
        let assignment = Assignment { predecessors, ..task.assignment.clone() };
        let payload = serde_json::to_vec(&assignment).map_err(Error::new)?;
        let PendingAgent { reader, writer, .. } = agent;
        let agent = Self { host: task.host.clone(), writer, state: Arc::default() };
        let node = task.node;
        let trace = TraceDownload { stem: task.trace.clone(), file: None };
        let state = agent.state.clone();
        let listen = move || {
            listen(node, reader, &state, trace, &wake);
            state.closed.store(true, Ordering::Release);
            wake.send(SIGCHLD).ok();
        };
        std::thread::Builder::new().spawn(listen).map_err(Error::new)?;
        agent.send(AgentMessage::Start(payload));
        Ok(agent)
    }

    /// If the connection is lost, the listening thread says so.
    fn send(&self, message: AgentMessage) {
        message.write(&self.writer).ok();
    }

    pub fn signal(&self, signal: i32) {
        self.send(AgentMessage::Signal(signal));
    }

    pub fn clear(&self) {
        self.send(AgentMessage::Clear(()));
    }

    /// Has the agent start another node, in the place of one that has ended.
    pub fn restart(&self, predecessors: u32) {
        *self.state.exit.lock() = None;
        *self.state.condition.lock() = Condition::default();
        self.send(AgentMessage::Restart(predecessors));
    }

    /// Asks for the node's condition, unless the connection has ended or an answer is still to come.
    pub fn ping(&self) {
        let mut pinged = self.state.pinged.lock();
        if !self.is_closed() && pinged.is_none() {
            *pinged = Some(Instant::now());
            drop(pinged);
            self.send(AgentMessage::Ping(()));
        }
    }

    /// For how long the agent has sent nothing since [`Self::ping`], although we were listening.
    pub fn silence(&self) -> Option<Duration> {
        let pinged = *self.state.pinged.lock();
        pinged.filter(|_| !self.state.is_busy.load(Ordering::SeqCst)).map(|time| time.elapsed())
    }

    /// The last answer to [`Self::ping`].
    pub fn condition(&self) -> Condition {
        let condition = *self.state.condition.lock();
        Condition { is_gone: condition.is_gone || self.is_closed(), ..condition }
    }

    pub fn is_warned(&self) -> bool {
        self.state.is_warned.load(Ordering::Relaxed)
    }

    /// An agent that has been asked to stop is about to lose its host, or its allocation.
    pub fn can_restart(&self) -> bool {
        !self.is_closed() && !self.state.is_stopping.load(Ordering::Relaxed)
    }

    pub fn exit(&self) -> Option<NodeExit> {
        let is_closed = self.is_closed();
        self.state.exit.lock().clone().or(is_closed.then_some(NodeExit::Disconnected))
    }

    /// How many messages have arrived.
    pub fn received(&self) -> u64 {
        self.state.received.load(Ordering::Relaxed)
    }

    /// Whether nothing more will arrive.
    pub fn is_closed(&self) -> bool {
        self.state.closed.load(Ordering::Acquire)
    }
}

fn listen(
    node: NodeName,
    mut reader: impl BufRead,
    state: &AgentState,
    mut trace: TraceDownload,
    wake: &Sender<i32>,
) {
    let end = |exit| {
        state.exit.lock().get_or_insert(exit);
        wake.send(SIGCHLD).ok();
    };
    let mut stdout = LabelledOutput::new(&node.to_string(), OutputStream::Out);
    let mut stderr = LabelledOutput::new(&node.to_string(), OutputStream::Err);
    while let Ok(message) = AgentMessage::read(&mut reader) {
        state.received.fetch_add(1, Ordering::Relaxed);
        state.is_busy.store(true, Ordering::SeqCst);
        *state.pinged.lock() = None;
        match message {
            AgentMessage::Stdout(chunk) => stdout.write(&chunk),
            AgentMessage::Stderr(chunk) => stderr.write(&chunk),
            AgentMessage::Exited(status) => end(NodeExit::Exited(ExitStatus::from_raw(status))),
            AgentMessage::Failed(cause) => end(NodeExit::NotStarted(cause)),
            AgentMessage::Trace(piece) => trace.add(&piece),
            AgentMessage::Condition(condition) => *state.condition.lock() = condition,
            AgentMessage::Warned(signal) => {
                state.is_warned.store(true, Ordering::Relaxed);
                state.is_stopping.fetch_or(STOPS.contains(&signal), Ordering::Relaxed);
            }
            AgentMessage::Done(())
            | AgentMessage::Start(_)
            | AgentMessage::Signal(_)
            | AgentMessage::Ping(())
            | AgentMessage::Clear(())
            | AgentMessage::Restart(_) => break,
        }
        state.is_busy.store(false, Ordering::SeqCst);
    }
    // A connection that was lost may have left a line unfinished.
    stdout.write(&[]);
    stderr.write(&[]);
}

/// Traces as they arrive. A node that never joined has none, so each file is made at its first piece.
struct TraceDownload {
    stem: Option<PathBuf>,
    file: Option<File>,
}

impl TraceDownload {
    fn add(&mut self, piece: &[u8]) {
        let Some(stem) = &self.stem else { return };
        if piece.is_empty() {
            self.file = None;
            return;
        }
        let file = self.file.take().map_or_else(|| create_beside_others(stem, CaptureFormat::of(piece)), Ok);
        if let Err(cause) = file.and_then(|file| self.file.insert(file).write_all(piece)) {
            warn(format!("cannot write the trace {}: {cause}", stem.display()));
            self.stem = None;
        }
    }
}

/// Makes `worker0.kvcap`, or after a predecessor's, `worker0.2.kvcap` and so on, as the library does.
fn create_beside_others(stem: &Path, format: CaptureFormat) -> io::Result<File> {
    let mut path = stem.with_extension(format.extension());
    let mut number = 1;
    loop {
        match File::create_new(&path) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => number += 1,
            created => return created,
        }
        path = stem.with_extension(format!("{number}.{}", format.extension()));
    }
}

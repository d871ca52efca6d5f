//! The launcher's end of the `channel` to one agent. It stands in for a local process in the supervisor.

use std::fs::File;
use std::io::{self, BufRead, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};

use kvscope::internal::CaptureFormat;
use kvscope::{Error, Result};
use signal_hook::consts::SIGCHLD;

use super::channel::{AgentHello, AgentMessage};
use crate::console::{LabelledOutput, OutputStream, warn};
use crate::launch::job::NodeName;

/// A node's exit status, or why it has none.
pub type NodeExit = Result<ExitStatus, String>;

/// An agent that has said hello, and waits to be started.
pub struct PendingAgent {
    pub hello: AgentHello,
    pub reader: Box<dyn BufRead + Send>,
    pub writer: File,
}

#[derive(Default)]
struct AgentState {
    exit: OnceLock<NodeExit>,
    received: AtomicU64,
    closed: AtomicBool,
    /// Whether a ping has been sent and nothing has arrived since.
    is_pinged: AtomicBool,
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
    /// Starts the node. Its trace goes to `trace` plus an extension, and `wake` gets `SIGCHLD` when its state changes.
    pub fn start(
        node: NodeName,
        agent: PendingAgent,
        payload: Vec<u8>,
        trace: Option<PathBuf>,
        wake: Sender<i32>,
    ) -> Result<Self> {
        let PendingAgent { hello, reader, writer } = agent;
        let agent = Self { host: hello.host, writer, state: Arc::default() };
        let state = agent.state.clone();
        let listen = move || {
            listen(node, reader, &state, TraceDownload { path: trace, file: None }, &wake);
            state.exit.get_or_init(|| Err("the launcher lost its connection to the host".to_owned()));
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

    /// Asks for a sign of life, unless the connection has already ended.
    pub fn ping(&self) {
        if !self.is_closed() {
            self.state.is_pinged.store(true, Ordering::SeqCst);
            self.send(AgentMessage::Ping(()));
        }
    }

    /// Whether the agent has sent nothing since [`Self::ping`], although we were listening.
    pub fn is_silent(&self) -> bool {
        self.state.is_pinged.load(Ordering::SeqCst) && !self.state.is_busy.load(Ordering::SeqCst)
    }

    pub fn exit(&self) -> Option<NodeExit> {
        self.state.exit.get().cloned()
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
        state.exit.set(exit).ok();
        wake.send(SIGCHLD).ok();
    };
    let mut stdout = LabelledOutput::new(&node.to_string(), OutputStream::Out);
    let mut stderr = LabelledOutput::new(&node.to_string(), OutputStream::Err);
    while let Ok(message) = AgentMessage::read(&mut reader) {
        state.received.fetch_add(1, Ordering::Relaxed);
        state.is_busy.store(true, Ordering::SeqCst);
        state.is_pinged.store(false, Ordering::SeqCst);
        match message {
            AgentMessage::Stdout(chunk) => stdout.write(&chunk),
            AgentMessage::Stderr(chunk) => stderr.write(&chunk),
            AgentMessage::Exited(status) => end(Ok(ExitStatus::from_raw(status))),
            AgentMessage::Failed(cause) => end(Err(cause)),
            AgentMessage::Trace(piece) => trace.add(&piece),
            AgentMessage::Ping(()) => {}
            AgentMessage::Done(()) | AgentMessage::Start(_) | AgentMessage::Signal(_) => break,
        }
        state.is_busy.store(false, Ordering::SeqCst);
    }
    // A connection that was lost may have left a line unfinished.
    stdout.write(&[]);
    stderr.write(&[]);
}

/// A trace as it arrives. A node that never joined has none, so the file is made at the first piece.
struct TraceDownload {
    path: Option<PathBuf>,
    file: Option<File>,
}

impl TraceDownload {
    fn add(&mut self, piece: &[u8]) {
        let Some(path) = &mut self.path else { return };
        if self.file.is_none() {
            path.set_extension(CaptureFormat::of(piece).extension());
        }
        let file = self.file.take().map_or_else(|| File::create(&path), io::Result::Ok);
        if let Err(cause) = file.and_then(|file| self.file.insert(file).write_all(piece)) {
            warn(format!("cannot write {}: {cause}", path.display()));
            self.path = None;
        }
    }
}

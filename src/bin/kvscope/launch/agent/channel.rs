//! What the launcher's `connection` and an agent's `run` say to each other. Both must be the same version.
//!
//! The agent begins with one line, its [`AgentHello`]. Then both send [`AgentMessage`]s, each a 32-bit
//! length and that many bytes of protobuf.

use std::ffi::OsString;
use std::io::{self, BufRead, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};

use kvscope::internal::BlockingTls;
use prost::Message as _;
use serde::{Deserialize, Serialize};

use crate::launch::condition::Condition;
use crate::launch::job::JobSpec;
use crate::launch::torch::TorchRank;

/// The variable in which mpirun and srun bring an agent its [`AgentBootstrap`].
pub const BOOTSTRAP_VARIABLE: &str = "KVSCOPE_AGENT";
/// The suffix counts changes to this file's formats, so that two builds of one version cannot misread
/// each other.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "+6");
/// Marks the hello, since a shell's startup files may print before it.
const MARK: &str = "kvscope-agent ";
/// How much may come before the hello's end.
const MAX_PREAMBLE: u64 = 1 << 16;
/// Room for the longest command that a system can run.
const MAX_MESSAGE: u32 = 16 << 20;

/// All that an agent needs to run any node. It holds the token, so it goes through ssh's input or under TLS, and
/// never on a command line. Only a job without TLS has it in the environment of mpirun's and srun's tasks.
#[derive(Clone, Deserialize, Serialize)]
pub struct LaunchPlan {
    pub job: JobSpec,
    pub scheduler: SocketAddr,
    /// Where the node runs.
    pub directory: OsString,
    pub profile: bool,
}

/// What the launcher tells an agent once every task has one.
#[derive(Clone, Deserialize, Serialize)]
pub struct Assignment {
    pub task: usize,
    /// Absent if the agent's bootstrap has it.
    pub plan: Option<LaunchPlan>,
    /// Absent for a server.
    pub torch_rank: Option<TorchRank>,
    /// How many nodes have had this task before.
    pub predecessors: u32,
}

/// Tells the tasks of one mpirun or srun how to call the launcher.
#[derive(Deserialize, Serialize)]
pub struct AgentBootstrap {
    pub version: String,
    pub launcher: SocketAddr,
    /// Shows that a caller is one of those tasks.
    pub key: String,
    /// The task that has rank 0 in this run.
    pub first_task: usize,
    /// Absent in a job with TLS.
    pub plan: Option<LaunchPlan>,
    /// The launcher's, in a job with TLS.
    pub certificate: Option<Vec<u8>>,
}

/// The two directions of a channel.
pub type Halves = (Box<dyn Read + Send>, Box<dyn Write + Send>);

pub fn plain_halves(stream: TcpStream) -> io::Result<Halves> {
    Ok((Box::new(stream.try_clone()?), Box::new(stream)))
}

pub fn encrypted_halves(stream: BlockingTls) -> Halves {
    (Box::new(stream.clone()), Box::new(stream))
}

#[derive(Default, Deserialize, Serialize)]
pub struct AgentHello {
    /// The bootstrap's key, and the task that it gives this agent.
    pub claim: Option<(String, usize)>,
    /// In a job with TLS, that of its `announcement`.
    pub secret: Option<String>,
    pub host: String,
    /// Where the ssh connection came from.
    pub client: Option<IpAddr>,
    /// The host's own address on the way to the launcher, and a port that is kept free there.
    pub address: Option<IpAddr>,
    pub free_port: u16,
}

impl AgentHello {
    pub fn write(&self, mut writer: impl Write) -> io::Result<()> {
        writer.write_all(format!("\n{MARK}{VERSION} {}\n", serde_json::to_string(self)?).as_bytes())
    }

    /// Nothing, if the other end is no agent or never started.
    pub fn read(reader: impl BufRead) -> Option<Result<Self, String>> {
        let mut lines = reader.take(MAX_PREAMBLE).split(b'\n').map_while(Result::ok);
        let line = lines.find(|line| line.starts_with(MARK.as_bytes()))?;
        match str::from_utf8(&line[MARK.len()..]).ok()?.split_once(' ')? {
            (VERSION, json) => serde_json::from_str(json).ok().map(Ok),
            (version, _) => Some(Err(format!("it has kvscope {version}, and the launcher is {VERSION}"))),
        }
    }
}

/// All that follows the hello, in either direction.
#[derive(prost::Oneof)]
pub enum AgentMessage {
    /// To the agent: run your node. This holds its [`Assignment`], as JSON.
    #[prost(bytes, tag = "1")]
    Start(Vec<u8>),
    /// To the agent: pass this on to the node. `SIGKILL` also ends the agent.
    #[prost(int32, tag = "2")]
    Signal(i32),
    /// The next bytes of the node's standard output, or none at its end.
    #[prost(bytes, tag = "3")]
    Stdout(Vec<u8>),
    /// The same of its standard error.
    #[prost(bytes, tag = "4")]
    Stderr(Vec<u8>),
    /// The node's wait status.
    #[prost(int32, tag = "5")]
    Exited(i32),
    /// Why the node could not be run.
    #[prost(string, tag = "6")]
    Failed(String),
    /// The next piece of a trace, or none at its end. Each node that the agent has run may have one.
    #[prost(bytes, tag = "7")]
    Trace(Vec<u8>),
    /// The agent has left no process, and has sent all that it had.
    #[prost(message, tag = "8")]
    Done(()),
    /// To the agent: answer with the node's condition, which also shows that your host can be reached.
    #[prost(message, tag = "9")]
    Ping(()),
    #[prost(message, tag = "10")]
    Condition(Condition),
    /// To the agent: your node has ended, so kill what is left of it.
    #[prost(message, tag = "11")]
    Clear(()),
    /// To the agent: start another node in its place, which has this many predecessors.
    #[prost(uint32, tag = "12")]
    Restart(u32),
    /// Before the node's status: someone else had sent the agent this signal, which it passed on.
    #[prost(int32, tag = "13")]
    Warned(i32),
}

#[derive(prost::Message)]
struct AgentFrame {
    #[prost(oneof = "AgentMessage", tags = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13")]
    message: Option<AgentMessage>,
}

impl AgentMessage {
    pub fn write(self, mut writer: impl Write) -> io::Result<()> {
        let frame = AgentFrame { message: Some(self) };
        let mut bytes = (frame.encoded_len() as u32).to_le_bytes().to_vec();
        frame.encode(&mut bytes)?;
        writer.write_all(&bytes)
    }

    pub fn read(mut reader: impl Read) -> io::Result<Self> {
        let mut length = [0; 4];
        reader.read_exact(&mut length)?;
        let length = u32::from_le_bytes(length);
        if length > MAX_MESSAGE {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut bytes = vec![0; length as usize];
        reader.read_exact(&mut bytes)?;
        AgentFrame::decode(&bytes[..])?.message.ok_or_else(|| io::ErrorKind::InvalidData.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_version_is_named() {
        let error = AgentHello::read(&b"Welcome\nkvscope-agent 0.0.1 anything\n"[..]).unwrap().err().unwrap();
        assert!(error.starts_with("it has kvscope 0.0.1"), "{error}");
    }
}

//! `kvscope agent`, the far end of the `channel`: runs one node, and kills it if the launcher goes.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use kvscope::internal::host_name;
use kvscope::{Error, Result};
use parking_lot::Mutex;
use signal_hook::consts::{SIGCHLD, SIGKILL, SIGUSR1, SIGUSR2};
use tempfile::TempDir;

use super::channel::{
    AgentBootstrap, AgentHello, AgentMessage, Assignment, BOOTSTRAP_VARIABLE, LaunchPlan, VERSION,
};
use crate::console::{OutputStream, warn};
use crate::launch::process::{self, ProcessGroup};
use crate::launch::signals::Signals;
use crate::launch::variables::is_set_for;
use crate::launch::{address, ports};
use crate::limits;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the last lines may take to reach the launcher.
const LAST_LINES: Duration = Duration::from_secs(10);
const TRACE_PIECE: u64 = 1 << 18;

/// The way to the launcher. If that has gone the reading thread finds out, so failures are ignored.
#[derive(Clone)]
struct LauncherConnection(Arc<Mutex<File>>);

impl LauncherConnection {
    fn send(&self, message: AgentMessage) {
        message.write(&*self.0.lock()).ok();
    }
}

/// The node's fate goes to the launcher and not into the exit status, which would have mpirun or srun
/// kill the other agents.
pub fn run_agent() -> Result<()> {
    let bootstrap = std::env::var(BOOTSTRAP_VARIABLE).ok().map(|text| read_bootstrap(&text)).transpose()?;
    let task = bootstrap
        .as_ref()
        .map(|bootstrap| task_rank().map(|rank| bootstrap.first_task + rank))
        .transpose()?;
    let ssh_end = |field| std::env::var("SSH_CONNECTION").ok()?.split(' ').nth(field)?.parse().ok();
    let free_port = ports::reserve(Ipv4Addr::UNSPECIFIED.into(), 1)?.remove(0);
    let hello = AgentHello {
        claim: bootstrap.as_ref().map(|bootstrap| bootstrap.key.clone()).zip(task),
        host: host_name(),
        client: ssh_end(0),
        address: bootstrap
            .as_ref()
            .map_or_else(|| ssh_end(2), |bootstrap| address::towards(bootstrap.launcher).ok()),
        free_port: free_port.address.port(),
    };
    let (reader, writer) = connect(bootstrap.as_ref())?;
    let mut reader = BufReader::new(reader);
    let Ok(AgentMessage::Start(payload)) =
        hello.write(&writer).and_then(|()| AgentMessage::read(&mut reader))
    else {
        // The launcher could not place the whole job, and has said why.
        return Ok(());
    };
    let malformed = || Error::new("the launcher's plan is malformed");
    let mut assignment: Assignment = serde_json::from_slice(&payload).map_err(|_| malformed())?;
    let plan = bootstrap.map(|bootstrap| bootstrap.plan).or(assignment.plan.take()).ok_or_else(malformed)?;
    // PyTorch listens at worker 0's.
    let _free_port = (assignment.task == 0).then_some(free_port);

    // Slurm warns of a time limit with a user signal, which is meant for the node.
    let signals = Signals::watch(&[SIGUSR1, SIGUSR2])?;
    let queue = signals.sender();
    let launcher = LauncherConnection(Arc::new(Mutex::new(writer)));
    let replies = launcher.clone();
    std::thread::Builder::new().spawn(move || listen(reader, &queue, &replies)).map_err(Error::new)?;
    if let Err(error) = run_node(&plan, &assignment, &signals, &launcher) {
        launcher.send(AgentMessage::Failed(error.to_string()));
    }
    launcher.send(AgentMessage::Done(()));
    Ok(())
}

/// Puts the launcher's signals in the `queue`, and `SIGKILL` when the launcher goes.
fn listen(mut reader: impl Read, queue: &Sender<i32>, launcher: &LauncherConnection) {
    loop {
        match AgentMessage::read(&mut reader) {
            Ok(AgentMessage::Signal(signal)) => queue.send(signal).unwrap_or_default(),
            Ok(ping @ AgentMessage::Ping(())) => {
                // The answer may wait behind output that nobody reads, which must not hold up a signal.
                let launcher = launcher.clone();
                std::thread::Builder::new().spawn(move || launcher.send(ping)).ok();
            }
            _ => break,
        }
    }
    queue.send(SIGKILL).ok();
}

fn read_bootstrap(text: &str) -> Result<AgentBootstrap> {
    let bootstrap =
        serde_json::from_str(text).ok().filter(|bootstrap: &AgentBootstrap| bootstrap.version == VERSION);
    let host = host_name();
    bootstrap.ok_or_else(|| {
        Error::new(format!("{host} has kvscope {VERSION}, and the launcher is another version"))
    })
}

/// Open MPI's comes first, because mpirun may itself be running under Slurm.
fn task_rank() -> Result<usize> {
    let rank = ["OMPI_COMM_WORLD_RANK", "SLURM_PROCID"].iter().find_map(|name| std::env::var(name).ok());
    rank.and_then(|rank| rank.parse().ok())
        .ok_or_else(|| Error::new("neither Open MPI nor Slurm gave this task a rank"))
}

/// The two directions to the launcher: a new connection, or without a bootstrap, those that ssh gave.
fn connect(bootstrap: Option<&AgentBootstrap>) -> Result<(File, File)> {
    let copy = |end: &dyn AsFd| end.as_fd().try_clone_to_owned().map(File::from).map_err(Error::new);
    let Some(AgentBootstrap { launcher, .. }) = bootstrap else {
        return Ok((copy(&io::stdin())?, copy(&io::stdout())?));
    };
    let stream = TcpStream::connect_timeout(launcher, CONNECT_TIMEOUT).and_then(address::keep_alive);
    let stream = stream.map_err(|cause| {
        Error::new(format!(
            "{} cannot reach the launcher at {launcher}: {cause}; {}",
            host_name(),
            address::ADVICE
        ))
    })?;
    Ok((copy(&stream)?, OwnedFd::from(stream).into()))
}

/// Runs the node until the launcher sends `SIGKILL` or goes, and then sends its trace.
fn run_node(
    plan: &LaunchPlan,
    assignment: &Assignment,
    signals: &Signals,
    launcher: &LauncherConnection,
) -> Result<()> {
    let traces = plan.profile.then(|| TempDir::with_prefix("kvscope-")).transpose();
    let traces =
        traces.map_err(|cause| Error::new(format!("cannot make a directory for the trace: {cause}")))?;
    let process = start_node(plan, assignment, traces.as_ref().map(TempDir::path), launcher)?;
    let mut running = true;
    loop {
        match signals.next(Duration::MAX) {
            Some(SIGKILL) | None => break,
            Some(SIGCHLD) => {}
            Some(signal) => process.signal(signal),
        }
        if running && let Some(status) = process.status() {
            launcher.send(AgentMessage::Exited(status.into_raw()));
            running = false;
        }
    }
    process::end_all([process], LAST_LINES);
    if let Some(Err(cause)) = traces.map(|traces| send_trace(traces.path(), launcher)) {
        warn(format!("cannot read the trace on {}: {cause}", host_name()));
    }
    Ok(())
}

fn start_node(
    plan: &LaunchPlan,
    assignment: &Assignment,
    traces: Option<&Path>,
    launcher: &LauncherConnection,
) -> Result<ProcessGroup> {
    let node = *plan
        .job
        .tasks()
        .get(assignment.task)
        .ok_or_else(|| Error::new("there are more tasks than nodes"))?;
    let mut command = plan.job.command(node, plan.scheduler, traces)?;
    assignment.torch_rank.iter().for_each(|rank| rank.apply(&mut command));
    let directory = std::fs::canonicalize(&plan.directory)
        .and_then(|directory| std::env::set_current_dir(&directory).map(|()| directory));
    let directory = directory.map_err(|cause| {
        Error::new(format!(
            "cannot enter {}: {cause}; share it, or use --sync-dst-dir",
            plan.directory.display()
        ))
    })?;
    command.env("PWD", directory).env_remove(BOOTSTRAP_VARIABLE);
    // Left to itself, a stock node would take the first interface, whether or not that leads anywhere.
    if !is_set_for(&command, "DMLC_INTERFACE") {
        let own = address::towards(plan.scheduler).map_err(|cause| {
            Error::new(format!(
                "no route to the scheduler at {}: {cause}; {}",
                plan.scheduler,
                address::ADVICE
            ))
        })?;
        command.env("DMLC_NODE_HOST", own.to_string());
    }
    limits::allow_open_files(plan.job.open_files());
    process::adopt_orphans();
    ProcessGroup::start_node(&node.to_string(), command, |stream| {
        let launcher = launcher.clone();
        move |chunk: &[u8]| {
            launcher.send(match stream {
                OutputStream::Out => AgentMessage::Stdout(chunk.to_vec()),
                OutputStream::Err => AgentMessage::Stderr(chunk.to_vec()),
            })
        }
    })
}

/// Sends the one trace in `directory`, if the node made it. A hidden file is unfinished.
fn send_trace(directory: &Path, launcher: &LauncherConnection) -> io::Result<()> {
    let mut entries = directory.read_dir()?.flatten();
    let Some(entry) = entries.find(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")) else {
        return Ok(());
    };
    let file = File::open(entry.path())?;
    loop {
        let mut piece = Vec::new();
        if (&file).take(TRACE_PIECE).read_to_end(&mut piece)? == 0 {
            return Ok(());
        }
        launcher.send(AgentMessage::Trace(piece));
    }
}

//! `kvscope agent`, the far end of the `channel`: runs one node and any replacements, and kills it if the
//! launcher goes.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use kvscope::internal::{BlockingTls, host_name};
use kvscope::{Error, Result};
use parking_lot::Mutex;
use signal_hook::consts::{SIGCHLD, SIGKILL};
use tempfile::TempDir;

use super::announcement::announce;
use super::channel::{
    AgentBootstrap, AgentHello, AgentMessage, Assignment, BOOTSTRAP_VARIABLE, Halves, LaunchPlan, VERSION,
    encrypted_halves, plain_halves,
};
use crate::console::{OutputStream, warn};
use crate::launch::job::REPLACEMENT_VARIABLE;
use crate::launch::process::{self, ProcessGroup};
use crate::launch::variables::is_set_for;
use crate::launch::{address, ports};
use crate::limits;
use crate::signals::Signals;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the last lines may take to reach the launcher.
const LAST_LINES: Duration = Duration::from_secs(10);
const TRACE_PIECE: u64 = 1 << 18;

/// The way to the launcher. If that has gone the reading thread finds out, so failures are ignored.
#[derive(Clone)]
struct LauncherConnection(Arc<Mutex<Box<dyn Write + Send>>>);

impl LauncherConnection {
    fn send(&self, message: AgentMessage) {
        message.write(&mut *self.0.lock()).ok();
    }

    /// A message may wait behind output that nobody reads, which must not hold up a signal.
    fn send_later(&self, message: AgentMessage) {
        let launcher = self.clone();
        std::thread::Builder::new().spawn(move || launcher.send(message)).ok();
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
    let has_tls = bootstrap.as_ref().is_some_and(|bootstrap| bootstrap.certificate.is_some());
    let hello = AgentHello {
        claim: bootstrap.as_ref().map(|bootstrap| bootstrap.key.clone()).zip(task),
        secret: has_tls.then(announce).transpose()?,
        host: host_name(),
        client: ssh_end(0),
        address: bootstrap
            .as_ref()
            .map_or_else(|| ssh_end(2), |bootstrap| address::towards(bootstrap.launcher).ok()),
        free_port: free_port.address.port(),
    };
    let (reader, mut writer) = connect(bootstrap.as_ref())?;
    let mut reader = BufReader::new(reader);
    let Ok(AgentMessage::Start(payload)) =
        hello.write(&mut writer).and_then(|()| AgentMessage::read(&mut reader))
    else {
        // The launcher could not place the whole job, and has said why.
        return Ok(());
    };
    let malformed = || Error::new("the launcher's plan is malformed");
    let mut assignment: Assignment = serde_json::from_slice(&payload).map_err(|_| malformed())?;
    let plan =
        bootstrap.and_then(|bootstrap| bootstrap.plan).or(assignment.plan.take()).ok_or_else(malformed)?;
    // PyTorch listens at worker 0's.
    let _free_port = (assignment.task == 0).then_some(free_port);

    let signals = Signals::watch()?;
    let wake = signals.sender();
    let (sender, orders) = channel();
    let launcher = LauncherConnection(Arc::new(Mutex::new(writer)));
    std::thread::Builder::new().spawn(move || listen(reader, &sender, &wake)).map_err(Error::new)?;
    if let Err(error) = run_nodes(&plan, assignment, &signals, &orders, &launcher) {
        launcher.send(AgentMessage::Failed(error.to_string()));
    }
    launcher.send(AgentMessage::Done(()));
    Ok(())
}

/// Queues the launcher's messages as `orders`, and `SIGKILL` when the launcher goes.
fn listen(mut reader: impl Read, orders: &Sender<AgentMessage>, wake: &Sender<i32>) {
    let messages = std::iter::from_fn(|| AgentMessage::read(&mut reader).ok());
    for message in messages.chain([AgentMessage::Signal(SIGKILL)]) {
        orders.send(message).ok();
        wake.send(SIGCHLD).ok();
    }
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
fn connect(bootstrap: Option<&AgentBootstrap>) -> Result<Halves> {
    let copy = |end: &dyn AsFd| end.as_fd().try_clone_to_owned().map(File::from).map_err(Error::new);
    let Some(AgentBootstrap { launcher, certificate, .. }) = bootstrap else {
        return Ok((Box::new(copy(&io::stdin())?), Box::new(copy(&io::stdout())?)));
    };
    let stream = TcpStream::connect_timeout(launcher, CONNECT_TIMEOUT).and_then(address::keep_alive);
    let stream = stream.map_err(|cause| {
        Error::new(format!(
            "{} cannot reach the launcher at {launcher}: {cause}; {}",
            host_name(),
            address::ADVICE
        ))
    })?;
    let Some(certificate) = certificate else { return plain_halves(stream).map_err(Error::new) };
    BlockingTls::connect(stream, certificate).map(encrypted_halves).map_err(|cause| {
        Error::new(format!("{} cannot use TLS with the launcher at {launcher}: {cause}", host_name()))
    })
}

/// Runs the node and its replacements until the launcher sends `SIGKILL` or goes, and then sends their traces.
fn run_nodes(
    plan: &LaunchPlan,
    mut assignment: Assignment,
    signals: &Signals,
    orders: &Receiver<AgentMessage>,
    launcher: &LauncherConnection,
) -> Result<()> {
    let traces = plan.profile.then(|| TempDir::with_prefix("kvscope-")).transpose();
    let traces =
        traces.map_err(|cause| Error::new(format!("cannot make a directory for the trace: {cause}")))?;
    let directory = std::fs::canonicalize(&plan.directory)
        .and_then(|directory| std::env::set_current_dir(&directory).map(|()| directory));
    let directory = directory.map_err(|cause| {
        Error::new(format!(
            "cannot enter {}: {cause}; share it, or use --sync-dst-dir",
            plan.directory.display()
        ))
    })?;
    let outcome = loop {
        let process =
            match start_node(plan, &assignment, &directory, traces.as_ref().map(TempDir::path), launcher) {
                Ok(process) => process,
                Err(error) => break Err(error),
            };
        let restart = watch_node(&process, plan.scheduler.port(), signals, orders, launcher);
        process::end_all([process], LAST_LINES);
        let Some(predecessors) = restart else { break Ok(()) };
        assignment.predecessors = predecessors;
    };
    if let Some(Err(cause)) = traces.map(|traces| send_traces(traces.path(), launcher)) {
        warn(format!("cannot read the trace on {}: {cause}", host_name()));
    }
    outcome
}

/// Passes on signals and reports the node's exit. Returns the predecessors of the next node, if there is one.
fn watch_node(
    process: &ProcessGroup,
    scheduler_port: u16,
    signals: &Signals,
    orders: &Receiver<AgentMessage>,
    launcher: &LauncherConnection,
) -> Option<u32> {
    let mut running = true;
    let mut warnings = BTreeSet::new();
    loop {
        for order in orders.try_iter() {
            match order {
                AgentMessage::Signal(signal) if signal != SIGKILL => process.signal(signal),
                AgentMessage::Ping(()) => {
                    launcher.send_later(AgentMessage::Condition(process.tree().condition(scheduler_port)));
                }
                AgentMessage::Clear(()) => process.signal(SIGKILL),
                AgentMessage::Restart(predecessors) => return Some(predecessors),
                _ => return None,
            }
        }
        if running && let Some(status) = process.status() {
            warnings.iter().for_each(|&signal| launcher.send(AgentMessage::Warned(signal)));
            launcher.send(AgentMessage::Exited(status.into_raw()));
            running = false;
        }
        // Slurm signals its tasks, which are the agents, and means their nodes.
        if let Some(signal) = Some(signals.next(Duration::MAX)?).filter(|&signal| signal != SIGCHLD) {
            warnings.insert(signal);
            process.signal(signal);
        }
    }
}

fn start_node(
    plan: &LaunchPlan,
    assignment: &Assignment,
    directory: &Path,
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
    command.env(REPLACEMENT_VARIABLE, assignment.predecessors.to_string());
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
    ProcessGroup::start_node(&node.to_string(), &mut command, |stream| {
        let launcher = launcher.clone();
        move |chunk: &[u8]| {
            launcher.send(match stream {
                OutputStream::Out => AgentMessage::Stdout(chunk.to_vec()),
                OutputStream::Err => AgentMessage::Stderr(chunk.to_vec()),
            })
        }
    })
}

/// Sends the traces that the nodes made in `directory`, the oldest first. A hidden file is unfinished.
fn send_traces(directory: &Path, launcher: &LauncherConnection) -> io::Result<()> {
    let mut names: Vec<_> = directory.read_dir()?.flatten().map(|entry| entry.file_name()).collect();
    names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
    names.sort_by_key(|name| (name.len(), name.clone()));
    for name in names {
        let file = File::open(directory.join(name))?;
        loop {
            let mut piece = Vec::new();
            let length = (&file).take(TRACE_PIECE).read_to_end(&mut piece)?;
            launcher.send(AgentMessage::Trace(piece));
            if length == 0 {
                break;
            }
        }
    }
    Ok(())
}

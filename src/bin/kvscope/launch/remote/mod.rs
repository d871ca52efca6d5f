//! Runs a job's servers and workers on a cluster. The scheduler stays with the launcher.
//!
//! `ssh` or `tasks` makes the commands that start one `agent` for each node. The `rendezvous` runs them and
//! waits for every agent, and the `supervisor` then takes over. A `login` replaces an agent that is lost.

mod rendezvous;
mod spawner;
mod ssh;
mod tasks;

use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;

use kvscope::internal::host_name;
use kvscope::{Error, Result};

use self::rendezvous::{AgentListener, AgentRendezvous};
use self::spawner::{Spawner, agent_command};
use super::address;
use super::agent::channel::{AgentBootstrap, Assignment, BOOTSTRAP_VARIABLE, LaunchPlan, VERSION};
use super::agent::connection::{AgentConnection, PendingAgent, RemoteTask};
use super::hostfile::{HostEntry, HostFile};
use super::job::{JobSpec, NodeName, own_path};
use super::login::Login;
use super::node::SupervisedNode;
use super::ports::{self, Reservation};
use super::supervisor::{JobOutcome, Supervisor};
use super::torch::TorchRank;
use crate::signals::{self, Signals, WARNINGS};

/// Who places the nodes. Without hosts, mpirun and srun choose their own.
pub enum RemoteLauncher {
    Ssh { file: HostFile, destination: Option<PathBuf> },
    Mpi(HostFile),
    Slurm(Vec<HostEntry>),
}

impl RemoteLauncher {
    /// Does what `--sync-dst-dir` asks for.
    pub fn copy_directory(&self) -> Result<()> {
        match self {
            Self::Ssh { file, destination: Some(destination) } => ssh::copy_directory(file, destination),
            _ => Ok(()),
        }
    }

    /// Runs the job once. Each node's trace ends up in `traces`.
    pub fn run(&self, job: &JobSpec, traces: Option<&Path>, signals: &Signals) -> Result<JobOutcome> {
        let here = std::env::current_dir()
            .map_err(|cause| Error::new(format!("cannot find the working directory: {cause}")))?;
        let mut files = Vec::new();
        let attempt = Attempt {
            job,
            traces,
            signals,
            here,
            chosen: address::chosen()?,
            supervisor: Supervisor::new(job, signals),
        };
        let names =
            |hosts: &[HostEntry]| hosts.iter().map(|host| host.name.clone()).chain([host_name()]).collect();
        match self {
            Self::Ssh { file, destination } => attempt.over_ssh(file, destination.as_deref()),
            Self::Mpi(file @ HostFile { hosts, .. }) => {
                attempt
                    .through_tasks(tasks::mpirun(hosts, job, &mut files)?, &file.hint(hosts), || names(hosts))
            }
            Self::Slurm(hosts) => attempt.through_tasks(tasks::srun(hosts, job), "", tasks::slurm_nodes),
        }
    }
}

/// One run of a job on a cluster.
struct Attempt<'a> {
    job: &'a JobSpec,
    traces: Option<&'a Path>,
    signals: &'a Signals,
    /// The working directory.
    here: PathBuf,
    /// The scheduler's address, if the user chose one.
    chosen: Option<IpAddr>,
    supervisor: Supervisor<'a>,
}

impl Attempt<'_> {
    /// The agents talk through ssh, and say where their connections came from. That is the scheduler's
    /// address, whatever the hosts are called in the user's ssh configuration.
    fn over_ssh(mut self, file: &HostFile, destination: Option<&Path>) -> Result<JobOutcome> {
        let directory = destination.map_or(self.here.clone().into(), ssh::from_home);
        let program = own_path()?;
        let copied = program.strip_prefix(&self.here).ok().filter(|_| destination.is_some());
        let copied = copied.map(|inside| Path::new(&directory).join(inside));
        let programs: Vec<OsString> = copied.into_iter().chain([program.clone()]).map(Into::into).collect();
        let places = ssh::place(&file.hosts, self.job);
        let mut agents = match self.gather(None, ssh::batches(file, &places, &programs))? {
            Ok(agents) => agents,
            Err(signal) => return Ok(JobOutcome::Interrupted(signal)),
        };
        agents.iter_mut().zip(&places).for_each(|(agent, host)| agent.hello.host.clone_from(&host.name));
        let clients = agents.iter().filter_map(|agent| agent.hello.client);
        let (plan, _port) =
            self.plan(self.chosen.map_or_else(|| address::first_outside(clients), Ok)?, directory)?;
        self.start(&plan, agents, places.iter().map(|host| ssh::command(host, &programs)).collect())
    }

    /// The agents find the plan in their environment, and call back from the `hosts`.
    fn through_tasks(
        mut self,
        runs: Vec<tasks::TaskRun>,
        hint: &str,
        hosts: impl Fn() -> Vec<String>,
    ) -> Result<JobOutcome> {
        let ip = self.chosen.map_or_else(|| address::facing(&hosts()), Ok)?;
        let (plan, _port) = self.plan(ip, self.here.clone().into())?;
        let listener = AgentListener::open(ip)?;
        let mut batches = Vec::new();
        for (mut command, tasks) in runs {
            let launcher = listener.address;
            let key = listener.key.clone();
            let bootstrap = AgentBootstrap {
                version: VERSION.to_owned(),
                launcher,
                key,
                first_task: tasks.start,
                plan: plan.clone(),
            };
            command.env(BOOTSTRAP_VARIABLE, serde_json::to_string(&bootstrap).map_err(Error::new)?);
            // A launcher that is itself an MPI task must not pass its own rank on to srun's.
            command.env_remove("OMPI_COMM_WORLD_RANK").args(agent_command(&[own_path()?.into()]));
            // Each catches the warnings that it can pass on, and must not die of the others.
            signals::ignore_in(&mut command, WARNINGS.to_vec());
            // Each has a batch to itself, because two mpiruns that start together race to make one directory.
            batches.push(vec![Spawner {
                name: command.get_program().display().to_string(),
                command,
                tasks,
                hint: hint.to_owned(),
                is_tolerant: self.job.resilience.is_some(),
            }]);
        }
        match self.gather(Some(listener), batches)? {
            Ok(agents) => self.start(&plan, agents, Vec::new()),
            Err(signal) => Ok(JobOutcome::Interrupted(signal)),
        }
    }

    fn plan(&self, ip: IpAddr, directory: OsString) -> Result<(LaunchPlan, Reservation)> {
        let port = ports::reserve(ip, 1)?.remove(0);
        let job = self.job.clone();
        let scheduler = self.job.scheduler_at(&port);
        Ok((LaunchPlan { job, scheduler, directory, profile: self.traces.is_some() }, port))
    }

    /// An agent for each task, or the signal that interrupted the wait for them.
    fn gather(
        &mut self,
        listener: Option<AgentListener>,
        batches: Vec<Vec<Spawner>>,
    ) -> Result<Result<Vec<PendingAgent>, i32>> {
        let mut rendezvous = AgentRendezvous::new(self.job.tasks().len(), listener);
        for batch in batches {
            if let Some(signal) = rendezvous.gather(batch, &mut self.supervisor, self.signals)? {
                return Ok(Err(signal));
            }
        }
        Ok(Ok(rendezvous.into_agents()))
    }

    /// Starts the scheduler, gives each agent its task, and waits for the job to end. Agents that came through
    /// ssh, by one of the `logins` each, are also sent the plan.
    fn start(
        mut self,
        plan: &LaunchPlan,
        agents: Vec<PendingAgent>,
        logins: Vec<Command>,
    ) -> Result<JobOutcome> {
        let scheduler = self.job.command(NodeName::Scheduler, plan.scheduler, self.traces)?;
        self.supervisor.add(SupervisedNode::local(NodeName::Scheduler, scheduler)?);
        let mut logins = logins.into_iter();
        let mut torch_ranks =
            torch_ranks(&agents[..self.job.workers.into()], plan.scheduler.ip()).into_iter();
        for (task, (node, agent)) in self.job.tasks().into_iter().zip(agents).enumerate() {
            // Each attempt's traces are kept.
            let name = match self.job.restart {
                0 => node.to_string(),
                restart => format!("{node}-restart{restart}"),
            };
            let trace = self.traces.map(|directory| directory.join(name));
            let torch_rank = torch_ranks.next().filter(|_| self.job.sets_torch_variables);
            let ssh = logins.next();
            let assignment =
                Assignment { task, plan: ssh.is_some().then(|| plan.clone()), torch_rank, predecessors: 0 };
            let task = RemoteTask { node, host: agent.hello.host.clone(), assignment, trace };
            let agent = AgentConnection::start(&task, 0, agent, self.signals.sender())?;
            self.supervisor.add(SupervisedNode::remote(node, agent, ssh.map(|ssh| Login::new(ssh, task))));
        }
        Ok(self.supervisor.wait(plan.scheduler))
    }
}

/// The places of the workers that have these agents. One that reaches us on loopback is on the `launcher`'s host.
fn torch_ranks(workers: &[PendingAgent], launcher: IpAddr) -> Vec<TorchRank> {
    let first = &workers[0].hello;
    let ip = first.address.map(|ip| ip.to_canonical()).filter(|ip| !ip.is_loopback()).unwrap_or(launcher);
    let hosts: Vec<&str> = workers.iter().map(|agent| agent.hello.host.as_str()).collect();
    TorchRank::on_hosts(SocketAddr::new(ip, first.free_port), &hosts)
}

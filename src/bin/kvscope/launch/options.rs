//! The arguments of `kvscope launch`, from which come the `job` and its `remote` launcher. Those that
//! MXNet's `launch.py` has are spelled as there.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, ValueEnum, value_parser};
use kvscope::internal::{is_pftrace, parse_steps};
use kvscope::{Error, Result};

use super::hostfile::HostFile;
use super::job::{JobSpec, Resilience};
use super::kubernetes::KubernetesOptions;
use super::remote::RemoteLauncher;
use super::tls::{TLS_VARIABLE, TOKEN_VARIABLE, TlsOptions};
use super::variables::{self, Variables};
use crate::preemption::{DEFAULT_GRACE_PERIOD, GRACE_VARIABLE, parse_grace_period};

const REPLICAS_VARIABLE: &str = "KVSCOPE_REPLICAS";
const MIN_WORKERS_VARIABLE: &str = "KVSCOPE_MIN_WORKERS";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Launcher {
    /// This machine, on loopback
    Local,
    /// The hosts of the host file, over ssh
    Ssh,
    /// Wherever Open MPI's mpirun puts them
    Mpi,
    /// Wherever Slurm's srun puts them
    Slurm,
    /// Pods of --image, through kubectl
    Kubernetes,
}

/// The arguments of `kvscope launch`.
#[derive(Args)]
pub struct Options {
    /// How many workers to run.
    #[arg(short = 'n', long = "workers", visible_alias = "num-workers", value_parser = value_parser!(u16).range(1..))]
    workers: u16,
    /// How many servers to run [default: as many as workers].
    #[arg(short = 's', long = "servers", visible_alias = "num-servers", value_parser = value_parser!(u16).range(1..))]
    servers: Option<u16>,
    /// Where the servers and workers run [default: ssh with a host file, else local].
    #[arg(long, ignore_case = true)]
    launcher: Option<Launcher>,
    /// The hosts, one a line, as in `user@node1:2222 slots=4`.
    #[arg(short = 'H', long, alias = "host-file", value_name = "FILE")]
    hostfile: Option<PathBuf>,
    /// Give every node a variable: NAME=VALUE, NAME:VALUE, or NAME for its value here.
    #[arg(long, value_name = "VARIABLE", value_parser = variable_parser())]
    env: Vec<Variables>,
    /// As --env, for the servers only.
    #[arg(long, value_name = "VARIABLE", value_parser = variable_parser())]
    env_server: Vec<Variables>,
    /// As --env, for the workers only.
    #[arg(long, value_name = "VARIABLE", value_parser = variable_parser())]
    env_worker: Vec<Variables>,
    /// Have stock MXNet workers use P3: give every node DMLC_PS_VAN_TYPE=p3 and DMLC_PS_WATER_MARK=10.
    #[arg(long)]
    p3: bool,
    /// With ssh: copy the working directory to DIR on each host, and run there.
    #[arg(long, value_name = "DIR")]
    sync_dst_dir: Option<PathBuf>,
    /// A shell command to run as each server, in place of `kvscope serve`.
    #[arg(long, value_name = "CMD")]
    server_cmd: Option<OsString>,
    /// Profile every node, write DIR/timeline.json, and print the report. A name that ends in .pftrace
    /// is the timeline itself, in Perfetto's smaller format.
    #[arg(long, value_name = "DIR")]
    profile: Option<PathBuf>,
    /// Profile only these steps, such as 10:30. Step n is every key's nth push.
    #[arg(long, value_name = "FIRST:LAST", requires = "profile", value_parser = |text: &str| parse_steps(text).map(|_| text.to_owned()))]
    profile_steps: Option<String>,
    /// Run the job again, up to this many times, if it fails. KVSCOPE_RESTART counts them for the nodes.
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(super) restarts: u32,
    /// Keep each shard on this many servers, so that the job survives the loss of one [default: KVSCOPE_REPLICAS].
    #[arg(long, value_name = "R")]
    replicas: Option<u16>,
    /// Go on while at least this many workers are left, and let new ones join [default: KVSCOPE_MIN_WORKERS].
    #[arg(long, value_name = "N")]
    min_workers: Option<u16>,
    /// Start up to this many lost servers and workers again, each in its place. It needs --replicas or --min-workers.
    /// On Kubernetes it counts for each node separately.
    #[arg(long, value_name = "N", default_value_t = 0)]
    replace: u32,
    /// After SIGTERM, SIGINT, SIGHUP or SIGQUIT, how long the workers have to save and exit while the scheduler
    /// and the servers stay [default: KVSCOPE_GRACE_PERIOD, or 30].
    #[arg(long, value_name = "SECONDS", value_parser = parse_grace_period)]
    grace_period: Option<Duration>,
    /// The scheduler's port, for `kvscope status` and `kvscope profile` [default: a free one].
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// Do not give the workers PyTorch's variables: RANK, WORLD_SIZE, MASTER_ADDR and so on.
    #[arg(long)]
    no_torch_env: bool,
    #[command(flatten)]
    tls: TlsOptions,
    /// The worker's program and its arguments. No shell reads them.
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    kubernetes: KubernetesOptions,
}

fn variable_parser() -> impl TypedValueParser<Value = Variables> {
    OsStringValueParser::new().try_map(|text| variables::parse(&text))
}

impl Options {
    fn launcher(&self) -> Launcher {
        self.launcher.unwrap_or(if self.hostfile.is_some() { Launcher::Ssh } else { Launcher::Local })
    }

    pub(super) fn job(&self) -> Result<JobSpec> {
        let forwarded = match self.launcher() {
            Launcher::Local => Vec::new(),
            Launcher::Kubernetes => variables::forwarded_to_images(),
            _ => variables::forwarded(),
        };
        let p3 = if self.p3 { variables::p3() } else { Vec::new() };
        let mut variables = [forwarded, p3, self.env.concat()].concat();
        let servers = self.servers.unwrap_or(self.workers);
        let resilience = self.resilience(servers, &mut variables)?;
        let grace_period = self.grace_period(&variables)?;
        self.job_setting(&variables, TLS_VARIABLE)?;
        let has_tls = self.tls.apply(&mut variables)?;
        Ok(JobSpec {
            workers: self.workers,
            servers,
            worker_command: self.command.clone(),
            server_line: self.server_cmd.clone(),
            variables,
            server_variables: self.env_server.concat(),
            worker_variables: self.env_worker.concat(),
            sets_torch_variables: !self.no_torch_env,
            port: self.port,
            profile_steps: self.profile_steps.clone(),
            restart: 0,
            grace_period: grace_period.unwrap_or(DEFAULT_GRACE_PERIOD),
            shields_server_line: grace_period.is_some(),
            resilience,
            has_tls,
        })
    }

    /// What the job may lose. The flags' values are added to the nodes' `variables`.
    fn resilience(&self, servers: u16, variables: &mut Variables) -> Result<Option<Resilience>> {
        let mut count = |flag: &str, given: Option<u16>, name: &str, most: u16, nodes: &str| {
            variables.extend(given.map(|count| (name.into(), count.to_string().into())));
            let Some(text) = self.job_setting(variables, name)? else { return Ok(None) };
            let source = if given.is_some() { flag } else { name };
            let count = text.trim().parse().ok().filter(|count| (1..=most).contains(count));
            count.map(Some).ok_or_else(|| {
                Error::new(format!(
                    "{source} is {text:?}; expected a number from 1 to {most}, the number of {nodes}"
                ))
            })
        };
        let replicas = count("--replicas", self.replicas, REPLICAS_VARIABLE, servers, "servers")?;
        let min_workers =
            count("--min-workers", self.min_workers, MIN_WORKERS_VARIABLE, self.workers, "workers")?;
        match replicas.or(min_workers) {
            Some(_) => Ok(Some(Resilience { min_workers, replacements: self.replace })),
            None if self.replace == 0 => Ok(None),
            None => Err(Error::new(
                "--replace needs --replicas or --min-workers, because any loss ends a job without them; \
                 --restarts runs such a job again",
            )),
        }
    }

    fn grace_period(&self, variables: &Variables) -> Result<Option<Duration>> {
        match (self.grace_period, self.job_setting(variables, GRACE_VARIABLE)?) {
            (None, Some(text)) => parse_grace_period(&text)
                .map(Some)
                .map_err(|cause| Error::new(format!("{GRACE_VARIABLE} is {text:?}; {cause}"))),
            (given, _) => Ok(given),
        }
    }

    /// The value of a variable on which the launcher and all the nodes must agree.
    fn job_setting(&self, variables: &Variables, name: &str) -> Result<Option<String>> {
        if self.env_server.iter().chain(&self.env_worker).flatten().any(|(given, _)| given == name) {
            return Err(Error::new(format!("{name} must be the same on every node, so give it with --env")));
        }
        Ok(variables::value_of(variables, name).map(|value| value.to_string_lossy().into_owned()))
    }

    /// Where the timeline goes, if the job is profiled.
    pub(super) fn timeline(&self) -> Option<PathBuf> {
        let path = self.profile.as_ref()?;
        Some(if is_pftrace(path) && !path.is_dir() { path.clone() } else { path.join("timeline.json") })
    }

    /// The options of a job that runs on Kubernetes.
    pub(super) fn kubernetes(&self) -> Result<Option<&KubernetesOptions>> {
        if self.launcher() != Launcher::Kubernetes {
            let misplaced = |flag| Err(Error::new(format!("{flag} works only with --launcher kubernetes")));
            return self.kubernetes.first_given().map_or(Ok(None), misplaced);
        }
        let declines_token = self.env.concat().contains(&(TOKEN_VARIABLE.into(), OsString::new()));
        self.job_setting(&Vec::new(), TOKEN_VARIABLE)?;
        if self.p3 && !declines_token {
            return Err(Error::new(
                "--p3 is for stock MXNet, which cannot use the job's token; add --env KVSCOPE_TOKEN=",
            ));
        }
        let refusals = [
            (
                self.hostfile.is_some(),
                "--hostfile",
                "Kubernetes places the pods; give them a nodeSelector with --pod-patch",
            ),
            (
                self.sync_dst_dir.is_some(),
                "--sync-dst-dir",
                "put the files in the image, or mount them with --pod-patch",
            ),
            (
                self.profile.is_some(),
                "--profile",
                "traces would end with their pods; run `kvscope profile` in the scheduler's pod",
            ),
            (
                self.restarts > 0 && self.kubernetes.dry_run,
                "--restarts",
                "under --dry-run no launcher stays to restart the job",
            ),
        ];
        match refusals.into_iter().find(|&(is_given, ..)| is_given) {
            Some((_, flag, why)) => {
                Err(Error::new(format!("{flag} does not work with --launcher kubernetes: {why}")))
            }
            None => Ok(Some(&self.kubernetes)),
        }
    }

    /// The hosts that the job's agents run on, if it has any.
    pub(super) fn cluster(&self) -> Result<Option<RemoteLauncher>> {
        let hosts = self.hostfile.as_deref().map(HostFile::read).transpose()?;
        match (self.launcher(), hosts, self.sync_dst_dir.clone()) {
            (Launcher::Ssh, Some(file), destination) => Ok(Some(RemoteLauncher::Ssh { file, destination })),
            (Launcher::Ssh, None, _) => Err(Error::new("--launcher ssh needs a host file: -H FILE")),
            (_, _, Some(_)) => Err(Error::new("--sync-dst-dir works only with --launcher ssh")),
            (Launcher::Mpi, hosts, None) => Ok(Some(RemoteLauncher::Mpi(hosts.unwrap_or_default()))),
            (Launcher::Slurm, hosts, None) => {
                Ok(Some(RemoteLauncher::Slurm(hosts.unwrap_or_default().hosts)))
            }
            (Launcher::Local, Some(_), None) => Err(Error::new("--launcher local takes no host file")),
            (Launcher::Local | Launcher::Kubernetes, ..) => Ok(None),
        }
    }
}

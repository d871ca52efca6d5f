//! The `DMLC_*`, `PS_*`, `MXNET_*` and `KVSCOPE_*` settings, parsed and checked in one place.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use super::error::{Context, Result, bail, ensure, error};

/// What a process does in a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize, serde::Serialize)]
pub enum Role {
    /// Assigns ranks and runs barriers.
    Scheduler,
    /// Stores and updates values.
    Server,
    /// Computes gradients.
    Worker,
}

impl Role {
    /// The variable by which a node asks for its rank.
    pub fn rank_variable(self) -> &'static str {
        if self == Role::Server { "DMLC_SERVER_ID" } else { "DMLC_WORKER_ID" }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Role::Scheduler => "scheduler",
            Role::Server => "server",
            Role::Worker => "worker",
        })
    }
}

/// What a node does about a push that holds NaN or infinity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnNonFinite {
    /// Logs the first, and goes on.
    Warn,
    /// Holds it back, and fails the job.
    Abort,
}

/// The process's environment variables, under values given by the program itself.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    overrides: BTreeMap<String, String>,
}

impl Environment {
    /// Makes `name` read as `value`, whatever the process's environment says.
    pub fn set(&mut self, name: &str, value: &str) {
        self.overrides.insert(name.to_owned(), value.to_owned());
    }

    /// The value of `name`. An empty value counts as unset.
    pub fn text(&self, name: &str) -> Option<String> {
        let inherited = || std::env::var_os(name).map(|value| value.to_string_lossy().into_owned());
        self.overrides.get(name).cloned().or_else(inherited).filter(|value| !value.is_empty())
    }

    /// This process's role. Without `DMLC_ROLE` it is a worker.
    pub fn role(&self) -> Result<Role> {
        match self.text("DMLC_ROLE").as_deref() {
            None | Some("worker") => Ok(Role::Worker),
            Some("server") => Ok(Role::Server),
            Some("scheduler") => Ok(Role::Scheduler),
            Some(other) => bail!("DMLC_ROLE is {other:?}; expected worker, server or scheduler"),
        }
    }

    /// Where profiles go, unless the process itself names a file. Empty for the working directory.
    pub fn profile_dir(&self) -> PathBuf {
        self.text("KVSCOPE_PROFILE_DIR").unwrap_or_default().into()
    }

    /// The secret that every connection must prove, if there is one.
    pub fn token(&self) -> Option<Token> {
        self.text("KVSCOPE_TOKEN").map(|text| Token(text.into_bytes().into()))
    }

    /// Where TLS gets its keys, if `KVSCOPE_TLS` is on.
    pub fn tls(&self) -> Result<Option<TlsKeys>> {
        let file = TLS_FILES.into_iter().find(|name| self.text(name).is_some());
        if let (Some(name), None) = (file, self.text("KVSCOPE_TLS")) {
            bail!("{name} is set, but KVSCOPE_TLS is not; set that to 1, or to 0 for no encryption");
        }
        if !self.flag("KVSCOPE_TLS")? {
            return Ok(None);
        }
        let Some(given) = file else {
            let length = self.text("KVSCOPE_TOKEN").map_or(0, |token| token.chars().count());
            ensure!(
                length >= MIN_TLS_TOKEN,
                "KVSCOPE_TLS needs a KVSCOPE_TOKEN of at least {MIN_TLS_TOKEN} characters, and it has {length}; \
                 set the job's token (`openssl rand -hex 32` makes one for a new job), or KVSCOPE_TLS_CERT, \
                 KVSCOPE_TLS_KEY and KVSCOPE_TLS_CA"
            );
            return Ok(self.token().map(TlsKeys::Token));
        };
        // A capture reads them again, when the program may be in another directory.
        let [certificate, key, authority] = TLS_FILES.map(|name| {
            let path = self.text(name).ok_or_else(|| error!("{given} is set, but {name} is not"))?;
            std::path::absolute(path).context(|| name)
        });
        Ok(Some(TlsKeys::Files { certificate: certificate?, key: key?, authority: authority? }))
    }

    /// How long a node waits for its scheduler, and the scheduler for the job to fill. None means for ever.
    pub fn connect_timeout(&self) -> Result<Option<Duration>> {
        self.limit("KVSCOPE_CONNECT_TIMEOUT", 300)
    }

    /// Whether workers and servers on one host may share memory.
    pub fn shares_memory(&self) -> Result<bool> {
        self.switch("KVSCOPE_SHM", true)
    }

    /// The most host memory to page-lock for GPUs.
    pub fn max_pinned_bytes(&self) -> Result<usize> {
        Ok(self.number("KVSCOPE_MAX_PINNED_MB", 0, 1 << 24)?.unwrap_or(4096) << 20)
    }

    /// Whether the switch `name` is on.
    pub fn flag(&self, name: &str) -> Result<bool> {
        self.switch(name, false)
    }

    fn switch(&self, name: &str, usual: bool) -> Result<bool> {
        self.text(name).map_or(Ok(usual), |text| {
            parse_bool(&text).ok_or_else(|| error!("{name} is {text:?}; expected 0 or 1"))
        })
    }

    /// The number in `name`, which must lie between `least` and `most`.
    fn number<T>(&self, name: &str, least: T, most: T) -> Result<Option<T>>
    where
        T: FromStr + PartialOrd + fmt::Display,
    {
        let Some(text) = self.text(name) else { return Ok(None) };
        match text.trim().parse() {
            Ok(number) if least <= number && number <= most => Ok(Some(number)),
            _ => bail!("{name} is {text:?}; expected a number from {least} to {most}"),
        }
    }

    /// A time limit, which 0 turns off.
    fn limit(&self, name: &str, usual_seconds: u64) -> Result<Option<Duration>> {
        let limit = self.seconds(name)?.unwrap_or(Duration::from_secs(usual_seconds));
        Ok((!limit.is_zero()).then_some(limit.max(Duration::from_millis(40))))
    }

    fn seconds(&self, name: &str) -> Result<Option<Duration>> {
        Ok(self.number(name, 0.0, 1e7)?.map(Duration::from_secs_f64))
    }
}

/// Reads MXNet's spellings of a boolean: `true` or `false` in any letter case, `1` or `0`.
pub fn parse_bool(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "1" => Some(true),
        "false" | "0" => Some(false),
        _ => None,
    }
}

/// Reads `FIRST:LAST`, a range of steps that includes both ends. Either may be left out.
pub fn parse_steps(text: &str) -> Result<RangeInclusive<u64>> {
    let end = |text: &str, open| if text.trim().is_empty() { Some(open) } else { text.trim().parse().ok() };
    let range = text.split_once(':').and_then(|(first, last)| Some(end(first, 1)?..=end(last, u64::MAX)?));
    range
        .filter(|range| !range.is_empty() && *range.end() > 0)
        .ok_or_else(|| error!("{text:?} is not a range of steps; expected FIRST:LAST, such as 10:30"))
}

/// A job's shared secret. It never shows in a log.
#[derive(Clone, PartialEq)]
pub struct Token(Arc<[u8]>);

impl Token {
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

/// The variables that name a user's own certificate, its key, and the authority that signs all of a job's.
pub const TLS_FILES: [&str; 3] = ["KVSCOPE_TLS_CERT", "KVSCOPE_TLS_KEY", "KVSCOPE_TLS_CA"];
/// Anyone who dials a node sees a certificate that is made from the token, and can test guesses against it.
const MIN_TLS_TOKEN: usize = 32;

/// Where TLS gets its keys.
#[derive(Clone, Debug, PartialEq)]
pub enum TlsKeys {
    Token(Token),
    /// Those of [`TLS_FILES`].
    Files {
        certificate: PathBuf,
        key: PathBuf,
        authority: PathBuf,
    },
}

/// The most workers, and the most servers, that a job may have.
pub const MAX_GROUP_SIZE: u32 = 65_536;

/// How a node takes part in a job that survives losses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Resilience {
    /// `KVSCOPE_REPLICAS`
    pub replicas: u32,
    /// `KVSCOPE_MIN_WORKERS`. With it the job is *elastic*.
    pub min_workers: Option<u32>,
    /// A random number that tells this node from every other that has had its rank.
    pub incarnation: u32,
}

impl Resilience {
    fn read(env: &Environment, workers: u32, servers: u32) -> Result<Option<Self>> {
        let replicas = env.number("KVSCOPE_REPLICAS", 1, servers)?;
        let min_workers = env.number("KVSCOPE_MIN_WORKERS", 1, workers)?;
        if replicas.or(min_workers).is_none() {
            return Ok(None);
        }
        let incarnation = getrandom::u32().context(|| "cannot draw a random number")?.max(1);
        Ok(Some(Self { replicas: replicas.unwrap_or(1), min_workers, incarnation }))
    }
}

/// Everything a node needs to know to join a job. `docs/settings.md` describes each variable.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// `DMLC_ROLE`
    pub role: Role,
    /// `DMLC_NUM_WORKER`
    pub workers: u32,
    /// `DMLC_NUM_SERVER`
    pub servers: u32,
    /// `DMLC_PS_ROOT_URI`
    pub scheduler_host: String,
    /// `DMLC_PS_ROOT_PORT`
    pub scheduler_port: u16,
    /// `DMLC_NODE_HOST`
    pub host: Option<String>,
    /// `DMLC_INTERFACE`
    pub interface: Option<String>,
    /// `PORT`
    pub port: Option<u16>,
    /// `DMLC_USE_KUBERNETES`
    pub bind_everywhere: bool,
    /// `DMLC_LOCAL`
    pub unix_sockets: bool,
    /// `PS_HEARTBEAT_INTERVAL`
    pub heartbeat_interval: Option<Duration>,
    /// `PS_RESEND`
    pub acknowledge: bool,
    /// `MXNET_KVSTORE_BIGARRAY_BOUND`
    pub big_array_bound: u64,
    /// `KVSCOPE_CONNECT_TIMEOUT`
    pub connect_timeout: Option<Duration>,
    /// `KVSCOPE_LINGER`
    pub linger: Option<Duration>,
    /// `KVSCOPE_HEARTBEAT_TIMEOUT`
    pub heartbeat_timeout: Option<Duration>,
    /// `KVSCOPE_DEADLOCK_TIMEOUT`
    pub deadlock_timeout: Option<Duration>,
    /// `KVSCOPE_STALL_WARNING`
    pub stall_warning: Option<Duration>,
    /// `KVSCOPE_SUMMARY`
    pub keeps_summary: bool,
    /// `KVSCOPE_TOKEN`
    pub token: Option<Token>,
    /// `KVSCOPE_TLS`, and the variables that begin so
    pub tls: Option<TlsKeys>,
    /// `DMLC_WORKER_ID` or `DMLC_SERVER_ID`
    pub wished_rank: Option<u32>,
    /// `KVSCOPE_SHM`
    pub shares_memory: bool,
    /// `KVSCOPE_TCP_CONGESTION`
    pub congestion: Option<String>,
    /// `KVSCOPE_SERVER_THREADS`
    pub server_threads: Option<usize>,
    /// `KVSCOPE_IO_THREADS`
    pub io_threads: Option<usize>,
    /// `KVSCOPE_CAPTURE`
    pub capture_dir: Option<PathBuf>,
    /// `KVSCOPE_CAPTURE_BINARY`
    pub binary_capture_dir: Option<PathBuf>,
    /// `KVSCOPE_CAPTURE_STEPS`
    pub capture_steps: Option<RangeInclusive<u64>>,
    /// `KVSCOPE_DETERMINISTIC`
    pub deterministic: bool,
    /// `KVSCOPE_CHECK_FINITE`
    pub check_finite: Option<OnNonFinite>,
    /// `KVSCOPE_HOST_SUMS`
    pub host_sums: bool,
    /// `KVSCOPE_UNEVEN_SHARDS`
    pub uneven_shards: bool,
    /// `KVSCOPE_ZERO_COPY`
    pub zero_copy: bool,
    /// `KVSCOPE_REPLICAS` and `KVSCOPE_MIN_WORKERS`, if either is set.
    pub resilience: Option<Resilience>,
}

impl Settings {
    /// Reads the settings, naming the first that is missing or malformed.
    pub fn read(env: &Environment) -> Result<Self> {
        let missing = |name: &str| {
            error!("{name} is not set; a distributed store needs it (`kvscope launch` sets it for you)")
        };
        let count = |name| env.number(name, 1, MAX_GROUP_SIZE)?.ok_or_else(|| missing(name));
        env.text("DMLC_ROLE").ok_or_else(|| missing("DMLC_ROLE"))?;
        if let Some(van) = env.text("DMLC_PS_VAN_TYPE").filter(|van| van != "zmq" && van != "p3") {
            bail!("DMLC_PS_VAN_TYPE is {van:?}; expected zmq or p3");
        }
        let (role, workers, servers) = (env.role()?, count("DMLC_NUM_WORKER")?, count("DMLC_NUM_SERVER")?);
        let resilience = Resilience::read(env, workers, servers)?;
        Ok(Self {
            role,
            workers,
            servers,
            scheduler_host: env.text("DMLC_PS_ROOT_URI").ok_or_else(|| missing("DMLC_PS_ROOT_URI"))?,
            scheduler_port: env
                .number("DMLC_PS_ROOT_PORT", 1, u16::MAX)?
                .ok_or_else(|| missing("DMLC_PS_ROOT_PORT"))?,
            host: env.text("DMLC_NODE_HOST"),
            interface: env.text("DMLC_INTERFACE"),
            port: env.number("PORT", 0, u16::MAX)?,
            bind_everywhere: env.flag("DMLC_USE_KUBERNETES")?,
            unix_sockets: env.flag("DMLC_LOCAL")?,
            heartbeat_interval: env.seconds("PS_HEARTBEAT_INTERVAL")?.filter(|time| !time.is_zero()),
            acknowledge: env.flag("PS_RESEND")?,
            big_array_bound: env.number("MXNET_KVSTORE_BIGARRAY_BOUND", 0, u64::MAX)?.unwrap_or(1_000_000),
            connect_timeout: env.connect_timeout()?,
            linger: match env.text("KVSCOPE_LINGER").as_deref() {
                Some("inf") => None,
                _ => env.seconds("KVSCOPE_LINGER")?.or(Some(Duration::from_secs(30))),
            },
            heartbeat_timeout: env.limit("KVSCOPE_HEARTBEAT_TIMEOUT", 60)?,
            deadlock_timeout: env.limit("KVSCOPE_DEADLOCK_TIMEOUT", 5)?,
            stall_warning: env.limit("KVSCOPE_STALL_WARNING", 60)?,
            keeps_summary: env.switch("KVSCOPE_SUMMARY", true)?,
            token: env.token(),
            tls: env.tls()?,
            wished_rank: match role {
                Role::Worker => env.number(role.rank_variable(), 0, workers - 1)?,
                Role::Server => {
                    env.number(role.rank_variable(), 0, resilience.map_or(servers, |_| MAX_GROUP_SIZE) - 1)?
                }
                Role::Scheduler => None,
            },
            shares_memory: env.shares_memory()?,
            congestion: env.text("KVSCOPE_TCP_CONGESTION"),
            server_threads: env.number("KVSCOPE_SERVER_THREADS", 0, 256)?,
            io_threads: env.number("KVSCOPE_IO_THREADS", 0, 256)?,
            capture_dir: env.text("KVSCOPE_CAPTURE").map(PathBuf::from),
            binary_capture_dir: env.text("KVSCOPE_CAPTURE_BINARY").map(PathBuf::from),
            capture_steps: env
                .text("KVSCOPE_CAPTURE_STEPS")
                .map(|text| parse_steps(&text))
                .transpose()
                .context(|| "KVSCOPE_CAPTURE_STEPS")?,
            deterministic: env.flag("KVSCOPE_DETERMINISTIC")?,
            check_finite: match env.text("KVSCOPE_CHECK_FINITE").as_deref() {
                None | Some("off" | "0") => None,
                Some("warn") => Some(OnNonFinite::Warn),
                Some("abort") => Some(OnNonFinite::Abort),
                Some(other) => bail!("KVSCOPE_CHECK_FINITE is {other:?}; expected warn, abort or off"),
            },
            host_sums: env.switch("KVSCOPE_HOST_SUMS", true)?,
            uneven_shards: env.switch("KVSCOPE_UNEVEN_SHARDS", true)?,
            zero_copy: env.switch("KVSCOPE_ZERO_COPY", true)?,
            resilience,
        })
    }

    /// Whether workers may come and go.
    pub fn is_elastic(&self) -> bool {
        self.resilience.is_some_and(|resilience| resilience.min_workers.is_some())
    }

    /// How long a job that survives losses waits for something that is missing.
    pub fn patience(&self) -> Duration {
        self.heartbeat_timeout.unwrap_or(Duration::from_secs(u32::MAX.into()))
    }

    /// The settings of a job on loopback, with every default.
    #[cfg(any(test, fuzzing))]
    pub fn example(role: Role, workers: u32, servers: u32) -> Self {
        let mut env = tests::complete();
        env.set("DMLC_ROLE", &role.to_string());
        Self { workers, servers, ..Self::read(&env).unwrap() }
    }
}

#[cfg(any(test, fuzzing))]
mod tests {
    use super::*;

    const REQUIRED: [(&str, &str); 5] = [
        ("DMLC_ROLE", "server"),
        ("DMLC_NUM_WORKER", "3"),
        ("DMLC_NUM_SERVER", "2"),
        ("DMLC_PS_ROOT_URI", "127.0.0.1"),
        ("DMLC_PS_ROOT_PORT", "9000"),
    ];

    pub fn complete() -> Environment {
        let mut env = Environment::default();
        REQUIRED.iter().for_each(|(name, value)| env.set(name, value));
        env
    }

    #[test]
    fn each_missing_variable_is_named() {
        for (name, _) in REQUIRED {
            let mut env = complete();
            env.set(name, "");
            let error = Settings::read(&env).unwrap_err().to_string();
            assert!(error.starts_with(&format!("{name} is not set")), "{error}");
        }
    }

    #[test]
    fn a_malformed_value_is_quoted() {
        for (name, value) in [
            ("DMLC_ROLE", "boss"),
            ("DMLC_NUM_WORKER", "0"),
            ("DMLC_NUM_SERVER", "two"),
            ("DMLC_PS_ROOT_PORT", "70000"),
            ("DMLC_LOCAL", "maybe"),
            ("DMLC_PS_VAN_TYPE", "rdma"),
            ("KVSCOPE_CONNECT_TIMEOUT", "NaN"),
            ("KVSCOPE_CHECK_FINITE", "1"),
        ] {
            let mut env = complete();
            env.set(name, value);
            let error = Settings::read(&env).unwrap_err().to_string();
            assert!(error.starts_with(&format!("{name} is {value:?}")), "{error}");
        }
    }
}

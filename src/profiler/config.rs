//! The profiler's settings, under MXNet's keys.

use std::time::Duration;

use crate::base::settings::parse_bool;
use crate::base::{Result, bail, ensure, error};

const KEYS: &str = "filename, profile_all, profile_symbolic, profile_imperative, profile_memory, profile_api, \
                    continuous_dump, dump_period, aggregate_stats, profile_process and profile_servers";

/// Whose profiler a call is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Process {
    /// The caller's own.
    Worker,
    Server,
}

/// A complete set of settings.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub filename: Option<String>,
    /// Whether to record the memory held by arrays.
    pub memory: bool,
    /// Whether to record calls of the C API.
    pub api: bool,
    /// How often to flush without being asked.
    pub dump_period: Option<Duration>,
    pub aggregate_stats: bool,
    pub process: Process,
    /// Whether starting and stopping this profiler does the same to the servers'.
    pub leads_servers: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            filename: None,
            memory: true,
            api: true,
            dump_period: Some(Duration::from_secs(1)),
            aggregate_stats: false,
            process: Process::Worker,
            leads_servers: false,
        }
    }
}

impl Config {
    /// The defaults, changed by `MXNET_PROFILER_MODE`. Its bits 1 and 2 choose among operators.
    pub fn from_mode(mode: &str) -> Result<Self> {
        const API: i32 = 4;
        const MEMORY: i32 = 8;
        let bits: i32 = mode.trim().parse().map_err(|_| {
            error!("MXNET_PROFILER_MODE is {mode:?}; expected a sum of 4 (API calls) and 8 (memory), or 0")
        })?;
        Ok(Self { api: bits & API != 0, memory: bits & MEMORY != 0, ..Self::default() })
    }

    /// The defaults, changed by these settings.
    pub fn parse(settings: &[(String, String)]) -> Result<Self> {
        let mut config = Self::default();
        let mut all = false;
        let mut continuous = true;
        for (key, value) in settings {
            let malformed = |expected| error!("the profiler setting {key} is {value:?}; expected {expected}");
            let switch = || parse_bool(value.trim()).ok_or_else(|| malformed("true, false, 1 or 0"));
            match key.as_str() {
                "filename" => {
                    ensure!(!value.is_empty(), "the profiler setting filename is empty");
                    config.filename = Some(value.clone());
                }
                "profile_all" => all = switch()?,
                // These choose among operators, of which kvscope has none.
                "profile_symbolic" | "profile_imperative" => drop(switch()?),
                "profile_memory" => config.memory = switch()?,
                "profile_api" => config.api = switch()?,
                "continuous_dump" => continuous = switch()?,
                "aggregate_stats" => config.aggregate_stats = switch()?,
                "profile_servers" => config.leads_servers = switch()?,
                "dump_period" => {
                    let seconds = value.trim().parse().ok().filter(|&seconds: &f64| seconds > 0.0);
                    let seconds = seconds.ok_or_else(|| malformed("a number of seconds above 0"))?;
                    config.dump_period = Duration::try_from_secs_f64(seconds.max(0.001)).ok();
                }
                "profile_process" => {
                    config.process = match value.as_str() {
                        "worker" => Process::Worker,
                        "server" => Process::Server,
                        _ => return Err(malformed("worker or server")),
                    }
                }
                // MXNet reserves these for front ends, and ignores them.
                _ if key.len() > 4 && key.starts_with("__") && key.ends_with("__") => {}
                _ => bail!("unknown profiler setting {key:?}; the settings are {KEYS}"),
            }
        }
        let dump_period = config.dump_period.filter(|_| continuous);
        Ok(Self { memory: config.memory || all, api: config.api || all, dump_period, ..config })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(settings: &[(&str, &str)]) -> Result<Config> {
        Config::parse(&settings.iter().map(|&(key, value)| (key.into(), value.into())).collect::<Vec<_>>())
    }

    #[test]
    fn profile_all_overrides_the_single_switches() {
        let config =
            parse(&[("profile_all", "True"), ("profile_api", "0"), ("profile_memory", "FALSE")]).unwrap();
        assert!(config.api && config.memory);
        assert!(!parse(&[("profile_api", "false")]).unwrap().api);
    }

    #[test]
    fn an_endless_period_turns_the_timer_off() {
        assert_eq!(parse(&[("dump_period", "inf")]).unwrap().dump_period, None);
        assert_eq!(parse(&[("continuous_dump", "0"), ("dump_period", "2")]).unwrap().dump_period, None);
        assert_eq!(parse(&[("dump_period", "0.5")]).unwrap().dump_period, Some(Duration::from_millis(500)));
    }

    #[test]
    fn a_bad_setting_is_named() {
        for setting in
            [("dump_period", "nan"), ("profile_all", "yes"), ("profile_process", "x"), ("colour", "1")]
        {
            assert!(parse(&[setting]).unwrap_err().to_string().contains(setting.0));
        }
    }
}

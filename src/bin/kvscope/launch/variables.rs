//! The environment variables that a user gives the nodes, which `options` puts into the `job`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use kvscope::internal::Environment;

/// Names and values. Of two with one name, the later counts.
pub type Variables = Vec<(OsString, OsString)>;

/// What tells a node its place in the job. Only the launcher sets these.
const OWNED: [&str; 8] = [
    "DMLC_ROLE",
    "DMLC_NUM_WORKER",
    "DMLC_NUM_SERVER",
    "DMLC_PS_ROOT_URI",
    "DMLC_PS_ROOT_PORT",
    "DMLC_NODE_HOST",
    "DMLC_WORKER_ID",
    "DMLC_SERVER_ID",
];

/// Reads `NAME=VALUE`, `NAME:VALUE`, or names with commas between them, which take their values here.
pub fn parse(text: &OsStr) -> Result<Variables, String> {
    let text = text.as_bytes();
    if let Some(at) = text.iter().position(|byte| b"=:".contains(byte)) {
        return Ok(vec![(name(&text[..at])?, OsStr::from_bytes(&text[at + 1..]).to_owned())]);
    }
    let copy = |text| {
        let name = name(text)?;
        let value = std::env::var_os(&name).ok_or_else(|| format!("{} is not set", name.display()))?;
        Ok((name, value))
    };
    text.split(|&byte| byte == b',').map(copy).collect()
}

fn name(text: &[u8]) -> Result<OsString, String> {
    let name = OsStr::from_bytes(text.trim_ascii());
    if name.is_empty() || name.as_bytes().iter().any(|byte| b", \t".contains(byte)) {
        Err("expected NAME=VALUE, NAME:VALUE or NAME".to_owned())
    } else if OWNED.iter().any(|owned| name == *owned) {
        Err(format!("the launcher sets {} itself", name.display()))
    } else {
        Ok(name.to_owned())
    }
}

/// What `--p3` sets, as in MXNet's launcher.
pub fn p3() -> Variables {
    vec![("DMLC_PS_VAN_TYPE".into(), "p3".into()), ("DMLC_PS_WATER_MARK".into(), "10".into())]
}

/// The value that these variables, or else this process, give the nodes for `name`. An empty one is none.
pub fn value_of(variables: &Variables, name: &str) -> Option<OsString> {
    let given = variables.iter().rfind(|(given, _)| given == name).map(|(_, value)| value.clone());
    given.or_else(|| std::env::var_os(name)).filter(|value| !value.is_empty())
}

/// The settings that a node with these variables has.
pub fn environment(variables: &Variables) -> Environment {
    let mut env = Environment::default();
    variables.iter().for_each(|(name, value)| env.set(&name.to_string_lossy(), &value.to_string_lossy()));
    env
}

/// Whether `command` will have a value for this variable, of its own or from us. An empty one is none.
pub fn is_set_for(command: &Command, name: &str) -> bool {
    let given =
        command.get_envs().find(|(given, _)| *given == name).map(|(_, value)| value.map(ToOwned::to_owned));
    given.unwrap_or_else(|| std::env::var_os(name)).is_some_and(|value| !value.is_empty())
}

/// The [`forwarded`] variables that can mean the same in a container: those that are set, and name no file
/// or interface of this machine.
pub fn forwarded_to_images() -> Variables {
    let local = [
        "DMLC_INTERFACE",
        "DMLC_LOCAL",
        "KVSCOPE_CAPTURE",
        "KVSCOPE_CAPTURE_BINARY",
        "KVSCOPE_LIBRARY",
        "KVSCOPE_PLUGIN_PATH",
        "KVSCOPE_PROFILE_DIR",
        "KVSCOPE_RECORD_DIR",
        "LD_LIBRARY_PATH",
    ];
    let is_portable =
        |(name, value): &(OsString, OsString)| !value.is_empty() && local.iter().all(|local| name != local);
    forwarded().into_iter().filter(is_portable).collect()
}

/// A secret that no node needs.
pub const DASHBOARD_TOKEN: &str = "KVSCOPE_DASHBOARD_TOKEN";

/// This process's variables that follow a job to other hosts without being asked for.
pub fn forwarded() -> Variables {
    let follows = |name: &str| {
        let is_setting = ["KVSCOPE_", "DMLC_", "PS_", "MXNET_"].iter().any(|start| name.starts_with(start));
        (is_setting && !OWNED.contains(&name) && !["DMLC_USE_KUBERNETES", DASHBOARD_TOKEN].contains(&name))
            || ["LD_LIBRARY_PATH", "OMP_NUM_THREADS", "KMP_AFFINITY"].contains(&name)
    };
    std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(follows)).collect()
}

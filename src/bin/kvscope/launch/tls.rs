//! What the launcher does for a job with TLS: it finds or makes the token, which `options` puts into the `job`,
//! and keeps that out of the environment of mpirun and srun.

use std::ffi::OsStr;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use kvscope::{Error, Result};
use tempfile::NamedTempFile;

use super::variables::{self, Variables};
use crate::console::warn;

pub const TLS_VARIABLE: &str = "KVSCOPE_TLS";
pub const TOKEN_VARIABLE: &str = "KVSCOPE_TOKEN";

/// The arguments of `kvscope launch` that are about TLS.
#[derive(Args)]
pub struct TlsOptions {
    /// Encrypt every TCP link. Without KVSCOPE_TOKEN or certificates, a token is made [default: KVSCOPE_TLS].
    #[arg(long)]
    tls: bool,
    /// With TLS: take the token from this file. If it does not exist, make one and save it there, for only you to read.
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

impl TlsOptions {
    /// Adds what TLS needs to the nodes' `variables`, and returns whether the job uses it.
    pub fn apply(&self, variables: &mut Variables) -> Result<bool> {
        variables.extend(self.tls.then(|| (TLS_VARIABLE.into(), "1".into())));
        let has_tls = variables::environment(variables).flag(TLS_VARIABLE)?;
        let has_keys = [TOKEN_VARIABLE, "KVSCOPE_TLS_CERT"]
            .iter()
            .any(|name| variables::value_of(variables, name).is_some());
        let token = match &self.token_file {
            Some(_) if !has_tls => return Err(Error::new("--token-file needs --tls or KVSCOPE_TLS=1")),
            Some(path) => Some(read_or_make(path).map_err(|cause| {
                Error::new(format!("cannot use {} for the token: {cause}", path.display()))
            })?),
            None if has_tls && !has_keys => {
                warn(
                    "made a token for this job; `kvscope status` without --scheduler finds it on the scheduler's \
                     host, and --token-file would save it",
                );
                Some(random_secret()?)
            }
            None => None,
        };
        variables.extend(token.map(|token| (TOKEN_VARIABLE.into(), token.into())));
        // Each node would find the same mistake, but only once it had been started.
        variables::environment(variables).tls()?;
        Ok(has_tls)
    }
}

/// 256 random bits, as text.
pub fn random_secret() -> Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes)
        .map_err(|cause| Error::new(format!("cannot draw a random number: {cause}")))?;
    Ok(hexadecimal(&bytes))
}

pub fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The token is what the shell's `$(cat FILE)` gives.
fn read_or_make(path: &Path) -> io::Result<String> {
    match std::fs::read_to_string(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => {}
        text => return text.map(|text| text.trim_end_matches('\n').to_owned()),
    }
    let token = random_secret().map_err(io::Error::other)?;
    // Only its owner can read a temporary file.
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    writeln!(file, "{token}")?;
    file.persist_noclobber(path)?;
    Ok(token)
}

/// This process's variables that hold the job's token, or another under the token's name.
pub fn secret_variables(job_variables: &Variables) -> Variables {
    let token = variables::value_of(job_variables, TOKEN_VARIABLE);
    let has_token = |value: &OsStr| {
        // A short one may be part of a path by chance.
        token.as_ref().is_some_and(|token| match token.len() {
            ..16 => value == token,
            _ => value.to_string_lossy().contains(&*token.to_string_lossy()),
        })
    };
    std::env::vars_os()
        .filter(|(name, value)| {
            name == TOKEN_VARIABLE || name == variables::DASHBOARD_TOKEN || has_token(value)
        })
        .collect()
}

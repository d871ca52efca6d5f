//! The arguments that only `--launcher kubernetes` takes. The `manifests` are made from them and the job.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;

/// A host name has 63 characters, and ours add a role and a rank.
const MAX_NAME: usize = 48;

/// What may follow the number in a quantity, besides an exponent.
const SUFFIXES: [&str; 16] =
    ["", "n", "u", "m", "k", "M", "G", "T", "P", "E", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// Quantities by the resource's name. Only the API server checks the names.
pub type Resources = BTreeMap<String, String>;

#[derive(Args)]
#[command(next_help_heading = "With --launcher kubernetes")]
pub struct KubernetesOptions {
    /// The image of every pod. It must have COMMAND, and `kvscope` on its PATH.
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub image: Option<String>,
    /// The job's name, with which its objects' names begin [default: a random one].
    #[arg(long, value_parser = parse_name)]
    pub name: Option<String>,
    /// The job's namespace [default: the context's].
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub namespace: Option<String>,
    /// The kubeconfig's context [default: the current one].
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub context: Option<String>,
    /// How many NVIDIA GPUs each worker gets.
    #[arg(long, value_name = "N")]
    pub gpus: Option<u16>,
    /// What each worker requests, as in cpu=4,memory=16Gi. All but the CPUs are also its limits.
    #[arg(long, value_name = "LIST", value_parser = parse_resources)]
    pub worker_resources: Option<Resources>,
    /// The same for each server.
    #[arg(long, value_name = "LIST", value_parser = parse_resources)]
    pub server_resources: Option<Resources>,
    /// The same for the scheduler.
    #[arg(long, value_name = "LIST", value_parser = parse_resources)]
    pub scheduler_resources: Option<Resources>,
    /// A strategic merge patch for every pod, to add volumes, tolerations and so on. The container is `node`.
    #[arg(long, value_name = "FILE")]
    pub pod_patch: Option<PathBuf>,
    /// A further one, for the workers only.
    #[arg(long, value_name = "FILE")]
    pub worker_patch: Option<PathBuf>,
    /// Print the manifests, with the Secret's values, and run nothing.
    #[arg(long)]
    pub dry_run: bool,
}

impl KubernetesOptions {
    /// One of these flags that is on the command line.
    pub fn first_given(&self) -> Option<&'static str> {
        let flags = [
            ("--image", self.image.is_some()),
            ("--name", self.name.is_some()),
            ("--namespace", self.namespace.is_some()),
            ("--context", self.context.is_some()),
            ("--gpus", self.gpus.is_some()),
            ("--worker-resources", self.worker_resources.is_some()),
            ("--server-resources", self.server_resources.is_some()),
            ("--scheduler-resources", self.scheduler_resources.is_some()),
            ("--pod-patch", self.pod_patch.is_some()),
            ("--worker-patch", self.worker_patch.is_some()),
            ("--dry-run", self.dry_run),
        ];
        flags.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag))
    }
}

/// It must suit a Service.
fn parse_name(text: &str) -> Result<String, String> {
    let is_valid = text.len() <= MAX_NAME
        && text.starts_with(|first: char| first.is_ascii_lowercase())
        && !text.ends_with('-')
        && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    is_valid.then(|| text.to_owned()).ok_or_else(|| {
        format!("expected up to {MAX_NAME} of a-z, 0-9 and -, with a letter first and no - last")
    })
}

fn parse_resources(text: &str) -> Result<Resources, String> {
    text.split(',').map(parse_resource).collect()
}

fn parse_resource(entry: &str) -> Result<(String, String), String> {
    let (name, quantity) = entry
        .split_once('=')
        .map(|(name, quantity)| (name.trim(), quantity.trim()))
        .filter(|(name, quantity)| !name.is_empty() && !quantity.is_empty())
        .ok_or("expected a list such as cpu=4,memory=16Gi")?;
    if !is_quantity(quantity) {
        return Err(format!(
            "{name} is {quantity:?}; expected a Kubernetes quantity, such as 4, 500m, 16G or 16Gi"
        ));
    }
    Ok((name.to_owned(), quantity.to_owned()))
}

/// Whether it is a decimal number with a suffix or an exponent. No resource may be negative.
fn is_quantity(text: &str) -> bool {
    let text = text.strip_prefix('+').unwrap_or(text);
    let suffix = text.trim_start_matches(|letter: char| letter.is_ascii_digit() || letter == '.');
    let number = &text[..text.len() - suffix.len()];
    let is_exponent = suffix.strip_prefix(['e', 'E']).is_some_and(|power| power.parse::<i32>().is_ok());
    number.parse::<f64>().is_ok() && (is_exponent || SUFFIXES.contains(&suffix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_follow_the_grammar_of_kubernetes() {
        for text in ["0", "+4", "0.5", ".5", "5.", "500m", "16G", "1.5Gi", "1k", "1E", "1Ei", "129e6", "1E-3"]
        {
            assert!(is_quantity(text), "{text}");
        }
        for text in ["16GB", "16gi", "16 Gi", "1K", "Gi", "many", "-1", ".", "1.2.3", "1e", "1e1.5", "1e3Gi"]
        {
            assert!(!is_quantity(text), "{text}");
        }
    }
}

//! The arguments that only `--launcher kubernetes` takes. The `manifests` are made from them and the job.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;

/// A host name has 63 characters, and ours add a role and a rank.
const MAX_NAME: usize = 48;

/// Quantities by the resource's name. The API server checks both.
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

fn parse_resources(text: &str) -> Result<Resources, &'static str> {
    let parse = |entry: &str| {
        let (name, quantity) =
            entry.split_once('=').map(|(name, quantity)| (name.trim(), quantity.trim()))?;
        (!name.is_empty() && !quantity.is_empty()).then(|| (name.to_owned(), quantity.to_owned()))
    };
    text.split(',').map(parse).collect::<Option<_>>().ok_or("expected a list such as cpu=4,memory=16Gi")
}

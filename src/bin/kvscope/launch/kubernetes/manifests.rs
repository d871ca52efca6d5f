//! A job as Kubernetes objects: a headless Service that names the pods, a Secret with the token and the user's
//! variables, and an Indexed Job for each role. They run without a launcher too.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::ops::RangeInclusive;
use std::path::Path;

use kvscope::{Error, Result};
use serde_json::{Value, json};

use super::kubectl::Kubectl;
use super::options::{KubernetesOptions, Resources};
use crate::launch::job::{JobSpec, NodeName, REPLACEMENT_VARIABLE};
use crate::launch::tls::TOKEN_VARIABLE;

pub const CONTAINER: &str = "node";
const JOB_LABEL: &str = "kvscope/job";
pub const ROLE_LABEL: &str = "kvscope/role";
/// Marks what one launcher has made, so that it never follows or deletes anything else of the same name.
pub const RUN_LABEL: &str = "kvscope/run";
/// The Job controller gives a pod these two: its index, and how many pods have failed there before.
pub const INDEX_ANNOTATION: &str = "batch.kubernetes.io/job-completion-index";
pub const FAILURES_ANNOTATION: &str = "batch.kubernetes.io/job-index-failure-count";
/// The exit codes of a container that a signal has ended. Any other from the scheduler is the job's verdict.
pub const KILLED: RangeInclusive<i32> = 129..=159;
/// One node of each role.
pub const ROLES: [NodeName; 3] = [NodeName::Scheduler, NodeName::Server(0), NodeName::Worker(0)];

const SCHEDULER_PORT: u16 = 9091;
const TORCH_PORT: u16 = 29500;
/// Kubernetes doubles its pause before each, so the members would hardly wait for more.
const SCHEDULER_RESTARTS: u32 = 10;
const GPU_RESOURCE: &str = "nvidia.com/gpu";

/// How many of this node's failed pods Kubernetes replaces.
pub fn replacements(job: &JobSpec, node: NodeName) -> u32 {
    match (job.resilience, node) {
        (None, _) => 0,
        (Some(_), NodeName::Scheduler) => SCHEDULER_RESTARTS,
        (Some(limits), NodeName::Worker(_)) if limits.min_workers.is_none() => 0,
        // Kubernetes adds to this number, in 32 bits with a sign.
        (Some(limits), _) => limits.replacements.min(1 << 30),
    }
}

/// The name of the Job that runs this node.
pub fn job_name(name: &str, node: NodeName) -> String {
    format!("{name}-{}", node.role())
}

/// A container's variables by name, each with its `value` or `valueFrom`.
type PodVariables = BTreeMap<String, Value>;

pub struct Manifests<'a> {
    pub options: &'a KubernetesOptions,
    pub job: &'a JobSpec,
    pub name: &'a str,
    /// The token, unless the job's variables have one.
    pub spare_token: &'a str,
    /// The value of [`RUN_LABEL`], if a launcher will follow the job.
    pub run: Option<&'a str>,
}

impl Manifests<'_> {
    /// What the pods need to be there first.
    pub fn service_and_secret(&self) -> Result<[Value; 2]> {
        let service = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": self.metadata(self.name),
            "spec": {"clusterIP": "None", "publishNotReadyAddresses": true, "selector": self.labels()},
        });
        let mut values = BTreeMap::new();
        for node in ROLES {
            let given = self.given_variables(node)?;
            values.extend(given.into_iter().map(|(name, value)| (self.secret_key(node, &name), value)));
        }
        let secret = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": self.metadata(self.name),
            "immutable": true,
            "stringData": values,
        });
        Ok([service, secret])
    }

    pub fn jobs(&self) -> Result<Vec<Value>> {
        ROLES.into_iter().map(|node| self.job_of(node)).collect()
    }

    fn labels(&self) -> Value {
        let mut labels = json!({JOB_LABEL: self.name});
        if let Some(run) = self.run {
            labels[RUN_LABEL] = run.into();
        }
        labels
    }

    fn metadata(&self, name: &str) -> Value {
        let mut metadata = json!({"name": name, "labels": self.labels()});
        if let Some(namespace) = &self.options.namespace {
            metadata["namespace"] = namespace.as_str().into();
        }
        metadata
    }

    fn job_of(&self, node: NodeName) -> Result<Value> {
        let count = match node {
            NodeName::Scheduler => 1,
            NodeName::Server(_) => self.job.servers,
            NodeName::Worker(_) => self.job.workers,
        };
        let mut spec = json!({
            "completionMode": "Indexed",
            "completions": count,
            "parallelism": count,
            // Past a limit for the whole Job, Kubernetes would delete the healthy pods too.
            "backoffLimitPerIndex": replacements(self.job, node),
            "template": self.pod(node)?,
        });
        if node == NodeName::Scheduler && self.job.resilience.is_some() {
            let verdict =
                json!({"containerName": CONTAINER, "operator": "NotIn", "values": Vec::from_iter(KILLED)});
            spec["podFailurePolicy"] = json!({"rules": [{"action": "FailJob", "onExitCodes": verdict}]});
        }
        let mut metadata = self.metadata(&job_name(self.name, node));
        metadata["labels"][ROLE_LABEL] = node.role().into();
        Ok(json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}))
    }

    fn pod(&self, node: NodeName) -> Result<Value> {
        let mut labels = self.labels();
        labels[ROLE_LABEL] = node.role().into();
        let variables = self.variables(node)?.into_iter().map(|(name, mut entry)| {
            entry["name"] = name.into();
            entry
        });
        let mut pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"labels": labels},
            "spec": {
                "restartPolicy": "Never",
                "subdomain": self.name,
                "terminationGracePeriodSeconds": self.job.grace_period.as_secs_f64().ceil() as u64,
                // The program is then not process 1, which a signal without a handler would not end.
                "shareProcessNamespace": true,
                // A Service called `kvscope` would otherwise set KVSCOPE_ variables.
                "enableServiceLinks": false,
                "containers": [{
                    "name": CONTAINER,
                    "image": self.options.image,
                    "command": self.command(node)?,
                    "env": Vec::from_iter(variables),
                    "resources": self.resources(node)?,
                }],
            },
        });
        if matches!(node, NodeName::Server(_)) && self.job.resilience.is_some() {
            // The job takes each pod for a host, and so cannot keep a shard's copies on different machines by itself.
            let servers =
                json!({"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"});
            let apart = json!([{"weight": 100, "podAffinityTerm": servers}]);
            pod["spec"]["affinity"] =
                json!({"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": apart}});
        }
        let worker_patch = self.options.worker_patch.iter().filter(|_| node.is_worker());
        for file in self.options.pod_patch.iter().chain(worker_patch) {
            pod = Kubectl::patch_locally(&pod, file)?;
        }
        Ok(json!({"metadata": pod["metadata"], "spec": pod["spec"]}))
    }

    fn command(&self, node: NodeName) -> Result<Vec<String>> {
        let mut words = self.job.words(node, Path::new("kvscope"));
        let is_foreign_server = matches!(node, NodeName::Server(_)) && self.job.server_line.is_some();
        if is_foreign_server && self.job.shields_server_line && !self.job.grace_period.is_zero() {
            words.splice(..0, ["sh", "-c", "trap '' TERM; exec \"$@\"", "sh"].map(Into::into));
        }
        // The image may have any release, and a scheduler with TLS lets no node in without it.
        words.extend((node == NodeName::Scheduler && self.job.has_tls).then(|| "--require-tls".into()));
        // Kubernetes would replace `$(NAME)` with a variable's value, and turns `$$` into `$`.
        words.iter().map(|word| Ok(unicode(word, "the command")?.replace('$', "$$"))).collect()
    }

    /// What the user gives the node, and the token. Any of it may be secret, and Kubernetes expands nothing
    /// that it takes from a Secret.
    fn given_variables(&self, node: NodeName) -> Result<BTreeMap<String, String>> {
        let mut variables = BTreeMap::from([(TOKEN_VARIABLE.to_owned(), self.spare_token.to_owned())]);
        for (name, value) in self.job.given_variables(node) {
            let name = name.to_string_lossy().into_owned();
            if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte)) {
                return Err(Error::new(format!(
                    "the variable {name:?} cannot go to a pod, because its name has more than letters, digits, _ and -"
                )));
            }
            let value = unicode(&value, &name)?.to_owned();
            variables.insert(name, value);
        }
        Ok(variables)
    }

    fn secret_key(&self, node: NodeName, name: &str) -> String {
        let own = self.job.own_variables(node).iter().any(|(given, _)| given == name);
        if own { format!("{}.{name}", node.role()) } else { name.to_owned() }
    }

    /// A node's variables: the defaults, then the user's, and then those that only the launcher sets.
    fn variables(&self, node: NodeName) -> Result<PodVariables> {
        let first_pod = |node| format!("{}-0.{}", job_name(self.name, node), self.name);
        let mut variables = PodVariables::new();
        let mut set = |name: &str, entry| _ = variables.insert(name.to_owned(), entry);
        if node == NodeName::Scheduler {
            set("KVSCOPE_LINGER", literal("inf"));
            // Its own name may still lead to the pod that it replaces.
            set("DMLC_USE_KUBERNETES", literal(1));
        } else if node.is_worker() && self.job.sets_torch_variables {
            set("MASTER_ADDR", literal(first_pod(node)));
            set("MASTER_PORT", literal(TORCH_PORT));
            set("RANK", annotation(INDEX_ANNOTATION));
            set("WORLD_SIZE", literal(self.job.workers));
            set("LOCAL_RANK", literal(0));
            set("LOCAL_WORLD_SIZE", literal(1));
        }
        for name in self.given_variables(node)?.keys() {
            let source = json!({"name": self.name, "key": self.secret_key(node, name)});
            set(name, json!({"valueFrom": {"secretKeyRef": source}}));
        }
        let port = self.job.port.unwrap_or(SCHEDULER_PORT);
        for (name, value) in self.job.role_variables(node, &first_pod(NodeName::Scheduler), port) {
            set(name, literal(value));
        }
        if let Some((name, _)) = node.rank() {
            set(name, annotation(INDEX_ANNOTATION));
        }
        set(REPLACEMENT_VARIABLE, annotation(FAILURES_ANNOTATION));
        Ok(variables)
    }

    fn resources(&self, node: NodeName) -> Result<Value> {
        let given = match node {
            NodeName::Scheduler => &self.options.scheduler_resources,
            NodeName::Server(_) => &self.options.server_resources,
            NodeName::Worker(_) => &self.options.worker_resources,
        };
        let mut requests: Resources = given.clone().unwrap_or_default();
        if let Some(count) = self.options.gpus.filter(|&count| count > 0 && node.is_worker())
            && requests.insert(GPU_RESOURCE.to_owned(), count.to_string()).is_some()
        {
            return Err(Error::new(format!("--gpus and --worker-resources both set {GPU_RESOURCE}")));
        }
        // A limit on CPU time pauses a node, and every round then waits for it.
        let mut limits = requests.clone();
        limits.remove("cpu");
        Ok(json!({"requests": requests, "limits": limits}))
    }
}

fn literal(value: impl ToString) -> Value {
    json!({"value": value.to_string()})
}

fn annotation(name: &str) -> Value {
    json!({"valueFrom": {"fieldRef": {"fieldPath": format!("metadata.annotations['{name}']")}}})
}

fn unicode<'a>(text: &'a OsStr, what: &str) -> Result<&'a str> {
    text.to_str().ok_or_else(|| Error::new(format!("{what} cannot go to a pod, because it is not UTF-8")))
}

/// Objects as one document for `kubectl create`.
pub fn list(objects: &[Value]) -> String {
    format!("{:#}\n", json!({"apiVersion": "v1", "kind": "List", "items": objects}))
}

//! What the launcher reads from a pod, as the `watch` gets it from kubectl.

use serde_json::Value;

use super::manifests::{CONTAINER, FAILURES_ANNOTATION, INDEX_ANNOTATION, KILLED, ROLE_LABEL};
use crate::launch::job::NodeName;

/// A container that waits for one of these reasons will wait for ever.
const HOPELESS: [&str; 2] = ["InvalidImageName", "ErrImageNeverPull"];
/// These are no reason to worry.
const ORDINARY: [&str; 2] = ["ContainerCreating", "PodInitializing"];
/// A container that ends for one of these reasons has never run its program.
const NOT_STARTED: [&str; 2] = ["StartError", "ContainerCannotRun"];

#[derive(Clone)]
pub struct Pod {
    pub uid: String,
    pub name: String,
    pub node: NodeName,
    /// How many pods have failed in its place.
    pub predecessors: u32,
    /// The machine that it has been given.
    pub host: Option<String>,
    pub state: PodState,
    /// Whether somebody has asked to delete it.
    pub is_deleted: bool,
}

#[derive(Clone)]
pub enum PodState {
    /// With what holds it up, if anything does.
    Waiting(Option<String>),
    Running,
    Ended(PodExit),
}

#[derive(Clone)]
pub struct PodExit {
    /// There is none if the pod ended without word from its container.
    pub code: Option<i32>,
    pub description: String,
    /// Whether its program could not be started, and so cannot in another pod either.
    pub is_hopeless: bool,
}

impl PodExit {
    pub fn of_deleted_pod() -> Self {
        Self { code: None, description: "its pod was deleted".to_owned(), is_hopeless: false }
    }

    /// Whether something other than the program ended it.
    pub fn is_killed(&self) -> bool {
        self.code.is_none_or(|code| KILLED.contains(&code))
    }
}

impl Pod {
    /// There is none for an object that is not one of a job's pods.
    pub fn read(object: &Value) -> Option<Self> {
        let metadata = &object["metadata"];
        let annotation = |name| metadata["annotations"][name].as_str();
        let rank = annotation(INDEX_ANNOTATION)?.parse().ok()?;
        let nodes = [NodeName::Scheduler, NodeName::Server(rank), NodeName::Worker(rank)];
        Some(Self {
            uid: metadata["uid"].as_str()?.to_owned(),
            name: metadata["name"].as_str()?.to_owned(),
            node: nodes.into_iter().find(|node| metadata["labels"][ROLE_LABEL] == node.role())?,
            predecessors: annotation(FAILURES_ANNOTATION).and_then(|count| count.parse().ok()).unwrap_or(0),
            host: object["spec"]["nodeName"].as_str().map(str::to_owned),
            state: read_state(&object["status"]),
            is_deleted: !metadata["deletionTimestamp"].is_null(),
        })
    }

    pub fn exit(&self) -> Option<&PodExit> {
        if let PodState::Ended(exit) = &self.state { Some(exit) } else { None }
    }

    pub fn code(&self) -> Option<i32> {
        self.exit()?.code
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, PodState::Running)
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.state, PodState::Waiting(_))
    }

    pub fn on_host(&self) -> String {
        self.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default()
    }
}

/// The members of an array, which may be absent.
pub fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

/// The `reason` and the `message` that a state, a condition or an event has.
pub fn explanation(object: &Value) -> Option<String> {
    let parts = ["reason", "message"].map(|field| object[field].as_str().map(str::trim));
    let parts: Vec<&str> = parts.into_iter().flatten().filter(|part| !part.is_empty()).collect();
    (!parts.is_empty()).then(|| parts.join(": "))
}

fn has_reason(object: &Value, reasons: &[&str]) -> bool {
    reasons.iter().any(|reason| object["reason"] == *reason)
}

fn read_state(status: &Value) -> PodState {
    let condition = |kind: &str, holds: &str| {
        items(&status["conditions"])
            .find(|condition| condition["type"] == kind && condition["status"] == holds)
    };
    let own = items(&status["containerStatuses"]).find(|container| container["name"] == CONTAINER);
    let state = own.map_or(&Value::Null, |container| &container["state"]);
    let disruption = explanation(status).or_else(|| explanation(condition("DisruptionTarget", "True")?));
    let ended = &state["terminated"];
    if let Some(code) = ended["exitCode"].as_i64() {
        let cause = explanation(ended).filter(|_| !has_reason(ended, &["Error", "Completed"])).or(disruption);
        let cause = cause.map(|cause| format!(", {cause}")).unwrap_or_default();
        let description = format!("exit status: {code}{cause}");
        let is_hopeless = has_reason(ended, &NOT_STARTED);
        return PodState::Ended(PodExit { code: code.try_into().ok(), description, is_hopeless });
    }
    if status["phase"] == "Failed" {
        let description = disruption.unwrap_or_else(|| "its pod failed".to_owned());
        return PodState::Ended(PodExit { code: None, description, is_hopeless: false });
    }
    if state["running"].is_object() {
        return PodState::Running;
    }
    let states = items(&status["initContainerStatuses"]).map(|container| &container["state"]).chain([state]);
    let mut waits = states.map(|state| &state["waiting"]);
    let wait = waits.find(|wait| wait.is_object() && !has_reason(wait, &ORDINARY));
    match wait.or(condition("PodScheduled", "False")).and_then(explanation) {
        Some(description) if wait.is_some_and(|wait| has_reason(wait, &HOPELESS)) => {
            PodState::Ended(PodExit { code: None, description, is_hopeless: true })
        }
        obstacle => PodState::Waiting(obstacle),
    }
}

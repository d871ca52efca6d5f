//! What a job's pods mean for the job: which losses it survives, when it is over, and whom to blame. The
//! `monitor` feeds it. Kubernetes replaces pods by the rules in the `manifests`, which this only follows.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use serde_json::Value;

use super::manifests::{ROLES, job_name, replacements};
use super::pod::{Pod, PodExit, PodState, explanation, items};
use super::watch::PodChange;
use crate::console::warn;
use crate::launch::job::{JobSpec, NodeName};
use crate::launch::supervisor::blame_order;

pub struct Progress<'a> {
    job: &'a JobSpec,
    name: &'a str,
    started: Instant,
    /// Every pod that there has been, by its uid. One that has ended stays as it was then.
    pods: BTreeMap<String, Pod>,
    /// The uid of each node's latest pod.
    latest: BTreeMap<NodeName, String>,
    /// The uid of each role's Job.
    jobs: BTreeMap<&'static str, String>,
    /// The latest warning about each pod or Job, by its uid.
    warnings: BTreeMap<String, String>,
    /// The obstacles that the user has been told of.
    explained: BTreeSet<String>,
    /// The pods that the job could not do without, in the order in which they ended.
    failures: Vec<Pod>,
    /// A failure that is no single pod's.
    error: Option<String>,
    last_lost_worker: Option<Pod>,
    /// A line for each loss.
    pub losses: Vec<String>,
    /// Whether the launcher is ending the pods, so that their exits mean nothing.
    pub is_stopping: bool,
}

impl<'a> Progress<'a> {
    pub fn new(job: &'a JobSpec, name: &'a str) -> Self {
        Self {
            job,
            name,
            started: Instant::now(),
            pods: BTreeMap::new(),
            latest: BTreeMap::new(),
            jobs: BTreeMap::new(),
            warnings: BTreeMap::new(),
            explained: BTreeSet::new(),
            failures: Vec::new(),
            error: None,
            last_lost_worker: None,
            losses: Vec::new(),
            is_stopping: false,
        }
    }

    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values()
    }

    fn pod_of(&self, node: NodeName) -> Option<&Pod> {
        self.pods.get(self.latest.get(&node)?)
    }

    pub fn apply(&mut self, change: PodChange) {
        match change {
            PodChange::Changed(pod) => self.update(pod),
            PodChange::Removed(mut pod) => {
                if pod.exit().is_none() {
                    pod.state = PodState::Ended(PodExit::of_deleted_pod());
                }
                self.update(Pod { is_deleted: true, ..pod });
            }
            PodChange::Listed(pods) => {
                let listed: BTreeSet<&str> = pods.iter().map(|pod| pod.uid.as_str()).collect();
                let gone: Vec<Pod> = self.pods().filter(|pod| !listed.contains(&*pod.uid)).cloned().collect();
                gone.into_iter().for_each(|pod| self.apply(PodChange::Removed(pod)));
                pods.into_iter().for_each(|pod| self.update(pod));
            }
        }
    }

    fn update(&mut self, pod: Pod) {
        let known = self.pods.get_mut(&pod.uid);
        let is_new = known.is_none();
        if let Some(ended) = known.filter(|known| known.exit().is_some()) {
            ended.is_deleted |= pod.is_deleted;
            return;
        }
        if is_new && self.pod_of(pod.node).is_none_or(|latest| latest.predecessors <= pod.predecessors) {
            self.latest.insert(pod.node, pod.uid.clone());
        }
        if let Some(exit) = pod.exit().filter(|exit| exit.code != Some(0) && !self.is_stopping) {
            self.lose(&pod, exit);
        }
        self.pods.insert(pod.uid.clone(), pod);
    }

    fn lose(&mut self, pod: &Pod, exit: &PodExit) {
        let is_survivable = self.job.resilience.is_some_and(|limits| match pod.node {
            _ if exit.is_hopeless && pod.predecessors == 0 => false,
            NodeName::Scheduler => self.is_replaced(pod),
            NodeName::Server(_) => true,
            NodeName::Worker(_) => limits.min_workers.is_some(),
        });
        if !is_survivable {
            self.failures.push(pod.clone());
        } else if !self.has_failed() {
            let (action, outcome) = match self.is_replaced(pod) {
                true => ("Kubernetes replaces it", "replaced"),
                false if self.is_approved() => ("the job is ending", "not replaced"),
                false => ("not replacing it", "not replaced"),
            };
            let loss = format!("{}{} ({})", pod.node, pod.on_host(), exit.description);
            warn(format!("lost {loss}; {action}"));
            self.losses
                .push(format!("{loss} after {:.1} s, {outcome}", self.started.elapsed().as_secs_f64()));
            if pod.node.is_worker() {
                self.last_lost_worker = Some(pod.clone());
            }
        }
    }

    /// Whether the pod has failed, and another will take its place in the job.
    fn is_replaced(&self, pod: &Pod) -> bool {
        // A pod whose image is hopeless stays pending, as far as Kubernetes is concerned.
        let has_failed = |exit: &PodExit| match pod.node {
            _ if exit.is_hopeless && exit.code.is_none() => false,
            NodeName::Scheduler => exit.is_killed(),
            _ => exit.code != Some(0),
        };
        pod.exit().is_some_and(has_failed)
            && pod.predecessors < replacements(self.job, pod.node)
            && !self.is_approved()
    }

    /// Takes the list of the job's Jobs. A deleted one replaces no pod, so we would wait for ever.
    pub fn note_jobs(&mut self, list: &Value) {
        for node in ROLES {
            let name = job_name(self.name, node);
            let mut jobs = items(&list["items"]).map(|job| &job["metadata"]);
            let job = jobs.find(|job| job["name"] == *name && job["deletionTimestamp"].is_null());
            if let Some(uid) = job.and_then(|job| job["uid"].as_str()) {
                self.jobs.insert(node.role(), uid.to_owned());
            } else if self.job.nodes().any(|other| other.role() == node.role() && self.is_awaited(other)) {
                self.fail(format!("the Job {name} has been deleted"));
            }
        }
    }

    /// Takes the list of the namespace's warnings.
    pub fn note_events(&mut self, list: &Value) {
        // A pod says itself whether it is still unschedulable.
        let is_news = |event: &&Value| event["reason"] != "FailedScheduling";
        let mut events: Vec<&Value> = items(&list["items"]).filter(is_news).collect();
        events.sort_by_key(|event| event["lastTimestamp"].as_str());
        let warning =
            |event: &Value| Some((event["involvedObject"]["uid"].as_str()?.to_owned(), explanation(event)?));
        self.warnings = events.into_iter().filter_map(warning).collect();
    }

    /// Whether the node is still to get a pod that runs.
    fn is_awaited(&self, node: NodeName) -> bool {
        self.pod_of(node).is_none_or(|pod| pod.is_waiting() || self.is_replaced(pod))
    }

    pub fn awaits_pods(&self) -> bool {
        self.job.nodes().any(|node| self.is_awaited(node))
    }

    /// What keeps a node from starting, as far as Kubernetes has said.
    fn obstacle(&self, node: NodeName) -> Option<&String> {
        match self.pod_of(node) {
            Some(Pod { state: PodState::Waiting(obstacle), uid, .. }) => {
                obstacle.as_ref().or(self.warnings.get(uid))
            }
            _ => self.warnings.get(self.jobs.get(node.role())?).filter(|_| self.is_awaited(node)),
        }
    }

    /// Says what holds pods up, once for each role and reason.
    pub fn explain_obstacles(&mut self) {
        for node in self.job.nodes() {
            let Some(obstacle) = self.obstacle(node).cloned() else { continue };
            let reason = obstacle.split(':').next().unwrap_or_default();
            if self.explained.insert(format!("{} {reason}", node.role())) {
                warn(format!("{node} cannot start yet: {obstacle}"));
            }
        }
    }

    /// Whether the scheduler's first pod, or its replacement, has yet to start.
    pub fn awaits_scheduler(&self) -> bool {
        self.pod_of(NodeName::Scheduler).is_none_or(Pod::is_waiting)
    }

    pub fn has_lost_scheduler(&self) -> bool {
        self.pod_of(NodeName::Scheduler).is_some_and(|pod| pod.predecessors > 0)
    }

    pub fn fail(&mut self, error: String) {
        self.error.get_or_insert(error);
    }

    pub fn has_failed(&self) -> bool {
        self.error.is_some() || !self.failures.is_empty()
    }

    /// Whether the scheduler has said that the job has finished.
    pub fn is_approved(&self) -> bool {
        self.pod_of(NodeName::Scheduler).is_some_and(|pod| pod.code() == Some(0))
    }

    /// Whether no worker has anything left to do. A finished job waits only for those that run.
    pub fn have_workers_left(&self) -> bool {
        self.job.workers().all(|node| match self.pod_of(node) {
            pod if self.is_approved() && self.job.resilience.is_some() => {
                pod.is_none_or(|pod| !pod.is_running() || pod.is_deleted)
            }
            pod => pod.is_some_and(|pod| pod.exit().is_some() && !self.is_replaced(pod)),
        })
    }

    /// What to say of the job's failure, and the status to exit with. It is asked once the job is over.
    pub fn failure(&self) -> Option<(String, u8)> {
        let finished =
            self.job.workers().filter(|&node| self.pod_of(node).is_some_and(|pod| pod.code() == Some(0)));
        let minimum = self.job.resilience.and_then(|limits| limits.min_workers).unwrap_or(self.job.workers);
        let is_short = finished.count() < if self.is_approved() { 1 } else { minimum.into() };
        let blamed = self.failures.iter().min_by_key(|pod| blame_order(pod.node, pod.code()));
        let Some(pod) =
            blamed.or(self.last_lost_worker.as_ref().filter(|_| is_short && self.error.is_none()))
        else {
            return self.error.clone().map(|error| (error, 1));
        };
        let message = format!("{} failed{} ({})", pod.node, pod.on_host(), pod.exit()?.description);
        Some((message, pod.code().and_then(|code| code.try_into().ok()).unwrap_or(1)))
    }

    /// A line for each obstacle that has kept nodes from ever starting.
    pub fn unstarted(&self) -> Vec<String> {
        // After any other status than 1, the nodes may only not have had the time.
        let may_be_timeout = self.failures.iter().all(|pod| pod.code() == Some(1));
        let unknown = may_be_timeout.then_some("Kubernetes has given no reason");
        let mut nodes = BTreeMap::<&str, Vec<NodeName>>::new();
        for node in self.job.nodes().filter(|&node| self.pod_of(node).is_none_or(|pod| pod.is_waiting())) {
            if let Some(obstacle) = self.obstacle(node).map(String::as_str).or(unknown) {
                nodes.entry(obstacle).or_default().push(node);
            }
        }
        let describe = |(obstacle, nodes): (&str, Vec<NodeName>)| match nodes.len() - 1 {
            0 => format!("{} never started: {obstacle}", nodes[0]),
            others => format!("{} and {others} more never started: {obstacle}", nodes[0]),
        };
        nodes.into_iter().map(describe).collect()
    }
}

//! Brings the `monitor` news from the cluster: each change of a job's pods, and why some may be missing.
//! A call that ends or fails is made again, since the job runs on while the API server is out of reach.

use std::io;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use kvscope::Result;
use serde_json::Value;

use super::kubectl::{Call, Kubectl};
use super::pod::{Pod, items};
use crate::console::warn;

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// The pause between two inquiries doubles, from the first of these to the second.
const INQUIRY_PAUSES: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(30)];

pub enum PodChange {
    /// These are all the pods that there are.
    Listed(Vec<Pod>),
    Changed(Pod),
    /// In its last state.
    Removed(Pod),
}

/// Starts `kubectl get` for a list of objects.
fn get(kubectl: &Kubectl, kind: &str, selector: &str) -> Result<Call<Value>> {
    let arguments = ["get", kind, selector, "--output=json"];
    kubectl.start(&arguments, Vec::new(), |output| Ok(serde_json::from_reader(output)?))
}

enum WatchPhase {
    PausedUntil(Instant),
    /// A watch alone would not tell of the pods that have gone since the last one.
    Listing(Call<Value>),
    Watching(Call<()>),
}

pub struct PodWatch<'a> {
    kubectl: &'a Kubectl,
    selector: &'a str,
    phase: WatchPhase,
    sender: Sender<PodChange>,
    receiver: Receiver<PodChange>,
    /// What was last said about a failure.
    complaint: Option<String>,
}

impl<'a> PodWatch<'a> {
    pub fn new(kubectl: &'a Kubectl, selector: &'a str) -> Self {
        let (sender, receiver) = channel();
        let phase = WatchPhase::PausedUntil(Instant::now());
        Self { kubectl, selector, phase, sender, receiver, complaint: None }
    }

    /// What has happened since the last call, in order.
    pub fn changes(&mut self) -> Vec<PodChange> {
        if let Err(cause) = self.advance() {
            self.phase = WatchPhase::PausedUntil(Instant::now() + RETRY_PAUSE);
            if self.complaint.replace(cause.to_string()) != self.complaint {
                warn(format!("cannot watch the job's pods: {cause}; trying again"));
            }
        }
        self.receiver.try_iter().collect()
    }

    /// Whether the pods may have changed unseen.
    pub fn is_blind(&self) -> bool {
        !matches!(self.phase, WatchPhase::Watching(_))
    }

    fn advance(&mut self) -> Result<()> {
        match &mut self.phase {
            WatchPhase::PausedUntil(time) if *time > Instant::now() => {}
            WatchPhase::PausedUntil(_) => {
                self.phase = WatchPhase::Listing(get(self.kubectl, "pods", self.selector)?)
            }
            WatchPhase::Listing(call) => {
                if let Some(list) = call.poll().transpose()? {
                    self.sender
                        .send(PodChange::Listed(items(&list["items"]).filter_map(Pod::read).collect()))
                        .ok();
                    self.phase = WatchPhase::Watching(self.watch()?);
                }
            }
            WatchPhase::Watching(call) => {
                // The API server ends every watch after a while.
                if call.poll().transpose()?.is_some() {
                    self.phase = WatchPhase::PausedUntil(Instant::now() + RETRY_PAUSE);
                    self.complaint = None;
                }
            }
        }
        Ok(())
    }

    fn watch(&self) -> Result<Call<()>> {
        let sender = self.sender.clone();
        let arguments = ["get", "pods", self.selector, "--output=json", "--watch", "--output-watch-events"];
        self.kubectl.start(&arguments, Vec::new(), move |output| {
            for event in serde_json::Deserializer::from_reader(output).into_iter::<Value>() {
                let event = event?;
                let change = if event["type"] == "DELETED" { PodChange::Removed } else { PodChange::Changed };
                if let Some(pod) = Pod::read(&event["object"]) {
                    sender.send(change(pod)).map_err(|_| io::ErrorKind::BrokenPipe)?;
                }
            }
            Ok(())
        })
    }
}

/// Asks for the Jobs and for the namespace's warnings, while some node has no pod that runs. Only those tell of
/// a deleted Job, a quota or a volume that cannot be mounted.
pub struct Inquiry<'a> {
    kubectl: &'a Kubectl,
    selector: &'a str,
    jobs: Option<Call<Value>>,
    events: Option<Call<Value>>,
    /// When the next one is due, and the pause before it.
    next: Option<(Instant, Duration)>,
}

impl<'a> Inquiry<'a> {
    pub fn new(kubectl: &'a Kubectl, selector: &'a str) -> Self {
        Self { kubectl, selector, jobs: None, events: None, next: None }
    }

    /// The list of Jobs and the list of events, each when it has just come. Failures are left to the [`PodWatch`].
    pub fn poll(&mut self, is_needed: bool) -> [Option<Value>; 2] {
        let now = Instant::now();
        let [shortest, longest] = INQUIRY_PAUSES;
        match self.next {
            _ if !is_needed => self.next = None,
            None => self.next = Some((now + shortest, shortest)),
            Some((due, pause)) if now >= due && self.jobs.is_none() && self.events.is_none() => {
                let pause = longest.min(2 * pause);
                self.next = Some((now + pause, pause));
                self.jobs = get(self.kubectl, "jobs", self.selector).ok();
            }
            Some(_) => {}
        }
        let take = |call: &mut Option<Call<Value>>| {
            let outcome = call.as_mut()?.poll()?;
            *call = None;
            outcome.ok()
        };
        let jobs = take(&mut self.jobs);
        if jobs.is_some() {
            self.events = get(self.kubectl, "events", "--field-selector=type=Warning").ok();
        }
        [jobs, take(&mut self.events)]
    }
}

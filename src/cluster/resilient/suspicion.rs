//! Decides which nodes are lost, from their links to the scheduler and from what other members say of theirs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::contacts::Contacts;
use super::roster::can_spare;
use crate::base::settings::Role;
use crate::base::{Error, ErrorKind, error};
use crate::protocol::NodeId;
use crate::protocol::recovery::BrokenLink;
use crate::protocol::view::{NodeState, View};

/// A member that lives dials a restarted scheduler well within this.
const REDIAL_TIME: Duration = Duration::from_millis(250);
/// All nodes look for silence at least this often, so their findings about one fault come within it.
const LONGEST_GRACE: Duration = Duration::from_secs(2);

/// A member that has no link to the scheduler.
struct Absence {
    cause: Error,
    /// When it counts as lost, once the time is known.
    deadline: Option<Duration>,
}

pub struct Suspicion {
    patience: Duration,
    absences: BTreeMap<NodeId, Absence>,
    /// The lanes between two members that are broken, and when one of the two has to go.
    cut_lanes: BTreeMap<(NodeId, u32), Duration>,
    last_review: Duration,
    /// Until then, closed links may only mean that members have given up on a scheduler that stood still.
    doubts_until: Duration,
}

impl Suspicion {
    pub fn new(patience: Duration) -> Self {
        Self {
            patience,
            absences: BTreeMap::new(),
            cut_lanes: BTreeMap::new(),
            last_review: Duration::ZERO,
            doubts_until: Duration::ZERO,
        }
    }

    fn grace(&self) -> Duration {
        LONGEST_GRACE.min(self.patience / 2)
    }

    pub fn note_absence(&mut self, id: NodeId, cause: &Error) {
        self.absences.insert(id, Absence { cause: cause.clone(), deadline: None });
    }

    /// Notes that a member has said why it leaves.
    pub fn note_departure(&mut self, id: NodeId, cause: Error) {
        self.absences.insert(id, Absence { cause, deadline: Some(Duration::ZERO) });
    }

    /// Whether every member has a link, or is known to be lost.
    pub fn is_settled(&self, now: Duration) -> bool {
        self.absences.values().all(|absence| absence.deadline.is_some_and(|deadline| deadline <= now))
    }

    /// Takes in what has happened by `now`.
    pub fn review(&mut self, now: Duration, view: &View, contacts: &Contacts) {
        if now - std::mem::replace(&mut self.last_review, now) > self.patience / 2 {
            self.doubts_until = now + self.grace();
        }
        self.absences.retain(|&id, _| view.node(id).is_some() && contacts.status(id).is_none());
        let (grace, last_chance) = (self.grace(), now + self.patience);
        // If all have fallen silent, it is more likely that this node is cut off.
        let is_alone = contacts.members().next().is_none();
        let has_news = self.absences.values().any(|absence| absence.deadline.is_none());
        for Absence { cause, deadline } in self.absences.values_mut() {
            let is_silent = cause.kind() == ErrorKind::TryAgain;
            if is_silent && is_alone && has_news {
                *deadline = Some(last_chance);
            }
            deadline.get_or_insert(if is_silent { now + grace } else { now.max(self.doubts_until) });
        }
        for node in view.nodes.iter().filter(|node| contacts.status(node.id).is_none()) {
            let cause = || error!("it has not come back to the restarted scheduler");
            self.absences
                .entry(node.id)
                .or_insert_with(|| Absence { cause: cause(), deadline: Some(last_chance) });
        }
        let mut cut_lanes = BTreeMap::new();
        for (_, &BrokenLink { peer, lane, .. }) in broken_lanes(view, contacts) {
            match self.absences.get_mut(&peer) {
                Some(absence) => absence.deadline = absence.deadline.min(Some(now + REDIAL_TIME)),
                None => {
                    let due = self.cut_lanes.get(&(peer, lane)).copied().unwrap_or(now + 2 * grace);
                    cut_lanes.insert((peer, lane), due);
                }
            }
        }
        self.cut_lanes = cut_lanes;
    }

    /// A node that is lost by `now`, and why. Once it has been removed, there may be another.
    pub fn next_loss(&mut self, now: Duration, view: &View, contacts: &Contacts) -> Option<(NodeId, Error)> {
        let is_due =
            |_: &NodeId, absence: &mut Absence| absence.deadline.is_some_and(|deadline| deadline <= now);
        if let Some((id, absence)) = self.absences.extract_if(.., is_due).next() {
            return Some((id, absence.cause));
        }
        let is_due =
            |link: &BrokenLink| self.cut_lanes.get(&(link.peer, link.lane)).is_some_and(|&due| due <= now);
        let (reporter, &BrokenLink { peer, ref cause, .. }) =
            broken_lanes(view, contacts).find(|(_, link)| is_due(link))?;
        // Both live. The likelier cause is cut off from more hosts, or fell silent. And a worker costs less to replace.
        let blame = |id: NodeId| {
            let own =
                || broken_lanes(view, contacts).filter(move |&(from, link)| from == id || link.peer == id);
            let silences = own().filter(|(_, link)| link.peer == id && link.was_silent).count();
            let others =
                own().filter_map(|(from, link)| view.node(if from == id { link.peer } else { from }));
            let hosts: BTreeSet<_> = others.map(|node| &node.address.host).collect();
            (can_spare(view, id), hosts.len(), silences, id.role() == Role::Worker)
        };
        let (lost, other) = if blame(reporter) > blame(peer) { (reporter, peer) } else { (peer, reporter) };
        Some((lost, error!("its link with {other} has failed: {cause}")))
    }

    /// When to review again. That is often enough to notice if this node stands still.
    pub fn deadline(&self, now: Duration) -> Duration {
        let deadlines = self
            .absences
            .values()
            .filter_map(|absence| absence.deadline)
            .chain(self.cut_lanes.values().copied());
        deadlines.filter(|&deadline| deadline > now).fold(now + self.patience / 4, Duration::min)
    }
}

/// Each broken lane that the view still needs, and who reports it.
fn broken_lanes<'a>(
    view: &'a View,
    contacts: &'a Contacts,
) -> impl Iterator<Item = (NodeId, &'a BrokenLink)> {
    let reports = contacts
        .members()
        .flat_map(|(id, contact)| contact.status.broken_links.iter().map(move |link| (id, link)));
    reports.filter(|&(id, &BrokenLink { peer, lane, .. })| {
        let is_needed = |id| view.node(id).is_some_and(|node| node.state != NodeState::Idle);
        // An idle worker is free to exit, but the sooner that is known the better.
        let is_gone = contacts.status(peer).is_none() && view.node(peer).is_some();
        view.fed_on(lane).is_some() && (is_gone || is_needed(id) && is_needed(peer))
    })
}

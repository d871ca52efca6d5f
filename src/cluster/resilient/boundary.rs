//! Where workers wait for each other: in barriers, and at the step's boundary at which newcomers are let in.
//!
//! Once a view shows a waiting worker, the others begin no further step and say how many they have begun. Those behind
//! are let go as far as the foremost. When all wait at that boundary no round is open, and the next view admits.

use std::collections::BTreeMap;

use super::contacts::Contacts;
use crate::base::settings::Role;
use crate::protocol::recovery::{MemberStatus, Recovery};
use crate::protocol::view::{EventKind, NodeState, View};
use crate::protocol::{NodeId, Outbox, StoreId};

/// Each participant with what it has said, if all have said something since the last admission.
fn statuses<'a>(view: &View, contacts: &'a Contacts) -> Option<Vec<(NodeId, &'a MemberStatus)>> {
    let is_current = |status: &&MemberStatus| status.admissions == view.admissions;
    view.participants().map(|node| Some((node.id, contacts.status(node.id).filter(is_current)?))).collect()
}

/// Releases each worker whose barrier all the others have reached. One that has left the store holds nobody up.
pub fn release_barriers(view: &View, contacts: &mut Contacts, out: &mut Outbox) {
    let Some(statuses) = statuses(view, contacts) else { return };
    let mut reached = BTreeMap::<StoreId, u64>::new();
    let mut released = Vec::new();
    for &(id, status) in &statuses {
        for (&store, own) in status.stores.iter().filter(|(_, own)| own.is_in_barrier) {
            let least = *reached.entry(store).or_insert_with(|| {
                let staying = statuses.iter().filter(|(_, other)| !other.has_left(store));
                staying
                    .map(|(_, other)| other.stores.get(&store).map_or(0, |its| its.barriers))
                    .min()
                    .unwrap_or(0)
            });
            released.extend((own.barriers <= least).then_some((id, store, own.barriers)));
        }
    }
    for (id, store, count) in released {
        out.send(id, Recovery::Release { store, admissions: view.admissions, count });
        let own = contacts.status_mut(id).and_then(|status| status.stores.get_mut(&store));
        own.into_iter().for_each(|own| own.is_in_barrier = false);
    }
}

/// The participants that an open barrier waits for.
pub fn awaited_in_barriers(view: &View, contacts: &Contacts) -> Vec<NodeId> {
    let statuses = statuses(view, contacts).unwrap_or_default();
    let is_waiting = |status: &MemberStatus| status.stores.values().any(|store| store.is_in_barrier);
    let is_open = statuses.iter().any(|(_, status)| is_waiting(status));
    let absent = statuses.iter().filter(|(_, status)| is_open && !is_waiting(status) && !status.is_idle());
    absent.map(|&(id, _)| id).collect()
}

/// Brings each worker's state in the view up to what it has said.
pub fn follow_workers(view: &mut View, contacts: &Contacts) {
    let mut is_first_step = false;
    for node in view.nodes.iter_mut().filter(|node| node.id.role() == Role::Worker) {
        let Some(status) = contacts.status(node.id).filter(|status| status.created > 0) else {
            continue;
        };
        is_first_step |= status.steps > 0;
        node.is_loading = status.loads > 0;
        if status.is_idle() {
            view.finished_steps = view.finished_steps.max(status.steps);
        }
        node.state = match node.state {
            _ if status.is_idle() => NodeState::Idle,
            NodeState::Late | NodeState::Waiting if status.is_at_boundary => NodeState::Waiting,
            NodeState::Idle if node.admission.is_none() => NodeState::Late,
            NodeState::Idle => NodeState::Active,
            state => state,
        };
    }
    // Whether a job counts steps changes what happens below its minimum, so that is worth a view.
    view.steps = view.steps.max(is_first_step.into());
}

/// Takes the next step in an admission, given the `steps` that the foremost worker has begun.
pub fn admit(view: &mut View, steps: u64, contacts: &mut Contacts, out: &mut Outbox) {
    let Some(mut statuses) = statuses(view, contacts).filter(|_| view.holds_steps()) else { return };
    if statuses.iter().any(|(_, status)| status.epoch != view.epoch) {
        return;
    }
    statuses.retain(|(_, status)| !status.is_idle());
    // Asynchronous workers need not be at the same step, unless they have a barrier to meet in.
    let are_in_step = statuses
        .iter()
        .flat_map(|(_, status)| status.stores.values())
        .any(|store| !store.is_async || store.is_in_barrier);
    let foremost = statuses.iter().map(|(_, status)| status.steps).max().unwrap_or(steps);
    let is_behind = |status: &MemberStatus| are_in_step && status.is_at_boundary && status.steps < foremost;
    let behind: Vec<NodeId> =
        statuses.iter().filter(|(_, status)| is_behind(status)).map(|&(id, _)| id).collect();
    let are_all_there = behind.is_empty() && statuses.iter().all(|(_, status)| status.is_at_boundary);
    for id in behind {
        out.send(id, Recovery::Proceed { steps: foremost });
        contacts.status_mut(id).into_iter().for_each(|status| status.is_at_boundary = false);
    }
    let waiting: Vec<usize> =
        (0..view.nodes.len()).filter(|&at| view.nodes[at].state == NodeState::Waiting).collect();
    if are_all_there && !waiting.is_empty() {
        view.admissions += 1;
        view.admitted_at = foremost;
        for at in waiting {
            let id = view.nodes[at].id;
            view.nodes[at].state = NodeState::Active;
            view.nodes[at].admission = Some(view.admissions);
            view.finished.remove(&id.rank());
            view.record(EventKind::Admitted, id, format_args!("step {foremost}"));
        }
    }
}

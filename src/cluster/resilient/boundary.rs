//! Where workers wait for each other: in barriers, and at the step's boundary at which newcomers are let in.
//!
//! Once a view shows a waiting worker, the others begin no further step and say how many they have begun. Those behind
//! are let go as far as the foremost. When all wait at that boundary no round is open, and the next view admits.

use std::collections::BTreeMap;

use super::contacts::Contacts;
use crate::base::settings::Role;
use crate::protocol::recovery::{Recovery, Standing};
use crate::protocol::view::{EventKind, NodeState, View};
use crate::protocol::{NodeId, Outbox, StoreId};

/// Each participant with what it has said, if all have said something since the last admission.
fn standings<'a>(view: &View, contacts: &'a Contacts) -> Option<Vec<(NodeId, &'a Standing)>> {
    let is_current = |standing: &&Standing| standing.admissions == view.admissions;
    view.participants().map(|node| Some((node.id, contacts.standing(node.id).filter(is_current)?))).collect()
}

/// Releases each worker whose barrier all the others have reached. One that has left the store holds nobody up.
pub fn release_barriers(view: &View, contacts: &mut Contacts, out: &mut Outbox) {
    let Some(standings) = standings(view, contacts) else { return };
    let mut reached = BTreeMap::<StoreId, u64>::new();
    let mut released = Vec::new();
    for &(id, standing) in &standings {
        for (&store, own) in standing.stores.iter().filter(|(_, own)| own.is_in_barrier) {
            let least = *reached.entry(store).or_insert_with(|| {
                let staying = standings.iter().filter(|(_, other)| !other.has_left(store));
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
        let own = contacts.standing_mut(id).and_then(|standing| standing.stores.get_mut(&store));
        own.into_iter().for_each(|own| own.is_in_barrier = false);
    }
}

/// The participants that an open barrier waits for.
pub fn awaited_in_barriers(view: &View, contacts: &Contacts) -> Vec<NodeId> {
    let standings = standings(view, contacts).unwrap_or_default();
    let is_waiting = |standing: &Standing| standing.stores.values().any(|store| store.is_in_barrier);
    let is_open = standings.iter().any(|(_, standing)| is_waiting(standing));
    let absent =
        standings.iter().filter(|(_, standing)| is_open && !is_waiting(standing) && !standing.is_idle());
    absent.map(|&(id, _)| id).collect()
}

/// Brings each worker's state in the view up to what it has said.
pub fn follow_workers(view: &mut View, contacts: &Contacts) {
    let mut is_first_step = false;
    for node in view.nodes.iter_mut().filter(|node| node.id.role() == Role::Worker) {
        let Some(standing) = contacts.standing(node.id).filter(|standing| standing.created > 0) else {
            continue;
        };
        is_first_step |= standing.steps > 0;
        node.state = match node.state {
            _ if standing.is_idle() => NodeState::Idle,
            NodeState::Late | NodeState::Waiting if standing.is_at_boundary => NodeState::Waiting,
            NodeState::Idle if standing.is_late && node.admission == 0 => NodeState::Late,
            NodeState::Idle => NodeState::Active,
            state => state,
        };
    }
    // Whether a job counts steps changes what happens below its minimum, so that is worth a view.
    view.steps = view.steps.max(is_first_step.into());
}

/// Takes the next step in an admission, given the `steps` that the foremost worker has begun.
pub fn admit(view: &mut View, steps: u64, contacts: &mut Contacts, out: &mut Outbox) {
    let Some(mut standings) = standings(view, contacts).filter(|_| view.holds_steps()) else { return };
    if standings.iter().any(|(_, standing)| standing.epoch != view.epoch) {
        return;
    }
    standings.retain(|(_, standing)| !standing.is_idle());
    // Asynchronous workers need not be at the same step, unless they have a barrier to meet in.
    let are_in_step = standings
        .iter()
        .flat_map(|(_, standing)| standing.stores.values())
        .any(|store| !store.is_async || store.is_in_barrier);
    let foremost = standings.iter().map(|(_, standing)| standing.steps).max().unwrap_or(steps);
    let is_behind = |standing: &Standing| are_in_step && standing.is_at_boundary && standing.steps < foremost;
    let behind: Vec<NodeId> =
        standings.iter().filter(|(_, standing)| is_behind(standing)).map(|&(id, _)| id).collect();
    let are_all_there = behind.is_empty() && standings.iter().all(|(_, standing)| standing.is_at_boundary);
    for id in behind {
        out.send(id, Recovery::Proceed { steps: foremost });
        contacts.standing_mut(id).into_iter().for_each(|standing| standing.is_at_boundary = false);
    }
    let waiting: Vec<usize> =
        (0..view.nodes.len()).filter(|&at| view.nodes[at].state == NodeState::Waiting).collect();
    if are_all_there && !waiting.is_empty() {
        view.admissions += 1;
        view.admitted_at = foremost;
        for at in waiting {
            let id = view.nodes[at].id;
            view.nodes[at].state = NodeState::Active;
            view.nodes[at].admission = view.admissions;
            view.finished.remove(&id.rank());
            view.record(EventKind::Admitted, id, format_args!("step {foremost}"));
        }
    }
}

//! Lets nodes into a job, and takes them out.

use std::collections::BTreeSet;

use super::contacts::Contacts;
use super::placement;
use crate::base::settings::{MAX_GROUP_SIZE, Role};
use crate::base::{Error, Result, ensure, error};
use crate::protocol::recovery::Join;
use crate::protocol::view::{EventKind, JobShape, NodeState, View, ViewNode};
use crate::protocol::{Control, Failure, LinkId, NodeId, Outbox};

/// A rank below `limit` for a node, unless the one that it asks for is taken or all are.
fn free_rank(view: &View, join: &Join, limit: u32) -> Option<u32> {
    let taken: BTreeSet<u32> = view.with_role(join.role).map(|node| node.id.rank()).collect();
    let has_finished = |rank: &u32| join.role == Role::Worker && view.finished.contains(rank);
    let free =
        || (0..limit).filter(|&rank| !taken.contains(&rank) && join.rank.is_none_or(|wish| wish == rank));
    free().find(|rank| !has_finished(rank)).or_else(|| free().next())
}

fn insert(view: &mut View, join: &Join, rank: u32, state: NodeState) -> NodeId {
    let id = if join.role == Role::Worker { NodeId::worker(rank) } else { NodeId::server(rank) };
    let id = id.with_incarnation(join.incarnation);
    let at = view.nodes.partition_point(|node| node.id < id);
    let admission = (state != NodeState::Late).then_some(0);
    view.nodes
        .insert(at, ViewNode { id, address: join.address.clone(), state, admission, is_loading: false });
    id
}

/// The first view of a job, with as many of the applicants as it has room for. Its shards are not placed yet.
pub fn first_view(shape: JobShape, job: u64, contacts: &Contacts) -> View {
    let mut view = View {
        epoch: 0,
        job,
        shape,
        has_host_sums: shape.min_workers.is_none() && contacts.applicants().all(|(_, join)| join.host_sums),
        nodes: Vec::new(),
        shards: Vec::new(),
        serial: 0,
        admissions: 0,
        admitted_at: 0,
        steps: 0,
        finished: BTreeSet::new(),
        finished_steps: 0,
        history: Vec::new(),
        scheduler_started_ms: 0,
    };
    let mut joins: Vec<&Join> = contacts.applicants().map(|(_, join)| join).collect();
    joins.sort_by_key(|join| (join.rank.is_none(), &join.address));
    for join in joins {
        let limit = if join.role == Role::Worker { shape.workers } else { shape.shards };
        if let Some(rank) = free_rank(&view, join, limit) {
            insert(&mut view, join, rank, NodeState::Active);
        }
    }
    view
}

/// Whether nobody is left who could have set the job up, so that a newcomer must.
fn needs_founder(view: &View) -> bool {
    view.steps == 0 && view.participants().next().is_none() && view.finished.is_empty()
}

/// Gives places to the applicants. One whose rank is taken waits, since it may be the first to know of a loss.
pub fn let_in(view: &mut View, contacts: &mut Contacts, out: &mut Outbox) {
    let applicants: Vec<(LinkId, Join)> =
        contacts.applicants().map(|(link, join)| (link, join.clone())).collect();
    for (link, join) in applicants {
        let known = view.with_role(join.role).find(|node| node.id.incarnation() == join.incarnation);
        let limit = if join.role == Role::Worker { view.shape.workers } else { MAX_GROUP_SIZE };
        if let Some(id) = known.map(|node| node.id) {
            contacts.admit(link, id, out);
        } else if join.role == Role::Worker && view.shape.min_workers.is_none() {
            contacts.turn_away(link, &error!("only a job with KVSCOPE_MIN_WORKERS takes more workers"), out);
        } else if let Some(rank) = free_rank(view, &join, limit) {
            let is_late = join.role == Role::Worker && !needs_founder(view);
            let id = insert(view, &join, rank, if is_late { NodeState::Late } else { NodeState::Active });
            view.record(EventKind::Joined, id, &join.address);
            contacts.admit(link, id, out);
        }
    }
}

/// Whether the job can go on without this node.
pub fn can_spare(view: &View, id: NodeId) -> bool {
    match id.role() {
        Role::Worker => view.shape.min_workers.is_some() && view.node(id).is_none_or(|node| !node.is_loading),
        _ => {
            view.shards.iter().all(|shard| shard.copies.iter().any(|copy| copy.is_built && copy.server != id))
        }
    }
}

/// Takes out a node that has gone or cannot be reached. An error says why the job cannot go on.
pub fn remove(
    view: &mut View,
    id: NodeId,
    cause: &Error,
    contacts: &mut Contacts,
    out: &mut Outbox,
) -> Result<(), Failure> {
    let Some(&ViewNode { state, admission, is_loading, .. }) = view.node(id) else { return Ok(()) };
    if state == NodeState::Idle {
        view.finished.extend(admission.map(|_| id.rank()));
        view.record(EventKind::Finished, id, "");
    } else {
        view.record(EventKind::Lost, id, cause);
        if id.role() == Role::Server {
            placement::remove_server(view, id)
                .map_err(|last| Failure::loss(id, &error!("{cause}; {last}")))?;
        } else if is_loading {
            return Err(Failure::loss(id, &error!("{cause}; it was loading a checkpoint")));
        } else if !can_spare(view, id) {
            return Err(Failure::loss(id, cause));
        }
    }
    view.nodes.retain(|node| node.id != id);
    dismiss(view, id, contacts, out);
    // A late worker has skipped the set-up.
    let stranded = view.with_role(Role::Worker).next().filter(|_| needs_founder(view)).map(|node| node.id);
    let cause = error!("the workers that were to set the job up have been lost");
    stranded.map_or(Ok(()), |late| remove(view, late, &cause, contacts, out))
}

/// Tells a node that is not in the view why not.
pub fn dismiss(view: &View, id: NodeId, contacts: &mut Contacts, out: &mut Outbox) {
    let removal = |reason| Control::Abort(Failure::new(reason, Some(id)));
    contacts.dismiss(id, view.reason_for_removal(id).map_or(Control::End, removal), out);
}

pub fn begin_draining(view: &mut View, rank: u32) -> Result<()> {
    let server = NodeId::server(rank);
    let has_others =
        view.with_role(Role::Server).any(|node| node.state != NodeState::Draining && node.id.rank() != rank);
    let node = view.nodes.iter_mut().find(|node| node.id.number() == server.number());
    let node = node.ok_or_else(|| error!("the job has no {server}"))?;
    ensure!(has_others, "no other server could take the shards of {server}; start one first");
    node.state = NodeState::Draining;
    Ok(())
}

/// Lets go of the draining servers that have no copies left.
pub fn release_drained(view: &mut View, contacts: &mut Contacts, out: &mut Outbox) {
    let holds = |id| view.shards.iter().flat_map(|shard| &shard.copies).any(|copy| copy.server == id);
    let drained = view.nodes.iter().filter(|node| node.state == NodeState::Draining && !holds(node.id));
    for id in drained.map(|node| node.id).collect::<Vec<_>>() {
        view.nodes.retain(|node| node.id != id);
        view.record(EventKind::Drained, id, "");
        dismiss(view, id, contacts, out);
    }
}

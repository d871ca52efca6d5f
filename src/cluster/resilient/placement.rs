//! Decides which servers hold each shard's copies.
//!
//! A chain changes in three ways only. A copy is added at its end, and built from the one before. A copy is taken out.
//! Or, once the owner has stopped and all copies are the same, another is put first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::base::settings::Role;
use crate::base::{Result, ensure};
use crate::protocol::NodeId;
use crate::protocol::recovery::MemberStatus;
use crate::protocol::view::{EventKind, NodeState, ShardCopies, ShardCopy, View};

/// How many copies each server has, and how many shards it owns.
struct Loads {
    copies: BTreeMap<NodeId, usize>,
    owned: BTreeMap<NodeId, usize>,
}

impl Loads {
    fn of(view: &View) -> Self {
        let none: BTreeMap<_, _> = view.with_role(Role::Server).map(|server| (server.id, 0)).collect();
        let mut loads = Self { copies: none.clone(), owned: none };
        for (place, copy) in view.shards.iter().flat_map(|shard| shard.copies.iter().enumerate()) {
            *loads.copies.entry(copy.server).or_default() += 1;
            *loads.owned.entry(copy.server).or_default() += usize::from(place == 0);
        }
        loads
    }
}

fn is_staying(view: &View, server: NodeId) -> bool {
    view.node(server).is_some_and(|node| node.state != NodeState::Draining)
}

fn staying_servers(view: &View) -> impl Iterator<Item = NodeId> {
    view.with_role(Role::Server).map(|server| server.id).filter(|&server| is_staying(view, server))
}

fn count_hosts(view: &View, servers: impl Iterator<Item = NodeId>) -> usize {
    servers.filter_map(|server| Some(&view.node(server)?.address.host)).collect::<BTreeSet<_>>().len()
}

fn holders(view: &View, shard: usize) -> impl Iterator<Item = NodeId> + Clone {
    view.shards[shard].copies.iter().map(|copy| copy.server)
}

/// The server that should have a shard's next copy: one on another host if there is any, and with few copies.
fn best_newcomer(view: &View, shard: usize, loads: &Loads) -> Option<NodeId> {
    let staying = || holders(view, shard).filter(|&server| is_staying(view, server));
    let others = staying_servers(view).filter(|&server| holders(view, shard).all(|holder| holder != server));
    others.min_by_key(|&server| {
        let is_behind = server.rank() < shard as u32;
        (Reverse(count_hosts(view, staying().chain([server]))), loads.copies[&server], is_behind)
    })
}

/// The one among a shard's `servers` that it can best do without.
fn most_spare(view: &View, servers: &[NodeId], loads: &Loads) -> Option<usize> {
    (0..servers.len()).min_by_key(|&place| {
        let server = servers[place];
        let hosts = count_hosts(view, servers.iter().copied().filter(|&other| other != server));
        (is_staying(view, server), Reverse(hosts), Reverse(loads.copies[&server]), Reverse(place))
    })
}

fn append(view: &mut View, shard: usize, server: NodeId, is_built: bool) {
    let copy = ShardCopy { id: view.next_serial(), server, lane: view.next_serial(), is_built };
    view.shards[shard].copies.push(copy);
}

/// Places the shards of a job that begins. Each server owns one, and all copies are whole because they are empty.
pub fn place_all(view: &mut View) {
    for (shard, owner) in staying_servers(view).collect::<Vec<_>>().into_iter().enumerate() {
        view.shards.push(ShardCopies { copies: Vec::new(), is_handing_over: false });
        append(view, shard, owner, true);
    }
    let shape = view.shape;
    for shard in (1..shape.replicas).flat_map(|_| 0..shape.shards as usize) {
        if let Some(server) = best_newcomer(view, shard, &Loads::of(view)) {
            append(view, shard, server, true);
        }
    }
    view.has_host_sums = view.topology().has_host_sums();
}

/// Gives every owner a new lane if one has had one since the view that was `sent`, and they depend on each other.
pub fn renew_lanes_together(view: &mut View, sent: &View) {
    if view.has_host_sums && view.has_moved_from(sent) {
        for shard in 0..view.shards.len() {
            view.shards[shard].copies[0].lane = view.next_serial();
        }
    }
}

/// Gives the copy at this place a new lane, since what feeds it has changed.
fn renew_lane(view: &mut View, shard: usize, place: usize) {
    view.shards[shard].copies[place].lane = view.next_serial();
    if place == 0 {
        view.shards[shard].is_handing_over = false;
        view.record(EventKind::TookOver, view.shards[shard].copies[0].server, format_args!("shard {shard}"));
    }
}

fn take_out(view: &mut View, shard: usize, place: usize) {
    let copies = &mut view.shards[shard].copies;
    copies.remove(place);
    match copies.get(place) {
        Some(next) if next.is_built => renew_lane(view, shard, place),
        // Only the copy that began a snapshot can finish it.
        Some(_) => copies.truncate(place),
        None => {}
    }
}

/// Takes out all of a server's copies, unless one of them is the last of its shard.
pub fn remove_server(view: &mut View, server: NodeId) -> Result<()> {
    for (shard, ShardCopies { copies, .. }) in view.shards.iter().enumerate() {
        ensure!(
            copies.iter().any(|copy| copy.is_built && copy.server != server),
            "it had the last copy of shard {shard}"
        );
    }
    for shard in 0..view.shards.len() {
        let place = holders(view, shard).position(|holder| holder == server);
        place.into_iter().for_each(|place| take_out(view, shard, place));
    }
    Ok(())
}

/// Takes the next steps towards a full and even placement.
pub fn improve<'a>(view: &mut View, status: impl Fn(NodeId) -> Option<&'a MemberStatus>) {
    let shards = 0..view.shards.len();
    for shard in shards.clone() {
        finish_building(view, shard, &status);
        finish_handover(view, shard, &status);
    }
    let wanted = staying_servers(view).count().min(view.shape.replicas as usize);
    for shard in shards.clone() {
        while is_settled(view, shard) && adjust_count(view, shard, wanted) {}
    }
    // What only evens out the load goes one shard at a time, so that each decision sees the last.
    if shards.clone().all(|shard| is_settled(view, shard)) {
        let loads = Loads::of(view);
        let is_moving = shards.clone().any(|shard| begin_move(view, shard, &loads));
        if let Some(shard) =
            shards.filter(|_| !is_moving).find(|&shard| better_owner(view, shard, &loads).is_some())
        {
            view.shards[shard].is_handing_over = true;
        }
    }
}

fn is_settled(view: &View, shard: usize) -> bool {
    let ShardCopies { copies, is_handing_over } = &view.shards[shard];
    !is_handing_over && copies.iter().all(|copy| copy.is_built)
}

fn finish_building<'a>(view: &mut View, shard: usize, status: impl Fn(NodeId) -> Option<&'a MemberStatus>) {
    let Some(copy) = view.shards[shard].copies.last_mut().filter(|copy| !copy.is_built) else { return };
    if status(copy.server).is_some_and(|status| status.built.contains(&copy.id)) {
        copy.is_built = true;
        let server = copy.server;
        view.record(EventKind::Copied, server, format_args!("shard {shard}"));
    }
}

fn finish_handover<'a>(view: &mut View, shard: usize, status: impl Fn(NodeId) -> Option<&'a MemberStatus>) {
    let owner = view.owner(shard as u32);
    let is_flushed = status(owner.server).is_some_and(|status| status.flushed.contains(&owner.lane));
    if view.shards[shard].is_handing_over && is_flushed {
        let place = better_owner(view, shard, &Loads::of(view)).unwrap_or(0);
        view.shards[shard].copies.rotate_left(place);
        (0..view.shards[shard].copies.len()).for_each(|place| renew_lane(view, shard, place));
    }
}

/// Adds or removes one copy, if the shard has too few or too many. Returns whether it did.
fn adjust_count(view: &mut View, shard: usize, wanted: usize) -> bool {
    let servers: Vec<NodeId> = holders(view, shard).collect();
    if servers.iter().filter(|&&server| is_staying(view, server)).count() < wanted {
        let newcomer = best_newcomer(view, shard, &Loads::of(view));
        return newcomer.map(|server| append(view, shard, server, false)).is_some();
    }
    let spare = (servers.len() > wanted.max(1)).then(|| most_spare(view, &servers, &Loads::of(view)));
    spare.flatten().map(|place| take_out(view, shard, place)).is_some()
}

/// Adds a copy in place of which another will go, if that spreads the shard over more hosts or evens out the servers.
fn begin_move(view: &mut View, shard: usize, loads: &Loads) -> bool {
    let Some(newcomer) = best_newcomer(view, shard, loads) else { return false };
    let mut after = Loads { copies: loads.copies.clone(), owned: BTreeMap::new() };
    *after.copies.entry(newcomer).or_default() += 1;
    let servers: Vec<NodeId> = holders(view, shard).chain([newcomer]).collect();
    // Among equals the last is the most spare, so a move is made only if it gains something.
    let gains = most_spare(view, &servers, &after).is_some_and(|place| servers[place] != newcomer);
    if gains {
        append(view, shard, newcomer, false);
    }
    gains
}

/// The place of a copy whose server owns at least two shards fewer than this one's owner.
fn better_owner(view: &View, shard: usize, loads: &Loads) -> Option<usize> {
    let owned = holders(view, shard).map(|server| loads.owned[&server]);
    let (place, least) = owned.enumerate().min_by_key(|&(_, owned)| owned)?;
    (least + 2 <= loads.owned[&view.owner(shard as u32).server]).then_some(place)
}

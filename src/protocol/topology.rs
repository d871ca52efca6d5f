//! Which nodes share a host, and what follows from that: who sums for whom, and each server's share.
//!
//! Every member works this out from the scheduler's table. Nodes that advertise one address are on one host.

use std::collections::BTreeMap;

use super::features::Features;
use super::node_id::{Address, NodeId};
use crate::base::settings::Role;

#[derive(Default)]
struct Host {
    workers: u32,
    servers: Vec<u32>,
}

/// The hosts of a job. The default has none, and so no host sums.
#[derive(Default)]
pub struct Topology {
    hosts: Vec<Host>,
    /// By rank: the place in `hosts`.
    worker_hosts: Vec<usize>,
    server_hosts: Vec<usize>,
    features: Features,
    greatest_shares: Vec<f64>,
}

impl Topology {
    pub fn new(table: &BTreeMap<NodeId, Address>, features: Features) -> Self {
        let mut topology = Self { features, ..Self::default() };
        let mut places = BTreeMap::new();
        for (node, address) in table.iter().filter(|(node, _)| node.role() != Role::Scheduler) {
            let place = *places.entry(&address.host).or_insert_with(|| {
                topology.hosts.push(Host::default());
                topology.hosts.len() - 1
            });
            if node.role() == Role::Worker {
                topology.hosts[place].workers += 1;
                topology.worker_hosts.push(place);
            } else {
                topology.hosts[place].servers.push(node.rank());
                topology.server_hosts.push(place);
            }
        }
        topology.greatest_shares = topology.find_greatest_shares();
        topology
    }

    fn sums(&self, host: &Host) -> bool {
        self.features.host_sums && host.workers > 1 && !host.servers.is_empty()
    }

    /// The server on `host` that sums its workers' pushes for the server `owner`.
    fn relay_on(&self, host: usize, owner: u32) -> Option<u32> {
        let is_remote = *self.server_hosts.get(owner as usize)? != host;
        let host = Some(&self.hosts[host]).filter(|host| is_remote && self.sums(host))?;
        Some(host.servers[owner as usize % host.servers.len()])
    }

    /// The server that sums a worker's pushes for the server `owner`, with those of the rest of its host.
    #[inline]
    pub fn relay(&self, worker: u32, owner: u32) -> Option<u32> {
        self.relay_on(*self.worker_hosts.get(worker as usize)?, owner)
    }

    pub fn relays_to(&self, server: u32, owner: u32) -> bool {
        let host = self.server_hosts.get(server as usize);
        host.is_some_and(|&host| self.relay_on(host, owner) == Some(server))
    }

    /// Whether either of two servers sends the other sums.
    pub fn are_linked(&self, server: u32, other: u32) -> bool {
        self.relays_to(server, other) || self.relays_to(other, server)
    }

    /// Whether some host's pushes are summed before they leave it.
    pub fn has_host_sums(&self) -> bool {
        (0..self.hosts.len()).any(|host| {
            let is_any_remote = self.hosts[host].servers.len() < self.server_hosts.len();
            is_any_remote && self.sums(&self.hosts[host])
        })
    }

    /// How many workers a server has on its host.
    pub fn workers_beside(&self, server: u32) -> u32 {
        self.server_hosts.get(server as usize).map_or(0, |&host| self.hosts[host].workers)
    }

    /// The most of any dense key that each server is meant to hold. Empty if all hold the same.
    pub fn greatest_shares(&self) -> &[f64] {
        &self.greatest_shares
    }

    fn find_greatest_shares(&self) -> Vec<f64> {
        let shares = [false, true].map(|is_summed| self.shares(is_summed));
        let servers = self.server_hosts.len();
        let of = |server: usize| {
            let each =
                shares.iter().map(|shares| shares.as_ref().map_or(1.0 / servers as f64, |all| all[server]));
            (each.fold(0.0, f64::max) * 1e6).round() / 1e6
        };
        if shares.iter().any(Option::is_some) { (0..servers).map(of).collect() } else { Vec::new() }
    }

    /// How much of a key `from` writes to the server `to`, where shares are uneven. Otherwise 0.
    pub fn link_weight(&self, from: NodeId, to: NodeId) -> f64 {
        let share = |server: NodeId| self.greatest_shares.get(server.rank() as usize).copied().unwrap_or(0.0);
        let relayed = |relay: NodeId, owner: NodeId| {
            if self.relays_to(relay.rank(), owner.rank()) { share(owner) } else { 0.0 }
        };
        match (from.role(), to.role()) {
            (Role::Worker, Role::Server) => share(to),
            (Role::Server, Role::Server) => relayed(from, to) + relayed(to, from),
            _ => 0.0,
        }
    }

    /// Each server's share of a key: as even as they can be while the busiest link carries the least.
    /// Returns nothing if that is an even split.
    ///
    /// Loads are counted in copies of the key, each way. A host that sends `own` of the job's `all` pushes
    /// and holds the share `x` carries `own * (1 - x) + (all - own) * x`.
    pub fn shares(&self, is_host_summed: bool) -> Option<Vec<f64>> {
        if !self.features.uneven_shards {
            return None;
        }
        let pushes = |host: &Host| if is_host_summed && self.sums(host) { 1.0 } else { host.workers.into() };
        let all: f64 = self.hosts.iter().map(pushes).sum();
        // The least and the most that a host may hold, if its link is to carry no more than `load`.
        let bounds = |host: &Host, load: f64| {
            let (own, slope) = (pushes(host), all - 2.0 * pushes(host));
            match (load - own) / slope {
                _ if host.servers.is_empty() || slope == 0.0 => {
                    (0.0, if load < own { -1.0 } else { host.servers.len().min(1) as f64 })
                }
                edge if slope > 0.0 => (0.0, edge.min(1.0)),
                edge => (edge.max(0.0), 1.0),
            }
        };
        let is_enough = |load: f64| {
            let bounds = || self.hosts.iter().map(|host| bounds(host, load));
            bounds().all(|(least, most)| least <= most)
                && bounds().map(|(least, _)| least).sum::<f64>() <= 1.0
                && bounds().map(|(_, most)| most).sum::<f64>() >= 1.0
        };
        // A link that carries the key once is as good as any, so a job on one host still uses all its servers.
        let load = least_that_is(1.0, all.max(1.0), is_enough);
        let share = |host: &Host, level: f64| {
            let (least, most) = bounds(host, load);
            (level * host.servers.len() as f64).min(most).max(least)
        };
        let level = least_that_is(0.0, 1.0, |level| {
            self.hosts.iter().map(|host| share(host, level)).sum::<f64>() >= 1.0
        });
        let of_server = |&host: &usize| {
            let share = share(&self.hosts[host], level) / self.hosts[host].servers.len() as f64;
            if share < NEGLIGIBLE { 0.0 } else { share }
        };
        let shares: Vec<f64> = self.server_hosts.iter().map(of_server).collect();
        shares.iter().any(|share| (share - shares[0]).abs() > NEGLIGIBLE).then_some(shares)
    }
}

/// A difference between shares that is only rounding.
const NEGLIGIBLE: f64 = 1e-9;

/// The least number between `low` and `high` from which on `holds` is true, by bisection.
fn least_that_is(mut low: f64, mut high: f64, holds: impl Fn(f64) -> bool) -> f64 {
    for _ in 0..60 {
        let middle = low.midpoint(high);
        *if holds(middle) { &mut high } else { &mut low } = middle;
    }
    high
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each host's workers and servers.
    fn topology(hosts: &[(u32, u32)]) -> Topology {
        let mut table = BTreeMap::new();
        let (mut workers, mut servers) = (0.., 0..);
        for (host, &(its_workers, its_servers)) in hosts.iter().enumerate() {
            let workers = workers.by_ref().take(its_workers as usize).map(NodeId::worker);
            for node in workers.chain(servers.by_ref().take(its_servers as usize).map(NodeId::server)) {
                table.insert(node, Address { host: format!("host{host}"), port: node.number() as u16 });
            }
        }
        Topology::new(
            &table,
            Features {
                uneven_shards: true,
                host_sums: true,
                batches: true,
                pieces: true,
                averages: true,
                tables: true,
            },
        )
    }

    fn assert_shares(hosts: &[(u32, u32)], is_host_summed: bool, expected: &[f64]) {
        let shares = topology(hosts).shares(is_host_summed).unwrap();
        let is_close = shares.iter().zip(expected).all(|(share, expected)| (share - expected).abs() < 1e-9);
        assert!(is_close && shares.len() == expected.len(), "{hosts:?}: {shares:?}");
    }

    #[test]
    fn spare_servers_take_what_makes_all_links_equally_busy() {
        for (n, k) in [(3, 1), (4, 1), (4, 2), (4, 4), (8, 3), (32, 31)] {
            let whole = (n * n + k * n - 2 * k) as f64;
            let expected = [vec![(n - k) as f64 / whole; n], vec![(2 * n - 2) as f64 / whole; k]].concat();
            for workers in [1, 8] {
                assert_shares(&[vec![(workers, 1); n], vec![(0, 1); k]].concat(), true, &expected);
            }
        }
    }

    #[test]
    fn servers_on_one_host_divide_what_its_link_can_carry() {
        assert_shares(&[(1, 0), (1, 0), (1, 0), (0, 2), (0, 1)], true, &[0.25, 0.25, 0.5]);
    }

    #[test]
    fn a_key_that_is_not_summed_on_hosts_stays_near_most_of_its_workers() {
        assert_shares(&[(7, 1), (1, 1)], false, &[1.0, 0.0]);
        assert_eq!(topology(&[(7, 1), (1, 1)]).shares(true), None);
    }

    #[test]
    fn the_split_is_even_where_no_other_is_faster() {
        let layouts: [&[(u32, u32)]; 6] = [
            &[(4, 3)],
            &[(1, 1), (0, 1)],
            &[(1, 1), (1, 1), (0, 1)],
            &[(8, 1); 5],
            &[(1, 0), (1, 0), (0, 1), (0, 1)],
            &[(1, 0), (1, 0), (0, 2), (0, 1), (0, 1)],
        ];
        layouts.iter().for_each(|hosts| assert_eq!(topology(hosts).shares(true), None, "{hosts:?}"));
    }

    #[test]
    fn only_a_host_with_a_server_and_several_workers_sums() {
        let topology = topology(&[(2, 2), (1, 1), (2, 0)]);
        let relays = |worker| [0, 1, 2].map(|owner| topology.relay(worker, owner));
        assert_eq!([0, 1].map(relays), [[None, None, Some(0)]; 2]);
        assert_eq!([2, 3, 4].map(relays), [[None; 3]; 3]);
        assert!(topology.are_linked(2, 0) && !topology.are_linked(1, 2) && topology.has_host_sums());
    }
}

//! The scheduler's list of the nodes that have registered, and the ranks that they get.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use crate::base::settings::{Role, Settings};
use crate::base::{Result, bail, ensure};
use crate::protocol::{Address, Applicant, Expectation, Features, LinkId, NodeId, Peer};

/// A node that has registered.
pub struct Registered {
    pub peer: Peer,
    pub role: Role,
    pub address: Address,
    /// The rank that it asked for.
    wish: Option<u32>,
    pub features: Features,
}

pub struct Rendezvous {
    workers: u32,
    servers: u32,
    applicants: Vec<Registered>,
}

impl Rendezvous {
    pub fn new(settings: &Settings) -> Self {
        Self { workers: settings.workers, servers: settings.servers, applicants: Vec::new() }
    }

    fn places(&self, role: Role) -> u32 {
        if role == Role::Worker { self.workers } else { self.servers }
    }

    fn with_role(&self, role: Role) -> impl Iterator<Item = &Registered> {
        self.applicants.iter().filter(move |applicant| applicant.role == role)
    }

    /// How many nodes have yet to register.
    pub fn vacancies(&self) -> u32 {
        self.workers + self.servers - self.applicants.len() as u32
    }

    pub fn register(
        &mut self,
        peer: Peer,
        Applicant { role, address, expectation }: Applicant,
    ) -> Result<()> {
        if let Some(Expectation { workers, servers, .. }) = expectation {
            ensure!(
                (workers, servers) == (self.workers, self.servers),
                "its DMLC_NUM_WORKER and DMLC_NUM_SERVER are {workers} and {servers}, but the scheduler's are {} and {}",
                self.workers,
                self.servers
            );
        }
        let places = self.places(role);
        let wish = expectation.and_then(|expectation| expectation.rank);
        ensure!(self.with_role(role).count() < places as usize, "the job already has its {places} {role}s");
        let clashes = |other: &Registered| other.address == address || other.peer == peer;
        ensure!(!self.applicants.iter().any(clashes), "a node at {address} has already registered");
        if let Some(rank) = wish {
            ensure!(rank < places, "it asks for rank {rank} of {places}");
            if let Some(rival) = self.with_role(role).find(|other| other.wish == wish) {
                bail!(
                    "the {role} at {} has already asked for rank {rank} ({})",
                    rival.address,
                    role.rank_variable()
                );
            }
        }
        let features = expectation.map(|expectation| expectation.features).unwrap_or_default();
        self.applicants.push(Registered { peer, role, address, wish, features });
        Ok(())
    }

    /// Frees the place of the node on this link.
    pub fn withdraw(&mut self, link: LinkId) {
        self.applicants.retain(|applicant| applicant.peer.link != link);
    }

    /// Each applicant with its id. The ranks that nobody asked for follow the hosts, and on one host the
    /// ports. In a mixed job the hosts descend, as they do in ps-lite.
    pub fn ranking(&self) -> Vec<(NodeId, &Registered)> {
        let is_mixed = self.applicants.iter().any(|applicant| !applicant.peer.extended);
        let mut ranked = Vec::new();
        for (role, id) in
            [(Role::Server, NodeId::server as fn(u32) -> NodeId), (Role::Worker, NodeId::worker)]
        {
            let mut applicants: Vec<&Registered> = self.with_role(role).collect();
            applicants.sort_by_key(|applicant| &applicant.address);
            if is_mixed {
                applicants.sort_by_key(|applicant| Reverse(&applicant.address.host));
            }
            let mut free = self.unclaimed(role).into_iter();
            ranked.extend(
                applicants
                    .into_iter()
                    .filter_map(|applicant| Some((id(applicant.wish.or_else(|| free.next())?), applicant))),
            );
        }
        ranked.sort_by_key(|&(id, applicant)| (applicant.role, id));
        ranked
    }

    fn unclaimed(&self, role: Role) -> Vec<u32> {
        let wishes: BTreeSet<u32> = self.with_role(role).filter_map(|applicant| applicant.wish).collect();
        (0..self.places(role)).filter(|rank| !wishes.contains(rank)).collect()
    }

    /// Says who is missing.
    pub fn missing(&self) -> String {
        let missing = |role| {
            let present: Vec<_> = self.with_role(role).collect();
            let places = self.places(role) as usize;
            let list = |items: Vec<String>| {
                items[..items.len().min(8)].join(", ") + if items.len() > 8 { ", ..." } else { "" }
            };
            let detail = match present.iter().all(|applicant| applicant.wish.is_some()) {
                _ if present.is_empty() => String::new(),
                true => format!(
                    " ({})",
                    list(self.unclaimed(role).iter().map(|rank| format!("{role}{rank}")).collect())
                ),
                false => format!(
                    " (the others are at {})",
                    list(present.iter().map(|applicant| applicant.address.to_string()).collect())
                ),
            };
            (present.len() < places)
                .then(|| format!("{} of {places} {role}s{detail}", places - present.len()))
        };
        let missing: Vec<String> = [Role::Server, Role::Worker].into_iter().filter_map(missing).collect();
        missing.join(" and ")
    }
}

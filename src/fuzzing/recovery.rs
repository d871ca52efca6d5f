//! Runs a simulated job that survives losses, in which some recovery messages arrive senseless. The job may then
//! fail or hang, as it may if a member lies, but no node may panic.

use std::cell::RefCell;
use std::rc::Rc;

use fastrand::Rng;

use crate::base::settings::Role;
use crate::simulation::cluster::{Cluster, Launch};
use crate::simulation::forgery::{Edit, Forger, Forgery, KINDS};
use crate::simulation::resilient::{Checker, Plan, Trainer, WORKERS};

/// Enough for a job with a few recoveries.
const MOST_EVENTS: u64 = 12_000;
const EVENTS_PER_RUN: u64 = 16;

/// The first line draws the job. Each later one is a letter, and then bytes as its arguments.
///
/// | Letter | Arguments | What happens |
/// |---|---|---|
/// | `r` | length | The job runs for a while |
/// | `k`, `d`, `j` | node | It is killed and replaced, or drained, or another of its role joins |
/// | `p` | kind, skips, kind | A coming message is replaced by an earlier one of the second kind |
/// | `m` | kind, skips, JSON | It is replaced by that |
/// | any other | kind, skips, place, place, way | One of its values is changed |
pub fn recovery(bytes: &[u8]) {
    play(bytes);
}

struct Job {
    plan: Rc<Plan>,
    cluster: Cluster<Trainer>,
    checker: Rc<RefCell<Checker>>,
    events_left: u64,
}

impl Job {
    fn new(seed: u64, forger: Rc<RefCell<Forger>>) -> Self {
        let mut random = Rng::with_seed(seed);
        let plan = Plan::draw(&mut random).shortened();
        let mut cluster = Cluster::new(random, plan.nearby);
        cluster.forger = Some(forger);
        let mut job = Self { plan: Rc::new(plan), cluster, checker: Rc::default(), events_left: MOST_EVENTS };
        job.start(Role::Scheduler);
        (0..job.plan.servers).for_each(|_| job.start(Role::Server));
        (0..job.plan.workers).for_each(|_| job.start(Role::Worker));
        job
    }

    fn start(&mut self, role: Role) {
        let place = self.cluster.nodes.len();
        let workers = self.cluster.nodes.iter().filter(|node| node.role == Role::Worker).count();
        if workers < WORKERS && place < 2 * WORKERS {
            let settings = self.plan.settings(role, place as u32);
            let launch = Launch { settings, host: place % self.plan.hosts, is_extended: true, flaw: None };
            self.cluster.start(launch, |engine| {
                Trainer::new(engine, self.plan.clone(), self.checker.clone(), workers, self.plan.steps)
            });
        }
    }

    fn run(&mut self, events: u64) {
        self.events_left -= self.cluster.run(events.min(self.events_left));
    }
}

fn play(bytes: &[u8]) -> (Job, Forger) {
    let mut lines = bytes.split(|&byte| byte == b'\n').take(64);
    let forger = Rc::<RefCell<Forger>>::default();
    let mut job = Job::new(crc32fast::hash(lines.next().unwrap_or_default()).into(), forger.clone());
    for (&letter, arguments) in lines.filter_map(<[u8]>::split_first) {
        let argument = |at: usize| usize::from(arguments.get(at).copied().unwrap_or(0));
        let kind = |at| KINDS[argument(at) % KINDS.len()];
        let forge =
            |edit| forger.borrow_mut().pending.push(Forgery { kind: kind(0), skips: argument(1) % 32, edit });
        let place = argument(0) % job.cluster.nodes.len();
        let (role, id) = (job.cluster.nodes[place].role, job.cluster.nodes[place].id);
        match letter {
            b'r' => job.run(argument(0) as u64 * EVENTS_PER_RUN),
            b'k' => {
                job.cluster.kill(place);
                job.start(role);
            }
            b'd' => id.into_iter().for_each(|id| job.cluster.drain(id)),
            b'j' => job.start(if place == 0 { Role::Server } else { role }),
            b'p' => forge(Edit::Replay(kind(2))),
            b'm' => {
                let message = serde_json::from_slice(arguments.get(2..).unwrap_or_default());
                message.into_iter().for_each(|message| forge(Edit::Replace(message)));
            }
            _ => forge(Edit::Value { place: argument(2) + (argument(3) << 8), way: argument(4) }),
        }
    }
    job.run(MOST_EVENTS);
    for node in &job.cluster.nodes {
        serde_json::to_vec(&node.machine().status()).unwrap();
    }
    (job, forger.take())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::simulation::seeds;

    /// A job with some losses, among which some messages are forged.
    fn script(seed: u64) -> Vec<u8> {
        let mut random = Rng::with_seed(seed);
        let mut lines = vec![seed.to_string().into_bytes()];
        for _ in 0..random.usize(1..5) {
            for _ in 0..random.usize(1..4) {
                let kind = [0, 1, 1, 2, 2, 2, 3, 4, 5, 6, 7, 7, 8, 9, 9, 9, 10, 10][random.usize(..18)];
                let skips = 32 + (random.u8(..32) >> random.u8(..6));
                let letter = if random.u8(..6) == 0 { b'p' } else { b'v' };
                lines.push(vec![letter, 55 + kind, skips, random.u8(..), random.u8(..), random.u8(..)]);
            }
            lines.push(vec![b'r', random.u8(11..120)]);
            lines.push(vec![b"kkkdj"[random.usize(..5)], random.u8(..)]);
        }
        lines.join(&b'\n')
    }

    #[test]
    fn no_forgery_makes_a_node_panic() {
        let mut forged = BTreeSet::new();
        let mut panicked = Vec::new();
        for seed in seeds(40) {
            match std::panic::catch_unwind(|| play(&script(seed)).1.forged) {
                Ok(kinds) => forged.extend(kinds.into_keys()),
                Err(_) => panicked.push(seed),
            }
        }
        assert_eq!(panicked, [0; 0]);
        for kind in ["member_status", "view", "change", "snapshot", "array"] {
            assert!(forged.contains(kind), "only {forged:?} were forged");
        }
    }

    #[test]
    fn the_seed_trains_and_has_a_forged_view_delivered() {
        let (job, forger) = play(include_bytes!("../../fuzz/seeds/recovery/losses"));
        assert!(job.checker.borrow().values_checked > 10);
        assert!(forger.forged.contains_key("view"), "{:?}", forger.forged);
    }

    #[test]
    fn a_snapshot_at_the_end_of_the_logs_numbers_is_refused() {
        let begin = format!(r#"{{"begin":{{"position":{},"freed":[]}}}}"#, u64::MAX);
        let message = format!(r#"{{"change":{{"position":null,"change":{begin},"arrays":0}}}}"#);
        let (job, _) = play(&[b"1\nr\x78\nm\x09\0", message.as_bytes(), b"\nk\x01"].concat());
        let mut errors = job.cluster.nodes.iter().filter_map(|node| node.machine().outcome()?.err());
        assert!(errors.any(|error| error.to_string().contains("its snapshot is malformed")));
    }
}

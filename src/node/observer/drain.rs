//! Asks a job's scheduler to drain a server, and watches its views until the server has left.

use std::time::{Duration, Instant};

use super::job::Observer;
use super::resilience::ResilienceStatus;
use crate::base::settings::Role;
use crate::base::{Context, Result, bail, ensure, error};
use crate::protocol::view::{EventKind, NodeState, View, ViewNode};
use crate::protocol::{Inquiry, NodeId};

const LOOK_PERIOD: Duration = Duration::from_millis(20);

impl Observer {
    /// Has the server of this rank hand its shards to others and exit, and waits for that. Returns the job without it.
    pub fn drain(&mut self, rank: u32, timeout: Option<Duration>) -> Result<ResilienceStatus> {
        let started = Instant::now();
        let server = self.begin_draining(rank).context(|| format!("cannot drain server{rank}"))?;
        loop {
            let (status, _) = self.survey().context(|| format!("the job ended before {server} had left"))?;
            // A scheduler that was restarted has no view at first.
            if let Some((view, job)) = status.view.as_ref().zip(ResilienceStatus::of(&status)) {
                let Some(node) = view.node(server) else {
                    return check_departure(view, server).map(|()| job);
                };
                let can_take_shards =
                    |other: &ViewNode| other.id != server && other.state == NodeState::Active;
                ensure!(
                    view.with_role(Role::Server).any(can_take_shards),
                    "{server} cannot leave until another server has joined: the job has no other now"
                );
                // A restarted scheduler may not know of the drain. If asking fails, the next survey says why.
                if node.state != NodeState::Draining {
                    _ = self.scheduler.ask(Inquiry::Drain(rank));
                }
            }
            if let Some(timeout) = timeout.filter(|&timeout| started.elapsed() >= timeout) {
                bail!("{server} has not left after {timeout:?}; it goes on draining");
            }
            std::thread::sleep(LOOK_PERIOD);
        }
    }

    /// Returns who has the rank now, since a replacement may have it as soon as it is free.
    fn begin_draining(&mut self, rank: u32) -> Result<NodeId> {
        let view = self.survey()?.0.view;
        self.scheduler.ask(Inquiry::Drain(rank))?;
        let server = view.and_then(|view| {
            view.with_role(Role::Server).map(|node| node.id).find(|server| server.rank() == rank)
        });
        server.ok_or_else(|| error!("it has only just joined; try again"))
    }
}

fn check_departure(view: &View, server: NodeId) -> Result<()> {
    match view.history.iter().rfind(|event| event.node == server) {
        Some(event) if event.kind == EventKind::Lost => {
            bail!("{server} was lost before it had been drained: {}", event.detail)
        }
        _ => Ok(()),
    }
}

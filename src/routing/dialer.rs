//! Reaching a scheduler that has not started yet, or that is being restarted.

use std::time::Duration;

use crate::base::settings::Settings;
use crate::base::{Error, error};
use crate::protocol::{Address, Message};

/// The pause between two dials grows with the time waited.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long a host has to answer a dial. The address of one that has gone may swallow packets, while the
/// scheduler's name has moved to another.
const CONNECT_TIME: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct DialPlan {
    pub address: Address,
    timeout: Option<Duration>,
    warning_period: Option<Duration>,
    /// How long a member does without its scheduler, if it can.
    patience: Option<Duration>,
}

impl DialPlan {
    pub fn new(settings: &Settings) -> Self {
        Self {
            address: Address::of_scheduler(settings),
            timeout: settings.connect_timeout,
            warning_period: settings.stall_warning,
            patience: settings.resilience.map(|_| settings.patience()),
        }
    }

    pub fn first(&self) -> SchedulerDialer {
        SchedulerDialer {
            plan: self.clone(),
            redial_at: Some(Duration::ZERO),
            connect_by: None,
            deadline: self.timeout,
            is_member: false,
            last_warning: Duration::ZERO,
            held: Vec::new(),
        }
    }

    /// The dialer for a node that has lost its scheduler at `now`, if its job survives that.
    pub fn again(&self, now: Duration, is_member: bool) -> Option<SchedulerDialer> {
        let patience = self.patience?;
        Some(SchedulerDialer {
            redial_at: Some(now + SHORTEST_PAUSE),
            deadline: if is_member { Some(now + patience) } else { self.timeout },
            is_member,
            last_warning: now,
            ..self.first()
        })
    }
}

pub struct SchedulerDialer {
    plan: DialPlan,
    /// When to dial again, unless a dial is under way.
    redial_at: Option<Duration>,
    /// When to check on the dial that is under way.
    connect_by: Option<Duration>,
    deadline: Option<Duration>,
    /// Whether the node has been in the job already.
    pub is_member: bool,
    last_warning: Duration,
    /// What the scheduler is to be sent once it has shaken hands.
    pub held: Vec<Message>,
}

/// What a [`SchedulerDialer`] needs done.
pub enum DialStep {
    Dial,
    /// Count the dial that is under way as failed, unless the host has answered it.
    CheckConnection,
    /// Count the dial that is under way as failed.
    GiveUp,
}

impl SchedulerDialer {
    pub fn deadline(&self) -> Option<Duration> {
        self.redial_at.or(self.connect_by).or(self.deadline)
    }

    pub fn next_step(&mut self, now: Duration) -> Option<DialStep> {
        if now < self.deadline()? {
            None
        } else if self.redial_at.take().is_some() {
            self.connect_by =
                Some(now + CONNECT_TIME).filter(|&due| self.deadline.is_none_or(|last| due < last));
            Some(DialStep::Dial)
        } else {
            Some(self.connect_by.take().map_or(DialStep::GiveUp, |_| DialStep::CheckConnection))
        }
    }

    /// Keeps a message for the scheduler. A node that survives losses says everything anew on each link instead.
    pub fn hold(&mut self, message: Message) {
        self.held.extend(self.plan.patience.is_none().then_some(message));
    }

    /// Notes that a dial has failed. Returns the error for the user if it was the last.
    pub fn fail(&mut self, now: Duration, cause: &Error) -> Option<Error> {
        let DialPlan { address, timeout, warning_period, patience } = &self.plan;
        log::trace!("the scheduler does not answer yet: {cause}");
        if warning_period.is_some_and(|period| now >= self.last_warning + period) {
            self.last_warning = now;
            log::warn!("still waiting for the scheduler at {address}, after {}s: {cause}", now.as_secs());
        }
        // A restarted scheduler waits only briefly for a member that others have lost.
        let pause =
            if self.is_member { SHORTEST_PAUSE } else { (now / 100).clamp(SHORTEST_PAUSE, LONGEST_PAUSE) };
        self.redial_at = Some(now + pause);
        self.deadline.filter(|&deadline| now >= deadline)?;
        Some(match patience.filter(|_| self.is_member) {
            Some(patience) => {
                error!(
                    "it has not come back at {address} in {patience:?} (KVSCOPE_HEARTBEAT_TIMEOUT): {cause}"
                )
            }
            None => error!(
                "nothing answered at {address} for {:?} ({cause}); check DMLC_PS_ROOT_URI and \
                 DMLC_PS_ROOT_PORT, or raise KVSCOPE_CONNECT_TIMEOUT",
                timeout.unwrap_or_default()
            ),
        })
    }
}

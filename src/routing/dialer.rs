//! The first contact with a scheduler, which may not have started yet.

use std::time::Duration;

use crate::base::settings::Settings;
use crate::base::{Error, error};
use crate::protocol::{Address, Message};

/// The pause between two dials grows with the time waited, from the first of these to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(1)];

pub struct SchedulerDialer {
    pub address: Address,
    /// When to dial again, unless a dial is under way.
    redial_at: Option<Duration>,
    timeout: Option<Duration>,
    warning_period: Option<Duration>,
    last_warning: Duration,
    /// What the scheduler is to be sent once it has shaken hands.
    pub held: Vec<Message>,
}

/// What a [`SchedulerDialer`] needs done.
pub enum DialStep {
    Dial,
    /// Count the dial that is under way as failed.
    GiveUp,
}

impl SchedulerDialer {
    pub fn new(settings: &Settings) -> Self {
        Self {
            address: Address { host: settings.scheduler_host.clone(), port: settings.scheduler_port },
            redial_at: Some(Duration::ZERO),
            timeout: settings.connect_timeout,
            warning_period: settings.stall_warning,
            last_warning: Duration::ZERO,
            held: Vec::new(),
        }
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.redial_at.or(self.timeout)
    }

    pub fn next_step(&mut self, now: Duration) -> Option<DialStep> {
        (now >= self.deadline()?).then(|| self.redial_at.take().map_or(DialStep::GiveUp, |_| DialStep::Dial))
    }

    /// Notes that a dial has failed. Returns the error for the user if it was the last.
    pub fn fail(&mut self, now: Duration, cause: &Error) -> Option<Error> {
        let address = &self.address;
        log::trace!("the scheduler does not answer yet: {cause}");
        if self.warning_period.is_some_and(|period| now >= self.last_warning + period) {
            self.last_warning = now;
            log::warn!("still waiting for the scheduler at {address}, after {}s: {cause}", now.as_secs());
        }
        self.redial_at = Some(now + (now / 100).clamp(PAUSES[0], PAUSES[1]));
        self.timeout.filter(|&timeout| now >= timeout).map(|timeout| {
            error!(
                "nothing answered at {address} for {timeout:?} ({cause}); check DMLC_PS_ROOT_URI and \
                 DMLC_PS_ROOT_PORT, or raise KVSCOPE_CONNECT_TIMEOUT"
            )
        })
    }
}

//! How a scheduler or a server outlasts the signals by which Slurm or Kubernetes warns a job, so that the
//! workers can still save. The launcher passes those signals on to the workers.

use std::time::{Duration, Instant};

use kvscope::{Error, Result};
use signal_hook::consts::SIGINT;
use signal_hook::low_level::{emulate_default_handler, signal_name};

use crate::console::warn;
use crate::signals::{STOPS, Signals, WARNINGS};

pub const GRACE_VARIABLE: &str = "KVSCOPE_GRACE_PERIOD";
/// What Kubernetes, Slurm and torchrun themselves allow between `SIGTERM` and `SIGKILL`.
pub const DEFAULT_GRACE_PERIOD: Duration = Duration::from_secs(30);

pub fn parse_grace_period(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().parse().ok().filter(|seconds| (0.0..=1e7).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "expected seconds, from 0 to 10000000".to_owned())
}

/// The signals that must not end a scheduler or a server at once.
pub fn outlasted_signals(grace_period: Duration) -> Vec<i32> {
    let stops = if grace_period.is_zero() { &[][..] } else { &STOPS };
    [&WARNINGS, stops].concat()
}

/// Has `kvscope serve` ignore warnings, and obey a request to stop only after the grace period, if one is set.
pub fn outlast_signals() -> Result<()> {
    let Some(text) = std::env::var_os(GRACE_VARIABLE).filter(|text| !text.is_empty()) else { return Ok(()) };
    let grace_period = parse_grace_period(&text.to_string_lossy())
        .map_err(|cause| Error::new(format!("{GRACE_VARIABLE} is {text:?}; {cause}")))?;
    let signals = Signals::watch()?;
    let thread = std::thread::Builder::new().spawn(move || die_after(grace_period, &signals));
    thread.map(drop).map_err(|cause| Error::new(format!("cannot start a thread: {cause}")))
}

fn die_after(grace_period: Duration, signals: &Signals) {
    let mut caught = std::iter::from_fn(|| signals.next(Duration::MAX));
    let Some(stop) = caught.find(|signal| STOPS.contains(signal)) else { return };
    if !grace_period.is_zero() {
        let name = signal_name(stop).unwrap_or_default();
        warn(format!("got {name}; serving for up to {grace_period:?} more, so that the workers can save"));
    }
    let deadline = Instant::now() + grace_period;
    // A second Ctrl-C cuts the wait short.
    while signals.next(deadline.saturating_duration_since(Instant::now())).is_some_and(|next| next != SIGINT)
    {
    }
    emulate_default_handler(stop).ok();
}

//! Whole clusters in memory. One seed draws the job, and every split, delay and fault in it.
//!
//! Only the streams and the clock are simulated. Handshakes, routing, heartbeats and transfers are the real ones.

pub mod cluster;
pub mod forgery;
mod network;
mod ordinary;
pub mod resilient;
mod sabotage;

/// How many seeds each test tries. `KVSCOPE_SEEDS` asks for more, or for `FIRST..END`.
pub fn seeds(usual: u64) -> std::ops::Range<u64> {
    let Ok(asked) = std::env::var("KVSCOPE_SEEDS") else { return 0..usual };
    let (first, end) = asked.split_once("..").unwrap_or(("0", &asked));
    first.parse().unwrap()..end.parse().unwrap()
}

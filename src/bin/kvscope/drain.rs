//! `kvscope drain`, which takes a server out of a running job.

use std::time::Duration;

use clap::Args;
use kvscope::Result;

use crate::console::{print, warn};
use crate::observe::{JobAddress, parse_duration};

#[derive(Args)]
pub struct Options {
    /// The server, as `kvscope status` names it, such as server2.
    #[arg(value_name = "NODE", value_parser = parse_server)]
    rank: u32,
    #[command(flatten)]
    target: JobAddress,
    /// Fail if the server has not left after this long, such as 30s. It goes on draining.
    #[arg(long, value_parser = parse_duration)]
    timeout: Option<Duration>,
}

fn parse_server(name: &str) -> Result<u32, &'static str> {
    if name.starts_with("worker") {
        return Err("only servers are drained; a worker leaves an elastic job by freeing its stores");
    }
    let rank = name.strip_prefix("server").and_then(|rank| rank.parse::<u16>().ok());
    rank.map(u32::from).ok_or("expected a server's name, such as server2")
}

pub fn run(Options { rank, target, timeout }: &Options) -> Result<()> {
    let job = target.connect()?.drain(*rank, *timeout)?;
    print(&format!("server{rank} has left the job.\n"))?;
    job.missing_copies().into_iter().for_each(warn);
    Ok(())
}

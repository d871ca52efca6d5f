//! Asks a job's nodes for their summaries, from which `analysis` tells how fast the job is and why.

use prost::Message;

use super::client::{NodeClient, PATIENCE, SHORT_PATIENCE};
use super::job::at_once;
use crate::analysis::{JobSummaries, Performance};
use crate::base::{Context, Result, error};
use crate::net::Transport;
use crate::protocol::{Address, Inquiry};
use crate::trace::summary::Summary;

/// A longer answer is no summary. Decoding it could take many times its size.
const MAX_SUMMARY_BYTES: usize = 3 << 20;

impl NodeClient {
    /// It fails on a node that is older than summaries, or that keeps none.
    pub(super) fn summary(&mut self) -> Result<Summary> {
        let body = self.ask(Inquiry::Summary)?.body;
        let body = Some(&body[..]).filter(|body| body.len() <= MAX_SUMMARY_BYTES);
        Summary::decode(body.ok_or_else(|| error!("its summary is too long"))?)
            .context(|| "its summary is malformed")
    }
}

/// Explains the summaries of some nodes, which are known by their names. None if no worker or server has one.
pub(super) fn explain<'a>(
    nodes: impl IntoIterator<Item = (&'a str, Option<Summary>)>,
) -> Option<Performance> {
    let mut job = JobSummaries::default();
    for (node, summary) in nodes {
        let roles = [
            ("worker", &mut job.workers, &mut job.silent_workers),
            ("server", &mut job.servers, &mut job.silent_servers),
        ];
        let place = roles.into_iter().find_map(|(role, summaries, silent)| {
            Some((node.strip_prefix(role)?.parse::<u32>().ok()?, summaries, silent))
        });
        match (place, summary) {
            (Some((rank, summaries, _)), Some(summary)) => drop(summaries.insert(rank, summary)),
            (Some((rank, _, silent)), None) => silent.push(rank),
            (None, _) => {}
        }
    }
    (!job.workers.is_empty() || !job.servers.is_empty()).then(|| Performance::of(&job))
}

/// Asks these workers and servers, and explains what they say. If none has a summary, the error is the first one's.
pub fn performance(
    nodes: &[(String, Address)],
    transport: &Transport,
    survives_losses: bool,
) -> Result<Performance> {
    let patience = if survives_losses { SHORT_PATIENCE } else { PATIENCE };
    let clients = at_once(nodes, |(_, address)| {
        NodeClient::open(address, transport, patience)?.ok_or_else(|| error!("it is a stock node"))
    });
    let answers = at_once(nodes.iter().zip(clients), |((node, _), client)| {
        client.and_then(|mut client| client.summary()).context(|| node)
    });
    let problem = answers.iter().find_map(|answer| answer.as_ref().err()).map(ToString::to_string);
    explain(nodes.iter().zip(answers).map(|((node, _), answer)| (node.as_str(), answer.ok())))
        .ok_or_else(|| error!("no node of the job has a summary; {}", problem.unwrap_or_default()))
}

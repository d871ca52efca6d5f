//! The findings about a job that has gone wrong, and not merely slowly. They come from the traces'
//! descriptions, so they need no steps, and they come before all others.

mod hang;
mod non_finite;
mod stopped;

use super::report::Finding;
use crate::timeline::Recording;

/// What the files say has gone wrong, causes before their effects.
pub fn explain(recording: &Recording) -> Vec<Finding> {
    [non_finite::explain(recording), hang::explain(recording), stopped::explain(recording)]
        .into_iter()
        .flatten()
        .collect()
}

/// Names for a sentence, of which only the first few are spelled out.
fn list(nodes: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 4;
    let nodes: Vec<&str> = nodes.iter().map(AsRef::as_ref).collect();
    match &nodes[..] {
        _ if nodes.len() > SHOWN + 1 => {
            format!("{} and {} more", nodes[..SHOWN].join(", "), nodes.len() - SHOWN)
        }
        [others @ .., last] if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => nodes.concat(),
    }
}

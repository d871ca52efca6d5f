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

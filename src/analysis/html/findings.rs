//! A finding's card: its cost, its facts and the bars of its evidence.

use super::bars::percent;
use crate::analysis::report::{Evidence, Finding};
use crate::analysis::text::{SHOWN_STEPS, human_ms, short_list};

pub struct Card<'a> {
    pub finding: &'a Finding,
    /// Each one's label and value.
    pub facts: Vec<(&'static str, String)>,
    /// With the length of each one's bar, in percent.
    pub evidence: Vec<(&'a Evidence, f64)>,
}

impl<'a> Card<'a> {
    pub fn new(finding: &'a Finding, step_ms: f64) -> Self {
        let fixed = |ms| format!("{} ms, from {} ms", human_ms(ms), human_ms(step_ms));
        let facts = [
            ("Node", finding.node.clone()),
            ("Key", finding.key.clone()),
            ("Phase", finding.phase.clone()),
            ("From step", finding.from_step.map(|step| step.to_string())),
            ("In steps", (!finding.steps.is_empty()).then(|| short_list(&finding.steps, SHOWN_STEPS))),
            ("Step if fixed", finding.fixed_step_ms.map(fixed)),
        ];
        let longest = finding.evidence.iter().map(|time| time.ms).fold(0.0, f64::max);
        Self {
            finding,
            facts: facts.into_iter().filter_map(|(label, value)| Some((label, value?))).collect(),
            evidence: finding.evidence.iter().map(|time| (time, percent(time.ms, longest))).collect(),
        }
    }
}

//! Jobs that survive losses, under kills, freezes, one-way partitions, joins and drains, also during recoveries.

mod checker;
mod plan;
mod run;
mod table;
mod trainer;

pub use self::checker::{Checker, WORKERS};
pub use self::plan::Plan;
pub use self::trainer::Trainer;
use super::sabotage::Flaw;
use super::seeds;
use crate::protocol::view::EventKind;

#[test]
fn each_answered_push_counts_once_and_no_shard_has_two_owners() {
    let (mut runs, mut failures, mut values) = (0, 0, 0);
    let mut events = Vec::new();
    let mut wrong = Vec::new();
    for seed in seeds(200) {
        let verdict = run::run(seed, None);
        if let Some(violation) = verdict.violations.first() {
            wrong.push((format!("seed {seed}: {violation}"), verdict.account));
        }
        runs += 1;
        failures += u64::from(verdict.failure.is_some());
        values += verdict.values_checked;
        events.extend(verdict.events);
    }
    let (violations, accounts): (Vec<_>, Vec<_>) = wrong.into_iter().unzip();
    assert!(violations.is_empty(), "{violations:#?}\nThe first: {:#?}", accounts[0]);
    let kinds = {
        use EventKind::*;
        [Lost, TookOver, Copied, Admitted, Drained, Recovered]
    };
    let counts = kinds.map(|kind| (kind, events.iter().filter(|&&event| event == kind).count() as u64));
    println!("{runs} jobs, of which {failures} failed with reason; {values} values checked; {counts:?}");
    assert!(
        failures <= runs / 5 && values > 20 * runs && counts.iter().all(|&(_, count)| count >= runs / 20)
    );
}

#[test]
fn the_checker_notices_a_broken_protocol() {
    for (flaw, sign) in [
        (Flaw::AnswersAtOnce, "two owners"),
        (Flaw::AnswersAtOnce, "counted 0 times"),
        (Flaw::ForgetsPushes, "Key(1) was counted 2 times"),
        (Flaw::ForgetsSteps, "Table was counted 2 times"),
        (Flaw::SkipsEntry, "was healthy, but was lost"),
    ] {
        let is_noticed =
            |seed| run::run(seed, Some(flaw)).violations.iter().any(|violation| violation.contains(sign));
        assert!((0..500).any(is_noticed), "{flaw:?} never showed as {sign:?}");
    }
}

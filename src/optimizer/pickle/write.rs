//! Writes an optimizer as a pickle that both stock and kvscope servers load.
//!
//! Each function returns the opcodes that leave one value on the stack.

use super::SCHEDULE_MODULE;
use crate::optimizer::schedule::{Decay, MILESTONE, Schedule};
use crate::optimizer::setting::{Domain, SettingValues};
use crate::optimizer::spec::{LEARNING_RATE, Multipliers, Spec};

impl Spec {
    /// The pickle of this optimizer before its first update.
    pub fn to_pickle(&self) -> Vec<u8> {
        self.to_pickle_text().into_bytes()
    }

    /// The same as text. It is all ASCII.
    pub fn to_pickle_text(&self) -> String {
        let mut attributes = vec![
            (LEARNING_RATE.attribute, float(self.learning_rate)),
            ("lr_scheduler", self.schedule.as_ref().map_or(NONE.to_owned(), schedule)),
            ("lr_mult", multipliers(&self.rate_multipliers)),
            ("wd_mult", multipliers(&self.decay_multipliers)),
            ("idx2name", dict(self.names.iter().map(|(&key, name)| (number(key.into()), text(name))))),
            ("num_update", number(self.exact_count(self.updates))),
            ("_all_index_update_counts", dict([])),
            ("_index_update_count", dict([])),
            ("aggregate_num", number(0.0)),
            ("sym_info", "(t".to_owned()),
            ("allow_np_array", boolean(false)),
        ];
        attributes.extend(settings(&self.common).chain(settings(&self.specific)));
        attributes.extend(self.rule.initial_attributes.iter().map(|&(name, value)| (name, value.to_owned())));
        object(self.rule.module, self.rule.class, attributes) + "."
    }
}

const NONE: &str = "N";

fn schedule(schedule: &Schedule) -> String {
    let mut attributes =
        vec![("base_lr", float(schedule.base_rate)), ("warmup_final_lr", float(schedule.warmup_final_rate))];
    attributes.extend(settings(&schedule.warmup).chain(settings(&schedule.specific)));
    attributes.extend(match schedule.decay {
        Decay::Factor => vec![("count", number(schedule.last_decay))],
        Decay::MultiFactor => {
            let steps: String = schedule.milestones.iter().copied().map(number).collect();
            vec![(MILESTONE.attribute, format!("({steps}l")), ("cur_step_ind", number(0.0))]
        }
        Decay::Poly | Decay::Cosine => {
            let ([last], [warmup]) = (schedule.specific.first(), schedule.warmup.first());
            vec![("base_lr_orig", float(schedule.base_rate)), ("max_steps", number(last - warmup))]
        }
    });
    object(SCHEDULE_MODULE, &format!("{}Scheduler", schedule.decay.name()), attributes)
}

fn settings(settings: &SettingValues) -> impl Iterator<Item = (&'static str, String)> {
    settings.table.iter().zip(&settings.values).map(|(setting, &value)| {
        let opcodes = match setting.domain {
            Domain::Optional if value.is_nan() => NONE.to_owned(),
            Domain::Number | Domain::Optional => float(value),
            Domain::Integer(_) | Domain::Updates(_) => number(value),
            Domain::Boolean => boolean(value != 0.0),
            Domain::Choice(choices) => text(choices[value as usize]),
        };
        (setting.attribute, opcodes)
    })
}

fn multipliers(multipliers: &Multipliers) -> String {
    let numbered = multipliers.by_number.iter().map(|(&key, &factor)| (number(key.into()), float(factor)));
    dict(numbered.chain(multipliers.by_name.iter().map(|(name, &factor)| (text(name), float(factor)))))
}

fn object(module: &str, class: &str, attributes: Vec<(&str, String)>) -> String {
    let state = dict(attributes.into_iter().map(|(name, value)| (text(name), value)));
    format!("ccopy_reg\n_reconstructor\n(c{module}\n{class}\nc__builtin__\nobject\nNtR{state}b")
}

fn dict(entries: impl IntoIterator<Item = (String, String)>) -> String {
    entries.into_iter().fold("(d".to_owned(), |dict, (key, value)| dict + &key + &value + "s")
}

fn text(text: &str) -> String {
    let escape = |c: char| match c {
        ' '..='~' if c != '\\' => c.to_string(),
        _ => format!("\\U{:08x}", u32::from(c)),
    };
    format!("V{}\n", text.chars().map(escape).collect::<String>())
}

fn float(value: f64) -> String {
    format!("F{value:?}\n")
}

/// An `int` if the value is whole, because some of MXNet's operators take nothing else.
fn number(value: f64) -> String {
    if value.fract() == 0.0 { format!("L{value:.0}L\n") } else { float(value) }
}

fn boolean(value: bool) -> String {
    format!("I0{}\n", u8::from(value))
}

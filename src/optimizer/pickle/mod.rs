//! Optimizers as Python pickles, which is how MXNet sends them to servers.

mod cpp_package;
mod parse;
mod write;

use self::parse::{Item, Pickle};
use super::rules::RULES;
use super::schedule::{Decay, MILESTONE, Schedule};
use super::setting::{Domain, Setting, SettingValues, number, updates};
use super::spec::{LEARNING_RATE, Multipliers, Spec};
use crate::base::{Context, Result, error};

const SCHEDULE_MODULE: &str = "mxnet.lr_scheduler";

impl Spec {
    /// Reads an optimizer from its pickle, as data. Nothing in the pickle is run.
    ///
    /// It also reads the `key=value` lines that MXNet's C++ package sends in a pickle's place.
    pub fn from_pickle(bytes: &[u8]) -> Result<Self> {
        if let Some(spec) = cpp_package::read(bytes) {
            return spec.context(|| "cannot load the C++ package's optimizer");
        }
        let pickle = Pickle::parse(bytes).context(|| "malformed optimizer pickle")?;
        let (module, class, state) = pickle.root().object().context(|| "the pickle holds no optimizer")?;
        let rule = RULES.iter().find(|rule| (rule.module, rule.class) == (module, class));
        let rule = rule.ok_or_else(|| error!("unknown optimizer class {module}.{class}"))?;
        let mut spec = Spec::defaults(rule);
        read_optimizer(&mut spec, state).context(|| format!("cannot load the optimizer {class}"))?;
        Ok(spec)
    }
}

fn read_optimizer(spec: &mut Spec, state: Item) -> Result<()> {
    read_settings(&mut spec.common, state)?;
    read_settings(&mut spec.specific, state)?;
    spec.schedule = state.get("lr_scheduler").map(read_schedule).transpose()?;
    spec.learning_rate = match (&spec.schedule, state.get(LEARNING_RATE.attribute)) {
        (Some(schedule), None) => schedule.base_rate,
        _ => required(state, LEARNING_RATE)?,
    };
    spec.rate_multipliers = read_multipliers(state, "lr_mult")?;
    spec.decay_multipliers = read_multipliers(state, "wd_mult")?;
    let numbered = |attribute| {
        let entries = state.get(attribute).into_iter().flat_map(Item::entries);
        entries.filter_map(|(key, value)| Some((key.key_number()?, value)))
    };
    spec.names =
        numbered("idx2name").filter_map(|(key, name)| Some((key, name.text()?.to_owned()))).collect();
    spec.counts =
        numbered("_index_update_count").filter_map(|(key, n)| Some((key, n.number()? as u64))).collect();
    spec.updates = state.get("num_update").and_then(Item::number).unwrap_or(0.0) as u64;
    spec.check()
}

fn read_schedule(item: Item) -> Result<Schedule> {
    let (module, class, state) = item.object().context(|| "its lr_scheduler is no schedule")?;
    let named =
        |decay: &Decay| module == SCHEDULE_MODULE && class.strip_suffix("Scheduler") == Some(decay.name());
    let decay = Decay::ALL.into_iter().find(named);
    let decay = decay.ok_or_else(|| error!("unknown schedule class {module}.{class}"))?;
    let field = |name| required(state, number(name, 0.0));
    let mut schedule = Schedule::new(decay, field("warmup_final_lr")?);
    read_settings(&mut schedule.warmup, state)?;
    read_settings(&mut schedule.specific, state)?;
    match decay {
        Decay::Factor => {
            schedule.base_rate = field("base_lr")?;
            schedule.last_decay = required(state, updates("count", 0, 0))?;
        }
        Decay::MultiFactor => {
            let steps = state.get(MILESTONE.attribute).into_iter().flat_map(Item::items);
            let ahead = steps.skip(field("cur_step_ind")? as usize);
            schedule.milestones =
                ahead.map(|step| value(step, &number("step", 0.0))).collect::<Result<_>>()?;
            schedule.base_rate = field("base_lr")?;
        }
        Decay::Poly | Decay::Cosine => schedule.base_rate = field("base_lr_orig")?,
    }
    Ok(schedule)
}

fn read_settings(settings: &mut SettingValues, state: Item) -> Result<()> {
    for (setting, slot) in settings.table.iter().zip(&mut settings.values) {
        if let Some(item) = state.get(setting.attribute) {
            *slot = value(item, setting)?;
        }
    }
    Ok(())
}

fn read_multipliers(state: Item, attribute: &'static str) -> Result<Multipliers> {
    let mut multipliers = Multipliers::default();
    for (key, factor) in state.get(attribute).into_iter().flat_map(Item::entries) {
        let factor = value(factor, &number(attribute, 1.0))?;
        multipliers.by_number.extend(key.key_number().map(|number| (number, factor)));
        multipliers.by_name.extend(key.text().map(|name| (name.to_owned(), factor)));
    }
    Ok(multipliers)
}

fn required(state: Item, setting: Setting) -> Result<f64> {
    value(state.get(setting.attribute).ok_or_else(|| error!("it has no {}", setting.attribute))?, &setting)
}

fn value(item: Item, setting: &Setting) -> Result<f64> {
    match (setting.domain, item.number(), item.text()) {
        (Domain::Choice(_), _, Some(text)) => setting.parse(text),
        (Domain::Choice(_), ..) | (_, None, _) => Err(setting.invalid_value("of the wrong type")),
        (Domain::Boolean, Some(number), _) => Ok(f64::from(number != 0.0)),
        (_, Some(number), _) => setting.check(number),
    }
}

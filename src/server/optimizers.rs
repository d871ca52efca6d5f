//! Setting and changing the optimizer of a store, or of some of its keys.

use std::sync::Arc;

use super::value::{Rule, Value};
use crate::base::limits::ensure_memory;
use crate::base::{Context, Result, error};
use crate::optimizer::{Optimizer, Spec};
use crate::protocol::{NameValues, OptimizerChange};

/// The values of a store, on a server or in a local store, by their numbers.
pub trait StoredValues {
    fn holds(&self, key: u32) -> bool;
    fn with_value<T>(&mut self, key: u32, work: impl FnOnce(&mut Value) -> Result<T>) -> Result<T>;
    /// The rule for the keys that have none of their own.
    fn rule(&self) -> Rule;
    fn set_rule(&mut self, rule: Rule);
}

/// An [`OptimizerChange`] that has been read.
pub enum RuleChange {
    Set(Arc<Spec>),
    Update(NameValues),
    PlainSums,
    Inherit,
}

impl RuleChange {
    pub fn parse(change: &OptimizerChange) -> Result<Self> {
        Ok(match change {
            OptimizerChange::Set(pickle) => RuleChange::Set(Spec::from_pickle(pickle)?.into()),
            OptimizerChange::Update(settings) => RuleChange::Update(settings.clone()),
            OptimizerChange::PlainSums => RuleChange::PlainSums,
            OptimizerChange::Inherit => RuleChange::Inherit,
        })
    }

    /// Applies it to the store, or to those of the `keys` that are here: to all of them, or on an error to none.
    pub fn apply(&self, values: &mut impl StoredValues, keys: Option<&[u32]>) -> Result<()> {
        let Some(keys) = keys else {
            let missing = || error!("there is no optimizer to change; set one first");
            let rule = self.rule_after(values.rule().optimizer().ok_or_else(missing), &mut None)?;
            values.set_rule(rule.unwrap_or_default());
            return Ok(());
        };
        self.plan(values, keys)?.into_iter().try_for_each(|(key, rule)| {
            values.with_value(key, |value| {
                if !matches!(self, RuleChange::Update(_)) && (rule.is_some() || value.own_rule().is_some()) {
                    value.clear_state();
                }
                value.set_own_rule(rule);
                Ok(())
            })
        })
    }

    /// The rule that it would give each of the `keys` that are here.
    pub fn plan(&self, values: &mut impl StoredValues, keys: &[u32]) -> Result<Vec<(u32, Option<Rule>)>> {
        ensure_memory(256 * keys.len())?;
        let mut latest = None;
        let mut rules = Vec::new();
        for &key in keys {
            if values.holds(key) {
                rules.push((key, values.with_value(key, |value| self.rule_for(value, &mut latest))?));
            }
        }
        Ok(rules)
    }

    fn rule_for(&self, value: &Value, latest: &mut Option<[Arc<Spec>; 2]>) -> Result<Option<Rule>> {
        let key = value.key();
        let current = value.own_rule().and_then(Rule::optimizer);
        let rule = self.rule_after(
            current.ok_or_else(|| error!("{key} has no optimizer of its own to change")),
            latest,
        )?;
        if let Some(optimizer) = rule.as_ref().and_then(Rule::optimizer) {
            optimizer
                .spec()
                .check_layout(value.layout())
                .context(|| format!("cannot set the optimizer of {key}"))?;
        }
        Ok(rule)
    }

    /// Keys that shared their settings go on doing so: `latest` holds the last ones changed, before and after.
    fn rule_after(
        &self,
        current: Result<&Optimizer>,
        latest: &mut Option<[Arc<Spec>; 2]>,
    ) -> Result<Option<Rule>> {
        Ok(Some(match self {
            RuleChange::Set(spec) => Optimizer::new(spec.clone()).into(),
            RuleChange::Update(settings) => {
                let current = current?;
                let changed = match latest.take().filter(|[before, _]| Arc::ptr_eq(before, current.spec())) {
                    Some([_, after]) => after,
                    None => Arc::new(Spec::clone(current.spec()).changed(settings)?),
                };
                *latest = Some([current.spec().clone(), changed.clone()]);
                current.with_spec(changed).into()
            }
            RuleChange::PlainSums => Rule::default(),
            RuleChange::Inherit => return Ok(None),
        }))
    }
}

//! Setting and changing the optimizers of tables, which a program names in one list with keys.

use super::client::Tables;
use crate::base::{Context, Result};
use crate::optimizer::RowOptimizer;
use crate::protocol::tables::{TableCommand, TableOptimizer};
use crate::server::RuleChange;
use crate::store::interface::OptimizerCall;

impl Tables {
    /// Changes the optimizers of the tables among `names`. `of_keys` does so for the rest, if there are any.
    pub fn change_optimizer(
        &self,
        names: Option<&[&str]>,
        call: OptimizerCall,
        of_keys: impl FnOnce(Option<&[&str]>) -> Result<()>,
    ) -> Result<()> {
        let (mut named, keys): (Vec<&str>, Vec<&str>) =
            names.unwrap_or_default().iter().partition(|name| self.has(name));
        if named.is_empty() {
            return of_keys(names);
        }
        let tables = self.select(Some(&named))?;
        let change = match call.read(true)? {
            RuleChange::Set(spec) => {
                RowOptimizer::new((*spec).clone(), 1).context(|| format!("the table {:?}", named[0]))?;
                TableOptimizer::Set(Some(spec.to_pickle_text()))
            }
            RuleChange::Update(settings) => TableOptimizer::Update(settings),
            RuleChange::PlainSums | RuleChange::Inherit => TableOptimizer::Set(None),
        };
        if !keys.is_empty() {
            of_keys(Some(&keys))?;
        }
        self.settle(&tables)?;
        // The servers know one rank's call as a copy of another's, in whatever order each lists the tables.
        named.sort_unstable();
        named.dedup();
        let steps = tables.iter().map(|table| table.state.lock().steps).sum();
        let tables: Vec<String> = named.into_iter().map(str::to_owned).collect();
        let command = |is_dry_run| TableCommand::Optimizer {
            tables: tables.clone(),
            change: change.clone(),
            steps,
            is_dry_run,
        };
        // No server may act if another lacks the memory.
        if matches!(change, TableOptimizer::Set(_)) {
            self.ask_all(&command(true))?;
        }
        self.ask_all(&command(false)).map(drop)
    }
}

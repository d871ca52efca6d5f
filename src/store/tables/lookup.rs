//! One lookup in some tables, from its start to its backward pass.

use std::sync::{Arc, Weak};

use bytemuck::{cast_slice, cast_slice_mut};

use super::client::Tables;
use super::message::{Division, RequestPart};
use super::state::{Table, first_failure, last_steps};
use crate::base::limits::ensure_memory;
use crate::base::{Context, Result, SplitBuffer, bail, ensure, error};
use crate::engine::Scratch;
use crate::protocol::tables::RequestKind;
use crate::table::{BagPlan, Bags, Matrix};
use crate::worker::Outcome;

/// What a lookup asks of one table.
struct Feature {
    table: Arc<Table>,
    plan: BagPlan,
    division: Division,
}

/// Requests that have been started.
struct Fetch {
    outcomes: Vec<Outcome>,
    /// By server.
    rows: Vec<Option<SplitBuffer<Scratch>>>,
    /// Each feature's table's steps and edits at that time.
    versions: Vec<(u64, u64)>,
}

/// Each server's reply.
type Replies = Vec<Option<Scratch>>;

enum Stage {
    Started(Fetch),
    /// The rows are kept only for the gradients of weights.
    Finished(Replies),
    Failed,
}

pub struct Lookup {
    /// A lookup that is never freed must not keep its job alive.
    tables: Weak<Tables>,
    features: Vec<Feature>,
    stage: Stage,
}

impl Lookup {
    pub fn start(tables: Arc<Tables>, bags: &[(&str, Bags)], is_training: bool) -> Result<Self> {
        let feature = |&(name, bags): &(&str, Bags)| {
            let table = tables.get(name)?;
            let plan = BagPlan::new(bags).context(|| format!("the bags of the table {name:?}"))?;
            Ok(Feature { division: tables.divide(&table, &plan.ids)?, table, plan })
        };
        let features = bags.iter().map(feature).collect::<Result<Vec<_>>>()?;
        tables.catch_up(features.iter().map(|feature| &feature.table))?;
        let kind = if is_training { RequestKind::Train } else { RequestKind::Evaluate };
        let stage = Stage::Started(Fetch::start(&tables, &features, kind)?);
        Ok(Self { tables: Arc::downgrade(&tables), features, stage })
    }

    fn tables(&self) -> Result<Arc<Tables>> {
        self.tables.upgrade().ok_or_else(|| error!("the lookup's store has been freed"))
    }

    fn check_count(&self, count: usize) -> Result<()> {
        ensure!(count == self.features.len(), "the lookup has {} tables, not {count}", self.features.len());
        Ok(())
    }

    /// Waits for the rows, and pools them into `count` outputs. A wrong output leaves the lookup as it was.
    pub fn finish<'a>(
        &mut self,
        max_staleness: u32,
        count: usize,
        mut output: impl FnMut(usize) -> Result<Matrix<&'a mut [f32]>>,
    ) -> Result<()> {
        let tables = self.tables()?;
        self.check_count(count)?;
        for (at, feature) in self.features.iter().enumerate() {
            feature.check("the output", &output(at)?)?;
        }
        let mut fetch = match std::mem::replace(&mut self.stage, Stage::Failed) {
            Stage::Started(fetch) => fetch,
            Stage::Failed => bail!("the lookup has failed; start another"),
            finished => {
                self.stage = finished;
                bail!("the lookup has been finished already");
            }
        };
        tables.catch_up(self.features.iter().map(|feature| &feature.table))?;
        if fetch.is_stale(&self.features, max_staleness) {
            // The first fetch has counted the uses, unless it failed.
            fetch.wait(&tables, &self.features)?;
            fetch = Fetch::start(&tables, &self.features, RequestKind::Evaluate)?;
        }
        let replies = fetch.wait(&tables, &self.features)?;
        let mut unread = unread(&replies);
        for (at, feature) in self.features.iter().enumerate() {
            feature.plan.pool(
                &feature.take_rows(&mut unread)?,
                feature.table.settings.width,
                &mut output(at)?,
            );
        }
        let has_weights = self.features.iter().any(|feature| feature.plan.has_weights());
        self.stage = Stage::Finished(if has_weights { replies } else { Vec::new() });
        Ok(())
    }

    /// Checks the gradients of the outputs, and gives the rows that have been kept.
    fn check_gradients(&self, gradients: &[Option<Matrix<&[f32]>>]) -> Result<&Replies> {
        let Stage::Finished(replies) = &self.stage else { bail!("the lookup has not been finished") };
        self.check_count(gradients.len())?;
        for (feature, gradient) in self.features.iter().zip(gradients) {
            gradient.iter().try_for_each(|gradient| feature.check("the gradient", gradient))?;
        }
        Ok(replies)
    }

    /// For each table, the gradients of its bags' weights, or none if they are not `wanted`.
    pub fn weight_gradients(
        &self,
        gradients: &[Option<Matrix<&[f32]>>],
        wanted: &[bool],
    ) -> Result<Vec<Vec<f32>>> {
        let replies = self.check_gradients(gradients)?;
        if let Some((feature, _)) = self
            .features
            .iter()
            .zip(wanted)
            .find(|&(feature, &is_wanted)| is_wanted && !feature.plan.has_weights())
        {
            bail!("the bags of the table {:?} have no weights", feature.table.name());
        }
        if !wanted.contains(&true) {
            return Ok(Vec::new());
        }
        let mut unread = unread(replies);
        let of_feature = |at: usize| {
            let (feature, rows) = (&self.features[at], self.features[at].take_rows(&mut unread)?);
            Ok(if wanted[at] { feature.plan.weight_gradients(&rows, gradients[at]) } else { Vec::new() })
        };
        (0..wanted.len()).map(of_feature).collect()
    }

    /// Adds to each table's gradient.
    pub fn backward(&self, gradients: &[Option<Matrix<&[f32]>>]) -> Result<()> {
        let tables = self.tables()?;
        self.check_gradients(gradients)?;
        let pool = tables.engine.pool();
        for (Feature { table, plan, .. }, &of_output) in self.features.iter().zip(gradients) {
            let Some(of_output) = of_output else { continue };
            let gradient = plan.backward(of_output, table.settings.width, pool)?;
            let gathered = &mut table.state.lock().gradient;
            *gathered = Some(match gathered {
                Some(earlier) => earlier.plus(&gradient, pool)?,
                None => gradient,
            });
        }
        Ok(())
    }
}

fn unread(replies: &Replies) -> Vec<&[f32]> {
    replies.iter().map(|reply| reply.as_ref().map_or(&[][..], |rows| cast_slice(rows))).collect()
}

impl Feature {
    fn check<Floats>(&self, what: &str, matrix: &Matrix<Floats>) -> Result<()> {
        let checked = matrix.check_shape(what, self.plan.bags(), self.table.settings.width);
        checked.context(|| format!("the table {:?}", self.table.name()))
    }

    /// Takes its rows off the front of each server's reply, and lists them in the order of its distinct ids.
    fn take_rows<'a>(&self, unread: &mut [&'a [f32]]) -> Result<Vec<&'a [f32]>> {
        ensure_memory(16 * self.plan.ids.len())?;
        let width = self.table.settings.width;
        let mut rows = vec![&[][..]; self.plan.ids.len()];
        for (server, reply) in (0..).zip(unread) {
            let places = self.division.of(server);
            let (own, rest) = reply.split_at(places.len() * width);
            for (&place, row) in places.iter().zip(own.chunks_exact(width)) {
                rows[place as usize] = row;
            }
            *reply = rest;
        }
        Ok(rows)
    }

    fn version(&self) -> (u64, u64) {
        let state = self.table.state.lock();
        (state.steps, state.edits)
    }
}

impl Fetch {
    fn start(tables: &Tables, features: &[Feature], kind: RequestKind) -> Result<Self> {
        let versions: Vec<_> = features.iter().map(Feature::version).collect();
        let round = versions.first().map_or(0, |&(steps, _)| steps);
        let parts: Vec<_> = features
            .iter()
            .map(|Feature { table, plan, division }| RequestPart { table, ids: Some((&plan.ids, division)) })
            .collect();
        let write_uses = |at: usize, places: &[u32], room: &mut [u8]| {
            let (room, uses): (&mut [u32], _) = (cast_slice_mut(room), &features[at].plan.uses);
            room.iter_mut().zip(places).for_each(|(count, &place)| *count = uses[place as usize]);
        };
        let (mut exchanges, mut rows) = (Vec::new(), Vec::new());
        for server in 0..tables.map.servers() {
            let (exchange, reply) = tables.prepare(server, (kind, round), &parts, write_uses)?;
            // A server that has none of the ids is not asked.
            exchanges.extend(reply.is_some().then_some(exchange));
            rows.push(reply);
        }
        Ok(Self { outcomes: tables.servers.start(exchanges)?, rows, versions })
    }

    fn is_stale(&self, features: &[Feature], max_staleness: u32) -> bool {
        features.iter().map(Feature::version).zip(&self.versions).any(
            |((steps, edits), &(steps_then, edits_then))| {
                edits != edits_then || steps - steps_then > max_staleness.into()
            },
        )
    }

    fn wait(self, tables: &Tables, features: &[Feature]) -> Result<Replies> {
        tables.wait(&self.outcomes)?;
        first_failure(&last_steps(features.iter().map(|feature| &feature.table)))?;
        let join =
            |rows: SplitBuffer<Scratch>| rows.join().ok_or_else(|| error!("a reply is still being written"));
        self.rows.into_iter().map(|rows| rows.map(join).transpose()).collect()
    }
}

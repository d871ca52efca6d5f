//! The gradients that a worker has gathered, and the step that sends them.

use std::sync::Arc;

use bytemuck::cast_slice_mut;

use super::client::Tables;
use super::message::RequestPart;
use super::state::Table;
use crate::base::{Result, ensure};
use crate::protocol::tables::RequestKind;
use crate::table::Gradient;

impl Tables {
    pub fn gradient_norms(&self, names: &[&str]) -> Result<Vec<f64>> {
        names
            .iter()
            .map(|name| Ok(self.get(name)?.state.lock().gradient.as_ref().map_or(0.0, Gradient::norm)))
            .collect()
    }

    pub fn scale_gradients(&self, names: &[&str], factor: f32) -> Result<()> {
        ensure!(factor.is_finite(), "the factor is {factor}; expected a finite number");
        for table in self.select(Some(names))? {
            let gathered = &mut table.state.lock().gradient;
            gathered.take_if(|_| factor == 0.0);
            gathered.iter_mut().for_each(|gradient| gradient.factor *= factor);
        }
        Ok(())
    }

    /// On an error nothing has been sent, and the gradients are kept.
    pub fn step(&self, names: &[&str]) -> Result<()> {
        let tables = self.select(Some(names))?;
        // A worker that never looks anything up must not queue steps without end.
        self.settle(&tables)?;
        let gradients: Vec<_> = tables.iter().map(|table| table.state.lock().gradient.take()).collect();
        self.send(&tables, RequestKind::Step, &gradients).inspect_err(|_| {
            for (table, gradient) in tables.iter().zip(gradients).filter(|(_, gradient)| gradient.is_some()) {
                table.state.lock().gradient = gradient;
            }
        })
    }

    pub fn join(&self, names: &[&str]) -> Result<()> {
        let tables = self.select(Some(names))?;
        self.catch_up(&tables)?;
        self.send(&tables, RequestKind::Join, &Vec::from_iter(tables.iter().map(|_| None)))
    }

    /// Every server is sent its part, even an empty one, since its round waits for every worker.
    fn send(&self, tables: &[Arc<Table>], kind: RequestKind, gradients: &[Option<Gradient>]) -> Result<()> {
        let Some(first) = tables.first() else { return Ok(()) };
        let round = first.state.lock().steps + 1;
        let divide = |(table, gradient): (&Arc<Table>, &Option<Gradient>)| {
            gradient.as_ref().map(|gradient| self.divide(table, &gradient.ids)).transpose()
        };
        let divisions = tables.iter().zip(gradients).map(divide).collect::<Result<Vec<_>>>()?;
        let parts: Vec<_> = (0..tables.len())
            .map(|at| {
                let ids = gradients[at].as_ref().map(|gradient| &gradient.ids[..]);
                RequestPart { table: &tables[at], ids: ids.zip(divisions[at].as_ref()) }
            })
            .collect();
        let write_rows = |at: usize, places: &[u32], room: &mut [u8]| {
            if let Some(gradient) = &gradients[at] {
                gradient.write_rows(places, 1.0 / self.workers as f32, cast_slice_mut(room));
            }
        };
        let prepare =
            |server| self.prepare(server, (kind, round), &parts, write_rows).map(|(exchange, _)| exchange);
        let outcomes = self.servers.start((0..self.map.servers()).map(prepare).collect::<Result<_>>()?)?;
        for table in tables {
            let mut state = table.state.lock();
            state.steps += u64::from(kind == RequestKind::Step);
            state.has_joined = kind == RequestKind::Join;
            // A join does not wait for the step before it, whose failure is still to be reported.
            state.last_step.retain(|_| kind == RequestKind::Join);
            state.last_step.extend(outcomes.iter().cloned());
        }
        Ok(())
    }
}

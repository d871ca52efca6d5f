//! What a simulated worker does.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use fastrand::Rng;

use super::plan::{NAMES, Plan, WIDTH};
use crate::base::{Buffer, Result};
use crate::engine::{Array, Engine};
use crate::optimizer::Spec;
use crate::protocol::{BarrierKind, Command, Key, OptimizerChange, Outbox, StoreId};
use crate::simulation::cluster::Script;
use crate::tensor::{DType, Layout, Rows, Shape, StorageType};
use crate::worker::{CallId, Transfer, Worker};

enum Step {
    Join,
    Open,
    Call(StoreId, Command),
    Await(CallId),
    Init(usize),
    Publish(StoreId, usize),
    Barrier(StoreId, BarrierKind),
    AwaitBarrier(StoreId),
    /// A key, its round, and whether to push and to pull.
    Transfer(usize, u32, bool, bool),
    Drain,
    Leave(StoreId),
    Finish,
}

/// A pull's key, the round that it must see, its rows if not all, and its output.
struct Pull {
    key: usize,
    round: u32,
    rows: Option<Vec<i64>>,
    output: Array,
}

/// A worker's program.
pub struct Trainer {
    engine: Arc<Engine>,
    plan: Rc<Plan>,
    steps: VecDeque<Step>,
    pulls: Vec<Pull>,
}

impl Trainer {
    pub fn new(engine: Arc<Engine>, plan: Rc<Plan>) -> Self {
        Self { engine, plan, steps: [Step::Join].into(), pulls: Vec::new() }
    }

    fn write_program(&mut self, plan: &Plan, rank: u32, random: &mut Rng) {
        let steps = &mut self.steps;
        let stores = 0..plan.stores() as StoreId;
        let barrier = || Step::Barrier(0, BarrierKind::Barrier);
        for store in stores.clone() {
            steps.push_back(Step::Open);
            steps.extend((store > 0).then_some(Step::Barrier(store, BarrierKind::CreateSync)));
            steps.extend((rank == 0 && plan.synchronous).then_some(Step::Call(store, Command::Synchronous)));
            let change = OptimizerChange::Set(Spec::new("test", &[]).unwrap().to_pickle());
            steps.extend(plan.accumulates().then_some(Step::Call(
                store,
                Command::Optimizer { keys: None, change, pushes: 0, is_dry_run: false },
            )));
        }
        let mut keys: Vec<usize> = (0..plan.sizes.len()).collect();
        if plan.native {
            random.shuffle(&mut keys);
        }
        steps.extend(keys.iter().flat_map(|&key| [Step::Init(key), barrier()]));
        for round in 1..=plan.rounds {
            steps.extend((plan.deadlocks && round == plan.rounds && rank + 1 == plan.workers).then(barrier));
            random.shuffle(&mut keys);
            for &key in &keys {
                let transfer = |pushes, pulls| Step::Transfer(key, round, pushes, pulls);
                match random.u8(..3) {
                    _ if !plan.synchronous => steps.push_back(transfer(true, false)),
                    0 => steps.push_back(transfer(true, false)),
                    1 => steps.push_back(transfer(true, true)),
                    _ => steps.extend([transfer(true, false), transfer(false, true)]),
                }
            }
            steps.extend(random.bool().then_some(Step::Drain));
        }
        steps.extend([Step::Drain, barrier()]);
        steps.extend(keys.iter().map(|&key| Step::Transfer(key, plan.rounds, false, true)));
        steps.push_back(Step::Drain);
        steps.extend(stores.rev().map(Step::Leave));
        steps.push_back(Step::Barrier(0, BarrierKind::Exit));
        if !plan.native {
            steps.extend((rank == 0).then_some(Step::Call(0, Command::Stop)));
            steps.push_back(Step::Finish);
        }
    }

    /// A rank's push. Some arrays are born shareable, and some are not.
    fn value(&self, plan: &Plan, rank: u32, key: usize, round: u32, random: &mut Rng) -> Result<Array> {
        let rows = 0..plan.sizes[key] / WIDTH;
        let layout = Layout::dense(Shape::new(&[rows.len(), WIDTH])?, DType::F64);
        let held = rows.filter(|&row| plan.has_row(rank, key, round, row));
        let elements = held.clone().flat_map(|row| row * WIDTH..(row + 1) * WIDTH);
        let values: Vec<f64> = elements.map(|at| plan.pushed(rank, key, round, at)).collect();
        if key == plan.table {
            let rows = Rows {
                ids: held.map(|row| row as i64).collect(),
                values: Buffer::copy_of(cast_slice(&values))?,
            };
            return Ok(Array::from_rows(
                &self.engine,
                Layout { storage: StorageType::RowSparse, ..layout },
                rows,
            ));
        }
        self.engine.allocator.set_sharing(plan.nearby > 0.0 && random.bool());
        let array = Array::zeros(&self.engine, layout)?;
        cast_slice_mut(&mut array.write()?.write()).copy_from_slice(&values);
        Ok(array)
    }

    fn take(
        &mut self,
        step: &Step,
        worker: &mut Worker,
        plan: &Plan,
        random: &mut Rng,
        out: &mut Outbox,
    ) -> Result<bool> {
        let rank = worker.member.rank();
        let locate = |key: usize| ((key % plan.stores()) as StoreId, Key::Name(NAMES[key / plan.stores()]));
        match *step {
            Step::Join if worker.is_ready() => self.write_program(plan, rank, random),
            Step::Join => return Ok(false),
            Step::Open => drop(worker.open_store(!plan.synchronous, out)?),
            Step::Call(store, ref command) => {
                self.steps.push_front(Step::Await(worker.call(
                    store,
                    &worker.member.servers(),
                    command,
                    out,
                )?));
            }
            Step::Await(call) => return Ok(worker.calls.take_replies(call).transpose()?.is_some()),
            Step::Init(key) => {
                let (store, name) = locate(key);
                let values = [(name, &self.value(plan, rank, key, 0, random)?)];
                let indices = worker.declare(store, &values)?;
                if rank == 0 {
                    self.steps.push_front(Step::Publish(store, indices.start));
                    worker.send_values(store, indices, &values, out)?;
                }
            }
            Step::Publish(..) | Step::Drain if worker.operations.unfinished() > 0 => return Ok(false),
            Step::Publish(store, index) => worker.publish(store, index..index + 1, out)?,
            Step::Drain => {}
            Step::Barrier(store, kind) => {
                worker.member.enter_barrier(store, kind, out);
                self.steps.push_front(Step::AwaitBarrier(store));
            }
            Step::AwaitBarrier(store) => return Ok(worker.member.take_release(store).transpose()?.is_some()),
            Step::Transfer(key, round, pushes, pulls) => {
                let source = self.value(plan, rank, key, round, random)?;
                let output =
                    if random.bool() { source.clone() } else { self.value(plan, rank + 1, key, 0, random)? };
                let all_rows = 0..source.layout().shape.rows() as i64;
                let rows =
                    (key == plan.table).then(|| all_rows.filter(|_| random.bool()).collect::<Vec<_>>());
                let ids = rows.as_ref().map(|rows| {
                    let layout = Layout::dense(Shape::new(&[rows.len()])?, DType::I64);
                    Array::over(&self.engine, Buffer::copy_of(cast_slice(rows))?.into(), layout)
                });
                let ids = ids.transpose()?;
                let (store, name) = locate(key);
                let (sources, targets) = (&[&source][..pushes.into()], &[&output][..pulls.into()]);
                worker.submit(
                    store,
                    [Transfer { key: name, sources, targets, rows: ids.as_ref() }].into_iter(),
                    random.i32(-2..3),
                    out,
                )?;
                self.pulls.extend(pulls.then_some(Pull { key, round, rows, output }));
            }
            Step::Leave(store) => worker.leave_store(store, out)?,
            Step::Finish => worker.member.finish(out),
        }
        Ok(true)
    }

    /// Checks every pull that did not report a failure, and returns how many there were.
    pub fn check(&self, expected: &[Vec<Vec<f64>>], seed: u64) -> usize {
        let plan = &self.plan;
        let mut checked = 0;
        for Pull { key, round, rows, output } in &self.pulls {
            let Ok(output) = output.read() else { continue };
            let whole = &expected[*key][*round as usize];
            let is_right = match rows {
                None => cast_slice::<_, f64>(&output.read()) == whole,
                Some(ids) => {
                    let wanted = ids.iter().flat_map(|&id| &whole[id as usize * WIDTH..][..WIDTH]);
                    output.rows().ids == *ids && cast_slice::<_, f64>(&output.rows().values).iter().eq(wanted)
                }
            };
            assert!(is_right, "seed {seed}: key {key}, round {round}, {plan:?}");
            checked += 1;
        }
        checked
    }
}

impl Script for Trainer {
    fn step(&mut self, worker: &mut Worker, random: &mut Rng, out: &mut Outbox) -> bool {
        let Some(step) = self.steps.pop_front().filter(|_| worker.member.check_running().is_ok()) else {
            return false;
        };
        let taken = self.take(&step, worker, &self.plan.clone(), random, out).unwrap();
        worker.deadlock.set_blocked(!taken);
        if !taken {
            self.steps.push_front(step);
        }
        taken
    }
}

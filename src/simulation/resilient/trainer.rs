//! What a simulated worker does in a job that survives losses. It tells the checker all that it pushes and sees.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use fastrand::Rng;

use super::checker::{Checker, Counts, StepId, Target, WORKERS};
use super::plan::Plan;
use super::table::{self, TablePart};
use crate::base::json::read_json;
use crate::base::{Buffer, Result, bail};
use crate::engine::{Array, Engine};
use crate::optimizer::Spec;
use crate::protocol::tables::RequestKind;
use crate::protocol::view::View;
use crate::protocol::{BarrierKind, Command, FoundKeys, Key, OptimizerChange, Outbox, StoreCommand};
use crate::simulation::cluster::Script;
use crate::tensor::{DType, Layout, Rows, Shape, StorageType};
use crate::worker::{CallId, Transfer, Worker};

const NAMES: [&str; 3] = ["whole", "split", "rows"];
const SPARSE_KEY: usize = 2;

enum Task {
    Join,
    Call(Command),
    Await(CallId),
    /// Look for these keys, and then take the answers, which were asked for in this view.
    Find(Vec<usize>),
    TakeFound(Vec<usize>, CallId, Arc<View>),
    /// Compute for so many turns, and then begin a step.
    Dawdle(u32),
    BeginStep,
    Barrier,
    AwaitBarrier,
    /// Start a step's transfers, or with no step only reads.
    Exchange(Option<StepId>),
    /// Wait for all that has been started, and check it.
    Drain,
    Leave,
    Settle,
}

/// Something that has been started, with the pushes that had been answered by then.
enum Started {
    Key { key: usize, step: Option<StepId>, output: Array, required: Counts },
    Table { kind: RequestKind, parts: Vec<TablePart>, required: Counts },
}

pub struct Trainer {
    engine: Arc<Engine>,
    plan: Rc<Plan>,
    checker: Rc<RefCell<Checker>>,
    /// Its number among all workers that the job has started.
    number: usize,
    /// The step at which it runs out of data.
    last_step: u64,
    pushes: u32,
    tasks: VecDeque<Task>,
    started: Vec<Started>,
    pub has_finished: bool,
}

impl Trainer {
    pub fn new(
        engine: Arc<Engine>,
        plan: Rc<Plan>,
        checker: Rc<RefCell<Checker>>,
        number: usize,
        last_step: u64,
    ) -> Self {
        Self {
            engine,
            plan,
            checker,
            number,
            last_step,
            pushes: 0,
            tasks: [Task::Join].into(),
            started: Vec::new(),
            has_finished: false,
        }
    }

    /// A key's array, with `own` in this worker's elements.
    fn array(&self, key: usize, own: f64) -> Result<Array> {
        let size = self.plan.sizes[key];
        let layout = Layout::dense(Shape::new(&[size / WORKERS, WORKERS])?, DType::F64);
        let values: Vec<f64> =
            (0..size).map(|at| if at % WORKERS == self.number { own } else { 0.0 }).collect();
        if key == SPARSE_KEY {
            let rows = Rows {
                ids: (0..(size / WORKERS) as i64).collect(),
                values: Buffer::copy_of(cast_slice(&values))?,
            };
            return Ok(Array::from_rows(
                &self.engine,
                Layout { storage: StorageType::RowSparse, ..layout },
                rows,
            ));
        }
        let array = Array::zeros(&self.engine, layout)?;
        cast_slice_mut(&mut array.write()?.write()).copy_from_slice(&values);
        Ok(array)
    }

    fn set_up(&mut self, worker: &mut Worker, out: &mut Outbox) -> Result<()> {
        worker.open_store(!self.plan.is_synchronous, out)?;
        self.engine.allocator.set_sharing(self.plan.nearby > 0.0);
        let values = (0..NAMES.len()).map(|key| self.array(key, 0.0)).collect::<Result<Vec<_>>>()?;
        let indices = worker.declare(0, &Vec::from_iter(NAMES.map(Key::Name).into_iter().zip(&values)))?;
        self.tasks.extend(self.plan.is_synchronous.then_some(Task::Call(Command::Synchronous)));
        self.tasks.push_back(Task::Call(table::creation()?));
        if !worker.member.is_late() {
            let change = OptimizerChange::Set(Spec::new("test", &[])?.to_pickle());
            let optimizer = Command::Optimizer { keys: None, change, pushes: 0, is_dry_run: false };
            self.tasks.extend([Task::Call(optimizer), Task::Call(table::optimizer()?)]);
        }
        self.tasks.extend([
            Task::Find(indices.collect()),
            Task::Drain,
            Task::Barrier,
            Task::Exchange(None),
            Task::Drain,
            Task::BeginStep,
        ]);
        Ok(())
    }

    fn take_found(
        &mut self,
        keys: &[usize],
        replies: &[Vec<u8>],
        view: &View,
        worker: &mut Worker,
        out: &mut Outbox,
    ) -> Result<()> {
        let found = replies.iter().map(|reply| read_json(reply)).collect::<Result<Vec<FoundKeys>>>()?;
        let leads =
            view.leader(&found[0].leavers).is_some_and(|leader| leader.rank() == worker.member.rank());
        let missing = worker.operations.store_mut(0)?.take_found(keys, &found, leads, &worker.member);
        if leads {
            for key in missing {
                worker.send_values(
                    0,
                    key..key + 1,
                    &[(Key::Name(NAMES[key]), &self.array(key, 0.0)?)],
                    out,
                )?;
            }
        } else if !missing.is_empty() {
            self.tasks.push_front(Task::Find(missing));
        }
        Ok(())
    }

    fn exchange(
        &mut self,
        step: Option<StepId>,
        worker: &mut Worker,
        random: &mut Rng,
        out: &mut Outbox,
    ) -> Result<()> {
        let checker = &mut *self.checker.borrow_mut();
        for (key, name) in NAMES.into_iter().enumerate() {
            let source = self.array(key, 4f64.powi(self.pushes as i32))?;
            let output = if key == SPARSE_KEY {
                Array::zeros(&self.engine, Layout { storage: StorageType::Dense, ..source.layout().clone() })?
            } else if random.bool() {
                source.clone()
            } else {
                self.array(key, 0.0)?
            };
            let mut required = checker.answered(Target::Key(key));
            if step.is_some() {
                checker.issue(Target::Key(key), self.number);
                required[self.number] += 1;
            }
            let sources = &[&source][..step.is_some().into()];
            let transfer = Transfer { key: Key::Name(name), sources, targets: &[&output], rows: None };
            worker.submit(0, [transfer].into_iter(), random.i32(-1..2), out)?;
            self.started.push(Started::Key { key, step, output, required });
        }
        let pushed = (0..)
            .zip(checker.issued(Target::Table))
            .flat_map(|(worker, count)| (0..count).map(move |push| (worker, push)));
        let seen = pushed
            .filter(|_| step.is_none() || random.u8(..4) == 0)
            .flat_map(|(worker, push)| table::ids_of(worker, push));
        let mut requests = vec![(RequestKind::Evaluate, seen.collect::<Vec<u64>>())];
        if step.is_some() {
            let own: Vec<u64> = table::ids_of(self.number, self.pushes).collect();
            requests.extend([(RequestKind::Train, own.clone()), (RequestKind::Step, own)]);
            checker.issue(Target::Table, self.number);
            self.pushes += 1;
        }
        for (kind, ids) in requests {
            let parts = table::start(worker, kind, &ids, out)?;
            self.started.push(Started::Table { kind, parts, required: checker.answered(Target::Table) });
        }
        Ok(())
    }

    fn check(&mut self) -> Result<()> {
        let checker = &mut *self.checker.borrow_mut();
        for started in self.started.drain(..) {
            match started {
                Started::Key { key, step, output, required } => {
                    let output = output.read()?;
                    let values = output.read();
                    checker.check_key(key, cast_slice(&values), &required);
                    step.into_iter().for_each(|_| checker.answer(Target::Key(key), self.number));
                    if let Some(step) = step.filter(|_| self.plan.is_synchronous) {
                        checker.check_round(key, step, cast_slice(&values));
                    }
                }
                Started::Table { kind, parts, required } => {
                    for TablePart { ids, outcome, rows } in parts {
                        let (Some(Ok(())), Some(rows)) = (outcome.get(), rows.join()) else {
                            bail!("a request for the table failed")
                        };
                        for (id, times) in ids.into_iter().zip(bytemuck::pod_collect_to_vec::<u8, f32>(&rows))
                        {
                            checker.check_count(Target::Table, table::push_of(id), times.into(), &required);
                        }
                    }
                    if kind == RequestKind::Step {
                        checker.answer(Target::Table, self.number);
                    }
                }
            }
        }
        Ok(())
    }

    fn begin_step(&mut self, worker: &mut Worker, random: &mut Rng, out: &mut Outbox) -> bool {
        let follower = worker.member.follower.as_mut().unwrap();
        let Some(step) = follower.begin_step(out) else {
            if !follower.is_at_boundary() {
                follower.reach_boundary(out);
            }
            return false;
        };
        if step.number >= self.last_step {
            self.tasks.extend([
                Task::Exchange(None),
                Task::Drain,
                Task::Leave,
                Task::Settle,
                Task::Call(Command::Store(StoreCommand::Leave)),
            ]);
        } else {
            let admissions = follower.view().unwrap().admissions;
            self.tasks.extend([Task::Exchange(Some((admissions, step.number))), Task::Drain]);
            self.tasks.extend((self.plan.is_synchronous && step.number % 3 == 1).then_some(Task::Barrier));
            self.tasks.push_back(Task::Dawdle([0, 0, 0, 100][random.usize(..4)]));
        }
        true
    }

    /// Returns whether the task is done.
    fn work_on(
        &mut self,
        task: &Task,
        worker: &mut Worker,
        random: &mut Rng,
        out: &mut Outbox,
    ) -> Result<bool> {
        let shards = worker.member.servers();
        match task {
            Task::Join if worker.is_ready() => self.set_up(worker, out)?,
            Task::Join => return Ok(false),
            Task::Call(command) => self.tasks.push_front(Task::Await(worker.call(0, &shards, command, out)?)),
            &Task::Await(call) => return Ok(worker.calls.take_replies(call).transpose()?.is_some()),
            Task::Find(keys) => {
                let find = Command::Store(StoreCommand::Find(
                    keys.iter().map(|&key| NAMES[key].to_owned()).collect(),
                ));
                let view = worker.member.view().unwrap().clone();
                self.tasks.push_front(Task::TakeFound(
                    keys.clone(),
                    worker.call(0, &shards, &find, out)?,
                    view,
                ));
            }
            Task::TakeFound(keys, call, view) => match worker.calls.take_replies(*call).transpose()? {
                Some(replies) => self.take_found(keys, &replies, view, worker, out)?,
                None => return Ok(false),
            },
            Task::Dawdle(turns) => {
                self.tasks.push_front(turns.checked_sub(1).map_or(Task::BeginStep, Task::Dawdle))
            }
            Task::BeginStep => return Ok(self.begin_step(worker, random, out)),
            Task::Barrier => {
                worker.member.enter_barrier(0, BarrierKind::Barrier, out);
                self.tasks.push_front(Task::AwaitBarrier);
            }
            Task::AwaitBarrier => return Ok(worker.member.take_release(0).transpose()?.is_some()),
            &Task::Exchange(step) => self.exchange(step, worker, random, out)?,
            Task::Drain if worker.operations.unfinished() > 0 => return Ok(false),
            Task::Drain => self.check()?,
            Task::Leave => {
                self.has_finished = true;
                worker.leave_store(0, out)?
            }
            Task::Settle => return Ok(worker.member.follower.as_ref().unwrap().has_settled()),
        }
        Ok(true)
    }
}

impl Script for Trainer {
    fn step(&mut self, worker: &mut Worker, random: &mut Rng, out: &mut Outbox) -> bool {
        let Some(task) = worker.member.check_running().ok().and_then(|()| self.tasks.pop_front()) else {
            return false;
        };
        let is_done = self.work_on(&task, worker, random, out).unwrap_or_else(|error| {
            self.checker
                .borrow_mut()
                .violations
                .push(format!("a call of worker {} failed: {error}", self.number));
            true
        });
        worker.deadlock.set_blocked(!is_done);
        if !is_done {
            self.tasks.push_front(task);
        }
        is_done
    }

    fn has_exited(&self) -> bool {
        self.tasks.is_empty()
    }
}

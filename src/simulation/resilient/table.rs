//! The simulated workers' one table, in which every push has rows of its own.

use bytemuck::{cast_slice, cast_slice_mut};

use crate::base::{Buffer, Result, SplitBuffer};
use crate::optimizer::Spec;
use crate::protocol::tables::{RequestKind, Segment, TableCommand, TableOptimizer, TableRequest, frame};
use crate::protocol::{Command, Outbox};
use crate::table::{IdHasher, ShardMap};
use crate::worker::{Exchange, Outcome, Worker};

const NAME: &str = "table";
const ROWS_PER_PUSH: u64 = 3;

pub fn ids_of(worker: usize, push: u32) -> impl Iterator<Item = u64> {
    (0..ROWS_PER_PUSH).map(move |row| (worker as u64) << 32 | u64::from(push) << 8 | row)
}

/// The worker and the push that an id belongs to.
pub fn push_of(id: u64) -> (usize, u32) {
    ((id >> 32) as usize, id as u32 >> 8)
}

fn texts(settings: &[(&str, &str)]) -> Vec<(String, String)> {
    settings.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect()
}

pub fn creation() -> Result<Command> {
    let settings = texts(&[("init", "constant"), ("init.value", "0")]);
    frame(&TableCommand::Create { table: NAME.to_owned(), width: 1, settings }).map(Command::Tables)
}

/// Clipping makes every update add exactly 1, however many workers it is averaged over.
pub fn optimizer() -> Result<Command> {
    let spec = Spec::new("sgd", &texts(&[("learning_rate", "1"), ("clip_gradient", "1")]))?;
    let change = TableOptimizer::Set(Some(spec.to_pickle_text()));
    frame(&TableCommand::Optimizer { tables: vec![NAME.to_owned()], change, steps: 0, is_dry_run: false })
        .map(Command::Tables)
}

/// A request to one shard.
pub struct TablePart {
    pub ids: Vec<u64>,
    pub outcome: Outcome,
    pub rows: SplitBuffer,
}

/// Starts a lookup or a step for these ids.
pub fn start(
    worker: &mut Worker,
    kind: RequestKind,
    ids: &[u64],
    out: &mut Outbox,
) -> Result<Vec<TablePart>> {
    let (map, hasher) = (ShardMap::even(worker.member.settings().servers), IdHasher::new(NAME));
    let mut parts = Vec::new();
    for server in 0..map.servers() {
        let ids: Vec<u64> = ids.iter().copied().filter(|&id| map.owner(hasher.shard(id)) == server).collect();
        let segments = vec![Segment { table: NAME.to_owned(), width: 1, ids: Some(ids.len() as u32) }];
        let head = TableRequest { kind, round: 0, segments };
        let framed = frame(&head)?;
        let (ranges, len) = head.layout(framed.len());
        let mut request = Buffer::zeroed(len)?;
        request[..framed.len()].copy_from_slice(&framed);
        request[ranges[0].ids.clone()].copy_from_slice(cast_slice(&ids));
        match kind {
            RequestKind::Step => cast_slice_mut(&mut request[ranges[0].numbers.clone()]).fill(-100f32),
            _ => cast_slice_mut(&mut request[ranges[0].numbers.clone()]).fill(1u32),
        }
        let mut rows = SplitBuffer::new(Buffer::zeroed(head.reply_len())?);
        let reply = (head.reply_len() > 0).then(|| rows.split_off(head.reply_len()));
        if reply.is_some() || !kind.is_lookup() {
            let exchange = Exchange {
                server,
                kind,
                tables: [0].into(),
                label: String::new(),
                round: 0,
                request: request.into(),
                reply,
            };
            parts.push(TablePart {
                ids,
                outcome: worker.operations.exchange(0, exchange, &worker.member, out)?,
                rows,
            });
        }
    }
    Ok(parts)
}

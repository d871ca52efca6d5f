//! What stands out in the report's tables. None of it has a cost that a trace could show, so it is no finding.

use crate::analysis::report::{Remark, TableRow};
use crate::analysis::text::{SHOWN_NODES, human_count, short_list};

/// A table is full if it evicts this share of the rows that it makes.
const FULL: f64 = 0.9;

/// How marked a case is, and its description.
type Case = Option<(f64, String)>;

/// At most one of each kind, which describes the most marked case and names the others.
pub fn remark_on(tables: &[TableRow]) -> Vec<Remark> {
    let remark = |kind, examine: fn(&TableRow) -> Case| {
        let mut cases: Vec<_> =
            tables.iter().filter_map(|row| Some((&row.summary.table, examine(row)?))).collect();
        cases.sort_by(|(_, a), (_, b)| b.0.total_cmp(&a.0));
        let ((_, (_, description)), others) = cases.split_first()?;
        let others: Vec<String> = others.iter().map(|(table, _)| format!("{table:?}")).collect();
        let mut message = description.clone();
        if !others.is_empty() {
            message += &format!(" See also {}.", short_list(&others, SHOWN_NODES));
        }
        Some(Remark { kind, tables: cases.iter().map(|&(table, _)| table.clone()).collect(), message })
    };
    [remark("hot_id", hot_id), remark("hot_server", hot_server), remark("full_table", full_table)]
        .into_iter()
        .flatten()
        .collect()
}

fn hot_id(TableRow { summary, .. }: &TableRow) -> Case {
    let hot = summary.hot_id.as_ref()?;
    let unsigned = if hot.id < 0 { format!(" ({} unsigned)", hot.unsigned_id) } else { String::new() };
    let message = format!(
        "The id {}{unsigned} has {:.0}% of the uses of the table {:?}. That adds no traffic, since a worker asks for an \
         id once per lookup. If it stands for padding or a missing value, make it the padding id, or it is pooled and \
         trained like any other.",
        hot.id,
        100.0 * hot.share,
        summary.table
    );
    Some((hot.share, message))
}

fn hot_server(TableRow { summary, .. }: &TableRow) -> Case {
    let hot = summary.hot_server.as_ref()?;
    let cause = match hot.of {
        "fetched" => "Ids are spread by a hash, so this usually means that lookups keep to a few ids.",
        _ => "Ids are spread by a hash, so check whether the other servers evict for lack of memory.",
    };
    let message = format!(
        "{} has {:.0}% of the rows {} in the table {:?}. {cause}",
        hot.node,
        100.0 * hot.share,
        hot.of,
        summary.table
    );
    Some((hot.share, message))
}

fn full_table(row: &TableRow) -> Case {
    let (created, evicted) = row.created_per_step.zip(row.evicted_per_step)?;
    let rows = row.summary.rows.max(1) as f64;
    (evicted > 0.0 && evicted >= FULL * created).then(|| {
        let message = format!(
            "The table {:?} is full: it makes {} rows per step and evicts {}, which is as many as it holds every {} \
             steps. An evicted row loses its training. If those ids come back, raise the cap or the servers' memory, or \
             keep rare ids out with admit_after.",
            row.summary.table,
            human_count(created),
            human_count(evicted),
            human_count(rows / evicted)
        );
        (evicted / rows, message)
    })
}

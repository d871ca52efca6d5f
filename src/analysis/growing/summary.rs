//! A table's figures over all its servers, with the id and the server that stand out.

use std::collections::BTreeMap;

use crate::analysis::report::{HotId, HotServer, TableSummary};
use crate::trace::{HOT_ID_SHARE, TableSample};

/// An id is hot with this many times an average id's uses, or with nearly all. One of three ids is not.
const HOT_ID_FACTOR: f64 = 10.0;
const NEARLY_ALL: f64 = 0.99;
/// A server is hot with this many times an even share.
const HOT_SERVER_FACTOR: f64 = 1.3;
/// A small table is always uneven, so the excess must also be this share of a server's load from all tables.
const LEAST_EXCESS_SHARE: f64 = 0.1;
/// Fewer uses, or fewer rows in excess, may be chance.
const LEAST_COUNT: f64 = 100.0;

/// Each table's name, and its part on each node.
pub type TableParts<'a> = BTreeMap<&'a str, Vec<(&'a str, TableSample)>>;

type Figure = fn(&TableSample) -> u64;

fn total(parts: &[(&str, TableSample)], figure: Figure) -> u64 {
    parts.iter().map(|(_, part)| figure(part)).fold(0, u64::saturating_add)
}

impl TableSummary {
    /// The largest first.
    pub(crate) fn of_all(tables: &TableParts) -> Vec<Self> {
        let loads: [(&str, Figure); 2] = [("fetched", |part| part.fetched), ("held", |part| part.rows)];
        let loads = loads.map(|(of, figure)| {
            (of, figure, tables.values().map(|parts| total(parts, figure) as f64).sum::<f64>())
        });
        let summarize = |(&table, parts): (&&str, &Vec<_>)| Self {
            table: table.to_owned(),
            rows: total(parts, |part| part.rows),
            bytes: total(parts, |part| part.bytes),
            created: total(parts, |part| part.created),
            evicted: total(parts, |part| part.evicted),
            expired: total(parts, |part| part.expired),
            candidates: total(parts, |part| part.candidates),
            hot_id: hot_id(parts),
            hot_server: loads.iter().find_map(|&(of, figure, all)| hot_server(parts, of, figure, all)),
        };
        let mut summaries: Vec<Self> = tables.iter().map(summarize).collect();
        summaries.sort_by_key(|summary| std::cmp::Reverse((summary.bytes, summary.rows)));
        summaries
    }
}

fn hot_id(parts: &[(&str, TableSample)]) -> Option<HotId> {
    let (id, uses) = parts.iter().filter_map(|(_, part)| part.hot_id).max_by_key(|&(_, uses)| uses)?;
    let share = (uses as f64 / total(parts, |part| part.uses).max(1) as f64).min(1.0);
    let ids = total(parts, |part| part.created.max(part.rows).saturating_add(part.candidates));
    let least = (HOT_ID_FACTOR / ids as f64).clamp(HOT_ID_SHARE, NEARLY_ALL);
    (uses as f64 >= LEAST_COUNT && share >= least).then_some(HotId {
        id: id.cast_signed(),
        unsigned_id: id,
        share,
    })
}

/// `of_all_tables` is the same figure's total over every table.
fn hot_server(
    parts: &[(&str, TableSample)],
    of: &'static str,
    figure: Figure,
    of_all_tables: f64,
) -> Option<HotServer> {
    let (node, most) =
        parts.iter().map(|(node, part)| (node, figure(part) as f64)).max_by(|a, b| a.1.total_cmp(&b.1))?;
    let servers = parts.len() as f64;
    let whole = total(parts, figure) as f64;
    let even = whole / servers;
    let matters = most - even >= LEAST_COUNT.max(LEAST_EXCESS_SHARE * of_all_tables / servers);
    (matters && most >= HOT_SERVER_FACTOR * even).then(|| HotServer {
        node: (*node).to_owned(),
        share: most / whole,
        of,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A part with these rows, each of which was fetched and used a thousand times.
    fn part(rows: u64) -> TableSample {
        let uses = 1000 * rows;
        TableSample {
            rows,
            created: rows,
            fetched: uses,
            uses,
            hot_id: Some((7, 1000)),
            ..TableSample::default()
        }
    }

    fn hot(tables: &[(&'static str, [u64; 2])]) -> Vec<(bool, Option<String>)> {
        let parts =
            |&(name, [a, b]): &(_, [u64; 2])| (name, vec![("server0", part(a)), ("server1", part(b))]);
        let summaries = TableSummary::of_all(&tables.iter().map(parts).collect());
        summaries
            .into_iter()
            .map(|table| (table.hot_id.is_some(), table.hot_server.map(|hot| hot.node)))
            .collect()
    }

    #[test]
    fn a_table_of_three_rows_beside_a_large_one_has_nothing_hot() {
        assert_eq!(hot(&[("large", [5000, 5100]), ("small", [3, 0])]), [(false, None), (false, None)]);
        assert_eq!(
            hot(&[("large", [2000, 5000]), ("one", [1, 0])]),
            [(false, Some("server1".to_owned())), (true, None)]
        );
    }
}

use std::collections::BTreeMap;
use std::path::Path;

use super::hash::IdHasher;
use super::*;
use crate::optimizer::{RowOptimizer, Spec};

type Contents = BTreeMap<u64, Vec<f32>>;

/// A whole table, on some number of servers.
struct Whole(Vec<TablePart>, ShardMap);

impl Whole {
    fn new(servers: u32, width: u32, settings: &[(&str, &str)]) -> Self {
        let settings: Vec<_> = settings.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let map = ShardMap::even(servers);
        let part = |server| {
            let mut part =
                TablePart::new(TableSettings::parse("t", width, &settings).unwrap(), map.shards_of(server))
                    .unwrap();
            let optimizer = RowOptimizer::new(Spec::new("adam", &[]).unwrap(), width as usize).unwrap();
            part.set_optimizer(Some(optimizer)).map(|()| part).unwrap()
        };
        Self((0..servers).map(part).collect(), map)
    }

    fn each_part(&mut self, ids: &[u64], mut work: impl FnMut(&mut TablePart, &[u64])) {
        for (server, part) in (0..).zip(&mut self.0) {
            let is_own = |id: &u64| self.1.owner(IdHasher::new("t").shard(*id)) == server;
            work(part, &Vec::from_iter(ids.iter().copied().filter(is_own)));
        }
    }

    fn train(&mut self, ids: &[u64]) {
        self.each_part(ids, |part, ids| {
            let mut values = vec![0.0; ids.len() * part.layout.width];
            part.look_up(ids, Some(&vec![1; ids.len()]), &mut values).unwrap();
            part.update(&[Contribution { ids, rows: vec![values.into()] }], 1.0).unwrap();
            part.end_step();
        });
    }

    /// Each live row's usage, values and state.
    fn contents(&self) -> Contents {
        let of_part = |part: &TablePart| {
            let record = |id| {
                let (slab, slot) = (part.rows.slab(), part.rows.find(id).unwrap());
                (id, [&[slab.usage(slot).0 as f32], bytemuck::cast_slice(slab.record(slot))].concat())
            };
            Vec::from_iter(part.list_ids(0, 1 << 20).unwrap().0.into_iter().map(record))
        };
        self.0.iter().flat_map(of_part).collect()
    }

    fn save(&mut self, directory: &Path, number: u64, earlier: Option<SavedTable>) -> SavedTable {
        let base = earlier.as_ref().map(|earlier| earlier.saves.last().unwrap().number);
        let save = |(server, part): (usize, &mut TablePart)| {
            part.save(directory, format!("{number}-{server}.rows"), number, base).unwrap()
        };
        let mut saved =
            self.0.iter_mut().enumerate().map(save).reduce(|all, part| all.merged(part).unwrap()).unwrap();
        saved.saves.splice(..0, earlier.into_iter().flat_map(|earlier| earlier.saves));
        saved
    }
}

#[test]
fn a_chain_of_deltas_holds_the_table_whatever_was_evicted_expired_or_removed_on_whichever_servers() {
    for seed in 0..6 {
        let mut random = fastrand::Rng::with_seed(seed);
        let directory = tempfile::tempdir().unwrap();
        let settings =
            [[("max_rows", "90")], [("expire_after", "2")], [("admit_after", "2")]][seed as usize % 3];
        let mut table = Whole::new(2, 3, &settings);
        let mut saved = None;
        for number in 0..8 {
            for _ in 0..random.usize(..4) {
                table.train(&random.choose_multiple(0..200, 60));
                table.each_part(&random.choose_multiple(0..200, 10), TablePart::remove_rows);
            }
            let earlier = saved.take();
            let chain = saved.insert(table.save(directory.path(), number, earlier));
            let mut loaded = Whole::new(random.u32(1..=4), 3, &settings);
            loaded.0.iter_mut().for_each(|part| *part = part.loaded(directory.path(), chain).unwrap());
            let counts =
                |table: &Whole| BTreeMap::from_iter(table.0.iter().flat_map(|part| part.candidates.iter()));
            assert_eq!(counts(&loaded), counts(&table), "seed {seed}, save {number}");
            assert_eq!(loaded.contents(), table.contents(), "seed {seed}, save {number}");
            if random.bool() {
                table = loaded;
            }
        }
    }
}

#[test]
fn rows_keep_their_values_as_pages_are_added_and_given_back() {
    const WIDTH: usize = 5000;
    let mut table = Whole::new(1, WIDTH as u32, &[]);
    let mut random = fastrand::Rng::with_seed(1);
    let mut expected = BTreeMap::new();
    for (sets, removals) in [(3, 1), (30, 10), (500, 20), (0, 580), (300, 0)] {
        for id in random.choose_multiple(0..600, sets) {
            let value = random.f32();
            table.0[0].set_rows(&[id], &[value; WIDTH]).unwrap();
            expected.insert(id, [value; 2]);
        }
        let removed = random.choose_multiple(0..600, removals);
        table.0[0].remove_rows(&removed);
        expected.retain(|id, _| !removed.contains(id));
        let ends = table.contents().into_iter().map(|(id, record)| (id, [record[1], record[WIDTH]]));
        assert_eq!(BTreeMap::from_iter(ends), expected);
    }
}

#[test]
fn the_servers_shares_of_a_cap_add_up_to_it() {
    for (servers, cap) in [(1, 1), (3, 2), (7, 1000), (1500, u64::MAX)] {
        let map = ShardMap::even(servers);
        assert_eq!((0..servers).map(|server| map.shards_of(server).share_of(cap)).sum::<u64>(), cap);
    }
}

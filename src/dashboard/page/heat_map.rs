//! Which workers take longer than the others. A few workers have a row each, with a cell for each range of the recent
//! steps. Of many, only the slowest have a row, and all have a tile.

use crate::analysis::html::{full_colour_ms, percent};
use crate::analysis::{Performance, WorkerPerformance, human_ms, of_the_others};

/// Up to this many workers all have a row.
const FEW_WORKERS: usize = 16;
/// Of more, this many have one.
const SLOWEST_WORKERS: usize = 6;
const MOST_TILES: usize = 512;

pub struct HeatMap<'a> {
    /// The excess that has the full colour.
    pub full_ms: f64,
    pub rows: Vec<Row<'a>>,
    pub tiles: Vec<Tile<'a>>,
    pub workers_per_tile: usize,
}

pub struct Row<'a> {
    pub worker: &'a WorkerPerformance,
    pub is_blamed: bool,
    pub cells: Vec<Cell>,
}

pub struct Tile<'a> {
    pub rank: &'a str,
    pub is_blamed: bool,
    pub cell: Cell,
}

pub struct Cell {
    /// The strength of its colour, in percent.
    pub heat: f64,
    pub tip: String,
}

impl<'a> HeatMap<'a> {
    pub fn new(job: &'a Performance) -> Self {
        let workers = &job.workers;
        let own: Vec<f64> = workers.iter().map(|worker| worker.own_ms).collect();
        let usual = of_the_others(&own);
        let full_ms = full_colour_ms(own.iter().zip(&usual).map(|(own, usual)| own - usual), job.step_ms);
        let cell = |at: usize, own_ms: f64, usual_ms: f64| Cell {
            heat: percent(own_ms - usual_ms, full_ms).round(),
            tip: format!(
                "{}: {} ms its own\nThe others: {} ms",
                workers[at].node,
                human_ms(own_ms),
                human_ms(usual_ms)
            ),
        };
        let is_blamed = |at: usize| job.blames(&workers[at].node);
        let by_slowness =
            |&a: &usize, &b: &usize| is_blamed(a).cmp(&is_blamed(b)).then(own[a].total_cmp(&own[b]));

        // A worker that has just joined has only the latest ranges.
        let ranges = workers.iter().map(|worker| worker.recent_own_ms.len()).max().unwrap_or(0);
        let in_range =
            |at: usize, range: usize| workers[at].recent_own_ms.iter().nth_back(ranges - 1 - range).copied();
        let usual_in: Vec<Vec<f64>> = (0..ranges)
            .map(|range| {
                of_the_others(&Vec::from_iter(
                    (0..own.len()).map(|at| in_range(at, range).unwrap_or(own[at])),
                ))
            })
            .collect();
        let row = |at: usize| {
            let cells = usual_in.iter().enumerate().map(|(range, usual)| match in_range(at, range) {
                Some(own_ms) => cell(at, own_ms, usual[at]),
                None => Cell { heat: 0.0, tip: "No step".to_owned() },
            });
            Row { worker: &workers[at], is_blamed: is_blamed(at), cells: cells.collect() }
        };
        let tile = |at: usize| Tile {
            rank: workers[at].node.trim_start_matches("worker"),
            is_blamed: is_blamed(at),
            cell: cell(at, own[at], usual[at]),
        };

        let workers_per_tile = workers.len().div_ceil(MOST_TILES);
        let mut places = Vec::from_iter(0..workers.len());
        let mut tiles = Vec::new();
        if places.len() > FEW_WORKERS {
            let slowest =
                places.chunks(workers_per_tile).filter_map(|group| group.iter().copied().max_by(by_slowness));
            tiles.extend(slowest.map(tile));
            places.sort_by(|a, b| by_slowness(b, a));
            places.truncate(SLOWEST_WORKERS);
        }
        Self { full_ms, rows: places.into_iter().map(row).collect(), tiles, workers_per_tile }
    }
}

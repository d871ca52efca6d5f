//! Aggregate statistics, printed as MXNet's table or JSON.

use std::collections::BTreeMap;
use std::hash::Hash;

use rustc_hash::FxHashMap;
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use crate::base::clock::Scale;
use crate::base::{Result, bail};
use crate::trace::recorder::Collected;
use crate::trace::{Event, Label, MEMORY_CATEGORY, NODE_CATEGORY, STEP_CATEGORY, TABLE_CATEGORY, phases};

/// The category of requests and their phases.
const STORE_CATEGORY: &str = "KVStore";

/// How to print the statistics.
#[derive(Clone, Copy)]
pub struct StatsFormat {
    json: bool,
    order: fn(&Row) -> f64,
    ascending: bool,
}

impl StatsFormat {
    /// The format that MXNet's numbers stand for.
    pub fn new(format: i32, sort_by: i32, ascending: bool) -> Result<Self> {
        let order: fn(&Row) -> f64 = match sort_by {
            0 => |row| row.total,
            1 => |row| row.average,
            2 => |row| row.min,
            3 => |row| row.max,
            4 => |row| row.count as f64,
            _ => {
                bail!("sort_by is {sort_by}; expected 0 (total), 1 (average), 2 (min), 3 (max) or 4 (count)")
            }
        };
        match format {
            0 | 1 => Ok(Self { json: format == 1, order, ascending }),
            _ => bail!("the statistics format is {format}; expected 0 (table) or 1 (JSON)"),
        }
    }
}

/// Microseconds for spans; for a counter its values, with the last as the total.
#[derive(Clone, Copy)]
struct Aggregate {
    is_counter: bool,
    count: u64,
    total: f64,
    min: f64,
    max: f64,
}

impl Aggregate {
    fn of(is_counter: bool, value: f64) -> Self {
        Self { is_counter, count: 1, total: value, min: value, max: value }
    }

    /// Merges this into what `aggregates` holds of earlier events.
    fn add_to<K: Eq + Hash>(self, aggregates: &mut FxHashMap<K, Aggregate>, key: K) {
        let merge = |earlier: &mut Aggregate| {
            earlier.count += self.count;
            earlier.total = if self.is_counter { self.total } else { earlier.total + self.total };
            earlier.min = earlier.min.min(self.min);
            earlier.max = earlier.max.max(self.max);
        };
        aggregates.entry(key).and_modify(merge).or_insert(self);
    }
}

/// An aggregate in the units that are printed: thousands of its own.
struct Row {
    name: String,
    count: u64,
    total: f64,
    min: f64,
    max: f64,
    average: f64,
}

/// The aggregates since the last reset. They are kept by label, because a name may be freed after a flush.
#[derive(Default)]
pub struct Stats(FxHashMap<Label, Aggregate>);

impl Stats {
    pub fn add(&mut self, collected: &Collected, scale: &Scale) {
        let span = |start: u64, end: u64| Aggregate::of(false, end.saturating_sub(start) as f64 / 1000.0);
        let mut by_name = FxHashMap::default();
        let mut by_phase = FxHashMap::default();
        for batch in &collected.batches {
            for event in &batch.events {
                let aggregate = match *event {
                    Event::Span { start, end, .. } => span(scale.ns(start), scale.ns(end)),
                    Event::Counter { value, .. } => Aggregate::of(true, value as f64),
                    Event::Marker { .. } => continue,
                };
                aggregate.add_to(&mut by_name, event.name());
            }
            for (whole, phases) in batch.requests.iter().map(|request| phases::expand(request, scale)) {
                for phase in phases.into_iter().chain([whole]) {
                    span(phase.start, phase.end).add_to(&mut by_phase, phase.name);
                }
            }
        }
        for (name, aggregate) in by_name {
            let mut label = name.label();
            // Each step has a name of its own, and would get a row.
            if *label.category == *STEP_CATEGORY {
                label.text = "step".into();
            }
            aggregate.add_to(&mut self.0, label);
        }
        for (phase, aggregate) in by_phase {
            aggregate.add_to(&mut self.0, Label { category: STORE_CATEGORY.into(), text: phase.into() });
        }
    }

    pub fn print(&self, format: StatsFormat) -> String {
        let mut categories = BTreeMap::<String, Vec<Row>>::new();
        for (label, aggregate) in
            self.0.iter().filter(|(label, _)| ![NODE_CATEGORY, TABLE_CATEGORY].contains(&&*label.category))
        {
            let &Aggregate { is_counter, count, total, min, max } = aggregate;
            // MXNet prints half a counter's range as its average.
            let average = if is_counter { (max - min) / 2.0 } else { total / count as f64 };
            let [total, min, max, average] = [total, min, max, average].map(|value| value / 1000.0);
            let row = Row { name: label.text.to_string(), count, total, min, max, average };
            categories.entry(label.category.to_string()).or_default().push(row);
        }
        for rows in categories.values_mut() {
            rows.sort_by(|a, b| {
                (format.order)(a).total_cmp(&(format.order)(b)).then_with(|| a.name.cmp(&b.name))
            });
            if !format.ascending {
                rows.reverse();
            }
        }
        if format.json { json(&categories) } else { table(&categories) }
    }
}

/// Joins the statistics that the servers printed, given in rank order.
pub fn combine_stats(servers: &[String], json: bool) -> String {
    let named = servers.iter().enumerate().map(|(rank, text)| (format!("server{rank}"), text));
    if !json {
        return named.map(|(server, table)| format!("{server}{table}\n")).collect();
    }
    // A server that keeps no statistics prints nothing.
    let empty: &RawValue = serde_json::from_str("{}").expect("this is JSON");
    to_json(&Object(
        named.map(|(server, text)| (server, serde_json::from_str(text).unwrap_or(empty))).collect(),
    ))
}

fn table(categories: &BTreeMap<String, Vec<Row>>) -> String {
    let mut text =
        "\nProfile Statistics:\n\tNote the difference in units for different entries.\n".to_owned();
    for (category, rows) in categories {
        let is_memory = category == MEMORY_CATEGORY;
        let unit = if is_memory { "Use  (kB)" } else { "Time (ms)" };
        let line = |name: &str, count: &str, total: &str, rest: [String; 3]| {
            let total = if is_memory { String::new() } else { format!("{total:>16} ") };
            let [min, max, average] = rest;
            format!("{name:<25}{count:>16} {total}{min:>16} {max:>16} {average:>16}\n")
        };
        text += &format!("{category}\n=================\n");
        text +=
            &line("Name", "Total Count", unit, ["Min", "Max", "Avg"].map(|which| format!("{which} {unit}")));
        text += &line("----", &"-".repeat(11), &"-".repeat(9), [13; 3].map(|dashes| "-".repeat(dashes)));
        for row in rows {
            let [total, rest @ ..] =
                [row.total, row.min, row.max, row.average].map(|value| format!("{value:.4}"));
            text += &line(&row.name, &row.count.to_string(), &total, rest);
        }
        text.push('\n');
    }
    text
}

/// A JSON object whose members keep their order, which carries the sorting.
struct Object<K, V>(Vec<(K, V)>);

impl<K: Serialize, V: Serialize> Serialize for Object<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct JsonStats<'a> {
    time: JsonSection<'a>,
    memory: JsonSection<'a>,
    unit: Object<&'a str, &'a str>,
}

/// Rows by category, and then by name.
type JsonSection<'a> = Object<&'a str, Object<&'a str, JsonRow>>;

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct JsonRow {
    count: u64,
    /// Memory has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    total: Option<f64>,
    min: f64,
    max: f64,
    avg: f64,
}

fn json(categories: &BTreeMap<String, Vec<Row>>) -> String {
    // To four places, exactly as the table has it.
    let rounded = |value: f64| format!("{value:.4}").parse().unwrap_or(value);
    let section = |is_memory: bool| {
        let figures = |row: &Row| JsonRow {
            count: row.count,
            total: (!is_memory).then(|| rounded(row.total)),
            min: rounded(row.min),
            max: rounded(row.max),
            avg: rounded(row.average),
        };
        let chosen = categories.iter().filter(|(category, _)| (*category == MEMORY_CATEGORY) == is_memory);
        let members = chosen.map(|(category, rows)| {
            (category.as_str(), Object(rows.iter().map(|row| (row.name.as_str(), figures(row))).collect()))
        });
        Object(members.collect())
    };
    let unit = Object(vec![("Time", "ms"), ("Memory", "kB")]);
    to_json(&JsonStats { time: section(false), memory: section(true), unit })
}

/// Indented, as MXNet's is.
fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string_pretty(value).expect("every key is a string") + "\n"
}

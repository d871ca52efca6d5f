//! The part of `kvscope status` that only a job that survives losses has.

use kvscope::internal::{EventStatus, ResilienceStatus, Table, TableKind, human_ms, human_seconds};

use crate::text::{printable, table, wrap};

const SHOWN_EVENTS: usize = 20;

pub fn resilience_text(job: &ResilienceStatus) -> String {
    let rows = job.shards.iter().map(|shard| {
        vec![shard.shard.to_string(), shard.owner.clone(), shard.copies.join(", "), shard.building.join(", ")]
    });
    let title = format!("Shards (epoch {})", job.epoch);
    let mut text =
        table(&Table::new(TableKind::Other, title, &["shard", "owner", "copies", "building"], rows));
    text.extend(job.warnings().map(|warning| wrap("", &warning)));
    text + &history(job)
}

fn history(job: &ResilienceStatus) -> String {
    let shown = &job.events[job.events.len().saturating_sub(SHOWN_EVENTS)..];
    let mut text = match shown.last() {
        None => return "\nNo node has been lost.\n".to_owned(),
        Some(last) if last.number > shown.len() as u64 => {
            format!("\nHistory (the last {} of {} events)\n", shown.len(), last.number)
        }
        Some(_) => "\nHistory\n".to_owned(),
    };
    text.extend(shown.iter().map(event_line));
    text
}

fn event_line(event: &EventStatus) -> String {
    let ago = human_seconds(event.seconds_ago);
    let mut text = printable(&event.text);
    text.extend(event.rebuild_ms.map(|ms| format!(" in {} ms", human_ms(ms))));
    text.extend(event.pause_ms.map(|ms| format!("; training paused for {} ms", human_ms(ms))));
    wrap(&format!("  {ago:>7} ago  "), &text)
}

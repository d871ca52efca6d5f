//! The part of `kvscope status` that only a job that survives losses has.

use kvscope::internal::{EventStatus, ResilienceStatus, Table, TableKind, human_ms};

use crate::text::{printable, table, wrap};

const SHOWN_EVENTS: usize = 20;

pub fn resilience_text(job: &ResilienceStatus) -> String {
    let rows = job.shards.iter().map(|shard| {
        vec![shard.shard.to_string(), shard.owner.clone(), shard.copies.join(", "), shard.building.join(", ")]
    });
    let title = format!("Shards (epoch {})", job.epoch);
    let mut text =
        table(&Table::new(TableKind::Other, title, &["shard", "owner", "copies", "building"], rows));
    text.extend(missing_copies(job).map(|warning| wrap("", &format!("Warning: {warning}."))));
    if let Some(least) = job.min_workers.filter(|_| job.below_minimum) {
        text += &format!("The job is waiting for workers: it needs {least} (KVSCOPE_MIN_WORKERS).\n");
    }
    if job.scheduler_rebuilding {
        text += "The scheduler was restarted, and is waiting to hear from every member.\n";
    }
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
    let ago = match event.seconds_ago {
        seconds @ ..120.0 => format!("{seconds:.1} s"),
        seconds @ ..7200.0 => format!("{:.0} min", seconds / 60.0),
        seconds => format!("{:.1} h", seconds / 3600.0),
    };
    let mut text = printable(&event.text);
    text.extend(event.rebuild_ms.map(|ms| format!(" in {} ms", human_ms(ms))));
    text.extend(event.pause_ms.map(|ms| format!("; training paused for {} ms", human_ms(ms))));
    wrap(&format!("  {ago:>7} ago  "), &text)
}

/// Says which shards have fewer copies than they should, if any do.
pub fn missing_copies(job: &ResilienceStatus) -> Option<String> {
    let numbers: Vec<String> = job.short_shards().map(|shard| shard.shard.to_string()).collect();
    let shards = match &numbers[..] {
        [] => return None,
        [one] => format!("shard {one} has"),
        several => format!("shards {} have", several.join(", ")),
    };
    let remedy = if job.short_shards().all(|shard| !shard.building.is_empty()) {
        "more are being built"
    } else {
        "start another server to restore them"
    };
    Some(format!("{shards} fewer than {} copies (KVSCOPE_REPLICAS); {remedy}", job.replicas))
}

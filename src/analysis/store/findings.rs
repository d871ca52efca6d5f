//! Names the links, servers and keys that make a store's exchange slow. The requests say how much of the exchange
//! a cause takes, and the replay how much of that the step would gain.

use super::RecordedStore;
use super::job::RecordedJob;
use super::links::{LEAST_DELAY_MS, SLOW_RATE, WorkerLink, is_throttled};
use super::steps::{ServerStep, Steps};
use crate::analysis::diagnosis::Diagnosis;
use crate::analysis::report::{Evidence, Finding, KeySizes, Report};
use crate::analysis::statistics::{is_persistent, median, steady_mean};
use crate::analysis::text::{human_bytes, human_ms};

/// Fewer rounds than this say nothing of links and servers.
const LEAST_ROUNDS: usize = 5;
/// A request costs about as much as moving this many bytes.
const REQUEST_BYTES: f64 = 8e3;
/// The most that a call for one key takes of the caller's own time.
const CALL_MS: f64 = 0.05;
const MANY_KEYS: usize = 32;
/// A server is hot when it holds this many times its fair share.
const HOT: f64 = 1.3;

struct Examination<'a> {
    job: &'a RecordedJob<'a>,
    steps: &'a Steps,
    report: &'a Report,
    diagnosis: &'a Diagnosis<'a>,
    findings: Vec<Finding>,
}

/// `earlier` has the findings about the workers' own time.
pub fn examine(
    store: &RecordedStore,
    diagnosis: &Diagnosis,
    report: &Report,
    earlier: &[Finding],
) -> Vec<Finding> {
    let RecordedStore { job, steps, links } = store;
    let mut examination = Examination { job, steps, report, diagnosis, findings: Vec::new() };
    if steps.count() >= LEAST_ROUNDS {
        examination.examine_links(links, earlier);
        let slow_updates = examination.examine_updates();
        examination.examine_servers(slow_updates);
        examination.examine_keys();
    }
    examination.findings
}

impl Examination<'_> {
    /// Adds a finding whose cause takes `ms` of each round's transfers, if the step would gain enough without it.
    /// `message` is given that gain.
    fn add(&mut self, finding: Finding, ms: f64, message: impl FnOnce(&str) -> String) {
        let ms = ms * self.rounds_per_step();
        // Requests alone show no overlap, and part of a narrow link's time looks like waiting in them.
        let saving = match self.diagnosis.run.has_exact_waits || self.job.is_async {
            true => self.diagnosis.shorten_transfers(ms),
            false => self.diagnosis.subtract(ms.min(self.report.split.blocked_ms())),
        };
        if saving.ms >= self.diagnosis.threshold {
            self.findings.push(saving.explain(Finding { message: message(&human_ms(saving.ms)), ..finding }));
        }
    }

    fn rounds_per_step(&self) -> f64 {
        self.steps.rounds_in(self.report.step_ms)
    }

    fn examine_links(&mut self, links: &[WorkerLink], earlier: &[Finding]) {
        for (worker, (link, lateness)) in links.iter().zip(self.steps.lateness()).enumerate() {
            if (link.delay_ms == 0.0 && !link.is_throttled)
                || !is_persistent(&lateness, self.diagnosis.threshold)
            {
                continue;
            }
            let name = self.job.worker_name(worker);
            let is_its_compute =
                |finding: &&Finding| finding.kind == "slow_worker" && finding.node.as_ref() == Some(&name);
            let computing = earlier.iter().find(is_its_compute).map_or(0.0, |finding| finding.ms_per_step);
            let cost = steady_mean(lateness) - computing / self.rounds_per_step();
            if link.slower_by() > self.steps.trips * link.delay_ms {
                let reason = format!("its pushes arrive at {}/s", human_bytes(1000.0 * link.rate));
                let evidence = Evidence::pair(
                    "receiving its pushes",
                    link.receiving_ms,
                    "another worker's",
                    link.usual_receiving_ms,
                );
                self.blame_link(name, cost, &reason, evidence);
            } else {
                let reason = format!(
                    "its round trip is {} ms longer than the other workers'",
                    human_ms(link.delay_ms)
                );
                let trip = self.job.round_trip_range(worker).map_or(link.delay_ms, |(_, farthest)| farthest);
                self.blame_link(
                    name,
                    cost,
                    &reason,
                    Evidence::pair("its round trip", trip, "another worker's", trip - link.delay_ms),
                );
            }
        }
    }

    fn blame_link(&mut self, name: String, ms: f64, reason: &str, evidence: Vec<Evidence>) {
        let finding = Finding { kind: "slow_link", node: Some(name.clone()), evidence, ..Finding::default() };
        self.add(finding, ms, |cost| {
            format!("The link to {name} costs {cost} ms per step: {reason}. Check its interface and route, or move it nearer to the other nodes.")
        });
    }

    /// Returns whether updates are slow. Those of growing tables are built in and touch scattered rows, so they are left out.
    fn examine_updates(&mut self) -> bool {
        let Report { servers, keys, workers, .. } = self.report;
        let updates_on = |server: usize| {
            self.steps.servers[server].iter().map(|step: &ServerStep| step.update - step.table_update)
        };
        let typical = |server: usize| median(updates_on(server)).unwrap_or(0.0);
        let Some(worst) = (0..servers.len()).max_by(|&a, &b| typical(a).total_cmp(&typical(b))) else {
            return false;
        };
        let server = &servers[worst];
        let spent = steady_mean(updates_on(worst));
        let bytes = (server.bytes - server.table_bytes) as f64;
        let updates = if self.job.is_async { workers.len() as f64 } else { 1.0 };
        let fair_ms = updates * (bytes + server.keys as f64 * REQUEST_BYTES) / SLOW_RATE;
        if typical(worst) < fair_ms.max(self.diagnosis.threshold / self.rounds_per_step()) {
            return false;
        }
        let costliest = keys
            .iter()
            .filter(|key| !key.is_tables && key.servers.contains(&server.node))
            .max_by(|a, b| a.update_ms.total_cmp(&b.update_ms));
        let key = costliest.filter(|key| updates * key.update_ms >= spent / 2.0).map(|key| key.key.clone());
        let mostly = key.as_ref().map_or(String::new(), |key| format!(", mostly of key {key:?}"));
        let message = format!(
            "{} spends {} ms per step on updates{mostly}, for only {}. Use a built-in optimizer, or make the updater cheaper.",
            server.node,
            human_ms(spent),
            human_bytes(bytes)
        );
        let evidence = Evidence::pair("its updates", spent, "a built-in optimizer, at most", fair_ms);
        let finding = Finding {
            kind: "slow_update",
            node: Some(server.node.clone()),
            key,
            evidence,
            ..Finding::default()
        };
        self.add(finding, spent, |_| message);
        true
    }

    fn examine_servers(&mut self, slow_updates: bool) {
        let rows = &self.report.servers;
        let steps = &self.steps.servers;
        let busy = |server: usize, at: usize| {
            (steps[server][at].busy - if slow_updates { steps[server][at].update } else { 0.0 }).max(0.0)
        };
        let busy: Vec<f64> = (0..rows.len())
            .map(|server| median((0..steps[server].len()).map(|at| busy(server, at))).unwrap_or(0.0))
            .collect();
        let round_trip = |server| {
            self.job
                .round_trips
                .iter()
                .filter(|((_, to), _)| *to == server)
                .map(|(_, &ms)| ms)
                .reduce(f64::min)
        };
        let nearest = (0..rows.len()).filter_map(round_trip).fold(f64::MAX, f64::min);
        let total: f64 = rows.iter().map(|row| row.bytes as f64).sum();
        let workers = self.report.workers.len() as f64;
        // Growing tables are spread evenly, whatever the servers' shares of keys.
        let of_tables = rows.iter().map(|row| row.table_bytes as f64).sum::<f64>() / total.max(1.0);
        let of_tables = if self.job.survives_losses { 0.0 } else { of_tables };
        let fair_share =
            |server| (1.0 - of_tables) * self.job.fair_share(server) + of_tables / rows.len() as f64;
        let fair_shares: Vec<f64> = (0..rows.len()).map(fair_share).collect();

        for (server, row) in rows.iter().enumerate().filter(|(_, row)| row.bytes > 0 && rows.len() > 1) {
            let others =
                (0..rows.len()).filter(|&other| other != server).map(|other| busy[other]).fold(0.0, f64::max);
            let lag = busy[server] - others;
            // One that has taken over a shard is expected to take that much longer.
            let least_share = fair_shares.iter().copied().fold(1.0, f64::min);
            let load = if self.job.survives_losses { fair_shares[server] / least_share } else { 1.0 };
            let delay = round_trip(server).map_or(0.0, |ms| ms - nearest);
            let share = row.bytes as f64 / total;
            if delay >= LEAST_DELAY_MS && lag > 0.0 && self.steps.trips * delay >= lag / 2.0 {
                let reason =
                    format!("its round trip is {} ms longer than the nearest server's", human_ms(delay));
                self.blame_link(
                    row.node.clone(),
                    lag.max(self.steps.trips * delay),
                    &reason,
                    Evidence::pair("its round trip", nearest + delay, "the nearest server's", nearest),
                );
            } else if share >= HOT * fair_shares[server] && lag > 0.0 {
                let usual: f64 = (0..rows.len()).map(|other| busy[other] * fair_shares[other]).sum();
                self.blame_placement(server, share, busy[server], usual);
            } else if !slow_updates
                && others > 0.0
                && is_throttled(workers * row.bytes as f64, busy[server], 1.5 * load * others)
            {
                let reason = format!(
                    "it moves {}/s, and finishes long after the other servers",
                    human_bytes(2000.0 * workers * row.bytes as f64 / busy[server])
                );
                self.blame_link(
                    row.node.clone(),
                    lag,
                    &reason,
                    Evidence::pair("its exchange", busy[server], "the next longest", others),
                );
            }
        }
    }

    fn blame_placement(&mut self, server: usize, share: f64, busy_ms: f64, usual_ms: f64) {
        let row = &self.report.servers[server];
        let largest = self.report.keys.iter().find(|key| key.servers == [row.node.as_str()]);
        let key = largest.filter(|key| key.bytes >= row.bytes / 2).map(|key| key.key.clone());
        let mostly = key.as_ref().map_or(String::new(), |key| format!(", mostly key {key:?}"));
        let tables_elsewhere = self.report.servers.iter().map(|row| row.table_bytes).min().unwrap_or(0);
        let bytes_elsewhere = self.report.servers.iter().map(|row| row.bytes).min().unwrap_or(0);
        let advice = match row.table_bytes - tables_elsewhere > (row.bytes - bytes_elsewhere) / 2 {
            true => "Tables' ids are spread by a hash, so look for a table with few ids and wide rows.",
            false => "Lower MXNET_KVSTORE_BIGARRAY_BOUND so that large keys are split.",
        };
        let evidence = Evidence::pair("its exchange", busy_ms, "the average server's", usual_ms);
        let finding =
            Finding { kind: "hot_server", node: Some(row.node.clone()), key, evidence, ..Finding::default() };
        self.add(finding, busy_ms - usual_ms, |cost| {
            format!(
                "{} gets {:.0}% of the bytes{mostly}. An even spread would save about {cost} ms per step. {advice}",
                row.node,
                100.0 * share
            )
        });
    }

    fn examine_keys(&mut self) {
        let KeySizes { bytes, small_keys, small_key_bytes } = self.report.key_sizes;
        let overhead = small_keys as f64 * REQUEST_BYTES;
        let exchanges = self
            .steps
            .workers
            .iter()
            .filter_map(|steps| median(steps.iter().map(|step| step.period - step.to_first_push)));
        let mut exchange = exchanges.fold(f64::MAX, f64::min) * self.rounds_per_step();
        if self.diagnosis.run.has_exact_waits {
            // The calls themselves are own time, which a replay cannot tell from the program's.
            exchange =
                exchange.min(self.diagnosis.shorten_transfers(f64::MAX).ms + small_keys as f64 * CALL_MS);
        }
        let explained: f64 = self.findings.iter().map(|finding| finding.ms_per_step).sum();
        let cost = (exchange - explained) * overhead / (overhead + bytes);
        if small_keys >= MANY_KEYS && overhead >= bytes && cost >= self.diagnosis.shared_threshold() {
            let message = format!(
                "{} keys of {} or so each make a request of their own, which costs about {} ms per step. Pack small tensors into a few large keys.",
                small_keys,
                human_bytes(small_key_bytes),
                human_ms(cost)
            );
            let evidence = Evidence::pair("the requests", cost, "their data", exchange - explained - cost);
            let finding = Finding { kind: "small_keys", message, evidence, ..Finding::default() };
            self.findings.push(self.diagnosis.subtract(cost).explain(finding));
        }
    }
}

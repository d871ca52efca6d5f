//! Names what makes the step slow, from `steps` and the figures of `tables`. Each finding needs a cost that
//! matters and evidence of its cause.

use super::job::RecordedJob;
use super::steps::{Steps, of_the_others};
use crate::analysis::report::{Finding, LEAST_STEPS, Report};
use crate::analysis::statistics::{median, persistent, steady_mean};
use crate::analysis::text::{human_bytes, human_ms};

/// A cost matters from this share of the step, and from this many milliseconds.
const LEAST_SHARE: f64 = 0.1;
const LEAST_MS: f64 = 1.0;
/// A round trip that is this much longer than its peers' is not chance.
const LEAST_DELAY_MS: f64 = 0.3;
/// In bytes a millisecond: 2 Gbit/s. Sound links and built-in optimizers are faster.
const SLOW_RATE: f64 = 250e3;
/// A request costs about as much as moving this many bytes.
const REQUEST_BYTES: f64 = 8e3;
const SMALL_KEY_BYTES: u64 = 16_000;
const MANY_KEYS: usize = 32;
/// A server is hot when it holds this many times its fair share.
const HOT: f64 = 1.3;

struct Diagnosis<'a> {
    job: &'a RecordedJob<'a>,
    steps: &'a Steps,
    report: &'a Report,
    /// The least cost that matters.
    threshold: f64,
    findings: Vec<Finding>,
}

/// The findings, costliest first.
pub fn diagnose(job: &RecordedJob, steps: &Steps, report: &Report) -> Vec<Finding> {
    let threshold = LEAST_MS.max(LEAST_SHARE * report.step_ms);
    let mut diagnosis = Diagnosis { job, steps, report, threshold, findings: Vec::new() };
    if steps.count() >= LEAST_STEPS {
        diagnosis.examine_workers();
        let slow_updates = diagnosis.examine_updates();
        diagnosis.examine_servers(slow_updates);
        diagnosis.examine_keys();
    }
    diagnosis.findings.sort_by(|a, b| b.ms_per_step.total_cmp(&a.ms_per_step));
    diagnosis.findings
}

/// Whether moving `bytes` in `ms` is slow, given what the others take for as many.
fn is_throttled(bytes: f64, ms: f64, usual_ms: f64) -> bool {
    ms >= if bytes / ms < SLOW_RATE { 2.0 } else { 8.0 } * usual_ms
}

impl Diagnosis<'_> {
    fn add(
        &mut self,
        kind: &'static str,
        node: Option<String>,
        key: Option<String>,
        ms: f64,
        message: String,
    ) {
        if ms >= self.threshold {
            self.findings.push(Finding {
                kind,
                node,
                key,
                ms_per_step: (ms * 1000.0).round() / 1000.0,
                message,
                ..Finding::default()
            });
        }
    }

    /// By how much each worker's round trip to some server exceeds the other workers'.
    fn worker_delays(&self) -> Vec<f64> {
        let mut delays = vec![0f64; self.job.workers.len()];
        for server in 0..self.job.servers.len() {
            let known = (0..delays.len())
                .filter_map(|worker| Some((worker, *self.job.round_trips.get(&(worker, server))?)));
            let (workers, times): (Vec<usize>, Vec<f64>) = known.unzip();
            for ((worker, time), usual) in workers.into_iter().zip(&times).zip(of_the_others(&times)) {
                delays[worker] = delays[worker].max(time - usual);
            }
        }
        delays.into_iter().map(|delay| if delay >= LEAST_DELAY_MS { delay } else { 0.0 }).collect()
    }

    fn examine_workers(&mut self) {
        let steps = self.steps;
        let mean = |series: &[f64]| steady_mean(series.iter().copied());
        let to_first = steps.excess(|step| step.to_first_push);
        let to_last = steps.excess(|step| step.to_last_push);
        let lateness = steps.lateness();
        let delays = self.worker_delays();
        let receiving: Vec<f64> = steps
            .workers
            .iter()
            .map(|steps| median(steps.iter().map(|step| step.receiving)).unwrap_or(0.0))
            .collect();
        // Whoever's reply left a narrow link last starts late, and the servers cannot see who that is.
        let unseen = steps.workers.iter().filter_map(|steps| median(steps.iter().map(|step| step.unseen)));
        let beyond_doubt = unseen.fold(self.threshold, f64::max);
        let bytes = self.report.servers.iter().map(|server| server.bytes as f64).sum();
        let readers = self.report.servers.iter().filter(|server| server.bytes > 0).count().max(1) as f64;

        for (worker, usual_receiving) in of_the_others(&receiving).into_iter().enumerate() {
            let name = self.job.worker_name(worker);
            let delay = delays[worker];
            let slower_by = (receiving[worker] - usual_receiving) / readers;
            let throttled = slower_by >= self.threshold / 2.0
                && is_throttled(bytes, receiving[worker] / readers, usual_receiving / readers);
            // To a server, a reply that is still crossing the link looks like the worker computing.
            let on_the_link =
                if steps.timed_by_workers { 0.0 } else { delay + if throttled { slower_by } else { 0.0 } };
            // A slow backward pass delays the later pushes more. So does a busy socket, but not the first.
            let first = mean(&to_first[worker]);
            let last = mean(&to_last[worker]);
            let in_backward = last > 1.25 * first && first - on_the_link >= 0.2 * last && !throttled;
            let excess: Vec<f64> = if in_backward { &to_last } else { &to_first }[worker]
                .iter()
                .map(|ms| ms - on_the_link)
                .collect();
            let slow_steps =
                persistent(&excess, beyond_doubt).filter(|_| steps.timed_by_workers || !throttled);
            let computing = slow_steps.map_or(0.0, |_| mean(&excess));
            if let Some(count) = slow_steps {
                self.blame_worker(&name, computing, count, excess.len());
            }
            if (delay > 0.0 || throttled) && persistent(&lateness[worker], self.threshold).is_some() {
                let cost = mean(&lateness[worker]) - computing;
                let evidence = match throttled && slower_by > steps.trips * delay {
                    true => format!(
                        "its pushes arrive at {}/s",
                        human_bytes(1000.0 * bytes * readers / receiving[worker])
                    ),
                    false => {
                        format!("its round trip is {} ms longer than the other workers'", human_ms(delay))
                    }
                };
                self.blame_link(name, cost, &evidence);
            }
        }
    }

    fn blame_worker(&mut self, name: &str, cost: f64, slow_steps: usize, steps: usize) {
        let effect =
            if self.job.is_async { "so it contributes fewer updates" } else { "and they wait for it" };
        let (when, advice) = match 4 * slow_steps < 3 * steps {
            true => (
                format!(" It is slow in {slow_steps} of {steps} steps."),
                "Look for what it does only now and then: logging, evaluation, saving, loading data.",
            ),
            false => (
                String::new(),
                "Check its share of the data, its input pipeline and what else runs on its host.",
            ),
        };
        let message = format!(
            "{name} computes {} ms a step longer than the other workers, {effect}.{when} {advice}",
            human_ms(cost)
        );
        self.add("slow_worker", Some(name.to_owned()), None, cost, message);
    }

    fn blame_link(&mut self, name: String, cost: f64, evidence: &str) {
        let message = format!(
            "The link to {name} costs {} ms a step: {evidence}. Check its interface and route, or move it nearer to the other nodes.",
            human_ms(cost)
        );
        self.add("slow_link", Some(name), None, cost, message);
    }

    /// Returns whether updates are slow.
    fn examine_updates(&mut self) -> bool {
        let Report { servers, keys, workers, .. } = self.report;
        let typical =
            |server: usize| median(self.steps.servers[server].iter().map(|step| step.update)).unwrap_or(0.0);
        let Some(worst) = (0..servers.len()).max_by(|&a, &b| typical(a).total_cmp(&typical(b))) else {
            return false;
        };
        let server = &servers[worst];
        let spent = servers[worst].update_ms;
        // Without rounds, a server also updates for some workers while others compute.
        let cost = spent.min(self.report.step_ms - self.report.split.compute_ms);
        let updates = if self.job.is_async { workers.len() as f64 } else { 1.0 };
        let fair_ms = updates * (server.bytes as f64 + server.keys as f64 * REQUEST_BYTES) / SLOW_RATE;
        if typical(worst) < fair_ms.max(self.threshold) {
            return false;
        }
        let costliest = keys
            .iter()
            .filter(|key| key.servers.contains(&server.node))
            .max_by(|a, b| a.update_ms.total_cmp(&b.update_ms));
        let key = costliest.filter(|key| updates * key.update_ms >= spent / 2.0).map(|key| key.key.clone());
        let mostly = key.as_ref().map_or(String::new(), |key| format!(", mostly of key {key:?}"));
        let message = format!(
            "{} spends {} ms a step on updates{mostly}, for only {}. Use a built-in optimizer, or make the updater cheaper.",
            server.node,
            human_ms(spent),
            human_bytes(server.bytes as f64)
        );
        self.add("slow_update", Some(server.node.clone()), key, cost, message);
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

        for (server, row) in rows.iter().enumerate().filter(|(_, row)| row.bytes > 0 && rows.len() > 1) {
            let others =
                (0..rows.len()).filter(|&other| other != server).map(|other| busy[other]).fold(0.0, f64::max);
            let lag = busy[server] - others;
            let delay = round_trip(server).map_or(0.0, |ms| ms - nearest);
            let share = row.bytes as f64 / total;
            if delay >= LEAST_DELAY_MS && lag > 0.0 && self.steps.trips * delay >= lag / 2.0 {
                let evidence =
                    format!("its round trip is {} ms longer than the nearest server's", human_ms(delay));
                self.blame_link(row.node.clone(), lag.max(self.steps.trips * delay), &evidence);
            } else if share >= HOT * self.job.fair_share(server) && lag > 0.0 {
                let usual: f64 = (0..rows.len()).map(|other| busy[other] * self.job.fair_share(other)).sum();
                self.blame_placement(server, share, busy[server] - usual);
            } else if !slow_updates
                && others > 0.0
                && is_throttled(workers * row.bytes as f64, busy[server], 1.5 * others)
            {
                let evidence = format!(
                    "it moves {}/s, and finishes long after the other servers",
                    human_bytes(2000.0 * workers * row.bytes as f64 / busy[server])
                );
                self.blame_link(row.node.clone(), lag, &evidence);
            }
        }
    }

    fn blame_placement(&mut self, server: usize, share: f64, cost: f64) {
        let row = &self.report.servers[server];
        let largest = self.report.keys.iter().find(|key| key.servers == [row.node.as_str()]);
        let key = largest.filter(|key| key.bytes >= row.bytes / 2).map(|key| key.key.clone());
        let mostly = key.as_ref().map_or(String::new(), |key| format!(", mostly key {key:?}"));
        let message = format!(
            "{} gets {:.0}% of the bytes{mostly}. An even spread would save about {} ms a step. Lower MXNET_KVSTORE_BIGARRAY_BOUND so that large keys are split.",
            row.node,
            100.0 * share,
            human_ms(cost)
        );
        self.add("hot_server", Some(row.node.clone()), key, cost, message);
    }

    fn examine_keys(&mut self) {
        let keys = &self.report.keys;
        let small: Vec<f64> =
            keys.iter().filter(|key| key.bytes < SMALL_KEY_BYTES).map(|key| key.bytes as f64).collect();
        let overhead = small.len() as f64 * REQUEST_BYTES;
        let bytes = keys.iter().map(|key| key.bytes as f64).sum::<f64>();
        let exchanges = self
            .steps
            .workers
            .iter()
            .filter_map(|steps| median(steps.iter().map(|step| step.period - step.to_first_push)));
        let exchange = exchanges.fold(f64::MAX, f64::min);
        let explained: f64 = self
            .findings
            .iter()
            .filter(|finding| finding.kind != "slow_worker")
            .map(|finding| finding.ms_per_step)
            .sum();
        let cost = (exchange - explained) * overhead / (overhead + bytes);
        if small.len() >= MANY_KEYS && overhead >= bytes && cost >= 2.0 * self.threshold {
            let message = format!(
                "{} keys of {} or so each make a request of their own, which costs about {} ms a step. Pack small tensors into a few large keys.",
                small.len(),
                human_bytes(median(small.iter().copied()).unwrap_or(0.0)),
                human_ms(cost)
            );
            self.add("small_keys", None, None, cost, message);
        }
    }
}

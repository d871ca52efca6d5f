//! A `snapshot` as Prometheus's metrics, which `alerts.yml` has rules for. Their number is bounded however large the
//! job is. A job that has ended has none but the dashboard's own, so its graphs and its alerts end with it.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::snapshot::Snapshot;
use crate::analysis::{Performance, Split};
use crate::base::{Error, Result};
use crate::node::observer::{JobStatus, ResilienceStatus};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0";
/// The most series of one metric. Those with the largest values are kept.
const MAX_SERIES: usize = 32;
/// The most characters of a label's value, which may be a user's text.
const MAX_LABEL: usize = 128;

struct Metrics(Registry);

pub fn encode(snapshot: &Snapshot) -> Result<String> {
    let mut metrics = Metrics(Registry::with_prefix("kvscope"));
    metrics.flag("job_running", "Whether the dashboard sees a running job", snapshot.current().is_some());
    if let Some(status) = snapshot.current() {
        metrics.gauge("status_age_seconds", "How old these figures are", snapshot.age().as_secs_f64());
        metrics.nodes(status);
        status.performance.iter().for_each(|performance| metrics.performance(performance));
        status.resilience.iter().for_each(|resilience| metrics.resilience(resilience));
    }
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &metrics.0).map_err(Error::new)?;
    Ok(text)
}

impl Metrics {
    fn performance(&mut self, job: &Performance) {
        self.counter("steps", "Steps that the job has completed", job.steps);
        if job.steps > 0 {
            self.gauge("idle_seconds", "Time since the last step ended", job.idle_ms / 1e3);
        }
        self.gauge("findings", "Current findings", job.findings.len() as f64);
        let costs = job.findings.iter().map(|finding| {
            ([finding.kind, finding.node.as_deref().unwrap_or_default()], finding.ms_per_step / 1e3)
        });
        self.family("finding_seconds", "What a finding costs per step", ["kind", "node"], costs);
        if job.recent_steps == 0 {
            return;
        }
        self.gauge("step_seconds", "Mean length of the recent steps", job.step_ms / 1e3);
        self.gauge("step_median_seconds", "Median length of the recent steps", job.median_step_ms / 1e3);
        self.gauge("step_p99_seconds", "99th percentile of the recent steps", job.p99_step_ms / 1e3);
        let parts = Split::NAMES.into_iter().zip(job.split.parts());
        let parts = parts.map(|(part, (_, ms))| ([part], ms / 1e3));
        self.family("step_part_seconds", "Parts of the mean step", ["part"], parts);
        let phases = job.phases.iter().map(|time| ([&*time.phase], time.ms / 1e3));
        self.family("phase_seconds", "Parts of the mean step's compute", ["phase"], phases);
        let workers = job.workers.iter().map(|worker| ([&*worker.node], worker.own_ms / 1e3));
        self.family(
            "worker_own_seconds",
            "Time per step in which a worker waits for nobody",
            ["node"],
            workers,
        );
        let servers = job.servers.iter().map(|server| ([&*server.node], server.busy_ms / 1e3));
        self.family("server_busy_seconds", "Time per step of a server's work", ["node"], servers);
    }

    fn nodes(&mut self, status: &JobStatus) {
        // A recorded job has no nodes to ask.
        if status.nodes.is_empty() {
            return;
        }
        let of_role = |role| status.nodes.iter().filter(move |node| node.node.starts_with(role));
        let counts = ["server", "worker"].map(|role| ([role], of_role(role).count() as f64));
        self.family("nodes", "Members of the job", ["role"], counts);
        let silent = status.nodes.iter().filter(|node| node.error.is_some()).count();
        self.gauge("unreachable_nodes", "Members that did not answer the dashboard", silent as f64);
        let servers = || of_role("server").filter_map(|node| Some((&*node.node, node.activity.as_ref()?)));
        let rounds: usize = servers().map(|(_, activity)| activity.open_rounds.len()).sum();
        self.gauge("open_rounds", "Rounds that some workers have pushed in, and not yet all", rounds as f64);
        let sizes = servers().map(|(node, held)| ([node], held.bytes as f64 + held.table_bytes as f64));
        self.family("server_bytes", "Size of a server's values and tables", ["node"], sizes);
        let rows = status.tables.iter().map(|table| ([&*table.table], table.rows as f64));
        self.family("table_rows", "Rows of a growing table", ["table"], rows);
        let sizes = status.tables.iter().map(|table| ([&*table.table], table.bytes as f64));
        self.family("table_bytes", "Memory of a growing table", ["table"], sizes);
    }

    fn resilience(&mut self, job: &ResilienceStatus) {
        let events = job.events.last().map_or(0, |event| event.number);
        self.counter("recovery_events", "Losses, admissions and steps of recoveries", events);
        let short = job.short_shards().count() as f64;
        self.gauge("under_replicated_shards", "Shards with fewer copies than they should have", short);
        self.flag("below_min_workers", "Whether the job waits for more workers", job.below_minimum);
    }

    fn counter(&mut self, name: &str, help: &str, count: u64) {
        self.0.register(name, help, ConstCounter::new(count));
    }

    fn gauge(&mut self, name: &str, help: &str, value: f64) {
        self.0.register(name, help, ConstGauge::new(value));
    }

    fn flag(&mut self, name: &str, help: &str, is_set: bool) {
        self.gauge(name, help, is_set.into());
    }

    /// Series whose labels are the same are added up.
    fn family<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        labels: [&'static str; N],
        series: impl IntoIterator<Item = ([&'a str; N], f64)>,
    ) {
        let mut series = Vec::from_iter(series);
        series.sort_by(|a, b| b.1.total_cmp(&a.1));
        let family = Family::<Vec<(&str, String)>, Gauge<f64, AtomicU64>>::default();
        for (texts, value) in series.into_iter().take(MAX_SERIES) {
            let texts = texts.map(|text| text.chars().take(MAX_LABEL).collect());
            family.get_or_create(&labels.into_iter().zip(texts).collect()).inc_by(value);
        }
        self.0.register(name, help, family);
    }
}

//! `kvscope dashboard`: a live page and Prometheus's metrics for one job. `docs/dashboard.md` describes both.
//!
//! One thread follows the job's `source`, which is its scheduler or the files of a `recorded` job, and keeps the latest
//! `snapshot`. Another serves `http`, and makes each `page` and `metrics` from that. So the number of viewers makes no
//! difference to the job, and a job that hangs does not hang its dashboard.

pub mod http;
mod metrics;
mod page;
mod recorded;
mod snapshot;
mod source;

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;

use self::http::{Answer, Guard, Response, Route, Server, Status};
use self::page::Content;
use self::snapshot::Snapshot;
pub use self::source::Source;
use crate::base::settings::Environment;
use crate::base::{Context, Error, Result, ensure, error, host_name};

/// Prometheus's alert rules for the metrics, as YAML.
pub const ALERT_RULES: &str = include_str!("alerts.yml");

/// A dashboard that has its port, and does not yet serve.
pub struct Dashboard {
    source: Source,
    server: Server,
}

impl Dashboard {
    /// Listens at `HOST:PORT`. `host_names` are further names by which clients may reach it.
    pub fn bind(source: Source, listen: &str, mut host_names: Vec<String>) -> Result<Self> {
        source.check()?;
        let failure = || format!("cannot listen at {listen}");
        let mut addresses = listen.to_socket_addrs().context(failure)?;
        let address = addresses.next().ok_or_else(|| error!("{}: it has no address", failure()))?;
        let is_loopback = address.ip().to_canonical().is_loopback();
        let env =
            if let Source::Scheduler(job) = &source { job.environment() } else { Environment::default() };
        let token = token(&env, is_loopback).context(failure)?;
        host_names.extend(listen.rsplit_once(':').map(|(host, _)| host.to_owned()));
        host_names.extend(Some(host_name()).filter(|name| !is_loopback && !name.is_empty()));
        let server = Server::bind(address, Guard { is_loopback, host_names, token }).context(failure)?;
        Ok(Self { source, server })
    }

    /// Where it listens.
    pub fn address(&self) -> Result<SocketAddr> {
        self.server.address()
    }

    /// Looks at the job every `interval`, and serves until `stop` is set. `announce` is told when the job comes or goes.
    pub fn run(self, interval: Duration, stop: &AtomicBool, announce: fn(&str)) -> Result<()> {
        let Self { source, server } = self;
        let latest = Arc::new(Mutex::new(Snapshot::new(interval)));
        let shared = Arc::downgrade(&latest);
        let mut follower = source.follower();
        // Nobody joins it, because it may be waiting for a node that does not answer.
        let follow = move || {
            while let Some(latest) = shared.upgrade() {
                let observation = follower.observe(interval);
                let news = latest.lock().update(observation);
                news.as_deref().map(announce);
            }
        };
        std::thread::Builder::new().spawn(follow).context(|| "cannot start a thread")?;
        server.run(|route| answer(route, &source, &latest.lock()), stop)
    }
}

/// What a client must give. HTTP carries it in the clear, so it is never the key to a job's encryption.
fn token(env: &Environment, is_loopback: bool) -> Result<Option<Vec<u8>>> {
    let own = env.text("KVSCOPE_DASHBOARD_TOKEN");
    if own.is_some() || is_loopback {
        return Ok(own.map(String::into_bytes));
    }
    ensure!(
        !env.flag("KVSCOPE_TLS")?,
        "it is not on loopback, and clients would send the token of a job with KVSCOPE_TLS in the clear; \
         set KVSCOPE_DASHBOARD_TOKEN"
    );
    let of_job = env.token().ok_or_else(|| {
        error!("it is not on loopback, so it needs a token; set KVSCOPE_DASHBOARD_TOKEN, or the job's KVSCOPE_TOKEN")
    })?;
    Ok(Some(of_job.bytes().to_vec()))
}

fn answer(route: Route, source: &Source, snapshot: &Snapshot) -> Answer {
    let html = |text| Response::text("text/html", text);
    let response = match route {
        Route::Page => Content::new(snapshot).whole_page(source).map(html),
        Route::Content => Content::new(snapshot).fragment().map(html),
        Route::Script => Ok(Response::text("text/javascript", page::SCRIPT.to_owned())),
        Route::Metrics => metrics::encode(snapshot).map(|text| Response::text(metrics::CONTENT_TYPE, text)),
        Route::Timeline(request) => {
            let source = source.clone();
            let capture = move |stop: &_| source.timeline(&request, stop).unwrap_or_else(unavailable);
            return Answer::Capture(Box::new(capture));
        }
    };
    Answer::Now(response.unwrap_or_else(unavailable))
}

fn unavailable(cause: Error) -> Response {
    Response::error(Status::Unavailable, cause)
}

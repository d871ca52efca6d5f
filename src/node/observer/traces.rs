//! Fetches the nodes' traces over the wire, into a temporary directory.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tempfile::TempDir;

use super::client::{NodeClient, PATIENCE};
use super::hang::{self, NodeWatch};
use super::job::{Observer, join};
use super::targets::{Target, Targets};
use crate::base::{Context, Error, Result, WriteSignalGuard, ensure};
use crate::net::Transport;
use crate::protocol::{Address, Inquiry, Registration};
use crate::trace::binary::CaptureFormat;

/// How often a capture is read while it runs, so that little is lost if the job ends first.
const READ_PERIOD: Duration = Duration::from_millis(100);

/// The traces that some nodes had. The files last as long as this does.
pub struct Gathered {
    /// One for each node that had a trace.
    pub files: Vec<PathBuf>,
    /// What went wrong with each node whose trace is missing or ends early.
    pub problems: Vec<Error>,
    directory: TempDir,
}

impl Gathered {
    /// Leaves the files on the disk, and returns their directory.
    pub fn keep(self) -> PathBuf {
        self.directory.keep()
    }
}

/// One node's trace, as far as it has arrived. The file is complete after each fetch.
struct Download {
    client: NodeClient,
    path: PathBuf,
    file: Option<File>,
    body_len: u64,
}

impl Download {
    /// Starts a binary capture, or a JSON one on a node that is too old for that.
    fn start_capture(&mut self) -> Result<()> {
        match self.client.try_ask(Inquiry::StartCapture(CaptureFormat::Binary))? {
            Ok(_) => drop(self.path.set_extension(CaptureFormat::Binary.extension())),
            Err(_) => drop(self.client.ask(Inquiry::StartCapture(CaptureFormat::Json))?),
        }
        Ok(())
    }

    fn fetch(&mut self) -> Result<()> {
        loop {
            let reply = self.client.ask(Inquiry::Read(self.body_len))?;
            let ending = reply.ending;
            let text = [&reply.body[..], ending.as_deref().unwrap_or_default()].concat();
            if text.is_empty() {
                return Ok(());
            }
            self.store(&text).context(|| format!("cannot write {}", self.path.display()))?;
            self.body_len += reply.body.len() as u64;
            if ending.is_some() {
                return Ok(());
            }
        }
    }

    fn store(&mut self, text: &[u8]) -> std::io::Result<()> {
        let _signals = WriteSignalGuard::new();
        let file = self.file.take().map_or_else(|| File::create(&self.path), Ok)?;
        let file = self.file.insert(file);
        file.write_all_at(text, self.body_len).and_then(|()| file.set_len(self.body_len + text.len() as u64))
    }
}

/// Has `work` download from each kvscope node, into a directory beside `output`. While that goes on, `newcomers` is
/// asked for more nodes until it returns nothing.
fn gather(
    nodes: Vec<Target>,
    mut newcomers: impl FnMut() -> Option<Vec<Target>>,
    transport: &Transport,
    output: &Path,
    work: impl Fn(&str, &mut Download) -> Result<()> + Sync,
) -> Result<Gathered> {
    let beside = std::path::absolute(output)
        .ok()
        .and_then(|output| Some(output.parent()?.to_owned()))
        .unwrap_or_default();
    let directory =
        std::fs::create_dir_all(&beside).and_then(|()| TempDir::with_prefix_in(".kvscope-", &beside));
    let directory = directory.context(|| format!("cannot write {}", output.display()))?;
    let path =
        |at: usize, format: CaptureFormat| directory.path().join(format!("{at}.{}", format.extension()));
    let fetch = |at: usize, Target { name, address, is_gone }: Target| {
        let download = |client| {
            work(
                &name,
                &mut Download { client, path: path(at, CaptureFormat::Json), file: None, body_len: 0 },
            )
        };
        NodeClient::open_until(&address, transport, PATIENCE, is_gone)
            .and_then(|client| client.map_or(Ok(()), download))
            .context(|| format!("{name} at {address}"))
    };
    let outcomes: Vec<Result<()>> = std::thread::scope(|scope| {
        let mut threads = Vec::new();
        let mut next = Some(nodes);
        while let Some(nodes) = next {
            let numbered = (threads.len()..).zip(nodes);
            threads.extend(numbered.map(|(at, node)| scope.spawn(move || fetch(at, node))));
            next = threads.iter().any(|thread| !thread.is_finished()).then(&mut newcomers).flatten();
        }
        threads.into_iter().map(join).collect()
    });
    let files = (0..outcomes.len())
        .flat_map(|at| [CaptureFormat::Json, CaptureFormat::Binary].map(|format| path(at, format)))
        .filter(|path| path.exists())
        .collect();
    Ok(Gathered { files, problems: outcomes.into_iter().filter_map(Result::err).collect(), directory })
}

/// Fetches the captures that these nodes' own programs have made.
pub fn collect(nodes: Vec<(String, Address)>, transport: &Transport, output: &Path) -> Result<Gathered> {
    gather(
        nodes.into_iter().map(Target::from).collect(),
        || None,
        transport,
        output,
        |_, download| download.client.ask(Inquiry::Attach).and_then(|_| download.fetch()),
    )
}

impl Observer {
    /// Records every node for `duration`, or until `stop` is set or the job ends. The files are put
    /// beside `output`. If the job hangs, one more says who waits for whom.
    pub fn capture(&mut self, duration: Duration, stop: &AtomicBool, output: &Path) -> Result<Gathered> {
        let (status, nodes) = self.survey()?;
        ensure!(
            status.unregistered == 0,
            "the job has not begun: it is waiting for {} more nodes",
            status.unregistered
        );
        let mut members = Targets::new(self.address.clone());
        let ours = nodes.into_iter().filter(|node| !node.stock);
        let ours: Vec<Target> = match &status.view {
            Some(view) => members.follow(view),
            None => ours.map(|Registration { node, address, .. }| (node, address).into()).collect(),
        };
        let names: Vec<String> = ours.iter().map(|node| node.name.clone()).collect();
        let transport = self.transport.clone();
        // Each of the first nodes records for the whole duration, and a newcomer for what is left of it.
        let began = Instant::now();
        let remaining = Mutex::new(duration);
        let newcomers = || {
            status.view.as_ref()?;
            std::thread::sleep(READ_PERIOD);
            let mut newcomers = self.glance().map(|view| members.follow(&view)).unwrap_or_default();
            let left = duration.saturating_sub(began.elapsed());
            *remaining.lock() = left;
            newcomers.retain(|_| !left.is_zero() && !stop.load(Ordering::Relaxed));
            Some(newcomers)
        };
        let watches = Mutex::new(Vec::new());
        let mut gathered = gather(ours, newcomers, &transport, output, |node, download| {
            let duration = *remaining.lock();
            let watch = NodeWatch::start(node, &mut download.client)?;
            download.start_capture()?;
            let started = Instant::now();
            while started.elapsed() < duration && !stop.load(Ordering::Relaxed) {
                download.fetch()?;
                std::thread::sleep(READ_PERIOD.min(duration.saturating_sub(started.elapsed())));
            }
            download.client.ask(Inquiry::StopCapture).and_then(|_| download.fetch())?;
            // The trace is whole, even if the job ends now.
            if let Ok(watch) = watch.finish(&mut download.client, stop) {
                watches.lock().push(watch);
            }
            Ok(())
        })?;
        if let Some(hang) = hang::diagnose(&names, &watches.into_inner()).filter(|_| !members.has_changed()) {
            let path = gathered.directory.path().join("observer.json");
            match hang::write_trace(hang, &path) {
                Ok(()) => gathered.files.push(path),
                Err(problem) => gathered.problems.push(problem),
            }
        }
        Ok(gathered)
    }
}

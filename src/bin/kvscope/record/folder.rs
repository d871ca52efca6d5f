//! The folder of one run of `record` on one host. Hosts that share a file system each have their own, side by
//! side in the output folder.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use kvscope::internal::{RECORDING_PREFIX, host_name};
use kvscope::{Error, Result};
use serde_json::json;

/// The part of a folder's name that tells a host's runs apart.
const RANDOM_LETTERS: usize = 6;

/// A file that holds the name under which its folder was made. A folder that was renamed or copied is the user's.
const MARKER: &str = ".name";

pub struct RecordingFolder {
    path: PathBuf,
    /// The start of its name, which this host's other runs share.
    prefix: String,
    created: SystemTime,
    /// Held while the job runs, so that another run on this host does not take it for an earlier one.
    _lock: File,
}

impl RecordingFolder {
    pub fn create(output: &Path) -> Result<Self> {
        let prefix = format!("{RECORDING_PREFIX}{}-", host_name().replace('/', "_"));
        let create = || {
            fs::create_dir_all(output)?;
            let letters: String =
                std::iter::repeat_with(fastrand::alphanumeric).take(RANDOM_LETTERS).collect();
            let path = output.canonicalize()?.join(format!("{prefix}{letters}"));
            fs::create_dir(&path)?;
            fs::write(path.join(MARKER), format!("{prefix}{letters}"))?;
            let lock = File::open(&path)?;
            // Some network file systems have no locks.
            lock.try_lock().ok();
            Ok(Self { path, prefix: prefix.clone(), created: lock.metadata()?.modified()?, _lock: lock })
        };
        create().map_err(|cause: std::io::Error| {
            Error::new(format!("cannot write to {}: {cause}", output.display()))
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_empty(&self) -> bool {
        entries(&self.path).all(|path| path.ends_with(MARKER))
    }

    /// Leaves a trace with no events, which gives a report the finding `failure`.
    pub fn note_failure(&self, error: &str) -> Result<()> {
        let unix_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let description =
            json!({"version": 1, "node": "job", "failure": {"error": error, "unix_ms": unix_ms}});
        let trace = json!({"traceEvents": [], "kvscope": description});
        fs::write(self.path.join("job.json"), trace.to_string()).map_err(Error::new)
    }

    /// The folders of this host's runs that had ended before this one began.
    pub fn earlier_recordings(&self) -> Vec<PathBuf> {
        let is_ours = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name.strip_prefix(&self.prefix).is_some_and(|letters| letters.len() == RANDOM_LETTERS)
                && fs::read_to_string(path.join(MARKER)).is_ok_and(|made_as| made_as == name)
        };
        let is_older = |path: PathBuf| {
            path.metadata().and_then(|file| file.modified()).is_ok_and(|time| time < self.created)
        };
        let has_ended = |path: &PathBuf| {
            let is_locked = |folder: File| matches!(folder.try_lock(), Err(fs::TryLockError::WouldBlock));
            !File::open(path).is_ok_and(is_locked) && entries(path).chain([path.clone()]).all(is_older)
        };
        self.path.parent().into_iter().flat_map(entries).filter(is_ours).filter(has_ended).collect()
    }
}

impl Drop for RecordingFolder {
    fn drop(&mut self) {
        if self.is_empty() {
            fs::remove_dir_all(&self.path).ok();
        }
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

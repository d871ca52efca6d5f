//! Gets the recorder into every Python process that a command starts. The command carries the recorder's source,
//! so the job's interpreter needs nothing of kvscope.

use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

use kvscope::{Error, Result};
use tempfile::TempDir;

use crate::console::warn;

macro_rules! source {
    ($name:literal) => {
        include_str!(concat!("../../../../python/kvscope/_watch/", $name))
    };
}

/// Each file's place on the module path, and its text.
const MODULES: [(&str, &str); 8] = [
    ("sitecustomize.py", source!("startup.py")),
    ("_kvscope_watch/__init__.py", source!("__init__.py")),
    ("_kvscope_watch/collectives.py", source!("collectives.py")),
    ("_kvscope_watch/gpu_clock.py", source!("gpu_clock.py")),
    ("_kvscope_watch/patching.py", source!("patching.py")),
    ("_kvscope_watch/phases.py", source!("phases.py")),
    ("_kvscope_watch/trace_file.py", source!("trace_file.py")),
    ("_kvscope_watch/watcher.py", source!("watcher.py")),
];

/// A folder of modules, which lasts as long as this does.
pub struct Injection(TempDir);

impl Injection {
    pub fn create() -> Result<Self> {
        let create = || {
            let folder = TempDir::with_prefix("kvscope-record-")?;
            fs::create_dir(folder.path().join("_kvscope_watch"))?;
            MODULES.iter().try_for_each(|(name, text)| fs::write(folder.path().join(name), text))?;
            Ok(Self(folder))
        };
        create().map_err(|cause: io::Error| {
            Error::new(format!("cannot write to {}: {cause}", env::temp_dir().display()))
        })
    }

    /// Has the command's processes record into `traces`. So do the nodes of a kvscope store, if it has one.
    pub fn apply(&self, command: &mut Command, traces: &Path) -> Result<()> {
        let inherited = env::var_os("PYTHONPATH").filter(|path| !path.is_empty());
        let ours = std::path::absolute(self.0.path()).map_err(Error::new)?;
        let path = env::join_paths([ours].into_iter().chain(inherited.iter().flat_map(env::split_paths)))
            .map_err(|_| Error::new("TMPDIR has a colon in it, so it cannot be put on PYTHONPATH"))?;
        if env::var_os("KVSCOPE_CAPTURE_BINARY").is_some_and(|folder| !folder.is_empty()) {
            warn("KVSCOPE_CAPTURE_BINARY is ignored, because the store's captures go with the recording");
        }
        command
            .env("PYTHONPATH", path)
            .env("KVSCOPE_RECORD_DIR", traces)
            .env("KVSCOPE_CAPTURE_BINARY", traces);
        Ok(())
    }
}

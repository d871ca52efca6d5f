//! A checkpoint that is still being written. It has no name, so a killed process leaves nothing behind.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, OFlags, linkat};
use tempfile::{Builder, TempPath};

use crate::base::{Error, Result, ensure, temporary_beside};

/// The absolute path, with its links followed if the file exists. A save and a load must agree on it, because the
/// directory of the tables' rows lies beside it.
pub fn resolve(path: &Path) -> Result<PathBuf> {
    path.canonicalize().or_else(|_| std::path::absolute(path)).map_err(Error::new)
}

/// The absolute path of the file that a save to `path` replaces. Its directory is made if need be.
pub fn destination(path: &Path) -> Result<PathBuf> {
    let path = resolve(path)?;
    ensure!(path.metadata().ok().is_none_or(|file| file.is_file()), "it is not a regular file");
    path.parent().map_or(Ok(()), std::fs::create_dir_all).map_err(Error::new)?;
    Ok(path)
}

pub struct AtomicFile<'a> {
    pub file: File,
    path: &'a Path,
    /// Its hidden name, on a file system that has no nameless files.
    name: Option<TempPath>,
}

impl<'a> AtomicFile<'a> {
    /// An empty file that is to replace the absolute `path`, with the same permissions.
    pub fn new(path: &'a Path) -> io::Result<Self> {
        let nameless = File::options()
            .read(true)
            .write(true)
            .custom_flags(OFlags::TMPFILE.bits() as i32)
            .open(directory_of(path));
        let (file, name) = match nameless {
            Ok(file) if handle_of(&file).exists() => (file, None),
            _ => {
                let (file, name) = temporary_beside(path)?.into_parts();
                (file, Some(name))
            }
        };
        if let Ok(old) = path.metadata() {
            // Some file systems have no permissions to set.
            file.set_permissions(old.permissions()).ok();
        }
        Ok(Self { file, path, name })
    }

    /// Puts it in its place, and waits until that is on disk.
    pub fn publish(self) -> io::Result<()> {
        let directory = directory_of(self.path);
        let name = match self.name {
            Some(name) => name,
            None => Builder::new()
                .prefix(".kvscope-")
                .make_in(directory, |name| link(&self.file, name))?
                .into_temp_path(),
        };
        name.persist(self.path)?;
        File::open(directory)?.sync_all()
    }
}

fn directory_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn handle_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn link(file: &File, name: &Path) -> io::Result<()> {
    Ok(linkat(CWD, handle_of(file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
}

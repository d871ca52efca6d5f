//! Writes an output file, for `merge` and the report's page, so that a failure leaves the old one whole.

use std::fs::File;
use std::io;
use std::io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem, ResourceBusy};
use std::path::Path;

use crate::base::{Error, Result, WriteSignalGuard, temporary_beside};

/// Has `write` fill a new file, which replaces the one at `path` only once it is safely on the disk.
///
/// What cannot be replaced is written in place: a pipe, a device, a link to nothing, a file that is a
/// mount point, or one in a directory that we may not write to.
pub fn replace_file(path: &Path, write: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    let _signals = WriteSignalGuard::new();
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let is_special = target.symlink_metadata().is_ok_and(|old| !old.is_file());
    let is_forbidden =
        |cause: &io::Error| matches!(cause.kind(), PermissionDenied | ReadOnlyFilesystem | ResourceBusy);
    let mut replacement = match (!is_special).then(|| temporary_beside(&target)) {
        Some(Ok(replacement)) => replacement,
        Some(Err(cause)) if !is_forbidden(&cause) => return Err(Error::new(cause)),
        _ => return write(&mut File::create(path).map_err(Error::new)?),
    };
    if let Ok(old) = target.metadata() {
        // Some file systems have no permissions to set.
        replacement.as_file().set_permissions(old.permissions()).ok();
    }
    write(replacement.as_file_mut())?;
    // A network file system may not report a full disk before this.
    replacement.as_file().sync_data().map_err(Error::new)?;
    match replacement.persist(&target) {
        Ok(_) => Ok(()),
        Err(failure) if is_forbidden(&failure.error) => {
            std::fs::copy(failure.file.path(), &target).map(drop).map_err(Error::new)
        }
        Err(failure) => Err(Error::new(failure.error)),
    }
}

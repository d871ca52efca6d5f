//! Replacing a file all at once.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::{Builder, NamedTempFile};

/// A hidden file beside `path`. It takes that name when it is persisted, and vanishes otherwise.
pub fn temporary_beside(path: &Path) -> io::Result<NamedTempFile> {
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    Builder::new().prefix(".kvscope-").permissions(Permissions::from_mode(0o666)).tempfile_in(directory)
}

//! Where a trace file goes: inside the output directory, and not over an earlier job's.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use crate::base::{Context, Result, ensure, error};

/// The path for `name`, with `prefix` before its last part. Symbolic links are followed, and the
/// result must lie under `directory`.
pub fn confine(directory: &Path, name: &str, prefix: &str) -> Result<PathBuf> {
    let root = resolve(&Path::new(".").join(directory))?;
    let base = Path::new(name).file_name().filter(|_| !name.ends_with('/'));
    let base = base.ok_or_else(|| error!("the profiler's filename {name:?} does not name a file"))?;
    let path = resolve(&root.join(name).with_file_name(format!("{prefix}{}", base.display())))?;
    ensure!(
        path.starts_with(&root),
        "the profiler's filename {name:?} is outside this server's output directory, {}; \
         set KVSCOPE_PROFILE_DIR on the server to write elsewhere",
        root.display()
    );
    Ok(path)
}

/// Has `write` make the first of `stem.json`, `stem.2.json`, `stem.3.json` and so on that `directory` does not
/// have, whatever the extension. An empty file holds the name meanwhile, against a job that runs at the same time.
pub fn write_unused<T>(
    directory: &Path,
    stem: &str,
    extension: &str,
    write: impl FnOnce(&Path) -> Result<T>,
) -> Result<T> {
    // If anything here fails, so does `write`, which says why.
    std::fs::create_dir_all(directory).ok();
    let mut path = directory.join(format!("{stem}.{extension}"));
    for number in 2u64.. {
        match File::create_new(&path) {
            Ok(_) => return write(&path).inspect_err(|_| drop(std::fs::remove_file(&path))),
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
            Err(_) => break,
        }
        path.set_file_name(format!("{stem}.{number}.{extension}"));
    }
    write(&path)
}

/// An absolute path with no link or `..` in it. The last parts need not exist.
pub fn resolve(path: &Path) -> Result<PathBuf> {
    let failed = || format!("cannot resolve the path {}", path.display());
    let mut resolved = PathBuf::new();
    for part in std::path::absolute(path).context(failed)?.components() {
        match part {
            Component::ParentDir => drop(resolved.pop()),
            part => resolved.push(part),
        }
        if resolved.is_symlink() {
            resolved = resolved.canonicalize().context(failed)?;
        }
    }
    Ok(resolved)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn names_stay_under_the_directory() {
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().canonicalize().unwrap();
        let root = top.join("out");
        std::fs::create_dir(&root).unwrap();
        std::fs::write(top.join("secret"), "").unwrap();
        symlink(&top, root.join("door")).unwrap();
        symlink(top.join("secret"), root.join("r_link.json")).unwrap();
        symlink(top.join("missing"), root.join("r_dangling.json")).unwrap();

        let confined = |name: &str| confine(&root, name, "r_");
        assert_eq!(confined("sub/p.json"), Ok(root.join("sub/r_p.json")));
        assert_eq!(confined(root.join("a/../p.json").to_str().unwrap()), Ok(root.join("r_p.json")));
        for name in ["../p.json", "/p.json", "new/../../p.json", "door/p.json", "link.json"] {
            assert!(confined(name).unwrap_err().to_string().contains("KVSCOPE_PROFILE_DIR"), "{name}");
        }
        for name in ["dangling.json", "sub/", ".."] {
            assert!(confined(name).is_err(), "{name}");
        }
    }
}

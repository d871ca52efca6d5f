//! Keeps a file name that came over the network inside the output directory.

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

/// The first of `stem.json`, `stem.2.json`, `stem.3.json` and so on that `directory` does not have.
pub fn first_unused(directory: &Path, stem: &str) -> PathBuf {
    let numbered = |number: u64| {
        directory.join(if number == 1 { format!("{stem}.json") } else { format!("{stem}.{number}.json") })
    };
    (1..).map(numbered).find(|path| path.symlink_metadata().is_err()).unwrap_or_default()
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

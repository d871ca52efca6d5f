//! Backends in libraries of their own, which are loaded when a store of their name is first created.

use std::ffi::c_void;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use parking_lot::ReentrantMutex;

use super::backend::{KVScopeBackend, register};
use super::pointer::{self, c_string};
use super::process::runtime;
use crate::base::{Context, Result, bail, ensure};

/// The directory of the library, or the program, that this code is in.
fn own_directory() -> Option<PathBuf> {
    // SAFETY: all zeros is a valid `Dl_info`, and `dladdr` fills it or leaves its name null.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(own_directory as *const c_void, &mut info);
        pointer::bytes(info.dli_fname, "dli_fname").ok()?
    };
    // A relative name may mean another directory by now, such as one that strangers can write to.
    Some(
        Path::new(std::ffi::OsStr::from_bytes(name))
            .parent()
            .filter(|parent| parent.is_absolute())?
            .to_owned(),
    )
}

/// Registers the plugin for a store type that is not yet known, if there is one.
pub fn load(name: &str) -> Result<()> {
    static LOADING: ReentrantMutex<()> = ReentrantMutex::new(());
    let _turn = LOADING.lock();
    if !runtime().backends.is_free(name) {
        return Ok(());
    }
    let listed = runtime().environment().text("KVSCOPE_PLUGIN_PATH").unwrap_or_default();
    let directories = std::env::split_paths(&listed)
        .filter(|directory| !directory.as_os_str().is_empty())
        .chain(own_directory());
    let file = format!("libkvscope_{}.so", name.to_ascii_lowercase());
    let found = directories.map(|directory| directory.join(&file)).find(|path| path.exists());
    found.map_or(Ok(()), |path| {
        open(name, &path).context(|| format!("cannot load the plugin {}", path.display()))
    })
}

fn open(name: &str, path: &Path) -> Result<()> {
    // SAFETY: the user has put the library where plugins go, so its symbol is a table. It is never
    // unloaded, because its stores may outlive anything else.
    unsafe {
        let library = libc::dlopen(c_string(path.as_os_str().as_bytes()).as_ptr(), libc::RTLD_NOW);
        if library.is_null() {
            bail!("{}", String::from_utf8_lossy(pointer::bytes(libc::dlerror(), "dlerror")?));
        }
        let table = libc::dlsym(library, c"kvscope_backend".as_ptr());
        ensure!(!table.is_null(), "it does not define kvscope_backend");
        register(name, table.cast::<KVScopeBackend>())
    }
}

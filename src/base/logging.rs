//! The library's log, which `KVSCOPE_LOG` filters. It goes to standard error, as panic messages do,
//! and neither may kill the host program if that is a closed pipe or a file at its size limit.

use std::io::{self, Write};

use log::LevelFilter;

use super::WriteSignalGuard;
use super::settings::Environment;

/// The crates that log through this logger in a C program.
const CRATES: [&str; 2] = ["kvscope", "mio"];

/// Starts the logger, unless the program has one, and guards panic messages.
pub fn init() {
    guard_panic_messages();
    let setting = Environment::default().text("KVSCOPE_LOG").unwrap_or_default();
    let filter = Filter::parse(&setting);
    let started = env_logger::Builder::new()
        .parse_filters(&filter.spec)
        .target(env_logger::Target::Pipe(Box::new(GuardedStderr)))
        .try_init();
    if started.is_ok() && !filter.unknown.is_empty() {
        // Not through the logger, which the rest of the setting may have silenced.
        let message = format!(
            "kvscope: KVSCOPE_LOG is {setting:?}, and {:?} is not a level or a module of kvscope; \
             expected off, error, warn, info, debug or trace\n",
            filter.unknown.join(",")
        );
        GuardedStderr.write_all(message.as_bytes()).ok();
    }
}

/// The hook that is in place still gets every panic, whether it is Rust's own or a host program's.
fn guard_panic_messages() {
    // The hook cannot be reached during a panic.
    if !std::thread::panicking() {
        let hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            let _signals = WriteSignalGuard::new();
            hook(panic);
        }));
    }
}

struct GuardedStderr;

impl Write for GuardedStderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _signals = WriteSignalGuard::new();
        io::stderr().write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A setting, rewritten so that env_logger reads it as it was meant. By itself env_logger takes any
/// unknown word for a module, and then silences every other module.
struct Filter<'a> {
    /// In env_logger's syntax: `level,module=level/text`.
    spec: String,
    /// The parts that were not understood.
    unknown: Vec<&'a str>,
}

impl<'a> Filter<'a> {
    fn parse(setting: &'a str) -> Self {
        let (directives, text) = setting.split_once('/').unwrap_or((setting, ""));
        let mut unknown = Vec::new();
        let mut spec = LevelFilter::Warn.to_string();
        for directive in directives.split(',').map(str::trim).filter(|directive| !directive.is_empty()) {
            if let Some(level) = parse_level(directive) {
                spec += &format!(",{level}");
                continue;
            }
            let (module, level) = directive.split_once('=').unwrap_or((directive, ""));
            let level = if level.is_empty() { Some(LevelFilter::Trace) } else { parse_level(level.trim()) };
            if let Some(level) = level {
                spec += &format!(",{module}={level}");
            }
            // With a level, any module may be named: it can be one of a Rust program's own.
            let is_module = directive.contains('=') || CRATES.iter().any(|name| module.starts_with(name));
            if level.is_none() || !is_module {
                unknown.push(directive);
            }
        }
        if text.contains('/') {
            unknown.push(text);
        } else if !text.is_empty() {
            spec += &format!("/{text}");
        }
        Self { spec, unknown }
    }
}

/// Reads a level's name, another logging library's word for it, or a verbosity as `PS_VERBOSE` has.
fn parse_level(text: &str) -> Option<LevelFilter> {
    match text.to_ascii_lowercase().as_str() {
        "none" => Some(LevelFilter::Off),
        "critical" | "fatal" => Some(LevelFilter::Error),
        "warning" | "0" => Some(LevelFilter::Warn),
        "1" => Some(LevelFilter::Info),
        "verbose" | "2" => Some(LevelFilter::Debug),
        "all" | "3" => Some(LevelFilter::Trace),
        name => name.parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    const IN_CHILD: &str = "KVSCOPE_TEST_PANIC";

    /// The test runs itself again, as a host program that has a hook and leaves `SIGPIPE` fatal.
    #[test]
    fn a_panic_reaches_the_hosts_hook_and_survives_a_closed_pipe() {
        static HOOK_RAN: AtomicBool = AtomicBool::new(false);
        if std::env::var_os(IN_CHILD).is_some() {
            // SAFETY: the default action runs none of our code.
            unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
            let print = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                print(panic);
                HOOK_RAN.store(true, Ordering::Relaxed);
            }));
            init();
            assert!(std::panic::catch_unwind(|| panic!("nobody reads this")).is_err());
            std::process::exit(if HOOK_RAN.load(Ordering::Relaxed) { 42 } else { 1 });
        }
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let status = Command::new(std::env::current_exe().unwrap())
            .args(["--nocapture", "a_panic_reaches_the_hosts_hook"])
            .env(IN_CHILD, "1")
            .stdout(Stdio::null())
            .stderr(writer)
            .status();
        assert_eq!(status.unwrap().code(), Some(42));
    }
}

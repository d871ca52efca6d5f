//! A child process with everything that it starts, as the `supervisor` and an `agent` hold it.

use std::io::{self, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use kvscope::{Error, Result};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, getpid, kill_process, kill_process_group,
    set_child_subreaper, set_parent_process_death_signal, waitid, waitpgid, waitpid,
};

use super::condition::{ProcessTree, children};
use crate::console::{LabelledOutput, OutputStream};
use crate::limits::explain;
use crate::signals::{STOPS, WARNINGS};

/// A process's input and output.
pub type Pipes = (ChildStdin, ChildStdout);

/// A process that leads its own process group. Dropping it kills the group.
pub struct ProcessGroup {
    child: Child,
    guard: Option<Child>,
    /// The signal that ends it in the best order.
    ending: Signal,
    relays: Vec<JoinHandle<()>>,
}

/// Hands `sink` what each read of `source` gives, and an empty chunk at the end.
fn relay(
    mut source: impl Read + Send + 'static,
    mut sink: impl FnMut(&[u8]) + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    std::thread::Builder::new().spawn(move || {
        let mut chunk = [0; 8 << 10];
        loop {
            match source.read(&mut chunk) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Ok(0) | Err(_) => return sink(&[]),
                Ok(count) => sink(&chunk[..count]),
            }
        }
    })
}

/// A sink that prints a process's output behind its name.
pub fn labelled(name: &str, stream: OutputStream) -> impl FnMut(&[u8]) + use<> {
    let mut output = LabelledOutput::new(name, stream);
    move |chunk| output.write(chunk)
}

/// Makes this process the parent of any descendant whose own parent dies.
pub fn adopt_orphans() {
    set_child_subreaper(Some(getpid())).ok();
}

/// Kills and reaps every child that is left, and then theirs. These escaped their node's group.
fn kill_orphans() {
    // A child's number stays ours until we reap it.
    let end = |&pid: &Pid| {
        kill_process(pid, Signal::KILL).is_ok() && waitpid(Some(pid), WaitOptions::empty()).is_ok()
    };
    while children(getpid()).into_iter().filter(end).count() > 0 {}
}

/// Kills these processes and every other descendant, and waits up to `limit` for their last lines.
pub fn end_all(processes: impl IntoIterator<Item = ProcessGroup>, limit: Duration) {
    let relays: Vec<_> =
        processes.into_iter().flat_map(|mut process| std::mem::take(&mut process.relays)).collect();
    kill_orphans();
    let started = Instant::now();
    while !relays.iter().all(JoinHandle::is_finished) && started.elapsed() < limit {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Adds a process to `group` that sends the group `signal` when we die, even of `SIGKILL`.
fn guard(group: Pid, signal: Signal) -> io::Result<Child> {
    let ignored: Vec<String> = STOPS.iter().chain(&WARNINGS).map(i32::to_string).collect();
    let script = format!("trap '' {}; read -r _; kill -{} 0", ignored.join(" "), signal.as_raw());
    Command::new("/bin/sh")
        .args(["-c", &script, "kvscope-guard"])
        .env_clear()
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(group.as_raw_pid())
        .spawn()
}

/// Has the command's process killed when we die.
pub fn die_with_us(command: &mut Command) {
    let die_with_parent = || {
        set_parent_process_death_signal(Some(Signal::KILL)).ok();
        Ok(())
    };
    // SAFETY: the closure makes one system call, which is allowed between fork and exec.
    unsafe { command.pre_exec(die_with_parent) };
}

/// Runs a program to its end, with its messages labelled. It does not outlive us.
pub fn run_to_end(name: &str, mut command: Command) -> Result<ExitStatus> {
    let (process, _) = ProcessGroup::start_spawner(name, &mut command, false)?;
    loop {
        if let Some(status) = process.status() {
            end_all([process], Duration::from_secs(2));
            return Ok(status);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

impl ProcessGroup {
    /// Starts a node, each of whose streams goes to a `sink` of its own.
    pub fn start_node<S: FnMut(&[u8]) + Send + 'static>(
        name: &str,
        command: &mut Command,
        sink: impl Fn(OutputStream) -> S,
    ) -> Result<Self> {
        let started = Self::spawn(command.stdin(Stdio::null()), Signal::KILL)
            .and_then(|mut process| process.relay_output(sink).map(|()| process));
        let program = command.get_program().display();
        started.map_err(|cause| Error::new(format!("cannot run {program} as {name}: {}", explain(&cause))))
    }

    /// Starts a program that runs agents. With `talk`, its input and output are returned, and only its
    /// errors are printed.
    pub fn start_spawner(name: &str, command: &mut Command, talk: bool) -> Result<(Self, Option<Pipes>)> {
        Self::start_spawner_into(command, talk, |_| labelled(name, OutputStream::Err))
    }

    /// The same, but each stream that would be printed goes to a `sink` of its own.
    pub fn start_spawner_into<S: FnMut(&[u8]) + Send + 'static>(
        command: &mut Command,
        talk: bool,
        sink: impl Fn(OutputStream) -> S,
    ) -> Result<(Self, Option<Pipes>)> {
        command.stdin(if talk { Stdio::piped() } else { Stdio::null() });
        // An agent that talks through its spawner notices that one's death. The others must be told.
        let started =
            Self::spawn(command, if talk { Signal::KILL } else { Signal::TERM }).and_then(|mut process| {
                let Child { stdin, stdout, .. } = &mut process.child;
                let pipes = stdin.take().and_then(|input| Some((input, stdout.take()?)));
                process.relay_output(sink).map(|()| (process, pipes))
            });
        started.map_err(|cause| {
            Error::new(format!("cannot run {}: {}", command.get_program().display(), explain(&cause)))
        })
    }

    /// The process's group gets the signal `ending` if we die.
    fn spawn(command: &mut Command, ending: Signal) -> io::Result<Self> {
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0).spawn()?;
        // The process can do without a guard, and may already have left the group that it would join.
        Ok(Self { guard: guard(Pid::from_child(&child), ending).ok(), child, ending, relays: Vec::new() })
    }

    /// Lets the process outlive us.
    pub fn release(&mut self) {
        if let Some(mut guard) = self.guard.take() {
            guard.kill().and_then(|()| guard.wait()).ok();
        }
    }

    fn relay_output<S: FnMut(&[u8]) + Send + 'static>(
        &mut self,
        sink: impl Fn(OutputStream) -> S,
    ) -> io::Result<()> {
        if let Some(source) = self.child.stdout.take() {
            self.relays.push(relay(source, sink(OutputStream::Out))?);
        }
        if let Some(source) = self.child.stderr.take() {
            self.relays.push(relay(source, sink(OutputStream::Err))?);
        }
        Ok(())
    }

    /// How the process ended, if it has. It is not reaped, so its group's number stays ours.
    pub fn status(&self) -> Option<ExitStatus> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = waitid(WaitId::Pid(Pid::from_child(&self.child)), options).ok()??;
        status.exit_status().map(|code| code << 8).or(status.terminating_signal()).map(ExitStatus::from_raw)
    }

    pub fn tree(&self) -> ProcessTree {
        ProcessTree { leader: Pid::from_child(&self.child), guard: self.guard.as_ref().map(Pid::from_child) }
    }

    /// Has a spawner end.
    pub fn terminate(&self) {
        self.signal(self.ending.as_raw());
    }

    /// Sends a signal to the process and to all that it has started.
    pub fn signal(&self, signal: i32) {
        // The group is ours until its leader is reaped.
        if let Some(signal) = Signal::from_named_raw(signal) {
            kill_process_group(Pid::from_child(&self.child), signal).ok();
        }
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.signal(Signal::KILL.as_raw());
        self.child.wait().ok();
        self.release();
        // The orphans that we adopted would otherwise pile up in a job that replaces many nodes.
        while let Ok(Some(_)) = waitpgid(Pid::from_child(&self.child), WaitOptions::NOHANG) {}
    }
}

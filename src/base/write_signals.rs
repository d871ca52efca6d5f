//! Keeps a failed write from killing the host program.
//!
//! A write to a closed pipe raises `SIGPIPE`, and one past `ulimit -f` raises `SIGXFSZ`. Both end the
//! process by default, and a library may not change that. But the kernel sends them to the thread that
//! wrote, so that thread can block them and take them back. The write then only returns its error.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

const SIGNALS: [c_int; 2] = [libc::SIGPIPE, libc::SIGXFSZ];

/// While it lives, this thread's writes fail with `EPIPE` or `EFBIG` and raise no signal.
pub struct WriteSignalGuard {
    previous_mask: libc::sigset_t,
    /// What the program had blocked and left pending. Those signals are its own.
    already_pending: libc::sigset_t,
    /// A mask belongs to one thread.
    _not_send: PhantomData<*const ()>,
}

impl WriteSignalGuard {
    pub fn new() -> Self {
        let mut previous_mask = signal_set(&[]);
        // SAFETY: both sets are initialised.
        unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, &signal_set(&SIGNALS), &mut previous_mask) };
        Self { previous_mask, already_pending: pending(), _not_send: PhantomData }
    }
}

impl Drop for WriteSignalGuard {
    fn drop(&mut self) {
        let now_pending = pending();
        for signal in SIGNALS {
            if contains(&now_pending, signal) && !contains(&self.already_pending, signal) {
                discard(signal);
            }
        }
        // SAFETY: the set is initialised.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.previous_mask, null_mut()) };
    }
}

/// Takes a pending signal. If another process sent it, it is put back.
fn discard(signal: c_int) {
    let mut info = MaybeUninit::<libc::siginfo_t>::zeroed();
    let no_wait = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: every pointer is to a live value, and zeros are a valid `siginfo_t`.
    unsafe {
        if libc::sigtimedwait(&signal_set(&[signal]), info.as_mut_ptr(), &no_wait) == signal {
            // The kernel names the writer as the sender, or nobody if it had no room for the details.
            let sender = info.assume_init().si_pid();
            if sender != 0 && sender != libc::getpid() {
                libc::kill(libc::getpid(), signal);
            }
        }
    }
}

fn signal_set(signals: &[c_int]) -> libc::sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: zeros are a valid `sigset_t`, and the calls only change its bits.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for &signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        set.assume_init()
    }
}

fn pending() -> libc::sigset_t {
    let mut set = signal_set(&[]);
    // SAFETY: the set is initialised.
    unsafe { libc::sigpending(&mut set) };
    set
}

fn contains(set: &libc::sigset_t, signal: c_int) -> bool {
    // SAFETY: the set is initialised.
    unsafe { libc::sigismember(set, signal) == 1 }
}

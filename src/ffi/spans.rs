//! A program's own profiler objects: domains, tasks, frames, events, counters and markers.

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

use super::guard::guard;
use super::pointer::{self, text};
use super::process::runtime;
use super::table::{Kind, Table};
use crate::base::{Result, bail};
use crate::trace::{AtomicName, Event, MarkerScope, Name, recorder};

/// A domain, task, frame, event or counter. Free it with `MXProfileDestroyHandle`.
pub type ProfileHandle = *mut c_void;

static DOMAINS: Table<AtomicName> = Table::new(Kind::Domain);
/// Each with the ticks at which it was started, or zero.
static DURATIONS: Table<(AtomicName, AtomicU64)> = Table::new(Kind::Duration);
static COUNTERS: Table<(AtomicName, AtomicI64)> = Table::new(Kind::Counter);

unsafe fn name_in(domain: ProfileHandle, name: *const c_char, what: &str) -> Result<Name> {
    Ok(Name::new(&DOMAINS.get(domain)?.get().label().category, unsafe { text(name, what) }?))
}

unsafe fn create_duration(name: Name, out: *mut ProfileHandle) -> Result<()> {
    unsafe { pointer::out(out, "out") }?.set(DURATIONS.insert(|(slot, start)| {
        slot.set(name);
        start.store(0, Relaxed);
    })?)
}

/// Creates a domain. Its name is the category of the tasks, frames, counters and markers in it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXProfileCreateDomain(domain: *const c_char, out: *mut ProfileHandle) -> c_int {
    guard(|| {
        // This may be the program's first call, which `MXNET_PROFILER_AUTOSTART` must not miss.
        runtime();
        let name = Name::new(unsafe { text(domain, "domain") }?, "");
        unsafe { pointer::out(out, "out") }?.set(DOMAINS.insert(|slot| slot.set(name))?)
    })
}

/// Creates a task: a span that can be started and stopped any number of times.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXProfileCreateTask(
    domain: ProfileHandle,
    task_name: *const c_char,
    out: *mut ProfileHandle,
) -> c_int {
    guard(|| unsafe { create_duration(name_in(domain, task_name, "task_name")?, out) })
}

/// Creates a frame. It behaves as a task does, with `,frame` after its category.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXProfileCreateFrame(
    domain: ProfileHandle,
    frame_name: *const c_char,
    out: *mut ProfileHandle,
) -> c_int {
    guard(|| {
        let category = format!("{},frame", DOMAINS.get(domain)?.get().label().category);
        unsafe { create_duration(Name::new(&category, text(frame_name, "frame_name")?), out) }
    })
}

/// Creates an event. It behaves as a task does, in the category `event`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXProfileCreateEvent(event_name: *const c_char, out: *mut ProfileHandle) -> c_int {
    guard(|| {
        runtime();
        unsafe { create_duration(Name::new("event", text(event_name, "event_name")?), out) }
    })
}

/// Creates a counter with the value 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXProfileCreateCounter(
    domain: ProfileHandle,
    counter_name: *const c_char,
    out: *mut ProfileHandle,
) -> c_int {
    guard(|| {
        let name = unsafe { name_in(domain, counter_name, "counter_name") }?;
        unsafe { pointer::out(out, "out") }?.set(COUNTERS.insert(|(slot, value)| {
            slot.set(name);
            value.store(0, Relaxed);
        })?)
    })
}

/// Frees a profiler object. What it recorded stays, and a domain's objects outlive it.
#[unsafe(no_mangle)]
pub extern "C" fn MXProfileDestroyHandle(frame_handle: ProfileHandle) -> c_int {
    guard(|| match Kind::of(frame_handle) {
        Some(Kind::Domain) => DOMAINS.remove(frame_handle, |_| ()),
        Some(Kind::Counter) => COUNTERS.remove(frame_handle, |_| ()),
        _ => DURATIONS.remove(frame_handle, |_| ()),
    })
}

/// Starts a task, frame or event. One object times one span at a time.
#[unsafe(no_mangle)]
pub extern "C" fn MXProfileDurationStart(duration_handle: ProfileHandle) -> c_int {
    guard(|| DURATIONS.get(duration_handle).map(|(_, start)| start.store(recorder::now(), Relaxed)))
}

/// Stops a task, frame or event. Its span is recorded if the profiler ran the whole time.
#[unsafe(no_mangle)]
pub extern "C" fn MXProfileDurationStop(duration_handle: ProfileHandle) -> c_int {
    guard(|| {
        let (name, started) = DURATIONS.get(duration_handle)?;
        let start = started.load(Relaxed);
        if start != 0 {
            started.store(0, Relaxed);
            recorder::record(Event::Span { name: name.get(), start, end: recorder::now() });
        }
        Ok(())
    })
}

fn count(counter: ProfileHandle, change: impl FnOnce(&AtomicI64) -> i64) -> Result<()> {
    let (name, value) = COUNTERS.get(counter)?;
    recorder::record(Event::Counter { name: name.get(), value: change(value), at: recorder::now() });
    Ok(())
}

/// Sets a counter. Counters are signed, so a value of 2^63 or more shows as negative.
#[unsafe(no_mangle)]
pub extern "C" fn MXProfileSetCounter(counter_handle: ProfileHandle, value: u64) -> c_int {
    guard(|| {
        count(counter_handle, |counter| {
            counter.store(value as i64, Relaxed);
            value as i64
        })
    })
}

/// Adds `value`, which may be negative, to a counter. Threads may share a counter.
#[unsafe(no_mangle)]
pub extern "C" fn MXProfileAdjustCounter(counter_handle: ProfileHandle, value: i64) -> c_int {
    guard(|| count(counter_handle, |counter| counter.fetch_add(value, Relaxed).wrapping_add(value)))
}

/// Records a moment. `scope` says how much of the timeline it is drawn across: `global`, `process`
/// or `thread`. `task` and `marker` mean `thread`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXProfileSetMarker(
    domain: ProfileHandle,
    instant_marker_name: *const c_char,
    scope: *const c_char,
) -> c_int {
    guard(|| {
        let scope = match unsafe { text(scope, "scope") }? {
            "global" => MarkerScope::Global,
            "process" => MarkerScope::Process,
            "thread" | "task" | "marker" => MarkerScope::Thread,
            other => {
                bail!("unknown marker scope {other:?}; expected global, process, thread, task or marker")
            }
        };
        let name = unsafe { name_in(domain, instant_marker_name, "instant_marker_name") }?;
        recorder::record(Event::Marker { name, at: recorder::now(), scope });
        Ok(())
    })
}

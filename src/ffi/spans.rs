//! A program's own profiler objects: domains, tasks, frames, events, counters and markers.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::guard::guard;
use super::pointer::{self, text};
use super::process::runtime;
use super::slots::{Kind, Slots};
use crate::base::{Result, bail};
use crate::trace::{Event, Label, LazyName, MarkerScope, NameRef, recorder};

/// A domain, task, frame, event or counter. Free it with `MXProfileDestroyHandle`.
pub type ProfileHandle = *mut c_void;

/// Each with its name, which is the category of its objects.
static DOMAINS: Slots<Mutex<Option<Arc<str>>>> = Slots::new(Kind::Domain);
/// Each with the ticks at which it was started, or zero.
static DURATIONS: Slots<(LazyName, AtomicU64)> = Slots::new(Kind::Duration);
static COUNTERS: Slots<(LazyName, AtomicI64)> = Slots::new(Kind::Counter);

fn category_of(domain: ProfileHandle) -> Result<Arc<str>> {
    DOMAINS.get(domain)?.lock().clone().ok_or_else(|| DOMAINS.refusal(domain))
}

unsafe fn label(category: Arc<str>, name: *const c_char, what: &str) -> Result<Label> {
    Ok(Label { category, text: unsafe { text(name, what) }?.into() })
}

unsafe fn create_duration(label: Label, out: *mut ProfileHandle) -> Result<()> {
    unsafe { pointer::out(out, "out") }?.set(DURATIONS.insert(|(name, start)| {
        name.set(Some(label));
        start.store(0, Relaxed);
    })?)
}

/// Creates a domain. Its name is the category of the tasks, frames, counters and markers in it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXProfileCreateDomain(domain: *const c_char, out: *mut ProfileHandle) -> c_int {
    guard(|| {
        // This may be the program's first call, which `MXNET_PROFILER_AUTOSTART` must not miss.
        runtime();
        let name = unsafe { text(domain, "domain") }?;
        unsafe { pointer::out(out, "out") }?.set(DOMAINS.insert(|slot| *slot.lock() = Some(name.into()))?)
    })
}

/// Creates a task: a span that can be started and stopped any number of times.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXProfileCreateTask(
    domain: ProfileHandle,
    task_name: *const c_char,
    out: *mut ProfileHandle,
) -> c_int {
    guard(|| unsafe { create_duration(label(category_of(domain)?, task_name, "task_name")?, out) })
}

/// Creates a frame. It behaves as a task does, with `,frame` after its category.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXProfileCreateFrame(
    domain: ProfileHandle,
    frame_name: *const c_char,
    out: *mut ProfileHandle,
) -> c_int {
    guard(|| {
        let category = format!("{},frame", category_of(domain)?);
        unsafe { create_duration(label(category.into(), frame_name, "frame_name")?, out) }
    })
}

/// Creates an event. It behaves as a task does, in the category `event`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXProfileCreateEvent(event_name: *const c_char, out: *mut ProfileHandle) -> c_int {
    guard(|| {
        runtime();
        unsafe { create_duration(label("event".into(), event_name, "event_name")?, out) }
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
        let label = unsafe { label(category_of(domain)?, counter_name, "counter_name") }?;
        unsafe { pointer::out(out, "out") }?.set(COUNTERS.insert(|(name, value)| {
            name.set(Some(label));
            value.store(0, Relaxed);
        })?)
    })
}

/// Frees a profiler object. What it recorded stays, and a domain's objects outlive it.
#[unsafe(no_mangle)]
pub extern "C" fn MXProfileDestroyHandle(frame_handle: ProfileHandle) -> c_int {
    guard(|| match Kind::of(frame_handle) {
        Some(Kind::Domain) => DOMAINS.remove(frame_handle, |name| *name.lock() = None),
        Some(Kind::Counter) => COUNTERS.remove(frame_handle, |(name, _)| name.set(None)),
        _ => DURATIONS.remove(frame_handle, |(name, _)| name.set(None)),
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
            // The clock comes first, since a new name takes time to intern.
            let end = recorder::now();
            recorder::record(Event::Span { name: name.get(), start, end });
        }
        Ok(())
    })
}

fn update_counter(counter: ProfileHandle, change: impl FnOnce(&AtomicI64) -> i64) -> Result<()> {
    let (name, value) = COUNTERS.get(counter)?;
    let value = change(value);
    let at = recorder::now();
    if at != 0 {
        recorder::record(Event::Counter { name: name.get(), value, at });
    }
    Ok(())
}

/// Sets a counter. Counters are signed, so a value of 2^63 or more shows as negative.
#[unsafe(no_mangle)]
pub extern "C" fn MXProfileSetCounter(counter_handle: ProfileHandle, value: u64) -> c_int {
    guard(|| {
        update_counter(counter_handle, |counter| {
            counter.store(value as i64, Relaxed);
            value as i64
        })
    })
}

/// Adds `value`, which may be negative, to a counter. Threads may share a counter.
#[unsafe(no_mangle)]
pub extern "C" fn MXProfileAdjustCounter(counter_handle: ProfileHandle, value: i64) -> c_int {
    guard(|| update_counter(counter_handle, |counter| counter.fetch_add(value, Relaxed).wrapping_add(value)))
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
        let label = unsafe { label(category_of(domain)?, instant_marker_name, "instant_marker_name") }?;
        let at = recorder::now();
        if at != 0 {
            let reference = NameRef::new(label);
            recorder::record(Event::Marker { name: reference.name(), at, scope });
        }
        Ok(())
    })
}

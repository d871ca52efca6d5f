"""The profiler, with the interface of `mx.profiler`, context managers for captures and spans, and marks."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int64
from typing import Literal, Self

from ._library import ProfileHandle, c_settings, c_string, call, checked_int, enum_index
from .kv._job import handle as job_handle

__all__ = [
    "Counter",
    "Domain",
    "Event",
    "Frame",
    "Marker",
    "Task",
    "capture",
    "dump",
    "dumps",
    "pause",
    "phase",
    "resume",
    "set_config",
    "set_state",
    "span",
    "step",
]

_Process = Literal["worker", "server"]


def _target(profile_process: object) -> tuple[int, object]:
    """The last two arguments of the functions that can address the servers."""
    servers = enum_index(str(profile_process), "profile_process", "worker", "server")
    return servers, job_handle() if servers else None


def set_config(**settings: object) -> None:
    """Replaces every setting, and begins a new file. `profile_process="server"` sets the servers'."""
    call(
        "MXSetProcessProfilerConfig",
        *c_settings(settings),
        _target(settings.get("profile_process", "worker"))[1],
    )


def set_state(state: Literal["run", "stop"] = "stop", profile_process: _Process = "worker") -> None:
    """Starts or stops. The file is complete when a stop returns."""
    call("MXSetProcessProfilerState", enum_index(state, "state", "stop", "run"), *_target(profile_process))


def pause(profile_process: _Process = "worker") -> None:
    call("MXProcessProfilePause", 1, *_target(profile_process))


def resume(profile_process: _Process = "worker") -> None:
    call("MXProcessProfilePause", 0, *_target(profile_process))


def dump(finished: bool = True, profile_process: _Process = "worker") -> None:
    """Writes what has been recorded, and with `finished` also stops."""
    call("MXDumpProcessProfile", bool(finished), *_target(profile_process))


def dumps(
    reset: bool = False,
    format: Literal["table", "json"] = "table",
    sort_by: Literal["total", "avg", "min", "max", "count"] = "total",
    ascending: bool = False,
    profile_process: _Process = "worker",
) -> str:
    """The statistics, which need the setting `aggregate_stats`."""
    out = c_char_p()
    order = enum_index(sort_by, "sort_by", "total", "avg", "min", "max", "count"), bool(ascending)
    query = byref(out), bool(reset), enum_index(format, "format", "table", "json"), *order
    servers, store = _target(profile_process)
    if servers:
        call("KVScopeGetServerProfileStats", store, *query)
    else:
        call("MXAggregateProfileStatsPrintEx", *query)
    return (out.value or b"").decode()


@contextlib.contextmanager
def capture(filename: str | os.PathLike[str], **settings: object) -> Iterator[None]:
    """Records a block, with the settings of `set_config`. The file is complete when the block ends."""
    process: _Process = "server" if settings.get("profile_process") == "server" else "worker"
    set_config(filename=filename, **settings)
    set_state("run", process)
    try:
        yield
    except BaseException:
        # If the job has failed, so will the stop, and the first error says more.
        with contextlib.suppress(RuntimeError):
            set_state("stop", process)
        raise
    set_state("stop", process)


@contextlib.contextmanager
def span(name: str, domain: str = "python") -> Iterator[None]:
    """Times a block, or as a decorator each call of a function."""
    with Task(_domain(domain), name):
        yield


class _Phases(threading.local):
    """The names of this thread's open `phase` blocks, outermost first. The library knows only the last."""

    def __init__(self) -> None:
        self.open: dict[object, bytes] = {}

    def mark(self) -> None:
        call("KVScopeMarkPhase", next(reversed(self.open.values()), None))


_phases = _Phases()


def step() -> None:
    """Ends a training step. Call it once before the first step too, which then is `step 1`."""
    call("KVScopeMarkStep")
    if _phases.open:
        _phases.mark()


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Names a part of a step: a block, or as a decorator a function. An inner phase interrupts an outer."""
    # Generators may leave their blocks in any order, and on any thread.
    block, blocks = object(), _phases.open
    blocks[block] = c_string(name)
    try:
        _phases.mark()
        yield
    finally:
        del blocks[block]
        _phases.mark()


class _Object:
    def __init__(self, name: str, function: str, *domain: "Domain") -> None:
        self.name = name
        self._handle: ProfileHandle = ProfileHandle.create(
            function, *(each._handle for each in domain), c_string(name)
        )

    def __str__(self) -> str:
        return self.name


class Domain(_Object):
    """A category of tasks, frames, counters and markers."""

    def __init__(self, name: str) -> None:
        super().__init__(name, "MXProfileCreateDomain")

    def new_task(self, name: str) -> "Task":
        return Task(self, name)

    def new_frame(self, name: str) -> "Frame":
        return Frame(self, name)

    def new_counter(self, name: str, value: int | None = None) -> "Counter":
        return Counter(self, name, value)

    def new_marker(self, name: str) -> "Marker":
        return Marker(self, name)


_domain = functools.lru_cache(maxsize=256)(Domain)


class _Duration(_Object):
    """Times one span at a time: from `start` to `stop`, or a `with` block."""

    def start(self) -> None:
        call("MXProfileDurationStart", self._handle)

    def stop(self) -> None:
        call("MXProfileDurationStop", self._handle)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class Task(_Duration):
    def __init__(self, domain: Domain, name: str) -> None:
        super().__init__(name, "MXProfileCreateTask", domain)


class Frame(_Duration):
    def __init__(self, domain: Domain, name: str) -> None:
        super().__init__(name, "MXProfileCreateFrame", domain)


class Event(_Duration):
    def __init__(self, name: str) -> None:
        super().__init__(name, "MXProfileCreateEvent")


class Counter(_Object):
    """A value over time."""

    def __init__(self, domain: Domain, name: str, value: int | None = None) -> None:
        super().__init__(name, "MXProfileCreateCounter", domain)
        if value is not None:
            self.set_value(value)

    def set_value(self, value: int) -> None:
        call("MXProfileSetCounter", self._handle, c_int64(checked_int(int(value), "the value", 64)))

    def increment(self, delta: int = 1) -> None:
        call("MXProfileAdjustCounter", self._handle, c_int64(checked_int(int(delta), "the change", 64)))

    def decrement(self, delta: int = 1) -> None:
        self.increment(-delta)

    def __iadd__(self, delta: int) -> Self:
        self.increment(delta)
        return self

    def __isub__(self, delta: int) -> Self:
        self.decrement(delta)
        return self


class Marker:
    """Marks moments."""

    def __init__(self, domain: Domain, name: str) -> None:
        self.domain, self.name = domain, name

    def mark(self, scope: str = "process") -> None:
        call("MXProfileSetMarker", self.domain._handle, c_string(self.name), c_string(scope))

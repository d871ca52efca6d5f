"""Times spans on a GPU's own clock. The host only queues work there, so its own clock says little.

Each reading of the clock also records a CUDA event. A span is held back until the GPU has passed both its
events, and then goes on with the times at which it did. Nothing waits for the GPU until the program ends.
"""

from __future__ import annotations

import atexit
import collections
import multiprocessing.util
import sys
import threading
import time
from typing import Any

import torch

from .patching import leave_uncompiled, uncompiled
from .watcher import Sink

# An event on an idle stream happens at once, which ties the two clocks together. They drift, so it recurs.
_ANCHOR_PERIOD_NS = 1_000_000_000
_MOST_DRIFT_NS = 100_000
_MOST_HELD = 4096
_EXIT_SECONDS = 2


class Moment(int):
    """A time on the sink's clock, with the event queued then. `int` of it is the host's time alone."""

    event: Any
    stream: Any
    host_ns: int


class GpuClock:
    """A sink in front of another. It changes nothing until the process has tensors on a GPU."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self._device: int | None = None
        self._has_failed = False
        self._held: collections.deque[tuple[str, str, Moment, Moment, int]] = collections.deque()
        self._releasing = threading.Lock()
        self._idle_stream: Any = None
        self._first: Moment | None = None
        self._anchor: Moment | None = None
        self._next_anchor: Moment | None = None

    def activate(self) -> None:
        self.sink.activate()

    def now(self) -> int:
        now = self.sink.now()
        if not now or self._has_failed or not torch.cuda.is_initialized():
            return now
        try:
            if torch.cuda.is_current_stream_capturing() or (self._device is None and not self._start(now)):
                return now
            return _mark(now, torch.cuda.current_stream(self._device))
        except Exception as error:
            self._give_up(error)
            return now

    def _start(self, now: int) -> bool:
        """Chooses the GPU that has most of the tensors. The current one may have no context yet."""
        used = [torch.cuda.memory_allocated(device) for device in range(torch.cuda.device_count())]
        if not any(used):
            return False
        device = used.index(max(used))
        self._idle_stream = torch.cuda.Stream(device)
        self._first = self._next_anchor = _mark(now, self._idle_stream)
        self._device = device
        # These run before the sink's own last writes.
        atexit.register(self._release_all)
        multiprocessing.util.Finalize(None, self._release_all, exitpriority=1)
        return True

    def span(self, category: str, name: str, start: int, end: int, size: int = 0) -> None:
        if not (isinstance(start, Moment) and isinstance(end, Moment)):
            self.sink.span(category, name, start, end, size)
            return
        self._held.append((category, name, start, end, size))
        if len(self._held) >= _MOST_HELD:
            self._release()

    def flush(self) -> None:
        if self._held:
            self._release()
        self.sink.flush()

    def _release(self) -> None:
        """Passes on the spans that the GPU has finished."""
        if not torch.cuda.is_initialized() or not self._releasing.acquire(blocking=False):
            return
        try:
            if not self._held or torch.cuda.is_current_stream_capturing() or not self._renew_anchor():
                return
            scale = self._sink_units_per_ns()
            while self._held and all(moment.event.query() for moment in self._held[0][2:4]):
                category, name, start, end, size = self._held.popleft()
                began, ended = (moment + round(scale * self._lag_ns(moment)) for moment in (start, end))
                self.sink.span(category, name, began, max(began, ended), size)
        except Exception as error:
            self._give_up(error)
        finally:
            self._releasing.release()

    def _renew_anchor(self) -> bool:
        """Says whether there is one."""
        waiting = self._next_anchor
        if waiting and waiting.event.query():
            # A busy GPU may have been late even for this event, which the anchor before it shows.
            if self._anchor:
                waiting.host_ns += max(0, self._lag_ns(waiting) - _MOST_DRIFT_NS)
            self._anchor, self._next_anchor = waiting, None
        elif self._anchor and not waiting and time.monotonic_ns() > self._anchor.host_ns + _ANCHOR_PERIOD_NS:
            self._next_anchor = _mark(1, self._idle_stream)
        return self._anchor is not None

    def _lag_ns(self, moment: Moment) -> int:
        """How long after the host the GPU reached a moment."""
        assert self._anchor
        reached = self._anchor.host_ns + 1e6 * self._anchor.event.elapsed_time(moment.event)
        return max(0, round(float(reached)) - moment.host_ns)

    def _sink_units_per_ns(self) -> float:
        """A capture's clock counts the processor's ticks."""
        assert self._first
        latest = self._held[-1][3]
        return (latest - self._first) / max(1, latest.host_ns - self._first.host_ns)

    def _release_all(self) -> None:
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._held and torch.cuda.is_initialized() and time.monotonic() < deadline:
            self._release()
            time.sleep(0.001)

    def _give_up(self, error: Exception) -> None:
        """A profiling failure never ends a job."""
        self._has_failed = True
        self._held.clear()
        print(
            f"kvscope: times are the host's from now on, because the GPU's clock failed: {error}",
            file=sys.stderr,
        )


@uncompiled
def _mark(now: int, stream: Any) -> Moment:
    moment = Moment(now)
    moment.host_ns, moment.stream = time.monotonic_ns(), stream
    moment.event = torch.cuda.Event(enable_timing=True)
    moment.event.record(stream)
    return moment


leave_uncompiled(GpuClock)

"""The state of a training loop. `phases` and `collectives` tell it what happens, and it tells a sink."""

from __future__ import annotations

import threading
from typing import Any, Protocol

STEP = "kvscope.optimizer_step"
PHASE = "kvscope.phase"
BLOCKED = "kvscope.blocked"
COLLECTIVE = "kvscope.collective"
# A collective that was only queued on a device, with no way to see who waits for it.
LAUNCH = "kvscope.launch"
GC = "kvscope.gc"
# A fetch that finds all of its loader's worker processes at work.
BUSY_LOADER = "kvscope.busy_loader"
ANNOTATION = "record_function"


class Sink(Protocol):
    """Where spans go."""

    def now(self) -> int:
        """The time on the sink's own clock, or 0 while it takes nothing."""

    def span(self, category: str, name: str, start: int, end: int, size: int = 0) -> None:
        """Takes a span from any thread. A collective has a size in bytes."""

    def activate(self) -> None:
        """Learns that this process trains, and is no launcher or data loader."""

    def flush(self) -> None:
        """Is called between phases, when writing disturbs the least."""


class Watcher:
    def __init__(self, sink: Sink, first_step: int) -> None:
        self.sink = sink
        # What records collectives, if this build of PyTorch has them.
        self.collectives: Any = None
        self._step = first_step
        # Only this thread's time is the step's. Another may be fetching the next batch.
        self._training_thread = threading.main_thread().ident
        self.is_in_backward = False
        # When the backward pass made its last gradient, or 0 until then. None if it has no collective.
        self.gradients_done: int | None = None
        # The collectives under way, by their futures: each one's name, start and size.
        self._running: dict[Any, tuple[str, int, int]] = {}
        self._step_start = 0
        self.last_phase_edge = 0
        self._has_forward = False
        # The optimizer whose updates end steps, and the others that have updated since its last.
        self._leader: int | None = None
        self._followers: set[int] = set()
        self._ends_step = False

    def redirect(self, sink: Sink) -> None:
        self.sink.flush()
        self.sink = sink
        self._step_start = self.last_phase_edge = 0

    def is_training_thread(self) -> bool:
        return threading.get_ident() == self._training_thread

    def record(self, category: str, name: str, start: int, size: int = 0) -> int:
        """Records a span that ends now, and returns that time."""
        end = self.sink.now()
        if start and end:
            self.sink.span(category, name, start, end, size)
        return end

    def begin_collective(self, future: Any, name: str, start: int, size: int) -> None:
        self._running[future] = name, start, size

    def end_collective(self, future: Any, _outcome: object = None) -> None:
        collective = self._running.pop(future, None)
        if collective:
            self.record(COLLECTIVE, *collective)

    def end_wait(self, name: str, start: int) -> None:
        """A future wakes its waiters before its callbacks run, but a collective must end before its wait."""
        for future in list(self._running):
            if future.done():
                self.end_collective(future)
        self.record(BLOCKED, name, start)

    def begin_phase(self, start: int) -> None:
        self.last_phase_edge = start

    def end_phase(self, name: str, start: int) -> None:
        end = self.last_phase_edge = self.record(PHASE, name, start)
        self._has_forward |= name == "forward"
        if self._ends_step and name == "optimizer":
            if self._step_start and end:
                self.sink.span(STEP, f"step {self._step}", self._step_start, end)
            self._step += 1
            self._step_start = end
            self._ends_step = False
        self.sink.flush()

    def begin_backward(self) -> int:
        """A model that is not wrapped in DistributedDataParallel has no span for its forward pass. That is
        taken to be all since a phase last began or ended."""
        self._training_thread = threading.get_ident()
        self.sink.activate()
        self.is_in_backward = True
        self.gradients_done = None
        return self.record(PHASE, "forward", 0 if self._has_forward else self.last_phase_edge)

    def end_backward(self, start: int) -> None:
        self.is_in_backward = self._has_forward = False
        self.end_wait("gradients", self.gradients_done or 0)
        self.end_phase("backward", start)

    def note_update(self, optimizer: int) -> None:
        """Of several optimizers, the one that updates most often ends the steps."""
        if self._leader is None or optimizer in self._followers:
            self._leader = optimizer
        if optimizer == self._leader:
            self._followers.clear()
            self._ends_step = True
        else:
            self._followers.add(optimizer)

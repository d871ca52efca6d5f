"""Sums tensors through a store, in place, and completes a future for each collective.

A caller sends its own requests. A thread waits for them in order. Making a key waits for the
other workers, so that is left to the thread too, with every request behind it.
"""

import atexit
import functools
import threading
import time
import weakref
from collections.abc import Sequence

import torch

from .._library import Error, call
from ..kv import KVStore
from ..nd import NDArray
from ._futures import Future, callback_depth
from ._recording import blocking, record_collective
from ._serial import SerialThread
from ._transfer import Collective, Cut, Transfer, end_job
from ._waits import count_waits

# How long sums that are under way may hold up the end of a group or of the program.
_CLOSE_SECONDS = 5
_WATCHDOG_SECONDS = 0.1


class _Lane:
    """The sums of one depth of callbacks. They have an order that all ranks share, and keys of their own."""

    def __init__(self, depth: int) -> None:
        self.suffix = f" in callback {depth}" if depth else ""
        self.thread = SerialThread("kvscope-sums", functools.partial(call, "KVScopeMarkBackgroundThread"))
        self.keys: set[str] = set()
        # How many collectives the thread has yet to send.
        self.unsent = 0
        # The collective that the thread waits for, and since when.
        self.current: tuple[Collective, float] | None = None


class Summer:
    def __init__(self, store: KVStore, *, averages: bool = False) -> None:
        """If it `averages`, the servers divide each sum by its number of contributors."""
        self._store = store
        self._averages = averages
        self._lock = threading.Lock()
        self._lanes: dict[int, _Lane] = {}
        self._watchdog = SerialThread("kvscope-timeouts")
        self._is_watched = False
        _summers.add(self)
        if store._is_job:
            count_waits()

    def is_busy(self) -> bool:
        return any(lane.thread.unfinished for lane in list(self._lanes.values()))

    def start(
        self,
        collective: Collective,
        tensors: Sequence[torch.Tensor],
        cut: Cut,
        scale: float = 1,
        *,
        waits: bool = False,
    ) -> Future:
        """Replaces each tensor with the sum over all workers of `scale` times it.

        A caller that `waits` does so in the library, which can then tell that the job is deadlocked.
        """
        future = Future([tensor.device for tensor in tensors])
        depth = callback_depth()
        awaited: list[NDArray] = []
        with self._lock:
            lane = self._lanes.get(depth) or self._lanes.setdefault(depth, _Lane(depth))
            if tensors:
                record_collective(collective.kind + lane.suffix, collective.group, future, tensors)
            transfer = Transfer(collective, tensors, cut, scale, lane.suffix)
            task = functools.partial(future.complete, lambda: self._end(lane, collective, transfer))
            if not lane.unsent and transfer.has_keys_in(lane.keys):
                transfer.send_check(self._store)
                transfer.send(self._store)
                awaited += transfer.arrays
            else:
                lane.unsent += 1
            if self._store._is_job:
                future.completer = lane.thread
                lane.thread.submit(task)
            if collective.timeout is not None and not self._is_watched:
                self._is_watched = True
                self._watchdog.submit(self._enforce_timeouts)
        if not self._store._is_job:
            # Any other store does its work in the call, and may be bound to the calling thread.
            task()
        if waits:
            _wait_as_the_store_does(awaited, future)
        return future

    def _end(self, lane: _Lane, collective: Collective, transfer: Transfer) -> object:
        lane.current = collective, time.monotonic()
        try:
            if not transfer.is_sent:
                try:
                    transfer.queued.resume()
                    transfer.make_keys(self._store, lane.keys, averaged=self._averages)
                    transfer.send(self._store)
                finally:
                    with self._lock:
                        lane.unsent -= 1
            # The caller's tensors may have been made in this mode, and then need it.
            with torch.inference_mode():
                transfer.wait(self._store)
                outcome = collective.finish()
            transfer.queued.finish()
            return outcome
        finally:
            lane.current = None

    def _enforce_timeouts(self) -> None:
        """A request cannot be recalled, so only the end of the job ends a wait."""
        while True:
            time.sleep(_WATCHDOG_SECONDS)
            with self._lock:
                if not self.is_busy():
                    self._is_watched = False
                    return
                waits = [current for lane in self._lanes.values() if (current := lane.current)]
            for collective, since in waits:
                if collective.timeout is not None and time.monotonic() - since > collective.timeout:
                    late = f"{collective.kind} timed out after {collective.timeout:g} s"
                    end_job(TimeoutError(f"{late}, waiting for another rank"))

    def close(self, *, waits: bool = True) -> None:
        """Waits a little for the sums that are under way. If they do not end, the job fails."""
        for lane in list(self._lanes.values()):
            if not lane.thread.drain(_CLOSE_SECONDS if waits else 0):
                end_job(Error("it is leaving, with a collective that the other ranks have not joined"))
                lane.thread.drain(_CLOSE_SECONDS)


def _wait_as_the_store_does(arrays: list[NDArray], future: Future) -> None:
    """An interruption ends the job, because a request cannot be recalled."""
    try:
        for array in arrays:
            blocking(array.wait_to_read)()
        future.wait()
    except Error:
        raise
    except BaseException as interruption:
        end_job(interruption)
        raise


_summers: "weakref.WeakSet[Summer]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """This runs before the stores are closed, which would wait for their requests without a limit."""
    for summer in list(_summers):
        summer.close()

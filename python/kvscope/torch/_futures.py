"""The futures of our sums, whose callbacks may start more sums and wait for them, as PowerSGD's do.

PyTorch runs a callback on whichever thread gets there first, so ranks would disagree on the order of those
sums. Here callbacks run on one thread, in the order in which they were added. Callbacks that a callback adds
have the next thread, and so on. `_sums` keeps apart the sums of each *depth*.
"""

import atexit
import functools
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from .._watch.patching import leave_uncompiled
from ._recording import blocking
from ._serial import SerialThread
from ._streams import use_own_stream
from ._waits import counted

# How long callbacks may hold up the end of the program.
_EXIT_SECONDS = 5
_wait_for_event = counted(threading.Event.wait)


class _Depth(threading.local):
    value = 0


_depth = _Depth()
_callback_threads: dict[int, SerialThread] = {}


def callback_depth() -> int:
    """0 on the program's own threads, 1 in a callback, 2 in a callback that one added."""
    return _depth.value


def _run_as_callback(task: Callable[[], None]) -> None:
    depth = _depth.value + 1
    if depth not in _callback_threads:
        setup = functools.partial(setattr, _depth, "value", depth)
        _callback_threads.setdefault(depth, SerialThread("kvscope-callbacks", setup))
    _callback_threads[depth].submit(task)


@atexit.register
def _let_callbacks_end() -> None:
    """A thread that is in PyTorch's C++ while the interpreter is torn down aborts the process."""
    for thread in list(_callback_threads.values()):
        thread.drain(_EXIT_SECONDS)


class _Failure:
    """The value of a future that has failed. PyTorch's C++ takes no notice of an error that Python sets.

    It pickles the value to find its tensors, or else prints it to say that it is none. Both give the cause.
    """

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> NoReturn:
        raise self._error

    def __repr__(self) -> str:
        return f"a collective that failed ({self._error})"

    def raise_error(self, _: object) -> NoReturn:
        raise self._error


class Future(torch.futures.Future):  # type: ignore[misc]
    def __init__(self, devices: Sequence[torch.device] = ()) -> None:
        """The result may hold tensors on these `devices`, and on the CPU."""
        self._devices = [device for device in devices if device.type != "cpu"]
        super().__init__(devices=self._devices)
        self._ended = threading.Event()
        self.completer: SerialThread | None = None
        self.error: BaseException | None = None

    def complete(self, compute: Callable[[], object]) -> None:
        """Ends with what `compute` returns or raises."""
        try:
            self.set_result(compute())
        except BaseException as error:
            self.error = error
            failure = _Failure(error)
            self._set_unwrap_func(failure.raise_error)
            self.set_result(failure)
        self._ended.set()

    def wait_for_end(self, seconds: float | None = None) -> bool:
        """Says whether it has ended in that time. Unlike PyTorch's own wait, Ctrl-C interrupts this."""
        if self.completer:
            # A callback that PyTorch itself runs, as after `collect_all`, is on that very thread.
            self.completer.run_until(self.done)
        return self._ended.is_set() or self.done() or bool(blocking(_wait_for_event)(self._ended, seconds))

    def wait(self) -> Any:
        self.wait_for_end()
        return super().wait()

    def then(self, callback: Callable[["Future"], object]) -> "Future":
        chained = Future(self._devices)
        _run_as_callback(functools.partial(chained.complete, functools.partial(self._call, callback)))
        return chained

    def add_done_callback(self, callback: Callable[["Future"], object]) -> None:
        def call_and_log(future: Future) -> None:
            try:
                callback(future)
            except Exception:
                logging.getLogger("kvscope").exception("a future's callback has failed")

        # Even if it has ended, or timing would choose the keys of the callback's sums.
        self.then(call_and_log)

    def _call(self, callback: Callable[["Future"], object]) -> object:
        self._ended.wait()
        if self._devices:
            use_own_stream(self._devices[0])
        if self._devices and not self.error:
            # This orders the thread's streams after the result.
            super().wait()
        return callback(self)


leave_uncompiled(Future, with_callees=True)

"""Gets the exception of a signal handler, such as KeyboardInterrupt, out of a call of the library.

Python runs pending handlers on entering any function, before its first `try`. In a ctypes callback
the exception would be lost there, and the library would get an arbitrary result.
"""

import contextlib
import ctypes
import itertools
import signal
import threading
from collections.abc import Generator, Iterator
from types import CodeType, FrameType

_raised: dict[int, BaseException] = {}
# The main thread's watcher, except while it runs.
_watchers: dict[int, Iterator[int]] = {}


def raise_pending() -> None:
    """Raises the exception that interrupted this thread's call, if one did."""
    if threading.get_ident() in _raised:
        raise _raised.pop(threading.get_ident())


def _watch(thread: int) -> Generator[int, None, None]:
    """Runs the handlers each time it is resumed, which happens inside the `try`."""
    interrupted = 0
    while True:
        try:
            _watchers[thread] = _watcher
            yield interrupted
            interrupted = ctypes.pythonapi.PyErr_CheckSignals()
        except GeneratorExit:
            return
        except BaseException as exception:
            _raised[thread], interrupted = exception, 1


_watcher = _watch(threading.main_thread().ident or 0)
next(_watcher)

# For KVScopeSetInterruptCheck: it resumes the calling thread's watcher, or else gives 0. It is made
# of built-ins so that no Python function is entered on the way.
_threads = iter(threading.get_ident, None)
check_interrupt = map(next, map(_watchers.pop, _threads, itertools.repeat(itertools.repeat(0)))).__next__


@contextlib.contextmanager
def defer_interrupt(callback: CodeType) -> Iterator[None]:
    """Puts off a Ctrl-C that would be raised in the frame of `callback` itself until the block ends."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    missed = []

    def handle(number: int, frame: FrameType | None) -> None:
        if frame and frame.f_code is callback:
            missed.append(number)
        else:
            previous(number, frame)

    try:
        signal.signal(signal.SIGINT, handle)
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if missed:
            previous(signal.SIGINT, None)

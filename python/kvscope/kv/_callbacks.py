"""Carries an exception from a Python callback, through the library, to the call that led to it.

Backends and updaters both make their callbacks with `c_callback`, and their stores use
`call_with_callbacks`.
"""

import ctypes
import functools
import threading
import traceback
from collections.abc import Callable
from typing import Any

from .._library import call
from .._signals import defer_interrupt

_last_failure = threading.local()


def c_callback(function: Callable[..., None], result: Any, *parameters: Any) -> Any:
    """A C function that is never freed. If `result` is a pointer, it is null or an exception's message."""
    callback = ctypes.CFUNCTYPE(result, *parameters)(functools.partial(_run_callback, function))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))
    return callback


def _run_callback(function: Callable[..., None], *arguments: object) -> int | None:
    try:
        function(*arguments)
    except BaseException as exception:
        return _record_failure(exception)
    return None


def _record_failure(exception: BaseException) -> int:
    _last_failure.exception = exception
    message = "".join(traceback.format_exception_only(exception)).strip()
    _last_failure.message = ctypes.create_string_buffer(message.encode(errors="replace"))
    return ctypes.addressof(_last_failure.message)


def has_failed() -> bool:
    """Whether a callback has raised during this thread's current call."""
    return getattr(_last_failure, "exception", None) is not None


def call_with_callbacks(function: str, *arguments: object) -> None:
    """Calls a function of the C API that may call back, and raises the callback's own exception."""
    _last_failure.exception = None
    with defer_interrupt(_run_callback.__code__):
        try:
            call(function, *arguments)
        finally:
            if (raised := vars(_last_failure).pop("exception", None)) is not None:
                raise raised from raised.__cause__

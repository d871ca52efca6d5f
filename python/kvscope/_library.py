"""Loads libkvscope.so, and turns its conventions into Python's."""

import atexit
import ctypes
import operator
import os
from collections.abc import Iterable, Mapping
from ctypes import byref, c_char_p, c_int, c_void_p
from pathlib import Path
from typing import Any, Self

from ._signals import check_interrupt, raise_pending


class Error(RuntimeError):
    """The library refused a call, or the job failed.

    `kind` is `refused`, `try_again`, `job_failed`, or `exhausted` for a lack of memory or descriptors.
    """

    __module__ = "kvscope"
    kind = "refused"


# By the numbers of `KVScopeGetLastErrorKind`.
_ERROR_KINDS = {2: "try_again", 3: "job_failed", 4: "exhausted"}


PATH = os.environ.get("KVSCOPE_LIBRARY") or str(Path(__file__).with_name("libkvscope.so"))
try:
    # MXNet exports the same names, so ours must stay out of the global scope.
    _library = ctypes.CDLL(PATH, ctypes.RTLD_LOCAL)
except OSError as error:
    raise ImportError(f"{error}; install kvscope with pip, or set KVSCOPE_LIBRARY to libkvscope.so") from None
_library.MXGetLastError.restype = c_char_p


def call(function: str, *arguments: object) -> None:
    """Calls a function of the C API, without the interpreter's lock."""
    if getattr(_library, function)(*arguments) != 0:
        raise_pending()
        error = Error(_library.MXGetLastError().decode(errors="replace"))
        error.kind = _ERROR_KINDS.get(_library.KVScopeGetLastErrorKind(), Error.kind)
        try:
            raise error
        finally:
            # The traceback holds this frame, so the name would keep the caller's objects in a cycle.
            del error


def call_out(kind: Any, function: str, *arguments: object) -> Any:
    """Calls a function whose last argument receives a value of the ctypes type `kind`."""
    out = kind()
    call(function, *arguments, byref(out))
    return out.value


def c_string(value: object) -> bytes:
    """A value as a C string."""
    encoded = os.fsencode(value) if isinstance(value, os.PathLike) else str(value).encode()
    if b"\0" in encoded:
        raise ValueError(f"{value!r} holds a null character")
    return encoded


def checked_int(value: int, what: str, bits: int = 32) -> int:
    """Passes a value that fits a C integer, which ctypes would otherwise cut short in silence."""
    value = operator.index(value)
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise OverflowError(f"{what} is {value}, which does not fit in {bits} bits")
    return value


def enum_index(value: str, what: str, *choices: str) -> int:
    """The position of `value` among the choices."""
    if value not in choices:
        raise ValueError(f"{what} is {value!r}; expected one of {', '.join(choices)}")
    return choices.index(value)


def c_array(kind: Any, items: Iterable[object]) -> Any:
    """A C array."""
    items = tuple(items)
    return (kind * len(items))(*items)


def c_strings(values: Iterable[object]) -> tuple[int, Any]:
    """The count and the array that functions with a list of names take."""
    array = c_array(c_char_p, map(c_string, values))
    return len(array), array


def c_settings(settings: Mapping[str, object]) -> tuple[int, Any, Any]:
    """The count, keys and values that functions with settings take."""
    return (
        len(settings),
        c_array(c_char_p, map(c_string, settings)),
        c_array(c_char_p, map(c_string, settings.values())),
    )


def version() -> str:
    return str(call_out(c_char_p, "KVScopeGetVersion").decode())


class Handle(c_void_p):
    """An object of the library's, which is freed with this."""

    @classmethod
    def create(cls, function: str, *arguments: object) -> Self:
        handle = cls()
        call(function, *arguments, byref(handle))
        return handle


def _destructor(function: str, library: ctypes.CDLL = _library) -> Any:
    """A function of the C API as a method. A `__del__` in Python would swallow a Ctrl-C that came in it."""
    as_method = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
        ("PyInstanceMethod_New", ctypes.pythonapi)
    )
    return as_method(getattr(library, function))


class ArrayHandle(Handle):
    __del__ = _destructor("MXNDArrayFree")


class DLPackHandle(Handle):
    # PyDLL keeps the interpreter's lock, which the deleters of older NumPy releases need.
    __del__ = _destructor("MXNDArrayCallDLPackDeleter", ctypes.PyDLL(PATH, ctypes.RTLD_LOCAL))


class LookupHandle(Handle):
    __del__ = _destructor("KVScopeFreeLookup")


class ProfileHandle(Handle):
    __del__ = _destructor("MXProfileDestroyHandle")


_check = ctypes.CFUNCTYPE(c_int)(check_interrupt)
call("KVScopeSetInterruptCheck", _check)
# A thread that is still waiting must not enter an interpreter that is being torn down.
atexit.register(_library.KVScopeSetInterruptCheck, None)

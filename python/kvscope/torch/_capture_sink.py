"""Gives the spans of `_watch` to the library's profiler, so that they are in every capture that runs."""

import ctypes
import functools

from .._library import PATH
from .._watch.patching import leave_uncompiled

# These calls never wait, so they keep the interpreter's lock.
_library = ctypes.PyDLL(PATH, ctypes.RTLD_LOCAL)
_library.KVScopeRecordSpan.argtypes = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_uint64, ctypes.c_uint64]
_encoded = functools.lru_cache(maxsize=1024)(functools.partial(str.encode, errors="replace"))


class CaptureSink:
    def now(self) -> int:
        time = ctypes.c_uint64()
        _library.KVScopeGetProfilerTime(ctypes.byref(time))
        return time.value

    def span(self, category: str, name: str, start: int, end: int, size: int = 0) -> None:
        _library.KVScopeRecordSpan(_encoded(category), _encoded(name), start, end)

    def activate(self) -> None:
        """A capture says for itself when it runs."""

    def flush(self) -> None:
        """The profiler has a thread for that."""


leave_uncompiled(CaptureSink)

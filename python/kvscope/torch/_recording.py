"""Turns the recorder on, and tells it of the sums and waits that do not pass through PyTorch's dispatcher."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from .. import _watch
from .._watch.trace_file import TraceFile
from ._capture_sink import CaptureSink

_CAPTURES = CaptureSink()


def watch(directory: str | os.PathLike[str] | None = None) -> None:
    """Records this process's steps, phases, collectives and garbage collections, for `kvscope report`.

    With a `directory`, each worker writes a trace there. Without one, they go into whichever captures of
    kvscope's profiler run. Under `kvscope record`, or after a call with a directory, it does nothing.
    """
    if _watch.destination() in (None, _CAPTURES):
        _watch.install(_CAPTURES if directory is None else TraceFile(os.fspath(directory)))


def watch_if_capturing(step: int) -> None:
    """A job that nobody profiles does without the recorder."""
    if _watch.current() is None and _CAPTURES.now():
        _watch.install(_CAPTURES, step)


def skip_to_step(step: int) -> None:
    """Gives the steps of a worker that has joined late the job's numbers."""
    if watcher := _watch.current():
        watcher._step = step


def note_update(optimizer: object) -> None:
    """PyTorch's hooks tell the recorder only of PyTorch's own optimizers."""
    if watcher := _watch.current():
        watcher.note_update(id(optimizer))


def _collectives() -> Any:
    """The recorder may be that of an older `kvscope record`, which lacks this."""
    return getattr(_watch.current(), "collectives", None)


def record_collective(kind: str, group: object, future: object, tensors: Sequence[Any]) -> None:
    """Records a collective that begins now, and ends with its future."""
    if collectives := _collectives():
        collectives.follow(kind, group, future, tensors)


def blocking(wait: Callable[..., Any]) -> Callable[..., Any]:
    """Has the time that the training thread spends in `wait` recorded as blocked."""
    collectives = _collectives()
    return collectives.blocking(wait) if collectives else wait

"""A sink that writes a trace file of its own for each training process. It is whole after every flush."""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import multiprocessing.util
import os
import socket
import sys
import threading
import time

import torch

from .patching import leave_uncompiled, uncompiled
from .watcher import COLLECTIVE, GC, LAUNCH, PHASE, STEP

_FLUSH_PERIOD_NS = 100_000_000
# A process that has no phases flushes when this many spans have gathered.
_MOST_SPANS = 4096
_ENDING = b"\n]}\n"
# Spans of these categories have tracks of their own. The rest go on their threads'.
_TRACKS = {STEP: "steps", PHASE: "phases", GC: "garbage collection", LAUNCH: "launches"}

_quoted = functools.lru_cache(maxsize=1024)(json.dumps)


@uncompiled
def _is_in_group() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


@uncompiled
def _rank_and_size() -> tuple[int, int]:
    if _is_in_group():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else (0, 1)


class TraceFile:
    def __init__(self, directory: str) -> None:
        self._directory = os.path.abspath(directory)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._write_spans)

    def _reset(self) -> None:
        """A forked child is a data loader that records nothing, or a worker with a file of its own."""
        self._path = ""
        # The rank and the job's size that the file was begun with, and whether they can still change.
        self._place: tuple[int, int] | None = None
        self._is_settled = False
        self._file: int | None = None
        self._length = 0
        self._spans: list[tuple[str, str, int, int, int, int]] = []
        self._writing = threading.Lock()
        self._next_flush = 0
        self._tracks: dict[object, str] = {}
        # When each of the collectives' tracks is free.
        self._lanes: list[int] = []

    now = staticmethod(time.monotonic_ns)

    def span(self, category: str, name: str, start: int, end: int, size: int = 0) -> None:
        if self._file is not None:
            self._spans.append((category, name, start, end, size, threading.get_ident()))
            if len(self._spans) >= _MOST_SPANS:
                self._write_spans()

    def activate(self) -> None:
        if self._is_settled:
            return
        place = _rank_and_size()
        if place != self._place:
            self._discard()
            self._place = place
            self._begin(*place)
        self._is_settled = _is_in_group()

    def _discard(self) -> None:
        """What a process did before it learned its rank was a warm-up."""
        if self._file is not None:
            with contextlib.suppress(OSError):
                os.close(self._file)
                os.remove(self._path)
        self._reset()

    def _begin(self, rank: int, size: int) -> None:
        node, host, pid = f"worker{rank}", socket.gethostname(), os.getpid()
        clock = [{"monotonic_us": time.monotonic_ns() // 1000, "unix_us": time.time_ns() // 1000}]
        description = {"version": 1, "node": node, "role": "worker", "rank": rank, "workers": size}
        description.update(host=host, clock=clock)
        name = {"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": node}}
        try:
            os.makedirs(self._directory, exist_ok=True)
            # The time keeps apart the attempts of a job that is restarted in a new container.
            self._path = os.path.join(self._directory, f"{node}.{pid}.{clock[0]['unix_us']}.json")
            self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except OSError as error:
            self._give_up(error)
            return
        # The description comes first, so that a file that is cut short still has it.
        self._append(f'{{"kvscope":{json.dumps(description)},\n"traceEvents":[\n{json.dumps(name)}')
        # A child of `multiprocessing` may leave without running `atexit`'s functions.
        multiprocessing.util.Finalize(None, self._write_spans, exitpriority=0)

    def flush(self) -> None:
        if time.monotonic_ns() >= self._next_flush:
            self._write_spans()

    def _write_spans(self) -> None:
        # A garbage collection or a signal handler may record in the middle of a write.
        if not self._writing.acquire(blocking=False):
            return
        try:
            self._next_flush = time.monotonic_ns() + _FLUSH_PERIOD_NS
            count = len(self._spans)
            lines: list[str] = []
            for category, name, start, end, size, thread in self._spans[:count]:
                key = self._lane(start, end) if category == COLLECTIVE else _TRACKS.get(category, thread)
                place = self._tracks.get(key) or self._add_track(key, lines)
                arguments = f',"args":{{"bytes":{size}}}' if size else ""
                lines.append(
                    f',\n{{"ph":"X","cat":"{category}","name":{_quoted(name)},{place},'
                    f'"ts":{start / 1000:.3f},"dur":{(end - start) / 1000:.3f}{arguments}}}'
                )
            del self._spans[:count]
            self._append("".join(lines))
        finally:
            self._writing.release()

    def _lane(self, start: int, end: int) -> str:
        """Collectives overlap without nesting, so each takes the first track that is free."""
        lane = next((at for at, free in enumerate(self._lanes) if free < start), len(self._lanes))
        self._lanes[lane : lane + 1] = [end]
        return f"collectives ({lane + 1})" if lane else "collectives"

    def _add_track(self, key: object, lines: list[str]) -> str:
        number = len(self._tracks) + 1
        place = self._tracks[key] = f'"pid":{os.getpid()},"tid":{number}'
        threads = {thread.ident: thread.name for thread in threading.enumerate()}
        name = key if isinstance(key, str) else threads.get(key, f"thread {number}")  # type: ignore[call-overload]
        lines.append(f',\n{{"ph":"M","name":"thread_name",{place},"args":{{"name":{_quoted(name)}}}}}')
        return place

    def _append(self, text: str) -> None:
        if self._file is None or not text:
            return
        data = text.encode() + _ENDING
        try:
            written = 0
            while written < len(data):
                written += os.pwrite(self._file, data[written:], self._length + written)
            self._length += len(data) - len(_ENDING)
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        """A profiling failure never ends a job."""
        self._file = None
        print(f"kvscope: recording in {self._directory} has stopped: {error}", file=sys.stderr)


leave_uncompiled(TraceFile)

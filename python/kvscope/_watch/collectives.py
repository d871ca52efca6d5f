"""Records every collective, and when the training thread is blocked on one.

DistributedDataParallel launches its collectives from C++, where no Python function can be replaced. But every
collective passes through PyTorch's dispatcher, so a kernel of ours there sees it and hands it on unchanged.
Only the sums that kvscope's own backend and hook make pass no dispatcher, and those call `follow`.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import time
from typing import Any

import torch
import torch.distributed as dist

from .gpu_clock import Moment
from .patching import Function, is_compiling, leave_uncompiled, patch, patch_waits, uncompiled
from .watcher import BLOCKED, COLLECTIVE, LAUNCH, Watcher

# The operators of the `c10d` library, by their names in a trace.
_OPERATORS = {
    "all_reduce": ["allreduce_", "allreduce_coalesced_"],
    "all_gather": [
        "allgather_",
        "_allgather_base_",
        "allgather_coalesced_",
        "allgather_into_tensor_coalesced_",
    ],
    "reduce_scatter": ["reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"],
    "all_to_all": ["alltoall_", "alltoall_base_"],
    "broadcast": ["broadcast_"],
    "reduce": ["reduce_"],
    "gather": ["gather_"],
    "scatter": ["scatter_"],
    "barrier": ["barrier", "monitored_barrier_"],
    "send": ["send"],
    "recv": ["recv_"],
}
# A program that never waits for its sends must not make us keep them all.
_MOST_UNWAITED = 256
# How long a collective's callback may take to get a core, once the collective has ended.
_CALLBACK_SECONDS = 0.05


def watch(watcher: Watcher) -> None:
    collectives = watcher.collectives = _Collectives(watcher)
    # A library's kernels last as long as it does.
    torch._kvscope_libraries = c10d, functional = [
        torch.library.Library(name, "IMPL") for name in ("c10d", "_c10d_functional")
    ]
    for kind, names in _OPERATORS.items():
        for name in filter(lambda name: hasattr(torch.ops.c10d, name), names):
            operator = getattr(torch.ops.c10d, name).default
            group_at = [argument.name for argument in operator._schema.arguments].index("process_group")
            _intercept(c10d, operator, collectives.timed(kind, group_at, _redispatch(operator)))
    wait_tensor = torch.ops._c10d_functional.wait_tensor.default
    _intercept(functional, wait_tensor, collectives.blocking(_redispatch(wait_tensor)))
    patch_waits(collectives.blocking)
    # DistributedDataParallel waits once in this, for the order of its buckets.
    patch(dist.Reducer, "_rebuild_buckets", collectives.blocking_if_it_launches)


def _redispatch(operator: Any) -> Function:
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    return uncompiled(lambda keys, *arguments: operator.redispatch(keys & below, *arguments))


def _intercept(library: Any, operator: Any, kernel: Function) -> None:
    # Every call passes this key just before its device's kernel, and these operators leave it free.
    library.impl(operator, uncompiled(kernel), "BackendSelect", with_keyset=True)


def _tensors(value: Any) -> list[Any]:
    """An operator's argument is a tensor, a list of them, or a list of such lists."""
    if not isinstance(value, list):
        return [value]
    return [each for inner in value for each in inner] if value and isinstance(value[0], list) else value


def _name(kind: str, group: Any, peer: object) -> str:
    """A name that all the members of a collective share, and no other group's collectives do."""
    if kind in ("send", "recv"):
        ends = (group.rank(), peer) if kind == "send" else (peer, group.rank())
        kind = "send {} to {}".format(*ends)
    if group is dist.group.WORLD:
        return kind
    try:
        # The inner group of kvscope's backend has the name of the one that the program knows.
        group = dist.distributed_c10d._resolve_process_group(group.group_name)
        if group is dist.group.WORLD:
            return kind
        return f"{kind} in group {group.group_name} of rank {min(dist.get_process_group_ranks(group))}"
    except (AttributeError, KeyError, RuntimeError, ValueError):
        return f"{kind} in a group of {group.size()}"


def _start_of(tensor: Any, now: int) -> int:
    """A collective on the CPU begins and ends by the host's clock, whatever a GPU has yet to do."""
    return int(now) if tensor.is_cpu else now


class _Collectives:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._launches = 0
        self._has_callbacks = False
        atexit.register(self._let_callbacks_end)
        # The works that have no future, and end with their wait: each with its name, start and size.
        self._unwaited: dict[int, tuple[object, str, int, int]] = {}

    def timed(self, kind: str, group_at: int, launch: Function) -> Function:
        def kernel(keys: object, *arguments: Any) -> Any:
            sink = self._watcher.sink
            sink.activate()
            start = sink.now()
            outcome = launch(keys, *arguments)
            if start:
                try:
                    work = outcome[-1] if isinstance(outcome, tuple) else outcome
                    self._launched(kind, arguments[:group_at], arguments[group_at:], work, start)
                except Exception:
                    # A collective that we cannot describe must still succeed.
                    return outcome
            return outcome

        return kernel

    def _launched(
        self, kind: str, data: tuple[Any, ...], rest: tuple[Any, ...], work: Any, start: int
    ) -> None:
        watcher = self._watcher
        tensors = _tensors(data[0])
        # A gather has outputs only at its root.
        example = (tensors or _tensors(data[-1]))[0]
        if type(example).__name__ == "FakeTensor" or example.is_meta:
            return
        self._launches += 1
        group = dist.ProcessGroup.unbox(rest[0])
        name = _name(kind, group, rest[1] if kind in ("send", "recv") else None)
        size = 0
        for tensor in tensors:
            size += 0 if tensor.is_sparse else tensor.nbytes
        launched, start = start, _start_of(example, start)
        is_queued = not example.is_cpu and group._get_backend(example.device).name() != "gloo"
        if is_queued and not self._is_on_compute_stream(start):
            watcher.record(LAUNCH, name, start, size)
            return
        if work is None:
            watcher.record(COLLECTIVE, name, start, size)
            watcher.record(BLOCKED, name, launched)
            return
        work = dist.Work.unbox(work)
        try:
            future = work.get_future()
        except RuntimeError:
            self._unwaited[id(work)] = work, name, start, size
            if len(self._unwaited) > _MOST_UNWAITED:
                del self._unwaited[next(iter(self._unwaited))]
            return
        self._has_callbacks = True
        self._follow(name, future, start, size)

    def follow(self, kind: str, group: Any, future: Any, tensors: Any) -> None:
        """Records a collective that begins now, and ends with its future."""
        sink = self._watcher.sink
        sink.activate()
        start = sink.now()
        if start:
            with contextlib.suppress(Exception):
                size = sum(tensor.nbytes for tensor in tensors)
                self._follow(_name(kind, group, None), future, _start_of(tensors[0], start), size)

    def _follow(self, name: str, future: Any, start: int, size: int) -> None:
        watcher = self._watcher
        watcher.begin_collective(future, name, start, size)
        # A subclass's own method may put a callback behind the program's.
        torch._C.Future.add_done_callback(future, functools.partial(watcher.end_collective, future))
        if watcher.is_in_backward and watcher.gradients_done != 0:
            # This runs after the last gradient, and before the callback in which the reducer waits. A
            # checkpoint's inner backward pass runs it early, and then the next launch queues it again.
            # It raises on a thread that is not the pass's, as when a comm hook's callback launches.
            torch.autograd.Variable._execution_engine.queue_callback(self._note_last_gradient)
            watcher.gradients_done = 0

    def _is_on_compute_stream(self, start: int) -> bool:
        """A wait for another stream's collective, as in FSDP, passes no function of ours."""
        edge = self._watcher.last_phase_edge
        return isinstance(start, Moment) and start.stream == getattr(edge, "stream", start.stream)

    def _let_callbacks_end(self) -> None:
        """A thread of gloo's that wants the interpreter while it is being torn down aborts the process."""
        if self._has_callbacks:
            time.sleep(_CALLBACK_SECONDS)

    def _note_last_gradient(self) -> None:
        self._watcher.gradients_done = self._watcher.sink.now()

    def blocking(self, wait: Function) -> Function:
        def timed_wait(*arguments: Any, **options: object) -> Any:
            if is_compiling():
                return wait(*arguments, **options)
            start = self._watcher.sink.now()
            try:
                return wait(*arguments, **options)
            finally:
                unwaited = self._unwaited.pop(id(arguments[0]), None) if arguments else None
                if unwaited:
                    self._watcher.record(COLLECTIVE, *unwaited[1:])
                if self._watcher.is_training_thread():
                    self._watcher.end_wait("collective", start)

        return timed_wait

    def blocking_if_it_launches(self, function: Function) -> Function:
        def timed_function(*arguments: object) -> Any:
            if is_compiling():
                return function(*arguments)
            launches, start = self._launches, self._watcher.sink.now()
            outcome = function(*arguments)
            if self._launches > launches:
                self._watcher.end_wait("collective", start)
            return outcome

        return timed_function


leave_uncompiled(_Collectives)
for _function in (_tensors, _name, _start_of):
    uncompiled(_function)

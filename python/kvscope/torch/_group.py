"""The `torch.distributed` backend. Its sums go to `_sums`, and all else to an `_inner` group."""

import contextlib
import multiprocessing.util
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._library import Error
from .._watch.patching import leave_uncompiled
from ..kv import KVStore
from ..kv._job import join, leave
from ..kv._meeting import Meeting
from ._arrays import can_sum, share_with_servers
from ._futures import callback_depth
from ._inner import inner_group, share_backends
from ._keys import Keys
from ._recording import watch_if_capturing
from ._sums import Summer
from ._transfer import Collective, Cut
from ._waits import count_updates
from ._work import Work, as_native_work

Tensors = Sequence[torch.Tensor]
# The modules from which DistributedDataParallel's reducer is entered: for a backward pass, and under `Join`.
_REDUCER_CALLERS = {"torch.autograd", "torch.autograd.graph", "torch.nn.parallel.distributed"}


def create_group(options: Any, nccl_options: object) -> Any:
    """A round needs every worker of the job, so a smaller group is only an inner group."""
    if os.environ.get("KVSCOPE_MIN_WORKERS"):
        raise Error(
            "the torch.distributed backend `kvscope` cannot run with KVSCOPE_MIN_WORKERS (--min-workers), "
            "because a process group has fixed ranks; train with kvscope.torch.ServerOptimizer instead"
        )
    meeting = Meeting(options.store, options.group_rank, options.group_size, options.timeout)
    if options.global_ranks_in_group and options.group_size < dist.get_world_size():
        return inner_group(meeting, options, nccl_options)
    workers = os.environ.get("DMLC_NUM_WORKER") if os.environ.get("DMLC_ROLE") else None
    if workers and workers != str(meeting.size):
        raise Error(f"the process group has {meeting.size} ranks, but DMLC_NUM_WORKER is {workers}")
    return ProcessGroup(meeting, options, nccl_options)


class _GroupStore(KVStore):
    """A rank leaves without waiting for the others, which may be waiting in gloo for it to be gone."""

    def __init__(self, meeting: Meeting) -> None:
        self._meeting = meeting
        super().__init__("dist_sync")

    def _join(self, name: str) -> c_void_p:
        return join(name, self._meeting)

    def _leave(self, handle: c_void_p) -> None:
        # A failure of the job has reached every collective that it concerned.
        with contextlib.suppress(Error):
            leave(handle, waits=False)


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """PyTorch's C++ finds these methods by name."""

    def __init__(self, meeting: Meeting, options: Any, nccl_options: object) -> None:
        super().__init__(meeting.rank, meeting.size)
        self._inner = inner_group(meeting, options, nccl_options)
        share_backends(self._inner, self)
        self._gloo = self._inner._get_backend(torch.device("cpu"))
        self._store = _GroupStore(meeting)
        self._summer = Summer(self._store)
        count_updates()
        # By the depth of callbacks.
        self._keys: defaultdict[int, Keys] = defaultdict(Keys)
        # A child of `multiprocessing` may leave without running `atexit`'s functions.
        self._close = multiprocessing.util.Finalize(None, _close, (self._summer, self._store), exitpriority=0)
        watch_if_capturing(0)

    def get_group_store(self) -> Any:
        return self._inner.get_group_store()

    def allreduce(self, tensors: Any, *arguments: Any, **keywords: Any) -> Any:
        listed = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        options = _options(dist.AllreduceOptions, *arguments, **keywords)
        if len(listed) != 1 or not _is_sum(listed, options):
            return self._inner.allreduce(tensors, *arguments, **keywords)
        [tensor] = listed
        if not (tensor.is_floating_point() and _is_reducer(sys._getframe().f_back)):
            return self._start("all_reduce", listed, options, listed)
        if tensor.dtype == torch.float16:
            # It may be a bucket that PyTorch's C++ hook has compressed, into a new tensor with no views.
            is_compressed = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2
            work = self._start("all_reduce", listed, options, listed)
            return as_native_work(work) if is_compressed else work
        if torch._C._current_graph_task_id() != -1:
            share_with_servers(tensor)
        return self._start("all_reduce", listed, options, listed, cut=self._keys[callback_depth()].cut_bucket)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Any:
        opts = opts or dist.AllreduceCoalescedOptions()
        if not _is_sum(tensors, opts):
            return self._inner.allreduce_coalesced(tensors, opts)
        return self._start_on_copy("all_reduce", tensors, opts, dict(enumerate(tensors)))

    def reduce(self, tensors: Any, *arguments: Any, **keywords: Any) -> Any:
        options = arguments[0] if arguments else keywords.get("opts")
        is_usual = isinstance(options, dist.ReduceOptions) and 0 <= options.rootRank < self.size()
        if not (is_usual and len(tensors) == 1 and _is_sum(tensors, options)):
            return self._inner.reduce(tensors, *arguments, **keywords)
        assert options
        summed = tensors if options.rootRank == self.rank() else [tensors[0].detach().clone()]
        return self._start("reduce", summed, options, tensors)

    def reduce_scatter(self, outputs: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        options = arguments[0] if arguments else keywords.get("opts")
        is_usual = isinstance(options, dist.ReduceScatterOptions) and len(outputs) == len(inputs) == 1
        is_usual = is_usual and len(inputs[0]) == self.size()
        if not (is_usual and _is_sum([*outputs, *inputs[0]], options)):
            return self._inner.reduce_scatter(outputs, inputs, *arguments, **keywords)
        if outputs[0].shape != inputs[0][self.rank()].shape:
            shapes = tuple(outputs[0].shape), tuple(inputs[0][self.rank()].shape)
            raise ValueError(f"the output has the shape {shapes[0]}, but this rank's input has {shapes[1]}")
        return self._start_on_copy("reduce_scatter", inputs[0], options, {self.rank(): outputs[0]})

    def reduce_scatter_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> Any:
        opts = opts or dist.ReduceScatterOptions()
        work = self._scatter_sums([output], [input], opts)
        return work or self._inner.reduce_scatter_single(output, input, opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:
        opts = opts or dist.ReduceScatterOptions()
        work = self._scatter_sums(outputs, inputs, opts)
        return work or self._inner.reduce_scatter_single_coalesced(outputs, inputs, opts)

    def barrier(self, *arguments: Any, **keywords: Any) -> Any:
        """Like gloo's, it also waits for the collectives before it."""
        work = self._inner.barrier(*arguments, **keywords)
        if not self._summer.is_busy():
            return work

        def finish() -> list[torch.Tensor]:
            if work is not None:
                work.wait()
            return []

        return Work(self._summer.start(Collective("barrier", self, finish, None), [], Keys().cut))

    def shutdown(self) -> None:
        self._close()
        super().shutdown()

    def abort(self) -> None:
        self._summer.close(waits=False)
        self._close()
        super().abort()

    def _scatter_sums(self, outputs: Tensors, inputs: Tensors, options: Any) -> Work | None:
        size = self.size()
        lengths = [output.numel() for output in outputs]
        if [size * length for length in lengths] != [each.numel() for each in inputs]:
            return None
        if not _is_sum([*outputs, *inputs], options):
            return None
        shares = [
            share
            for each, length in zip(inputs, lengths, strict=True)
            for share in each.reshape(size, length)
        ]
        places = {at * size + self.rank(): output for at, output in enumerate(outputs)}
        return self._start_on_copy("reduce_scatter", shares, options, places)

    def _start_on_copy(
        self, kind: str, inputs: Tensors, options: Any, outputs: dict[int, torch.Tensor]
    ) -> Work:
        """Sums the inputs as one tensor. Each output gets the sum of the input with its index."""
        joined = torch.cat([each.data.reshape(-1) for each in inputs])
        sums = joined.split([each.numel() for each in inputs])
        targets = {at: output.data for at, output in outputs.items()}

        def deliver() -> None:
            for at, target in targets.items():
                target.copy_(sums[at].view(target.shape))

        return self._start(kind, [joined], options, list(outputs.values()), deliver)

    def _start(
        self,
        kind: str,
        summed: Tensors,
        options: Any,
        results: Tensors,
        deliver: Callable[[], object] = object,
        cut: Cut | None = None,
    ) -> Work:
        def finish() -> list[torch.Tensor]:
            deliver()
            return list(results)

        depth = callback_depth()
        if not depth:
            watch_if_capturing(0)
        # PyTorch changes a group's timeout through its inner backends.
        timeout = options.timeout if options.timeout > timedelta(0) else self._gloo.options._timeout
        collective = Collective(kind, self, finish, timeout.total_seconds(), shares_keys=cut is None)
        scale = 1 / self.size() if options.reduceOp == dist.ReduceOp.AVG else 1
        work = Work(self._summer.start(collective, summed, cut or self._keys[depth].cut, scale))
        if _may_graphs_wait():
            for result in results:
                torch._C._distributed_c10d._register_work(result, work)
        return work


def _forward(name: str) -> Callable[..., Any]:
    return lambda self, *arguments, **keywords: getattr(self._inner, name)(*arguments, **keywords)


# The base class would run these with the interpreter's lock held, which deadlocks with gloo's threads.
for _name in (
    *("allgather", "all_gather_single_coalesced", "allgather_into_tensor_coalesced"),
    *("all_to_all_single", "alltoall_base", "broadcast", "send", "recv"),
):
    if hasattr(dist.ProcessGroup, _name):
        setattr(ProcessGroup, _name, _forward(_name))
leave_uncompiled(ProcessGroup, with_callees=True)

# Whether a compiled graph may wait for a collective that was started outside it.
_may_graphs_wait = getattr(torch._C._distributed_c10d, "_allow_inflight_collective_as_graph_input", bool)


def _close(summer: Summer, store: KVStore) -> None:
    summer.close()
    store.close()


def _options(kind: Any, opts: Any = None, timeout: timedelta | None = None, op: Any = None) -> Any:
    """`allreduce` takes its options, or else an operation and a timeout."""
    if isinstance(opts, kind):
        return opts
    options = kind()
    if opts is not None or op is not None:
        options.reduceOp = op if opts is None else opts
    if timeout is not None:
        options.timeout = timeout
    return options


def _is_sum(tensors: Tensors, options: Any) -> bool:
    """Whether it is one that the servers make. PyTorch's own backends know what is wrong with the others."""
    if not tensors or not all(map(can_sum, tensors)):
        return False
    first = tensors[0]
    if any((each.dtype, each.device) != (first.dtype, first.device) for each in tensors[1:]):
        return False
    operation = options.reduceOp
    return bool(
        operation == dist.ReduceOp.SUM or (operation == dist.ReduceOp.AVG and first.is_floating_point())
    )


def _is_reducer(caller: Any) -> bool:
    """The reducer is C++, so the calling frame is whatever entered that. A device's thread has none."""
    return caller is None or caller.f_globals.get("__name__") in _REDUCER_CALLERS

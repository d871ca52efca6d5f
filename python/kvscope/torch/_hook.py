"""A hook that averages DistributedDataParallel's buckets through a store of the program's own."""

import functools
import gc
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .._library import Error
from .._watch.patching import leave_uncompiled, uncompiled
from ..kv import KVStore
from ._arrays import can_sum, share_with_servers
from ._keys import bucket_parts
from ._recording import watch_if_capturing
from ._sums import Summer
from ._transfer import Collective


class HookState:
    """What `allreduce_hook` keeps for one model. Models that share a store need different names.

    `process_group` is the model's. With it, a sum has that group's timeout.
    """

    def __init__(self, store: KVStore, name: str = "bucket", process_group: Any = None) -> None:
        if not isinstance(process_group, dist.ProcessGroup | None):
            raise TypeError(f"process_group must be a group that this rank is in, not {process_group!r}")
        if store.is_late or store._was_late:
            raise Error(
                "a worker that joins a running job cannot use allreduce_hook, because the weights and the "
                "optimizer's state are on the other workers; train with kvscope.torch.ServerOptimizer instead"
            )
        self._store = store
        self._name = name
        self._workers = store.num_workers
        self._group = process_group
        self._has_sought_group = process_group is not None
        # Only the servers know how many workers a round of an elastic job has had.
        self._do_servers_divide = store.is_elastic
        self._summer = Summer(store, averages=store.is_elastic)
        # The model regroups its buckets after the first step, and a key cannot change its shape.
        self._keys: dict[tuple[int, int, torch.dtype], str] = {}
        self._steps = 0
        watch_if_capturing(0)

    def _average(self, bucket: dist.GradBucket) -> Any:
        if not self._has_sought_group:
            self._group = _smaller_group_of(bucket)
            self._has_sought_group = True
        gradients = bucket.buffer()
        # A round needs every worker of the job.
        if not can_sum(gradients) or (self._group and self._group.size() != self._workers):
            gradients.div_(dist.get_world_size(self._group))
            work = dist.all_reduce(gradients, group=self._group, async_op=True)
            return work.get_future().then(lambda done: done.value()[0])
        if self._store._optimizers.default:
            raise Error(
                "allreduce_hook needs plain sums, but its store has an optimizer; set that for some keys only"
            )
        place = bucket.index(), gradients.numel(), gradients.dtype
        key = self._keys.setdefault(place, f"{self._name}{len(self._keys)}")
        # A wrapper that compresses a bucket, and a rank that has joined, make a new buffer each time.
        if torch._C._current_graph_task_id() != -1 and gradients.dtype == bucket.parameters()[0].dtype:
            share_with_servers(gradients)
        group = self._group or dist.group.WORLD
        collective = Collective("all_reduce", group, lambda: gradients, self._timeout())
        # The model would wait in C++, where Ctrl-C does not reach and an error loses its type.
        waits = bucket.is_last() and gradients.is_cpu
        scale = 1 if self._do_servers_divide or self._store._is_averaged(key) else 1 / self._workers
        cut = functools.partial(bucket_parts, key)
        future = self._summer.start(collective, [gradients], cut, scale, waits=waits)
        if bucket.is_last():
            watch_if_capturing(self._steps)
            self._steps += 1
        return future

    def _timeout(self) -> float | None:
        if self._group is None:
            return None
        backend = self._group._get_backend(self._group._device_types[0])
        timeout = getattr(getattr(backend, "options", None), "_timeout", None)
        return None if timeout is None else float(timeout.total_seconds())


def allreduce_hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages gradients over the workers: `model.register_comm_hook(HookState(store), allreduce_hook)`."""
    return state._average(bucket)


def _smaller_group_of(bucket: dist.GradBucket) -> Any:
    """The group of the bucket's model, if that leaves some ranks out. A bucket does not say."""
    size = dist.get_world_size()
    if all(group.size() == size for group in dist.distributed_c10d._world.pg_map):
        return None
    groups = _groups_that_average(bucket.parameters()[0])
    if not groups and gc.get_freeze_count():
        gc.unfreeze()
        groups = _groups_that_average(bucket.parameters()[0])
        gc.freeze()
    if len({group.size() for group in groups}) != 1:
        raise Error(
            "allreduce_hook cannot tell which ranks its model is on; give HookState the process_group"
        )
    return groups[0] if groups[0].size() < size else None


def _groups_that_average(parameter: torch.Tensor) -> list[Any]:
    """Those of the models that have this parameter, and a hook."""
    models = [each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel)]
    hooked = [model for model in models if vars(model).get("_comm_hooks")]
    return [model.process_group for model in hooked if any(own is parameter for own in model.parameters())]


leave_uncompiled(HookState, with_callees=True)
uncompiled(allreduce_hook, with_callees=True)

"""A group on PyTorch's own backends, for everything that the servers do not do."""

import os
import socket
from collections import Counter, defaultdict
from typing import Any

import torch
import torch.distributed as dist

from ..kv._meeting import Meeting


def inner_group(meeting: Meeting, options: Any, nccl_options: object) -> Any:
    """It is on gloo. CUDA tensors go to NCCL if each rank can have a GPU, which NCCL requires."""
    types = dist.ProcessGroup.BackendType
    place = meeting.rank, meeting.size
    group = dist.ProcessGroup(meeting.store, *place)
    gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", meeting.store), *place, timeout=options.timeout)
    gloo._set_sequence_number_for_group()
    group._set_default_backend(types.GLOO)
    group._register_backend(torch.device("cpu"), types.GLOO, gloo)
    gpus = [] if _do_ranks_share_gpus() else _visible_gpus()
    if not meeting.decide("gpus", (socket.gethostname(), gpus), has_gpu_for_each_rank):
        group._register_backend(torch.device("cuda"), types.GLOO, gloo)
        return group
    settings: Any = nccl_options or dist.ProcessGroupNCCL.Options()
    settings._timeout = options.timeout
    settings.global_ranks_in_group = options.global_ranks_in_group
    settings.group_name = options.group_id
    nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", meeting.store), *place, settings)
    group._register_backend(torch.device("cuda"), types.NCCL, nccl)
    return group


def share_backends(inner: Any, group: Any) -> None:
    """Lets code that asks `group` for a device's backend find those of `inner`."""
    types = dist.ProcessGroup.BackendType
    group._set_default_backend(types.GLOO)
    for device in inner._device_types:
        backend = inner._get_backend(device)
        group._register_backend(device, types.GLOO if backend.name() == "gloo" else types.NCCL, backend)


def _do_ranks_share_gpus() -> bool:
    """If the whole job's do, then so may those of a group, however few they are."""
    if not dist.is_initialized() or dist.get_backend() != "kvscope":
        return False
    return bool(dist.group.WORLD._get_backend(torch.device("cuda")).name() == "gloo")


def _visible_gpus() -> list[str]:
    """Their names on this host. This must not start CUDA before the program has chosen a device."""
    count = torch.cuda.device_count() if dist.is_nccl_available() else 0
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")[:count]] if listed else list(map(str, range(count)))


def has_gpu_for_each_rank(ranks: list[Any]) -> bool:
    """Takes each rank's host, and the GPUs that it sees."""
    seen: defaultdict[str, set[str]] = defaultdict(set)
    for host, gpus in ranks:
        seen[host].update(gpus)
    counts = Counter(host for host, _ in ranks)
    return all(gpus for _, gpus in ranks) and all(len(seen[host]) >= counts[host] for host in counts)

"""Trains the same model through our backend and through gloo. Each case gives its last weights."""

import contextlib
import copy
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
)
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from .common import flat, groups, rank

WIDTH, STEPS = 136, 4
# Gives a group's hook, and its state.
Hook = Callable[[Any], tuple[object, Callable[..., Any]]]


class Network(torch.nn.Module):  # type: ignore[misc]
    """Its layers are equal, and large enough for shared memory, so that buckets are too."""

    def __init__(self, variant: str = "") -> None:
        super().__init__()
        torch.manual_seed(0)
        self.variant = variant
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm = torch.nn.BatchNorm1d(WIDTH) if variant == "buffers" else torch.nn.Identity()
        self.table = torch.nn.Embedding(8, WIDTH, sparse=True) if variant == "sparse" else None
        if variant == "two types":
            self.layers[1].bfloat16()

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if self.table:
            values = values + self.table(torch.tensor(rank()))
        for at, layer in enumerate(self.layers):
            values = values.to(layer.weight.dtype)
            if self.variant == "checkpoints":
                values = checkpoint(layer, values.requires_grad_(), use_reentrant=True).tanh()
            elif at != {"unused": rank(), "idle": 1}.get(self.variant):
                values = layer(values).tanh()
        return self.norm(values)


def _fit(model: Any, optimizer: Any, steps: int = STEPS, accumulates: bool = False) -> None:
    torch.manual_seed(1 + rank())
    for first, second in torch.randn(steps, 2, 8, WIDTH):
        optimizer.zero_grad()
        if accumulates:
            with model.no_sync():
                (model(first) - first).square().mean().backward()
        (model(second) - second).square().mean().backward()
        optimizer.step()


def ddp(
    group: Any,
    variant: str = "",
    hook: Hook | None = None,
    *,
    joins: int = 0,
    accumulates: bool = False,
    bucket_cap_mb: float = 0.05,
    **options: Any,
) -> torch.Tensor:
    """With `joins`, rank 1 has that many batches fewer, and all then train on together."""
    network = Network(variant)
    model = DistributedDataParallel(network, process_group=group, bucket_cap_mb=bucket_cap_mb, **options)
    if hook:
        model.register_comm_hook(*hook(group))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with model.join() if joins else contextlib.nullcontext():
        _fit(model, optimizer, STEPS - joins * rank(), accumulates)
    if joins:
        _fit(model, optimizer, 2)
    return flat(model)


def _zero(group: Any) -> torch.Tensor:
    model = DistributedDataParallel(Network(), process_group=group)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, process_group=group, lr=1)
    with Join([model, optimizer]):
        _fit(model, optimizer, STEPS - rank())
    return flat(model)


def _built_in_hook(group: Any) -> torch.Tensor:
    model = DistributedDataParallel(Network(), process_group=group, bucket_cap_mb=0.05)
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    _fit(model, torch.optim.SGD(model.parameters(), lr=1))
    return flat(model)


def _compiled(group: Any) -> torch.Tensor:
    """The buffers are broadcast from inside compiled code."""
    model = DistributedDataParallel(Network("buffers"), process_group=group)
    compiled = torch.compile(model, backend="eager")
    _fit(compiled, torch.optim.SGD(model.parameters(), lr=1))
    return flat(model)


def _fsdp(group: Any) -> torch.Tensor:
    model, mesh = Network(), DeviceMesh.from_group(group, "cpu")
    for module in [*model.layers, model]:
        fully_shard(module, mesh=mesh)
    _fit(model, torch.optim.SGD(model.parameters(), lr=1))
    return torch.cat([each.full_tensor().detach().flatten().double() for each in model.parameters()])


def _power_sgd(hook: Callable[..., Any]) -> Hook:
    def make(group: Any) -> tuple[object, Callable[..., Any]]:
        def in_turn(state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
            """On gloo, the sums that several buckets' callbacks start would race."""
            future = hook(state, bucket)
            future.wait()
            return future

        def at_its_own_pace(state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
            time.sleep(0.002 * (bucket.index() % 2 == rank()))
            return hook(state, bucket)

        state = powerSGD_hook.PowerSGDState(group, 2, start_powerSGD_iter=2)
        return state, in_turn if dist.get_backend(group) == "gloo" else at_its_own_pace

    return make


def _with_hook(hook: Callable[..., Any], **options: Any) -> Callable[[Any], torch.Tensor]:
    return functools.partial(ddp, hook=lambda group: (group, hook), **options)


# What DistributedDataParallel can be asked to do. They are run with our hook too.
OPTIONS: dict[str, dict[str, Any]] = {
    "defaults": {"bucket_cap_mb": 25},
    "many buckets": {},
    "bucket views": {"gradient_as_bucket_view": True, "accumulates": True},
    "unused parameters": {"variant": "unused", "find_unused_parameters": True},
    "static graph": {"variant": "two types", "static_graph": True},
    "batched copies": {"batched_grad_copy": True},
    "skipped buckets": {
        "variant": "idle",
        "find_unused_parameters": True,
        "skip_all_reduce_unused_params": True,
    },
    "buffers": {"variant": "buffers"},
    "sparse gradients": {"variant": "sparse"},
    "checkpoints under join": {"variant": "checkpoints", "joins": 2},
    "join": {"joins": 1, "accumulates": True},
    "join at once": {"joins": STEPS, "variant": "unused", "find_unused_parameters": True},
}
CASES: dict[str, Callable[[Any], torch.Tensor]] = {
    **{name: functools.partial(ddp, **options) for name, options in OPTIONS.items()},
    "zero": _zero,
    "fsdp2": _fsdp,
    "compiled": _compiled,
    "built-in hook": _built_in_hook,
    "allreduce hook": _with_hook(default_hooks.allreduce_hook, joins=1),
    "fp16 hook": _with_hook(default_hooks.fp16_compress_hook),
    "fp16 wrapper": _with_hook(default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook)),
    "powerSGD": functools.partial(ddp, hook=_power_sgd(powerSGD_hook.powerSGD_hook)),
    "post-local SGD": lambda group: ddp(
        group,
        hook=lambda _: (
            post_localSGD_hook.PostLocalSGDState(group, group, 2),
            post_localSGD_hook.post_localSGD_hook,
        ),
    ),
}


def _distances(ours: torch.Tensor, expected: torch.Tensor) -> dict[str, float]:
    start = flat(Network())
    moved = (expected[: len(start)] - start).abs().median()
    return {"moved": float(moved), "difference": float((ours - expected).abs().max())}


def through_the_backend() -> dict[str, dict[str, float]]:
    with groups() as (ours, gloo):
        return {name: _distances(train(ours), train(gloo)) for name, train in CASES.items()}


def through_the_hook() -> dict[str, dict[str, float]]:
    """Against PyTorch's own hook, which it stands in for."""
    import kvscope
    from kvscope.torch import HookState, allreduce_hook

    def compare(name: str, wrap: Callable[[Any], Any] = copy.copy, **options: Any) -> dict[str, float]:
        ours = ddp(None, hook=lambda _: (HookState(store, name), wrap(allreduce_hook)), **options)
        assert store.update_count(f"{name}0") > 0
        return _distances(
            ours, ddp(None, hook=lambda _: (None, wrap(default_hooks.allreduce_hook)), **options)
        )

    dist.init_process_group("gloo")
    with kvscope.kv.create("dist_sync") as store:
        seen = {name: compare(name, **options) for name, options in OPTIONS.items()}
        seen["fp16 wrapper"] = compare("half", default_hooks.fp16_compress_wrapper)
    dist.destroy_process_group()
    return seen


def buckets() -> dict[str, Any]:
    """How often each bucket's key is used in 4 steps, and where the gradients then lie."""
    with groups() as (ours, _):
        model = DistributedDataParallel(Network(), bucket_cap_mb=0.05, gradient_as_bucket_view=True)
        _fit(model, torch.optim.SGD(model.parameters(), lr=1))
        address = model.module.layers[0].weight.grad.data_ptr()
        with open("/proc/self/maps") as maps:
            for line in maps:
                start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
                if start <= address < end:
                    break
        count = len(model.reducer._get_zeros_like_grad_buckets())
        rounds = [ours._store.update_count(f"bucket{at}") for at in range(count + 1)]
        return {"rounds": rounds, "is_shared": line.split()[1].endswith("s")}


def with_a_slow_rank(way: str) -> None:
    """Rank 1 takes 150 ms longer to load each batch. A step also reduces its loss in three ways."""

    def load(batch: torch.Tensor) -> torch.Tensor:
        time.sleep(0.15 * rank())
        return batch

    with groups():
        model: Any = Network()
        model = fully_shard(model) if way == "fsdp2" else DistributedDataParallel(model, bucket_cap_mb=0.05)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in torch.utils.data.DataLoader(torch.randn(12, 8, WIDTH), batch_size=None, collate_fn=load):
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            for operation in (dist.ReduceOp.SUM, dist.ReduceOp.AVG, dist.ReduceOp.MAX):
                dist.all_reduce(loss.detach().clone(), operation)
            optimizer.step()

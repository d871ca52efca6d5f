"""The habits of a `torch.nn.Module`. Each runs on a model with our table, and on one with PyTorch's own.

With several workers the models are in DistributedDataParallel.
"""

import copy
import io
import itertools
import math
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import backward
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import kvscope
from kvscope.torch import Embedding, HookState, allreduce_hook

from .common import rank, refusal

ROWS, WIDTH, RATE = 12, 4, 0.1
_numbers = itertools.count()


class Model(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, table: torch.nn.Module) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.table = table
        self.top = torch.nn.Linear(WIDTH, 1)
        self.gain = torch.nn.Parameter(torch.ones(1))

    def forward(self, ids: torch.Tensor, way: str = "plain") -> torch.Tensor:
        def embed(gain: torch.Tensor) -> torch.Tensor:
            return gain * (torch.ones(WIDTH) if way == "no table" else self.table(ids))

        rows = (
            checkpoint(embed, 1 * self.gain, use_reentrant=True) if way == "checkpoint" else embed(self.gain)
        )
        return (self.top(rows) - 1).square().mean()


class Trainer:
    """`kind` is `fixed`, `growing`, or `reference` for PyTorch's table, which the optimizer updates."""

    def __init__(self, store: kvscope.kv.KVStore, kind: str) -> None:
        self.store = store
        self.kind = kind
        self.name = f"habit{next(_numbers)}"
        self.start = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(0))
        if kind == "reference":
            self.table = torch.nn.Embedding(ROWS, WIDTH)
        else:
            size = ROWS if kind == "fixed" else None
            sgd = kvscope.optimizer.SGD(learning_rate=RATE)
            self.table = Embedding(store, self.name, size, WIDTH, optimizer=sgd)
        self.table.load_state_dict({"weight": self.start})
        self.model = Model(self.table)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=RATE)
        self.step_table = getattr(self.table, "step", lambda: None)

    def batches(self, count: int = 3, seed: int | None = None) -> torch.Tensor:
        generator = torch.Generator().manual_seed(rank() if seed is None else seed)
        return torch.randint(ROWS, (count, 6), generator=generator)

    def step(self) -> None:
        self.optimizer.step()
        self.step_table()
        self.model.zero_grad()

    def weights(self) -> list[torch.Tensor]:
        with torch.no_grad():
            return [self.table(torch.arange(ROWS)), self.model.top.weight]


def compare(habit: Callable[[Trainer], object], store: kvscope.kv.KVStore, kind: str) -> None:
    ours, reference = Trainer(store, kind), Trainer(store, "reference")
    results = [habit(trainer) for trainer in (ours, reference)]
    assert_close(*results)
    assert_close(ours.weights(), reference.weights())
    assert (ours.weights()[0] - ours.start).abs().max() > 1e-3


def nan_batch_is_skipped(trainer: Trainer) -> None:
    for ids, set_to_none in zip(trainer.batches(2), [True, False], strict=True):
        (trainer.model(ids) * math.nan).backward()
        trainer.model.zero_grad(set_to_none)
        trainer.model(ids).backward()
        trainer.step()


def zero_grad_discards(trainer: Trainer) -> None:
    for ids, set_to_none in zip(trainer.batches(2), [True, False], strict=True):
        trainer.model(ids).backward()
        trainer.model.zero_grad(set_to_none)
        trainer.step_table()
        trainer.model(ids[:2]).backward()
        trainer.optimizer.zero_grad(set_to_none)
        trainer.model(ids[2:]).backward()
        trainer.step()


def nan_is_never_sent(trainer: Trainer) -> None:
    for ids in trainer.batches():
        if trainer.kind != "reference":
            (trainer.table(ids).sum() * math.nan).backward()
            trainer.step_table()
        trainer.model(ids).backward()
        trainer.step()


def gradients_accumulate(trainer: Trainer) -> None:
    for ids in trainer.batches():
        (trainer.model(ids[:4]) + trainer.model(ids[1:])).backward()
        torch.autograd.grad(trainer.model(ids), list(trainer.model.parameters()))
        for parameter in trainer.model.parameters():
            parameter.grad /= 2
        trainer.model(ids[2:]).backward()
        trainer.step()


def clipping(trainer: Trainer) -> list[torch.Tensor]:
    norms = []
    for ids in trainer.batches():
        trainer.model(ids[:4]).backward()
        trainer.model(ids).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.5))
        trainer.step()
    assert min(norms) > 0.5
    return norms


def _scaled(trainer: Trainer, step: Callable[[Any], object]) -> float:
    """The table's gradient overflows in the first step, and only a dense one in the second."""
    scaler = torch.amp.GradScaler("cpu")
    for at, ids in enumerate(trainer.batches(4)):
        loss = trainer.model(ids)
        if at < 2:
            loss = loss + 1e38 * [trainer.table(ids), trainer.model.top.bias][at].sum()
        scaler.scale(loss).backward()
        step(scaler)
        scaler.update()
        trainer.model.zero_grad()
    return float(scaler.get_scale())


def scaler(trainer: Trainer) -> float:
    return _scaled(trainer, lambda scaler: (scaler.step(trainer.optimizer), trainer.step_table()))


def scaler_with_fused_optimizer(trainer: Trainer) -> float:
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), lr=RATE, fused=True)
    return scaler(trainer)


def scaler_steps_the_table(trainer: Trainer) -> float:
    dense = torch.optim.SGD(trainer.model.top.parameters(), lr=RATE)
    is_reference = trainer.kind == "reference"
    sparse = torch.optim.SGD(trainer.table.parameters(), lr=RATE) if is_reference else trainer.table
    return _scaled(trainer, lambda scaler: (scaler.step(dense), scaler.step(sparse)))


def table_steps_after_zero_grad(trainer: Trainer) -> None:
    """With an optimizer that writes to its gradients, one that lacks the proxy, and a closure."""
    table, top = trainer.table.parameters, trainer.model.top.parameters
    nesterov = {"momentum": 0.9, "nesterov": True, "foreach": True}
    is_reference = trainer.kind == "reference"
    groups = [{"params": table(), **({} if is_reference else nesterov)}, {"params": top(), **nesterov}]
    first, second, third = trainer.batches()
    for ids, parameters in [(first, groups), (second, [*top(), *(table() if is_reference else [])])]:
        trainer.model(ids).backward()
        torch.optim.SGD(parameters, lr=RATE).step()
        trainer.model.zero_grad()
        trainer.step_table()
    torch.optim.SGD(groups, lr=RATE).step(lambda: trainer.model(third).backward())
    trainer.optimizer.zero_grad()
    trainer.step_table()
    assert is_reference or trainer.table.proxy.item() == 0


def nobody_zeroes_the_proxy(trainer: Trainer) -> list[torch.Tensor]:
    norms = []
    for ids in trainer.batches():
        trainer.table(ids).square().sum().backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trainer.table.parameters(), 1))
        trainer.step() if trainer.kind == "reference" else trainer.step_table()
    return norms


def freezing_and_eval_mode(trainer: Trainer) -> None:
    for ids, is_trained in zip(trainer.batches(2), [False, True], strict=True):
        trainer.table.requires_grad_(is_trained)
        trainer.model.eval()(ids).backward()
        trainer.step()


def other_types(trainer: Trainer) -> None:
    ids = trainer.batches()[0]
    if trainer.kind != "reference":
        rows = trainer.table.to(torch.bfloat16)(ids)
        assert_close(rows, trainer.start[ids].bfloat16())
        assert trainer.table.proxy.dtype == torch.float32
    trainer.table(ids).sum().backward()
    trainer.table.float()
    trainer.step()


def state_dict(trainer: Trainer) -> torch.Tensor:
    first, second, _ = trainer.batches(seed=0)
    trainer.model(first).backward()
    trainer.step()
    saved = copy.deepcopy(trainer.model.state_dict())
    # The next lookup of a worker that ran ahead would add rows.
    trainer.store.barrier()
    own = {"table.ids", "table.weight"} if trainer.kind == "growing" else {"table.weight"}
    assert saved.keys() == {"gain", "top.weight", "top.bias", *own}
    trainer.model(second + ROWS * (trainer.kind == "growing") * (second % 2)).backward()
    trainer.step()
    trainer.model.load_state_dict(saved)
    if trainer.store.num_workers == 1:
        assert_close(trainer.model.state_dict(), saved)
        assert refusal(lambda: trainer.table.load_state_dict({"weight": torch.zeros(ROWS, WIDTH + 1)}))
    return saved["table.weight"]


def copies(trainer: Trainer) -> list[list[torch.Tensor]]:
    """Each copy trains on, and leaves the original as it is."""
    ids = trainer.batches()[0]
    trainer.model(ids).backward()
    trainer.step()
    torch.save(trainer.model, file := io.BytesIO())
    file.seek(0)
    trained = []
    for model in (torch.load(file, weights_only=False), copy.deepcopy(trainer.model)):
        model(ids).backward()
        torch.optim.SGD(model.parameters(), lr=RATE).step()
        getattr(model.table, "step", lambda: None)()
        trained.append([model.table(torch.arange(ROWS)), model.top.weight])
    return trained


def overflow_in_an_earlier_pass(trainer: Trainer) -> float:
    scaler = torch.amp.GradScaler("cpu")
    for ids, factor in zip(trainer.batches(2), [1e38, 1], strict=True):
        scaler.scale(trainer.table(ids).sum() * factor).backward()
        scaler.scale(trainer.model(ids)).backward()
        scaler.step(trainer.optimizer)
        trainer.step_table()
        scaler.update()
        trainer.model.zero_grad()
    return float(scaler.get_scale())


def scaled_once_and_unscaled_once(trainer: Trainer) -> None:
    """The table steps once for three batches, and may not before the scaler."""
    scaler = torch.amp.GradScaler("cpu")
    for ids in trainer.batches():
        trainer.optimizer.zero_grad()
        scaler.scale(trainer.table(ids).sum()).backward()
        assert trainer.kind == "reference" or "scaler.step" in str(refusal(trainer.step_table))
        scaler.step(trainer.optimizer)
        scaler.update()
    trainer.step_table()


def swapped_parameters(trainer: Trainer) -> None:
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        trainer.model.float().load_state_dict(trainer.model.state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    trainer.model(trainer.batches()[0]).backward()
    trainer.step()


def backward_imported_early(trainer: Trainer) -> None:
    first, second, _ = trainer.batches()
    backward(trainer.model(first))
    trainer.model.zero_grad()
    backward(trainer.model(second))
    trainer.step()


def another_threads_pass(trainer: Trainer) -> None:
    inside = threading.Barrier(2, timeout=20)
    other = torch.ones(1, requires_grad=True)
    other.register_hook(lambda gradient: (inside.wait(), inside.wait(), gradient)[2])
    trainer.model(trainer.batches()[0]).backward()
    thread = threading.Thread(target=other.backward)
    thread.start()
    inside.wait()
    torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.5)
    inside.wait()
    thread.join()
    trainer.step()


def distributed_checkpoint(trainer: Trainer) -> torch.Tensor:
    saved = copy.deepcopy(get_model_state_dict(trainer.model))
    for ids in trainer.batches(2):
        set_model_state_dict(trainer.model, dict(saved))
        trainer.model(ids).backward()
        trainer.step()
    return saved["table.weight"]


def compiled_step(trainer: Trainer) -> None:
    update = torch.compile(trainer.optimizer.step, backend="eager")
    trainer.model(trainer.batches()[0]).backward()
    (trainer.optimizer.step if trainer.kind == "reference" else update)()
    trainer.optimizer.zero_grad()
    trainer.step_table()


def state_dict_of_a_large_table(trainer: Trainer) -> None:
    trainer.model(trainer.batches()[0]).backward()
    trainer.step()
    trainer.table.max_state_bytes = 4 * ROWS * WIDTH - 1
    dense = {name: each for name, each in trainer.model.named_parameters() if not name.startswith("table")}
    if trainer.kind != "reference":
        assert ".save(" in str(refusal(trainer.model.state_dict))
        assert "table.weight" in trainer.model.load_state_dict(dense, strict=False).missing_keys
        trainer.table.max_state_bytes = 0
        assert trainer.model.state_dict().keys() == dense.keys()
        trainer.model.load_state_dict(dense)


ALONE: list[Callable[[Trainer], object]] = [
    *(nan_batch_is_skipped, zero_grad_discards, nan_is_never_sent, gradients_accumulate, clipping),
    *(scaler, scaler_with_fused_optimizer, scaler_steps_the_table, table_steps_after_zero_grad),
    *(nobody_zeroes_the_proxy, freezing_and_eval_mode, other_types, state_dict, copies),
    *(state_dict_of_a_large_table, compiled_step, overflow_in_an_earlier_pass, swapped_parameters),
    *(scaled_once_and_unscaled_once, backward_imported_early, another_threads_pass, distributed_checkpoint),
]


def _parallel(trainer: Trainer, way: str = "backend", **options: Any) -> Any:
    """The default group is our backend's."""
    group = None if way == "backend" else dist.new_group(backend="gloo")
    model = DistributedDataParallel(trainer.model, process_group=group, **options)
    if way == "hook":
        model.register_comm_hook(HookState(trainer.store, f"{trainer.name}.bucket"), allreduce_hook)
    return model


def _accumulate_without_sync(trainer: Trainer, way: str, **options: Any) -> None:
    model = _parallel(trainer, way, **options)
    for ids in trainer.batches():
        with model.no_sync():
            model(ids[:3]).backward()
        model(ids[2:]).backward()
        model(ids).backward()
        trainer.step()


def with_the_hook(trainer: Trainer) -> None:
    _accumulate_without_sync(trainer, "hook")


def with_the_backend(trainer: Trainer) -> None:
    _accumulate_without_sync(trainer, "backend", gradient_as_bucket_view=True)


def in_an_activation_checkpoint(trainer: Trainer) -> None:
    model = _parallel(trainer)
    for ids in trainer.batches():
        model(ids, "checkpoint").backward()
        trainer.step()


def unused_in_the_last_pass(trainer: Trainer) -> None:
    model = _parallel(trainer, find_unused_parameters=True)
    for ids in trainer.batches():
        with model.no_sync():
            model(ids).backward()
        model(ids, "no table" if rank() else "plain").backward()
        trainer.step()


def overflow_on_one_rank(trainer: Trainer) -> float:
    scaler = torch.amp.GradScaler("cpu")
    model = _parallel(trainer)
    for at, ids in enumerate(trainer.batches()):
        scaler.scale(model(ids) * (1e38 if at == rank() == 1 else 1)).backward()
        scaler.step(trainer.optimizer)
        trainer.step_table()
        scaler.update()
        model.zero_grad()
    return float(scaler.get_scale())


def clipping_on_equal_batches(trainer: Trainer) -> None:
    """Then the mean of the workers' norms is the norm of their mean."""
    model = _parallel(trainer)
    for ids in trainer.batches(seed=0):
        (model(ids) * (1 + rank())).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        trainer.step()


def _join(trainer: Trainer, counts: list[int], lists_table: bool) -> None:
    """The table steps after every second batch."""
    model = _parallel(trainer)
    with Join([model, trainer.table] if lists_table and trainer.kind != "reference" else [model]):
        for first, second in trainer.batches(2 * counts[rank()]).view(-1, 2, 6):
            with torch.no_grad():
                trainer.table(first)
            with model.no_sync():
                model(first).backward()
            model(second).backward()
            trainer.step()
    model(trainer.batches()[0]).backward()
    trainer.step()
    if trainer.kind != "reference":
        assert trainer.store.update_count(trainer.name) == max(counts) + 1


def join_of_the_model(trainer: Trainer) -> None:
    _join(trainer, [4, 1], lists_table=False)


def join_of_the_model_and_table(trainer: Trainer) -> None:
    _join(trainer, [0, 3], lists_table=True)


IN_PARALLEL: list[Callable[[Trainer], object]] = [
    *(with_the_hook, with_the_backend, in_an_activation_checkpoint, unused_in_the_last_pass),
    *(overflow_on_one_rank, clipping_on_equal_batches, state_dict),
    *(join_of_the_model, join_of_the_model_and_table),
]

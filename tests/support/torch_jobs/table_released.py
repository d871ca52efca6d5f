"""Programs for `Embedding(store, name, n, dim, weight)`, which has no parameter. Their results must stay."""

import copy
import itertools
import math
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, JoinHook
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close

from kvscope.kv import KVStore
from kvscope.optimizer import SGD
from kvscope.torch import Embedding

from .common import warning_once

IDS = torch.tensor([1, 2, 2])
_numbers = itertools.count()


class Model(torch.nn.Module):  # type: ignore[misc]
    """Each use of a row adds 1 to its gradient, and the rows start at 0."""

    def __init__(self, store: KVStore, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.name = f"released{next(_numbers)}"
        self.table = Embedding(store, self.name, 3, 1, torch.zeros(3, 1, dtype=dtype))
        store.set_optimizer(SGD(learning_rate=1), keys=self.name)
        self.bias = torch.nn.Parameter(torch.ones(2, dtype=dtype))

    def forward(self, ids: torch.Tensor | None = IDS) -> torch.Tensor:
        return self.bias.sum() + (0 if ids is None else self.table(ids).sum())

    def assert_stepped(self, passes: float) -> None:
        self.table.step()
        assert_close(self.table(torch.arange(3)).flatten().tolist(), [0.0, -1.0 * passes, -2.0 * passes])


def it_adds_no_parameter_and_no_state(store: KVStore) -> None:
    model = Model(store).double()
    assert [name for name, _ in model.named_parameters()] == ["bias"]
    assert model.table(IDS).dtype == torch.float64
    with warning_once("as_parameter=True"):
        assert list(model.state_dict()) == list(get_model_state_dict(model)) == ["bias"]
    model.load_state_dict(model.state_dict())
    assert list(Embedding(store, f"{model.name}.new", 3, 1, as_parameter=True).state_dict()) == ["weight"]


def the_models_habits_do_not_reach_it(store: KVStore) -> None:
    model = Model(store).requires_grad_(False)
    model.bias.requires_grad_()
    with warning_once("clip_grad_norm_"):
        for _ in range(3):
            model().backward()
            assert_close(float(clip_grad_norm_(model.parameters(), 0.1)), math.sqrt(2))
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= parameter.grad
            model.zero_grad()
    model.assert_stepped(3)


def only_a_bad_pass_is_dropped(store: KVStore) -> None:
    model = Model(store)
    model().backward()
    model.table.zero_grad()
    for factor in (1, math.nan, 1, math.inf):
        (model() + factor * model()).backward()
    model.assert_stepped(4)
    twin = copy.deepcopy(model)
    twin().backward()
    twin.assert_stepped(5)


def a_scaler_warns_or_steps_it(store: KVStore) -> None:
    model = Model(store)
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    scaler.scale(model()).backward()
    with warning_once("GradScaler"):
        model.assert_stepped(4)
    scaler.scale(model()).backward()
    scaler.step(torch.optim.SGD(model.parameters()))
    scaler.step(model.table)
    scaler.update()
    model.assert_stepped(5)


def gradients_are_averaged_by_hand(store: KVStore) -> None:
    model = Model(store)
    (model() * 2 * store.rank).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    model.assert_stepped(1)


def one_rank_loads_and_a_step_leaves_it_out(store: KVStore) -> None:
    model = Model(store)
    if store.rank == 0:
        model.load_state_dict(model.state_dict())
    parallel = DistributedDataParallel(model)
    for ids in (IDS, None, IDS):
        parallel(ids).backward()
    model.assert_stepped(2)


def the_model_is_sharded_in_bfloat16(store: KVStore) -> None:
    model = fully_shard(Model(store, torch.bfloat16))
    model().backward()
    model.assert_stepped(1)


def _join(store: KVStore, has_hook: bool) -> None:
    model = Model(store)
    parallel = DistributedDataParallel(model)

    class Stepping(JoinHook):  # type: ignore[misc]
        def main_hook(self) -> None:
            time.sleep(0.01)
            model.table.step()

    joinable: Any = model.table
    if has_hook:
        joinable.join_hook = lambda **_: Stepping()
    with Join([parallel, joinable]):
        for _ in range(1 + 4 * store.rank):
            parallel().backward()
            model.table.step()
    model.assert_stepped(3)
    assert store.update_count(model.name) == 6


def join_with_and_without_a_hook_of_the_programs(store: KVStore) -> None:
    _join(store, has_hook=True)
    _join(store, has_hook=False)


ALONE: list[Callable[[KVStore], None]] = [
    *(it_adds_no_parameter_and_no_state, the_models_habits_do_not_reach_it),
    *(only_a_bad_pass_is_dropped, a_scaler_warns_or_steps_it),
]
IN_PARALLEL: list[Callable[[KVStore], None]] = [
    *(gradients_are_averaged_by_hand, one_rank_loads_and_a_step_leaves_it_out),
    *(the_model_is_sharded_in_bfloat16, join_with_and_without_a_hook_of_the_programs),
]

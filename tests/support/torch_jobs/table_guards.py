"""Unusual tensors and mistaken programs, which must get the right rows, a warning or an error."""

import contextlib
import itertools
import pickle
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from kvscope.kv import KVStore
from kvscope.optimizer import NAG, SGD
from kvscope.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, Table

from .common import refusal, warning_once
from .table_results import Jagged

IDS = torch.tensor([5, 7])
_numbers = itertools.count()


def _table(store: KVStore, kind: Any = Embedding, **settings: Any) -> Any:
    return kind(
        store, f"guard{next(_numbers)}", None, 1, optimizer=SGD(learning_rate=1), init=1.0, **settings
    )


class Hollow(torch.Tensor):  # type: ignore[misc]
    @classmethod
    def __torch_dispatch__(cls, *_: object) -> None:
        raise NotImplementedError


def tensors_whose_memory_lacks_their_values(store: KVStore) -> None:
    table = _table(store, EmbeddingBag, mode="sum")
    table(AsyncCollectiveTensor(IDS), torch.arange(2)).sgn().sum().backward()
    assert table.proxy.grad.item() == 0
    pooled = table(IDS, torch.arange(2), torch.ones(2)._neg_view())
    assert pooled.tolist() == [[-1], [-1]]
    pooled.backward(torch.ones(2, 1)._neg_view())
    table.step()
    assert [each.flatten().tolist() for each in table.state_dict().values()] == [[5, 7], [0, 0]]
    hollow = torch.Tensor._make_wrapper_subclass(Hollow, (2,), dtype=torch.int64)
    assert "Hollow" in str(refusal(lambda: table(hollow, torch.arange(2))))


def jagged_values_have_one_dimension(store: KVStore) -> None:
    tables = EmbeddingBagCollection(store, {"jagged": Table(1)})
    for values, weights in [(IDS[:, None], None), (IDS, torch.ones(2, 0))]:
        batch = Jagged(["jagged"], values, weights, torch.tensor([2]))
        assert "one dimension" in str(refusal(lambda: tables(batch)))  # noqa: B023
    assert list(get_model_state_dict(tables)) == ["jagged.ids", "jagged.weight"]
    assert b"._tables" not in pickle.dumps(tables)


def a_recomputed_lookup_is_no_use(store: KVStore) -> None:
    for is_reentrant in (False, True):
        table = _table(store, admit_after=2)
        for rows in (0, 2):
            gain = torch.ones(1, requires_grad=True)
            checkpoint(lambda gain: gain * table(IDS), gain, use_reentrant=is_reentrant).sum().backward()  # noqa: B023
            table.step()
            assert table.stats().rows == rows


def a_lookup_ends_with_its_graph(store: KVStore) -> None:
    loss = _table(store)(IDS).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert "retain_graph" in str(refusal(loss.backward))


def a_step_after_zero_grad_warns(store: KVStore) -> None:
    table = _table(store)
    with warning_once("zero_grad discarded"):
        for _ in range(2):
            table(IDS).sum().backward()
            table.zero_grad()
            table.step()


def a_table_that_never_learns_warns(store: KVStore) -> None:
    table = _table(store)
    optimizer = torch.optim.SGD(table.parameters())
    with warning_once("their own step"):
        for _ in range(101):
            table(IDS).sum().backward()
            optimizer.step()
    with warning_once("not finite"):
        for _ in range(21):
            (table(IDS).sum() * torch.nan).backward()
            table.step()


def a_refused_collection_can_be_made_again(store: KVStore) -> None:
    for wrong, cause in [(Table(1, optimizer=NAG()), "NAG"), (Table(1, init="zeros"), "init=0.0")]:
        configs = {"b": Table(1), "a": wrong} if wrong.optimizer else {"a": wrong}
        assert cause in str(refusal(lambda: EmbeddingBagCollection(store, configs)))  # noqa: B023
    tables = EmbeddingBagCollection(store, {"b": Table(1), "a": Table(1)})
    assert list(tables({"a": IDS, "b": IDS})) == ["b", "a"]
    with contextlib.suppress(KeyError):
        tables(Jagged(["a", "misspelt"], IDS, None, torch.ones(2)))
        raise AssertionError("a feature was lost")


def errors_of_a_load_reach_every_worker(store: KVStore) -> None:
    for cap in ({"max_rows": 4}, {"max_bytes": 4096}):
        table = _table(store, **cap)
        assert "1000 rows" in str(refusal(lambda: table.load_state_dict({"weight": torch.ones(1000, 1)})))  # noqa: B023
    assert refusal(lambda: table.load("a\0b"))


def a_late_workers_load_loses_nothing(store: KVStore) -> None:
    table = _table(store)
    time.sleep(0.05 * store.rank)
    assert table(IDS[:1] - 5).item() == 1
    table.load_state_dict({"weight": torch.zeros(3, 1)})
    table(IDS[store.rank]).sum().backward()
    table.step()
    assert table.state_dict()["weight"].flatten().tolist() == [0, 0, 0, 0.5, 0.5]


def a_proxy_averaged_by_hand_warns(store: KVStore) -> None:
    table = _table(store)
    table(IDS).sum().backward()
    dist.all_reduce(table.proxy.grad)
    with warning_once("leave the proxy out"):
        table.step()


def a_sharded_proxy_is_refused(store: KVStore) -> None:
    for is_ignored in (False, True):
        table = _table(store)
        model = torch.nn.Sequential(table, torch.nn.Linear(1, 2))
        fully_shard(model, ignored_params={table.proxy} if is_ignored else None)
        model(IDS).sum().backward()
        assert ("ignored_params" in str(refusal(table.step))) != is_ignored


ALONE: list[Callable[[KVStore], None]] = [
    *(tensors_whose_memory_lacks_their_values, jagged_values_have_one_dimension),
    *(a_recomputed_lookup_is_no_use, a_lookup_ends_with_its_graph, a_step_after_zero_grad_warns),
    *(a_table_that_never_learns_warns, a_refused_collection_can_be_made_again),
    errors_of_a_load_reach_every_worker,
]
IN_PARALLEL: list[Callable[[KVStore], None]] = [
    *(errors_of_a_load_reach_every_worker, a_late_workers_load_loses_nothing),
    *(a_proxy_averaged_by_hand_warns, a_sharded_proxy_is_refused),
]

"""Our tables' outputs and trained rows against those of PyTorch's own, and their other calls."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

import kvscope
from kvscope.kv import KVStore
from kvscope.optimizer import SGD
from kvscope.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, Table

from .common import refusal

# Row n of PyTorch's table stands for the nth of these.
IDS = torch.tensor([0, -1, -(2**63), 2**63 - 1, 1, 2**32, 2**32 + 1, *range(100, 117)])
PADDING, WIDTH, BAGS = 1, 5, 7
_numbers = itertools.count()
# Sums are made in another order, and Adam magnifies that. A step moves a row by about 0.1.
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def _name() -> str:
    return f"table{next(_numbers)}"


class _ByHand:
    """An optimizer that PyTorch lacks. `rule` changes the touched rows, and two arrays of their state."""

    def __init__(self, weight: torch.Tensor, rule: Callable[..., None]) -> None:
        self._weight = weight
        self._rule = rule
        self._arrays = [weight.data, torch.zeros_like(weight), torch.zeros_like(weight)]

    def step(self) -> None:
        gradient = self._weight.grad.coalesce()
        for row, values in zip(gradient.indices()[0], gradient.values(), strict=True):
            self._rule(values, *(array[row] for array in self._arrays))


def _row_wise_adagrad(gradient: Any, row: Any, squares: Any, _: Any) -> None:
    squares += gradient.square().mean()
    row -= 0.1 * gradient / (squares + 1e-5).sqrt()


def _ftrl(gradient: Any, row: Any, squares: Any, total: Any) -> None:
    before = squares.sqrt()
    squares += gradient.square()
    total += gradient - (squares.sqrt() - before) * row / 0.1
    row[:] = -functional.softshrink(total, 0.01) / ((1 + squares.sqrt()) / 0.1)


# Our settings, and the reference. MXNet's Adagrad has its epsilon under the root.
OPTIMIZERS: dict[str, tuple[dict[str, float], Callable[[Any], Any]]] = {
    "sgd": ({}, lambda weight: torch.optim.SGD([weight], 0.1)),
    "adagrad": (
        {"eps": 1e-3},
        lambda weight: torch.optim.Adagrad([weight], 0.1, initial_accumulator_value=1e-3, eps=0),
    ),
    "adam": ({"epsilon": 1e-4}, lambda weight: torch.optim.SparseAdam([weight], 0.1, eps=1e-4)),
    "groupadagrad": ({}, lambda weight: _ByHand(weight, _row_wise_adagrad)),
    "ftrl": ({}, lambda weight: _ByHand(weight, _ftrl)),
}


def _bags(seed: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Rows, offsets and weights. The first bag and the last are empty, and the second repeats an id."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.tensor([0, 6, *torch.randint(4, [BAGS - 3], generator=generator), 0])
    rows = torch.randint(len(IDS), [int(lengths.sum())], generator=generator)
    rows[:6] = torch.tensor([0, 1, 2, 3, 3, 1])
    return rows, lengths.cumsum(0) - lengths, torch.randn(len(rows), generator=generator)


def trains_as_pytorch(store: KVStore, optimizer: str) -> None:
    """Three tables: of sums, of means with padding, and one that a weighted and a plain feature share."""
    settings, make_reference = OPTIMIZERS[optimizer]
    ours = kvscope.optimizer.create(optimizer, learning_rate=0.1, **settings)
    sums, means, shared = _name(), _name(), _name()
    configs = {
        sums: Table(WIDTH, optimizer=ours),
        means: Table(3, optimizer=ours, init="uniform", pooling="mean", padding_idx=int(IDS[PADDING])),
        shared: Table(1, optimizer=ours, init=0.5, features=["weighted", "plain"]),
    }
    tables = EmbeddingBagCollection(store, configs)
    table_of = {sums: sums, means: means, "weighted": shared, "plain": shared}

    def rows() -> dict[str, torch.Tensor]:
        with torch.no_grad():
            return {table_of[name]: each for name, each in tables(dict.fromkeys(table_of, IDS)).items()}

    start = rows()
    references = {
        name: torch.nn.EmbeddingBag.from_pretrained(
            start[name].clone(),
            freeze=False,
            sparse=True,
            mode=config.pooling,
            padding_idx=config.padding_idx and PADDING,
        )
        for name, config in configs.items()
    }
    optimizers = [make_reference(each.weight) for each in references.values()]
    for step in range(4):
        # In one step only rank 0 has a batch.
        for worker in range(1 if step == 2 else store.num_workers):
            bags = {name: _bags(100 * step + 10 * worker + at) for at, name in enumerate(table_of)}
            weights = [bags["weighted"][2].clone().requires_grad_() for _ in range(2)]
            expected = {
                name: references[table_of[name]](*each[:2], weights[0] if name == "weighted" else None)
                for name, each in bags.items()
            }
            (torch.cat(list(expected.values()), 1).sin().sum() / store.num_workers).backward()
            if worker == store.rank:
                batch = {name: (IDS[each[0]], each[1]) for name, each in bags.items()}
                pooled = tables({**batch, "weighted": (*batch["weighted"], weights[1])})
                torch.cat(list(pooled.values()), 1).sin().sum().backward()
                assert_close(pooled, expected)
                assert_close(weights[1].grad / store.num_workers, weights[0].grad)
        tables.step()
        for reference, each in zip(references.values(), optimizers, strict=True):
            each.step()
            reference.zero_grad()
    assert_close(rows(), {name: each.weight for name, each in references.items()})
    assert all((each - start[name]).abs().max() > 0.05 for name, each in rows().items())


def _alike(store: KVStore, size: int | None, kind: str, calls: list[Any], **options: Any) -> None:
    """Trains one of our modules and PyTorch's of the same name on the arguments of some calls."""
    reference = getattr(torch.nn, kind)(len(IDS), WIDTH, **options)
    ours = getattr(kvscope.torch, kind)(store, _name(), size, WIDTH, optimizer=SGD(), **options)
    ours.load_state_dict(reference.state_dict())
    optimizer = torch.optim.SGD(reference.parameters(), 0.01)
    for arguments in calls:
        results = []
        for module in (ours, reference):
            own: list[Any] = [each if each is None else each.clone() for each in arguments]
            weights = [each.requires_grad_() for each in own[2:]]
            # In place, and with a gradient whose strides are 0.
            output = module(*own).mul_(3)
            output.sum().backward()
            results.append([output, *(each.grad for each in weights)])
        assert_close(*results)
        ours.step()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(ours.state_dict()["weight"], reference.weight)


def call_forms(store: KVStore, kind: str) -> None:
    size = len(IDS) if kind == "fixed" else None
    rows, offsets, weights = _bags(0)
    square = rows[:6].view(3, 2)
    nothing = rows[:0]
    plain = [(rows, offsets), (rows.int(), offsets.int()), (square,), (square.T,), (nothing, offsets[:1])]
    weighted = [(rows, offsets, weights), (square, None, weights[:6].view(3, 2))]
    for padding in (None, PADDING):
        shapes = [(rows,), (square.T[None],), (rows[3],), (nothing,)]
        _alike(store, size, "Embedding", shapes, padding_idx=padding)
        _alike(store, size, "EmbeddingBag", plain, padding_idx=padding)
        _alike(store, size, "EmbeddingBag", plain + weighted, mode="sum", padding_idx=padding)
    ends = functional.pad(offsets, (0, 1), value=len(rows))
    _alike(store, size, "EmbeddingBag", [(rows, ends), (square,)], include_last_offset=True)


def bad_bags_change_nothing(store: KVStore) -> None:
    good, bad = _name(), _name()
    tables = EmbeddingBagCollection(store, dict.fromkeys([good, bad], Table(2, optimizer=SGD())))
    ids = torch.arange(3)
    for offsets in ([1, 2], [0, 2, 1], [0, 4], [0, -1], []):
        bags = ids, torch.tensor(offsets, dtype=torch.int64)
        assert "offset" in str(refusal(lambda: tables({good: ids, bad: bags})))  # noqa: B023
        for size in (3, None):
            bag = EmbeddingBag(store, _name(), size, 2)
            assert "offset" in str(refusal(lambda: bag(*bags)))  # noqa: B023
    for each, cause in [
        (ids.float(), "int32"),
        ((ids, torch.zeros(1)), "int32"),
        ((ids, ids, torch.ones(2)), "shape"),
        ((ids[None], ids), "dimension"),
    ]:
        assert cause in str(refusal(lambda: tables({good: ids, bad: each})))  # noqa: B023
    wide = {f"{good}.weight": torch.ones(3, 2), f"{bad}.weight": torch.ones(3, 3)}
    assert "width 2" in str(refusal(lambda: tables.load_state_dict(wide)))
    tables.step()
    assert [each.rows for each in tables.stats().values()] == [0, 0]


def only_training_creates_rows(store: KVStore) -> None:
    table = Embedding(store, _name(), None, 2, init=("uniform", 3, 4), padding_idx=-1, dtype=torch.bfloat16)
    ids = torch.tensor([2**64 - 1, 2**63, 7], dtype=torch.uint64)
    with torch.no_grad():
        first = table(ids)
    table.eval()(ids)
    table.train().requires_grad_(False)(ids)
    assert table.stats().rows == 0
    assert_close(table.requires_grad_()(ids.view(torch.int64)), first)
    assert table.state_dict()["ids"].tolist() == [-(2**63), 7]
    assert first[0].tolist() == [0, 0]
    assert ((first[1:] >= 3) & (first[1:] <= 4) & (first[1:] == first[1:].bfloat16())).all()


def prefetched_rows_are_no_staler_than_asked(store: KVStore) -> None:
    name = _name()
    tables = EmbeddingBagCollection(store, {name: Table(1, optimizer=SGD(learning_rate=1), init=0.0)})
    ids = torch.tensor([5])

    def missed_steps(steps: int, between: Callable[[], object] = object, **bound: int) -> float:
        tables.prefetch({name: ids}, **bound)
        # Requests are served in order, so once this returns no later step can get into the rows.
        tables.stats()
        store.barrier()
        for _ in range(steps):
            tables({name: ids.clone()})[name].sum().backward()
            tables.step()
        between()
        return float((tables({name: ids})[name] - tables({name: ids})[name]).item())

    assert [missed_steps(steps) for steps in range(3)] == [0, 1, 0]
    assert [missed_steps(steps, max_staleness=2) for steps in (2, 3)] == [2, 0]
    assert missed_steps(1, max_staleness=0) == 0
    assert missed_steps(1, lambda: ids.add_(1)) == 0


class Jagged:
    """The part of TorchRec's KeyedJaggedTensor that tables use."""

    def __init__(self, keys: list[str], values: Any, weights: Any, lengths: Any) -> None:
        self.keys = lambda: keys
        self.values = lambda: values
        self.weights_or_none = lambda: weights
        self.lengths = lambda: lengths


def jagged_tensors(store: KVStore, kind: Any = Jagged) -> None:
    names = [_name(), _name()]
    tables = EmbeddingBagCollection(store, dict.fromkeys(names, Table(WIDTH)))
    keys = [names[1], "another module's", names[0]]
    rows, offsets, weights = zip(*map(_bags, range(3)), strict=True)
    lengths = [each.diff(append=torch.tensor([len(ids)])) for each, ids in zip(offsets, rows, strict=True)]
    for factors in (None, torch.cat(weights).requires_grad_()):
        batch = kind(keys, IDS[torch.cat(rows)], weights=factors, lengths=torch.cat(lengths).int())
        parts = [None] * 3 if factors is None else factors.split(list(map(len, rows)))
        expected = tables({keys[at]: (IDS[rows[at]], offsets[at], parts[at]) for at in (0, 2)})
        tables.prefetch(batch)
        pooled = tables(batch)
        assert_close(pooled, expected)
    gradients = [torch.autograd.grad(each[names[0]].sum(), factors) for each in (pooled, expected)]
    assert_close(*gradients)


def tables_take_the_stores_optimizer(store: KVStore) -> None:
    with KVStore(store.type) as own:
        early = Embedding(own, "early", None, 1, init=0.0)
        own.set_optimizer(kvscope.optimizer.NAG())
        assert "optimizer of its own" in str(refusal(early.step))
        own.set_optimizer(shared := SGD(learning_rate=1))
        late, apart = (Embedding(own, name, None, 1, init=0.0) for name in ("late", "apart"))
        own.set_optimizer(alone := SGD(learning_rate=100), keys="apart")

        def train() -> list[float]:
            for table in (early, late, apart):
                table(IDS[:1]).sum().backward()
                table.step()
            return [table(IDS[:1]).item() for table in (early, late, apart)]

        assert train() == [-1, -1, -100]
        shared.set_learning_rate(2)
        alone.set_learning_rate(200)
        assert train() == [-3, -3, -300]
        own.reset_optimizer("apart")
        assert train() == [-5, -5, -302]


def an_old_checkpoint_loads_on_request(store: KVStore) -> None:
    """It is loaded beside a key that it lacks, as the hook's are."""
    adagrad = kvscope.optimizer.AdaGrad(learning_rate=1)
    path = Path(f"{_name()}.safetensors")

    def collection(own: KVStore, **widths: int) -> EmbeddingBagCollection:
        own.init("bucket0", torch.zeros(1))
        configs = {name: Table(width, optimizer=adagrad, init=0.0) for name, width in widths.items()}
        return EmbeddingBagCollection(own, configs)

    def train(tables: EmbeddingBagCollection) -> torch.Tensor:
        tables({"kept": IDS})["kept"].sum().backward()
        tables.step()
        return tables({"kept": IDS})["kept"]

    with KVStore(store.type) as first, KVStore(store.type) as second:
        old = collection(first, kept=2, dropped=2, widened=2)
        for delta in (False, True):
            train(old)
            old.save(path, delta=delta)
        new = collection(second, kept=2, added=2, widened=3)
        assert str(path) in str(refusal(lambda: new.load(path)))
        assert new.stats()["kept"].rows == 0
        assert new.load(path, strict=False) == (["added"], ["dropped"], ["widened"])
        # This leaves the optimizer's state alone, as the rows are the same.
        new.load_state_dict(
            old_rows := {k: v for k, v in old.state_dict().items() if "kept" in k}, strict=False
        )
        assert len(old_rows["kept.ids"]) == len(IDS)
        assert_close(train(new), train(old))
        new.export("served.safetensors")
        second.barrier()
        assert b'"kept.weight"' in Path("served.safetensors").read_bytes()


def a_fixed_table_is_saved_by_name(store: KVStore) -> None:
    name = _name()
    table = Embedding(store, name, 3, 1, torch.zeros(3, 1), optimizer=SGD(learning_rate=1))
    for step in range(2):
        table(torch.tensor([1])).sum().backward()
        table.step()
        if step == 0:
            table.save(name)
    assert table.load(name) == ([], [], [])
    assert table.state_dict()["weight"].flatten().tolist() == [0, -1, 0]

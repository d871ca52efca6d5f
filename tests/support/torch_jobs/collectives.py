"""Runs each collective on our backend and on gloo, and compares."""

import gc
import itertools
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from .common import groups, held_by_servers, rank, refusal, wait_for_file, without_inner_sums

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
SUMMED = [*FLOATS, torch.int64, torch.int32, torch.int8, torch.uint8]
LAYOUTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "contiguous": torch.clone,
    "transposed": lambda values: values.T.contiguous().T,
    "strided": lambda values: values.repeat_interleave(2, dim=1)[:, ::2],
}
# It makes a tensor with this many times the usual rows. Each has other values.
Make = Callable[..., torch.Tensor]


def _calls(size: int) -> dict[str, Callable[[Make], tuple[Any, ...]]]:
    """Each function's arguments."""

    def several(make: Make) -> list[torch.Tensor]:
        return [make() for _ in range(size)]

    return {
        "all_reduce": lambda make: (make(),),
        "all_reduce_coalesced": lambda make: ([make(), make(2)],),
        "reduce": lambda make: (make(), 1),
        "reduce_scatter": lambda make: (make(), several(make)),
        "reduce_scatter_single": lambda make: (make(), make(size)),
        "broadcast": lambda make: (make(), 1),
        "all_gather": lambda make: (several(make), make()),
        "all_gather_single": lambda make: (make(size), make()),
        "gather": lambda make: (make(), several(make) if rank() == 0 else None, 0),
        "scatter": lambda make: (make(), several(make) if rank() == 0 else None, 0),
        "all_to_all_single": lambda make: (make(size), make(size)),
    }


def _outcome(name: str, group: Any, dtype: Any, rows: int, layout: str, **options: Any) -> Any:
    """The arguments afterwards, or the type of the error."""
    counter = itertools.count()

    def make(times: int = 1) -> torch.Tensor:
        # Multiples of the ranks' count, so that every sum and average is exact. The 8-bit sums wrap around.
        step = 48 if dtype.itemsize == 1 else 4 * group.size()
        values = (torch.arange(times * rows * 5) + next(counter) + rank()) % 3 * step
        return LAYOUTS[layout](values.to(dtype).view(times * rows, 5))

    arguments = _calls(group.size())[name](make)
    try:
        work = getattr(dist, name)(*arguments, group=group, **options)
        assert (work is not None) == options["async_op"]
        if work:
            work.wait()
    except (RuntimeError, ValueError) as error:
        return type(error).__name__
    # gloo leaves partial sums on the other ranks.
    return None if name == "reduce" and rank() != 1 else [each for each in arguments if each is not None]


def _compare(name: str, gloo: Any, dtype: Any, rows: int, layout: str, **options: Any) -> bool:
    """Says whether the call succeeded."""
    ours = _outcome(name, dist.group.WORLD, dtype, rows, layout, **options)
    # gloo sums the memory that lies between a tensor's elements, so it gets the same values without gaps.
    expected = _outcome(name, gloo, dtype, rows, "contiguous" if "reduce" in name else layout, **options)
    case = f"{name} of {dtype}, {rows} rows, {layout}, {options}"
    if isinstance(expected, str) or isinstance(ours, str):
        assert ours == expected, f"{case}: {ours} against {expected}"
        return False
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, msg=lambda text: f"{case}: {text}")
    return True


def every_collective() -> dict[str, int]:
    """How many calls of each succeeded."""
    warnings.simplefilter("ignore", FutureWarning)
    with groups() as (ours, gloo):
        counts = dict.fromkeys(_calls(0), 0)
        for name in counts:
            others = [torch.bool, torch.complex64] if name in ("all_reduce", "broadcast") else []
            for at, dtype in enumerate(SUMMED + others):
                counts[name] += _compare(name, gloo, dtype, 3, "contiguous", async_op=at % 2 == 0)
            layouts = list(LAYOUTS) if "reduce" in name else ["contiguous"]
            for rows, layout, async_op in itertools.product([0, 7], layouts, [False, True]):
                counts[name] += _compare(name, gloo, torch.float32, rows, layout, async_op=async_op)
            for operation in ("AVG", "MAX", "PRODUCT") if "reduce" in name else ():
                options = {"op": getattr(dist.ReduceOp, operation), "async_op": False}
                counts[name] += _compare(name, gloo, torch.float64, 3, "contiguous", **options)
        # Whole pieces, and one for each digit.
        assert _compare("all_reduce", gloo, torch.float32, 0x312345 // 5, "contiguous", async_op=True)
        with without_inner_sums():
            for name, dtype in itertools.product([name for name in counts if "reduce" in name], SUMMED):
                _outcome(name, ours, dtype, 3, "strided", async_op=False)
            _outcome("all_reduce", ours, torch.float16, 3, "strided", async_op=False, op=dist.ReduceOp.AVG)
    return counts


def other_calls() -> None:
    with groups() as (ours, _):
        mine, total = rank() + 1.0, 3.0
        objects: list[Any] = [None, None]
        dist.all_gather_object(objects, rank())
        assert objects == [0, 1]
        sent, received = torch.tensor([mine]), torch.zeros(1)
        pair = [dist.P2POp(dist.isend, sent, 1 - rank()), dist.P2POp(dist.irecv, received, 1 - rank())]
        for work in dist.batch_isend_irecv(pair):
            work.wait()
        assert received == total - mine
        # gloo's threads take the interpreter's lock to free these, so a launch must not hold it.
        for _ in range(300):
            assert functional.all_gather_single(sent + 0, 0, ours).sum() == total
        sparse = torch.tensor([0, mine]).to_sparse()
        dist.all_reduce(sparse)
        assert sparse.to_dense().tolist() == [0, total]

        with without_inner_sums():
            scalar, parameter = torch.tensor(mine), torch.nn.Parameter(torch.tensor([mine]))
            ours.allreduce(scalar, dist.ReduceOp.AVG).wait()
            assert ours.allreduce([parameter]).get_future().wait()[0] is parameter
            assert (scalar.item(), parameter.item(), parameter._version) == (total / 2, total, 0)
            with torch.inference_mode():
                strided = torch.full((4,), mine)[::2]
                dist.all_reduce(strided)
            assert strided.tolist() == [total] * 2
            assert functional.all_reduce(sent, "sum", ours).tolist() == [total]
            shares = functional.reduce_scatter_tensor(torch.tensor([mine, 10 * mine]), "sum", 0, ours)
            assert shares.tolist() == [total * 10 ** rank()]
            with dist._coalescing_manager(ours):
                dist.all_reduce(sent)
                dist.all_reduce(received)
            assert sent == received == total
        sent.untyped_storage().resize_(0)
        assert "shape" in str(refusal(lambda: dist.reduce_scatter(torch.ones(2), [torch.ones(3)] * 2)))
        assert refusal(lambda: dist.reduce_scatter_single(torch.ones(2), torch.ones(5)))


def works() -> None:
    """Rank 1 starts nothing until rank 0 has started all, so a launch that waited would hang."""
    with groups():
        if rank() == 1:
            wait_for_file("started")
        tensors = [torch.full((length,), rank() + 1.0) for length in (3, 70_000, 3, 3)]
        started = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        has_run, order = threading.Event(), []

        def sum_again(future: Any) -> torch.Tensor:
            order.append("then")
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        chained = started[0].get_future().then(sum_again).then(lambda future: future.value() + 1)
        failed = started[1].get_future().then(lambda _: 1 / 0)
        started[2].get_future().add_done_callback(lambda _: order.append("done"))
        started[2].get_future().add_done_callback(lambda _: has_run.set())
        barrier = dist.barrier(async_op=True)
        if rank() == 0:
            assert not any(work.is_completed() for work in started)
            assert "timed out" in str(refusal(lambda: started[0].wait(dist.default_pg_timeout / 1e6)))
            Path("started").touch()
        barrier.wait()
        assert all(work.is_completed() for work in started)
        assert tensors[3].tolist() == [3] * 3
        assert has_run.wait(60)
        assert order == ["then", "done"]
        assert torch.futures.wait_all([chained])[0].tolist() == [7] * 3
        try:
            torch.futures.wait_all([failed])
        except ZeroDivisionError:
            return
        raise AssertionError("a callback's error was lost")


class Tagged(torch.Tensor):  # type: ignore[misc]
    pass


def whatever_the_timing() -> None:
    """Ranks agree on a sum's keys although a future has ended on one and not yet on the other."""
    with groups():
        first, in_callback, in_main = torch.ones(4), torch.ones(16), torch.full((16,), 100.0)
        if rank() == 1:
            wait_for_file("added")
        future = dist.all_reduce(first, async_op=True).get_future()
        if rank() == 1:
            future.wait()
        has_started, works = threading.Event(), []

        def start_another(_: object) -> None:
            works.append(dist.all_reduce(in_callback, async_op=True))
            has_started.set()

        future.add_done_callback(start_another)
        Path("added").touch()
        has_started.wait()
        dist.all_reduce(in_main.as_subclass(Tagged) if rank() else in_main)
        works[0].wait()
        assert (in_callback[0], in_main[0]) == (2, 200)

        # PyTorch itself runs this callback, on the thread that has ended the future.
        if rank() == 1:
            wait_for_file("collected")
        collected = torch.futures.collect_all([dist.all_reduce(first, async_op=True).get_future()])
        summed = collected.then(lambda _: dist.all_reduce(in_main))
        Path("collected").touch()
        summed.wait()
        assert in_main[0] == 400


def different_sizes(lengths: list[int]) -> str | None:
    with groups():
        for length in (16, 1) * 4:
            dist.all_reduce(torch.ones(length))
        return refusal(lambda: dist.all_reduce(torch.ones(lengths[rank()])))


def changing_sizes() -> list[tuple[int, int]]:
    """What the servers hold after some tensors, after more, and after each of some models."""
    held = []
    with groups():
        generator = torch.Generator().manual_seed(0)
        for count in (150, 150):
            for length in torch.randint(1, 1 << 16, [count], generator=generator).tolist():
                values = torch.arange(length, dtype=torch.int32)
                dist.all_reduce(values)
                assert values.equal(2 * torch.arange(length, dtype=torch.int32))
            held.append(held_by_servers())
        for widths in (range(4000, 4020), range(4020, 4040)):
            for width in widths:
                model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(width, 16, bias=False))
                model(torch.full((width,), 2.0 * rank())).sum().backward()
                assert model.module.weight.grad.unique().tolist() == [1]
            held.append(held_by_servers())
    return held


def subgroups() -> dict[str, Any]:
    """Four ranks. Each model's gradient is its group's average of the ranks."""
    import kvscope
    from kvscope.torch import HookState, allreduce_hook

    def gradient(group: Any, state: HookState | None = None) -> float:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
        if state:
            model.register_comm_hook(None, lambda _, bucket: allreduce_hook(state, bucket))
            gc.freeze()
        model(torch.tensor([float(rank())])).backward()
        return float(model.module.weight.grad)

    with groups() as (ours, gloo), kvscope.kv.create("dist_sync") as store:
        pair, _ = dist.new_subgroups(2)
        everyone = dist.new_group()
        seen = {
            "backend on a pair": gradient(pair),
            "hook given a pair": gradient(pair, HookState(store, "a", pair)),
            "hook left to find a pair": gradient(pair, HookState(store, "b")),
        }
        with without_inner_sums():
            seen["backend on all"] = gradient(everyone)
            seen["hook on all"] = gradient(gloo, HookState(store, "c", gloo))
            # Two groups' sums need not be in one order.
            tensors = {ours: torch.tensor([1.0]), everyone: torch.tensor([10.0])}
            order = list(tensors)[:: 1 if rank() % 2 else -1]
            for work in [dist.all_reduce(tensors[group], group=group, async_op=True) for group in order]:
                work.wait()
        assert [tensor.item() for tensor in tensors.values()] == [4, 40]
        dist.destroy_process_group(everyone)
        time.sleep(0.01 * rank())
        assert gradient(ours) == 1.5
    return seen

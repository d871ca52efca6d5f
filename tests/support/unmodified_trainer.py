"""A two-rank job that knows nothing of kvscope, and does what a recorder could break. Rank 1 loads slowly."""

import copy
import importlib.util
import os
import pickle
import time
from typing import Any

import torch
import torch.distributed as dist


class Data(torch.utils.data.Dataset):  # type: ignore[misc]
    def __len__(self) -> int:
        return 24

    def __getitem__(self, _: int) -> torch.Tensor:
        time.sleep(0.04 * int(os.environ["RANK"]))
        return torch.randn(4, 8)


def annotated(values: torch.Tensor) -> torch.Tensor:
    with torch.autograd.profiler.record_function("scripted"):
        return values + 1


def use_every_collective(rank: int) -> None:
    mine, both = torch.tensor([rank + 1.0]), torch.zeros(2)
    dist.all_gather_into_tensor(both, mine)
    assert both.tolist() == [1, 2]
    objects: list[Any] = [None, None]
    dist.all_gather_object(objects, f"rank {rank}")
    assert objects == ["rank 0", "rank 1"]
    dist.all_reduce(mine, dist.ReduceOp.MAX, group=dist.new_group([0, 1]), async_op=True).wait()
    assert mine.item() == 2
    (dist.recv if rank else dist.send)(mine.add_(10 * (1 - rank)), 1 - rank)
    assert mine.item() == 12
    dist.monitored_barrier()


def main() -> None:
    assert importlib.util.find_spec("kvscope") is None
    dist.init_process_group("gloo")
    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizers = [torch.optim.SGD(part.parameters(), lr=0.01) for part in (layers[:1], layers[1:])]
    # A step has two batches and two optimizers.
    for at, batch in enumerate(torch.utils.data.DataLoader(Data(), batch_size=None)):
        if at % 2 == 0:
            with model.no_sync():
                model(batch).sum().backward()
            continue
        model(batch).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    use_every_collective(dist.get_rank())
    assert len(list(torch.utils.data.DataLoader(range(2), num_workers=1))) == 2
    assert torch.jit.script(annotated)(torch.zeros(1)).item() == 1
    assert torch.compile(annotated, backend="eager", fullgraph=True)(torch.zeros(1)).item() == 1
    assert b"kvscope" not in pickle.dumps((copy.deepcopy(layers), optimizers))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""One rank of a job: it joins the others, runs the trainer, and times its steps.

`launcher` calls it. Under torchrun it is the script, and its argument is the job's folder.
"""

import contextlib
import gc
import importlib
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed

from .faults import Faults
from .plan import PLAN_FILE, TRACES_FOLDER, Plan, step_file


class Worker(contextlib.ExitStack):
    """What a trainer is given. It holds the few lines in which the ways of tracing differ."""

    def __init__(self, plan: Plan, traces: Path) -> None:
        super().__init__()
        self.plan = plan
        self.rank: int = torch.distributed.get_rank()
        self.faults = Faults(plan, self.rank)
        self._store: Any = None
        self._profile: Any = None
        self._start = self._end = 0.0
        if plan.uses_store:
            import kvscope

            self._store = self.enter_context(kvscope.kv.create("dist_sync"))
        if plan.way == "profiler":
            schedule = torch.profiler.schedule(wait=1, warmup=1, active=len(plan.timed_steps), repeat=1)
            handler = torch.profiler.tensorboard_trace_handler(str(traces))
            self._profile = self.enter_context(
                torch.profiler.profile(schedule=schedule, on_trace_ready=handler)
            )

    def data_parallel(self, module: torch.nn.Module, name: str = "bucket", **options: Any) -> torch.nn.Module:
        """The module in DistributedDataParallel, with our hook if that is the way."""
        model = torch.nn.parallel.DistributedDataParallel(module, **options)
        if self.plan.way == "hook":
            import kvscope.torch

            model.register_comm_hook(kvscope.torch.HookState(self._store, name), kvscope.torch.allreduce_hook)
        return model

    def table(self, rows: int, width: int) -> Any:
        """A `kvscope.torch.Embedding` if that is the way, or else None."""
        if self.plan.way != "table":
            return None
        import kvscope.torch

        self._store.set_optimizer(kvscope.optimizer.SGD(learning_rate=0.01))
        return kvscope.torch.Embedding(self._store, "table", rows, width)

    def end_step(self, model: torch.nn.Module) -> None:
        """Takes any pause that is planted after this step, and reads the clock."""
        self.faults.pause(model)
        self._end = time.perf_counter()
        if self._profile:
            self._profile.step()
        self.faults.step += 1
        if self.faults.step == self.plan.timed_steps.start:
            self._start = time.perf_counter()

    def mean_step_ms(self) -> float:
        assert self.faults.step == self.plan.steps, f"the trainer took {self.faults.step} steps"
        return 1000 * (self._end - self._start) / len(self.plan.timed_steps)


Train = Callable[[Worker], None]


def finish_imports() -> None:
    """Makes the slow import that the first optimizer would, so that forked ranks share it."""
    gc.disable()
    importlib.import_module("torch._dynamo")
    # A full collection of PyTorch's own objects would be a long pause that nobody planted.
    gc.freeze()
    gc.enable()


def load(directory: Path) -> tuple[Plan, Train]:
    finish_imports()
    plan = Plan.from_json((directory / PLAN_FILE).read_text())
    return plan, importlib.import_module(f"evaluation.pytorch.trainers.{plan.trainer}").train


def run(plan: Plan, train: Train, directory: Path) -> None:
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(plan.seed + torch.distributed.get_rank())
    with Worker(plan, directory / TRACES_FOLDER) as worker:
        train(worker)
    (directory / step_file(worker.rank)).write_text(str(worker.mean_step_ms()))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    run(*load(Path(sys.argv[1])), Path(sys.argv[1]))

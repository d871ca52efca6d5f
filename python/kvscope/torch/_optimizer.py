"""Trains a whole model on the servers. It needs no process group, so workers may come and go."""

import torch

from .._watch.patching import leave_uncompiled
from ..kv import KVStore, Step
from ..optimizer import Optimizer
from ._recording import note_update, skip_to_step, watch_if_capturing
from ._tables.module import TableModule


class ServerOptimizer:
    """Takes the place of DistributedDataParallel and of a PyTorch optimizer. Every worker creates it.

    Each parameter of `model` becomes a key, under `prefix` and its own name, and gets the first worker's
    values. A worker that joins a running job gets the current ones when its `store.next_step()` admits it.
    """

    def __init__(
        self, store: KVStore, model: torch.nn.Module, optimizer: Optimizer, prefix: str = ""
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"expected the model itself, whose parameters have names, not {model!r}")
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"expected an optimizer from kvscope.optimizer, not {optimizer!r}")
        self._store = store
        self._model = model
        self._tables = [module for module in model.modules() if isinstance(module, TableModule)]
        proxies = {id(table.proxy) for table in self._tables}
        self._parameters = {
            prefix + name: parameter
            for name, parameter in model.named_parameters()
            if parameter.numel() and id(parameter) not in proxies
        }
        self._steps = 0
        if self._parameters:
            store.init(list(self._parameters), list(self._parameters.values()))
        if floats := [key for key, parameter in self._parameters.items() if parameter.is_floating_point()]:
            store.average(floats)
            store.set_optimizer(optimizer, keys=floats)
        self.pull()
        store._call_on_admission(self._catch_up)
        watch_if_capturing(0)

    def pull(self) -> None:
        """Copies the servers' weights to the model, as is needed after `store.load`."""
        if self._parameters:
            self._store.pull(list(self._parameters), out=list(self._parameters.values()))

    def _catch_up(self, step: Step) -> None:
        self.pull()
        self._steps = step.step
        skip_to_step(step.step)

    def zero_grad(self, set_to_none: bool = True) -> None:
        # A module does not pass the call on to those within it.
        for module in [self._model, *self._tables]:
            module.zero_grad(set_to_none)

    def step(self) -> None:
        """Has the servers apply the mean of the workers' gradients, and waits for the new weights.

        It steps the model's tables too.
        """
        # The recorder knows an update by this name.
        with torch.autograd.profiler.record_function("Optimizer.step#ServerOptimizer.step"):
            for table in self._tables:
                table.step()
            if trained := {key: each for key, each in self._parameters.items() if each.requires_grad}:
                weights = list(trained.values())
                self._store.pushpull(list(trained), list(map(_dense_gradient, weights)), out=weights)
            note_update(self)
        self._steps += 1
        watch_if_capturing(self._steps)


def _dense_gradient(parameter: torch.Tensor) -> torch.Tensor:
    """The other workers wait for a push, even of a parameter that this one has not used."""
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()


leave_uncompiled(ServerOptimizer, with_callees=True)

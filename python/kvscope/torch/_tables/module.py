"""What every module with tables does: step, save and load, and keep the habits of a `torch.nn.Module`."""

import json
import os
import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from ..._library import Error
from ..._watch.patching import leave_uncompiled
from ...kv import Differences, KVStore
from .._recording import watch_if_capturing
from .fixed import FixedRows
from .gradient import PendingGradient, stay_out_of_graph
from .growing import GrowingRows
from .join import JoinableTables


class TableModule(torch.nn.Module, JoinableTables):  # type: ignore[misc]
    """Its one parameter, `proxy`, stands for the rows in everything that handles gradients."""

    # The most bytes of rows that `state_dict` and pickling copy to this worker.
    max_state_bytes = 1 << 30
    # A `GradScaler` then calls `step` after an overflow too, since the other workers wait for it.
    _step_supports_amp_scaling = True

    def __init__(self, rows: FixedRows | GrowingRows, device: torch.device | None = None) -> None:
        torch.nn.Module.__init__(self)
        JoinableTables.__init__(self)
        self.proxy = torch.nn.Parameter(torch.zeros(1, dtype=torch.float32, device=device))
        self._rows = rows
        self._gradient = PendingGradient(rows, self.proxy)
        self._output_dtype = rows.dtype if isinstance(rows, FixedRows) else torch.float32
        self._steps = 0

    def step(self) -> None:
        """Sends the gradients of the backward passes since the last step, to be averaged over the workers.

        In a synchronous store every worker must call it, even one that has no gradients.
        """
        stay_out_of_graph()
        self._gradient.prepare_step(self)
        self._rows.step()
        self._gradient.end_step()
        self._steps += 1
        watch_if_capturing(self._steps)

    def save(self, path: str | os.PathLike[str], *, delta: bool = False) -> None:
        """Saves its tables with their optimizers. Rank 0 does, and on any other this does nothing.

        A `delta` adds to the checkpoint at `path` only the rows that have changed or gone.
        """
        if self._rows.store.rank == 0:
            self._rows.store.save(path, self._rows.names, delta=delta)

    def load(self, path: str | os.PathLike[str], *, strict: bool = True) -> Differences:
        """Loads its tables. Every worker calls it. Unless it is `strict`, it takes those that fit."""
        self._forget_lookups()
        store = self._rows.store
        return Differences(*_on_rank_zero(store, lambda: store.load(path, self._rows.names, strict=strict)))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes its growing tables to a plain safetensors file. Rank 0 does, as in `save`."""
        if self._rows.store.rank == 0:
            self._rows.export(path)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """With these, a `GradScaler` takes the module as an optimizer."""
        return [{"params": [self.proxy]}]

    @property
    def join_device(self) -> torch.device:
        return self.proxy.device

    def _creates_rows(self) -> bool:
        return bool(self.training and torch.is_grad_enabled() and self._gradient.proxy.requires_grad)

    def _forget_lookups(self) -> None:
        """Drops what was fetched ahead, when the rows are replaced."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """A change of type is for the outputs. The proxy only follows to a device."""
        converted = fn(torch.empty(0, dtype=self._output_dtype, device=self.proxy.device))
        self._output_dtype = converted.dtype
        before = self.proxy
        super()._apply(
            lambda tensor: (
                torch.zeros_like(tensor, device=converted.device)
                if tensor.is_meta
                else tensor.to(converted.device)
            ),
            recurse,
        )
        if self.proxy is not before:
            self._gradient.bind(self.proxy)
        return self

    def _read_state(self) -> dict[str, torch.Tensor]:
        size = self._rows.state_bytes()
        if size > self.max_state_bytes:
            raise Error(
                f"the rows of {', '.join(map(repr, self._rows.names))} have {size} bytes, which is more than "
                f"max_state_bytes; call the module's .save(path) and .load(path) for them"
            )
        return self._rows.read_state()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + "proxy"]
        try:
            destination.update({prefix + name: tensor for name, tensor in self._read_state().items()})
        except Error as error:
            # Programs save the rest of a model this way, beside a checkpoint of the store.
            if not isinstance(self._rows, FixedRows):
                raise
            warnings.warn(f"state_dict leaves out {prefix}weight: {error}", stacklevel=2)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        rest = {**state_dict, prefix + "proxy": self.proxy}
        rows = {name: rest.pop(prefix + name) for name in self._rows.state_names() if prefix + name in rest}
        super()._load_from_state_dict(rest, prefix, metadata, strict, missing, unexpected, errors)
        self._forget_lookups()
        try:
            missing += [prefix + name for name in self._rows.write_state(rows)]
        except ValueError as error:
            errors.append(str(error))

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the rows, in a local store of its own."""
        state: dict[str, Any] = super().__getstate__()
        del state["_gradient"]
        return {**state, "_rows": (self._rows.rebuilding(), self._read_state())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        (kind, *arguments), rows = state["_rows"]
        self._rows = kind(KVStore("local"), *arguments)
        self._rows.write_state(rows)
        self._gradient = PendingGradient(self._rows, self.proxy)


def _on_rank_zero(store: KVStore, action: Callable[[], Any]) -> Any:
    """Runs `action` once all workers are here, and gives each its result, as JSON has it, or its error."""
    if store.num_workers == 1:
        return action()
    # A store of its own keeps these keys out of checkpoints.
    messenger = KVStore("dist_sync")
    try:
        outcome = {}
        if store.rank == 0:
            try:
                outcome["result"] = action()
            except Error as error:
                outcome.update(error=str(error), kind=error.kind)
        text = np.frombuffer(json.dumps(outcome).encode(), np.uint8).copy()
        length = np.array([len(text)])
        messenger.broadcast("length", length, length)
        text = np.resize(text, length)
        messenger.broadcast("text", text, text)
    finally:
        messenger.close()
    outcome = json.loads(text.tobytes())
    if "error" in outcome:
        failure = Error(outcome["error"])
        failure.kind = outcome["kind"]
        raise failure
    return outcome["result"]


leave_uncompiled(TableModule, with_callees=True)

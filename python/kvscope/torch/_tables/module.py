"""What every module with tables does: step, save and load, and keep the habits of a `torch.nn.Module`."""

import os
from collections.abc import Callable
from typing import Any, Self

import torch

from ..._library import Error
from ..._watch.patching import leave_uncompiled
from ...kv import Differences, KVStore, Step
from .._recording import skip_to_step, watch_if_capturing
from .._waits import count_waits
from .fixed import FixedRows
from .growing import GrowingRows
from .join import JoinableTables
from .passes import is_recomputing, stay_out_of_graph
from .plain_gradient import PlainGradient
from .proxy_gradient import ProxyGradient
from .rank_zero import acts_as_rank_zero, on_rank_zero, prepare_messenger

# A pickle names the kind of its rows, and none of our private modules.
_KINDS: dict[str, Any] = {"fixed": FixedRows, "growing": GrowingRows}


class TableModule(torch.nn.Module, JoinableTables):  # type: ignore[misc]
    """Its one parameter, `proxy`, stands for the rows in everything that handles gradients.

    Without `as_parameter` that is None, and the rows are not in a `state_dict` either.
    """

    # The most bytes of rows that `state_dict` and pickling copy to this worker. With 0, a `state_dict`
    # leaves them out.
    max_state_bytes = 1 << 30
    # A `GradScaler` then calls `step` after an overflow too, since the other workers wait for it.
    _step_supports_amp_scaling = True

    def __init__(
        self, rows: FixedRows | GrowingRows, device: torch.device | None = None, as_parameter: bool = True
    ) -> None:
        torch.nn.Module.__init__(self)
        JoinableTables.__init__(self)
        proxy = torch.nn.Parameter(torch.zeros(1, dtype=torch.float32, device=device))
        self.proxy = proxy if as_parameter else None
        self._rows = rows
        self._gradient = self._new_gradient()
        self._output_dtype = rows.dtype if isinstance(rows, FixedRows) else torch.float32
        self._steps = 0
        prepare_messenger(rows.store)
        rows.store._call_on_admission(self._catch_up)
        if rows.store._is_job:
            count_waits()

    def _catch_up(self, step: Step) -> None:
        self._forget_lookups()
        self._steps = step.step
        skip_to_step(step.step)

    def _new_gradient(self) -> PlainGradient | ProxyGradient:
        if self.proxy is None:
            return PlainGradient(self._rows, self._rows.names[0])
        return ProxyGradient(self._rows, self.proxy)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self.proxy is None:
            self._gradient.discard()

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
        if acts_as_rank_zero(self._rows.store):
            self._rows.store.save(path, self._rows.names, delta=delta)

    def load(self, path: str | os.PathLike[str], *, strict: bool = True) -> Differences:
        """Loads its tables. Every worker calls it. Unless it is `strict`, it takes those that fit."""
        self._forget_lookups()
        store = self._rows.store
        found = on_rank_zero(store, lambda: store.load(path, self._rows.names, strict=strict))
        return Differences(*found or ([], [], []))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes its growing tables to a plain safetensors file. Rank 0 does, as in `save`."""
        if acts_as_rank_zero(self._rows.store):
            self._rows.export(path)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """With these, a `GradScaler` takes the module as an optimizer."""
        return [{"params": list(self.parameters(recurse=False))}]

    @property
    def join_device(self) -> torch.device:
        return torch.device("cpu") if self.proxy is None else self.proxy.device

    def _creates_rows(self) -> bool:
        is_trained = self.training and torch.is_grad_enabled() and self._gradient.leaf.requires_grad
        return bool(is_trained) and not is_recomputing()

    def _forget_lookups(self) -> None:
        """Drops what was fetched ahead, when the rows are replaced."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """A change of type is for the outputs. The proxy only follows to a device."""
        converted = fn(torch.empty(0, dtype=self._output_dtype, device=self.join_device))
        self._output_dtype = converted.dtype
        if not isinstance(self._gradient, ProxyGradient):
            return super()._apply(fn, recurse)  # type: ignore[no-any-return]
        is_bound = self.proxy is self._gradient.leaf
        super()._apply(
            lambda tensor: (
                torch.zeros_like(tensor, device=converted.device)
                if tensor.is_meta
                else tensor.to(converted.device)
            ),
            recurse,
        )
        if is_bound:
            self._gradient.bind(self.proxy)
        return self

    def _read_state(self) -> dict[str, torch.Tensor]:
        size = self._rows.state_bytes()
        if size > self.max_state_bytes:
            raise Error(
                f"the rows of {', '.join(map(repr, self._rows.names))} have {size} bytes, which is more than "
                f"max_state_bytes; call the module's .save(path) and .load(path) for them, "
                f"and set max_state_bytes to 0 to leave them out of a state_dict"
            )
        return self._rows.read_state()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.proxy is None:
            self._gradient.warn_once(
                f"state_dict leaves out the table {self._rows.names[0]!r}; "
                f"call the module's .save(path), or create it with as_parameter=True"
            )
            return
        del destination[prefix + "proxy"]
        if self.max_state_bytes:
            destination.update({prefix + name: tensor for name, tensor in self._read_state().items()})

    def _fqn_modifiers(self) -> dict[str, str]:
        """`torch.distributed.checkpoint` follows each key of a `state_dict` as a path of attributes."""
        return {name.partition(".")[0]: "_any_path" for name in self._rows.state_names()}

    @property
    def _any_path(self) -> object:
        return _AnyPath()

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
        if self.proxy is None:
            super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, unexpected, errors)
            return
        rest = dict(state_dict)
        rows = {name: rest.pop(prefix + name) for name in self._rows.state_names() if prefix + name in rest}
        # PyTorch would miss the proxy, or replace it.
        proxy, self._parameters["proxy"] = self.proxy, None
        try:
            super()._load_from_state_dict(rest, prefix, metadata, strict, missing, unexpected, errors)
        finally:
            self._parameters["proxy"] = proxy
        self._forget_lookups()
        try:
            absent = self._rows.write_state(rows)
            missing += [prefix + name for name in absent if self.max_state_bytes]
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
        self._rows = _KINDS[kind](KVStore("local"), *arguments)
        self._rows.write_state(rows)
        self._gradient = self._new_gradient()


class _AnyPath:
    def __getattr__(self, name: str) -> Self:
        if name == "_fqn_modifiers":
            raise AttributeError(name)
        return self


leave_uncompiled(TableModule, with_callees=True)

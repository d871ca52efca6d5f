"""Lets an optimizer that has a module's proxy load a state that was saved without it.

Earlier releases had no proxy, and PyTorch refuses a state with fewer parameters.
"""

import functools
from typing import Any

import torch

from ..._watch.patching import Function, patch


def mark_as_proxy(parameter: torch.nn.Parameter) -> None:
    _patch_optimizers()
    parameter._kvscope_is_proxy = True


def _with_proxies(saved: dict[str, Any], group: dict[str, Any]) -> dict[str, Any]:
    are_proxies = [hasattr(parameter, "_kvscope_is_proxy") for parameter in group["params"]]
    if not any(are_proxies) or len(saved["params"]) != are_proxies.count(False):
        return saved
    keys = iter(saved["params"])
    # No state has the key None, so a proxy starts afresh.
    listed = [None if is_proxy else next(keys) for is_proxy in are_proxies]
    return {**{name: each for name, each in saved.items() if name != "param_names"}, "params": listed}


def _wrap_load(load: Function) -> Function:
    def load_with_proxies(optimizer: Any, state_dict: dict[str, Any]) -> Any:
        saved = state_dict.get("param_groups", ())
        if len(saved) == len(optimizer.param_groups):
            groups = list(map(_with_proxies, saved, optimizer.param_groups))
            state_dict = {**state_dict, "param_groups": groups}
        return load(optimizer, state_dict)

    return load_with_proxies


@functools.cache
def _patch_optimizers() -> None:
    patch(torch.optim.Optimizer, "load_state_dict", _wrap_load)

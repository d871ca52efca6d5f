"""Hands a tensor's memory to the library, which trusts the address that it is given."""

import torch

from ...tables._calls import EMPTY_ADDRESS


def materialized(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with the same values, which its memory really holds."""
    kind = type(tensor)
    if kind is not torch.Tensor and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        # The result of a functional collective.
        if not hasattr(tensor, "trigger_wait"):
            raise TypeError(f"a table takes plain tensors, not a {kind.__name__}")
        return materialized(tensor.trigger_wait())
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def address(tensor: torch.Tensor | None) -> int:
    """Of a `materialized` tensor on the host. None gives 0, which the library reads as no array."""
    if tensor is None:
        return 0
    if pointer := tensor.data_ptr():
        return int(pointer)
    if tensor.numel():
        raise TypeError(f"a table cannot read a {type(tensor).__name__} that has no memory")
    return EMPTY_ADDRESS

"""From a tensor to the library's arrays, and back."""

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from ..nd import NDArray, from_dlpack, zeros
from ..nd._layout import BFLOAT16

# PyTorch's sum of booleans is a logical or, which the servers do not make.
_SUMMED_TYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.uint8, torch.int8, torch.int32, torch.int64),
}
# The library copies anything smaller, wherever it lies.
_LEAST_SHARED_BYTES = 64 << 10


def can_sum(tensor: torch.Tensor) -> bool:
    """Whether the servers can sum it. The answer must be the same on every rank."""
    is_plain = (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and tensor.layout == torch.strided
    )
    return is_plain and (tensor.is_cpu or tensor.is_cuda) and tensor.dtype in _SUMMED_TYPES


def as_array(flat: torch.Tensor) -> NDArray:
    """An array over a contiguous tensor. Going through NumPy would forbid resizing its storage ever after."""
    return from_dlpack(to_dlpack(flat))


def as_tensor(array: NDArray) -> torch.Tensor:
    """Waits for an array, and gives a tensor over its memory."""
    values = array._write()
    if values.dtype == BFLOAT16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def share_with_servers(bucket: torch.Tensor) -> None:
    """Moves a new bucket's storage into memory that this host's server sums in place, which saves two copies.

    Its views follow, but a raw address would not. So this is only for DistributedDataParallel's own buckets.
    """
    storage = bucket.untyped_storage()
    if not bucket.is_cpu or hasattr(storage, "_kvscope_is_shared"):
        return
    is_movable = hasattr(storage, "_swap_data_ptr_") and storage.resizable()
    if is_movable and storage.nbytes() == bucket.nbytes >= _LEAST_SHARED_BYTES:
        shared = as_tensor(zeros(bucket.nbytes, dtype=np.uint8)).untyped_storage()
        shared.copy_(storage)
        storage._swap_data_ptr_(shared)
        storage._kvscope_is_shared = True

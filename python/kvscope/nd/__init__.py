"""Arrays that stores read and write in the background: the part of `mx.nd` that store scripts use."""

from . import sparse
from ._context import set_stream
from ._create import (
    array,
    empty,
    from_dlpack,
    from_numpy,
    full,
    ones,
    to_dlpack_for_read,
    to_dlpack_for_write,
    waitall,
    zeros,
)
from ._dense import NDArray

__all__ = [
    "NDArray",
    "array",
    "empty",
    "from_dlpack",
    "from_numpy",
    "full",
    "ones",
    "set_stream",
    "sparse",
    "to_dlpack_for_read",
    "to_dlpack_for_write",
    "waitall",
    "zeros",
]

"""Where an array's elements are, and the CUDA stream that calls on a GPU's arrays are ordered against."""

import dataclasses
import sys
import threading
from ctypes import c_void_p

from .._library import call, checked_int

CPU, GPU, PINNED = 1, 2, 3
_NAMES = {CPU: "cpu", GPU: "gpu", PINNED: "cpu_pinned"}


@dataclasses.dataclass(frozen=True)
class Context:
    """A device, as `kvscope.cpu`, `gpu` and `cpu_pinned` give it."""

    device_typeid: int = CPU
    device_id: int = 0

    @property
    def device_type(self) -> str:
        return _NAMES[self.device_typeid]

    def __repr__(self) -> str:
        return f"{self.device_type}({self.device_id})"


def cpu(device_id: int = 0) -> Context:
    """Ordinary memory."""
    return Context()


def gpu(device_id: int = 0) -> Context:
    """The GPU that CUDA gives this number."""
    return Context(GPU, checked_int(device_id, "device_id"))


def cpu_pinned(device_id: int = 0) -> Context:
    """Page-locked memory, if there is such a GPU."""
    return Context(PINNED, checked_int(device_id, "device_id"))


class _Streams(threading.local):
    def __init__(self) -> None:
        # The GPUs for which this thread has named a stream itself.
        self.named: set[int] = set()


_streams = _Streams()
# The GPUs that have had arrays.
gpus_in_use: set[int] = set()


def c_context(ctx: object) -> tuple[int, int]:
    """The library's numbers for a context."""
    if ctx is None:
        return CPU, 0
    if not isinstance(ctx, Context):
        raise TypeError(f"ctx is {ctx!r}; expected kvscope.cpu(), kvscope.gpu() or None")
    return ctx.device_typeid, ctx.device_id


def set_stream(stream: int | None, device_id: int = 0) -> None:
    """Orders this thread's calls on a GPU's arrays after the work on a CUDA stream, given by its address.

    With `None`, as at first, that is PyTorch's current stream, or the default stream without PyTorch.
    """
    call(
        "KVScopeSetStream",
        checked_int(device_id, "device_id"),
        c_void_p(checked_int(stream or 0, "stream", 64)),
    )
    (_streams.named.discard if stream is None else _streams.named.add)(device_id)


def follow_torch_streams() -> None:
    """Is called before each call that may read or write a GPU's array."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda and cuda.is_initialized():
        for device_id in gpus_in_use - _streams.named:
            call("KVScopeSetStream", device_id, c_void_p(cuda.current_stream(device_id).cuda_stream))

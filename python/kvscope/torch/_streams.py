"""The CUDA streams of our own threads, and their order against the caller's."""

import threading
from collections.abc import Sequence
from typing import Any

import torch


class _OwnStreams(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[torch.device, Any] = {}


_own = _OwnStreams()


def use_own_stream(device: torch.device) -> Any:
    """Makes `device` this thread's, with a stream that is not the caller's, whose later work may need us.

    It must be one of our threads, which would otherwise all make a context on GPU 0.
    """
    if device not in _own.by_device:
        _own.by_device[device] = torch.cuda.Stream(device)
    torch.cuda.set_stream(_own.by_device[device])
    return _own.by_device[device]


class QueuedWork:
    """What this thread has queued so far for the GPU that some tensors are on, if they are on one."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._thread = threading.get_ident()
        self._device = tensors[0].device if tensors and tensors[0].is_cuda else None
        self._end = self._device and torch.cuda.current_stream(self._device).record_event()
        self._stream: Any = None

    def resume(self) -> None:
        """Makes what one of our threads queues next come after it."""
        if self._device and not self._stream and threading.get_ident() != self._thread:
            self._stream = use_own_stream(self._device)
            self._stream.wait_event(self._end)

    def finish(self) -> None:
        """Waits for what that thread has queued, since the caller's stream may reuse a freed tensor."""
        if self._stream:
            self._stream.synchronize()

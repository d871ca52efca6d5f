"""What `torch.distributed` returns for a collective that `_sums` has started."""

import functools
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .._watch.patching import leave_uncompiled
from ._futures import Future


class Work(dist.Work):  # type: ignore[misc]
    def __init__(self, future: Future) -> None:
        super().__init__()
        self._future = future

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        """PyTorch spells no limit as 0. If the time runs out, the collective goes on."""
        seconds = timeout.total_seconds()
        if not self._future.wait_for_end(seconds if seconds > 0 else None):
            raise dist.DistBackendError(f"the wait for a collective timed out after {seconds:g} s")
        self._future.wait()
        return True

    def get_future(self) -> Future:
        return self._future

    def is_completed(self) -> bool:
        return bool(self._future.done())

    def is_success(self) -> bool:
        return self._future.error is None

    def exception(self) -> BaseException | None:
        return self._future.error

    def result(self) -> Any:
        return self._future.value()


@functools.cache
def _group_of_one() -> Any:
    return dist.ProcessGroupGloo(dist.HashStore(), 0, 1)


def as_native_work(work: Work) -> Any:
    """Waits, and gives a work whose future holds a C++ list of the tensors, which Python cannot make."""
    return _group_of_one().allreduce(work.get_future().wait())


leave_uncompiled(Work, with_callees=True)

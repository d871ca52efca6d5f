"""Jobs for the package's CUDA code, on a PyTorch that has none. They imitate parts of `torch.cuda`."""

import ctypes
import threading
import time
from ctypes import c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

import kvscope
import kvscope.torch
from kvscope.torch import _arrays, _futures, _keys, _sums, _transfer

from .. import stand_in
from .common import rank

GPU = torch.device("cuda", 0)


class _Current(threading.local):
    stream: Any = None


def _imitate(stream_class: Any, **others: Any) -> Any:
    """Replaces parts of `torch.cuda`, and returns the default stream."""
    current, default = _Current(), stream_class()
    functions: dict[str, Any] = {
        "Stream": lambda _: stream_class(),
        "current_stream": lambda _=None: current.stream or default,
        "set_stream": lambda stream: setattr(current, "stream", stream),
        "is_initialized": lambda: True,
    }
    patch.multiple(torch.cuda, **functions, **others).start()
    return default


class OnStandIn(torch.Tensor):  # type: ignore[misc]
    """Its memory is the stand-in driver's. PyTorch's own operations on it end at once."""

    is_cuda, is_cpu, device = True, False, GPU

    def data_ptr(self) -> int:
        adopt = ctypes.CDLL("libcuda.so").stand_in_adopt
        adopt.restype = c_uint64
        return int(adopt(c_void_p(super().data_ptr()), c_size_t(self.nbytes)))


class StandInStream(stand_in.Stream):
    def record_event(self) -> "StandInStream":
        return self

    def wait_event(self, event: "StandInStream") -> None:
        event.synchronize()


def sums(driver: str) -> None:
    ctypes.CDLL(str(Path(driver, "libcuda.so")))
    _imitate(StandInStream)
    stream = StandInStream()
    torch.cuda.set_stream(stream)

    def computed_late(length: int) -> torch.Tensor:
        tensor = torch.zeros(length).as_subclass(OnStandIn)
        stream.fill_late(tensor.data_ptr(), length, rank() + 1)
        return tensor

    with kvscope.kv.create("dist_sync") as store:
        store.init("plain", torch.zeros(30000))
        matrix = torch.zeros(30000, 2).as_subclass(OnStandIn)
        store.pushpull("plain", computed_late(30000), matrix[:, 1])
        assert matrix.sum(0).tolist() == [0, 90000]

        # The first sum makes its keys, and so is sent by another thread.
        # PyTorch's C++ is not taken in by the tensors, so it is kept away from them.
        summer = _sums.Summer(store)
        collective = _transfer.Collective("all_reduce", None, lambda: None, None)
        with (
            patch.object(_arrays, "to_dlpack", lambda tensor: tensor),
            patch.object(_sums, "Future", lambda _: _futures.Future()),
            patch.object(_keys, "_GPU_PART_BYTES", 100_000),
        ):
            for _ in range(2):
                bucket = computed_late(80001)
                summer.start(collective, [bucket], lambda bucket: _keys.bucket_parts("b", bucket)).wait()
                assert set(bucket.tolist()) == {3}
        assert [store.update_count(f"b.{part}") for part in range(3)] == [2, 2, 2]


class TimedStream:
    """Work on it takes time, and the host does not wait for that."""

    def __init__(self) -> None:
        self.free_at = 0.0

    def launch(self, seconds: float) -> None:
        self.free_at = max(self.free_at, time.monotonic()) + seconds

    def synchronize(self) -> None:
        time.sleep(max(0, self.free_at - time.monotonic()))


class TimedEvent:
    def __init__(self, enable_timing: bool) -> None:
        assert enable_timing

    def record(self, stream: TimedStream) -> None:
        self._at = max(stream.free_at, time.monotonic())

    def query(self) -> bool:
        return time.monotonic() >= self._at

    def elapsed_time(self, end: "TimedEvent") -> float:
        assert self.query()
        assert end.query()
        return 1000 * (end._at - self._at)


def slow_gpu(is_captured: bool) -> None:
    """Rank 1's forward kernels are slow. Its host launches them at once, and waits only for the loss."""
    others = {"device_count": lambda: 1, "memory_allocated": lambda _: 1, "is_current_stream_capturing": bool}
    stream = _imitate(TimedStream, Event=TimedEvent, **others)
    patch.object(torch.backends.cuda, "is_built", lambda: True).start()
    dist.init_process_group("gloo")
    weight = torch.zeros(1, requires_grad=True)
    weight.register_hook(lambda _: stream.launch(0.01))
    optimizer = torch.optim.SGD([weight], lr=0)
    if is_captured:
        Path("traces").mkdir(exist_ok=True)
        store = kvscope.kv.create("dist_sync")
        kvscope.profiler.set_config(filename=f"traces/worker{rank()}.json")
        kvscope.profiler.set_state("run")
    kvscope.torch.watch(None if is_captured else "traces")
    for _ in range(20):
        with torch.profiler.record_function("forward"):
            stream.launch(0.06 if rank() == 1 else 0.01)
        weight.sum().backward()
        stream.synchronize()
        dist.all_reduce(torch.ones(1))
        optimizer.step()
    if is_captured:
        kvscope.profiler.set_state("stop")
        store.close()
    dist.destroy_process_group()

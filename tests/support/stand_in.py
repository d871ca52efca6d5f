"""The stand-in CUDA driver of the C tests, for Python processes."""

import ctypes
import os
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

from .build import C_FLAGS, ROOT


def build(directory: Path) -> dict[str, str]:
    """Builds it, and gives the variables with which a process finds it before any real one."""
    source = ROOT / "c_tests/cuda/stand_in.c"
    # With its own name, a process that has loaded it by its path finds it again.
    flags = [*C_FLAGS, "-pthread", "-Wl,-soname,libcuda.so"]
    subprocess.run(["cc", *flags, "-o", directory / "libcuda.so", source], check=True)
    paths = [str(directory), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return {"LD_LIBRARY_PATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": "0,1"}


class Stream:
    """A stream of GPU 0."""

    def __init__(self) -> None:
        self.driver = ctypes.CDLL("libcuda.so")
        self.handle = c_void_p()
        with self._context():
            assert self.driver.cuStreamCreate(byref(self.handle), 1) == 0
        self.cuda_stream = self.handle.value

    @contextmanager
    def _context(self) -> Iterator[None]:
        context = c_void_p()
        self.driver.cuDevicePrimaryCtxRetain(byref(context), 0)
        self.driver.cuCtxPushCurrent_v2(context)
        yield
        self.driver.cuCtxPopCurrent_v2(byref(context))

    def synchronize(self) -> None:
        with self._context():
            assert self.driver.cuStreamSynchronize(self.handle) == 0

    def hold(self) -> None:
        """Stops it for good."""
        with self._context():
            assert self.driver.cuLaunchHostFunc(self.handle, ctypes.CDLL(None).pause, None) == 0

    def fill_late(self, address: int, count: int, value: float) -> None:
        """Queues about 20 ms of work, which ends by giving `count` floats this value."""
        with self._context():
            for each in [-1.0] * 40 + [value]:
                (bits,) = struct.unpack("i", struct.pack("f", each))
                assert (
                    self.driver.cuMemsetD32Async(c_uint64(address), bits, c_size_t(count), self.handle) == 0
                )

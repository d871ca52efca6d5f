"""A parameter server that explains its own speed, with the store and profiler API of MXNet."""

from . import kv, lr_scheduler, nd, optimizer, profiler, tables
from ._library import Error, version
from .nd._context import cpu, cpu_pinned, gpu

__all__ = [
    "Error",
    "MXNetError",
    "cpu",
    "cpu_pinned",
    "gpu",
    "kv",
    "kvstore",
    "lr_scheduler",
    "nd",
    "ndarray",
    "optimizer",
    "profiler",
    "tables",
]
__version__ = version()
del version

# MXNet's other names.
MXNetError = Error
kvstore = kv
ndarray = nd

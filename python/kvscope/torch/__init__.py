"""PyTorch on kvscope: a `torch.distributed` backend, a DistributedDataParallel hook, tables, and recording.

Importing it registers the backend `kvscope`. `_group` is that backend and `_hook` the hook. Both choose keys
for a tensor, and hand it to `_sums`.
"""

from _kvscope_autoload import register

from ._embedding import Embedding
from ._hook import HookState, allreduce_hook
from ._recording import watch

__all__ = ["Embedding", "HookState", "allreduce_hook", "watch"]

# A saved model names its classes by module.
for _public in (Embedding, HookState, allreduce_hook, watch):
    _public.__module__ = __name__

register()
del register

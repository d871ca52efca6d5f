"""PyTorch on kvscope: a `torch.distributed` backend, a DistributedDataParallel hook, tables, and recording.

Importing it registers the backend `kvscope`. `_group` is that backend and `_hook` the hook. Both choose keys
for a tensor, and hand it to `_sums`. `_tables` has the modules whose rows the servers hold, and
`_optimizer` has the servers hold and update all of a model.
"""

from _kvscope_autoload import register

from ._hook import HookState, allreduce_hook
from ._optimizer import ServerOptimizer
from ._recording import watch
from ._tables.collection import EmbeddingBagCollection
from ._tables.config import Table
from ._tables.embedding import Embedding, EmbeddingBag

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "HookState",
    "ServerOptimizer",
    "Table",
    "allreduce_hook",
    "watch",
]

# A saved model names its classes by module.
for _name in __all__:
    globals()[_name].__module__ = __name__

register()
del register

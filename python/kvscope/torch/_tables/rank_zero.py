"""Has one worker change a store's tables, while the others wait."""

import builtins
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._library import Error
from ...kv import KVStore


def on_rank_zero(store: KVStore, action: Callable[[], Any]) -> Any:
    """Runs `action` once all workers are here, and gives each its result, as JSON has it, or its error."""
    if store.num_workers == 1:
        return action()
    store.barrier()
    outcome: dict[str, Any] = {}
    # A store of its own keeps these keys out of checkpoints.
    with KVStore("dist_sync") as messenger:
        if store.rank == 0:
            try:
                outcome["result"] = action()
            except Exception as error:
                kind = error.kind if isinstance(error, Error) else None
                outcome.update(error=str(error), type=type(error).__name__, kind=kind)
        text = np.frombuffer(json.dumps(outcome).encode(), np.uint8).copy()
        length = np.array([len(text)])
        messenger.broadcast("length", length, length)
        text = np.resize(text, length)
        messenger.broadcast("text", text, text)
    outcome = json.loads(text.tobytes())
    if "error" in outcome:
        raise _rebuilt(outcome["type"], outcome["error"], outcome["kind"])
    return outcome["result"]


def _rebuilt(type_name: str, message: str, kind: Any) -> Exception:
    if type_name == "Error":
        failure = Error(message)
        failure.kind = kind
        return failure
    try:
        builtin: Exception = getattr(builtins, type_name)(message)
    except (AttributeError, TypeError):
        return Error(f"{type_name}: {message}")
    return builtin

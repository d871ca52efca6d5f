"""Has one worker change a store's tables, while the others wait."""

import builtins
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._library import Error
from ...kv import KVStore


def acts_as_rank_zero(store: KVStore) -> bool:
    """In an elastic job rank 0 may be gone, and the lowest rank that is left takes its place."""
    if store.is_elastic:
        return not store.is_late and store.members()[:1] == [store.rank]
    return store.rank == 0


def on_rank_zero(store: KVStore, action: Callable[[], Any]) -> Any:
    """Runs `action` once all workers are here, and gives each its result, as JSON has it, or its error.

    A late worker gets None, since the job has done this without it. If the worker that runs `action` is
    lost, the next runs it again.
    """
    if store.is_late:
        return None
    if store.num_workers == 1:
        return action()
    outcome: dict[str, Any] = {}
    while not outcome:
        store.barrier()
        # A store of its own keeps these keys out of checkpoints.
        with KVStore("dist_sync") as messenger:
            outcome = _broadcast(messenger, _outcome_of(action) if acts_as_rank_zero(store) else {})
    if "error" in outcome:
        raise _rebuilt(outcome["type"], outcome["error"], outcome["kind"])
    return outcome["result"]


def _outcome_of(action: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"result": action()}
    except Exception as error:
        kind = error.kind if isinstance(error, Error) else None
        return {"error": str(error), "type": type(error).__name__, "kind": kind}


def _broadcast(messenger: KVStore, outcome: dict[str, Any]) -> dict[str, Any]:
    """Gives the first worker's outcome, or an empty one if that worker is lost."""
    text = np.frombuffer(json.dumps(outcome).encode(), np.uint8).copy()
    length = np.array([len(text)])
    messenger.broadcast("length", length, length)
    text = np.resize(text, length)
    messenger.broadcast("text", text, text)
    try:
        return dict(json.loads(text.tobytes()))
    except ValueError:
        # The length was one worker's, and the text another's.
        return {}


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

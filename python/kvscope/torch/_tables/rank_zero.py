"""Has one worker change a store's tables, while the others wait."""

import builtins
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._library import Error
from ...kv import KVStore

_PIECE_BYTES = 1024


def acts_as_rank_zero(store: KVStore) -> bool:
    """In an elastic job rank 0 may be gone, and the lowest rank that is left takes its place."""
    if store.is_elastic:
        return not store.is_late and store.members()[:1] == [store.rank]
    return store.rank == 0


def prepare_messenger(store: KVStore) -> None:
    """In an elastic job, makes the store that will carry outcomes, for as long as `store` is open.

    Workers match their stores by the order of creation, and a late worker repeats only the program's start.
    """
    if store.is_elastic and not store._messenger:
        store._messenger = KVStore("dist_sync")
        sizes = store.num_workers, _PIECE_BYTES
        store._messenger.init(["present", "text"], [np.zeros(size, np.uint8) for size in sizes])


def on_rank_zero(store: KVStore, action: Callable[[], Any]) -> Any:
    """Runs `action` once all workers are here, and gives each its result, as JSON has it, or its error.

    A late worker gets None, since the job has done this without it.
    """
    if store.is_late:
        return None
    if store.num_workers == 1:
        return action()
    store.barrier()
    if store._messenger:
        text = _from_first_survivor(store._messenger, action)
    else:
        # A store of its own keeps these keys out of checkpoints.
        with KVStore("dist_sync") as messenger:
            text = _broadcast(messenger, _outcome_of(action) if store.rank == 0 else b"{}")
    outcome = json.loads(text)
    if "error" in outcome:
        raise _rebuilt(outcome["type"], outcome["error"], outcome["kind"])
    return outcome["result"]


def _outcome_of(action: Callable[[], Any]) -> bytes:
    try:
        outcome = {"result": action()}
    except Exception as error:
        kind = error.kind if isinstance(error, Error) else None
        outcome = {"error": str(error), "type": type(error).__name__, "kind": kind}
    return json.dumps(outcome).encode()


def _broadcast(messenger: KVStore, own: bytes) -> bytes:
    text = np.frombuffer(own, np.uint8).copy()
    length = np.array([len(text)])
    messenger.broadcast("length", length, length)
    text = np.resize(text, length)
    messenger.broadcast("text", text, text)
    return text.tobytes()


def _from_first_survivor(messenger: KVStore, action: Callable[[], Any]) -> bytes:
    """The outcome of `action` on the lowest rank that is here. If that is lost, the next runs it again."""
    while True:
        present = np.zeros(messenger.num_workers, np.uint8)
        present[messenger.rank] = 1
        messenger.pushpull("present", present)
        own = _outcome_of(action) + b"\n" if present.argmax() == messenger.rank else b""
        # The others add zeros to it, and so a piece that ends with one is the last.
        text = b""
        while not text.endswith(b"\0"):
            piece = bytearray(own[len(text) :][:_PIECE_BYTES].ljust(_PIECE_BYTES, b"\0"))
            messenger.pushpull("text", np.frombuffer(piece, np.uint8))
            text += piece
        whole, end, _ = text.partition(b"\n")
        if end:
            return whole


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

"""How the ranks of a PyTorch job agree on something, through the store that PyTorch's own processes meet at.

That store outlives a restart, with all its keys, and the ranks have no count of restarts in common. So each
meeting begins by finding a prefix that no earlier one has used.
"""

import json
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from .._library import Error

_POLL_SECONDS = 0.005


class Meeting:
    """Making one waits for every rank. `store` is then theirs alone."""

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        from torch.distributed import PrefixStore

        self.rank = rank
        self.size = size
        self._timeout = timeout
        self.store = store
        number = self._admit() if rank == 0 else self._enter()
        self.store = PrefixStore(f"kvscope/{number}", store)

    def _enter(self) -> int:
        """A counter never gives a ticket twice, so only this meeting's rank 0 can have answered ours."""
        number = int(self._get(f"kvscope/ticket{self.store.add('kvscope/tickets', 1)}"))
        self.store.add(f"kvscope/entered{number}", 1)
        return number

    def _admit(self) -> int:
        store = self.store
        number = int(store.add("kvscope/meetings", 1))
        answered = max(0, store.add("kvscope/tickets", 0) - self.size)
        deadline = time.monotonic() + self._timeout.total_seconds()
        while (entered := 1 + store.add(f"kvscope/entered{number}", 0)) < self.size:
            if time.monotonic() > deadline:
                raise Error(f"only {entered} of {self.size} ranks have come after {self._timeout}")
            issued = store.add("kvscope/tickets", 0)
            for ticket in range(answered + 1, issued + 1):
                store.set(f"kvscope/ticket{ticket}", str(number))
            answered = issued
            time.sleep(_POLL_SECONDS)
        return number

    def _get(self, key: str) -> Any:
        self.store.wait([key], self._timeout)
        return self.store.get(key)

    def decide(self, topic: str, own: object, choose: Callable[[list[Any]], object]) -> Any:
        """Gives every rank what rank 0 makes of all their values, or raises its `Error`. It is all JSON."""
        self.store.set(f"{topic}/{self.rank}", json.dumps(own))
        if self.rank == 0:
            try:
                values = [json.loads(self._get(f"{topic}/{rank}")) for rank in range(self.size)]
                self.store.set(topic, json.dumps({"choice": choose(values)}))
            except Error as error:
                self.store.set(topic, json.dumps({"error": str(error)}))
        decision = json.loads(self._get(topic))
        # The store may be in rank 0's process, which an error will end.
        self.store.set(f"{topic}/{self.rank}/has read", "")
        if "error" not in decision:
            return decision["choice"]
        if self.rank == 0:
            self.store.wait([f"{topic}/{rank}/has read" for rank in range(self.size)], self._timeout)
        raise Error(decision["error"])

    def master_address(self) -> str | None:
        """The name of rank 0's host, if the job was given one."""
        store = self.store
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return getattr(store, "host", None) or os.environ.get("MASTER_ADDR") or None


def host_identity() -> str:
    """What the ranks that can share a server have in common. A torchrun agent counts as a host."""
    try:
        network = os.readlink("/proc/self/ns/net")
    except OSError:
        network = ""
    return f"{socket.gethostname()} {network} {os.environ.get('GROUP_RANK', '')}"

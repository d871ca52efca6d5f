"""The requests with which one collective's tensors are summed."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from .._library import Error
from ..kv import KVStore
from ..kv._job import abort
from ..nd import NDArray
from ..nd._memory import release_unused
from ._arrays import as_array
from ._sizes import SizeCheck
from ._streams import QueuedWork

# Cuts a tensor into runs of elements, and gives each one's key and length. Every rank must cut alike.
Cut: TypeAlias = Callable[[torch.Tensor], list[tuple[str, int]]]


class Collective(NamedTuple):
    """What a sum is part of."""

    kind: str
    group: object
    # Gives the future's value, once the tensors hold their sums.
    finish: Callable[[], object]
    # How many seconds it may take, once those before it have ended.
    timeout: float | None
    # Whether its keys serve tensors of other sizes too.
    shares_keys: bool = False


class Transfer:
    def __init__(
        self, collective: Collective, tensors: Sequence[torch.Tensor], cut: Cut, scale: float, suffix: str
    ) -> None:
        self._check = SizeCheck(collective.kind, tensors, suffix) if collective.shares_keys else None
        self.keys: list[str] = []
        self.is_sent = False
        self.arrays: list[NDArray] = []
        self._error: Error | None = None
        # The tensors that are not contiguous, each with the copy that is summed.
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        for tensor in tensors:
            # As with PyTorch's own backends, autograd does not learn of the change.
            dense = values = tensor.data
            if not values.is_contiguous() or values.is_neg():
                dense = values.resolve_neg().contiguous()
                self._copies.append((values, dense))
            flat = dense.view(-1)
            if scale != 1:
                # Before the sum, which might otherwise overflow 16-bit floats.
                flat.mul_(scale)
            start = 0
            for key, length in cut(tensor):
                self.keys.append(key + suffix)
                self.arrays.append(as_array(flat[start : start + length]))
                start += length
        self.queued = QueuedWork(tensors)

    def has_keys_in(self, known: set[str]) -> bool:
        return known.issuperset(self.keys) and (not self._check or self._check.key in known)

    def send_check(self, store: KVStore) -> None:
        if self._check:
            self._push(store, [self._check.key], [self._check.array])

    def _verify(self, store: KVStore) -> None:
        """The requests of ranks that disagree would never end, so that ends the job."""
        check, self._check = self._check, None
        try:
            if check and not self._error:
                check.verify(store)
        except Error as error:
            self._error = error
            end_job(error)

    def make_keys(self, store: KVStore, known: set[str], *, averaged: bool) -> None:
        if self._check and self._check.key not in known:
            store.init(self._check.key, self._check.array)
            known.add(self._check.key)
        self.send_check(store)
        self._verify(store)
        if self._error:
            raise self._error
        new = {key: array for key, array in zip(self.keys, self.arrays, strict=True) if key not in known}
        if new and store._is_job:
            store.init(list(new), list(new.values()))
        elif new:
            # This is the only way that every store has, and it would overwrite the arrays themselves.
            copies = [array.copy() for array in new.values()]
            store.broadcast(list(new), copies, copies)
        if averaged:
            store.average(list(new))
        known.update(new)

    def send(self, store: KVStore) -> None:
        self.is_sent = True
        self._push(store, self.keys, self.arrays)

    def _push(self, store: KVStore, keys: list[str], arrays: list[NDArray]) -> None:
        """An error is kept for `wait`, since the requests before it go on."""
        try:
            for key, array in zip(keys, arrays, strict=True):
                store.pushpull(key, array)
        except Error as error:
            self._error = error

    def wait(self, store: KVStore) -> None:
        self._verify(store)
        # The last is likely to end last, so that the thread wakes only once.
        while self.arrays:
            try:
                self.arrays.pop().wait_to_write()
            except Error as error:
                self._error = self._error or error
        release_unused()
        if self._error:
            raise self._error
        self.queued.resume()
        for tensor, dense in self._copies:
            tensor.copy_(dense)


def end_job(cause: BaseException) -> None:
    """Every wait then fails, and says why."""
    with contextlib.suppress(Error):
        abort(cause)

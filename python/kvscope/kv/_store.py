"""A store of the library's."""

import atexit
import json
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from ctypes import byref, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p, sizeof
from typing import Any, Literal, NamedTuple, Self

from .._library import Error, c_settings, c_string, c_strings, call, call_out, checked_int, enum_index
from ..nd._context import follow_torch_streams, gpus_in_use
from ..optimizer import Optimizer
from ._arguments import ArrayArguments, Entries, Keys, entries, key_names, keys
from ._backend import is_python_backend
from ._base import KVStoreBase
from ._callbacks import call_with_callbacks
from ._job import abort, join, leave
from ._optimizers import StoreOptimizers, check_optimizer_type
from ._step import CStep, Step
from ._updater import UpdateFunction, Updater

_open: "weakref.WeakValueDictionary[int, KVStore]" = weakref.WeakValueDictionary()
# KVSCOPE_SAVE_DELTA and KVSCOPE_LOAD_PARTIAL.
_SAVE_DELTA = 1
_LOAD_PARTIAL = 1


class Differences(NamedTuple):
    """The names of the keys and tables in which a store and a checkpoint differ."""

    # The checkpoint lacks these.
    missing: list[str]
    # The store lacks these.
    unexpected: list[str]
    # These have another shape or type there.
    mismatched: list[str]


def create(name: str = "local") -> "KVStore":
    """A store of the type `name`: `local`, `dist_sync`, `dist_async` or a backend's."""
    return KVStore(name)


def _is_distributed(store_type: str) -> bool:
    first, *rest = store_type.split("_")
    return first == "dist" and set(rest) <= {"sync", "async", "device"}


class KVStore(KVStoreBase):
    """A store. A call takes one key with an array or a list of them, or a list of keys with one each.

    With NDArrays a distributed store returns at once, and works in the background. With NumPy arrays
    or torch tensors it uses their memory in place, and has finished with it when the call returns.
    """

    _handle: c_void_p | None = None
    # A store that carries messages between the workers of this one's tables. It closes with this one.
    _messenger: "KVStore | None" = None

    def __init__(self, name: str = "local") -> None:
        if not isinstance(name, str):
            raise TypeError(f"a store's type is a string, not {name!r}")
        self._type, self._process = name.lower(), os.getpid()
        self._is_job = _is_distributed(self._type)
        self._optimizers = StoreOptimizers(weakref.WeakMethod(self._call))
        self._updater: Updater | None = None
        # The keys that `average` has named. With None among them, it is all.
        self._averaged: set[str | None] = set()
        self._on_admission: list[weakref.WeakMethod[Callable[[Step], None]]] = []
        self._was_late = False
        handle = self._join(name) if self._is_job else c_void_p()
        if not self._is_job:
            self._call_library("MXKVStoreCreate", c_string(name), byref(handle))
        self._handle = handle
        _open[id(self)] = self

    def _join(self, name: str) -> c_void_p:
        return join(name)

    def _leave(self, handle: c_void_p) -> None:
        leave(handle)

    def _checked_handle(self) -> c_void_p:
        if self._handle is None:
            raise Error("the store is closed")
        return self._handle

    def _call(self, function: str, *arguments: object) -> None:
        self._call_library(function, self._checked_handle(), *arguments)

    def _call_library(self, function: str, *arguments: object) -> None:
        may_call_back = self._updater or is_python_backend(self._type)
        (call_with_callbacks if may_call_back else call)(function, *arguments)

    @property
    def type(self) -> str:
        return str(call_out(c_char_p, "MXKVStoreGetType", self._checked_handle()).decode())

    @property
    def rank(self) -> int:
        return int(call_out(c_int, "MXKVStoreGetRank", self._checked_handle()))

    @property
    def num_workers(self) -> int:
        return int(call_out(c_int, "MXKVStoreGetGroupSize", self._checked_handle()))

    @property
    def scheduler_address(self) -> str | None:
        """The `HOST:PORT` that `kvscope status` takes, or None if the store is not distributed."""
        address = call_out(c_char_p, "KVScopeGetSchedulerAddress", self._checked_handle())
        return None if address is None else str(address.decode())

    def is_capable(self, capability: str) -> bool:
        return bool(call_out(c_int, "KVScopeIsCapable", self._checked_handle(), c_string(capability)))

    @property
    def is_elastic(self) -> bool:
        """Whether workers may come and go. `num_workers` is then the most that there can be."""
        return self.is_capable("elastic")

    @property
    def is_late(self) -> bool:
        """Whether this worker has joined a running job, and `next_step` has yet to admit it."""
        return bool(call_out(c_int, "KVScopeIsLate", self._checked_handle()))

    def next_step(self) -> Step:
        """Every worker calls it at the top of every step. That is where late workers are admitted.

        It waits only if someone is joining, or if the job has fewer workers than its minimum.
        """
        given = CStep(sizeof(CStep))
        self._call("KVScopeNextStep", byref(given))
        step = given.as_step()
        if step.is_newcomer:
            for store in [store for store in _open.values() if store._is_job and store._handle]:
                store._catch_up(step)
        return step

    def _catch_up(self, step: Step) -> None:
        self._was_late = True
        self._optimizers.count_missed_steps(step.step)
        for reference in self._on_admission:
            if method := reference():
                method(step)

    def _call_on_admission(self, method: Callable[[Step], None]) -> None:
        if self.is_late:
            self._on_admission.append(weakref.WeakMethod(method))

    def members(self) -> list[int]:
        """The ranks of the workers that are now in the job, in ascending order."""
        ranks = (c_uint32 * self.num_workers)()
        count = c_size_t()
        self._call("KVScopeGetMembers", ranks, c_size_t(len(ranks)), byref(count))
        return ranks[: count.value]

    def contributors(self, key: int | str) -> int:
        """How many workers took part in the last round of a key or table. It waits, and asks the servers."""
        return int(call_out(c_uint32, "KVScopeGetContributors", self._checked_handle(), c_string(key)))

    def average(self, keys: Keys | None = None) -> None:
        """Has each round's sum divided by its number of contributors, for `keys` or else for every key."""
        names = None if keys is None else key_names(keys)
        if names != []:
            self._call("KVScopeAverageKeys", *_c_names(names))
            self._averaged.update(names or [None])

    def _is_averaged(self, key: str) -> bool:
        return None in self._averaged or key in self._averaged

    def init(self, key: Keys, value: Any) -> None:
        """Gives new keys rank 0's values. Every worker must call it."""
        self._transfer("MXKVStoreInit", entries(key, value), None)

    def broadcast(self, key: Keys, value: Any, out: Any, priority: int = 0) -> None:
        self._transfer("MXKVStoreBroadcast", entries(key, value), entries(key, out), _priority(priority))

    def push(self, key: Keys, value: Any, priority: int = 0) -> None:
        """Adds values to their keys' round. With no optimizer, the round's sum replaces the key."""
        inputs = entries(key, value)
        self._transfer("MXKVStorePush", inputs, None, _priority(priority))
        self._optimizers.count_pushes(inputs.keys)

    def pull(self, key: Keys, out: Any, priority: int = 0, ignore_sparse: bool = True) -> None:
        """Copies the keys' values, after this worker's earlier pushes, to `out`."""
        options = _priority(priority), c_bool(ignore_sparse)
        self._transfer("MXKVStorePullWithSparse", None, entries(key, out), *options)

    def pushpull(self, key: Keys, value: Any, out: Any = None, priority: int = 0) -> None:
        outputs = entries(key, value if out is None else out)
        inputs = outputs if out is None or out is value else entries(key, value)
        self._transfer("MXKVStorePushPull", inputs, outputs, _priority(priority))
        self._optimizers.count_pushes(inputs.keys)

    def row_sparse_pull(self, key: Keys, out: Any, priority: int = 0, *, row_ids: Any) -> None:
        """Copies some rows to row-sparse arrays. `row_ids` is one array of ids, or one for each output."""
        outputs = entries(key, out)
        if isinstance(row_ids, list | tuple):
            ids = entries(key, row_ids)
        else:
            ids = Entries(outputs.keys, [row_ids] * len(outputs.keys), are_ours=False)
        if ids.keys != outputs.keys:
            counts = len(ids.keys), len(outputs.keys)
            raise ValueError(f"row_ids has {counts[0]} arrays, which do not match the {counts[1]} outputs")
        (suffix, listed), arrays = keys(outputs), ArrayArguments()
        handles = arrays.handles(outputs, written=True), arrays.handles(ids, written=False)
        self._run(arrays, "MXKVStorePullRowSparse" + suffix, *listed, *handles, _priority(priority))

    def _transfer(
        self, function: str, inputs: Entries | None, outputs: Entries | None, *rest: object
    ) -> None:
        """Calls a function that takes the keys of the inputs and of the outputs, and then their arrays."""
        suffix, arrays = "", ArrayArguments()
        lists: list[object] = []
        handles: list[object] = []
        for listed, written in ((outputs, True), (inputs, False)):
            if listed is not None and lists and inputs is outputs:
                lists, handles = 2 * lists, 2 * handles
            elif listed is not None:
                suffix, lists[:0] = keys(listed)
                handles.insert(0, arrays.handles(listed, written=written))
        self._run(arrays, function + suffix, *lists, *handles, *rest)

    def _run(self, arrays: ArrayArguments, function: str, *arguments: object) -> None:
        if gpus_in_use:
            follow_torch_streams()
        try:
            try:
                self._call(function, *arguments)
            except Error:
                arrays.wait_after_error()
                raise
            if arrays.wrapped:
                arrays.finish()
        except Error:
            raise
        except BaseException as interruption:
            # A request cannot be recalled, so only the end of the job frees the caller's memory.
            if arrays.wrapped and self._is_job:
                abort(interruption)
            raise

    def barrier(self) -> None:
        """Waits for every worker to call it. It does not wait for pushes and pulls."""
        self._call("MXKVStoreBarrier")

    # MXNet's name.
    _barrier = barrier

    def set_gradient_compression(self, compression_params: Mapping[str, object]) -> None:
        """Takes `type`, which is `2bit`, and `threshold`. Every worker calls it before any `init`."""
        self._call("MXKVStoreSetGradientCompression", *c_settings(compression_params))

    def set_optimizer(self, optimizer: Optimizer | None, keys: Keys | None = None) -> None:
        """Sets the store's optimizer, or gives each key or table in `keys` its own. `None` means sums."""
        check_optimizer_type(optimizer)
        self._optimizers.set(optimizer, keys)

    def reset_optimizer(self, keys: Keys) -> None:
        """Makes `keys` use the store's optimizer again."""
        self._optimizers.reset(keys)

    def _set_updater(self, updater: UpdateFunction) -> None:
        """Makes each push call `updater(key, pushed, stored)`, which changes `stored` in place.

        It takes the place of any optimizer. An exception in it skips the push's other keys, and is raised
        by the push.
        """
        if not callable(updater):
            raise TypeError(f"expected a function of a key and two arrays, not {updater!r}")
        if self._is_job:
            raise Error("a distributed store updates on its servers, which run no Python; use set_optimizer")
        holder = self._updater or Updater(updater)
        self._call("MXKVStoreSetUpdaterEx", *holder.c_arguments())
        holder.function = updater
        self._updater = holder
        self._optimizers.default = None

    def save(self, path: str | os.PathLike[str], names: Keys | None = None, *, delta: bool = False) -> None:
        """Saves all keys and tables, or those in `names`, with their optimizers. One worker calls it.

        A `delta` adds to the checkpoint at `path` only the tables' rows that have changed or gone.
        """
        self._call("KVScopeSaveCheckpointEx", c_string(path), *_c_names(names), _SAVE_DELTA if delta else 0)

    def load(
        self, path: str | os.PathLike[str], names: Keys | None = None, *, strict: bool = True
    ) -> Differences:
        """Loads all keys and tables, or those in `names`. One worker calls it, and all meet in `barrier`.

        Unless it is `strict`, it takes what fits, and leaves the rest of the store as it is.
        """
        flags = 0 if strict else _LOAD_PARTIAL
        text = c_char_p()
        self._call("KVScopeLoadCheckpointEx", c_string(path), *_c_names(names), flags, byref(text))
        found = json.loads(text.value or b"")
        return Differences(*(found[kind] for kind in Differences._fields))

    def save_optimizer_states(self, fname: str | os.PathLike[str], dump_optimizer: bool = False) -> None:
        """Saves a checkpoint on this machine. It always holds the weights, the optimizer and its state."""
        self._call("KVScopeSaveCheckpoint", c_string(fname))

    def load_optimizer_states(self, fname: str | os.PathLike[str]) -> None:
        """Loads a checkpoint. One worker calls it, and then all meet in `barrier`."""
        self._call("KVScopeLoadCheckpoint", c_string(fname))

    def update_count(self, key: int | str) -> int:
        """How many times a key has been updated, counting the updates before a loaded checkpoint."""
        return int(call_out(c_uint64, "KVScopeGetUpdateCount", self._checked_handle(), c_string(key)))

    def set_server_profiler_config(self, **settings: object) -> None:
        """As `profiler.set_config`, for the servers. Each writes `rank<r>_<filename>`."""
        self._call("MXKVStoreSetServerProfilerConfig", *c_settings(settings))

    def set_server_profiler_state(self, state: Literal["run", "stop"] = "stop") -> None:
        self._call("MXKVStoreSetServerProfilerState", enum_index(state, "state", "stop", "run"))

    def collect_profile(self, filename: str | os.PathLike[str]) -> None:
        """Merges the latest capture of every node into one timeline on this machine."""
        self._call("KVScopeCollectProfile", c_string(filename))

    def stats(self) -> dict[str, Any]:
        """The job's recent step time, its split and the current findings, as `kvscope status` gives them.

        It needs no capture. It asks every worker and server, so call it on one rank, and not in every step.
        """
        text = call_out(c_char_p, "KVScopeGetStats", self._checked_handle())
        return dict(json.loads(text))

    def close(self) -> None:
        """Finishes the store's operations and frees it. With its last, a worker waits for the others."""
        handle, self._handle = self._handle, None
        # A forked child has only a copy of its parent's store.
        if handle is None or self._process != os.getpid():
            return
        self._optimizers.clear()
        if not self._is_job:
            self._call_library("MXKVStoreFree", handle)
            return
        try:
            self._leave(handle)
        finally:
            if self._messenger:
                self._messenger.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: BaseException | None, trace: object) -> None:
        """Closes the store. An exception ends its job."""
        is_clean = exception is None or (isinstance(exception, SystemExit) and not exception.code)
        if exception and not is_clean and self._is_job and self._handle:
            abort(exception)
        self.close()

    def __del__(self) -> None:
        if self._handle:
            self.close()

    def __reduce__(self) -> str:
        raise TypeError("a store cannot be copied or pickled")


def _c_names(names: Keys | None) -> tuple[int, Any]:
    return (0, None) if names is None else c_strings(key_names(names))


def _priority(priority: int) -> int:
    return checked_int(priority, "the priority")


@atexit.register
def _close_all() -> None:
    # The newest first, because a backend may have a store of its own, which is made before its owner.
    for store in reversed(list(_open.values())):
        try:
            store.close()
        except Error as error:
            print(f"kvscope: {error}", file=sys.stderr)

"""Lets a worker run out of data inside PyTorch's `Join`, while the others go on stepping their tables.

`Join([model])` knows nothing of the model's tables, so `Join` itself is patched, and covers every table of
this process. The library handles growing ones. A fixed table's round needs a push from every worker, so the
others count their steps in the process group's store, and a worker that has left pushes nothing as often.
"""

import contextlib
import dataclasses
import functools
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from ..._library import c_strings
from ..._watch.patching import Function, patch
from ...kv import KVStore

# How often a worker that has left looks for the others' steps.
_POLL_SECONDS = 0.001


class JoinableTables(Joinable):  # type: ignore[misc]
    """Lets a module be listed in a `Join`, which covers it in any case."""

    def join_hook(self, **_: object) -> JoinHook:
        return JoinHook()

    @property
    def join_process_group(self) -> Any:
        return dist.group.WORLD


class _StepCount:
    """The steps that one fixed table has made in a `Join`: on this worker, and on the furthest."""

    def __init__(self, shared: Any, key: str) -> None:
        self._shared = shared
        self._key = key
        self.own = 0
        # Those of its own that were made for it, after it had left.
        self.stand_ins = 0
        self.lock = threading.Lock()
        shared.add(key, 0)

    def note_step(self) -> None:
        self._shared.compare_set(self._key, str(self.own), str(self.own + 1))
        self.own += 1

    def furthest(self) -> int:
        return int(self._shared.add(self._key, 0))


@dataclasses.dataclass
class _FixedTable:
    name: str
    no_rows: Callable[[], object]
    count: _StepCount | None = None

    def push(self, store: KVStore, rows: object) -> bool:
        """Makes a step, unless `catch_up` has made it: a program's own join hook may step the table too."""
        count = self.count
        with count.lock if count else contextlib.nullcontext():
            if count and count.stand_ins:
                count.stand_ins -= 1
                return False
            store.push(self.name, rows)
            if count:
                count.note_step()
        return True

    def catch_up(self, store: KVStore) -> None:
        assert self.count
        with self.count.lock:
            for _ in range(self.count.furthest() - self.count.own):
                store.push(self.name, self.no_rows())
                self.count.own += 1
                self.count.stand_ins += 1


@dataclasses.dataclass
class _StoreTables:
    growing: list[str] = dataclasses.field(default_factory=list)
    fixed: list[_FixedTable] = dataclasses.field(default_factory=list)


# By store and not by module, since workers must agree, and collect their garbage at different times.
_tables: "weakref.WeakKeyDictionary[KVStore, _StoreTables]" = weakref.WeakKeyDictionary()


def register_growing(store: KVStore, names: Sequence[str]) -> None:
    _tables_of(store).growing.extend(names)


def register_fixed(store: KVStore, name: str, no_rows: Callable[[], object]) -> Callable[[object], bool]:
    """Gives the function that pushes a step's rows. If that returns False, they are for the next step."""
    table = _FixedTable(name, no_rows)
    _tables_of(store).fixed.append(table)
    return functools.partial(table.push, store)


def _tables_of(store: KVStore) -> _StoreTables:
    _patch_join()
    return _tables.setdefault(store, _StoreTables())


def _stores_in(join: Any) -> list[KVStore]:
    """Those whose rounds wait for exactly the ranks of a `Join`."""
    size = dist.get_world_size(join._process_group)
    stores = [store for store in _tables if store._handle and store._is_job and "async" not in store._type]
    return [store for store in stores if join._enable and store.num_workers == size > 1]


def _wrap_enter(enter: Function) -> Function:
    def enter_with_tables(join: Any) -> Any:
        are_tables = [isinstance(each, JoinableTables) for each in join._joinables]
        if are_tables[0] and not all(are_tables):
            raise ValueError("list the model before its tables in Join, since the first counts the batches")
        if fixed := [table for store in _stores_in(join) for table in _tables[store].fixed]:
            # The group's store may still have the keys of a run before a restart.
            token = torch.tensor([uuid.uuid4().int >> 65], device=join._device)
            dist.broadcast(token, dist.get_global_rank(join._process_group, 0), join._process_group)
            shared = dist.distributed_c10d._get_default_store()
            for number, table in enumerate(fixed):
                table.count = _StepCount(shared, f"kvscope/join/{token.item()}/{number}")
        return enter(join)

    return enter_with_tables


def _wrap_exit(leave: Function) -> Function:
    def exit_with_tables(join: Any, kind: type[BaseException] | None, *details: object) -> Any:
        stores = _stores_in(join)
        fixed = [(store, table) for store in stores for table in _tables[store].fixed if table.count]
        try:
            # With `throw_on_early_termination`, the others learn by an exception that one has left.
            if kind is None or join._throw_on_early_termination:
                for store in stores:
                    if names := _tables[store].growing:
                        store._call("KVScopeJoinTables", *c_strings(names))
            with _following(fixed) if fixed and kind is None else contextlib.nullcontext():
                return leave(join, kind, *details)
        finally:
            for _, table in fixed:
                table.count = None

    return exit_with_tables


@contextlib.contextmanager
def _following(tables: Sequence[tuple[KVStore, _FixedTable]]) -> Iterator[None]:
    """Matches the others' steps from a thread, as their lookups may come before any of their collectives."""
    has_ended = threading.Event()

    def catch_up() -> None:
        for store, table in tables:
            table.catch_up(store)

    def follow() -> None:
        while not has_ended.wait(_POLL_SECONDS):
            catch_up()

    thread = threading.Thread(target=follow, name="kvscope-join", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
    catch_up()


@functools.cache
def _patch_join() -> None:
    patch(Join, "__enter__", _wrap_enter)
    patch(Join, "__exit__", _wrap_exit)

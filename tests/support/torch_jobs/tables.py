"""Runs the checks of the `table_*` modules in few jobs. Each gives its checks' failures."""

import functools
import importlib
import sys
import traceback
from collections.abc import Callable

import torch.distributed as dist

import kvscope

from . import table_guards as guards
from . import table_habits as habits
from . import table_released as released
from . import table_results as results

Checks = dict[str, Callable[[kvscope.kv.KVStore], None]]
KINDS = "fixed", "growing"

OPTIMIZERS: Checks = {
    name: functools.partial(results.trains_as_pytorch, optimizer=name) for name in results.OPTIMIZERS
}


def _named(*checks: Callable[[kvscope.kv.KVStore], None]) -> Checks:
    return {check.__name__: check for check in checks}


def _habits(listed: list[Callable[[habits.Trainer], object]]) -> Checks:
    return {
        f"{habit.__name__} {kind}": functools.partial(habits.compare, habit, kind=kind)
        for habit in listed
        for kind in KINDS
    }


ANYWHERE = _named(
    results.bad_bags_change_nothing,
    results.prefetched_rows_are_no_staler_than_asked,
    results.tables_take_the_stores_optimizer,
    results.an_old_checkpoint_loads_on_request,
    results.a_fixed_table_is_saved_by_name,
)


def _run(store_type: str, checks: Checks) -> dict[str, str | None]:
    failures: dict[str, str | None] = {}
    with kvscope.kv.create(store_type) as store:
        for name, check in checks.items():
            try:
                check(store)
                failures[name] = None
            except Exception:
                # The other workers would wait for this one.
                if store.num_workers > 1:
                    raise
                failures[name] = traceback.format_exc()
    return failures


def alone() -> dict[str, str | None]:
    forms: Checks = {f"call_forms {kind}": functools.partial(results.call_forms, kind=kind) for kind in KINDS}
    others = _named(
        results.only_training_creates_rows, results.jagged_tensors, *guards.ALONE, *released.ALONE
    )
    return _run("local", OPTIMIZERS | ANYWHERE | forms | others | _habits(habits.ALONE))


def on_servers() -> dict[str, str | None]:
    return _run("dist_sync", OPTIMIZERS | ANYWHERE)


def in_data_parallel() -> dict[str, str | None]:
    dist.init_process_group("kvscope")
    failures = _run(
        "dist_sync", _habits(habits.IN_PARALLEL) | _named(*guards.IN_PARALLEL, *released.IN_PARALLEL)
    )
    dist.destroy_process_group()
    return failures


def with_torchrec(folder: str) -> None:
    sys.path.append(folder)
    results.jagged_tensors(kvscope.kv.create(), importlib.import_module("torchrec").KeyedJaggedTensor)

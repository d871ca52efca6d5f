"""Answers `optimizer`'s questions about settings by trying them on a temporary local store."""

import contextlib
from collections.abc import Iterator, Mapping
from ctypes import c_int, c_void_p

from ._library import c_array, c_settings, c_string, c_strings, call, call_out
from .nd import full, zeros


@contextlib.contextmanager
def _store_with(name: str, settings: Mapping[str, object]) -> Iterator[c_void_p]:
    store = c_void_p(call_out(c_void_p, "MXKVStoreCreate", b"local"))
    try:
        call("KVScopeSetOptimizer", store, c_string(name), *c_settings(settings))
        yield store
    finally:
        call("MXKVStoreFree", store)


def check_settings(name: str, settings: Mapping[str, object]) -> None:
    """Raises the library's error if it refuses this optimizer."""
    with _store_with(name, settings):
        pass


def check_table_settings(table: str, name: str, settings: Mapping[str, object]) -> None:
    """Raises the library's error if a growing table cannot have this optimizer."""
    with _store_with("none", {}) as store:
        call("KVScopeCreateTable", store, c_string(table), 1, *c_settings({}))
        call("KVScopeSetKeyOptimizer", store, *c_strings([table]), c_string(name), *c_settings(settings))


def scheduled_rate(schedule: Mapping[str, object], num_update: float) -> float:
    """The rate after `num_update` updates, given `learning_rate` and the `lr_scheduler` settings."""
    weight = zeros(1, dtype="float64")
    gradient = full(1, -1, dtype="float64")
    keys = 1, c_array(c_int, [0])
    # With its defaults LBSGD is SGD that reads the rate before it counts the update, so 0 can be asked for.
    with _store_with("lbsgd", {**schedule, "begin_num_update": num_update}) as store:
        weights, gradients = (c_array(c_void_p, [array._handle]) for array in (weight, gradient))
        call("MXKVStoreInit", store, *keys, weights)
        call("MXKVStorePushPull", store, *keys, *keys, gradients, weights, 0)
        return float(weight.asscalar())

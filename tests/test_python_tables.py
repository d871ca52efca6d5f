"""Growing tables with NumPy arrays, in a local store. docs/python.md has them in a job."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.package import mx

pytestmark = pytest.mark.quick


@pytest.fixture
def table():
    with mx.kv.create("local") as store:
        table = mx.tables.GrowingTable(store, "t", 2, optimizer=mx.optimizer.SGD(learning_rate=1), init=0.0)
        table.set_rows([-1, 2**63, 5], [[1, 2], [3, 4], [5, 6]])
        yield table


def test_rows_are_read_removed_and_exported(table, tmp_path):
    assert table.rows(np.array([2**64 - 1, 0, 9], np.uint64)[::2]).tolist() == [[1, 2], [0, 0]]
    table.remove_rows(np.array([-1, 9], np.int8))
    assert table.ids().tolist() == [-(2**63), 5]
    assert table.stats().rows == 2
    mx.tables.export([table], tmp_path / "out")
    assert load_file(tmp_path / "out")["t.weight"].tolist() == [[3, 4], [5, 6]]


def test_a_lookup_pools_and_its_gradients_reach_rows_and_weights(table):
    lookup = mx.tables.Lookup(
        [
            mx.tables.Bags(table, [5, -1], [0, 0], weights=[2, 10]),
            mx.tables.Bags(table, [5, 8, -1], [0], pooling="mean", padding_id=8),
        ]
    )
    assert [each.tolist() for each in lookup.finish()] == [[[0, 0], [20, 32]], [[3, 4]]]
    gradients = [[[9, 9], [1, 0]], None]
    of_weights, of_none = lookup.weight_gradients(gradients)
    assert (of_weights.tolist(), of_none) == ([5, 1], None)
    lookup.backward(gradients)
    mx.tables.step([table])
    assert table.rows([5, -1]).tolist() == [[3, 6], [-9, 2]]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda table: table.rows(np.ones(1)), TypeError),
        (lambda table: table.rows([2**64]), OverflowError),
        (lambda table: table.rows(np.ones((1, 1), int)), ValueError),
        (lambda table: table.set_rows([5, 6], [[1, 2]]), ValueError),
        (lambda table: mx.tables.Lookup([mx.tables.Bags(table, [6, 7], weights=[1])]), ValueError),
        (lambda table: mx.tables.Lookup([mx.tables.Bags(table, [6, 7], [])]), mx.Error),
        (lambda table: mx.tables.Lookup([mx.tables.Bags(table, [5])]).backward([[[1, 2, 3]]]), ValueError),
        (lambda table: mx.tables.Lookup([mx.tables.Bags(table, [5])]).finish(-1), ValueError),
        (lambda table: mx.tables.step([table, mx.tables.GrowingTable(mx.kv.create(), "t", 2)]), ValueError),
        (lambda table: mx.tables.GrowingTable(table.store, "u", 2, init=("normal", 1)), ValueError),
        (lambda table: mx.tables.GrowingTable(table.store, "u", 2, max_row=1), mx.Error),
    ],
)
def test_a_bad_argument_is_refused_and_changes_no_row(table, call, error):
    with pytest.raises(error):
        call(table)
    mx.tables.step([table])
    assert table.rows(table.ids()).tolist() == [[3, 4], [1, 2], [5, 6]]


def test_a_store_saves_and_loads_by_name_or_whatever_fits(table, tmp_path):
    table.store.init(["a", "b"], [np.ones(1), np.ones(1)])
    table.store.save(tmp_path / "some", ["t", "a"])
    with mx.kv.create("local") as other:
        loaded = mx.tables.GrowingTable(other, "t", 2)
        other.init(["a", "b"], [np.zeros(2), np.zeros(1)])
        with pytest.raises(mx.Error):
            other.load(tmp_path / "some")
        assert other.load(tmp_path / "some", strict=False) == (["b"], [], ["a"])
        loaded.remove_rows([5])
        assert other.load(tmp_path / "some", "t") == ([], [], [])
        assert loaded.rows([5]).tolist() == [[5, 6]]

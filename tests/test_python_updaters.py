"""A Python function as a store's updater."""

import gc
import weakref

import numpy as np
import pytest

from support.package import SETTINGS, mx


def tour(mx):
    """Goes through a local store as a newcomer would, and returns what it saw."""
    size, devices, log = (3, 2), [mx.cpu(number) for number in range(3)], []
    store, result = mx.kv.create("local"), mx.nd.empty(size)

    def look(key):
        store.pull(key, out=result)
        log.append(result.asnumpy().tolist())

    def blend(key, pushed, stored):
        # MXNet passes a string key as bytes.
        log.append((key.decode() if mx.__name__ == "mxnet" and isinstance(key, bytes) else key, pushed.stype))
        stored[:] = stored / 2
        stored -= pushed * 3

    store.init(1, mx.nd.full(size, 5))
    look(1)
    store.push(1, [mx.nd.ones(size, device) * 2 for device in devices])
    look(1)
    store._set_updater(blend)
    look(1)
    names = [10, 20]
    store.init(names, [mx.nd.ones(size)] * 2)
    store.push(names, [mx.nd.ones(size)] * 2)
    # One array as the output of several keys, and one list as both their input and their output.
    store.pull(names, out=[result] * 2)
    copies = [[mx.nd.ones(size, device) for device in devices]] * 2
    store.push(names, copies)
    store.pull(names, out=copies)
    log.append([copy.asnumpy().tolist() for copy in copies[0]])

    store = mx.kv.create("local")
    store.init("bias", mx.nd.zeros(size, stype="default"))
    store._set_updater(blend)
    store.push("bias", mx.nd.ones(size))
    look("bias")
    store.set_optimizer(mx.optimizer.SGD(learning_rate=1))
    store.push("bias", mx.nd.ones(size))
    look("bias")

    store, rows = mx.kv.create("local"), mx.nd.zeros(size, stype="row_sparse")
    table = mx.nd.array([[0, 1], [0, 0], [2, 3]]).tostype("row_sparse")
    store.init("table", table)
    store.row_sparse_pull("table", out=rows, row_ids=mx.nd.array([1, 2], dtype="int64"))
    unfilled = mx.nd.empty(size, dtype="float64", stype="row_sparse")
    for array in (table, rows, rows.tostype("row_sparse"), unfilled):
        dense = array.tostype("default")
        log.append((array.stype, array.indices.asnumpy().tolist(), dense.stype, dense.asnumpy().tolist()))
    return log


def test_a_tour_of_a_local_store_sees_what_it_sees_on_mxnet(cluster):
    def work(kv):
        import mxnet

        return tour(mxnet)

    [expected] = cluster.run(work, workers=1, servers=1, env=SETTINGS).results
    assert ("bias", "default") in expected
    assert tour(mx) == expected


def add(key, pushed, stored):
    stored += pushed


def pulled(kv, key):
    out = np.zeros(2, "f")
    kv.pull(key, out)
    return out.tolist()


@pytest.fixture
def kv():
    with mx.kv.create("local") as store:
        store.init([0, 1, 2], [np.zeros(2, "f")] * 3)
        yield store


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt, mx.Error])
def test_an_updaters_exception_reaches_the_caller_and_skips_the_other_keys(kv, kind):
    def picky(key, pushed, stored):
        if key == 1:
            raise kind("not this one")
        stored += pushed

    kv._set_updater(picky)
    with pytest.raises(kind, match="not this one") as raised:
        kv.push([0, 1, 2], [np.ones(2, "f")] * 3)
    assert raised.traceback[-1].name == "picky"
    assert [pulled(kv, key) for key in range(3)] == [[1, 1], [0, 0], [0, 0]]
    kv._set_updater(add)
    kv.push(1, np.ones(2, "f"))
    assert pulled(kv, 1) == [1, 1]


def test_an_updater_may_use_other_keys_but_not_its_own(kv):
    kv._set_updater(lambda key, pushed, stored: kv.pull(0, stored))
    kv.push(1, np.ones(2, "f"))
    with pytest.raises(mx.Error, match="which it is updating"):
        kv.push(0, np.ones(2, "f"))


def test_an_updater_may_keep_its_arrays(kv):
    kept = []
    kv._set_updater(lambda key, pushed, stored: (add(key, pushed, stored), kept.append(pushed)))
    for value in (1, 2):
        kv.push(0, np.full(2, value, "f"))
    assert [array.asnumpy().tolist() for array in kept] == [[1, 1], [2, 2]]
    assert pulled(kv, 0) == [3, 3]


def test_an_updater_gets_a_row_sparse_push_as_rows():
    kv, seen = mx.kv.create(), []
    kv.init(0, mx.nd.ones((3, 1)).tostype("row_sparse"))
    kv._set_updater(lambda key, pushed, stored: (add(key, pushed, stored), seen.append(pushed.indices)))
    kv.push(0, mx.nd.array([[0], [4], [0]]).tostype("row_sparse"))
    out = mx.nd.zeros((3, 1), stype="row_sparse")
    kv.row_sparse_pull(0, out, row_ids=np.arange(3))
    assert (seen[0].asscalar(), out.asnumpy().ravel().tolist()) == (1, [1, 5, 1])


def test_an_updater_that_refers_to_its_store_does_not_keep_it():
    kv = mx.kv.create()
    kv._set_updater(lambda key, pushed, stored, store=kv: None)
    alive = weakref.ref(kv)
    del kv
    gc.collect()
    assert alive() is None


def test_an_updater_that_could_never_run_is_refused(kv, cluster):
    def work():
        import kvscope

        with kvscope.kv.create("dist_sync") as store, pytest.raises(kvscope.Error, match="use set_optimizer"):
            store._set_updater(add)

    cluster.run(work, store=None, workers=1, servers=1, env=SETTINGS)
    with pytest.raises(TypeError, match="expected a function"):
        kv._set_updater("sgd")

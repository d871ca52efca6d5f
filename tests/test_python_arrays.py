"""The Python package in one process: arrays, borrowed memory, optimizers, and refusals."""

import copy
import pickle
import weakref

import numpy as np
import pytest

from support.package import mx

pytestmark = pytest.mark.quick


@pytest.fixture
def kv():
    with mx.kv.create("local") as store:
        store.init("w", np.arange(6, dtype="f").reshape(2, 3))
        yield store


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "u1", "i1", "i4", "i8", "?"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_every_type_and_shape_goes_through_a_store(dtype, shape):
    values, out, kv = np.ones(shape, dtype), np.zeros(shape, dtype), mx.kv.create()
    array = mx.nd.zeros(shape, dtype=dtype)
    kv.broadcast(np.int64(7), values, [out, array])
    assert (array.shape, array.dtype) == (shape, np.dtype(dtype))
    assert out.tolist() == array.asnumpy().tolist() == values.tolist()


def test_views_share_memory_and_copies_do_not():
    array = mx.nd.array([[1, 2], [3, 4], [5, 6]])
    copies = [
        array.copy(),
        copy.copy(array),
        pickle.loads(pickle.dumps(array)),
        array.asnumpy(),
        np.array(array),
    ]
    last, rest = array[-1], array[:2]
    del array
    last[:] = 0
    rest[1] += 10
    assert [row.asnumpy().tolist() for row in rest] == [[1, 2], [13, 14]]
    assert all(np.array(each).tolist() == [[1, 2], [3, 4], [5, 6]] for each in copies)


def test_a_shared_array_keeps_its_memory_alive_and_no_longer(kv):
    values = np.zeros((2, 3), "f")
    alive, shared = weakref.ref(values), mx.nd.from_numpy(values)
    kv.pull("w", shared)
    assert values[1].tolist() == [3, 4, 5]
    row = shared[1]
    del values, shared
    mx.nd.waitall()
    assert alive() is not None
    del row
    mx.nd.waitall()
    assert alive() is None


def test_a_call_keeps_no_reference_to_an_array(kv):
    values = np.ones((2, 3), "f")
    alive = weakref.ref(values)
    kv.pushpull("w", values)
    del values
    assert alive() is None


def test_strided_unaligned_and_read_only_arrays_work(kv):
    whole = np.full((3, 4), -1, "f")
    kv.pull("w", whole[:, ::2].T)
    assert whole.tolist() == [[0, -1, 3, -1], [1, -1, 4, -1], [2, -1, 5, -1]]
    unaligned = np.zeros(25, "u1")[1:].view("f").reshape(2, 3)
    read_only = np.frombuffer(np.ones(6, "f").tobytes(), "f").reshape(2, 3)
    kv.pushpull("w", [np.broadcast_to(np.float32(2), (2, 3)), read_only], unaligned)
    assert (unaligned == 3).all()


def test_changing_an_optimizer_keeps_its_state_and_reaches_only_its_stores():
    kv, weight = mx.kv.create(), np.zeros(1, "f8")
    kv.init(0, weight)

    def step():
        kv.pushpull(0, np.ones(1, "f8"), weight)
        return weight[0]

    replaced, sgd = mx.optimizer.SGD(), mx.optimizer.SGD(learning_rate=1, momentum=0.5)
    kv.set_optimizer(replaced)
    kv.set_optimizer(sgd)
    replaced.set_learning_rate(100)
    assert step() == -1
    sgd.set_learning_rate(2)
    assert step() == -1 - (0.5 + 2)


GOOD = np.zeros((2, 3), "f")
REFUSALS = {
    "kv.pull('w', np.broadcast_to(GOOD, (2, 3)))": (ValueError, "'w' is read-only"),
    "kv.pushpull('w', np.broadcast_to(GOOD, (2, 3)))": (ValueError, "read-only"),
    "kv.pull('w', np.zeros((2, 3)))": (mx.Error, "dtype float32"),
    "kv.pull('w', np.zeros(6, 'f'))": (mx.Error, "shape"),
    "kv.pull('x', GOOD)": (mx.MXNetError, '"x"'),
    "kv.push('w', GOOD.astype('>f4'))": (TypeError, "unsupported dtype >f4"),
    "kv.push('w', GOOD.astype(object))": (TypeError, "unsupported dtype object"),
    "kv.push('w', GOOD.tolist())": (TypeError, "not list"),
    "kv.push('w', [])": (ValueError, "no array"),
    "kv.push(['w', 'x'], GOOD)": (ValueError, "2 keys need"),
    "kv.push(['w', 1], [GOOD, GOOD])": (TypeError, "all integers or all strings"),
    "kv.push('w\\0x', GOOD)": (ValueError, "null character"),
    "kv.push(2**32, GOOD)": (OverflowError, "a key is 4294967296"),
    "kv.push('w', GOOD, priority=2**31)": (OverflowError, "priority"),
    "kv.row_sparse_pull('w', [GOOD, GOOD], row_ids=[GOOD])": (ValueError, "row_ids has 1"),
    "kv.set_optimizer('sgd')": (TypeError, "kvscope.optimizer"),
    "kv.load_optimizer_states('/nonexistent')": (mx.Error, "/nonexistent"),
    "copy.copy(kv)": (TypeError, "cannot be copied"),
    "mx.kv.create('nccl')": (mx.Error, "nccl"),
    "mx.kv.create('dist_sync')": (mx.Error, "DMLC_"),
    "mx.nd.from_numpy(GOOD.T)": (ValueError, "not contiguous"),
    "mx.nd.from_numpy(np.frombuffer(bytes(4), 'f'))": (ValueError, "read-only"),
    "mx.nd.zeros(2, ctx='gpu')": (TypeError, "ctx"),
    "mx.nd.zeros((2, -1))": (mx.Error, "-1"),
    "mx.nd.zeros(4)[::2]": (ValueError, "step 2"),
    "mx.nd.sparse.zeros('csr', (2, 2))": (ValueError, "row_sparse"),
    "mx.nd.sparse.row_sparse_array((GOOD, [1, 0]), (4, 3))": (mx.Error, "ascend"),
    "mx.optimizer.create('sdg')": (mx.Error, "unknown optimizer"),
    "mx.optimizer.Adam(momentum=1)": (mx.Error, "no setting .momentum"),
    "mx.optimizer.SGD(lr_scheduler=mx.lr_scheduler.FactorScheduler(0))": (mx.Error, "step"),
    "mx.optimizer.SGD(learning_rate=1, lr_scheduler=mx.lr_scheduler.PolyScheduler(9, base_lr=2))": (
        ValueError,
        "base_lr is 2",
    ),
    "setattr(mx.optimizer.SGD(), 'wd', 1)": (AttributeError, "wd"),
    "type('Mine', (mx.optimizer.SGD,), {})": (TypeError, "run no Python"),
    "mx.profiler.set_config(file='x')": (mx.Error, "file"),
    "mx.profiler.set_state('go')": (ValueError, "stop, run"),
    "mx.profiler.set_state('run', 'server')": (mx.Error, "distributed store"),
}


@pytest.mark.parametrize("code", REFUSALS)
def test_bad_input_is_refused_and_the_store_goes_on(kv, code):
    kind, words = REFUSALS[code]
    with pytest.raises(kind, match=words):
        eval(code)
    out = np.zeros((2, 3), "f")
    kv.pull("w", out)
    assert out.ravel().tolist() == list(range(6))


def test_a_closed_store_says_so(kv):
    kv.close()
    with pytest.raises(mx.Error, match="closed"):
        kv.pull("w", GOOD)

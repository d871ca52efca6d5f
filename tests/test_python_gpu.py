"""The package's arrays on a GPU, on the stand-in driver."""

import ctypes.util
import sys
import textwrap

import numpy as np
import pytest

from support import api, stand_in
from support.layout import on_hosts
from support.package import SETTINGS, mx, run

pytestmark = pytest.mark.quick

PRELUDE = """
import ctypes, os, pickle, time
import numpy as np
import pytest
import kvscope as mx
from kvscope._library import call_out
from support.stand_in import Stream
gpu = mx.gpu()
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("driver"))


def script(text, tmp_path, variables, launcher=()):
    settings = [f"{name}={value}" for name, value in variables.items()]
    run(["env", *settings, *launcher, sys.executable, "-c", PRELUDE + textwrap.dedent(text)], tmp_path)


def test_arrays_behave_as_on_the_cpu(driver, tmp_path):
    text = """
        def exercise(ctx):
            a = mx.nd.array([[1, 2], [3, 4], [0, 0]], ctx)
            a[1] = 7
            a[0][1:] *= 5
            table = a.tostype("row_sparse")
            results = [a, -a, a + a, 2 / (a + 1), a == 7, a[1:], a.copy(), pickle.loads(pickle.dumps(a))]
            results += [table, table.copy(), table.data, table.indices, table.tostype("default")]
            results += [mx.nd.ones((0, 3), ctx), mx.nd.full((), 2, ctx, "int64"), mx.nd.from_dlpack(a)]
            assert {each.context for each in results} == {ctx} and len(a) == 3
            return [each.asnumpy() for each in results]

        for ours, theirs in zip(exercise(mx.gpu(1)), exercise(mx.cpu()), strict=True):
            assert (ours.tolist(), ours.shape, ours.dtype) == (theirs.tolist(), theirs.shape, theirs.dtype)
        a = mx.nd.ones(2, gpu)
        assert a.as_in_context(gpu) is a and a.as_in_context(mx.cpu()).context == mx.cpu()
        assert a.__dlpack_device__() == (2, 0) and repr(a).endswith("@gpu(0)>")
        assert mx.nd.zeros(2, mx.cpu_pinned()).context == mx.cpu_pinned()
        shared = mx.nd.from_dlpack(a.__dlpack__(stream=1))
        shared += 1
        assert a.asnumpy().tolist() == [2, 2]
        with pytest.raises(mx.Error, match="GPU 2"):
            mx.nd.zeros(2, mx.gpu(2))
    """
    script(text, tmp_path, driver)


def test_a_job_orders_its_calls_after_the_named_stream(driver, tmp_path):
    text = """
        stream = Stream()
        mx.nd.set_stream(stream.cuda_stream)
        with mx.kv.create("dist_sync") as store:
            array = mx.nd.zeros(50000, gpu)
            store.init("dense", array)
            address = call_out(ctypes.c_void_p, "MXNDArrayGetData", array._handle)
            stream.fill_late(address, 50000, store.rank + 1)
            store.pushpull("dense", array)
            assert set(array.asnumpy()) == {3}

            store.init("table", mx.nd.array([[1], [2], [3]], gpu).tostype("row_sparse"))
            rows = mx.nd.sparse.zeros("row_sparse", (3, 1), gpu)
            store.row_sparse_pull("table", rows, row_ids=mx.nd.array([2, 0], gpu))
            assert rows.asnumpy().tolist() == [[1], [0], [3]]
    """
    script(text, tmp_path, driver, ["kvscope", "launch", "-n", "2", "--"])


def test_a_job_that_fails_waits_for_no_stream(driver, tmp_path):
    text = """
        store, stream, array = mx.kv.create("dist_sync"), Stream(), mx.nd.zeros(50000, gpu)
        store.init(0, array)
        mx.nd.set_stream(stream.cuda_stream)
        stream.hold()
        store.pushpull(0, array)
        store.barrier()
        if store.rank == 0:
            mx._library.call("KVScopeAbort", b"given up")
        with pytest.raises(mx.Error, match="given up"):
            array.wait_to_read()
        open(f"told{store.rank}", "w").close()
        # Freeing the array would wait for the stream.
        while not all(map(os.path.exists, ["told0", "told1"])):
            time.sleep(0.01)
        os._exit(0)
    """
    with pytest.raises(AssertionError, match="given up"):
        script(text, tmp_path, driver, ["kvscope", "launch", "-n", "2", "--"])
    assert sorted(path.name for path in tmp_path.glob("told*")) == ["told0", "told1"]


def large_sums(kv):
    """Whether three sums of 20 MB are right, each in place."""
    ramp = np.arange(5 << 20, dtype="f") % 1000
    array = mx.nd.array(ramp * (kv.rank + 1), mx.gpu())
    key, handle = api.vector(ctypes.c_int, [0]), api.vector(ctypes.c_void_p, [array._handle])
    kv.call("MXKVStoreInit", 1, key, handle)
    for _ in range(3):
        kv.call("MXKVStorePushPull", 1, key, 1, key, handle, handle, 0)
    return np.array_equal(array.asnumpy(), ramp * 10 * 4 * 4)


@pytest.mark.both_transports
def test_pieces_go_through_the_sums_of_their_hosts(driver, cluster):
    assert cluster.run(large_sums, env=driver | SETTINGS, **on_hosts((2, 1), (2, 1))).results == [True] * 4


def test_pieces_are_sent_to_a_server_that_cannot_map_them(driver, cluster):
    def work(kv):
        mx.nd.zeros(60 << 20, mx.cpu_pinned()).wait_to_read()
        return large_sums(kv)

    limit = ["sh", "-c", '[ "$DMLC_ROLE" != server ] || ulimit -v 800000; exec "$@"', "sh"]
    env = driver | SETTINGS | {"KVSCOPE_SHM": "1", "KVSCOPE_LOG": "info"}
    job = cluster.run(work, workers=4, servers=1, env=env, wrapper=limit)
    assert job.results == [True] * 4
    assert "travel as messages" in job["worker1"].output


def test_a_backend_takes_them(driver, tmp_path):
    text = """
        array = mx.nd.array([1, 2], gpu)
        output = mx.nd.zeros(2, gpu)
        mx.kv.create("teststore").pushpull(0, [array, array], output)
        assert output.asnumpy().tolist() == [2, 4]
    """
    script(text, tmp_path, driver)


WITHOUT_A_GPU = """
    with pytest.raises(mx.Error, match="cannot use GPU 0: .*{reason}"):
        mx.nd.zeros(2, gpu)
    assert mx.nd.ones(2, mx.cpu_pinned()).asnumpy().tolist() == [1, 1]
"""


def test_a_driver_with_no_device_gives_its_reason(driver, tmp_path):
    script(WITHOUT_A_GPU.format(reason="no device"), tmp_path, {**driver, "CUDA_VISIBLE_DEVICES": ""})


def test_the_machines_own_driver_or_its_absence_gives_a_reason(tmp_path):
    reason = "cuInit failed" if ctypes.util.find_library("cuda") else "libcuda.so.1, is not installed"
    script(WITHOUT_A_GPU.format(reason=reason), tmp_path, {"CUDA_VISIBLE_DEVICES": ""})

"""Sharing arrays with NumPy, stock MXNet and PyTorch through DLPack."""

import sys
import weakref

import numpy as np
import pytest

from support.package import mx, run, torch_python


class Exporter:
    """An array of some library that kvscope has never heard of."""

    def __init__(self, values):
        self.__dlpack__ = values.__dlpack__


@pytest.mark.parametrize("export", [Exporter, np.ndarray.__dlpack__])
def test_an_import_shares_memory_and_keeps_it_alive_and_no_longer(export):
    values = np.zeros((2, 3), "f")
    alive, shared = weakref.ref(values), mx.nd.from_dlpack(export(values))
    shared[1] = 7
    assert values.tolist() == [[0, 0, 0], [7, 7, 7]]
    del values
    mx.nd.waitall()
    assert alive() is not None
    del shared
    mx.nd.waitall()
    assert alive() is None


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "u1", "i1", "i4", "i8", "?"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_every_type_and_shape_goes_out_and_comes_back(dtype, shape):
    array = mx.nd.zeros(shape, dtype=dtype)
    exports = [array, array.to_dlpack_for_read(), mx.nd.to_dlpack_for_write(array)]
    views = [mx.nd.from_dlpack(export) for export in exports]
    array[...] = 1
    for view in views:
        assert (view.dtype, view.asnumpy().tolist()) == (array.dtype, np.ones(shape, dtype).tolist())


def test_an_unused_capsule_frees_its_array_even_while_an_exception_is_raised():
    values = np.zeros(2)
    alive, array = weakref.ref(values), mx.nd.from_numpy(values)
    with pytest.raises(TypeError, match="PyCapsule"):
        int(array.to_dlpack_for_read())
    capsule = array.to_dlpack_for_read()
    del values, array
    mx.nd.waitall()
    assert alive() is not None
    del capsule
    mx.nd.waitall()
    assert alive() is None


def test_what_cannot_be_shared_is_refused():
    capsule = np.zeros(2).__dlpack__()
    mx.nd.from_dlpack(capsule)
    with pytest.raises(ValueError, match="used already"):
        mx.nd.from_dlpack(capsule)
    with pytest.raises(TypeError, match="expected a DLPack capsule"):
        mx.nd.from_dlpack([1, 2])
    with pytest.raises(mx.Error, match="not contiguous"):
        mx.nd.from_dlpack(Exporter(np.zeros(4)[::2]))
    with pytest.raises(mx.Error, match="unsupported DLPack type"):
        mx.nd.from_dlpack(Exporter(np.zeros(4, "i2")))
    with pytest.raises(BufferError, match="on the CPU"):
        mx.nd.zeros(1).__dlpack__(dl_device=(2, 0))


WITH_MXNET = """
import kvscope, mxnet, numpy
# MXNet drops this one on a thread of its own.
mxnet.nd.from_dlpack(kvscope.nd.zeros(10**6).to_dlpack_for_write())[:] = 1
ours, theirs = kvscope.nd.zeros(2), mxnet.nd.zeros(2)
mxnet.nd.from_dlpack(ours.to_dlpack_for_write())[:] = 3
mxnet.nd.waitall()
kept = kvscope.nd.from_dlpack(theirs.to_dlpack_for_write())
kept[:] = 4
print(numpy.from_dlpack(ours), theirs.asnumpy())
"""
WITH_TORCH = """
import kvscope, torch
ours, theirs = kvscope.nd.zeros(2), torch.zeros(2, dtype=torch.bfloat16)
torch.from_dlpack(ours)[:] = 3
torch.from_dlpack(ours.__dlpack__(copy=True))[:] = 9
kept = kvscope.nd.from_dlpack(torch.utils.dlpack.to_dlpack(theirs))
torch.from_dlpack(kept.to_dlpack_for_write())[:] = 4
assert torch.from_dlpack(kvscope.nd.ones(1, dtype=bool)).dtype == torch.bool
try:
    int(kvscope.nd.zeros(1).to_dlpack_for_read())
except TypeError:
    pass
print(ours.asnumpy(), theirs.float().numpy())
"""


@pytest.mark.parametrize("peer", ["mxnet", "torch"])
def test_another_library_shares_memory_both_ways(tmp_path, peer):
    python, script = (sys.executable, WITH_MXNET) if peer == "mxnet" else (torch_python(), WITH_TORCH)
    done = run([python, "-c", script], tmp_path)
    assert (done.stdout, done.stderr) == ("[3. 3.] [4. 4.]\n", "")

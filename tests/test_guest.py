"""The program's own code, which may take any time or call the library again, never harms its job."""

import ctypes
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from support import api
from support.cluster import wait_until
from support.faults import HEARTBEAT_SECONDS, QUICK_HEARTBEAT, await_files, ones
from support.package import SETTINGS, mx

pytestmark = pytest.mark.both_transports

STALL = 2 * HEARTBEAT_SECONDS


def hold_the_gil():
    ctypes.PyDLL(None).sleep(STALL)


def wait_beside_the_gil(kv, value):
    waiter = threading.Thread(target=kv.pushpull, args=(0, value))
    waiter.start()
    time.sleep(0.2)
    hold_the_gil()
    Path("stalled").touch()
    waiter.join()


def wait_in_a_python_handler(kv, value):
    signal.signal(signal.SIGALRM, lambda *_: (time.sleep(STALL), Path("stalled").touch()))
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    kv.pushpull(0, value)


def wait_in_a_c_handler(kv, value):
    # As a handler, sleep takes the signal's number for its seconds.
    libc = ctypes.CDLL(None)
    libc.signal(STALL, libc.sleep)
    threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), STALL)).start()
    threading.Timer(STALL + 0.2, Path("stalled").touch).start()
    kv.pushpull(0, value)


def drop_a_handle_in_flight(kv, value):
    kv.push(0, mx.nd.from_numpy(value.copy()))
    Path("stalled").touch()
    hold_the_gil()
    kv.pull(0, value)


@pytest.mark.parametrize(
    "stall", [wait_beside_the_gil, wait_in_a_python_handler, wait_in_a_c_handler, drop_a_handle_in_flight]
)
def test_heartbeats_go_on_while_the_programs_code_runs(cluster, stall):
    def work():
        with mx.kv.create("dist_sync") as kv:
            value = ones(1 << 22 if stall is drop_a_handle_in_flight else 4)
            kv.init(0, value)
            if kv.rank == 0:
                stall(kv, value)
            else:
                wait_until(Path("stalled").exists)
                kv.pushpull(0, value)
            return set(value)

    assert cluster.run(work, store=None, env=SETTINGS | QUICK_HEARTBEAT).results == [{2}, {2}]


REENTRIES = {
    "save": (lambda kv, _: kv.save_optimizer_states("saved"), "cannot save or load"),
    "array": (lambda kv, array: array.wait_to_write(), "cannot use an array"),
}


@pytest.mark.parametrize("name", REENTRIES)
def test_a_handler_that_repeats_the_interrupted_call_gets_an_error(cluster, name):
    call, cause = REENTRIES[name]

    def work():
        def handle(*_):
            try:
                call(kv, array)
            except mx.Error as error:
                Path("handled").write_text(str(error))

        with mx.kv.create("dist_sync") as kv:
            array = mx.nd.ones(4)
            kv.init(0, array)
            Path("ready").touch()
            wait_until(Path("frozen").exists)
            kv.pull(0, array)
            signal.signal(signal.SIGALRM, handle)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            call(kv, array)

    job = cluster.start(work, store=None, workers=1, servers=1, env=SETTINGS)
    await_files(job, "ready")
    job["server0"].process.send_signal(signal.SIGSTOP)
    (job.directory / "frozen").touch()
    await_files(job, "handled")
    job["server0"].process.send_signal(signal.SIGCONT)
    assert cause in (job.wait().directory / "handled").read_text()


def test_a_handler_cannot_enter_the_barrier_that_its_thread_is_in(cluster):
    def work():
        def handle(*_):
            with pytest.raises(mx.Error, match="cannot enter a barrier"):
                kv.barrier()
            Path("handled").touch()

        with mx.kv.create("dist_sync") as kv:
            signal.signal(signal.SIGALRM, handle)
            if kv.rank:
                wait_until(Path("handled").exists)
            else:
                signal.setitimer(signal.ITIMER_REAL, 0.2)
            kv.barrier()

    cluster.run(work, store=None, env=SETTINGS)


class Tensor(ctypes.Structure):
    """DLPack's DLManagedTensor."""

    DELETER = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_and_ndim", ctypes.c_int * 3),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides_offset_and_context", ctypes.c_uint64 * 3),
        ("deleter", DELETER),
    )


@pytest.mark.parametrize("caller_waits", [True, False])
def test_a_deleter_may_wait_for_another_array(cluster, caller_waits):
    def work(kv):
        kv.init(0, ones())
        kv.init(1, ones())
        if kv.rank:
            wait_until(Path("freed").exists)
            return [kv.pushpull(key, ones())[0] for key in (0, 1)]
        seen, other, memory = [], api.Array([4]), ones()
        deleter = Tensor.DELETER(lambda _: seen.append(other.numpy()[0]))
        shape = ctypes.pointer(ctypes.c_int64(4))
        tensor = Tensor(memory.ctypes.data, (1, 0, 1), (2, 32, 1, 0), shape, (0, 0, 0), deleter)
        borrowed = api.Array([4])
        api.call("MXNDArrayFree", borrowed.handle)
        borrowed.handle = api.fetch(ctypes.c_void_p, "MXNDArrayFromDLPack", ctypes.byref(tensor))
        kv.pushpull_into(0, borrowed, borrowed)
        kv.pushpull_into(1, ones(), other)
        del borrowed
        Path("freed").touch()
        if caller_waits:
            kv.wait()
        wait_until(lambda: seen)
        return [memory[0], *seen]

    assert cluster.run(work).results == [[2, 2], [2, 2]]


def test_an_error_says_what_kind_it_is(cluster):
    def work():
        def kind(call, *arguments):
            with pytest.raises(mx.Error) as caught:
                call(*arguments)
            return caught.value.kind

        kv = mx.kv.create("dist_sync")
        kinds = [kind(kv.push, 0, np.ones(1)), kind(mx.nd.zeros, 1 << 50)]
        api.call("KVScopeAbort", "bored")
        print(*kinds, kind(kv.barrier), kind(kv.close))

    job = cluster.run(work, store=None, workers=1, env=SETTINGS, check=False)
    assert "refused exhausted job_failed job_failed" in job["worker0"].output

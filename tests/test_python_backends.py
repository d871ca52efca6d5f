"""Stores written in Python, beside the built-in ones, through the interface that all stores have."""

import json
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

from support import api, traces
from support.package import SETTINGS, mx


def define_backends():
    """Registers `Relay`, which sums over a job's workers, and `Descent`, which has an optimizer."""

    @mx.kv.KVStoreBase.register
    class Relay(mx.kv.KVStoreBase):
        rank = property(lambda self: self.job.rank)
        num_workers = property(lambda self: self.job.num_workers)

        def __init__(self):
            self.job = mx.kv.create("dist_sync")

        def broadcast(self, key, value, out, priority=0):
            self.job.broadcast(key, value, out, priority)

        def pushpull(self, key, value, out=None, priority=0):
            self.job.pushpull(key, value, out, priority)

        def close(self):
            self.job.close()

    @mx.kv.KVStoreBase.register
    class Descent(mx.kv.KVStoreBase):
        def __init__(self):
            self.weights, self.rate = {}, None

        def broadcast(self, key, value, out, priority=0):
            self.weights[key] = value

        def pushpull(self, key, value, out=None, priority=0):
            if self.rate:
                self.weights[key] -= self.rate * value
                out[:] = self.weights[key]

        def set_optimizer(self, optimizer):
            self.rate = float(optimizer.settings["learning_rate"])

        def save_optimizer_states(self, fname, dump_optimizer=False):
            Path(fname).write_text(json.dumps(self.rate))

        def load_optimizer_states(self, fname):
            self.rate = json.loads(Path(fname).read_text())


def conform(name, workers, has_optimizer):
    """What c_tests/adoption/any_backend.c asks of every store."""
    kv = mx.kv.create(name)
    assert (kv.type, kv.num_workers, kv.is_capable("time travel")) == (name.lower(), workers, False)
    share, shares = kv.rank + 1, workers * (workers + 1) // 2

    value, outs = mx.nd.array([share, 7]), [mx.nd.zeros(2), np.zeros(2, "f")]
    kv.broadcast(0, value, outs)
    assert [np.array(each).tolist() for each in (value, *outs)] == [[share, 7], [1, 7], [1, 7]]

    for key, dtype in enumerate(["f4", "f8", "u1", "i1", "i4", "i8"], 1):
        a, b, out = (mx.nd.full((3, 67), factor * share, dtype=dtype) for factor in (1, 4, 0))
        kv.broadcast(key, out, out)
        kv.pushpull(key, [a, b], [out, b])
        assert [np.unique(each).tolist() for each in (a, b, out)] == [[share], [5 * shares], [5 * shares]]

    with pytest.raises(mx.Error, match="dtype"):
        kv.pushpull(0, value, np.zeros(2, "f8"))
    trace = Path(f"{name}{share}.{os.getpid()}.json")
    with mx.profiler.capture(trace):
        for _ in range(3):
            kv.allreduce(0, value, outs[1])
    assert outs[1].tolist() == [shares, 7 * workers]
    # Relay's own store records each request again.
    recorded = [event["name"] for event in traces.events(trace, "request")].count("pushpull 0")
    assert recorded == (6 if kv.type == "relay" else 3)

    assert kv.is_capable(mx.kv.KVStoreBase.OPTIMIZER) == has_optimizer
    if has_optimizer:
        kv.set_optimizer(mx.optimizer.SGD(learning_rate=0.5))
        weights = np.array([10], "f")
        kv.broadcast(9, weights, weights)
        kv.save_optimizer_states(f"{trace}.state")
        kv.set_optimizer(mx.optimizer.SGD(learning_rate=100))
        if kv.rank == 0:
            kv.load_optimizer_states(f"{trace}.state")
        if workers > 1:
            kv.barrier()
        kv.pushpull(9, np.array([2], "f"), weights)
        assert weights.tolist() == [10 - workers]
    else:
        for lacking in (lambda: kv.set_optimizer(mx.optimizer.SGD()), lambda: kv.push(0, value), kv.barrier):
            with pytest.raises(mx.Error, match=f"{name.lower()} backend"):
                lacking()
    kv.close()


@pytest.mark.parametrize(("name", "has_optimizer"), [("dist_sync", True), ("reLAY", False)])
def test_every_store_conforms(cluster, name, has_optimizer):
    def work():
        define_backends()
        conform(name, 2, has_optimizer)
        for alone, can_optimize in (("local", True), ("TestStore", False), ("Descent", True)):
            conform(alone, 1, can_optimize)

    cluster.run(work, store=None, env=SETTINGS)


@mx.kv.KVStoreBase.register
class Picky(mx.kv.KVStoreBase):
    """Written as for MXNet, with every method and a static `is_capable`."""

    def broadcast(self, key, value, out, priority=0):
        raise LookupError(f"no room for {key}")

    def pushpull(self, key, value, out=None, priority=0):
        out[:] = value + priority

    def set_optimizer(self, optimizer):
        raise NotImplementedError

    @staticmethod
    def is_capable(capability):
        return False


def test_a_backend_serves_c_callers_and_its_exception_reaches_each_kind_of_caller():
    from_c, kv, value = api.Store("PICKY"), mx.kv.create("picky"), np.ones(2, "f")
    assert from_c.pushpull(3, value).tolist() == [1, 1]
    array = api.Array.of(value)
    key, handles = api.vector(api.c_int, [3]), api.vector(api.c_void_p, [array.handle])
    message = api.refusal(from_c.call, "MXKVStoreBroadcast", 1, key, 1, key, handles, handles, 0)
    assert "LookupError: no room for 3" in message
    from_c.close()
    kv.pushpull("k", value, priority=5)
    assert value.tolist() == [6, 6]
    with pytest.raises(LookupError, match="no room for k"):
        kv.broadcast("k", value, value)
    assert not kv.is_capable("optimizer")


def test_a_class_that_cannot_be_a_backend_is_refused():
    register = mx.kv.KVStoreBase.register
    with pytest.raises(mx.Error, match="already"):
        register(Picky)
    with pytest.raises(mx.Error, match="broadcast and pushpull"):
        register(type("Empty", (mx.kv.KVStoreBase,), {}))
    with pytest.raises(TypeError, match="subclass"):
        register(dict)


def test_ctrl_c_is_not_lost_in_a_callback_or_a_destructor(cluster):
    def work():
        methods = dict.fromkeys(["broadcast", "pushpull"], lambda *arguments: None)
        mx.kv.KVStoreBase.register(type("Idle", (mx.kv.KVStoreBase,), methods))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        mx.kv.create("dist_sync").close()
        # The library spends most of each call adding these up, before it calls back.
        kv, values = mx.kv.create("idle"), [mx.nd.ones(100_000)] * 200
        for action in [lambda: kv.pushpull(0, values, values[0]), lambda: mx.nd.zeros(1)] * 20:
            interrupter = threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGINT])
            try:
                interrupter.start()
                while True:
                    action()
            except KeyboardInterrupt:
                interrupter.join()

    job = cluster.run(work, store=None, workers=1, servers=1, env=SETTINGS)
    assert job["worker0"].output == ""

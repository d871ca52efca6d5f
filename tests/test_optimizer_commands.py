"""Setting and changing the servers' optimizer."""

import pickle

import numpy as np
import pytest

from support.api import refusal
from support.cluster import OURS, STOCK

MOMENTUM = {"learning_rate": 1, "momentum": 0.9}


def step(kv, gradient=1.0):
    return float(kv.pushpull(0, np.full(1, gradient, "f"))[0])


def test_a_settings_change_keeps_the_state_and_a_new_optimizer_drops_it(cluster):
    def work(kv):
        kv.init(0, np.zeros(1, "f"))
        kv.set_optimizer("sgd", MOMENTUM)
        seen = [step(kv, 0.5), step(kv, 0.5)]
        kv.update_optimizer({"clip_gradient": 5})
        seen += [step(kv, 0.5), step(kv, 0.5)]
        kv.update_optimizer({"learning_rate": 2})
        seen.append(step(kv, 0.5))
        kv.set_optimizer("sgd", MOMENTUM)
        return [*seen, step(kv, 0.5)]

    for seen in cluster.run(work).results:
        assert seen == pytest.approx([-1, -2.9, -5.61, -9.049, -14.1441, -15.1441])


@pytest.mark.parametrize("kind", [OURS, STOCK])
def test_a_slow_ranks_copy_of_the_optimizer_keeps_the_state(cluster, kind):
    def work(kv):
        kv.init(0, np.zeros(1, "f"))
        if kv.rank == 0:
            kv.set_optimizer("sgd", MOMENTUM)
            seen = [step(kv), step(kv)]
            kv.barrier()
            return seen
        kv.barrier()
        kv.set_optimizer("sgd", MOMENTUM)
        return [step(kv), step(kv)]

    first, second = cluster.run(work, workers=[kind] * 2, store="dist_async").results
    assert first + second == pytest.approx([-1, -2.9, -5.61, -9.049])


def test_pushes_before_a_new_optimizer_belong_to_the_old_one(cluster):
    def work(kv):
        kv.init(0, np.zeros(1, "f"))
        for rate in (1, 10, 100):
            kv.set_optimizer("sgd", {"learning_rate": rate})
            kv.push(0, np.ones(1, "f"))
            kv.push(0, np.ones(1, "f"))
        return kv.pull(0).tolist()

    assert cluster.run(work).results == [[-444], [-444]]


def test_multipliers_find_string_keys_whenever_they_are_initialised(cluster):
    def work(kv):
        kv.init("early", np.full(2, 8, "f"))
        kv.set_optimizer("sgd", {"learning_rate": 1, "wd": 0.5, "wd_mult.early": 0, "lr_mult.fc.late": 0.25})
        kv.init("fc.late", np.full(2, 8, "f"))
        kv.init("plain", np.full(2, 8, "f"))
        return [kv.pushpull(key, np.ones(2, "f"))[0] for key in ("early", "fc.late", "plain")]

    assert cluster.run(work).results[0] == [8 - 2, 8 - 0.25 * (2 + 4), 8 - (2 + 4)]


class Trap:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_a_refused_optimizer_runs_nothing_and_leaves_the_old_one(cluster, tmp_path):
    evidence = tmp_path / "evidence"
    trap = pickle.dumps(Trap(evidence), protocol=0)
    unknown = "ccopy_reg\n_reconstructor\n(cmine\nFancy\nc__builtin__\nobject\nNtR(db."

    def work(kv):
        kv.init(0, np.zeros(1, "f"))
        early = refusal(kv.update_optimizer, {"wd": 1})
        kv.set_optimizer("sgd", MOMENTUM)
        seen = [step(kv)]
        refusals = [
            early,
            refusal(kv.send_command, 0, trap.decode()),
            refusal(kv.send_command, 0, unknown),
            refusal(kv.send_command, 0, "(dV"),
            refusal(kv.set_optimizer, "fancy", {}),
            refusal(kv.update_optimizer, {"learning_rate": 7, "beta1": 1}),
        ]
        return refusals, [*seen, step(kv)]

    [(refusals, seen)] = cluster.run(work, workers=1).results
    causes = ["no optimizer", "io.open", "mine.Fancy", "malformed", '"fancy"', '"beta1"']
    assert [(cause, text) for cause, text in zip(causes, refusals, strict=True) if cause not in text] == []
    assert seen == pytest.approx([-1, -2.9])
    assert not evidence.exists()
    pickle.loads(trap).close()
    assert evidence.exists()

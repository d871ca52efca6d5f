"""Jobs that keep copies of their shards: servers are lost, frozen, added and drained, and no bit changes."""

import hashlib
import json
import signal
from pathlib import Path

import numpy as np
import pytest

from support import api, tables
from support.arrays import Rows
from support.checkpoints import load, save, update_count
from support.cluster import STOCK
from support.faults import await_exit, await_output, expect_failure, observe, ones, traffic
from support.layout import on_hosts
from support.pacing import Pace, reach
from support.recovery import await_whole, resilient

STEPS = 14
DETERMINISTIC = {"KVSCOPE_DETERMINISTIC": "1", "MXNET_KVSTORE_BIGARRAY_BOUND": "10000"}
ADAM = "adam", {"learning_rate": 0.01, "lr_scheduler": "cosine", "lr_scheduler.max_update": STEPS}
# One is cut into chunks or lent, one goes inline, and the smallest in batches.
DENSE = {
    "large": (400_003, "float32"),
    "medium": (5000, "float32"),
    "half": (120_001, "float16"),
    **{f"small{number}": (7 + number, "float32") for number in range(6)},
}
ROWS = 3001, 16


def gradient(random, size, dtype="float32"):
    """No sum of these is zero, whose square root Adam divides by in float16."""
    return (random.random(size, "f") + 0.5).astype(dtype)


def dense_model(kv):
    kv.set_optimizer(*ADAM)
    for key, (size, dtype) in DENSE.items():
        kv.init(key, np.ones(size, dtype))
    arrays = {key: api.Array([size], dtype) for key, (size, dtype) in DENSE.items()}

    def step(random):
        for key, array in arrays.items():
            array.view()[:] = gradient(random, *DENSE[key])
        for key, array in arrays.items():
            kv.pushpull_into(key, array, array)
        return [array.numpy() for array in arrays.values()]

    return step


def sums_model(kv):
    """With no optimizer, a repeated push must be answered with its own round's sum."""
    kv.init("sum", ones(300_001))

    def step(random):
        array = api.Array.of(gradient(random, 300_001))
        kv.pushpull_into("sum", array, array)
        kv.pushpull_into("sum", array, array)
        return [array.numpy()]

    return step


def compressed_model(kv):
    kv.compress(0.7)
    kv.set_optimizer(*ADAM)
    kv.init("compressed", ones(100_003))
    return lambda random: [kv.pushpull("compressed", gradient(random, 100_003) - 1)]


def sparse_model(kv):
    kv.set_optimizer(*ADAM)
    kv.init("rows", Rows.of(ones(ROWS)))

    def step(random):
        ids = np.sort(random.choice(ROWS[0], 1500, replace=False))
        kv.push("rows", Rows(ROWS, ids, gradient(random, (len(ids), ROWS[1]))))
        return [kv.pull_rows("rows", range(ROWS[0]))]

    return step


def tables_model(kv):
    both = [
        tables.Table(kv, "plain", 16, ADAM),
        tables.Table(kv, "picky", 8, ADAM, admit_after=2, expire_after=3),
    ]

    def step(random):
        seen = []
        for table in both:
            ids = random.zipf(1.2, 3000) % 20_000
            seen.append(table.use(ids, gradient(random, (len(ids), table.width))))
        tables.step(*both)
        return [*seen, *(table.read(range(2000)) for table in both)]

    return step


MODELS = {
    "dense": dense_model,
    "sums": sums_model,
    "compressed": compressed_model,
    "sparse": sparse_model,
    "tables": tables_model,
}


def train(*models):
    """Each model has a store of its own. The result is a digest of all that each step saw."""

    def work():
        stores = [api.Store("dist_sync") for _ in models]
        steps = [MODELS[model](kv) for model, kv in zip(models, stores, strict=True)]
        for kv in stores:
            kv.barrier()
        digests = {model: [] for model in models}
        for number in range(STEPS):
            reach(number)
            for model, step in zip(models, steps, strict=True):
                seen = step(np.random.default_rng([number, stores[0].rank]))
                assert all(np.isfinite(array).all() for array in seen)
                digests[model].append(hashlib.sha1(b"".join(array.tobytes() for array in seen)).hexdigest())
        for kv in stores:
            kv.close()
        return digests

    return work


def start(cluster, models, replicas=2, servers=3, timeout=60):
    env = DETERMINISTIC | resilient(replicas, timeout=timeout)
    job = cluster.start(train(*models), store=None, workers=3, servers=servers, env=env)
    return job, Pace(job)


@pytest.fixture(scope="module")
def unbroken(module_cluster):
    """What the workers of an ordinary job see of these models."""
    job = module_cluster.start(train(*MODELS), store=None, workers=3, servers=3, env=DETERMINISTIC)
    results = Pace(job).finish().results
    return lambda models: [{model: digests[model] for model in models} for digests in results]


@pytest.mark.both_transports
@pytest.mark.parametrize("model", [pytest.param("dense", marks=pytest.mark.quick), *list(MODELS)[1:]])
def test_servers_killed_at_random_moments_change_no_bit(cluster, unbroken, model):
    """The last steps run on copies of copies, on servers that did not begin the job."""
    job, pace = start(cluster, [model])
    for victim in range(4):
        pace.enter_step()
        job.remove(f"server{victim}")
        job.add(f"server{victim + 3}")
        pace.advance()
        await_whole(job)
    assert pace.finish().results == unbroken([model])
    assert job["scheduler"].output.count("the job lost server") == 4


def test_a_loss_a_rebuild_and_a_drain_under_tls_change_no_bit(cluster, unbroken):
    tls = {"KVSCOPE_TLS": "1", "KVSCOPE_TOKEN": "x" * 32, "KVSCOPE_SHM": "0"}
    job = cluster.start(
        train(*MODELS), store=None, workers=3, servers=3, env=DETERMINISTIC | resilient() | tls
    )
    pace = Pace(job)
    pace.enter_step()
    job.remove("server0")
    job.add("server3")
    pace.advance()
    await_output(job["scheduler"], "built a copy", times=2)
    drained = observe(job, "drain", "server1", env=tls)
    assert drained.returncode == 0, drained.stderr
    assert pace.finish().results == unbroken(MODELS)


def test_three_copies_outlast_two_losses_at_once_in_several_stores(cluster, unbroken):
    job, pace = start(cluster, MODELS, replicas=3, servers=4)
    pace.enter_step()
    for victim in await_whole(job).chains[0][:2]:
        job.remove(victim)
    pace.advance()
    survivor, victim = await_whole(job).chains[0]
    pace.enter_step()
    job.remove(victim)
    assert await_whole(job).chains == [[survivor]] * 4
    assert pace.finish().results == unbroken(MODELS)


@pytest.mark.both_transports
def test_a_frozen_server_that_is_thawed_says_why_it_exits_and_changes_no_bit(cluster, unbroken):
    job, pace = start(cluster, ["dense", "tables"], timeout=2)
    pace.enter_step()
    job["server1"].process.send_signal(signal.SIGSTOP)
    pace.advance()
    pace.enter_step()
    job["server1"].process.send_signal(signal.SIGCONT)
    expect_failure(job, ["server1"], "the job has gone on without server1", "silent for 2s")
    job.remove("server1")
    assert pace.finish().results == unbroken(["dense", "tables"])


@pytest.mark.parametrize("replicas", [1, 2])
def test_shards_move_to_servers_that_join_and_off_those_that_are_drained(cluster, unbroken, replicas):
    job, pace = start(cluster, MODELS, replicas)
    for newcomer in ("server3", "server4"):
        pace.enter_step()
        job.add(newcomer)
        await_whole(job)
    for drained in ("server0", "server1", "server2"):
        pace.enter_step()
        done = observe(job, "drain", drained)
        assert done.returncode == 0, done.stderr
        await_exit(job, [drained])
        assert job.remove(drained).status == 0
    shards = json.loads(observe(job, "status", "--json").stdout)["resilience"]["shards"]
    assert [len(shard["copies"]) for shard in shards] == [replicas] * 3
    assert {server for shard in shards for server in shard["copies"]} == {"server3", "server4"}
    assert pace.finish().results == unbroken(MODELS)
    assert "the job lost" not in job["scheduler"].output


@pytest.mark.parametrize("replicas", [1, 2])
def test_losing_every_copy_of_a_shard_ends_the_job_and_names_the_shard(cluster, replicas):
    job, pace = start(cluster, ["sums"], replicas, servers=4)
    pace.advance()
    victims = await_whole(job).chains[2]
    # Neither may have time to give the other's shards to a third.
    for victim in victims:
        job[victim].process.send_signal(signal.SIGSTOP)
    for victim in victims:
        job.remove(victim)
    (job.directory / "unpaced").touch()
    expect_failure(job, job.nodes, "the job lost server", "shard 2")


def test_a_lost_worker_ends_a_job_that_is_not_elastic(cluster):
    job, pace = start(cluster, ["sums"])
    pace.enter_step()
    job.remove("worker1")
    (job.directory / "unpaced").touch()
    expect_failure(job, job.nodes, "the job lost worker1")


@pytest.mark.both_transports
def test_host_sums_count_each_push_once_when_their_servers_are_killed(cluster):
    """Whole numbers add up to the same bits in any order, so this needs no deterministic mode."""
    size = 1_200_000

    def work(kv):
        kv.set_optimizer(*ADAM)
        kv.init(0, ones(size))
        kv.barrier()
        array, digests = api.Array([size]), []
        for number in range(STEPS):
            array.view()[:] = np.random.default_rng([number, kv.rank]).integers(-100, 100, size, "int8")
            reach(number)
            kv.pushpull_into(0, array, array)
            digests.append(hashlib.sha1(array.view()).hexdigest())
        return digests

    def replies_per_step():
        """How often the server on the spare host sends its shard: to its copy, and to each of two hosts."""
        assert [chain[0] for chain in await_whole(job).chains].count("server2") == 1
        # The first round after a move is not summed.
        pace.advance(2)
        before = traffic(job["server2"], "127.0.0.4")
        pace.advance(2)
        return (traffic(job["server2"], "127.0.0.4")["bytes_out"] - before["bytes_out"]) / 2 / (4 * size / 3)

    layout = on_hosts((2, 1), (2, 1), (0, 1))
    even = {"KVSCOPE_UNEVEN_SHARDS": "0"}
    expected = Pace(cluster.start(work, env=even, **layout)).finish().results
    job = cluster.start(work, env=even | resilient(), **layout)
    pace = Pace(job)
    for victim, newcomer, host in (("server0", "server3", "127.0.0.2"), ("server1", "server4", "127.0.0.3")):
        assert round(replies_per_step()) == 3
        pace.enter_step()
        job.remove(victim)
        job.add(newcomer, {"DMLC_NODE_HOST": host})
    assert pace.finish().results == expected


def test_copies_are_on_different_hosts(cluster):
    job = cluster.start(lambda kv: reach(0), env=resilient(), **on_hosts((1, 2), (0, 2)))
    hosts = [sorted(int(server[-1]) // 2 for server in chain) for chain in await_whole(job).chains]
    assert hosts == [[0, 1]] * 4
    Pace(job).finish()


def test_a_save_and_a_load_outlast_a_kill(cluster):
    """The job goes back to its checkpoint, and must then repeat what it did after that."""

    def work(kv):
        steps = [dense_model(kv), tables_model(kv)]
        kv.barrier()

        def train_once(number):
            seen = [array for step in steps for array in step(np.random.default_rng([number, kv.rank]))]
            kv.barrier()
            return hashlib.sha1(b"".join(array.tobytes() for array in seen)).hexdigest()

        def twice(action, first):
            for number in (first, first + 1):
                reach(number)
                if kv.rank == 0:
                    action(kv, Path("saved").absolute())
                kv.barrier()

        train_once(0)
        twice(save, 0)
        first = [train_once(number) for number in (1, 2)]
        twice(load, 2)
        # The load must have reached the copies too.
        reach(4)
        reach(5)
        return update_count(kv, "large"), first, [train_once(number) for number in (1, 2)]

    job = cluster.start(work, servers=4, env=DETERMINISTIC | resilient())
    pace = Pace(job)
    for victim in ("server0", "server1"):
        pace.enter_step()
        job.remove(victim)
        await_whole(job)
    pace.advance()
    job.remove("server2")
    for count, first, again in pace.finish().results:
        assert count == 1
        assert first == again


@pytest.mark.both_transports
def test_an_asynchronous_store_applies_each_push_once(cluster):
    sizes = {"large": 300_001, "small": 5}
    descent = "sgd", {"learning_rate": 1}

    def work(kv):
        kv.set_optimizer(*descent)
        for key, size in sizes.items():
            kv.init(key, 0 * ones(size))
        table = tables.Table(kv, "table", 2, descent, init="constant")
        kv.barrier()
        for number in range(STEPS):
            reach(number)
            for _ in range(4):
                for key, size in sizes.items():
                    kv.push(key, -(number + 1) * 1000.0**kv.rank * ones(size))
                table.train(range(50), -2 * (number + 1) * 1000.0**kv.rank)
        kv.wait()
        kv.barrier()
        return {
            float(value)
            for array in (*map(kv.pull, sizes), table.read(range(50)))
            for value in np.unique(array)
        }

    job = cluster.start(work, store="dist_async", servers=3, env=DETERMINISTIC | resilient())
    pace = Pace(job)
    for victim in range(4):
        pace.enter_step()
        job.remove(f"server{victim}")
        job.add(f"server{victim + 3}")
        pace.advance()
        await_whole(job)
    assert pace.finish().results == [{4 * sum(range(STEPS + 1)) * 1001}] * 2


def test_nodes_that_cannot_belong_are_refused_by_name_and_the_job_goes_on(cluster, unbroken):
    job, pace = start(cluster, ["sums"])
    pace.advance()
    strangers = {
        "server3": (
            {"KVSCOPE_REPLICAS": "3"},
            "KVSCOPE_REPLICAS=3",
            "the scheduler has",
            "KVSCOPE_REPLICAS=2",
        ),
        "server4": ({"KVSCOPE_MIN_WORKERS": "2"}, "KVSCOPE_MIN_WORKERS=2", "no KVSCOPE_MIN_WORKERS"),
        "server5": ({"KVSCOPE_REPLICAS": ""}, "neither KVSCOPE_REPLICAS nor KVSCOPE_MIN_WORKERS"),
        "worker3": ({}, "only a job with KVSCOPE_MIN_WORKERS takes more workers"),
    }
    job.add("server6", kind=STOCK)
    for name, (env, *_) in strangers.items():
        job.add(name, env)
    for name, (_, *words) in strangers.items():
        expect_failure(job, [name], *words)
        job.remove(name)
    await_output(job["scheduler"], "turned a stock MXNet node away")
    job.remove("server6")
    assert pace.finish().results == unbroken(["sums"])


def test_an_ordinary_job_refuses_a_node_that_has_replicas(cluster):
    job = cluster.start(lambda kv: reach(0))
    job.add("server2", resilient())
    expect_failure(job, ["server2"], "KVSCOPE_REPLICAS")
    job.remove("server2")
    Pace(job).finish()

"""Growing tables through the C API: lookups and steps in jobs, against NumPy."""

import ctypes
from contextlib import closing

import numpy as np
import pytest

from support import api
from support.api import refusal
from support.arrays import Rows
from support.cluster import STOCK
from support.faults import ones
from support.tables import EXTREME_IDS, Bags, BagsStruct, Lookup, Table, join, step

SGD = ("sgd", {"learning_rate": 1})
WIDTHS = {"sum": 33, "mean": 8, "weighted": 1}
PADDING = 7


def batch(name, number, rank):
    """Bags with empty ones, repeats and extreme ids. The first table's need chunks, or a loan."""
    random = np.random.default_rng([len(name), number, rank])
    lengths = random.integers(0, 4, 6000 if name == "sum" else 40)
    spread = np.array(
        [*EXTREME_IDS, PADDING, *(n * 0x9E3779B97F4A7C15 % 2**64 for n in range(2, len(lengths) * 2))],
        "uint64",
    )
    ids = random.choice(spread, lengths.sum())
    weights = random.standard_normal(len(ids), "f") if name == "weighted" else None
    gradient = random.standard_normal((len(lengths), WIDTHS[name]), "f")
    return ids, lengths, weights, gradient


def train(kv):
    tables = [Table(kv, name, width, ("adagrad", {"learning_rate": 0.1})) for name, width in WIDTHS.items()]
    first = {}
    for table in tables:
        ids = np.unique(
            np.concatenate([batch(table.name, n, rank)[0] for n in range(3) for rank in range(2)])
        )
        first[table.name] = ids, table.read(ids)
    seen = []
    for number in range(3):
        batches = [batch(table.name, number, kv.rank) for table in tables]
        lookup = Lookup(
            *(
                Bags(table, ids, lengths.cumsum() - lengths, weights, PADDING, table.name == "mean")
                for table, (ids, lengths, weights, _) in zip(tables, batches, strict=True)
            )
        )
        seen.append((lookup.finish(), lookup.backward(*(each[3] for each in batches))[2]))
        step(*tables)
    return first, seen, {table.name: (table.ids(), table.read(first[table.name][0])) for table in tables}


def check_against_numpy(results):
    first, _, last = results[0]
    for place, (name, (all_ids, start)) in enumerate(first.items()):
        rows, history = start.astype("d"), np.zeros(start.shape)
        used = set()
        for number in range(3):
            total = np.zeros(rows.shape)
            for rank, (_, seen, _) in enumerate(results):
                ids, lengths, weights, gradient = batch(name, number, rank)
                bags, at, kept = (
                    np.repeat(range(len(lengths)), lengths),
                    all_ids.searchsorted(ids),
                    ids != PADDING,
                )
                used.update(map(int, ids[kept]))
                factors = kept * (1.0 if weights is None else weights)
                if name == "mean":
                    factors = factors / np.bincount(bags, kept).clip(1)[bags]
                pooled = np.zeros(gradient.shape)
                np.add.at(pooled, bags, factors[:, None] * rows[at])
                np.testing.assert_allclose(seen[number][0][place], pooled, atol=2e-4)
                if weights is not None:
                    np.testing.assert_allclose(
                        seen[number][1], kept * (rows[at] * gradient[bags]).sum(1), atol=2e-4
                    )
                np.add.at(total, at, factors[:, None] * gradient[bags] / len(results))
            history += total**2
            rows -= 0.1 * total / np.sqrt(history + 1e-7)
        assert set(last[name][0]) == used
        np.testing.assert_allclose(last[name][1], rows, atol=2e-4)


@pytest.mark.quick
@pytest.mark.both_transports
def test_pooling_and_training_match_numpy_with_the_same_bits_on_any_number_of_servers(cluster):
    with closing(api.Store("local")) as kv:
        check_against_numpy([train(kv)])
    one, three = (cluster.run(train, servers=servers).results for servers in (1, 3))
    check_against_numpy(one)
    check_against_numpy(three)
    assert all(one[0][2][name][1].tobytes() == three[1][2][name][1].tobytes() for name in WIDTHS)


@pytest.mark.parametrize(
    "optimizer",
    [
        ("sgd", {"momentum": 0.9, "wd": 0.1}),
        ("adam", {"lr_scheduler": "factor", "lr_scheduler.step": 2, "lr_scheduler.factor": 0.5}),
        ("adamw", {"wd": 0.1}),
        ("groupadagrad", {"clip_gradient": 0.5}),
        ("ftrl", {"lr_mult.table": 2, "lr_mult.key": 2}),
    ],
    ids=lambda optimizer: optimizer[0],
)
def test_an_optimizer_updates_a_table_as_it_does_a_row_sparse_key(optimizer):
    with closing(api.Store("local")) as kv:
        table = Table(kv, "table", 5, optimizer)
        kv.init("key", Rows.of(table.read(range(900))))
        kv.set_key_optimizer(["key"], *optimizer)
        random = np.random.default_rng(0)
        for _ in range(5):
            gradient = random.standard_normal((900, 5), "f") * (random.random((900, 1)) < 0.6)
            rows = Rows.of(gradient)
            table.train(rows.ids, rows.values)
            kv.push("key", rows)
        np.testing.assert_array_equal(table.read(range(900)), kv.pull_rows("key", range(900)))


def misuse(kv):
    table = Table(kv, "t", 2, SGD, init="constant")
    other = Table(kv, "other", 3, init="constant")
    kv.init("key", ones())
    table.train([1, 2])
    before = table.contents()
    lookup = Lookup(Bags(table, [1, 2]), Bags(other, [1]))
    good, short = np.ones((2, 2), "f"), BagsStruct(8)
    errors = {
        "the first offset is 1": refusal(Lookup, Bags(table, [8]), Bags(table, [8, 9], [1])),
        "offset 2 is 0, which is less than the 1": refusal(Lookup, Bags(table, [8, 9], [0, 1, 0])),
        "offset 1 is -1": refusal(Lookup, Bags(table, [8, 9], [0, -1])),
        "the last offset is 3, but there are only 2": refusal(Lookup, Bags(table, [8, 9], [0, 3])),
        "2 ids, but no offsets": refusal(Lookup, Bags(table, [8, 9], [])),
        "weights need the pooling sum": refusal(Lookup, Bags(table, [8], [0], [1], mean=True)),
        "struct_size of bags is 8": refusal(
            api.fetch, ctypes.c_void_p, "KVScopeStartLookup", kv.handle, 1, ctypes.byref(short), 0
        ),
        "has not been finished": refusal(lookup.backward, good, None),
        "the lookup has 2 tables, not 1": refusal(lookup.finish, 0, [good]),
        '"other": the output has 2 rows of width 2; expected 1 of width 3': refusal(
            lookup.finish, 0, [good, good]
        ),
        "finished already": lookup.finish() and refusal(lookup.finish),
        '"other": the gradient has 2 rows of width 2': refusal(lookup.backward, good, good),
        "has 1 rows of width 3; expected 1 of width 2": refusal(table.set_rows, [1], [[1, 2, 3]]),
        "the factor is NaN": refusal(table.scale_gradient, float("nan")),
        "it exists already": refusal(Table, kv, "t", 2),
        "a key has that name": refusal(Table, kv, "key", 2),
        'key "t" has the name of a table': refusal(kv.init, "t", ones()),
        "the width is 0": refusal(Table, kv, "new", 0),
        'no setting "init.low" with this init': refusal(Table, kv, "new", 2, init_low=0),
        'max_rows is "-1"': refusal(Table, kv, "new", 2, max_rows=-1),
        "RMSProp needs every row": refusal(kv.set_key_optimizer, ["t"], "rmsprop", {}),
        "LARS needs every row": refusal(kv.set_key_optimizer, ["t"], "lars", {}),
        "would change the state of each row": refusal(kv.update_key_optimizer, ["t"], {"momentum": 0.9}),
    }
    step(table)
    assert table.contents() == before
    kv.barrier()
    errors['"other": it has no optimizer'] = refusal(lambda: (other.train([1]), other.stats()))
    other.scale_gradient(0)
    kv.set_key_optimizer(["other"], *SGD)
    other.train([1])
    assert other.read([1]).tolist() == [[-1, -1, -1]]
    return {words: error for words, error in errors.items() if words not in error}


def test_bad_input_is_named_and_changes_no_row(cluster):
    with closing(api.Store("local")) as kv:
        assert misuse(kv) == {}
    assert cluster.run(misuse, servers=2).results == [{}, {}]


def test_workers_that_disagree_about_a_table_are_told(cluster):
    def work(kv):
        if kv.rank == 0:
            Table(kv, "t", 2)
        kv.barrier()
        return kv.rank and refusal(Table, kv, "t", 3)

    assert "another worker has created it with another width" in cluster.run(work).results[1]


def test_a_job_with_a_stock_node_refuses_tables_by_name(cluster):
    job = cluster.run(lambda kv: refusal(Table, kv, "t", 2), workers=1, servers=[STOCK])
    assert job.results == ["a job with stock MXNet nodes cannot have growing tables"]


@pytest.mark.both_transports
def test_a_prefetched_lookup_is_as_stale_as_its_bound_allows_and_no_more(cluster):
    def work(kv):
        table = Table(kv, "t", 64, SGD, init="constant")
        ids = range(5000)
        lookups = [Lookup(Bags(table, ids)) for _ in range(4)]
        table.train(ids)
        seen = [lookups[0].finish(1)[0], lookups[1].finish(0)[0]]
        table.train(ids)
        seen += [lookups[2].finish(2)[0], lookups[3].finish(1)[0]]
        return [np.unique(rows).tolist() for rows in seen]

    assert cluster.run(work, servers=2).results == [[[0], [-1], [0], [-2]]] * 2


def test_gradients_gather_until_the_step_and_can_be_scaled_or_dropped():
    with closing(api.Store("local")) as kv:
        table = Table(kv, "t", 1, SGD, init="constant")
        table.use([1, 2], 2)
        table.scale_gradient(0.5)
        table.use([2, 2, 3], 1)
        assert table.gradient_norm() == pytest.approx(11**0.5)
        table.scale_gradient(2)
        step(table)
        table.use([1], np.nan)
        assert np.isnan(table.gradient_norm())
        table.scale_gradient(0)
        step(table)
        assert table.read([1, 2, 3]).ravel().tolist() == [-2, -6, -2]


def test_an_asynchronous_store_applies_each_step_without_waiting(cluster):
    def work(kv):
        table = Table(kv, "t", 1, SGD, init="constant")
        for _ in range(6 * kv.rank):
            table.train([5])
        table.stats()
        kv.barrier()
        return table.read([5]).item(), table.stats()["steps"]

    assert cluster.run(work, servers=2, store="dist_async").results == [(-3, 3)] * 2


def test_a_worker_that_has_joined_holds_nobody_up_and_takes_part_again_afterwards(cluster):
    def work(kv):
        tables = [Table(kv, name, 1, SGD, init="constant") for name in "ab"]
        for steps in (1 + 3 * kv.rank, 2 - kv.rank):
            for _ in range(steps):
                # The workers step their tables in different orders.
                for table in tables[:: 1 - 2 * kv.rank]:
                    table.use([1, 2, 3], 1)
                for table in tables[:: 1 - 2 * kv.rank]:
                    step(table)
            join(*tables)
        return [(table.read([1, 2, 3]).ravel().tolist(), table.stats()["steps"]) for table in tables]

    assert cluster.run(work, servers=2).results == [[([-4, -4, -4], 6)] * 2] * 2


def test_a_step_that_a_worker_never_makes_is_an_error_that_names_it(cluster):
    def leaves(kv):
        table = Table(kv, "t", 1, SGD)
        return kv.rank or refusal(lambda: (table.train([1]), table.stats()))

    assert (
        'the table "t" cannot complete, because worker1 has freed its store' in cluster.run(leaves).results[0]
    )

    def skips(kv):
        table = Table(kv, "t", 1, SGD)
        table.train([1]) if kv.rank == 0 else kv.barrier()
        table.read([1])

    job = cluster.run(skips, check=False, env={"KVSCOPE_DEADLOCK_TIMEOUT": "0.3"})
    assert 'worker0 waits for step 1 of the table "t"' in job["worker1"].output


def test_workers_that_wait_for_a_long_lookup_are_not_deadlocked(cluster):
    def work(kv):
        table = Table(kv, "t", 64)
        table.use(np.arange(600_000))
        return table.stats()["rows"]

    env = {"KVSCOPE_DEADLOCK_TIMEOUT": "0.02"}
    assert cluster.run(work, workers=1, servers=1, env=env).results == [600_000]


def test_a_join_does_not_hide_the_failure_of_the_step_before_it(cluster):
    def work(kv):
        table = Table(kv, "t", 1)
        table.train([1])
        join(table)
        return refusal(table.read, [1]), table.stats()["steps"]

    [(error, steps)] = cluster.run(work, workers=1).results
    assert ("it has no optimizer" in error, steps) == (True, 1)


def test_every_workers_change_of_rate_counts_once_from_the_next_step(cluster):
    def work(kv):
        table = Table(kv, "t", 1, ("sgd", {"learning_rate": 1, "momentum": 0.5}), init="constant")
        table.train([1])
        kv.update_key_optimizer(["t"], {"learning_rate": 10})
        table.train([1])
        kv.set_key_optimizer(["t"], "sgd", {"learning_rate": 100})
        table.train([1])
        return table.read([1]).item()

    assert cluster.run(work, servers=2).results == [-111.5] * 2

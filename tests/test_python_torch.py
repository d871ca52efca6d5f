"""PyTorch on either transport: tensors in a store, the hook, tables and the backend's collectives."""

import pytest

from support.cluster import LOOPBACK, reserved_ports
from support.torch_forks import finish

pytestmark = pytest.mark.both_transports


@pytest.fixture(scope="module")
def seen(forks, tmp_path_factory):
    """Two workers, as on two hosts."""
    with reserved_ports(1) as (port,):
        job = {"WORLD_SIZE": 2, "MASTER_ADDR": LOOPBACK, "MASTER_PORT": port}
        envs = [{**job, "RANK": rank, "GROUP_RANK": rank} for rank in range(2)]
        with forks.start("own_store:main", tmp_path_factory.mktemp("torch"), envs) as ranks:
            return finish(ranks)


def test_ranks_follow_torchruns_and_each_host_has_a_server_until_the_store_closes(seen):
    assert [each["place"] for each in seen] == [
        {"rank": 0, "workers": 2, "children": ["scheduler", "server"]},
        {"rank": 1, "workers": 2, "children": ["server"]},
    ]
    assert [each["left"] for each in seen] == [[], []]


def test_tensors_are_used_in_place_or_refused(seen):
    tensors = dict(seen[1]["tensors"])
    for message, cause in zip(tensors.pop("refusals"), ["meta", "sparse_coo", "int16"], strict=True):
        assert cause in message
    assert (tensors.pop("parameter"), tensors.pop("strided")) == ([6], [3, 0, 3, 0])
    assert list(tensors.values()) == [[3]] * 4


@pytest.mark.parametrize(("case", "tolerance"), [("float32", 1e-6), ("views", 1e-6), ("bfloat16", 2e-3)])
def test_a_model_trained_through_the_hook_has_gloos_weights(seen, case, tolerance):
    for each in seen:
        assert each[case]["difference"] <= tolerance < each[case]["moved"] / 5
        assert each[case]["rounds_of_third_key"] >= 4


def test_a_table_on_the_servers_trains_as_pytorchs_own(seen):
    for each in seen:
        assert each["table"]["difference"] < 1e-5 < 0.1 < each["table"]["moved"]
        assert each["table"]["no_ids"] == [0, 2, 16]


def test_misuse_of_the_table_or_the_hook_is_refused(seen):
    table = seen[0]["table"]
    assert "set_optimizer" in table["no_optimizer"]
    assert "has an optimizer" in table["hook"]
    assert "70000" in table["outside"][0]
    assert "-1" in table["outside"][1]


def test_a_job_may_start_before_the_process_group_or_after_it(seen):
    assert [each["next_place"] for each in seen] == [each["place"] for each in seen]


def test_the_benchmark_gives_each_step_time(seen):
    assert min(seen[0]["benchmark"][way] for way in ("backend_ms", "hook_ms", "gloo_ms")) > 0


def test_each_collective_of_the_backend_matches_gloos(forks, tmp_path):
    counts = forks.run("collectives:every_collective", tmp_path, ranks=3)[0]
    assert len(counts) == 11
    assert min(counts.values()) >= 10, counts

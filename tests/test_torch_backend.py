"""The `torch.distributed` backend, our hook beside PyTorch's, and how such jobs start and end."""

import contextlib
import os
import signal
import socket
from collections import Counter
from pathlib import Path

import pytest

from support import build
from support.cluster import LOOPBACK, reserved_ports, wait_until
from support.command import blamed, report
from support.package import run, torch_python
from support.timeline import Timeline
from support.torch_forks import finish

DDP_OPTIONS = [
    *("defaults", "many buckets", "bucket views", "unused parameters", "static graph", "buffers"),
    *(
        "batched copies",
        "skipped buckets",
        "sparse gradients",
        "checkpoints under join",
        "join",
        "join at once",
    ),
]
# The ranks that it forks then have nothing left to import.
TORCHRUN = "import sys; from support.torch_jobs import server; server.torchrun(*sys.argv[1:])"
PYTORCHS_HOOKS = [
    *("built-in hook", "allreduce hook", "fp16 hook", "fp16 wrapper"),
    *("powerSGD", "post-local SGD"),
]


@pytest.fixture(scope="module")
def through_the_backend(forks, tmp_path_factory):
    return forks.run("training:through_the_backend", tmp_path_factory.mktemp("backend"))


@pytest.fixture(scope="module")
def through_the_hook(forks, tmp_path_factory):
    return forks.run("training:through_the_hook", tmp_path_factory.mktemp("hook"))


def assert_same_weights(ranks, case):
    for seen in ranks:
        assert seen[case]["difference"] <= 1e-6 < seen[case]["moved"] / 50


@pytest.mark.parametrize("case", [*DDP_OPTIONS, *PYTORCHS_HOOKS, "zero", "fsdp2", "compiled"])
def test_a_model_trained_through_the_backend_has_gloos_weights(through_the_backend, case):
    assert_same_weights(through_the_backend, case)


@pytest.mark.parametrize("case", [*DDP_OPTIONS, "fp16 wrapper"])
def test_our_hook_gives_the_weights_that_pytorchs_does(through_the_hook, case):
    assert_same_weights(through_the_hook, case)


def test_a_bucket_has_one_round_per_step_and_lies_in_shared_memory(forks, tmp_path):
    for seen in forks.run("training:buckets", tmp_path, KVSCOPE_SHM=1):
        # The first step has one bucket for the whole model.
        assert seen == {"rounds": [1, 3, 3, 3, 3], "is_shared": True}


@pytest.mark.parametrize("job", ["other_calls", "works", "whatever_the_timing"])
def test_collectives_behave_as_pytorch_expects(forks, tmp_path, job):
    forks.run(f"collectives:{job}", tmp_path)


@pytest.mark.parametrize("lengths", [[17, 16], [2, 3]], ids=["with keys in common", "with new keys"])
def test_sums_of_different_sizes_fail_on_every_rank(forks, tmp_path, lengths):
    for refusal in forks.run("collectives:different_sizes", tmp_path, lengths):
        assert any(
            f"has called all_reduce of {length} elements of torch.float32" in refusal for length in lengths
        )


def test_keys_for_changing_sizes_do_not_pile_up(forks, tmp_path):
    tensors, more_tensors, models, more_models = forks.run("collectives:changing_sizes", tmp_path)[0]
    assert 0 < tensors[0] <= more_tensors[0] <= 4 * 60 + 1
    assert more_tensors[1] < 10e6
    # Each 20 models have 5 MB.
    assert models[1] - more_tensors[1] < 2e6
    assert more_models[1] - models[1] < 0.5e6


def test_each_group_gets_its_own_average(forks, tmp_path):
    for rank, seen in enumerate(forks.run("collectives:subgroups", tmp_path, ranks=4)):
        assert seen == {name: 1.5 if name.endswith("all") else [0.5, 2.5][rank // 2] for name in seen}
        assert len(seen) == 5


def test_nccl_is_chosen_only_if_each_rank_can_have_a_gpu(forks, tmp_path):
    jobs = {
        "two share two": ([["a", ["0", "1"]]] * 2, True),
        "each sees its own": ([["a", ["0"]], ["a", ["1"]], ["b", ["0"]]], True),
        "two share one": ([["a", ["0"]], ["a", ["0"]], ["b", ["0", "1"]]], False),
        "one sees none": ([["a", ["0", "1"]], ["a", []]], False),
    }
    [chosen] = forks.run("startup:nccl_choices", tmp_path, [ranks for ranks, _ in jobs.values()], ranks=1)
    assert dict(zip(jobs, chosen, strict=True)) == {name: expected for name, (_, expected) in jobs.items()}


# Recording


def assert_names_the_slow_loader(found):
    [finding] = [each for each in found["findings"] if each["kind"] == "slow_worker"]
    assert (finding["node"], finding["phase"], found["steps"]) == ("worker1", "data", 11)
    assert "worker0" not in [node for _, node in blamed(found)]


def test_record_sees_each_collective_once_and_names_a_slow_worker(forks, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("from support.torch_jobs import training; training.with_a_slow_rank('ddp')")
    with reserved_ports(1) as (port,):
        torchrun = ["-c", TORCHRUN, "--master-addr", LOOPBACK, "--master-port", port]
        torchrun += ["--nproc-per-node=2", "--start-method=fork", "--run-path", script]
        path = f"PYTHONPATH={forks.env['PYTHONPATH']}"
        done = run(["env", path, "kvscope", "record", "-o", "out", "--", torch_python(), *torchrun], tmp_path)
    assert "kvscope" not in done.stderr
    assert_names_the_slow_loader(report(tmp_path / "out"))
    timeline = Timeline(tmp_path / "out/timeline.json")
    assert timeline.nodes == ["scheduler", "server0", "worker0", "worker1"]
    for node in ("worker0", "worker1"):
        collectives = Counter(event["name"] for event in timeline.of(node, "kvscope.collective"))
        assert collectives["all_reduce"] == 1 + 11 * 4 + 12 * 3
        assert collectives["broadcast"] > 0
        # The thread that waits for the servers does not block the step.
        begun = timeline.of(node, "kvscope.optimizer_step")
        during = [span for span in timeline.of(node, "kvscope.blocked") if span["ts"] > begun[0]["ts"]]
        assert {span["name"] for span in during if span["ts"] < begun[-1]["ts"]} == {
            "collective",
            "gradients",
        }


@pytest.mark.parametrize("way", ["ddp", "fsdp2"])
def test_a_capture_alone_names_a_slow_worker(forks, tmp_path, way):
    forks.run("training:with_a_slow_rank", tmp_path, way, KVSCOPE_CAPTURE="out")
    assert_names_the_slow_loader(report(tmp_path / "out"))


# Starting


def test_the_entry_point_loads_nothing_and_changes_no_other_group(forks, tmp_path):
    [seen] = forks.run("startup:untouched_program", tmp_path, ranks=1)
    assert seen == {"loaded": ["_kvscope_autoload"], "name": "gloo"}


def test_the_example_learns_under_our_launcher(tmp_path):
    example = build.ROOT / "examples_py/ddp_digits.py"
    done = run(["kvscope", "launch", "-n", 2, "--", torch_python(), example], tmp_path)
    assert float(done.stdout.split()[-1]) >= 0.95
    assert not done.stderr


@pytest.mark.parametrize("method", ["tcp", "file"])
def test_a_group_needs_no_launcher(forks, tmp_path, method):
    assert forks.run("startup:without_torchruns_variables", tmp_path, method) == [2, 2]


def places(forks, directory, *agents, **env):
    """What each rank of a real torchrun job says of its place."""
    script = directory / "place.py"
    script.write_text("from support.torch_jobs import startup; startup.note_place()")
    forks.torchrun(directory, *([*options, script] for options in agents), **env)
    return [path.read_text().split() for path in sorted(directory.glob("place[0-9]"))]


def test_each_host_has_one_server_even_with_virtual_local_ranks(forks, tmp_path):
    options = ["--nnodes=2", "--nproc-per-node=2", "--virtual-local-rank"]
    seen = places(forks, tmp_path, [*options, "--node-rank=0"], [*options, "--node-rank=1"])
    assert [roles for _, *roles in seen] == [["scheduler", "server"], [], ["server"], []]


def test_the_port_and_the_servers_per_host_can_be_set(forks, tmp_path):
    with reserved_ports(1) as (port,):
        settings = {"DMLC_PS_ROOT_PORT": port, "KVSCOPE_SERVERS_PER_HOST": 2}
        seen = places(forks, tmp_path, ["--nproc-per-node=2"], **settings)
    assert seen == [[f"{LOOPBACK}:{port}", "scheduler", "server", "server"], [f"{LOOPBACK}:{port}"]]


def test_status_and_profile_find_a_job_that_started_its_own_servers(forks, tmp_path):
    [(status, profile)] = forks.run("startup:observed_in_own_network", tmp_path, ranks=1)
    assert "server0" in status
    assert "worker1" in status
    assert "steps of 2 workers and 1 server" in profile


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"KVSCOPE_SERVERS_PER_HOST": "two"}, "KVSCOPE_SERVERS_PER_HOST on rank 0 is 'two'"),
        ({"KVSCOPE_SERVERS_PER_HOST": 0}, "a job needs a server"),
        ({"DMLC_PS_ROOT_PORT": 70000}, "DMLC_PS_ROOT_PORT is '70000'"),
        ({"DMLC_PS_ROOT_PORT": "taken"}, "Address already in use; change DMLC_PS_ROOT_PORT"),
        ({"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": 3}, "has 2 ranks, but DMLC_NUM_WORKER is 3"),
    ],
)
def test_every_rank_is_told_of_a_bad_setting(forks, tmp_path, settings, cause):
    with socket.create_server((LOOPBACK, 0)) as taken:
        settings = {
            name: taken.getsockname()[1] if value == "taken" else value for name, value in settings.items()
        }
        for error in forks.run("startup:refused", tmp_path, **settings):
            assert cause in error


def test_torchruns_variables_without_pytorch_are_an_error(tmp_path):
    variables = ["RANK=0", "WORLD_SIZE=1", f"MASTER_ADDR={LOOPBACK}", "MASTER_PORT=1"]
    program = "import sys, kvscope; sys.modules['torch'] = None; kvscope.kv.create('dist_sync')"
    assert "needs PyTorch" in run(["env", *variables, "python", "-c", program], tmp_path, check=False).stderr


@pytest.mark.parametrize("way", ["backend", "store"])
def test_a_job_forms_again_when_its_agents_count_restarts_differently(forks, tmp_path, way):
    with reserved_ports(1) as (port,):
        job = {
            "WORLD_SIZE": 2,
            "MASTER_ADDR": LOOPBACK,
            "MASTER_PORT": port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
        }

        def attempt(counts, dies):
            places = [
                {"RANK": rank, "GROUP_RANK": rank, "TORCHELASTIC_RESTART_COUNT": counts[rank]}
                for rank in (0, 1)
            ]
            # Rank 1 starts first, and so finds what the attempt before has left.
            return forks.start(
                "startup:attempt", tmp_path, [job | place for place in places[::-1]], way, dies
            )

        with forks.start("startup:agents_store", tmp_path, [job]):
            wait_until((tmp_path / "listening").exists)
            with attempt([0, 0], dies=True) as ranks:
                for process in ranks:
                    process.wait(status=9)
            with attempt([1, 0], dies=False) as ranks:
                assert finish(ranks) == [2, 2]


# Failing and ending


@pytest.mark.parametrize(
    ("fate", "way", "status", "cause"),
    [
        ("stalls", "reducer", 0, "all_reduce timed out after 0.2 s"),
        ("stalls", "hook", 0, "all_reduce timed out after 0.2 s"),
        ("dies", "reducer", -signal.SIGKILL, "the job lost worker1"),
        ("dies", "callbacks", -signal.SIGKILL, "the job lost worker1"),
        ("raises", "reducer", 1, "no such batch"),
        ("returns", "reducer", 0, "worker1 has freed its store"),
    ],
)
def test_the_others_learn_what_became_of_a_rank(forks, tmp_path, fate, way, status, cause):
    with forks.start_ranks("ending:survivor", tmp_path, fate, way) as (survivor, other):
        in_the_step, later = survivor.wait()
        other.wait(status)
    assert cause in in_the_step
    assert cause in later


def test_a_hook_that_waits_for_a_rank_in_a_barrier_is_found_deadlocked(forks, tmp_path):
    for error in forks.run("ending:deadlocked_hook", tmp_path, KVSCOPE_DEADLOCK_TIMEOUT=0.2):
        assert 'worker0 waits for round 3 of key "bucket0"; worker1 is in a barrier' in error


def test_a_rank_that_exits_does_not_wait_for_one_that_waits_for_it(forks, tmp_path):
    with forks.start_ranks("ending:exit_while_the_other_is_in_gloo", tmp_path) as (waiting, leaving):
        leaving.wait(status=3)
        assert "Connection" in waiting.wait()


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_the_nodes_of_a_rank_that_has_left_end_with_the_last(forks, tmp_path):
    with forks.start_ranks("ending:first_rank_leaves_early", tmp_path) as ranks:
        nodes = ranks[0].wait()
        # They would have ended by now, had their worker been lost.
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: not all(map(is_running, nodes)), 3)
        assert list(map(is_running, nodes)) == [True, True]
        (tmp_path / "end").touch()
        finish(ranks)
        wait_until(lambda: not any(map(is_running, nodes)))
    assert [process.output for process in ranks] == ["", ""]


def test_no_node_outlives_a_worker_that_is_killed_before_the_job_has_filled(forks, tmp_path):
    with forks.start_ranks("startup:in_unfilled_job", tmp_path) as (worker, _):
        children = Path(f"/proc/{worker.pid}/task/{worker.pid}/children")
        wait_until(lambda: len(children.read_text().split()) == 2)
        nodes = children.read_text().split()
        os.kill(worker.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, nodes)), 30)


def test_sums_that_nobody_waits_for_end_before_the_program_does(forks, tmp_path):
    forks.run("ending:exit_with_sums_under_way", tmp_path, True)
    assert [(tmp_path / f"sum{rank}").read_text() for rank in range(2)] == ["2.0", "2.0"]


@pytest.mark.parametrize(
    ("job", "arguments", "status", "cause"),
    [
        ("exit_with_sums_under_way", [False], 0, "a collective that the other ranks have not joined"),
        ("interrupted", [], -signal.SIGINT, "KeyboardInterrupt"),
    ],
)
def test_a_rank_can_end_in_a_sum_that_never_will(forks, tmp_path, job, arguments, status, cause):
    with forks.start_ranks(f"ending:{job}", tmp_path, *arguments) as (leaving, absent):
        leaving.wait(status)
        (tmp_path / "end").touch()
        absent.wait()
    assert cause in leaving.output

"""A save that fails leaves the last checkpoint whole, and a load that fails leaves the store as it was."""

import os
import signal
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from support import api, build
from support.api import refusal
from support.checkpoints import load, save
from support.faults import expect_failure, ones
from support.training import SPLIT_EARLY

pytestmark = pytest.mark.both_transports


def fill(kv, value, **layouts):
    kv.set_optimizer("sgd", {"learning_rate": 1, "momentum": 0.5})
    for key, array in {"a": ones(301), "z": ones((2, 3)), **layouts}.items():
        if array is not None:
            kv.init(key, array * value)
            kv.push(key, array)


def saved_locally(path, **layouts):
    with closing(api.Store("local")) as kv:
        fill(kv, 9, **layouts)
        save(kv, path)


def edit(change):
    return lambda path: (saved_locally(path), path.write_bytes(change(path.read_bytes())))


def without_state(path):
    saved_locally(path)
    with safe_open(path, "numpy") as opened:
        notes = opened.metadata()
    save_file({name: tensor for name, tensor in load_file(path).items() if name != "state0:z"}, path, notes)


BAD_FILES = {
    "missing": (lambda path: None, "No such file"),
    "directory": (Path.mkdir, "not a regular file"),
    "pipe": (os.mkfifo, "not a regular file"),
    "empty": (Path.touch, "only 0 bytes"),
    "text": (lambda path: path.write_text("these are no tensors"), "not a safetensors file"),
    "foreign": (lambda path: save_file({"a": ones()}, path), "not a kvscope checkpoint"),
    "cut in the header": (edit(lambda whole: whole[:100]), "cut short"),
    "cut in the data": (edit(lambda whole: whole[:-1]), "damaged"),
    "too long": (edit(lambda whole: whole + b"\n"), "damaged"),
    "flipped weight": (edit(lambda whole: whole[:-1] + bytes([whole[-1] ^ 1])), "checksum"),
    "changed setting": (edit(lambda whole: whole.replace(b"F0.5", b"F0.7")), "checksum"),
    "later version": (edit(lambda whole: whole.replace(b'"version":"1"', b'"version":"9"')), "upgrade"),
    "dropped tensor": (without_state, "checksum"),
    "extra key": (lambda path: saved_locally(path, more=ones()), '"more"'),
    "missing key": (lambda path: saved_locally(path, z=None), 'lacks the key "z"'),
    "other shape": (lambda path: saved_locally(path, z=ones((3, 2))), '"z" is float32 [3, 2]'),
    "other type": (lambda path: saved_locally(path, z=np.ones((2, 3))), '"z" is float64'),
}


@pytest.fixture(scope="module")
def bad_loads(module_cluster, tmp_path_factory):
    """For each bad file: its path, the error, and whether the store was unchanged."""
    directory = tmp_path_factory.mktemp("bad")
    paths = {name: directory / f"file{at}" for at, name in enumerate(BAD_FILES)}
    for name, (make, _) in BAD_FILES.items():
        make(paths[name])

    def work(kv):
        def contents():
            save(kv, "now")
            return Path("now").read_bytes()

        fill(kv, 5)
        before = contents()
        return {name: (path, refusal(load, kv, path), contents() == before) for name, path in paths.items()}

    return module_cluster.run(work, workers=1, env=SPLIT_EARLY).results[0]


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_by_name_and_changes_nothing(bad_loads, name):
    path, error, is_unchanged = bad_loads[name]
    assert str(path) in error
    assert BAD_FILES[name][1] in error
    assert is_unchanged


def test_no_flipped_bit_changes_what_loads(tmp_path):
    path, again = tmp_path / "saved", tmp_path / "again"
    saved_locally(path, a=ones())
    whole = path.read_bytes()
    with closing(api.Store("local")) as kv:
        fill(kv, 5, a=ones())
        for at in range(len(whole)):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
            try:
                load(kv, path)
            except api.Error as error:
                assert "internal error" not in str(error)  # noqa: PT017
            else:
                save(kv, again)
                assert again.read_bytes() == whole, at


def test_a_kill_in_mid_save_leaves_only_the_last_checkpoint(cluster, tmp_path):
    path = tmp_path / "kept" / "saved"

    def work(kv):
        kv.init("a", ones(10_000))
        save(kv, path)
        kv.push("a", 2 * ones(10_000))
        os.environ["FATAL_WRITE"] = "1"
        save(kv, path)

    preload = {"worker0": {"LD_PRELOAD": str(build.preload("fatal_write", tmp_path))}}
    job = cluster.run(work, workers=1, node_env=preload, check=False)
    assert job["worker0"].status == -signal.SIGKILL
    expect_failure(job, ["scheduler", "server0", "server1"], "lost worker0")
    assert set(load_file(path)["weight:a"]) == {1}
    assert list(path.parent.iterdir()) == [path]


def test_a_full_disk_leaves_the_last_checkpoint_and_the_job(cluster, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()

    def work(kv):
        kv.init("a", ones(150_000))
        save(kv, disk / "saved")
        kv.push("a", 2 * ones(150_000))
        error, current = refusal(save, kv, disk / "saved"), set(kv.pull("a"))
        load(kv, disk / "saved")
        return error, current, set(kv.pull("a")), os.listdir(disk)

    script = 'mount -t tmpfs -o size=1m small "$0" && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(disk)]
    [(error, *rest)] = cluster.run(work, workers=1, env=SPLIT_EARLY, wrapper=wrapper).results
    assert f"{disk}/saved" in error
    assert "No space left" in error
    assert rest == [{2}, {1}, ["saved"]]


def test_a_save_keeps_a_link_and_the_files_permissions(tmp_path):
    path, link = tmp_path / "saved", tmp_path / "latest"
    path.touch(0o600)
    link.symlink_to(path)
    saved_locally(link)
    assert link.is_symlink()
    assert set(load_file(path)["weight:a"]) == {8}
    assert path.stat().st_mode & 0o777 == 0o600

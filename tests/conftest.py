"""Fixtures for tests that run real processes. Build first, with `cargo build --release`."""

import pytest

from support import build, syscalls
from support.cluster import Cluster
from support.perfetto import Perfetto

LONGEST = [
    "optimizers",
    "launch_cluster_faults",
    "docs",
    "tutorials",
    "verdicts",
    "launch_clusters",
    "kubernetes",
    "torch_backend",
    "python_torch",
    "record",
    "many_keys",
    "faults",
    "several_hosts",
    "random_trainer",
    "guest",
    "native_jobs",
    "mixed_jobs",
    "stores",
]


def pytest_sessionstart():
    syscalls.add_missing()
    for path in (build.COMMAND, build.LIBRARY):
        if not path.exists():
            raise pytest.UsageError(f"{path} is missing; run `cargo build --release`")


def pytest_collection_modifyitems(items):
    """Files run side by side, so the longest start first, and no core waits for one at the end."""
    places = {f"test_{name}.py": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@pytest.fixture
def cluster(tmp_path):
    """Runs jobs for one test."""
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def module_cluster(tmp_path_factory):
    """Runs jobs whose results several tests share."""
    with Cluster(tmp_path_factory.mktemp("jobs")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def forks(tmp_path_factory):
    """Runs PyTorch jobs."""
    from support.torch_forks import Forks

    with Forks(tmp_path_factory.mktemp("forks")) as forks:
        yield forks


@pytest.fixture(scope="session")
def perfetto():
    """Perfetto's engine. It holds one trace at a time."""
    with Perfetto() as engine:
        yield engine

"""Fixtures for tests that run real processes. Build first, with `cargo build --release`."""

import pytest

from support import build, syscalls
from support.cluster import Cluster
from support.perfetto import Perfetto


def pytest_sessionstart():
    syscalls.add_missing()
    for path in (build.COMMAND, build.LIBRARY):
        if not path.exists():
            raise pytest.UsageError(f"{path} is missing; run `cargo build --release`")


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
def perfetto():
    """Perfetto's engine. It holds one trace at a time."""
    with Perfetto() as engine:
        yield engine

"""The benchmark's model of several hosts, and its count of the bytes on a link."""

from fractions import Fraction

import pytest

from suite import layouts, model
from suite.measure import measure
from suite.runs import total_bytes


@pytest.mark.parametrize(("hosts", "spare"), [(n, k) for n in (2, 4, 7) for k in range(n + 1)])
def test_the_documented_shares_load_every_link_as_the_model_says(hosts, spare):
    parts = hosts**2 + spare * hosts - 2 * spare
    on_spare, on_worker_host = Fraction(2 * (hosts - 1), parts), Fraction(hosts - spare, parts)
    assert spare * on_spare + hosts * on_worker_host == 1
    # A worker host sends what other servers hold, and its own share's sums to the other worker hosts.
    sent = 1 - on_worker_host + (hosts - 1) * on_worker_host
    assert sent == hosts * on_spare
    assert model.busiest_link(hosts, spare) == pytest.approx(float(sent))
    assert model.speed_up_limit(hosts, spare) == pytest.approx(parts / hosts**2)


def test_more_spare_hosts_than_worker_hosts_gain_nothing():
    assert model.speed_up_limit(4, 9) == model.speed_up_limit(4, 4) == 1.5


def test_a_link_carries_every_workers_bytes_without_host_sums():
    run = layouts.without_host_sums(layouts.on_hosts(layouts.TINY, 2, workers_per_host=2))
    figures = measure(run, True, {})
    expected_mb = model.link_load(run) * total_bytes(run.workload) / 1e6
    # An untimed step would add a third. Headers add less, even if no segments are merged.
    assert expected_mb <= figures["sent_mb"] < 1.2 * expected_mb
    assert expected_mb <= figures["received_mb"] < 1.2 * expected_mb

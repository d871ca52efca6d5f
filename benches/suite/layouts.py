"""The runs on several hosts, which the sections about hosts and the model's check share."""

from dataclasses import replace

from .runs import BULK, Run

NARROW_MBIT = 500
# What --quick exchanges in place of a real workload.
TINY = "4x65536"


def on_hosts(workload: str, hosts: int, *, workers_per_host: int = 1, spare: int = 0, mbit: int = 0) -> Run:
    """kvbench on kvscope's defaults. Another contender replaces the first field."""
    return Run("hosts", workload, hosts * workers_per_host, hosts + spare, mbit=mbit, hosts=hosts)


def without_host_sums(run: Run) -> Run:
    return replace(run, contender="hosts-no-sums")


def one_worker_per_host(quick: bool) -> list[Run]:
    if quick:
        return [on_hosts(TINY, 2)]
    return [on_hosts("resnet50", 2), on_hosts("resnet50", 4), on_hosts("small", 2)]


def more_workers_per_host(quick: bool) -> list[Run]:
    """The first has one."""
    workload, most = (TINY, 2) if quick else ("resnet50", 4)
    return [on_hosts(workload, 2, workers_per_host=count) for count in (1, most)]


def with_spare_hosts(quick: bool) -> list[Run]:
    """They differ only in the number of spare hosts."""
    if quick:
        return [on_hosts(TINY, 2, spare=1, mbit=NARROW_MBIT)]
    return [on_hosts("resnet50", 4, spare=count, mbit=NARROW_MBIT) for count in (0, 2, 4)]


def sharing_narrow_links(quick: bool) -> list[Run]:
    """Several workers behind each link."""
    if quick:
        return [on_hosts(TINY, 2, workers_per_host=2, mbit=NARROW_MBIT)]
    run = on_hosts(BULK, 2, workers_per_host=4, mbit=NARROW_MBIT)
    return [run, without_host_sums(run)]

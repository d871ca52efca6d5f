"""Follows a job that survives losses, through its scheduler's view of it."""

from collections.abc import Callable
from typing import Any

from .cluster import LOOPBACK, Job, wait_until
from .faults import node_status


def resilient(replicas: int = 2, min_workers: int | None = None, timeout: float = 60) -> dict[str, str]:
    """The settings of such a job."""
    return {
        "KVSCOPE_REPLICAS": str(replicas),
        "KVSCOPE_MIN_WORKERS": str(min_workers or ""),
        "KVSCOPE_HEARTBEAT_TIMEOUT": str(timeout),
        "KVSCOPE_LOG": "info",
    }


class View:
    """Nodes go by their names in `job`. A newcomer may have another in the job's own messages."""

    def __init__(self, job: Job, view: dict[str, Any]) -> None:
        by_port = {node.port: node.name for node in (*job.removed, *job.nodes.values())}
        names = {node["id"]["number"]: by_port[node["address"]["port"]] for node in view["nodes"]}
        self.epoch: int = view["epoch"]
        # What each is called in the job's messages.
        self.titles = {name: _title(number) for number, name in names.items()}
        self.states: dict[str, str] = {names[node["id"]["number"]]: node["state"] for node in view["nodes"]}
        # The servers that have all of each shard, its owner first.
        self.chains = [
            [names[copy["server"]["number"]] for copy in shard["copies"] if copy["is_built"]]
            for shard in view["shards"]
        ]
        wanted = min(view["shape"]["replicas"], sum(name.startswith("server") for name in self.states))
        # Whether the view has just the job's nodes, all at work, and every copy that they can hold.
        self.is_whole = (
            self.states == dict.fromkeys(job.nodes.keys() - {"scheduler"}, "active")
            and all(len(chain) == wanted for chain in self.chains)
            and all(len(shard["copies"]) == wanted for shard in view["shards"])
            and not any(shard["is_handing_over"] for shard in view["shards"])
        )


def _title(number: int) -> str:
    rank, is_worker = divmod(number - 8, 2)
    return f"{'worker' if is_worker else 'server'}{rank}"


def view_of(job: Job, host: str = LOOPBACK, fileno: int | None = None) -> View | None:
    """There is none while the scheduler is away, or has yet to begin the job or to rebuild it."""
    try:
        view = node_status(job["scheduler"], host, fileno)["view"]
    except (ConnectionError, EOFError):
        return None
    return View(job, view) if view else None


def await_view(job: Job, condition: Callable[[View], object]) -> View:
    """The first view for which the condition holds."""
    found: list[View] = []

    def look() -> object:
        assert job["scheduler"].status is None, job.report()
        view = view_of(job)
        found.extend([view] if view and condition(view) else [])
        return found

    try:
        wait_until(look)
    except TimeoutError:
        raise AssertionError(f"the job did not recover\n{job.report()}") from None
    return found[0]


def await_whole(job: Job) -> View:
    return await_view(job, lambda view: view.is_whole)

"""The jobs of an evaluation. A seed decides everything about them."""

import random
from dataclasses import dataclass, replace

WHOLE_KEYS = 10**9
HEALTHY = "healthy"


@dataclass(frozen=True)
class Plan:
    """A job. With the defaults nothing is wrong with it."""

    seed: int
    workers: int
    servers: int
    stock: bool
    # The length of each key, in floats.
    keys: tuple[int, ...]
    compute_ms: float
    # Whether a step calls pushpull, or push and then pull.
    fused: bool
    store: str = "dist_sync"
    steps: int = 41
    big_array_bound: int = WHOLE_KEYS
    # Whether each node has a network namespace of its own.
    apart: bool = False
    server_mbit: int | None = None

    slow_rank: int | None = None
    slow_ms: float = 0.0
    slow_every: int = 1
    delayed_node: str | None = None
    delay_ms: float = 0.0
    costly_server: str | None = None
    update_ms: float = 0.0


@dataclass(frozen=True)
class Scenario:
    name: str
    plan: Plan
    kind: str = HEALTHY
    node: str | None = None
    # The true cost is the planted time, or else what the step gains over this job's.
    planted_ms: float | None = None
    twin: Plan | None = None


def _plain(rng: random.Random, stock: bool) -> Plan:
    return Plan(
        seed=rng.getrandbits(32),
        workers=2 if stock else rng.choice([2, 3, 4]),
        servers=rng.choice([2, 3]),
        stock=stock,
        keys=tuple(rng.randint(4_000, 12_000) for _ in range(6)),
        compute_ms=rng.uniform(8, 20),
        fused=rng.random() < 0.5,
    )


def _slow_worker(rng: random.Random, plan: Plan, variant: int) -> Scenario:
    rank, ms = rng.randrange(plan.workers), rng.uniform(6, 30)
    plan = replace(plan, slow_rank=rank, slow_ms=ms, store="dist_async" if variant == 2 else "dist_sync")
    return Scenario("slow worker", plan, "slow_worker", f"worker{rank}", ms)


def _fitful_worker(rng: random.Random, plan: Plan, _: int) -> Scenario:
    rank, ms = rng.randrange(plan.workers), rng.uniform(40, 100)
    plan = replace(plan, slow_rank=rank, slow_ms=ms, slow_every=5)
    return Scenario("slow one step in five", plan, "slow_worker", f"worker{rank}", ms / 5)


def _delayed_link(rng: random.Random, plan: Plan, variant: int) -> Scenario:
    node = f"server{rng.randrange(plan.servers)}" if variant == 2 else f"worker{rng.randrange(plan.workers)}"
    twin = replace(plan, apart=True, keys=tuple(length // 4 for length in plan.keys))
    plan = replace(twin, delayed_node=node, delay_ms=rng.uniform(4, 10))
    return Scenario("delayed link", plan, "slow_link", node, twin=twin)


def _hot_server(rng: random.Random, plan: Plan, _: int) -> Scenario:
    # Both ways of placing keys put the nth of the first few on server n.
    server, keys = rng.randrange(plan.servers), [length // 4 for length in plan.keys]
    keys[server] = rng.randint(300_000, 500_000) // plan.workers
    plan = replace(plan, keys=tuple(keys), apart=True, server_mbit=rng.choice([400, 500, 600]), steps=26)
    twin = replace(plan, big_array_bound=50_000)
    return Scenario("hot server", plan, "hot_server", f"server{server}", twin=twin)


def _costly_updater(rng: random.Random, plan: Plan, _: int) -> Scenario:
    node, ms = f"server{rng.randrange(plan.servers)}", rng.uniform(8, 30)
    return Scenario(
        "costly updater", replace(plan, costly_server=node, update_ms=ms), "slow_update", node, ms
    )


def _tiny_keys(rng: random.Random, plan: Plan, _: int) -> Scenario:
    count, length = rng.randint(100, 200) if plan.stock else rng.randint(600, 1200), rng.choice([8, 32, 64])
    plan = replace(plan, keys=(length,) * count, steps=26)
    return Scenario("tiny keys", plan, "small_keys", twin=replace(plan, keys=(length * count // 6,) * 6))


def scenarios(seed: int) -> list[Scenario]:
    """Four jobs of each cause, one of them with stock workers, and four healthy ones beside the twins."""
    rng, made = random.Random(seed), []
    for plant in (_slow_worker, _fitful_worker, _delayed_link, _hot_server, _costly_updater, _tiny_keys):
        made += [plant(rng, _plain(rng, stock=variant == 3), variant) for variant in range(4)]
    for variant, store in enumerate(["dist_sync", "dist_async", "dist_sync", "dist_async"]):
        made.append(Scenario(HEALTHY, replace(_plain(rng, stock=variant >= 2), store=store)))
    return made

"""One job that is to survive the faults that a seed chooses. An assertion says what went wrong.

Its nodes are real processes on hosts that are network namespaces. An *episode* is a fault, often a second one
while the job recovers from that, and then repairs until the job is whole again. `ledger` checks what the
workers saw.
"""

import contextlib
import random
import signal
import subprocess
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import ledger
from support import build, package
from support.cluster import Cluster, environment
from support.hosts import ENTER, Hosts
from support.recovery import View, resilient, view_of

# Consecutive seeds begin with each in turn.
FAULTS = [
    "kill a server",
    "freeze a server",
    "cut off a host one way",
    "cut a link one way",
    "add a server",
    "drain a server",
    "restart the scheduler",
    "freeze the scheduler",
    "kill a worker",
    "freeze a worker",
]
EPISODES = 3
WORKERS = 3
# How often an episode has a second fault, and how often that may be more than the job can bear.
SECOND_FAULTS, EXCESSIVE_FAULTS = 0.7, 0.04
# How often the first fault comes while workers set up, and a last one while they finish.
EARLY_FAULTS, LATE_FAULTS = 0.2, 0.3
RECOVERY_SECONDS = 30
LOOK_SECONDS = 0.03
# What a node may say when it exits before its job does.
REASONS = ["the job has gone on without", "the job lost scheduler"]


@dataclass
class Outcome:
    # Each, and whether it came during the recovery from another.
    faults: list[tuple[str, bool]] = field(default_factory=list)
    answered_pushes: int = 0
    # Why the job ended early, if the faults were more than it could bear.
    failure: str | None = None


class JobEndedError(Exception):
    """The scheduler has exited."""


class Run(contextlib.ExitStack):
    def __init__(self, seed: int, timeout: float) -> None:
        super().__init__()
        self.outcome = Outcome()
        self.story: list[str] = []
        self._draw = draw = random.Random(seed)
        self._first_fault = FAULTS[seed % len(FAULTS)]
        self._timeout = timeout
        self._shards = draw.randint(2, 4)
        costs_a_server = self._first_fault.startswith(("kill a server", "freeze a server", "cut"))
        most = self._shards - self._first_fault.startswith("drain")
        self._replicas = min(most, draw.choice([2, 2, 2, 3, 3] + ([] if costs_a_server else [1])))
        self._is_elastic = "worker" in self._first_fault or draw.random() < 0.6
        # Workers that share a server's host use shared memory, and two of them a host's sum.
        near = draw.choice([["host0", "host0", "host1"], [f"host{self._shards + n}" for n in range(WORKERS)]])
        self._host_of = {"scheduler": "scheduler"}
        self._host_of |= {f"server{rank}": f"host{rank}" for rank in range(self._shards)}
        self._host_of |= {f"worker{rank}": host for rank, host in enumerate(near)}
        # When each fault ends, and how.
        self._repairs: list[tuple[float, Callable[[], object]]] = []
        # The nodes that this episode may cost, and those that it has asked to leave.
        self._at_risk: set[str] = set()
        self._drains: dict[str, subprocess.Popen[str]] = {}
        self._episode: list[str] = []
        # The nodes of the job when it was last whole.
        self._veterans: set[str] = set()
        self._is_scheduler_away = False
        self._began = time.monotonic()

    def start(self, directory: Path) -> None:
        self._hosts = self.enter_context(Hosts(sorted({*self._host_of.values(), "extra"})))
        self._make_socket = self._hosts.socket_maker("scheduler")
        least = self._draw.randint(1, WORKERS) if self._is_elastic else None
        # Below its minimum the job waits only for the timeout, which a thaw and a restart would outlast.
        self._spare_workers = WORKERS - min(least, WORKERS - 1) if least else 0
        settings = resilient(self._replicas, least and WORKERS - self._spare_workers, self._timeout)
        self._tell(f"{settings}, {self._host_of}")
        self.job = self.enter_context(Cluster(directory)).start(
            ledger.work,
            workers=WORKERS,
            servers=self._shards,
            env=settings | ledger.SETTINGS | {"PYTHONPATH": package.SETTINGS["PYTHONPATH"]},
            wrapper=self._hosts.options["wrapper"],
            node_env={name: self._settings(name) for name in self._host_of},
        )

    def _settings(self, name: str) -> dict[str, str]:
        column = {"COLUMN": name.removeprefix("worker")} if name.startswith("worker") else {}
        return self._hosts.settings(self._host_of[name]) | column

    def _tell(self, what: str) -> None:
        self.story.append(f"{time.monotonic() - self._began:6.3f} s: {what}")

    def _living(self, role: str) -> list[str]:
        return [
            name for name, node in self.job.nodes.items() if name.startswith(role) and node.status is None
        ]

    def _add(self, role: str, host: str) -> None:
        name = f"{role}{sum(name.startswith(role) for name in self._host_of)}"
        self._host_of[name] = host
        self._tell(f"start {name} on {host}")
        ledger.hurry(self.job.directory)
        self.job.add(name, self._settings(name))

    def _later(self, seconds: float, what: str, repair: Callable[[], object]) -> None:
        def tell_and_repair() -> None:
            self._tell(what)
            ledger.hurry(self.job.directory)
            repair()

        self._repairs.append((time.monotonic() + seconds, tell_and_repair))

    def _duration(self) -> float:
        """Some faults pass unnoticed, some end just as they are noticed, and some long after."""
        return self._timeout * self._draw.uniform(0.2, 2.6)

    def _kill(self, name: str) -> None:
        self.job[name].kill()

    def _freeze(self, name: str, seconds: float) -> None:
        process = self.job[name].process
        process.send_signal(signal.SIGSTOP)
        self._later(seconds, f"thaw {name}", lambda: process.send_signal(signal.SIGCONT))

    def _cut(self, source: str, targets: list[str]) -> None:
        seconds = self._duration()
        self._hosts.drop_one_way(source, targets)
        self._later(seconds, "mend the cut", lambda: self._hosts.deliver_again(source, targets))
        # A node may yet be removed for it.
        self._later(seconds + self._timeout, "the cut is over", lambda: None)

    def _drain(self, name: str, title: str) -> None:
        address = f"{self._hosts.addresses['scheduler']}:{self.job['scheduler'].port}"
        enter = [*ENTER, f"--target={self._hosts.settings('scheduler')['HOLDER']}"]
        self._drains[name] = drain = subprocess.Popen(
            [*enter, str(build.COMMAND), "drain", title, "--scheduler", address],
            env=environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.enter_context(drain)
        self.callback(drain.kill)

    def _take_scheduler_away(self, is_killed: bool) -> None:
        def bring_back() -> None:
            self._is_scheduler_away = False
            if is_killed:
                self.job.add("scheduler")
            else:
                self.job["scheduler"].process.send_signal(signal.SIGCONT)

        self._is_scheduler_away = True
        if is_killed:
            self.job.remove("scheduler")
        else:
            self.job["scheduler"].process.send_signal(signal.SIGSTOP)
        # Members give up one timeout after their links have ended, which silence takes another to do.
        longest = self._timeout * (0.4 if is_killed else 1.3)
        self._later(self._draw.uniform(0, longest), "bring the scheduler back", bring_back)

    def _plan(self, fault: str, view: View) -> tuple[str, set[str], Callable[[], object]] | None:
        """Whom the fault strikes, whom it may cost, and how to bring it about, if that can be done now."""
        draw, verb, role = self._draw, fault.split()[0], fault.split()[-1]
        if role == "scheduler":
            action = lambda: self._take_scheduler_away(verb == "restart")  # noqa: E731
            return None if self._is_scheduler_away else (role, set(), action)
        if verb == "add":
            host = draw.choice(["extra", "host0"])
            is_on_risky_host = any(self._host_of[name] == host for name in self._at_risk)
            return None if is_on_risky_host else (host, set(), lambda: self._add(role, host))
        if verb == "cut":
            used = sorted({self._host_of[name] for name in self.job.nodes})
            source, target = draw.sample(used, 2)
            targets = [target] if "link" in fault else [h for h in self._hosts.addresses if h != source]
            is_cut_already = any(fault.startswith("cut") for fault in self._episode)
            if is_cut_already or (targets != [target] and source == "scheduler"):
                return None
            ends = {source, target} if targets == [target] else {source}
            costs = {name for name in self.job.nodes if self._host_of[name] in ends} - {"scheduler"}
            return f"{source} to {', '.join(targets)}", costs, lambda: self._cut(source, targets)
        name = draw.choice(self._living(role))
        if verb == "drain":
            can_leave = len(self._living(role)) - len(self._drains) > self._replicas and name in view.titles
            if not can_leave or name in self._drains or self._is_scheduler_away:
                return None
            return name, set(), lambda: self._drain(name, view.titles[name])
        if verb == "kill":
            return name, {name}, lambda: self._kill(name)
        return name, {name}, lambda: self._freeze(name, self._duration())

    def _is_bearable(self, costs: Iterable[str], is_one_link: bool) -> bool:
        """A lone broken link costs a node at one of its ends, and the job can choose which."""
        servers, workers = (sum(name.startswith(role) for name in costs) for role in ("server", "worker"))
        if is_one_link and not self._at_risk and not self._is_elastic:
            return (
                servers > 0
                and self._replicas > 1
                and not any(
                    name.startswith("worker") and f"server{self._host_of[name][4:]}" in costs
                    for name in costs
                )
            )
        return servers - is_one_link < self._replicas and workers <= self._spare_workers

    def strike(self, view: View, wish: str | None = None) -> None:
        """Brings about a fault that the job can bear, or now and then one that costs it too many servers."""
        is_excessive = bool(self._episode) and self._draw.random() < EXCESSIVE_FAULTS
        for attempt in range(200):
            fault = "kill a server" if is_excessive else wish if wish and attempt < 50 else None
            fault = fault or self._draw.choice(FAULTS)
            if not (plan := self._plan(fault, view)):
                continue
            target, costs, action = plan
            is_one_link = "link" in fault and "scheduler" not in target and not self._at_risk
            if is_excessive or not costs or self._is_bearable(self._at_risk | costs, is_one_link):
                self._tell(f"{fault}: {target}")
                self.outcome.faults.append((fault, bool(self._episode)))
                self._episode.append(fault)
                self._at_risk |= costs
                ledger.hurry(self.job.directory)
                action()
                return

    def _make_repairs(self) -> None:
        for entry in sorted(self._repairs, key=lambda entry: entry[0]):
            if entry[0] <= time.monotonic():
                self._repairs.remove(entry)
                entry[1]()

    def _replace_exited(self) -> None:
        for name, node in list(self.job.nodes.items()):
            if name == "scheduler" or node.status is None:
                continue
            self._tell(f"{name} has exited with {node.status}")
            self.job.remove(name)
            if node.status == 0 and name in self._drains:
                continue
            if node.status != -signal.SIGKILL and not any(reason in node.output for reason in REASONS):
                raise JobEndedError
            # A cut that is barely too long breaks only some links, and may cost either end of one.
            if "cut off a host one way" in self._episode and "its link with" in node.output:
                self._at_risk.add(name)
            assert name in self._at_risk, f"{name} was lost, though no fault touched it"
            self._add(name.rstrip("0123456789"), self._host_of[name])

    def wait(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + RECOVERY_SECONDS
        while True:
            self._make_repairs()
            if condition():
                return
            if not self._is_scheduler_away and self.job["scheduler"].status is not None:
                raise JobEndedError
            assert time.monotonic() < deadline, f"the job hung before {what}"
            time.sleep(0.002 if self._repairs else LOOK_SECONDS)

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.wait(lambda: time.monotonic() >= end, "a pause ended")

    def _view(self) -> View | None:
        return view_of(self.job, self._hosts.addresses["scheduler"], self._make_socket())

    def _written(self) -> dict[str, int]:
        paths = {
            n: self.job.directory / f"column{n.removeprefix('worker')}.ledger" for n in self._living("worker")
        }
        return {name: path.read_bytes().count(b"\n") if path.exists() else 0 for name, path in paths.items()}

    def recover(self, steps: int = 3) -> View:
        """Ends the faults and replaces the lost, until the job is whole and has made some steps so."""
        since: tuple[View, dict[str, int]] | None = None

        def is_steady() -> bool:
            nonlocal since
            if self._repairs:
                return False
            self._replace_exited()
            view = self._view()
            if not view or not view.is_whole or any(drain.poll() is None for drain in self._drains.values()):
                since = None
                return False
            if not since or since[0].epoch != view.epoch:
                since = view, self._written()
            lines = steps * (1 + len(ledger.ROWS))
            return all(count >= since[1][name] + lines for name, count in self._written().items())

        self.wait(is_steady, "it was whole")
        assert since
        for name, drain in self._drains.items():
            said = drain.communicate()[0]
            assert name not in self.job.nodes or drain.returncode, f"{name} has not left: {said}"
            assert not drain.returncode or len(self._episode) > 1, f"{name} was not drained: {said}"
        self._tell(f"whole: {since[0].chains}")
        self._at_risk, self._drains, self._episode = set(), {}, []
        self._veterans = set(self.job.nodes)
        return since[0]

    def play(self, episodes: int) -> None:
        draw = self._draw
        view = self.recover(0 if draw.random() < EARLY_FAULTS else 3)
        for episode in range(episodes):
            ledger.hurry(self.job.directory)
            self.sleep(draw.uniform(0.01, 0.05))
            self.strike(view, None if episode else self._first_fault)
            if draw.random() < SECOND_FAULTS:
                # A kill is acted on at once, and silence after the timeout.
                is_silent = self.outcome.faults[-1][0].startswith(("freeze", "cut"))
                self.sleep(self._timeout * draw.uniform(0, 2) if is_silent else draw.uniform(0, 0.2) ** 2)
                self.strike(view)
            view = self.recover()
        ledger.hurry(self.job.directory)
        (self.job.directory / "enough").touch()
        if self._replicas > 1 and draw.random() < LATE_FAULTS:
            time.sleep(draw.uniform(0, ledger.REST_SECONDS))
            for name in self._living("server")[:1]:
                self._tell(f"kill {name} at the end")
                self.outcome.faults.append(("kill a server", False))
                self.job.remove(name)

    def await_end(self) -> None:
        """Every process must exit by itself, once the faults have ended."""
        deadline = time.monotonic() + RECOVERY_SECONDS
        # A newcomer would wait for a scheduler.
        awaited = [node for name, node in self.job.nodes.items() if name in self._veterans]
        while self._repairs or any(node.status is None for node in awaited):
            self._make_repairs()
            assert time.monotonic() < deadline, "the job hung at its end"
            time.sleep(LOOK_SECONDS)

    def justify_failure(self) -> str:
        """The scheduler's last words, if they name a shard that the faults could have cost every copy."""
        scheduler = self.job["scheduler"]
        cause = "".join(scheduler.output.splitlines()[-1:])
        assert (scheduler.status, "last copy of shard" in cause) == (1, True), f"the job ended early: {cause}"
        lost_servers = sum(name.startswith("server") for name in self._at_risk)
        is_justified = len(self._episode) > 1 and lost_servers >= self._replicas
        assert is_justified, f"the job could have gone on: {cause}"
        return cause


def run(seed: int, directory: Path, timeout: float, episodes: int = EPISODES) -> Outcome:
    with Run(seed, timeout) as run:
        run.start(directory)
        try:
            try:
                run.play(episodes)
            except JobEndedError:
                run.await_end()
                run.outcome.failure = run.justify_failure()
            else:
                run.job.wait(seconds=time.monotonic() - run.job.started + RECOVERY_SECONDS)
            nodes = [*run.job.removed, *run.job.nodes.values()]
            assert not any("panicked" in node.output for node in nodes), "a node panicked"
            ledgers = ledger.read(run.job.directory)
            run.outcome.answered_pushes = ledger.check(ledgers, is_finished=not run.outcome.failure)
        except AssertionError as error:
            (directory / "report.txt").write_text("\n".join([*run.story, run.job.report()]))
            raise AssertionError("\n".join([str(error), *run.story])) from None
    return run.outcome

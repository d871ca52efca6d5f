"""Runs `kvscope dashboard`, and asks it as a program would."""

import contextlib
import http.client
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from . import build
from .cluster import DEADLINE_SECONDS, LOOPBACK, environment


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class Dashboard(contextlib.ExitStack):
    def __init__(
        self,
        *arguments: object,
        host: str = LOOPBACK,
        env: Mapping[str, str] | None = None,
        wrapper: Sequence[str] = (),
    ) -> None:
        super().__init__()
        command = [*wrapper, build.COMMAND, "dashboard", "--listen", f"{host}:0", *arguments]
        settings = {**environment(), **(env or {})}
        self.process = self.enter_context(
            subprocess.Popen(list(map(str, command)), env=settings, stdout=subprocess.PIPE)
        )
        self.callback(self.process.kill)
        assert self.process.stdout
        self.url = self.process.stdout.readline().decode().split()[-1]
        self.port = int(self.url.rstrip("/").rpartition(":")[2])
        token = settings.get("KVSCOPE_DASHBOARD_TOKEN")
        self._credentials = {"Authorization": f"Bearer {token}"} if token else {}

    @contextlib.contextmanager
    def start(self, path: str, method: str, **headers: str) -> Iterator[http.client.HTTPConnection]:
        """Sends a request, and hangs up at the end of the block."""
        with contextlib.closing(
            http.client.HTTPConnection(LOOPBACK, self.port, DEADLINE_SECONDS)
        ) as connection:
            connection.request(method, path, headers={**self._credentials, **headers})
            yield connection

    def ask(self, path: str, method: str = "GET", **headers: str) -> Reply:
        with self.start(path, method, **headers) as connection:
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def metrics(self) -> dict[str, float]:
        """By series, which is a name with its labels."""
        lines = self.ask("/metrics").body.decode().splitlines()
        samples = (line.rpartition(" ") for line in lines if not line.startswith("#"))
        return {series: float(value) for series, _, value in samples}

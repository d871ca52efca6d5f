"""Headless Chromium."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from .cluster import DEADLINE_SECONDS, LOOPBACK, wait_until

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {LOOPBACK}",
]


def chromium(profile: object) -> list[str]:
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "chromium is not on PATH"
    # Chromium's sandbox refuses to start as root.
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    return [program, *FLAGS, *as_root, f"--user-data-dir={profile}"]


def rendered(page: Path) -> str:
    """The page's document once it has loaded and its scripts have run."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [*chromium(profile), "--dump-dom", page.as_uri()]
        done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Browser(contextlib.ExitStack):
    """One tab, driven by the DevTools protocol. That runs over descriptors 3 and 4, so no port is open."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.downloads = directory / "downloads"
        # What the protocol has reported so far.
        self.events: list[dict[str, Any]] = []
        self._socket, theirs = socket.socketpair()
        self.enter_context(self._socket).settimeout(DEADLINE_SECONDS)
        self._unread, self._calls = b"", 0
        self._session: dict[str, str] = {}
        command = ["sh", "-c", 'exec "$@" 3<&0 4<&0 </dev/null', "sh", *chromium(directory / "profile")]
        with theirs, (directory / "chromium.log").open("wb") as log:
            process = subprocess.Popen(
                [*command, "--remote-debugging-pipe"],
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(process.wait)
        self.callback(os.killpg, process.pid, signal.SIGKILL)
        self.call("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(self.downloads))
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **tab, flatten=True)
        for domain in ("Network", "Runtime", "Log"):
            self.call(f"{domain}.enable")
        self.resize(1010, 800)

    def call(self, method: str, **params: object) -> Any:
        self._calls += 1
        request = {"id": self._calls, "method": method, "params": params, **self._session}
        self._socket.sendall(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != self._calls:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _receive(self) -> Any:
        while b"\0" not in self._unread:
            more = self._socket.recv(1 << 20)
            assert more, "Chromium has exited"
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def resize(self, width: int, height: int) -> None:
        self.call(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )

    def open(self, url: str) -> None:
        assert "errorText" not in self.call("Page.navigate", url=url)
        wait_until(lambda: self.evaluate("document.readyState") == "complete")

    def evaluate(self, script: str) -> Any:
        outcome = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in outcome, outcome
        return outcome["result"].get("value")

    def each(self, selector: str, expression: str) -> list[Any]:
        """The value of an expression in `it`, for each element that matches."""
        return list(
            self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(it => {expression})")
        )

    def texts(self, selector: str) -> list[str]:
        return self.each(selector, "it.textContent.trim()")

    def point_at(self, selector: str, *, click: bool = False) -> None:
        """Moves the mouse to the middle of the first element that matches."""
        self.evaluate(f"document.querySelector({json.dumps(selector)}).scrollIntoView({{block: 'center'}})")
        box = self.each(selector, "it.getBoundingClientRect().toJSON()")[0]
        place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        self.call("Input.dispatchMouseEvent", type="mouseMoved", **place)
        for kind in ("mousePressed", "mouseReleased") if click else ():
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def reported(self, method: str) -> list[Any]:
        return [event["params"] for event in self.events if event["method"] == method]

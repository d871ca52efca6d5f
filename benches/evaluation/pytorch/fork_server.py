"""Imports PyTorch once, and forks a `launcher` for each job that `fork_client` asks for.

A request is a line of JSON on standard input. Two lines answer it: the launcher's process id, and later its
exit status.
"""

import json
import os
import sys
from pathlib import Path

from . import launcher, worker


def _redirect(log: str) -> None:
    with open(os.devnull, "rb") as nothing, open(log, "wb") as output:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(output.fileno(), sys.stderr.fileno())


def main() -> None:
    """Returns when the input ends, and in each rank."""
    worker.finish_imports()
    while line := sys.stdin.readline():
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        os.setsid()
        print(os.getpid(), flush=True)
        request = json.loads(line)
        _redirect(request["log"])
        os.environ.update(request["settings"])
        os.chdir(request["directory"])
        launcher.main(Path(request["directory"]))
        return


if __name__ == "__main__":
    main()

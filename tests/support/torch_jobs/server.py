"""Imports PyTorch once, and forks a process for each line of JSON on its input. It answers with the new id.

A process runs one function. Those of `ending` then exit as any program does, so that a hang or an abort at
exit is seen. The others skip the interpreter's teardown, which is most of what a small job costs.
"""

import atexit
import faulthandler
import gc
import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch.distributed.run
import torch.optim

from . import training  # noqa: F401

# A process that has hung says where, before its test gives up.
_TRACEBACK_SECONDS = 90

# The first optimizer imports much of the compiler.
torch.optim.SGD([torch.zeros(1)])


def torchrun(*arguments: str) -> None:
    faulthandler.cancel_dump_traceback_later()
    torch.distributed.run.main(arguments)


def _run(request: dict[str, Any]) -> None:
    files = Path(request["files"])
    os.setsid()
    print(os.getpid(), flush=True)
    with open(os.devnull) as nothing, files.with_suffix(".log").open("w") as log:
        for number, file in enumerate([nothing, log, log]):
            os.dup2(file.fileno(), number)
    os.chdir(files.parent)
    os.environ.update(request["env"])
    faulthandler.dump_traceback_later(_TRACEBACK_SECONDS)
    module, _, name = request["function"].partition(":")
    function = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    files.with_suffix(".result").write_text(json.dumps(function(*request["arguments"])))
    if module != "ending":
        atexit._run_exitfuncs()
        os._exit(0)


def _note_status(child: int, files: Path) -> None:
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    files.with_suffix(".draft").write_text(str(status))
    files.with_suffix(".draft").rename(files.with_suffix(".status"))


def main() -> None:
    """Returns when the input ends, and in each process."""
    while line := sys.stdin.readline():
        request = json.loads(line)
        if "preload" in request:
            importlib.import_module(f"{__package__}.{request['preload']}")
            print(0, flush=True)
            continue
        # A collection would copy every page of a forked process.
        gc.freeze()
        if waiter := os.fork():
            os.waitpid(waiter, 0)
            continue
        # The waiter is orphaned at once, so that this process has none to look after.
        if os.fork() == 0:
            if not (child := os.fork()):
                return _run(request)
            _note_status(child, Path(request["files"]))
        os._exit(0)
    os._exit(0)


if __name__ == "__main__":
    main()

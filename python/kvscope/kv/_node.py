"""A program that runs the scheduler or a server, and does not outlive the worker that started it.

Its arguments are the library's path and that worker's process id. A worker that has left the job in good
order writes to its input, and it then stays for the other workers. It loads nothing else of the package,
so that it starts at once.
"""

import ctypes
import os
import select
import signal
import sys
import threading
import time

# How long a node has to report the loss of its worker, and to write its flight recorder.
_GRACE_SECONDS = 2


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    if select.select([0], [], [], 0)[0] and os.read(0, 1):
        return
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


def _serve(path: str, parent: str) -> None:
    # Ctrl-C is for the worker, which then ends the job and says why.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=[int(parent)], daemon=True).start()
    library, store = ctypes.CDLL(path), ctypes.c_void_p()
    library.MXGetLastError.restype = ctypes.c_char_p
    if library.MXKVStoreCreate(b"dist", ctypes.byref(store)) or library.MXKVStoreRunServer(store, None, None):
        sys.exit(f"kvscope {os.environ['DMLC_ROLE']}: {library.MXGetLastError().decode(errors='replace')}")


if __name__ == "__main__":
    _serve(*sys.argv[1:])

"""A program that runs the scheduler or a server, and does not outlive the worker that started it.

Its arguments are the library's path, that worker's process id, and the grace period in seconds. A worker that
has left the job in good order writes to its input, and it then stays for the other workers. It loads nothing
else of the package, so that it starts at once.
"""

import ctypes
import os
import select
import signal
import sys
import threading
import time

# How long a node has to report the loss of its worker, and to write its flight recorder.
_REPORT_SECONDS = 2
# torchrun signals a worker's whole process group, and Slurm may signal every process. Ctrl-C is for the
# worker too, which then ends the job and says why.
_IGNORED = (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGALRM)
_STOPS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    if select.select([0], [], [], 0)[0] and os.read(0, 1):
        return
    time.sleep(_REPORT_SECONDS)
    os._exit(1)


def _exit_after_stop(stops: list[int], grace_seconds: float) -> None:
    """Acts on a signal to stop, once the workers have had time to save."""
    stop = signal.sigwait(stops)
    time.sleep(grace_seconds)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [stop])
    signal.raise_signal(stop)


def _serve(path: str, parent: str, grace_seconds: str) -> None:
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    # A handler would never run, since this thread stays in the library. Later threads inherit the mask.
    stops: list[int] = [stop for stop in _STOPS if signal.getsignal(stop) != signal.SIG_IGN]
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    threading.Thread(target=_exit_after_stop, args=[stops, float(grace_seconds)], daemon=True).start()
    threading.Thread(target=_exit_with_parent, args=[int(parent)], daemon=True).start()
    library, store = ctypes.CDLL(path), ctypes.c_void_p()
    library.MXGetLastError.restype = ctypes.c_char_p
    if library.MXKVStoreCreate(b"dist", ctypes.byref(store)) or library.MXKVStoreRunServer(store, None, None):
        sys.exit(f"kvscope {os.environ['DMLC_ROLE']}: {library.MXGetLastError().decode(errors='replace')}")


if __name__ == "__main__":
    _serve(*sys.argv[1:])

"""System calls that a Python built for old systems lacks, as conda-forge's does."""

import ctypes
import fcntl
import os
import signal

LIBC = ctypes.CDLL(None, use_errno=True)
# These have one number on every architecture.
PIDFD_SEND_SIGNAL, PIDFD_OPEN = 424, 434


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def add_missing() -> None:
    """Gives the standard modules those that the tests use."""
    for module, name, value in [
        (fcntl, "F_ADD_SEALS", 1033),
        (fcntl, "F_SEAL_SHRINK", 2),
        (os, "MFD_ALLOW_SEALING", 2),
        (os, "memfd_create", lambda name, flags: checked(LIBC.memfd_create(name.encode(), flags))),
        (os, "pidfd_open", lambda pid: checked(LIBC.syscall(PIDFD_OPEN, pid, 0))),
        (signal, "pidfd_send_signal", lambda fd, n: checked(LIBC.syscall(PIDFD_SEND_SIGNAL, fd, n, None, 0))),
    ]:
        vars(module).setdefault(name, value)

"""This process's part in a distributed job, which all its distributed stores share."""

import contextlib
import os
import signal
import sys
import traceback
from ctypes import c_int, c_void_p
from types import TracebackType

from .._library import Error, c_string, call, call_out
from ._meeting import Meeting
from ._torchrun import Nodes, is_torchrun, meet_by_environment

_stores: list[c_void_p] = []
_nodes: Nodes | None = None
_owner = 0
_is_aborted = False


def is_expected() -> bool:
    """Whether a launcher has started this process."""
    return bool(os.environ.get("DMLC_ROLE")) or is_torchrun()


def handle() -> c_void_p:
    """Any of the job's stores."""
    if not _stores:
        raise Error("this process has no servers; create a distributed store first")
    return _stores[0]


def join(store_type: str, meeting: Meeting | None = None) -> c_void_p:
    """Creates a distributed store. A server or the scheduler serves instead, and then exits.

    If no launcher has started a scheduler and servers, the ranks of the `meeting` or of torchrun do.
    """
    global _nodes, _owner
    nodes = None
    if not _stores and not os.environ.get("DMLC_ROLE") and (meeting or is_torchrun()):
        nodes = Nodes(meeting or meet_by_environment())
    try:
        if nodes:
            nodes.start()
        store = c_void_p(call_out(c_void_p, "MXKVStoreCreate", c_string(store_type)))
        if nodes:
            nodes.joined()
    except BaseException:
        if nodes:
            nodes.stop(has_failed=True, timeout=0)
        raise
    if not call_out(c_int, "MXKVStoreIsWorkerNode"):
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        call("MXKVStoreRunServer", store, None, None)
        sys.exit()
    if not _owner:
        _watch_for_exceptions()
    _stores.append(store)
    _nodes = _nodes or nodes
    _owner = os.getpid()
    return store


def leave(store: c_void_p, *, waits: bool = True) -> None:
    """Frees a store. The last one `waits` for the other workers, or else leaves its nodes to them."""
    global _nodes, _is_aborted
    _stores.remove(store)
    nodes = None
    is_aborted = _is_aborted
    if not _stores:
        nodes = _nodes
        _nodes = None
        _is_aborted = False
    try:
        if not waits:
            call("MXKVStoreSetBarrierBeforeExit", store, 0)
        call("MXKVStoreFree", store)
        if not _stores:
            # A child of `multiprocessing` may leave without the library's own last flush of a capture.
            with contextlib.suppress(Error):
                call("MXNotifyShutdown")
        if nodes and not waits:
            nodes.release()
            nodes = None
    except Error:
        # The cause of an abort has been raised already.
        if not is_aborted:
            raise
    finally:
        if nodes:
            nodes.stop(has_failed=is_aborted)


def abort(cause: BaseException) -> None:
    """Ends the job, and tells the other nodes why."""
    global _is_aborted
    if _stores and _owner == os.getpid():
        _is_aborted = True
        reason = traceback.format_exception_only(cause)[0].strip().replace("\0", "")
        call("KVScopeAbort", reason[:1000].encode(errors="replace"))


def _watch_for_exceptions() -> None:
    previous = sys.excepthook

    def report(kind: type[BaseException], exception: BaseException, trace: TracebackType | None) -> None:
        # First, because a launcher may kill this process as soon as the job has failed.
        try:
            previous(kind, exception, trace)
        finally:
            # At an interactive prompt the program goes on.
            if not (hasattr(sys, "ps1") or sys.flags.inspect):
                abort(exception)

    sys.excepthook = report

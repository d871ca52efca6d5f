"""A server whose updater sleeps once a step. Its first argument is for how many milliseconds."""

import ctypes
import sys
import time
from ctypes import c_int, c_void_p

from support import api

Updater = ctypes.CFUNCTYPE(None, c_int, c_void_p, c_void_p, c_void_p)


def serve(ms: float) -> None:
    keys: list[int] = []

    def update(key: int, pushed: int, stored: int, _: int) -> None:
        if not keys:
            keys.append(key)
        if key == keys[0]:
            time.sleep(ms / 1000)
        for handle in (pushed, stored):
            api.call("MXNDArrayFree", c_void_p(handle))

    store, updater = api.fetch(c_void_p, "MXKVStoreCreate", "dist_sync"), Updater(update)
    api.call("MXKVStoreSetUpdater", store, updater, None)
    api.call("MXKVStoreRunServer", store, None, None)
    api.call("MXKVStoreFree", store)


if __name__ == "__main__":
    serve(float(sys.argv[1]))

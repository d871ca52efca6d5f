"""The program of a worker that `cluster` starts: it runs the test's function and saves the result."""

import importlib
import os
import pickle
import resource
import sys
import traceback
from pathlib import Path

from . import startup

STORES = {"kvscope": "support.api", "stock": "support.stock"}


def main(kind: str, records: str, name: str) -> None:
    # Some tests make a stock worker abort.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    startup.defer_pytest()
    startup.hasten_mxnet()
    with startup.importing():
        work, store_type = pickle.loads(Path(records, "work").read_bytes())
        module = importlib.import_module(STORES[kind]) if store_type else None
    stores = [module.Store(store_type)] if module else []
    try:
        Path(records, f"{name}.result").write_bytes(pickle.dumps(work(*stores)))
        for store in stores:
            store.close()
    except Exception:
        # An orderly exit would leave a stock worker waiting for the others.
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Grows a table on one server, and measures its memory, its longest step, its checkpoints and a cap.

kvscope launch -n 1 -s 1 -- python benches/table_growth.py
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import kvscope
from kvscope import tables

WIDTH = 16
# Row-wise Adagrad keeps one float for each row.
ROW_BYTES = 4 * (WIDTH + 1)
# Any odd number maps counts onto distinct ids that lie all over the 64 bits.
SPREAD = np.uint64(0x9E3779B97F4A7C15)


def server_bytes() -> int:
    """The private memory of the server that the launcher has started beside this worker."""
    for process in Path("/proc").glob("[0-9]*"):
        try:
            status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
            is_sibling = int(status["PPid"]) == os.getppid()
            if is_sibling and b"DMLC_ROLE=server\0" in (process / "environ").read_bytes():
                return int(status["RssAnon"].split()[0]) << 10
        except OSError:
            continue
    raise SystemExit("run this under kvscope launch, with one worker and one server")


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def train(table: tables.GrowingTable, numbers: range) -> None:
    """One whole step on these ids, until the server has applied it."""
    ids = np.arange(numbers.start, numbers.stop, numbers.step, dtype=np.uint64) * SPREAD
    lookup = tables.Lookup([tables.Bags(table, ids)])
    lookup.backward(lookup.finish())
    tables.step([table])
    table.stats()


def stream(table: tables.GrowingTable, start: int, stop: int, batch: int) -> list[float]:
    return [milliseconds(partial(train, table, range(at, at + batch))) for at in range(start, stop, batch)]


def describe(times: list[float]) -> str:
    median, p99, most = np.percentile(times, [50, 99, 100])
    return f"median {median:.1f} ms, p99 {p99:.1f} ms, longest {most:.1f} ms"


def measure_growth(table: tables.GrowingTable, rows: int, batch: int) -> None:
    before, times = server_bytes(), []
    for tenth in range(10):
        held = (tenth + 1) * rows // 10
        times += stream(table, tenth * rows // 10, held, batch)
        print(f"{held:,} rows: {(server_bytes() - before) / held - ROW_BYTES:.1f} bytes of overhead each")
    print(f"steps of {batch:,} new ids: {describe(times)}")


def measure_checkpoints(table: tables.GrowingTable, rows: int, path: Path) -> None:
    before = server_bytes()
    whole = milliseconds(lambda: table.store.save(path))
    print(f"whole save: {whole:,.0f} ms, and {(server_bytes() - before) >> 20} MiB more memory")
    for changed in filter(None, (rows // 50_000, rows // 5000, rows // 500, rows // 50)):
        train(table, range(0, rows, rows // changed))
        print(
            f"delta of {changed:,} rows: {milliseconds(lambda: table.store.save(path, delta=True)):,.1f} ms"
        )
    print(f"load: {milliseconds(lambda: table.store.load(path)):,.0f} ms")


def measure_cap(table: tables.GrowingTable, cap: int, batch: int) -> None:
    before, times, sizes = server_bytes(), [], []
    for turn in range(20):
        times += stream(table, turn * cap, (turn + 1) * cap, batch)
        sizes.append(f"{(server_bytes() - before) >> 20}")
    print(f"under a cap of {cap:,} rows, MiB after each {cap:,} new ids: {' '.join(sizes)}")
    print(f"those steps: {describe(times)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000_000, help="a multiple of 50 batches")
    parser.add_argument("--batch", type=int, default=10_000, help="new ids in each step")
    parser.add_argument("--directory", help="where the checkpoint goes")
    options = parser.parse_args()
    optimizer = kvscope.optimizer.create("groupadagrad")
    with (
        kvscope.kv.create("dist_sync") as store,
        tempfile.TemporaryDirectory(dir=options.directory) as folder,
    ):
        table = tables.GrowingTable(store, "growing", WIDTH, optimizer=optimizer)
        measure_growth(table, options.rows, options.batch)
        measure_checkpoints(table, options.rows, Path(folder, "checkpoint"))
        cap = options.rows // 50
        measure_cap(
            tables.GrowingTable(store, "capped", WIDTH, optimizer=optimizer, max_rows=cap), cap, options.batch
        )


if __name__ == "__main__":
    main()

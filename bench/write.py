"""Writing: in batches, one element at a time, and the memory that it takes."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench import system
from bench.harness import Bench, check, generate
from bench.report import Row, faster, within
from bench.stores import Colsnap
from bench.workloads import Data
from colsnap.engine.write.sink import SHARD_SIZE

MAX_ELEMENTS = 200_000  # held as Python objects before the clock starts


def run(bench: Bench) -> Iterator[Row]:
    for data in bench.workloads():
        yield Row("write_batch, with fsync", data.name, batches(bench, data), [within(1.3)])
    for data in bench.workloads():
        target = faster(1.5 if data.name == "small" else 1)
        yield Row("write, each element, with fsync", data.name, each(bench, data), [target])
    for data in bench.workloads():
        # Filling eight default shards one element at a time would take too long.
        for call, shard_size in ("write_batch", SHARD_SIZE), ("write", 16 << 20):
            shard_size = 2 << 20 if bench.quick else shard_size
            peak = system.in_child(_peak_memory, data.name, bench.scratch(), call, shard_size)
            work, baseline = f"memory of {call}, 8 shards", {"a shard": shard_size}
            yield Row(work, data.name, {"colsnap": peak}, [within(4, "a shard")], baseline, "B")


def batches(bench: Bench, data: Data, zstd: bool = False) -> dict[str, float]:
    """Each store's time to write all the data."""
    stores = bench.stores(data, zstd=zstd)
    return bench.race({store.name: partial(bench.write, store, data) for store in stores}, 5, 2)


def each(bench: Bench, data: Data, zstd: bool = False) -> dict[str, float]:
    """Each store's time for an element, when it is given one at a time."""
    data = data.resized(min(data.count, MAX_ELEMENTS))
    elements = list(data.elements())
    # tf.data has no call that takes an element, and the floor has no writer to speak of.
    stores = [s for s in bench.stores(data, zstd=zstd, random=True) if s.name != "floor"]
    totals = bench.race({s.name: partial(bench.write, s, data, elements) for s in stores}, 5, 2)
    return {name: total / data.count for name, total in totals.items()}


def _peak_memory(workload: str, path: Path, call: str, shard_size: int) -> int:
    data = generate(workload, quick=True)
    data = data.resized(int(8 * shard_size / data.row_bytes))
    store = Colsnap(data.workload, shard_size=shard_size)
    store.write_batches(path / "first", data.resized(1).batches())  # loads the writer's modules
    if call == "write":
        peak = system.peak_growth(lambda: store.write_elements(path / "all", data.elements()))
    else:
        peak = system.peak_growth(lambda: store.write_batches(path / "all", data.batches()))
    check(store, path / "all", data)
    shutil.rmtree(path)
    return peak

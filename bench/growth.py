"""Ten times the elements, or the shards: what that does to time and to private memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from bench import read, system
from bench.harness import Bench
from bench.report import Row, within
from bench.stores import BATCH, Colsnap
from bench.workloads import WORKLOADS

TARGET = [within(1.5, "a tenth")]


def run(bench: Bench) -> Iterator[Row]:
    for data in bench.workloads():
        store, shards = Colsnap(data.workload), 5 if bench.quick else 100
        # Growing from the full size keeps the smaller case out of the CPU's cache too.
        large = data.resized(10 * data.count)
        for what, more, fewer in (
            ("elements", (store, large), (store, data)),
            ("shards", (read.sharded(data, 10 * shards), data), (read.sharded(data, shards), data)),
        ):
            cases = {"colsnap": more, "a tenth": fewer}
            times = read.random_batches(bench, cases)
            tenth = {"a tenth": times.pop("a tenth")}
            yield Row(f"10x {what}, {BATCH} random", data.name, times, TARGET, tenth)

            memory = {
                name: float(system.in_child(_memory, data.name, case[1].count, bench.built(*case)))
                for name, case in cases.items()
            }
            tenth = {"a tenth": memory.pop("a tenth")}
            yield Row(f"10x {what}, private memory", data.name, memory, TARGET, tenth, "B")
        bench.discard(store, large)


def _memory(workload: str, count: int, path: Path) -> int:
    """A whole process's private memory, after random reads that reach every shard."""
    random = np.random.default_rng(0)
    with closing(Colsnap(WORKLOADS[workload]).open(path, "random")) as reader:
        for _ in range(200):
            reader.take(random.integers(0, count, BATCH))
        return system.private_memory()

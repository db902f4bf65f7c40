"""`shuffle="lanes"` on a local disk, with five times as much data as a cgroup has memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bench import beyond, system
from bench.harness import Bench
from bench.report import Row, faster
from bench.stores import BATCH, STORES, Colsnap
from bench.workloads import Data

TARGETS = {"small": 20, "nested": 20, "tokens": 5, "images": None}
WARM_UP = 10  # seconds


def run(bench: Bench) -> Iterator[Row]:
    cap = 48 << 20 if bench.quick else beyond.CAPS[0]
    for data in bench.workloads(*TARGETS):
        count = int(beyond.TIMES_MEMORY * cap / data.row_bytes) + 1
        yield from _rows(bench, data.resized(count), cap)


def _rows(bench: Bench, data: Data, cap: int) -> Iterator[Row]:
    with system.memory_cap(cap) as cgroup:
        clock = beyond.Clock(cgroup, bench.limit(WARM_UP), bench.limit(beyond.MEASURED))

        def measure(job: Callable[..., Any], path: Path, *args: Any) -> beyond.Cost:
            system.evict(path)
            return system.in_child(job, clock, path, *args)

        path = bench.built(store := Colsnap(data.workload), data)
        costs = {"colsnap": measure(beyond.iterated, path, "lanes")}
        bench.discard(store, data)
        if "arrayrecord" in bench.store_names:
            path = bench.built(peer := STORES["arrayrecord"](data.workload), data)
            costs["arrayrecord"] = measure(beyond.array_record, path, data.name, data.count)
            bench.discard(peer, data)
    times = {name: cost.wall for name, cost in costs.items()}
    target = TARGETS[data.name]
    yield Row(f"{cap >> 20} MiB, lanes", data.name, times, [faster(target)] if target else [])
    used = BATCH * data.row_bytes
    read = {name: round(cost.disk / used, 2) for name, cost in costs.items()}
    yield Row(f"{cap >> 20} MiB, disk bytes for each byte used", data.name, read, unit="")

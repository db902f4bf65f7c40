"""Shapes of data and of access that the other suites lack. None may lose to a peer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from bench import read, write
from bench.harness import Bench
from bench.report import Row, faster
from bench.stores import BATCH, Colsnap, Reader
from bench.timing import seconds, seconds_each
from bench.workloads import ODD_WORKLOADS, Data

AHEAD = [faster(1)]
HUGE = 1 << 20  # a batch of larger elements would not fit in memory

Picker = Callable[[np.random.Generator, int], Any]


def _random(size: int) -> Picker:
    return lambda random, count: random.integers(0, count, size)


PICKERS: dict[str, Picker] = {
    "8 random": _random(8),
    "65,536 random": _random(65_536),
    f"{BATCH} sorted": lambda random, count: np.sort(random.integers(0, count, BATCH)),
    f"{BATCH} of 8 elements": lambda random, count: random.integers(0, count, 8).repeat(32),
    f"{BATCH} as a list": lambda random, count: random.integers(0, count, BATCH).tolist(),
}


def run(bench: Bench) -> Iterator[Row]:
    for data in bench.workloads(*ODD_WORKLOADS):
        yield Row("write_batch", data.name, write.batches(bench, data), AHEAD)
        yield Row("write, each element", data.name, write.each(bench, data), AHEAD)
        yield from _reads(bench, data)
        for store in bench.stores(data):
            bench.discard(store, data)
    for data in bench.workloads("small", "tokens"):
        yield Row("write_batch of 8", data.name, _small_writes(bench, data), AHEAD)
        with ExitStack() as stack:
            readers = _readers(bench, data, stack)
            for work, picker in PICKERS.items():
                yield Row(work, data.name, _takes(bench, readers, data, picker), AHEAD)
            threads = {name: partial(_threaded, bench, r, data) for name, r in readers.items()}
            yield Row(f"{BATCH} random, two threads", data.name, bench.race(threads), AHEAD)
            appended = Colsnap(data.workload, appends=20 if bench.quick else 1000)
            readers["colsnap"] = stack.enter_context(bench.warm(appended, data, limit=5))
            figures = _takes(bench, readers, data, _random(BATCH))
            yield Row(f"{BATCH} random, {appended.appends:,} appends", data.name, figures, AHEAD)


def _small_writes(bench: Bench, data: Data) -> dict[str, float]:
    data = replace(data.resized(min(data.count, 40_000)), batch_size=8)
    totals = write.batches(bench, data)
    for store in bench.stores(data):
        bench.discard(store, data)
    return {name: 8 * total / data.count for name, total in totals.items()}


def _readers(bench: Bench, data: Data, stack: ExitStack) -> dict[str, Reader]:
    stores = bench.stores(data, random=True)
    return {store.name: stack.enter_context(bench.warm(store, data)) for store in stores}


def _reads(bench: Bench, data: Data) -> Iterator[Row]:
    with ExitStack() as stack:
        readers = _readers(bench, data, stack)
        singles = {name: read.singles(bench, reader, data) for name, reader in readers.items()}
        yield Row("one random element", data.name, bench.race(singles), AHEAD)
        for size in (2,) if data.row_bytes > HUGE else (8, BATCH):
            figures = _takes(bench, readers, data, _random(size))
            yield Row(f"{size} random", data.name, figures, AHEAD)
        if data.row_bytes < HUGE:
            stores = bench.stores(data, random=True)
            scans = {s.name: partial(read.scan, data, s, readers[s.name]) for s in stores}
            yield Row("sequential batch", data.name, bench.race(scans, 5, 0.5), AHEAD)


def _takes(
    bench: Bench, readers: dict[str, Reader], data: Data, picker: Picker
) -> dict[str, float]:
    random = np.random.default_rng(0)
    many = min(4096, (1 << 20) // len(picker(random, data.count)))
    batches = [picker(random, data.count) for _ in range(many)]
    limit = bench.limit(0.02)
    return bench.race(
        {name: partial(seconds_each, r.take, cycle(batches), limit) for name, r in readers.items()},
        rounds=9,
    )


def _threaded(bench: Bench, reader: Reader, data: Data) -> float:
    """The time for a batch while two threads share a reader."""

    def take_all(batches: np.ndarray) -> None:
        for rows in batches:
            reader.take(rows)

    count = max(2, int(bench.limit(0.02) / seconds(reader.take, np.arange(BATCH) * 2)))
    shares = np.random.default_rng().integers(0, data.count, (2, count, BATCH))
    with ThreadPoolExecutor(2) as pool:
        return seconds(lambda: list(pool.map(take_all, shares))) / (2 * count)

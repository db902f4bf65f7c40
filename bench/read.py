"""Reading from the page cache: at random, on the first pass, and in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from bench.harness import Bench, shuffled
from bench.report import Row, faster, within
from bench.stores import BATCH, Colsnap, Reader, Store
from bench.timing import Sampler, seconds_each
from bench.workloads import Data

SCAN_BATCHES = 200
SCAN_TARGETS = {"small": [faster(20, "tf.data")], "images": [faster(3, "tf.data")]}


def run(bench: Bench) -> Iterator[Row]:
    for data in bench.workloads():
        stores = bench.stores(data, random=True)
        targets = [faster(2), within(1.25)]
        with ExitStack() as stack:
            readers = {s.name: stack.enter_context(bench.warm(s, data)) for s in stores}
            gets = {name: singles(bench, reader, data) for name, reader in readers.items()}
            yield Row("one random element", data.name, bench.race(gets, 15), targets)
            takes = {name: _takes(bench, reader, data) for name, reader in readers.items()}
            yield Row(f"{BATCH} random elements", data.name, bench.race(takes, 15), targets)

        many = min(1000, data.count // 8) if bench.quick else 1000
        cases = {"colsnap": (sharded(data, many), data), "1 shard": (sharded(data, 1), data)}
        figures = random_batches(bench, cases)
        one = {"1 shard": figures.pop("1 shard")}
        work = f"{BATCH} random, {shard_count(bench, *cases['colsnap']):,} shards"
        yield Row(work, data.name, figures, [within(1.5, "1 shard")], one)

        epoch = shuffled(data.count)
        passes = {
            s.name: partial(_first_pass, bench, s, bench.cached(s, data), epoch) for s in stores
        }
        yield Row("first shuffled pass, a batch", data.name, bench.race(passes, 5), [faster(1)])
        yield from _scans(bench, data)


def sharded(data: Data, shards: int) -> Colsnap:
    """colsnap, cutting the data into about that many shards."""
    return Colsnap(
        data.workload, shard_size=data.nbytes // shards if shards > 1 else 2 * data.nbytes
    )


def shard_count(bench: Bench, store: Colsnap, data: Data) -> int:
    return len(list(bench.built(store, data).glob("shards/*")))


def random_batches(bench: Bench, cases: Mapping[str, tuple[Store, Data]]) -> dict[str, float]:
    """The time for a warm random batch in each case."""
    with ExitStack() as stack:
        samplers = {
            name: _takes(bench, stack.enter_context(bench.warm(store, data, limit=5)), data)
            for name, (store, data) in cases.items()
        }
        return bench.race(samplers, 15)


def singles(bench: Bench, reader: Reader, data: Data) -> Sampler:
    # The clock is read once for a run of elements, as it costs a good part of what one does.
    get, run = reader.get, 32
    runs = cycle(np.random.default_rng(0).integers(0, data.count, (4096, run)).tolist())

    def read(indices: list[int]) -> None:
        for index in indices:
            get(index)

    return lambda: seconds_each(read, runs, bench.limit(0.02)) / run


def _takes(bench: Bench, reader: Reader, data: Data) -> Sampler:
    batches = cycle(shuffled(data.count))  # goes on between rounds, to stay out of the CPU's cache
    return lambda: seconds_each(reader.take, batches, bench.limit(0.03))


def _first_pass(bench: Bench, store: Store, path: Path, epoch: list[np.ndarray]) -> float:
    with closing(store.open(path, "random")) as reader:
        return seconds_each(store.workload.touch, map(reader.take, epoch), bench.limit(1.5))


def scan(batches: Callable[[], Iterator[Any]], data: Data) -> float:
    begun = perf_counter()
    for batch in islice(batches(), SCAN_BATCHES):
        data.workload.touch(batch)
    return (perf_counter() - begun) / min(SCAN_BATCHES, data.count / BATCH)


def _scans(bench: Bench, data: Data) -> Iterator[Row]:
    def first(store: Store, path: Path) -> float:
        with closing(store.open(path, "sequential")) as reader:
            return scan(reader.scan, data)

    stores, targets = bench.stores(data), SCAN_TARGETS.get(data.name, [])
    fresh = {s.name: partial(first, s, bench.cached(s, data)) for s in stores}
    yield Row("sequential batch, first pass", data.name, bench.race(fresh, 5, 0.7), targets)
    with ExitStack() as stack:
        readers = {s.name: stack.enter_context(bench.warm(s, data, "sequential")) for s in stores}
        later = {name: partial(scan, reader.scan, data) for name, reader in readers.items()}
        yield Row("sequential batch, later pass", data.name, bench.race(later, 5, 0.7), targets)

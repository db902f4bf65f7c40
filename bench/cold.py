"""Reading from the disk: with nothing cached, and with more data than memory."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from functools import partial
from itertools import cycle
from pathlib import Path

from bench import system
from bench.harness import Bench, shuffled
from bench.report import Row, faster, within
from bench.stores import BATCH, STORES, Colsnap, Store
from bench.timing import Sampler, seconds, seconds_each
from bench.workloads import WORKLOADS, Data

LARGE_ELEMENT = 8 << 10
MEMORY_CAP = 96 << 20


def run(bench: Bench) -> Iterator[Row | str]:
    for data in bench.workloads():
        yield from _random(bench, data)
        yield _sequential(bench, data)
    for data in bench.workloads("images") if bench.quick else bench.workloads("tokens", "images"):
        yield from _beyond_memory(bench, data)


def _random(bench: Bench, data: Data) -> Iterator[Row]:
    fetched: dict[str, list[int]] = {}

    def sampler(store: Store) -> Sampler:
        path, batches = bench.built(store, data), cycle(shuffled(data.count))

        def sample() -> float:
            # Some stores load their index on opening and others on the first read, so both come
            # before the clock. The second eviction drops what that brought into the cache.
            system.evict(path)
            with closing(store.open(path, "cold")) as reader:
                reader.get(0)
                system.evict(path)
                system.warm_memory(data.nbytes)
                rows, before = next(batches), system.bytes_read()
                taken = seconds(reader.take, rows)
                fetched.setdefault(store.name, []).append(system.bytes_read() - before)
            return taken

        return sample

    times = bench.race({s.name: sampler(s) for s in bench.stores(data, random=True)}, 9)
    sizes = {name: statistics.median(counts) for name, counts in fetched.items()}
    if not any(sizes.values()):
        raise system.Unavailable("nothing was read from a disk; choose another --dir")
    yield Row(f"cold, {BATCH} random elements", data.name, times, [faster(2)])
    targets = [within(1.5, "the bytes asked for")] if data.row_bytes > LARGE_ELEMENT else []
    asked = {"the bytes asked for": BATCH * data.row_bytes} if targets else {}
    yield Row(f"cold, {BATCH} random, bytes read", data.name, sizes, targets, asked, "B")


def _sequential(bench: Bench, data: Data) -> Row:
    store = Colsnap(data.workload)
    path = bench.built(store, data)

    def scan() -> None:
        with closing(store.open(path, "sequential")) as reader:
            for _ in reader.scan():
                pass

    def cold(work: partial[None]) -> float:
        system.evict(path)
        system.warm_memory(2 * data.nbytes)
        return seconds(work)

    works = {"colsnap": partial(scan), "reading the files": partial(system.read_through, path)}
    times = bench.race({name: partial(cold, work) for name, work in works.items()}, 7, 3)
    ours = {"colsnap": times.pop("colsnap")}
    return Row("cold sequential pass", data.name, ours, [within(1.2, "reading the files")], times)


def _beyond_memory(bench: Bench, data: Data) -> Iterator[Row | str]:
    cap = MEMORY_CAP // 4 if bench.quick else MEMORY_CAP
    data = data.resized(int(4 * cap / data.row_bytes))
    times = {}
    with system.memory_cap(cap) as group:
        for store in bench.stores(data, random=True):
            path = bench.built(store, data)
            system.evict(path)  # cached pages would be charged to whoever read them first
            try:
                times[store.name] = system.in_child(
                    _second_epoch, store.name, data.name, data.count, path, group, bench.limit(1)
                )
            except BrokenProcessPool:
                yield f"{store.name} is left out: it died under a cap of {cap >> 20} MiB"
            bench.discard(store, data)
    yield Row("second epoch, 4x memory, a batch", data.name, times, [faster(2)])


def _second_epoch(
    name: str, workload: str, count: int, path: Path, group: Path, limit: float
) -> float:
    store = STORES[name](WORKLOADS[workload])
    epoch = shuffled(count)
    with closing(store.open(path, "cold")) as reader:  # loads its code outside the cap
        reader.get(0)
    system.evict(path)
    system.keep_freed_memory()
    system.join(group)
    with closing(store.open(path, "cold")) as reader:
        # A store too slow to finish its first epoch has long filled its cache when it stops.
        first = iter(epoch)
        if seconds_each(reader.take, first, limit) * len(epoch) < 10 * limit:
            for rows in first:
                reader.take(rows)
        second = cycle(shuffled(count, seed=1))
        return statistics.median(seconds_each(reader.take, second, limit / 3) for _ in range(3))

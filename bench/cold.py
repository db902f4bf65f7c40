"""Reading from the disk, with nothing cached."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import cycle

from bench import system
from bench.harness import Bench, shuffled
from bench.report import Row, faster, within
from bench.stores import BATCH, Colsnap, Store
from bench.timing import Sampler, seconds
from bench.workloads import Data

LARGE_ELEMENT = 8 << 10


def run(bench: Bench) -> Iterator[Row | str]:
    for data in bench.workloads():
        yield from _random(bench, data)
        yield _sequential(bench, data)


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

"""Reading five times as much data as a cgroup has memory, in the steady state."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from itertools import count, cycle, pairwise
from pathlib import Path
from time import perf_counter, process_time
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

import colsnap
from bench import system
from bench.harness import Bench
from bench.report import Row, faster, within
from bench.stores import BATCH, STORES, Colsnap
from bench.workloads import WORKLOADS, Data
from colsnap.dataset import source_of
from colsnap.engine.storage import aio
from colsnap.index.runs import group

CAPS = (256 << 20, 1 << 30)
TIMES_MEMORY = 5
WARM_UP, WARM_UP_IN_ORDER, MEASURED = 30, 6, 4  # seconds
SECTOR = 4096


class Cost(NamedTuple):
    """What one batch takes."""

    wall: float
    cpu: float
    disk: float


def run(bench: Bench) -> Iterator[Row | str]:
    for cap in CAPS[:1] if bench.quick else CAPS:
        for data in bench.workloads("small", "tokens", "images", "encoded"):
            cap = 48 << 20 if bench.quick else cap
            yield from _rows(bench, data.resized(int(TIMES_MEMORY * cap / data.row_bytes) + 1), cap)


def _rows(bench: Bench, data: Data, cap: int) -> Iterator[Row]:
    with system.memory_cap(cap) as cgroup:

        def measure(job: Callable[..., Any], path: Path, warm_up: float, *args: Any) -> Any:
            system.evict(path)  # cached pages would be charged to whoever read them first
            clock = Clock(cgroup, bench.limit(warm_up), bench.limit(MEASURED))
            return system.in_child(job, clock, path, *args)

        path = bench.built(store := Colsnap(data.workload), data)
        ours, taken = measure(_shuffled, path, WARM_UP)
        unmapped, _ = measure(_shuffled, path, WARM_UP_IN_ORDER, False)
        bare, requests = measure(_bare, path, 1)
        in_order, blocks = (measure(iterated, path, WARM_UP_IN_ORDER, s) for s in (False, "blocks"))
        files = measure(_files, path, 2, data.count)
        bench.discard(store, data)
        costs = {"colsnap": ours}
        if "arrayrecord" in bench.store_names:
            path = bench.built(peer := STORES["arrayrecord"](data.workload), data)
            costs["arrayrecord"] = measure(array_record, path, WARM_UP, data.name, data.count)
            bench.discard(peer, data)

    def row(work: str, figures: dict[str, float], *more: Any, **options: Any) -> Row:
        return Row(f"{cap >> 20} MiB, {work}", data.name, figures, *more, **options)

    def per_byte(cost: Cost) -> float:
        return round(cost.disk / BATCH / data.row_bytes, 2)

    large = data.name != "small"
    yield row("shuffled", {name: cost.wall for name, cost in costs.items()}, [faster(1)])
    cpu = {name: cost.cpu for name, cost in costs.items()}
    yield row("shuffled, CPU", cpu, [faster(2)] if large else [])
    floors = {"bare direct reads": bare.wall, "their requests alone": requests.wall}
    targets = [within(1.25, "bare direct reads")] if large else []
    yield row("shuffled, against the disk", {"colsnap": ours.wall}, targets, floors)
    yield row("shuffled, mmap=False", {"colsnap": unmapped.wall}, [], {"mapped": ours.wall})
    same = [within(1, "ds[indices]")]
    yield row("iterate", {"colsnap": ours.wall}, same, {"ds[indices]": taken.wall})
    reading = [within(1.3, "reading the files")], {"reading the files": files.wall}
    yield row("in order", {"colsnap": in_order.wall}, *reading)
    yield row("blocks", {"colsnap": blocks.wall}, *reading)
    others = {"ds[indices]": taken, "in order": in_order, "blocks": blocks}
    yield row(
        "disk bytes for each byte used",
        {name: per_byte(cost) for name, cost in costs.items()},
        [within(1.01, "ds[indices]")],  # other rows are drawn
        {name: per_byte(cost) for name, cost in others.items()},
        unit="",
    )


class Clock(NamedTuple):
    cgroup: Path
    warm_up: float
    measured: float

    def start(self) -> None:
        """From here on, memory is capped."""
        system.keep_freed_memory()
        system.join(self.cgroup)

    def cost(self, batches: Iterator[Any], warm: bool = False) -> Cost:
        for seconds in (0 if warm else self.warm_up, self.measured):
            steps, before = 0, np.array([perf_counter(), process_time(), system.bytes_read()])
            while not steps or perf_counter() < before[0] + seconds:
                next(batches)
                steps += 1
        after = np.array([perf_counter(), process_time(), system.bytes_read()])
        return Cost(*((after - before) / steps).tolist())


def _draws(size: int) -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    return (random.integers(0, size, BATCH) for _ in count())


def _shuffled(clock: Clock, path: Path, mmap: bool = True) -> tuple[Cost, Cost | None]:
    clock.start()
    ds = colsnap.open(path, mmap=mmap)
    cost = clock.cost(ds.iterate(BATCH, shuffle=True, epochs=None))
    return cost, clock.cost(map(ds.__getitem__, _draws(len(ds))), warm=True) if mmap else None


def iterated(clock: Clock, path: Path, shuffle: bool | str) -> Cost:
    clock.start()
    return clock.cost(colsnap.open(path).iterate(BATCH, shuffle=shuffle, epochs=None))


def array_record(clock: Clock, path: Path, workload: str, size: int) -> Cost:
    reader = STORES["arrayrecord"](WORKLOADS[workload]).open(path, "cold")
    reader.get(0)
    clock.start()  # only now, since its index alone could fill the cap
    return clock.cost(map(reader.take, _draws(size)))


def _files(clock: Clock, path: Path, size: int) -> Cost:
    def megabytes() -> Iterator[None]:
        buffer = bytearray(1 << 20)
        for name in cycle(system.files(path)):
            with open(name, "rb", buffering=0) as file:
                while file.readinto(buffer):
                    yield

    clock.start()
    cost = clock.cost(megabytes())
    return Cost(*(np.array(cost) * BATCH * system.size(path) / size / cost.disk).tolist())


def _bare(clock: Clock, path: Path) -> tuple[Cost, Cost]:
    """One direct request for each row of the largest column, a batch ahead, all planned before.

    Gives the cost with each row then hashed and copied, and without.
    """
    plans = [_plan(*batch) for batch in _places(path).reshape(3, -1, BATCH).swapaxes(0, 1)]
    room = max(int(requests["size"].sum()) for requests, _ in plans)

    def batches(used: bool) -> Iterator[Any]:
        queues = [aio.Queue.borrow(batches, BATCH) for _ in range(2)]

        def started() -> Iterator[Any]:
            for queue, (requests, bounds) in zip(cycle(queues), cycle(plans)):
                buffer, requests = queue.buffer(room), requests.copy()
                requests["address"] += buffer.ctypes.data
                assert queue.submit(requests) == BATCH
                yield queue, buffer.data, bounds

        for (queue, data, bounds), _ in pairwise(started()):
            assert queue.reap(BATCH)[1].min() > 0
            rows = [data[start:stop] for start, stop in bounds.tolist()] if used else []
            yield list(map(xxh3_64_intdigest, rows)), list(map(bytes, rows))

    clock.start()
    return clock.cost(batches(True)), clock.cost(batches(False))


def _places(path: Path) -> np.ndarray:
    """For many random rows of the largest column: an open file, an offset and a size."""
    shards = source_of(colsnap.open(path)).tables[0].shards
    sizes = shards.groups[0].group.sizes
    numbers, rows = shards.runs.find(
        np.random.default_rng(0).integers(0, shards.runs.total, 1 << 19)
    )
    places = np.empty((3, len(rows)), np.int64)
    for number, own in group(numbers):
        segment = shards.open(number).segments[max(sizes, key=sizes.__getitem__)]
        starts, stops = segment.item_bounds(rows[own]).T * segment.layout.dtype.itemsize
        places[0, own] = os.open(shards.file(number).path, os.O_RDONLY | os.O_DIRECT)
        places[1:, own] = segment.parts["values"].offset + starts, stops - starts
    return places


def _plan(files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> tuple[Any, np.ndarray]:
    requests, skews = np.zeros(BATCH, aio.REQUEST), offsets % SECTOR
    requests["descriptor"], requests["offset"] = files, offsets - skews
    requests["size"] = lengths = (sizes + skews + SECTOR - 1) // SECTOR * SECTOR
    requests["address"] = starts = lengths.cumsum() - lengths
    return requests, np.stack([starts + skews, starts + skews + sizes], 1)

"""Streaming from a bucket: a first epoch, a resume, and how well a step is mixed."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import islice
from time import perf_counter, sleep
from typing import Any

import numpy as np

import colsnap
from bench import streamers, system
from bench.harness import Bench
from bench.remote import DELAY, Far, far_server
from bench.report import Row, faster, within
from bench.stores import BATCH, Colsnap
from bench.timing import seconds
from bench.workloads import Data
from colsnap.engine.storage import locate

BYTES = 400_000_000
PART = 8 << 20  # of a bare download
LABELS = 1000


def run(bench: Bench) -> Iterator[Row]:
    with far_server(bench) as far:
        for data in bench.workloads("small", "tokens", "images"):
            as_it_is = bench.quick or data.name == "small"  # which the peers take long enough over
            yield from _against_peers(
                far, data if as_it_is else data.resized(int(BYTES / data.row_bytes))
            )


def uploaded(far: Far, data: Data) -> tuple[str, list[Any]]:
    """The data's address, and the name and size of each file."""
    path = far.bench.built(store := Colsnap(data.workload), data)
    url = far.upload(path)
    files = [(str(file.relative_to(path)), file.stat().st_size) for file in system.files(path)]
    far.bench.discard(store, data)
    return url, files


def drain(batches: Iterable[Any]) -> None:
    for _ in batches:
        pass


def _against_peers(far: Far, data: Data) -> Iterator[Row]:
    bench, touch, (url, files) = far.bench, data.workload.touch, uploaded(far, data)

    @cache
    def state_at(start: int) -> dict[str, Any]:
        ds = colsnap.open(url, storage_options=far.direct)
        return ds.iterate(BATCH, "lanes", start=start, world_size=2, uneven="drop").state_dict()

    def ours(start: int = 0) -> Iterator[Any]:
        """An epoch on one machine, or the rest of one that two began, on one of three."""
        steps = far.open(url).iterate(BATCH, "lanes", world_size=3 if start else 1, uneven="drop")
        if start:
            steps.load_state_dict(state_at(start))
        return steps

    def epoch(batches: Callable[[], Iterator[Any]]) -> float:
        far.empty_cache()
        return seconds(lambda: drain(map(touch, batches()))) * BATCH / data.count

    def first_batch(batches: Callable[[int], Iterator[Any]], share: float) -> float:
        state_at(start := int(share * data.count) // BATCH * BATCH)
        far.empty_cache()
        began, steps = perf_counter(), batches(start)
        next(steps)
        taken = perf_counter() - began
        steps.close()
        _let_downloads_end(far)
        return taken

    sides = {"colsnap": ours} | {n: p.batches for n, p in streamers.installed(far, data).items()}
    samplers = {name: partial(epoch, batches) for name, batches in sides.items()}
    samplers["bare"] = lambda: _bare_download(far, url, files) * BATCH / data.count
    times = bench.race(samplers, 3, 12)
    bare = {"a bare download": times.pop("bare")}
    targets = [faster(2), within(1.15, "a bare download")]
    yield Row("First epoch, a batch", data.name, times, targets, bare)

    resumes = {}
    for share in (0.1, 0.9):
        samplers = {name: partial(first_batch, batches, share) for name, batches in sides.items()}
        resumes[share] = bench.race(samplers, 3, 5)
        yield Row(
            f"First batch after a resume at {share:.0%}", data.name, resumes[share], [faster(1)]
        )

    if data.name == "small":  # whose ids rise, and so stand for sorted labels
        labels = {
            name: statistics.mean(
                len(set(np.asarray(batch["id"]) * LABELS // data.count))
                for batch in islice(batches(), 200)
            )
            for name, batches in sides.items()
        }
        counts = {name: round(found) for name, found in labels.items()}
        ours = {"colsnap": counts.pop("colsnap")}
        yield Row(f"Labels in a step, of {LABELS} sorted", data.name, ours, [], counts, "")


def _let_downloads_end(far: Far) -> None:
    before = None
    while before != (before := far.relay(DELAY)):
        sleep(0.15)


def _bare_download(far: Far, url: str, files: list[Any]) -> float:
    """Every file into the cache's folder, in parts, with nothing checked or read."""
    root, folder = locate(url, far.options), far.empty_cache()
    folder.mkdir()

    def fetch(numbered: tuple[int, tuple[str, int, int]]) -> None:
        number, (name, start, stop) = numbered
        (folder / str(number)).write_bytes((root / name).download(start, stop))

    parts = [
        (name, at, min(size, at + PART)) for name, size in files for at in range(0, size, PART)
    ]
    with ThreadPoolExecutor(16) as pool:
        return seconds(lambda: drain(pool.map(fetch, enumerate(parts))))

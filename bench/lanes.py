"""Many machines on one bucket: the bytes that they fetch, a first epoch, and a resume."""

from __future__ import annotations

import multiprocessing
import statistics
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from importlib.util import find_spec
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

TRAFFIC_BYTES, EPOCH_BYTES = 800_000_000, 400_000_000
MACHINES = (2, 3, 4, 8)
STEP = 32  # elements for each machine
PART = 8 << 20  # of a bare download
LABELS = 1000


def run(bench: Bench) -> Iterator[Row]:
    with far_server(bench) as far:
        for data in bench.workloads("small", "tokens", "images"):
            large, medium = (
                data if bench.quick else data.resized(int(size / data.row_bytes))
                for size in (TRAFFIC_BYTES, EPOCH_BYTES)
            )
            yield from _traffic(far, large)
            yield from _against_peers(far, data if data.name == "small" else medium)


def _uploaded(far: Far, data: Data) -> tuple[str, list[Any]]:
    """The data's address, and the name and size of each file."""
    path = far.bench.built(store := Colsnap(data.workload), data)
    url = far.upload(path)
    files = [(str(file.relative_to(path)), file.stat().st_size) for file in system.files(path)]
    far.bench.discard(store, data)
    return url, files


def _drain(batches: Iterable[Any]) -> None:
    for _ in batches:
        pass


def _traffic(far: Far, data: Data) -> Iterator[Row]:
    url, files = _uploaded(far, data)
    size = sum(size for _, size in files)

    def fetched(what: str, work: Callable[[], Any], most: float | None) -> Row:
        before = far.relay(0)[1]
        work()
        times = round((far.relay(DELAY)[1] - before) / size, 3)
        targets = [within(most, "the dataset")] if most else []
        return Row(f"Bytes, {what}", data.name, {"colsnap": times}, targets, {"the dataset": 1}, "")

    def machines(count: int, **more: Any) -> None:
        for rank in range(count):
            ds = far.open(url, **more)
            _drain(ds.iterate(STEP, "lanes", rank=rank, world_size=count, uneven="drop"))

    def mixed(count: int) -> None:
        for rank in range(count):
            ds, shares = far.open(url), np.array([0, 0.1, 0.4, 1])
            cuts = (shares * len(ds)).astype(int).tolist()
            parts = map(ds.select, map(slice, cuts, cuts[1:]))
            steps = colsnap.mix(parts, np.diff(shares)).iterate(
                STEP, "lanes", rank=rank, world_size=count
            )
            _drain(islice(steps, len(ds) // (STEP * count)))

    for count in MACHINES:
        yield fetched(f"{count} machines", partial(machines, count), 1.15)
    yield fetched("a cache of a fifth", partial(machines, 1, cache_size=size // 5), 1.25)
    yield fetched("a mix of three on 4 machines", partial(mixed, 4), None)
    if find_spec("torch"):
        for shuffle in ("lanes", "blocks", False, True) if data.name == "images" else ["lanes"]:
            work = partial(_ranks_of_a_machine, far, url, shuffle)
            yield fetched(f"4 ranks of 2 workers, shuffle={shuffle}", work, 1.1)
        work = partial(_ranks_of_a_machine, far, url, "lanes", cache_size=size // 5)
        yield fetched("the same with lanes, and a cache of a fifth", work, 1.25)


def _ranks_of_a_machine(far: Far, url: str, shuffle: bool | str, **more: Any) -> None:
    ds = far.open(url, **more)
    with ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool:
        _drain(pool.map(partial(_rank, ds, shuffle), range(4)))


def _rank(ds: colsnap.Dataset, shuffle: bool | str, rank: int) -> None:
    from colsnap.torch import Loader

    options = {"rank": rank, "world_size": 4, "uneven": "drop", "multiprocessing_context": "fork"}
    with Loader(ds, STEP, shuffle=shuffle, num_workers=2, **options) as loader:
        _drain(loader)


def _against_peers(far: Far, data: Data) -> Iterator[Row]:
    bench, touch, (url, files) = far.bench, data.workload.touch, _uploaded(far, data)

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
        return seconds(lambda: _drain(map(touch, batches()))) * BATCH / data.count

    def first_batch(batches: Callable[[int], Iterator[Any]], share: float) -> float:
        far.empty_cache()
        state_at(start := int(share * data.count) // BATCH * BATCH)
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
        for name, found in labels.items():
            work = f"Of {LABELS} sorted labels, those in a step: {name}"
            yield Row(work, data.name, {"colsnap": round(found)}, unit="")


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
        return seconds(lambda: _drain(pool.map(fetch, enumerate(parts))))

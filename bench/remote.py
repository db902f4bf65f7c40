"""Reading from an S3 server on loopback, with a delay added to each request."""

from __future__ import annotations

import math
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import colsnap
from bench import s3
from bench.harness import Bench, shuffled
from bench.report import Row, faster, within
from bench.stores import BATCH, Colsnap
from bench.stores.tables import Lance
from bench.timing import seconds, seconds_each
from bench.workloads import Data
from colsnap.engine.storage.client import CONCURRENCY

DELAY = 0.02
LONGER = 1.0  # long enough to hide the server's own work


@dataclass
class Far:
    """The server as seen through the delay."""

    bench: Bench
    direct: dict[str, Any]
    options: dict[str, Any]
    relay: Callable[[float], list[int]]  # sets the delay, and counts requests and bytes so far

    def delay(self, length: float) -> int:
        return self.relay(length)[0]

    def upload(self, folder: Path) -> str:
        return s3.upload(folder, self.direct["endpoint"])

    def empty_cache(self) -> Path:
        shutil.rmtree(cache := self.bench.folder / "downloads", ignore_errors=True)
        return cache

    def open(self, url: str, cache: Path | None = None, **more: Any) -> colsnap.Dataset:
        """The dataset, by default with an empty cache."""
        options = {**self.options, "cache_dir": cache or self.empty_cache(), **more}
        return colsnap.open(url, storage_options=options)


@contextmanager
def far_server(bench: Bench) -> Iterator[Far]:
    with s3.server(bench.scratch()) as port:
        command, pipe = [sys.executable, "-m", "bench.delay", str(port)], subprocess.PIPE
        with subprocess.Popen(command, 0, stdin=pipe, stdout=pipe) as relay:
            options = s3.options(int(relay.stdout.readline()))

            def delay(length: float) -> list[int]:
                relay.stdin.write(b"%f\n" % length)
                return list(map(int, relay.stdout.readline().split()))

            delay(DELAY)
            endpoint = {"AWS_ENDPOINT_URL": options["endpoint"], "AWS_ALLOW_HTTP": "true"}
            with mock.patch.dict(os.environ, s3.ENVIRONMENT | endpoint):
                yield Far(bench, s3.options(port), options, delay)


def run(bench: Bench) -> Iterator[Row]:
    with far_server(bench) as far:
        for data in bench.workloads("small", "tokens", "images"):
            path = bench.cached(Colsnap(data.workload), data)
            url = far.upload(path)
            yield from _round_trips(far, url, data)
            yield from _first_epoch(far, url, data)
            yield _second_epoch(far, url, path, data)


def _round_trips(far: Far, url: str, data: Data) -> Iterator[Row]:
    """Round trips in a row are counted from how much longer the work takes with a longer delay."""

    def one_element() -> float:
        return seconds(lambda: far.open(url)[data.count // 2])

    def batch(delay: float) -> tuple[float, int]:
        ds = far.open(url)
        ds[[0, -1]]  # fetches the indexes
        before = far.delay(delay)
        return seconds(ds.__getitem__, shuffled(data.count)[0]), far.delay(DELAY) - before

    taken = statistics.median(one_element() for _ in range(5))
    far.delay(DELAY + LONGER)
    trips = round((one_element() - taken) / LONGER)
    far.delay(DELAY)
    yield Row("S3: open and one element", data.name, {"colsnap": taken})
    yield _trips("S3: the same, trips in a row", data, trips, 4)

    taken, count = sorted(batch(DELAY) for _ in range(3))[1]
    yield Row(f"S3: {BATCH} random", data.name, {"colsnap": taken})
    trips = round((batch(DELAY + 2 * LONGER)[0] - batch(DELAY + LONGER)[0]) / LONGER)
    yield _trips("S3: the same, trips in a row", data, trips, math.ceil(count / CONCURRENCY) + 1)


def _trips(work: str, data: Data, found: int, allowed: int) -> Row:
    return Row(
        work, data.name, {"colsnap": found}, [within(1, "allowed")], {"allowed": allowed}, ""
    )


def _first_epoch(far: Far, url: str, data: Data) -> Iterator[Row]:
    """The time for a batch, with opening, and with nothing cached."""
    bench, touch, steps = far.bench, data.workload.touch, data.count / BATCH

    def epoch(batches: Callable[[], Iterator[Any]]) -> float:
        return seconds(lambda: [touch(batch) for batch in batches()]) / steps

    sides = {"colsnap": partial(epoch, lambda: far.open(url).iterate(BATCH, shuffle="lanes"))}
    if "lance" in bench.store_names:
        import lance

        store = Lance(data.workload)
        table = lance.dataset(far.upload(bench.built(store, data)))
        takes = map(store.many, map(table.take, shuffled(data.count)))
        sides["lance"] = partial(
            seconds_each, touch, takes, bench.limit(1.5)
        )  # an epoch is too long
    times = bench.race(sides, 3, 3)
    yield Row("S3: first epoch, a batch", data.name, times, [faster(2, "lance")])


def _second_epoch(far: Far, url: str, path: Path, data: Data) -> Row:
    sides = {"colsnap": far.open(url), "local": colsnap.open(path)}

    def epoch(ds: colsnap.Dataset) -> float:
        return seconds_each(data.workload.touch, ds.iterate(BATCH, shuffle="lanes"), math.inf)

    for ds in sides.values():
        epoch(ds)
    times = far.bench.race({name: partial(epoch, ds) for name, ds in sides.items()}, 5)
    ours = {"colsnap": times.pop("colsnap")}
    return Row("S3: second epoch, a batch", data.name, ours, [within(1.3, "local")], times)

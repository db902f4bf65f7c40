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
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import colsnap
from bench import s3, training
from bench.harness import Bench, shuffled
from bench.report import Row, faster, within
from bench.stores import BATCH, Colsnap
from bench.stores.records import Packing
from bench.stores.tables import Lance
from bench.timing import seconds, seconds_each
from bench.workloads import Data
from colsnap.engine.storage import locate, staging
from colsnap.engine.storage.client import CONCURRENCY

DELAY = 0.02
LONGER = 1.0  # long enough to hide the server's own work


@dataclass
class Far:
    """The server as seen through the delay."""

    bench: Bench
    direct: dict[str, Any]
    options: dict[str, Any]
    delay: Callable[[float], int]  # sets it, and counts the requests so far

    def upload(self, folder: Path) -> str:
        url = f"s3://{s3.BUCKET}/{folder.name}"
        with staging.drafted(place := locate(url, self.direct)) as draft:
            shutil.copytree(folder, draft.path)
            staging.install(draft, place, ())
        return url

    def open(self, url: str, cache: Path | None = None) -> colsnap.Dataset:
        """The dataset, by default with an empty cache."""
        if cache is None:
            shutil.rmtree(cache := self.bench.folder / "downloads", ignore_errors=True)
        return colsnap.open(url, storage_options={**self.options, "cache_dir": cache})


@contextmanager
def _far(bench: Bench) -> Iterator[Far]:
    with s3.server(bench.scratch()) as port:
        command, pipe = [sys.executable, "-m", "bench.delay", str(port)], subprocess.PIPE
        with subprocess.Popen(command, 0, stdin=pipe, stdout=pipe) as relay:
            options = s3.options(int(relay.stdout.readline()))

            def delay(length: float) -> int:
                relay.stdin.write(b"%f\n" % length)
                return int(relay.stdout.readline())

            delay(DELAY)
            endpoint = {"AWS_ENDPOINT_URL": options["endpoint"], "AWS_ALLOW_HTTP": "true"}
            with mock.patch.dict(os.environ, s3.ENVIRONMENT | endpoint):
                yield Far(bench, s3.options(port), options, delay)


def run(bench: Bench) -> Iterator[Row]:
    with _far(bench) as far:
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
    yield Row(f"S3: {BATCH} random, {count} requests", data.name, {"colsnap": taken})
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

    sides = {"colsnap": partial(epoch, lambda: far.open(url).iterate(BATCH, shuffle="blocks"))}
    if "lance" in bench.store_names:
        import lance

        store = Lance(data.workload)
        table = lance.dataset(far.upload(bench.built(store, data)))
        takes = map(store.many, map(table.take, shuffled(data.count)))
        sides["lance"] = partial(
            seconds_each, touch, takes, bench.limit(1.5)
        )  # an epoch is too long
    if find_spec("litdata"):
        local = training.litdata_dataset(bench, data)
        # Its client refuses a plain http:// endpoint, and takes no option for that.
        import_module("litdata.streaming.downloader")._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
        remote, unpack = far.upload(Path(local.args[0])), Packing(data.workload).many

        def streamed() -> Iterator[Any]:
            shutil.rmtree(cache := bench.folder / "litdata", ignore_errors=True)
            records = iter(local.func(remote, str(cache), shuffle=True))
            while some := list(islice(iter(records.__next__, None), BATCH)):
                yield unpack(some)
                if len(some) < BATCH:
                    return

        sides["litdata"] = partial(epoch, streamed)
    times = bench.race(sides, 3, 3)
    ours = times.pop("colsnap")
    for peer, taken in times.items():
        target = faster(2 if peer == "lance" else 1, peer)
        yield Row("S3: first epoch, a batch", data.name, {"colsnap": ours, peer: taken}, [target])


def _second_epoch(far: Far, url: str, path: Path, data: Data) -> Row:
    sides = {"colsnap": far.open(url), "local": colsnap.open(path)}

    def epoch(ds: colsnap.Dataset) -> float:
        return seconds_each(data.workload.touch, ds.iterate(BATCH, shuffle="blocks"), math.inf)

    for ds in sides.values():
        epoch(ds)
    times = far.bench.race({name: partial(epoch, ds) for name, ds in sides.items()}, 5)
    ours = {"colsnap": times.pop("colsnap")}
    return Row("S3: second epoch, a batch", data.name, ours, [within(1.3, "local")], times)

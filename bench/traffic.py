"""The bytes that an epoch fetches from a bucket, counted at the server, over the dataset's size."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import islice
from typing import Any

import numpy as np

import colsnap
from bench.harness import Bench
from bench.lanes import drain, uploaded
from bench.remote import DELAY, Far, far_server
from bench.report import Row, within
from bench.workloads import Data

BYTES = 800_000_000
MACHINES = (2, 3, 4, 8)
STEP = 32  # elements for each machine


def run(bench: Bench) -> Iterator[Row]:
    with far_server(bench) as far:
        for data in bench.workloads("small", "tokens", "images"):
            yield from _traffic(
                far, data if bench.quick else data.resized(int(BYTES / data.row_bytes))
            )


def _traffic(far: Far, data: Data) -> Iterator[Row]:
    url, files = uploaded(far, data)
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
            drain(ds.iterate(STEP, "lanes", rank=rank, world_size=count, uneven="drop"))

    def mixed(count: int) -> None:
        for rank in range(count):
            ds, shares = far.open(url), np.array([0, 0.1, 0.4, 1])
            cuts = (shares * len(ds)).astype(int).tolist()
            parts = map(ds.select, map(slice, cuts, cuts[1:]))
            steps = colsnap.mix(parts, np.diff(shares)).iterate(
                STEP, "lanes", rank=rank, world_size=count
            )
            drain(islice(steps, len(ds) // (STEP * count)))

    for count in MACHINES:
        yield fetched(f"{count} machines", partial(machines, count), 1.15)
    yield fetched("a cache of a fifth", partial(machines, 1, cache_size=size // 5), 1.25)
    yield fetched("a mix of three on 4 machines", partial(mixed, 4), None)
    if find_spec("torch"):
        for shuffle in ("lanes", "blocks", False, True) if data.name == "images" else ["lanes"]:
            work = partial(_ranks_of_a_machine, far, url, shuffle)
            yield fetched(f"4 ranks of 2 workers, shuffle={shuffle}", work, 1.1)
        work = partial(_ranks_of_a_machine, far, url, "lanes", cache_size=size // 5)
        yield fetched("4 ranks of 2 workers, a cache of a fifth", work, 1.25)


def _ranks_of_a_machine(far: Far, url: str, shuffle: bool | str, **more: Any) -> None:
    ds = far.open(url, **more)
    with ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool:
        drain(pool.map(partial(_rank, ds, shuffle), range(4)))


def _rank(ds: colsnap.Dataset, shuffle: bool | str, rank: int) -> None:
    from colsnap.torch import Loader

    options = {"rank": rank, "world_size": 4, "uneven": "drop", "multiprocessing_context": "fork"}
    with Loader(ds, STEP, shuffle=shuffle, num_workers=2, **options) as loader:
        drain(loader)

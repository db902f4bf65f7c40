"""A build that is bound by the CPU, on two workers and on one."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import colsnap
from bench import timing
from bench.harness import Bench
from bench.report import Row, faster
from bench.workloads import WrongValue

SPLITS = 16


def _make(count: int, split: int) -> Iterator[dict[str, Any]]:
    for number in range(split * count, (split + 1) * count):
        yield {"id": number, "value": sum(n * n % 7 for n in range(number, number + 2000))}


def _discard(count: int, split: int) -> int:
    return sum(1 for _ in _make(count, split))


def run(bench: Bench) -> Iterator[Row]:
    count = 50 if bench.quick else 9000

    def build(workers: int) -> float:
        path, make = bench.scratch(), partial(_make, count)
        call = partial(colsnap.build, path, make, range(SPLITS), workers=workers, progress=False)
        taken = timing.seconds(call)
        if colsnap.open(path)[:]["id"].tolist() != list(range(SPLITS * count)):
            raise WrongValue(f"a build on {workers} workers has the wrong elements")
        shutil.rmtree(path)
        return taken

    def bare() -> float:
        with ProcessPoolExecutor(2, get_context("fork")) as pool:
            return timing.seconds(lambda: list(pool.map(partial(_discard, count), range(SPLITS))))

    # The floor is two processes that only compute: it shows whether two cores were to be had.
    samplers = {"colsnap": partial(build, 2), "one worker": partial(build, 1), "floor": bare}
    times = bench.race(samplers, 3, 10)
    one = {"one worker": times.pop("one worker")}
    yield Row("build on two workers", "", times, [faster(1.8, "one worker")], one)

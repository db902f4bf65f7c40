"""Ten thousand commits of one shard each: what the last costs, and what upkeep costs then."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import mean
from unittest import mock

import numpy as np

import colsnap
from bench import timing
from bench.harness import Bench
from bench.report import Row, within
from bench.workloads import expect
from colsnap.engine.storage import Location

COMMITS = 10_000
SAMPLE = 100  # appends that are timed at each end: enough that some of them write a list
MOST_BYTES = 100e6
MOST_FILES = 5


def run(bench: Bench) -> Iterator[Row]:
    commits = COMMITS // 20 if bench.quick else COMMITS
    name, sample = f"{commits:,} commits", SAMPLE // 5 if bench.quick else SAMPLE
    fresh, tenth, whole = bench.scratch(), bench.scratch(), bench.scratch()
    for path, count in (tenth, commits // 10), (whole, commits - sample):
        for number in range(count):
            _append(path, number)
    # The two ends take turns, so that the disk's moods are the same for both.
    times = [
        (timing.seconds(_append, fresh, n), timing.seconds(_append, whole, commits - sample + n))
        for n in range(sample)
    ]
    first, last = map(mean, zip(*times, strict=True))
    yield Row("last appends", name, {"colsnap": last}, [within(2, "first")], {"first": first})

    files = [file for file in whole.glob("*/*") if file.suffix != ".shard"]
    size = {"colsnap": float(sum(file.stat().st_size for file in files))}
    yield Row("manifests and lists", name, size, [within(1, "limit")], {"limit": MOST_BYTES}, "B")

    with _files_read() as read:
        colsnap.open(whole)[commits // 2]
    used = {"colsnap": float(sum(not file.endswith(".shard") for file in read))}
    yield Row("of those, read to open", name, used, [within(1, "limit")], {"limit": MOST_FILES}, "")

    for work, call in ("versions", colsnap.versions), ("clean", partial(colsnap.clean, grace=0)):
        scaled = {"10 tenths": 10 * timing.seconds(call, tenth)}
        taken = {"colsnap": timing.seconds(call, whole)}
        yield Row(work, name, taken, [within(1.5, "10 tenths")], scaled)
    expect(colsnap.open(whole)[:]["id"], np.arange(commits), name)
    for path in fresh, tenth, whole:
        shutil.rmtree(path)


def _append(path: Path, number: int) -> None:
    colsnap.write(path, [{"id": number, "tokens": np.arange(1 + number % 7)}], mode="append")


@contextmanager
def _files_read() -> Iterator[set[str]]:
    """Collects the path of each file that is read through the storage layer."""
    found: set[str] = set()
    with (
        mock.patch.object(Location, "read", autospec=True, side_effect=Location.read) as whole,
        mock.patch.object(
            Location, "read_into", autospec=True, side_effect=Location.read_into
        ) as parts,
    ):
        yield found
    found.update(call.args[0].path for call in whole.call_args_list + parts.call_args_list)

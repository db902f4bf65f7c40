"""Starting in the middle: by position, and from a saved iterator."""

from __future__ import annotations

import json
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import colsnap
from bench.harness import Bench
from bench.report import Row, faster, within
from bench.stores import Colsnap, TfData
from bench.stores.tfdata import tensorflow
from bench.timing import Sampler
from bench.workloads import Data, expect

Start = Callable[[], Any]  # opens the data and returns the element at one position
POSITIONS = (0, 0.1, 0.5, 0.9, 0.999)


def run(bench: Bench) -> Iterator[Row]:
    for data in bench.workloads():
        path = bench.cached(Colsnap(data.workload), data)
        at = int(0.9 * data.count)
        for work, ours, theirs in (
            ("open and read", _skip, _tf_skip),
            ("restore and read", _restore, _tf_restore),
        ):
            samplers = {"colsnap": _sampler(ours(path, at), data, at, repeats=15)}
            if TfData.name in bench.store_names:
                store = TfData(data.workload)
                start = theirs(store, bench.cached(store, data), at, bench.scratch())
                samplers[store.name] = _sampler(start, data, at, repeats=1)
            # The target is for a million elements; tf.data's cost grows with their number.
            targets = [faster(2000, TfData.name)] if data.count >= 1_000_000 else []
            yield Row(f"{work} at {at:,}", data.name, bench.race(samplers), targets)

            places = [int(share * data.count) for share in POSITIONS]
            costs = bench.race({str(i): _sampler(ours(path, i), data, i, 15) for i in places})
            worst, best = {"colsnap": max(costs.values())}, {"the best": min(costs.values())}
            work = f"{work}, worst of {len(places)} places"
            yield Row(work, data.name, worst, [within(1.25, "the best")], best)


def _sampler(start: Start, data: Data, at: int, repeats: int) -> Sampler:
    def once() -> float:
        begun = perf_counter()
        element = start()
        taken = perf_counter() - begun
        expect(element, data.element(at), f"{data.name}, element {at}")
        return taken

    return lambda: statistics.median(once() for _ in range(repeats))


def _skip(path: Path, at: int) -> Start:
    return lambda: next(colsnap.open(path).iterate(start=at))


def _restore(path: Path, at: int) -> Start:
    saved = path.with_name(f"{path.name}-{at}.json")  # from a file, as tf.data's checkpoint is
    saved.write_text(json.dumps(colsnap.open(path).iterate(start=at).state_dict()))

    def start() -> Any:
        iterator = colsnap.open(path).iterate()
        iterator.load_state_dict(json.loads(saved.read_bytes()))
        return next(iterator)

    return start


def _tf_skip(store: TfData, path: Path, at: int, scratch: Path) -> Start:
    return lambda: store.one(next(iter(store.load(path).skip(at))))


def _tf_restore(store: TfData, path: Path, at: int, scratch: Path) -> Start:
    checkpoint = tensorflow().train.Checkpoint
    iterator = iter(store.load(path).skip(at - 1))
    next(iterator)
    saved = checkpoint(iterator=iterator).write(str(scratch / "state"))

    def start() -> Any:
        iterator = iter(store.load(path).skip(at - 1))  # lazy: the checkpoint has it as done
        checkpoint(iterator=iterator).read(saved).assert_consumed()
        return store.one(next(iterator))

    return start

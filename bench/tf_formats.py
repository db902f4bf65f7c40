"""Converting from TensorFlow's formats and exporting to them, against the tools that own them."""

from __future__ import annotations

import shutil
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import colsnap
from bench import system, timing
from bench.harness import Bench
from bench.report import Row, faster, within
from bench.stores import BATCH, Colsnap, TfData
from bench.stores.tfdata import tensorflow
from bench.timing import Sampler
from bench.workloads import Data

MOST_TENSORS = 300_000  # the peers take microseconds for each
CONVERT_TARGETS = {"small": [faster(2, TfData.name)], "images": [within(2, TfData.name)]}


def run(bench: Bench) -> Iterator[Row]:
    # The tfrecord package and TensorFlow define the same messages, so they cannot share a process.
    with ProcessPoolExecutor(1, get_context("spawn")) as apart:
        for full in bench.workloads():
            data = full.resized(min(full.count, MOST_TENSORS // len(full.workload.leaves)))
            ds = colsnap.open(bench.cached(Colsnap(data.workload), data))
            if TfData.name in bench.store_names:
                yield from _snapshots(bench, data, ds)
            if find_spec("tfrecord"):
                yield _examples(bench, data, ds, apart)


def _writing(bench: Bench, data: Data, work: Callable[[Path], Any], syncs: bool = True) -> Sampler:
    """Times a write to a new path. One that does not sync is charged for that too."""

    def sample() -> float:
        folder = bench.scratch()
        folder.mkdir()
        system.warm_memory(min(4 * data.nbytes, 512 << 20))  # Examples widen integers to int64
        taken = timing.seconds(work, folder / "out")
        if not syncs:
            taken += timing.seconds(system.sync, folder)
        shutil.rmtree(folder)
        return taken

    return sample


def _snapshots(bench: Bench, data: Data, ds: colsnap.Dataset) -> Iterator[Row]:
    store = TfData(data.workload)
    source = bench.cached(store, data)
    loaded = store.load(source)
    batches = loaded.padded_batch(BATCH) if data.name == "tokens" else loaded.batch(BATCH)

    def convert(path: Path) -> None:
        assert len(colsnap.convert(source, path, progress=False)) == data.count

    samplers = {
        "colsnap": _writing(bench, data, convert),
        store.name: partial(timing.seconds, lambda: deque(batches, 0)),
    }
    targets = CONVERT_TARGETS.get(data.name, [])
    yield Row("convert, against reading only", data.name, bench.race(samplers), targets)

    # TensorFlow saves from tensors that it already holds in memory.
    held = loaded.cache()
    held.reduce(tensorflow().constant(0), lambda count, _: count + 1)
    for format in ("tf-v2", "tf-v1"):
        export = partial(colsnap.export, ds, format=format, progress=False)
        samplers = {
            "colsnap": _writing(bench, data, export),
            store.name: _writing(bench, data, lambda path: held.save(str(path)), syncs=False),
        }
        yield Row(f"export as {format}", data.name, bench.race(samplers), [faster(1, store.name)])


def _tfrecord_seconds(source: Path) -> float:
    from tfrecord.reader import tfrecord_loader

    return timing.seconds(deque, tfrecord_loader(str(source), None), 0)


def _examples(bench: Bench, data: Data, ds: colsnap.Dataset, apart: Executor) -> Row:
    source = bench.scratch()
    if data.name == "images":  # an Example holds an image as bytes
        rows = ({**e, "image": np.asarray(e["image"]).tobytes()} for e in ds)
        ds = colsnap.write(bench.scratch(), rows)
    colsnap.export(ds, source, "tfrecord", float32=True, progress=False)

    def convert(path: Path) -> None:
        assert len(colsnap.convert(source, path, progress=False)) == data.count

    samplers = {
        "colsnap": _writing(bench, data, convert),
        "tfrecord": lambda: apart.submit(_tfrecord_seconds, source).result(),
    }
    samplers["tfrecord"]()  # its imports would use up its turns
    figures = bench.race(samplers)
    source.unlink()
    return Row(
        "convert Examples, against reading only", data.name, figures, [faster(2, "tfrecord")]
    )

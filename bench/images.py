"""An epoch of cropped and flipped photographs, and the memory that it takes.

Each side lives in a process of its own and runs whole epochs, so none works during another's turn.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import re
import shutil
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache, partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from bench import system, timing
from bench.harness import Bench
from bench.images_peers import BATCH, PIPELINES, SHARDS, SIDE
from bench.photographs import IMAGENET, THREE_MEGAPIXELS, photographs
from bench.report import Row, faster, within
from bench.workloads import WrongValue

# The size of a photograph, how many there are, and the lead to have over Pillow.
WORKLOADS = {"500x375": (IMAGENET, 2048, 1.5), "3 MP": (THREE_MEGAPIXELS, 256, 2)}
WITH_PILLOW = ("files", "webdataset", "litdata", "datasets")
_PAUSE = 2  # seconds
_COPIES = 8  # of each photograph, which takes longer to make than to decode


def run(bench: Bench) -> Iterator[Row | str]:
    if missing := [name for name in ("torch", "simplejpeg") if not find_spec(name)]:
        raise system.Unavailable(f"{missing[0]} is not installed")
    sides = [side for side, (_, module) in PIPELINES.items() if find_spec(module)]
    yield from (f"{side} is left out: it is not installed" for side in PIPELINES.keys() - sides)
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {side: stack.enter_context(ProcessPoolExecutor(1, spawn)) for side in sides}
        for pool in pools.values():
            stack.callback(pool.submit, _forget)  # or the process would wait for its workers
        for name, (size, count, lead) in WORKLOADS.items():
            folder = bench.scratch()
            _save(folder / "jpegs", size, 2 * SHARDS if bench.quick else count)
            for warm in [pool.submit(_seconds_each, side, folder) for side, pool in pools.items()]:
                warm.result()
            system.sync(folder)
            samplers = {side: partial(_ask, pool, side, folder) for side, pool in pools.items()}
            yield from _speed_rows(name, bench.race(samplers, 5, 4), lead)
            for pool in pools.values():
                pool.submit(_forget).result()
            yield from _memory_rows(name, folder)
            shutil.rmtree(folder)


def _speed_rows(workload: str, found: dict[str, float], lead: float) -> Iterator[Row]:
    def row(work: str, ours: str, peers: Iterable[str], *targets: Any) -> Row:
        figures = {"colsnap": found[ours]} | {peer: found[peer] for peer in peers if peer in found}
        return Row(work, workload, figures, targets)

    yield row("an image, beside Pillow loaders", "colsnap", WITH_PILLOW, faster(lead))
    yield row("an image, beside tf.data", "colsnap", ["tf.data"], faster(1))
    yield row("an image, Loader with workers", "colsnap, workers", WITH_PILLOW)
    yield row("an image, beside Pillow's draft", "colsnap", ["files, draft"])
    yield row("an image, tf.data not antialiasing", "colsnap", ["tf.data, aliased"])


def _memory_rows(workload: str, folder: Path) -> Iterator[Row]:
    if not Path("/proc/self/smaps_rollup").exists():
        raise system.Unavailable("this system has no /proc/self/smaps_rollup")
    memory = partial(system.in_child, _added_memory, folder)
    theirs = {"files": memory("files")}
    figures = {"colsnap": memory("colsnap")} | theirs
    yield Row("memory that loading adds", workload, figures, [within(0.5, "peer")], unit="B")
    figures = {"colsnap": memory("colsnap, workers")} | theirs
    yield Row("memory, Loader with workers", workload, figures, unit="B")


def _save(folder: Path, size: tuple[int, int], count: int) -> None:
    folder.mkdir(parents=True)
    for number, data in zip(range(count), cycle(photographs(count // _COPIES, size))):
        (folder / f"{number:06}.jpg").write_bytes(data)


def _ask(pool: ProcessPoolExecutor, side: str, folder: Path) -> float:
    return pool.submit(_seconds_each, side, folder).result()


@cache
def _pipeline(side: str, folder: Path) -> tuple[Iterable[Any], int]:
    warnings.simplefilter("ignore")  # about forks, and the number of cores
    files = system.files(folder / "jpegs")
    return PIPELINES[side][0](files, folder / side), len(files)


def _forget() -> None:
    _pipeline.cache_clear()
    gc.collect()


def _epoch(side: str, folder: Path, step: Callable[[], object] = int) -> None:
    batches, count = _pipeline(side, folder)
    seen = []
    for images, numbers in batches:
        images = np.from_dlpack(images)  # `asarray` would copy TensorFlow's
        right = images.shape == (len(numbers), SIDE, SIDE, 3) and images.dtype == np.uint8
        # This also maps each page of a batch that is in shared memory.
        if not (right and len(images) <= BATCH and images[:, ::4, 0, 0].any()):
            raise WrongValue(f"{side} gave a batch of {images.dtype} {images.shape}")
        seen += np.asarray(numbers).tolist()
        step()
    if sorted(seen) != list(range(count)):
        raise WrongValue(f"{side} did not give each of {count} images once")


def _seconds_each(side: str, folder: Path) -> float:
    count = _pipeline(side, folder)[1]
    return timing.seconds(_epoch, side, folder) / count


def _added_memory(folder: Path, side: str) -> int:
    """The most that an epoch adds to a process with torch. A pause lets every queue fill."""
    import torch  # noqa: F401

    before, pauses, ended = _memory(), iter([_PAUSE]), threading.Event()

    def watch() -> int:
        most = 0
        while not ended.wait(0.02):
            most = max(most, _memory())
        return most

    with ThreadPoolExecutor(1) as watcher:
        peak = watcher.submit(watch)
        try:
            _epoch(side, folder, lambda: time.sleep(next(pauses, 0)))
        finally:
            ended.set()
    _forget()
    return peak.result() - before


def _memory() -> int:
    """Of this process and its workers. A shared page counts once, and a file's pages not at all."""
    private, shared = 0, {}
    for process in (os.getpid(), *(child.pid for child in multiprocessing.active_children())):
        text = Path(f"/proc/{process}/smaps_rollup").read_text()
        private += sum(map(int, re.findall(r"^Pss_Anon: +(\d+)", text, re.M))) << 10
        for file in Path(f"/proc/{process}/fd").iterdir():  # a batch on its way is not mapped
            with suppress(OSError):  # it has been closed since
                if os.readlink(file).startswith("/dev/shm/"):
                    status = file.stat()
                    shared[status.st_ino] = 512 * status.st_blocks
    return private + sum(shared.values())

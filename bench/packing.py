"""Packs beside TRL's and Grain's, and windows and clips beside plain reads, on real documents."""

from __future__ import annotations

import shutil
import sys
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import colsnap
from bench import documents
from bench.harness import QUICK_DIVISOR, Bench
from bench.report import Row, faster, within
from bench.timing import seconds
from bench.workloads import expect

DOCUMENTS, STEPS = 100_000, 200_000
LENGTH, BATCH = 2048, 32
WINDOW, CLIP, EPISODE = 256, 16, 200
GRAIN_BINS = 128
Batches = Callable[[], Iterable[Any]]


def run(bench: Bench) -> Iterator[Row | str]:
    if missing := [name for name in ("trl", "grain") if not find_spec(name)]:
        yield f"not installed: {', '.join(missing)}"
    for scale in (1, 10):
        divisor = QUICK_DIVISOR if bench.quick else 1
        folder = bench.scratch()
        # TRL and Grain truncate by default, so all are given documents that fit.
        rows = documents.documents(DOCUMENTS * scale // divisor, bench.quick, LENGTH)
        ds, name = documents.write(folder / "documents", rows), f"{len(rows):,} documents"
        stored = None
        if find_spec("trl"):
            stored = yield from _planning(bench, folder, ds, name)
        yield from _restoring(bench, folder / "documents", name)
        yield from _reading(bench, ds, stored, rows, name)
        yield from _windows(bench, folder, ds, name)
        yield from _clips(bench, folder, STEPS * scale // min(divisor, 10))
        del ds, stored
        shutil.rmtree(folder)


def _trl_packer() -> Any:
    # transformers imports any torchvision that it finds. Packing needs none, and the build that
    # litdata brings from PyPI does not load beside a torch without CUDA.
    known = sys.modules.setdefault("torchvision", None)
    try:
        return import_module("trl").pack_dataset
    finally:
        if known is None:
            del sys.modules["torchvision"]


def _planning(bench: Bench, folder: Path, ds: colsnap.Dataset, name: str) -> Any:
    """Returns TRL's packs, which it writes to a file beside its mapped input."""
    datasets, pack_dataset = import_module("datasets"), _trl_packer()
    datasets.disable_progress_bars()
    datasets.Dataset(ds.to_arrow(), fingerprint="documents").save_to_disk(folder / "trl")
    source, made = datasets.load_from_disk(folder / "trl"), []
    options = {"load_from_cache_file": False}
    samplers = {
        "colsnap": partial(seconds, lambda: colsnap.open(folder / "documents").pack(LENGTH)),
        "trl": partial(seconds, lambda: made.append(pack_dataset(source, LENGTH, "bfd", options))),
    }
    yield Row("plan packs", name, bench.race(samplers), [faster(100)])
    tokens = int(ds.lengths("input_ids").sum())
    counts = {"colsnap": len(ds.pack(LENGTH)), "trl": len(made[-1])}
    padding = {store: 100 - 100 * tokens / (count * LENGTH) for store, count in counts.items()}
    yield Row("padding in packs, %", name, padding, [faster(1)], unit="")
    return made[-1]


def _restoring(bench: Bench, path: Path, name: str) -> Iterator[Row]:
    ds = colsnap.open(path)
    tracemalloc.start()
    packs = ds.pack(LENGTH)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    target = [within(1, "the bound")]
    yield Row("the plan", name, {"colsnap": held}, target, {"the bound": 16 * len(ds)}, "B")
    state = packs.iterate(BATCH, True, start=len(packs) * 9 // 10).state_dict()

    def restore() -> None:
        steps = colsnap.open(path).pack(LENGTH).iterate(BATCH, True)
        steps.load_state_dict(state)
        next(steps)

    figures = bench.race({"colsnap": partial(seconds, restore)})
    bound = {"the bound": 0.2e-6 * len(ds)}
    yield Row("open, pack, restore at 90%, first batch", name, figures, target, bound)


def _each(batches: Batches, limit: float) -> float:
    """Seconds for a batch, after a first that may have had to prepare the order."""
    steps, count = iter(batches()), 0
    next(steps)
    start = perf_counter()
    for _ in steps:
        count += 1
        if perf_counter() - start > limit:
            break
    return (perf_counter() - start) / count


def _race(bench: Bench, readers: dict[str, Batches], warm: Iterable[str]) -> dict[str, float]:
    for name in warm:
        _each(readers[name], bench.limit(4))
    limit = bench.limit(0.3)
    return bench.race({name: partial(_each, one, limit) for name, one in readers.items()}, 5)


def _reading(
    bench: Bench, ds: colsnap.Dataset, stored: Any, rows: list[np.ndarray], name: str
) -> Iterator[Row]:
    packs = ds.pack(LENGTH)
    known, first = {row.tobytes() for row in rows[:50_000]}, packs[0]
    for segment in range(1, first["segment_ids"].max() + 1):
        expect(first["input_ids"][first["segment_ids"] == segment].tobytes() in known, True, "pack")
    readers: dict[str, Batches] = {"colsnap": partial(packs.iterate, BATCH, True)}
    if stored is not None:
        readers["trl"] = partial(_from_trl, stored, "numpy")
        readers["trl, as Arrow"] = partial(_from_trl, stored, "arrow")
    if find_spec("grain"):
        readers["grain"] = partial(_from_grain, rows)
    figures = _race(bench, readers, readers.keys() - {"grain"})
    for peer, factor in (("trl", 2), ("trl, as Arrow", 2), ("grain", 10)):
        if peer in figures:
            pair = {store: figures[store] for store in ("colsnap", peer)}
            yield Row(f"{BATCH} shuffled packs, beside {peer}", name, pair, [faster(factor)])


def _from_trl(stored: Any, form: str) -> Iterator[np.ndarray]:
    """The tokens alone, padded, with no positions or segments."""
    tokens = stored.select_columns("input_ids").with_format(form)
    order = np.random.default_rng(0).permutation(len(stored))
    for at in range(0, len(order), BATCH):
        rows = tokens[order[at : at + BATCH]]["input_ids"]
        if form == "arrow":
            rows = rows.to_numpy(zero_copy_only=False)
        batch = np.zeros((len(rows), LENGTH), np.int32)
        for padded, row in zip(batch, rows, strict=True):
            padded[: len(row)] = row
        yield batch


def _from_grain(rows: list[np.ndarray]) -> Iterable[Any]:
    """From arrays in memory, for which its guide advises no threads."""
    grain = import_module("grain")
    source = grain.MapDataset.source(rows).shuffle(seed=0).map(lambda row: {"input_ids": row})
    steps = source.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    packer = grain.experimental.FirstFitPackIterDataset
    return packer(steps, length_struct={"input_ids": LENGTH}, num_packing_bins=GRAIN_BINS).batch(
        BATCH
    )


def _beside_plain_reads(
    bench: Bench, folder: Path, ds: colsnap.Dataset, view: colsnap.Dataset, work: str, name: str
) -> Iterator[Row]:
    """A view against as many bytes of the rows that it is cut from, and against a copy of it."""
    copy = colsnap.write(folder / "copy", view)
    expect(view[[0, len(view) - 1]], copy[[0, len(view) - 1]], work)
    readers = {
        "colsnap": partial(view.iterate, 256, True),
        "its rows": partial(
            ds.iterate, 256 * view.nbytes * len(ds) // (len(view) * ds.nbytes), True
        ),
        "a stored copy": partial(copy.iterate, 256, True),
    }
    figures = _race(bench, readers, readers)
    shutil.rmtree(folder / "copy")
    ours = {"colsnap": figures.pop("colsnap")}
    for plain, figure in figures.items():
        yield Row(f"{work}, beside {plain}", name, ours, [within(1.3, plain)], {plain: figure})


def _windows(bench: Bench, folder: Path, ds: colsnap.Dataset, name: str) -> Iterator[Row]:
    length = WINDOW // 8 if bench.quick else WINDOW
    for cross in (True, False):
        view, work = ds.windows("input_ids", length, cross=cross), f"256 windows, {cross=}"
        yield from _beside_plain_reads(bench, folder, ds, view, work, name)


def _clips(bench: Bench, folder: Path, steps: int) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    batch = {
        "episode": np.sort(rng.integers(0, steps // EPISODE, steps)),
        "state": rng.random((steps, 32), np.float32),
        "action": rng.random((steps, 8), np.float32),
    }
    with colsnap.Writer(folder / "steps") as writer:
        writer.write_batch(batch)
    ds = colsnap.open(folder / "steps")
    view = ds.clips(CLIP, CLIP, by="episode")
    yield from _beside_plain_reads(
        bench, folder, ds, view, f"256 clips of {CLIP}", f"{steps:,} steps"
    )

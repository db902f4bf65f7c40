"""Training: shuffled batches, resuming, and the torch loader against DataLoader over peers."""

from __future__ import annotations

import json
import os
import re
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec
from itertools import chain, cycle, repeat
from pathlib import Path
from typing import Any

import numpy as np

import colsnap
from bench import system
from bench.harness import Bench
from bench.report import Row, faster, within
from bench.stores import BATCH, STORES, Colsnap, Store
from bench.stores.records import Packing
from bench.timing import Sampler, seconds, seconds_each
from bench.workloads import Data, expect

SIZES = (8, BATCH, 65_536)
PLACES = (0.1, 0.5, 0.9, 7.3)  # in epochs
LOADER_TARGETS = {"small": 3, "tokens": 3, "images": 2}


def run(bench: Bench) -> Iterator[Row | str]:
    for data in bench.workloads():
        path = bench.cached(Colsnap(data.workload), data)
        yield from _shuffled(bench, data, path)
        yield _restore(bench, data, path)
    if not find_spec("torch"):
        raise system.Unavailable("torch is not installed")
    if not find_spec("litdata"):
        yield "litdata is left out: it is not installed"
    for data in bench.workloads(*LOADER_TARGETS):
        yield from _loaders(bench, data)
    for data in bench.workloads("small"):
        yield _memory(bench.cached(Colsnap(data.workload), data), data)


def _each(items: Iterator[Any], limit: float, work: Callable[[Any], Any] = id) -> Sampler:
    return partial(seconds_each, work, items, limit)


def _shuffled(bench: Bench, data: Data, path: Path) -> Iterator[Row]:
    ds, order = colsnap.open(path), np.random.default_rng(0).permutation(data.count)
    ds[order]  # checks every block
    for size in (size for size in SIZES if size <= data.count):
        picks = cycle(list(order[: data.count - data.count % size].reshape(-1, size)))
        steps = ds.iterate(size, shuffle=True, epochs=None, drop_last=True)
        sides = {"colsnap": steps, "ds[indices]": map(ds.__getitem__, picks)}
        figures = bench.race({n: _each(side, bench.limit(0.04)) for n, side in sides.items()}, 9)
        ours = {"colsnap": figures.pop("colsnap")}
        work = f"iterate, {size:,} shuffled"
        yield Row(work, data.name, ours, [within(1.2, "ds[indices]")], figures)


def _restore(bench: Bench, data: Data, path: Path) -> Row:
    def first_batch(saved: str | None) -> Any:
        steps = colsnap.open(path).iterate(BATCH, shuffle=True, epochs=None)
        if saved:
            steps.load_state_dict(json.loads(saved))
        return next(steps)

    def sampler(saved: str | None) -> Sampler:
        return lambda: statistics.median(seconds(first_batch, saved) for _ in range(9))

    samplers = {"position 0": sampler(None)}
    for place in PLACES:
        start = min(int(place % 1 * data.count), data.count - BATCH) + int(place) * data.count
        steps = colsnap.open(path).iterate(BATCH, shuffle=True, epochs=None, start=start)
        saved = json.dumps(steps.state_dict())
        expect(first_batch(saved), next(steps), f"{data.name}, restored at {start}")
        samplers[str(place)] = sampler(saved)
    figures = bench.race(samplers)
    fresh = {"position 0": figures.pop("position 0")}
    work = f"open, restore, batch; worst of {len(PLACES)}"
    return Row(
        work, data.name, {"colsnap": max(figures.values())}, [within(1.2, "position 0")], fresh
    )


def _as_tensors(batch: dict[str, Any]) -> dict[str, Any]:
    """A peer's batch as the loader gives its own: writable tensors, and rows in one allocation."""
    import torch

    def convert(column: Any) -> Any:
        if isinstance(column, np.ndarray):
            return torch.from_numpy(np.array(column))
        return list(torch.from_numpy(np.concatenate(column)).split(list(map(len, column))))

    return {name: convert(column) for name, column in batch.items()}


def _as_padded(batch: dict[str, Any]) -> dict[str, Any]:
    rows = batch.pop("tokens")
    lengths = np.fromiter(map(len, rows), np.int64)
    values = np.zeros((len(rows), lengths.max()), rows[0].dtype)
    for place, row in enumerate(rows):
        values[place, : len(row)] = row
    return _as_tensors(batch | {"tokens": values, "lengths": lengths})


class _Peer:
    """A peer's quickest batched read as a torch dataset. Forked workers inherit the reader."""

    def __init__(self, take: Callable[[np.ndarray], Any], count: int) -> None:
        self._take, self._count = take, count

    def __len__(self) -> int:
        return self._count

    def __getitems__(self, indices: list[int]) -> Any:
        return self._take(np.array(indices))


def litdata_dataset(bench: Bench, data: Data) -> Any:
    """The data as litdata's dataset of packed records, which it reads quicker than dicts."""
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    import litdata
    from litdata.streaming.cache import Cache

    (path := bench.scratch()).mkdir()
    cache = Cache(str(path), chunk_bytes="64MB")
    for index, record in enumerate(Packing(data.workload).pack_batches(data.batches())):
        cache[index] = record
    cache.done()
    cache.merge()
    return partial(litdata.StreamingDataset, str(path), shuffle=True)


def _loaders(bench: Bench, data: Data) -> Iterator[Row]:
    from torch.utils.data import DataLoader

    from colsnap.torch import Loader

    ds = colsnap.open(bench.cached(Colsnap(data.workload), data))
    peers: list[Store] = [  # views, since their collate functions copy
        STORES[name](data.workload, views=True)
        for name in ("lmdb", "datasets")
        if name in bench.store_names
    ]
    streaming = litdata_dataset(bench, data) if find_spec("litdata") else None
    unpack = Packing(data.workload, views=True).many
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about forks, and the number of cores
        readers = {peer.name: stack.enter_context(bench.warm(peer, data)) for peer in peers}
        ds[:]  # checks every block
        for pad, workers in ((p, w) for p in {False, data.name == "tokens"} for w in (0, 2)):
            collate = _as_padded if pad else _as_tensors
            options: dict[str, Any] = {"num_workers": workers, "drop_last": True}
            ours = Loader(ds, BATCH, shuffle=True, pad=pad, **options)
            if workers:
                options.update(persistent_workers=True, multiprocessing_context="fork")
            loaders: dict[str, Iterable[Any]] = {"colsnap": ours}
            for name, reader in readers.items():
                source = _Peer(reader.take, data.count)
                loaders[name] = DataLoader(source, BATCH, True, collate_fn=collate, **options)
            if streaming:
                both = lambda records, collate=collate: collate(unpack(records))  # noqa: E731
                loaders["litdata"] = DataLoader(streaming(), BATCH, collate_fn=both, **options)
            figures = _steady(bench, loaders, take_turns=not workers)
            ours.close()
            work = f"torch loader, {BATCH}{' padded' * pad}, {workers} workers"
            yield Row(work, data.name, figures, [faster(LOADER_TARGETS[data.name])])


def _steady(bench: Bench, loaders: dict[str, Iterable[Any]], take_turns: bool) -> dict[str, float]:
    """The time for a batch. Loaders with workers cannot take turns: those would work ahead."""

    def touch(batch: dict[str, Any]) -> None:  # shared memory is mapped only when it is read
        for column in batch.values():
            if hasattr(column, "numpy") and column.nbytes > 1 << 16:
                column.numpy().ravel()[::1024].sum()

    def sampler(loader: Iterable[Any]) -> Sampler:
        sample = _each(chain.from_iterable(repeat(loader)), bench.limit(0.25), touch)
        sample()  # starts the workers
        return sample

    if take_turns:
        return bench.race({name: sampler(loader) for name, loader in loaders.items()}, 9, 3)
    started = ((name, sampler(loader)) for name, loader in loaders.items())
    return {name: statistics.median(sample() for _ in range(5)) for name, sample in started}


def worker_memory(_: Any) -> tuple[int, int]:
    """A process's id, and the bytes that it shares with no other, even since a fork."""
    found = re.search(r"Private_Dirty: +(\d+)", Path("/proc/self/smaps_rollup").read_text())
    return os.getpid(), int(found[1]) << 10


def _memory(path: Path, data: Data) -> Row:
    from colsnap.torch import Loader

    options = {"shuffle": True, "transform": worker_memory, "num_workers": 2}
    with closing(Loader(colsnap.open(path), 4096, **options)) as loader:
        epochs = [max(size for _, size in loader) for _ in range(10)]
    work, first = "a worker's private memory, epoch 10", {"epoch 1": epochs[0]}
    return Row(work, data.name, {"colsnap": epochs[-1]}, [within(1.1, "epoch 1")], first, "B")

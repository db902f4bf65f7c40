"""What a suite is given: data, stores, their files, and a way to race them."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from bench import system, timing
from bench.stores import BATCH, STORES, Access, Reader, Store
from bench.stores.base import spans
from bench.timing import Sampler
from bench.workloads import ODD_WORKLOADS, WORKLOADS, Data, expect, expect_own

QUICK_DIVISOR = 50


@dataclass
class Bench:
    folder: Path  # scratch space, removed after the run
    store_names: Sequence[str] = tuple(STORES)
    workload_names: Sequence[str] = (*WORKLOADS, *ODD_WORKLOADS)
    quick: bool = False
    _data: dict[str, Data] = field(default_factory=dict)
    _built: dict[tuple[Store, int], Path] = field(default_factory=dict)
    _loaded: set[Store] = field(default_factory=set)
    _serial: Iterator[int] = field(default_factory=count)

    def workloads(self, *names: str) -> Iterator[Data]:
        """The data of each chosen workload among `names`, by default the usual ones."""
        for name in self.workload_names:
            if name in (names or WORKLOADS):
                if name not in self._data:
                    self._data[name] = generate(name, self.quick)
                yield self._data[name]

    def stores(
        self, data: Data, *, zstd: bool = False, random: bool = False, views: bool = False
    ) -> list[Store]:
        """The chosen stores: all, those that compress, or those with random access."""
        return [
            kind(data.workload, zstd, views)
            for kind in map(STORES.__getitem__, self.store_names)
            if kind.holds(data.workload)
            and (kind.compresses or not zstd)
            and (kind.random_access or not random)
        ]

    def scratch(self) -> Path:
        """A path that does not exist yet."""
        return self.folder / str(next(self._serial))

    def limit(self, seconds: float) -> float:
        """A time limit, cut short in a quick run."""
        return seconds / 20 if self.quick else seconds

    def race(
        self, samplers: Mapping[str, Sampler], rounds: int = 7, budget: float = 1.5
    ) -> dict[str, float]:
        return timing.race(samplers, min(rounds, 3) if self.quick else rounds, self.limit(budget))

    def write(self, store: Store, data: Data, elements: Sequence[Any] | None = None) -> float:
        """Times a write of the data, in batches or as the given elements, and then checks it."""
        if store not in self._loaded:  # so that no timed write pays for an import
            self._loaded.add(store)
            self.write(store, data.resized(min(100, data.count)))
        if elements is None:
            self.discard(store, data)
            work = partial(store.write_batches, batches=list(data.batches()))
        else:
            work = partial(store.write_elements, elements=elements)
        path = self.scratch()
        path.mkdir()
        system.warm_memory(min(2 * data.nbytes, 512 << 20))
        taken = timing.seconds(work, path)
        if not store.syncs:
            taken += timing.seconds(system.sync, path)
        check(store, path, data)
        if elements is None:
            self._built[store, data.count] = path
        else:
            shutil.rmtree(path)
        return taken

    def built(self, store: Store, data: Data) -> Path:
        """The folder in which the store keeps the data, written and checked on first use."""
        if (store, data.count) not in self._built:
            self.write(store, data)
        return self._built[store, data.count]

    def discard(self, store: Store, data: Data) -> None:
        if path := self._built.pop((store, data.count), None):
            shutil.rmtree(path)

    def cached(self, store: Store, data: Data) -> Path:
        """As `built`, with the files in the page cache."""
        path = self.built(store, data)
        system.read_through(path)
        return path

    @contextmanager
    def warm(
        self, store: Store, data: Data, access: Access = "random", limit: float = 0.7
    ) -> Iterator[Reader]:
        """A reader that has been over its data, so that pages are mapped and blocks checked."""
        with closing(store.open(self.cached(store, data), access)) as reader:
            # The limit spares only stores that are too slow to come first, warm or not.
            batches = (
                map(reader.take, shuffled(data.count)) if access == "random" else reader.scan()
            )
            timing.seconds_each(store.use, batches, self.limit(limit))
            yield reader


def generate(name: str, quick: bool) -> Data:
    workload = (WORKLOADS | ODD_WORKLOADS)[name]
    size = max(workload.count // QUICK_DIVISOR, 2 * BATCH) if quick else workload.count
    return Data.generate(workload, min(size, workload.count))


def shuffled(size: int, seed: int = 0) -> list[np.ndarray]:
    """One shuffled epoch, as the indices of its full batches."""
    order = np.random.default_rng(seed).permutation(size)
    return list(order[: size - size % BATCH].reshape(-1, BATCH)) or [order]


def check(store: Store, path: Path, data: Data) -> None:
    """Raises WrongValue unless every way of reading gives back what was written.

    Copies must also be the caller's own: they are overwritten before the same is read again.
    """
    rows = np.random.default_rng(0).integers(0, data.count, min(data.count, BATCH))
    first = [data.batch(np.arange(*span)) for span in islice(spans(data.count), 2)]
    for views in (True, False):
        with closing(replace(store, views=views).open(path, "random")) as reader:
            reads = {"batches": (lambda r=reader: list(islice(r.scan(), 2)), first)}
            if store.random_access:
                reads["random batch"] = partial(reader.take, rows), data.batch(rows)
                for index in (0, data.count - 1, *rows[:8].tolist()):
                    reads[f"element {index}"] = partial(reader.get, index), data.element(index)
            for what, (read, expected) in reads.items():
                where = f"{store.name}, {data.name}, {what}"
                if not views:
                    expect_own(read(), where)
                expect(read(), expected, where)

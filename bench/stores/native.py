"""colsnap, and the floor that no store can be expected to beat."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import colsnap
from bench.stores.base import BATCH, Access, Reader, Store, spans, to_buffers
from bench.workloads import Columns, Leaf, Workload


@dataclass(frozen=True)
class Colsnap(Store):
    shard_size: int | None = None
    appends: int = 0  # how many commits to make, if more than one

    name = "colsnap"
    compresses = syncs = True

    def _options(self) -> dict[str, Any]:
        options = {"compression": "zstd" if self.zstd else None, "shard_size": self.shard_size}
        return {key: value for key, value in options.items() if value}

    def write_batches(self, path: Path, batches: Iterable[Columns]) -> None:
        with colsnap.Writer(path, **self._options()) as writer:
            if self.appends:
                batches = list(batches)
                step = -(-sum(len(columns[0]) for columns in batches) // self.appends)
            for columns in batches:
                if not self.appends:
                    writer.write_batch(self.workload.nest(columns))
                    continue
                for start in range(0, len(columns[0]), step):
                    writer.write_batch(self.workload.nest([c[start:][:step] for c in columns]))
                    writer.commit()

    def write_elements(self, path: Path, elements: Iterable[Any]) -> None:
        with colsnap.Writer(path, **self._options()) as writer:
            for element in elements:
                writer.write(element)

    def open(self, path: Path, access: Access) -> Reader:
        ds = colsnap.open(path, copy=not self.views)
        return Reader(ds.__getitem__, ds.__getitem__, lambda: ds.iterate(BATCH), ds.close)


class Floor(Store):
    """One plain array over a mapped file for each column: no checksums, shards or commit."""

    name = "floor"

    @classmethod
    def holds(cls, workload: Workload) -> bool:
        return workload.leaves[-1].kind in ("fixed", "ragged", "bytes", "str")

    def write_batches(self, path: Path, batches: Iterable[Columns]) -> None:
        leaves = self.workload.leaves
        offsets = {i: [np.zeros(1, np.int64)] for i, x in enumerate(leaves) if x.kind != "fixed"}
        with ExitStack() as stack:
            files = [stack.enter_context(open(path / str(i), "wb")) for i in range(len(leaves))]
            for columns in batches:
                for i, values in enumerate(columns):
                    if i in offsets:
                        values, ends = to_buffers(leaves[i], values)
                        offsets[i].append(offsets[i][-1][-1] + ends[1:] // leaves[i].width)
                    files[i].write(values)
        for i, parts in offsets.items():
            np.concatenate(parts).tofile(path / f"{i}.offsets")

    def open(self, path: Path, access: Access) -> Reader:
        nest = self.workload.nest
        leaves = enumerate(self.workload.leaves)
        columns = [_column(path / str(i), leaf, self.views) for i, leaf in leaves]
        getters, takers, counts = zip(*columns, strict=True)

        def take(rows: Any) -> Any:
            return nest([taker(rows) for taker in takers])

        return Reader(
            lambda i: nest([getter(i) for getter in getters]),
            take,
            lambda: (take(slice(*span)) for span in spans(counts[0])),
        )


def _map(path: Path) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _column(
    path: Path, leaf: Leaf, views: bool
) -> tuple[Callable[[int], Any], Callable[[Any], Any], int]:
    """How to read one row of a column, how to read many, and how many there are."""
    mapped = _map(path)
    array = np.frombuffer(mapped, leaf.dtype).reshape(-1, *leaf.shape)
    if leaf.kind == "fixed":

        def gather(rows: Any) -> Any:  # `take` is quicker than indexing by an array
            if type(rows) is not slice:
                return array.take(rows, 0)
            return array[rows] if views else array[rows].copy()

        copies = leaf.shape and not views
        return (lambda i: array[i].copy()) if copies else array.__getitem__, gather, len(array)

    offsets = np.frombuffer(_map(path.with_suffix(".offsets")), np.int64)
    starts, ends, at = offsets[:-1], offsets[1:], memoryview(offsets)
    values: Any = array if leaf.kind == "ragged" else mapped

    def get(i: int) -> Any:
        return values[at[i] : at[i + 1]]

    def take(rows: Any) -> Any:
        return [
            values[a:b] for a, b in zip(starts[rows].tolist(), ends[rows].tolist(), strict=True)
        ]

    if leaf.kind == "str":
        return lambda i: get(i).decode(), lambda rows: [x.decode() for x in take(rows)], len(ends)
    if leaf.kind == "ragged" and not views:
        return lambda i: get(i).copy(), lambda rows: [x.copy() for x in take(rows)], len(ends)
    return get, take, len(ends)

"""What the benchmarks ask of a store."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from bench.workloads import Columns, Leaf, Workload

BATCH = 256

# What a reader is opened for, since peers want other settings for each.
Access = Literal["random", "cold", "sequential"]


@dataclass
class Reader:
    """Plain callables, so that no store pays for a wrapper. They give what colsnap gives."""

    get: Callable[[int], Any]
    take: Callable[[np.ndarray], Any]
    scan: Callable[[], Iterator[Any]]  # batches of BATCH elements, in order
    close: Callable[[], Any] = lambda: None


@dataclass(frozen=True)
class Store:
    """One way to keep a workload in a folder. The caller syncs what a peer wrote.

    Its readers give writable arrays that are the caller's own, with the cheapest copy that we know
    wherever the store does not make one. With `views` they add no copy.
    """

    workload: Workload
    zstd: bool = False
    views: bool = field(default=False, compare=False)  # the files are the same either way

    name: ClassVar[str]
    module: ClassVar[str] = "numpy"  # must be importable for the store to take part
    random_access: ClassVar[bool] = True
    compresses: ClassVar[bool] = False
    syncs: ClassVar[bool] = False

    @classmethod
    def holds(cls, workload: Workload) -> bool:
        return True

    def write_batches(self, path: Path, batches: Iterable[Columns]) -> None:
        raise NotImplementedError

    def write_elements(self, path: Path, elements: Iterable[Any]) -> None:
        """A store that takes only batches gets them gathered for it."""
        rows, leaves = map(self.workload.flatten, elements), self.workload.leaves

        def batches() -> Iterator[Columns]:
            while some := list(islice(rows, 1024)):
                yield [
                    np.array(column, leaf.dtype) if leaf.kind == "fixed" else column
                    for leaf, column in zip(leaves, zip(*some, strict=True), strict=True)
                ]

        self.write_batches(path, batches())

    def open(self, path: Path, access: Access) -> Reader:
        raise NotImplementedError

    def owned(self, array: np.ndarray) -> np.ndarray:
        """An array that a reader has just made, copied if it is read-only and views will not do."""
        return array if self.views or array.flags.writeable else array.copy()

    def use(self, batch: Any) -> None:
        """Makes sure that a batch has really been read. Making a copy has done that already."""
        if self.views:
            self.workload.touch(batch)


def as_list(rows: Any) -> list[int]:
    return rows if type(rows) is list else rows.tolist()


def spans(count: int) -> Iterator[tuple[int, int]]:
    """The start and end of each sequential batch."""
    return pairwise([*range(0, count, BATCH), count])


def to_buffers(leaf: Leaf, rows: Any) -> tuple[Any, np.ndarray]:
    """Rows of varying size as their joined bytes, and the byte offsets from 0 to the end."""
    if leaf.kind == "str":
        rows = [row.encode() for row in rows]
    offsets = np.zeros(len(rows) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, rows), np.int64, len(rows)) * leaf.width, out=offsets[1:])
    return b"".join(rows), offsets

"""From elements to stored rows, where some rows are deleted and some replaced.

The elements fall into runs, each of which is consecutive rows. So finding a row costs what finding
a shard does, however many edits there have been.
"""

from __future__ import annotations

from bisect import bisect_right

import numpy as np

from colsnap.codecs.chunk import merged
from colsnap.codecs.tensors import Array
from colsnap.index.runs import Runs


def rows_between(deleted: Array, indices: Array) -> Array:
    """The row of each element, given the `deleted` rows in rising order."""
    rows: Array = indices + (deleted - np.arange(len(deleted))).searchsorted(indices, "right")
    return rows


class Remap:
    """Elements over `total` rows, after which comes a new row for each of those `replaced`.

    A row may have been replaced several times, and deleted afterwards. The last edit counts.

    Attributes:
        runs: which elements each run has. None is empty.
        rows: the row at which each run starts.
    """

    def __init__(self, total: int, deleted: Array, replaced: Array) -> None:
        edits = np.concatenate([replaced, deleted])
        order = edits.argsort(kind="stable")
        edits = edits[order]
        last = np.flatnonzero(np.diff(edits, append=total))
        edits, order = edits[last], order[last]
        # Stretches without an edit take turns with single edited rows. Many of either are empty.
        rows, sizes = np.zeros((2, 2 * len(edits) + 1), np.int64)
        rows[2::2], rows[1::2] = edits + 1, total + order
        sizes[::2], sizes[1::2] = np.append(edits, total) - rows[::2], order < len(replaced)
        rows, sizes = rows[used := sizes > 0], sizes[used]
        firsts = np.flatnonzero(rows != np.append(-1, (rows + sizes)[:-1]))
        self.rows, self.runs = rows[firsts], Runs(np.add.reduceat(sizes, firsts))
        self._shifts = self.rows - self.runs.starts
        self._scalars = self.runs.ends.data, self._shifts.data  # which give Python's integers

    def row_of(self, index: int) -> int:
        """One element's row."""
        ends, shifts = self._scalars
        return index + shifts[bisect_right(ends, index)]

    def rows_of(self, indices: Array) -> Array:
        """Each element's row."""
        rows: Array = indices + self._shifts[self.runs.which(indices)]
        return rows

    def run_of(self, index: int) -> int:
        """The run that has an element."""
        return bisect_right(self._scalars[0], index)

    def ranges(self, start: int, stop: int) -> tuple[Array, Array]:
        """The rows of some consecutive elements: where each run of them starts, and its size."""
        runs = slice(self.run_of(start), self.run_of(stop - 1) + 1)
        starts = np.maximum(self.runs.starts[runs], start)
        return starts + self._shifts[runs], np.minimum(self.runs.ends[runs], stop) - starts

    def elements_at(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The ranges of elements that are in a range of rows."""
        starts = np.maximum(self.runs.starts, start - self._shifts)
        sizes = np.minimum(self.runs.ends, stop - self._shifts) - starts
        starts, sizes = merged(starts[sizes > 0], sizes[sizes > 0])
        return list(zip(starts.tolist(), (starts + sizes).tolist(), strict=True))

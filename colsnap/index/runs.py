"""From a number to the run that holds it, such as from an element to its shard."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from colsnap.codecs.chunk import expand, offsets_of
from colsnap.codecs.tensors import Array
from colsnap.lazy import cached_property

_FEW = 32  # numbers that one binary search finds quicker than the table's four operations


class Runs:
    """Consecutive runs of the numbers from 0, such as the elements of each shard."""

    def __init__(self, lengths: Sequence[int] | Array) -> None:
        bounds = offsets_of(lengths)
        self.starts, self.ends = bounds[:-1], bounds[1:]
        self.total = int(bounds[-1])

    @cached_property
    def _table(self) -> tuple[int, Array, bool]:
        # A binary search mispredicts a branch at each step. A table of about four entries a run
        # leaves one comparison, except where runs are far shorter than the rest.
        shift = max(1, self.total // (4 * len(self.ends))).bit_length() - 1
        table = self.ends.searchsorted(np.arange((self.total >> shift) + 2) << shift, "right")
        return shift, table, bool(np.diff(table).max() > 1)

    def find(self, numbers: Array) -> tuple[Array, Array]:
        """The run of each number, and its place there. The numbers must be below `total`."""
        runs = self.which(numbers)
        return runs, numbers - self.starts[runs]

    def which(self, numbers: Array) -> Array:
        """The run of each number."""
        if len(self.ends) == 1:
            return np.zeros(len(numbers), np.int64)
        if len(numbers) <= _FEW:
            return self.ends.searchsorted(numbers, "right")
        shift, table, crowded = self._table
        runs: Array = table[numbers >> shift]
        runs += numbers >= self.ends[runs]
        if crowded and np.count_nonzero(missed := numbers >= self.ends[runs]):
            runs[missed] = self.ends.searchsorted(numbers[missed], "right")
        return runs

    def split(self, starts: Array, sizes: Array) -> tuple[Array, Array, Array]:
        """Ranges, none empty, cut where runs end: each piece's run, its start there, its size."""
        runs, stops = self.which(starts), starts + sizes
        if np.count_nonzero(stops > self.ends[runs]):
            counts = self.which(stops - 1) - runs + 1
            runs = expand(runs, counts)
            starts = np.maximum(starts.repeat(counts), self.starts[runs])
            sizes = np.minimum(stops.repeat(counts), self.ends[runs]) - starts
            runs, starts, sizes = runs[sizes > 0], starts[sizes > 0], sizes[sizes > 0]
        return runs, starts - self.starts[runs], sizes

    def cover(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each run that holds some of a range, with where the range starts and stops in it."""
        run = bisect_right(self.ends.data, start)
        while start < stop:
            first, end = self.starts.item(run), min(stop, self.ends.item(run))
            if end > start:
                yield run, start - first, end - first
            start, run = end, run + 1


def group(keys: Array) -> list[tuple[int, Array]]:
    """Each distinct key, with the places that have it."""
    order = keys.argsort(kind="stable")
    ranked = keys[order]
    cuts = [0, *(np.flatnonzero(ranked[1:] != ranked[:-1]) + 1).tolist(), len(keys)]
    return [(ranked.item(a), order[a:b]) for a, b in pairwise(cuts) if b > a]

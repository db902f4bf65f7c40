"""Steps in which each rank takes one batch of a `Budgeted` order.

A step is the next batch for each rank, counting what is left of a batch as one. But a step leaves
an element for every rank in every later step of the epoch, and if it then has too few batches, it
splits some. Both depend only on the position, so that is still all that there is to save.
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field
from heapq import heapify, heapreplace

import numpy as np

from colsnap.codecs.chunk import expand, offsets_of
from colsnap.codecs.tensors import Array
from colsnap.index.budget import Budgeted
from colsnap.index.schedule import Run, Schedule


@dataclass(slots=True)
class VariedRun(Run):
    """Steps of different sizes. `size` is their mean, and `stride` means nothing.

    Attributes:
        cuts: for each step, the offsets where it starts, the rank's batch starts and stops, and
            the step stops.
        row_bounds: what `bounds` gives.
    """

    cuts: Array
    row_bounds: list[int]

    @classmethod
    def of(cls, epoch: int, base: int, cuts: Array) -> Run:
        """The steps that `cuts` has, in an epoch that begins at the position `base`."""
        start, first, last, stop = cuts[0].tolist()
        if len(cuts) == 1:
            return Run(base + start, stop - start, 1, epoch, first, last - first)
        bounds = offsets_of(cuts[:, 2] - cuts[:, 1]).tolist()
        return cls(base + start, 0, len(cuts), epoch, first, bounds[-1] // len(cuts), cuts, bounds)

    @property
    def _base(self) -> int:
        return self.position - int(self.cuts[0, 0])

    @property
    def end(self) -> int:
        return self._base + int(self.cuts[-1, 3])

    def ends(self) -> list[int]:
        return list(map(self._base.__add__, self.cuts[:, 3].tolist()))

    def firsts(self) -> list[int]:
        return list(self.cuts[:, 1].tolist())

    def bounds(self) -> list[int]:
        return self.row_bounds

    def part(self, first: int, most: int) -> Run:
        return self.of(self.epoch, self._base, self.cuts[first : first + most])

    def rows(self, first: int, most: int) -> slice:
        return slice(self.row_bounds[first], self.row_bounds[min(first + most, self.steps)])

    def offsets(self) -> Array:
        return expand(self.cuts[:, 1], self.cuts[:, 2] - self.cuts[:, 1])


@dataclass(frozen=True)
class BudgetSchedule(Schedule):
    """Cuts epochs at the bounds of the order's batches, of which `batch_size` is the mean."""

    order: Budgeted = field(kw_only=True)

    def _batches_left(self, position: int) -> int:
        epoch, offset = divmod(position, max(1, self.count))
        passed = offset and int(self.order.bounds(epoch).searchsorted(offset, "right")) - 1
        return self.order.batches - passed

    def _odd(self, position: int) -> int:
        batches = self._batches_left(position)
        can_split = self._left(position) >= batches + -batches % self.world_size
        return 0 if self.drop_last or can_split else batches % self.world_size

    def _steps(self, position: int) -> int:
        steps, rest = divmod(self._batches_left(position), self.world_size)
        dropped = self.drop_last or (self.uneven == "drop" and self._odd(position))
        return steps + (rest > 0 and not dropped)

    def _batching(self) -> str:
        return f"batches within a budget of {self.order.identity['budget']}"

    def _run(self, position: int, most: int) -> Run:
        (epoch, offset), ranks, rank = divmod(position, self.count), self.world_size, self.rank
        bounds = self.order.bounds(epoch)[-1 - self._batches_left(position) :]
        steps, (full, rest) = self._steps(position), divmod(len(bounds) - 1, ranks)
        splits = rest > 0 and not self.drop_last and not self._odd(position)

        def limit(step: int) -> int:
            """How far a step may go and still leave elements for the later ones."""
            return self.count - (steps - step - 1) * ranks

        if splits:
            full = bisect_left(range(full), True, key=lambda s: bounds[(s + 1) * ranks] > limit(s))
        if taken := min(most, full):
            cuts = bounds[ranks * np.arange(taken)[:, None] + (0, rank, rank + 1, ranks)]
            np.maximum(cuts[0], offset, out=cuts[0])
            if taken == steps:  # the last step also passes over whatever is dropped
                cuts[-1, 3] = self.count
            return VariedRun.of(epoch, position - offset, cuts)
        stop = limit(0)
        edges = [offset, *(edge for edge in bounds[1:ranks].tolist() if edge < stop), stop]
        if splits:
            edges = _split(edges, ranks)
        if rank + 1 < len(edges):
            first, size = edges[rank], edges[rank + 1] - edges[rank]
        else:  # uneven="repeat" starts on the epoch again
            first, size = (rank - rest) % self.count, 1
        return Run(position, stop - offset, 1, epoch, first, size)


def _split(edges: list[int], count: int) -> list[int]:
    """The edges of `count` batches, from those of fewer that have enough elements."""
    sizes = np.diff(edges).tolist()
    # Batches cost about the same, so the next to be split is the one in the fewest pieces.
    queue = [(size == 1, 1, -size, number) for number, size in enumerate(sizes)]
    heapify(queue)
    for _ in range(count - len(sizes)):
        _, pieces, negative, number = queue[0]
        heapreplace(queue, (pieces + 1 == -negative, pieces + 1, negative, number))
    starts = (
        edges[number] + sizes[number] * piece // pieces
        for _, pieces, _, number in queue
        for piece in range(pieces)
    )
    return [*sorted(starts), edges[-1]]

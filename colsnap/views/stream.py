"""What an iterator yields from any position on. Nothing here keeps a position of its own.

A read and a shuffle each have a fixed cost that dwarfs a small batch, so both are done for many
steps at once. The first read is of one step and later ones grow, which keeps a restore cheap.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from colsnap.codecs.aliases import ColumnBatch, FlatBatch, Rows
from colsnap.codecs.forms.rows import writable
from colsnap.engine.read import elements
from colsnap.engine.read.source import Source
from colsnap.errors import Error
from colsnap.index.identity import Identity
from colsnap.index.picks import Picks
from colsnap.index.schedule import Run, Schedule
from colsnap.index.shuffle import Order
from colsnap.views.announcing import PlannedReads, announce
from colsnap.views.padding import Padder

_READ_BYTES = 1 << 20  # small enough to be in the processor's cache still when it is used
_ROW_BYTES = 128  # the least that a row counts for, since each may become a Python object
_MAX_FAN_OUT = 8  # a source that splits a read into many gets up to this many times as much
_PLANNED_ROWS = 1 << 17
_GROWTH = 8
_WORTH_A_TREE = 16  # steps; a tree nests quicker, but takes a while to build


class Read(NamedTuple):
    """The elements of some steps, as one flat batch."""

    run: Run
    flat: FlatBatch

    def alike(self) -> Iterator[Read]:
        """The same steps, in reads whose steps all have one size."""
        if type(self.run) is Run:
            yield self
            return
        for step, (start, stop) in enumerate(pairwise(self.run.bounds())):
            yield Read(self.run.part(step, 1), [batch[start:stop] for batch in self.flat])


@dataclass(frozen=True)
class Stream:
    """A source in an order, cut into steps. `first` is the position to begin at."""

    source: Source
    order: Order
    schedule: Schedule
    first: int
    batched: bool
    padders: dict[int, Padder]
    copied_later: frozenset[int] = frozenset()  # the places of columns that padding or torch copies

    @property
    def identity(self) -> Identity:
        """What a saved state must agree on."""
        return self.source.identity.plus(self.order.identity)

    def planned_reads(
        self, position: int, size: int | None = None, here: bool = True
    ) -> PlannedReads:
        """The steps from `position` on, about `size` bytes at a time, with their elements.

        `here` says whether this process will read them.
        """
        if size is None:
            size = _READ_BYTES * min(_MAX_FAN_OUT, self.source.fan_out())
        rows = min(size // _ROW_BYTES, self.source.step(size))
        plan = self._cut(position, max(1, rows // self.schedule.batch_size))
        return announce(plan, self.source, self.order, self.schedule, here)

    def _cut(self, position: int, per_read: int) -> PlannedReads:
        schedule, in_order = self.schedule, type(self.order) is Order
        schedule.check(position)
        per_plan, most = max(1, _PLANNED_ROWS // schedule.batch_size), 1
        while run := schedule.run(position, most):
            picks: Picks
            if in_order and (run.steps == 1 or run.stride == run.size):
                picks = range(run.offset, run.offset + run.steps * run.size)
            else:
                picks = self.order.indices(run.epoch, self.order.deal(run))
            for step in range(0, run.steps, per_read):
                part = picks[run.rows(step, per_read)]
                if len(part) == 1 or (in_order and per_read == 1):  # these can be read in place
                    part = range(int(part[0]), int(part[-1]) + 1)
                yield run.part(step, per_read), part
            position, most = run.end, min(per_plan, most * _GROWTH)

    def reads(self, position: int, size: int | None = None) -> Iterator[Read]:
        """The steps from `position` on, read as `planned_reads` cuts them."""
        for run, picks in self.planned_reads(position, size):
            yield from self.reads_of(run, picks)

    def read(self, picks: Picks) -> FlatBatch:
        """Some elements. Columns that are `copied_later` may be views whatever the user wants."""
        source = self.source
        if not self.batched:  # each element is copied by itself
            return source.read(picks, copy=False)
        if not (source.copy and self.copied_later):
            return source.read(picks)
        flat = enumerate(source.read(picks, copy=False))
        return [batch if place in self.copied_later else writable(batch) for place, batch in flat]

    def reads_of(self, run: Run, picks: Picks) -> Iterator[Read]:
        """One read of some steps. If that fails, the steps before the one at fault still come."""
        try:
            flat = self.read(picks)
        except Error:
            if run.steps == 1:
                raise
            for step in range(run.steps):
                yield Read(run.part(step, 1), self.read(picks[run.rows(step, 1)]))
        else:
            yield Read(run, flat)

    def columns(self, read: Read) -> list[Any]:
        """For each column, what has its value in each step of a read."""
        if not self.batched:
            return read.flat
        run, bounds = read.run, read.run.bounds()
        columns: list[Any] = [
            batch.reshape((run.steps, run.size, *batch.shape[1:]))
            if isinstance(batch, np.ndarray) and type(run) is Run
            else [batch[start:stop] for start, stop in pairwise(bounds)]
            for batch in read.flat
        ]
        for place, padder in self.padders.items():
            columns[place] = list(map(padder, columns[place]))
        return columns

    def values(self, read: Read) -> Rows:
        """What each step of a read yields."""
        if read.run.steps == 1 and self.batched and not self.padders:
            return [self.source.nest(read.flat)]
        columns = self.columns(read)
        if self.source.copy and not self.batched:  # or one kept element would pin the whole read
            columns = list(map(_each_copied, columns))
        return self.nested(columns, read.run.steps)

    def nested(self, columns: list[Any], steps: int) -> Rows:
        """Each step's value, from what each column has at that step's number."""
        if steps >= _WORTH_A_TREE:
            return elements.tree(self.source.spec, iter(columns))
        return [self.source.nest(map(itemgetter(step), columns)) for step in range(steps)]

    def __iter__(self) -> Iterator[Any]:
        """Every value, for a caller that needs no cursor."""
        return chain.from_iterable(
            map(self.values(read).__getitem__, range(read.run.steps))
            for read in self.reads(self.first)
        )


def _each_copied(batch: ColumnBatch) -> Rows:
    if isinstance(batch, np.ndarray):
        return elements.Copied(batch) if batch.ndim > 1 else batch
    return [row.copy() if type(row) is np.ndarray else row for row in batch]

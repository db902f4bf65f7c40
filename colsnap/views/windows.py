"""Windows of one length over the rows of aligned columns, laid end to end."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.aliases import FlatBatch
from colsnap.codecs.chunk import offsets_of, split
from colsnap.codecs.forms.layout import BLOCK_BYTES
from colsnap.codecs.tensors import Array
from colsnap.engine.read.ahead import Need
from colsnap.engine.read.leaves import Bounds, Leaf, Ranged
from colsnap.engine.read.source import Origin, Source
from colsnap.engine.storage.sharing import Shared
from colsnap.errors import UsageError
from colsnap.index.keys import whole
from colsnap.index.lanes import Spread
from colsnap.index.spans import Spans
from colsnap.lazy import cached_property
from colsnap.views import aligned
from colsnap.views.base import fingerprint
from colsnap.views.tape import OnTapes, Tape, width_of


class Windows(OnTapes):
    """`length` steps of some columns from every `stride`-th on, as long as there are that many.

    Unless windows `cross` from one element to the next, `plan` says where they start. `kept` has
    the places in `names` of the columns that are read.
    """

    def __init__(
        self,
        source: Source,
        names: list[str],
        length: int,
        stride: int,
        cross: bool,
        plan: Shared | None = None,
        kept: Sequence[int] | None = None,
    ) -> None:
        self.parts, self._length, self._stride = [source], length, stride
        self._arguments = source, names, length, stride, cross
        columns = [aligned.resized(source.columns[name], length) for name in names]
        spec = nest.unflatten(nest.select(source.spec, names), columns)
        spec, self._kept = aligned.narrowed(spec, kept)
        self._names = [names[place] for place in self._kept]
        tapes = [Tape(source, name) for name in self._names]
        total = tapes[0].runs.total // width_of(columns[self._kept[0]])
        if not (cross or plan):
            plan = Shared(Spans.within(aligned.lengths(source, names), length, stride))
        self._plan, self._spacing = plan, min(stride, total)  # the same windows, in an int64
        count = max(0, (total - length) // stride + 1)
        named = [source.fingerprint, names[0], total, length, stride]
        if plan:
            count = (spans := Spans(*plan.arrays)).total
            named.append(spans.digest.item())
        nbytes = count * sum(columns[place].slot_bytes for place in self._kept)
        super().__init__(spec, count, fingerprint(*named), nbytes, source.copy)
        self.metadata, self._tapes = source.metadata, dict(zip(self.columns, tapes, strict=True))
        pieces_each = 1 + length * len(tapes[0].runs.ends) // max(1, total)
        self.most_gathered = max(1, self.most_gathered // pieces_each)

    @classmethod
    def of(
        cls, source: Source, columns: Any, length: int, stride: int | None, cross: bool
    ) -> Windows:
        """The view for a user's arguments."""
        length = whole("length", length, 1)
        stride = length if stride is None else whole("stride", stride, 1)
        if not isinstance(cross, bool | np.bool_):
            raise UsageError(f"cross must be True or False, found {cross!r:.80}")
        columns = source.one_column(None) if columns is None else columns
        names = aligned.chosen(source, columns, "windows")
        for name in names:
            if (column := source.columns[name]).optional:
                raise UsageError(f"windows need a value in every row, and {name!r} is {column}")
        if cross and len(names) > 1:  # otherwise the plan checks that
            aligned.lengths(source, names)
        return cls(source, names, length, stride, bool(cross))

    def __reduce__(self) -> tuple[Any, ...]:
        return Windows, (*self._arguments, self._plan, self._kept)

    def _without_others(self, names: Collection[str]) -> Source:
        return Windows(*self._arguments, self._plan, aligned.places_of(names, self, self._kept))

    @cached_property
    def _origins(self) -> list[Origin]:
        return self.parts[0].only(self._names).origins()

    def origins(self) -> list[Origin]:
        return self._origins

    def _starts(self, indices: Array) -> Array:
        if self._plan:
            return Spans(*self._plan.arrays).starts(indices, self._spacing)
        return indices * self._spacing

    def _ranges(self, name: str, starts: Array) -> tuple[Array, Array]:
        items = self.columns[name].row_items or 0
        return starts * (items // self._length), np.full(len(starts), items)

    def ranges(self, name: str, indices: Array) -> tuple[Tape, Array, Array]:
        return self._tapes[name], *self._ranges(name, self._starts(indices))

    def take(self, indices: Array, copy: bool) -> FlatBatch:
        starts = self._starts(indices)
        return [
            self._tapes[name].gather(*self._ranges(name, starts)).reshape(-1, *column.dims)
            for name, column in self.columns.items()
        ]

    def leaf(self, index: int, name: str) -> Leaf:
        tape, first, _ = self.ranges(name, np.array([index]))

        def items(ranges: Sequence[Bounds]) -> list[Array]:
            starts, stops = np.array(ranges).T + first
            return split(tape.gather(starts, stops - starts, True), offsets_of(stops - starts))

        column = self.columns[name]
        return Ranged(column, column.dims, items, BLOCK_BYTES // column.item_dtype.itemsize)

    def spread(self) -> Spread:
        source, names = self._arguments[:2]
        columns = [source.columns[name] for name in names]
        step_bytes = sum(column.item_dtype.itemsize * width_of(column) for column in columns)
        return Spread(step_bytes * min(self._length, self._stride), len(names))

    def announce(self, indices: Array, need: Need) -> None:
        starts = self._starts(indices)
        for name, tape in self._tapes.items():
            tape.announce(*self._ranges(name, starts), need)

    def is_cold(self) -> bool:
        return any(map(Tape.is_cold, self._tapes.values()))

    def fan_out(self) -> int:
        return sum(map(Tape.fan_out, self._tapes.values()))

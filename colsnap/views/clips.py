"""Clips: consecutive elements of one episode, as one element.

A batch of clips is one read of their elements. Where all columns are plain arrays, a large batch
reads each clip as one range of a tape instead, which is twice as quick for small elements.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.aliases import ColumnBatch, FlatBatch, Key, Spec
from colsnap.codecs.chunk import expand, merged
from colsnap.codecs.column import Column
from colsnap.codecs.tensors import Array
from colsnap.engine.read.ahead import Need
from colsnap.engine.read.leaves import Leaf
from colsnap.engine.read.source import STEP_BYTES, Origin, Source
from colsnap.engine.storage.sharing import Shared
from colsnap.errors import UsageError
from colsnap.index.keys import whole
from colsnap.index.lanes import Spread
from colsnap.index.spans import Spans
from colsnap.lazy import cached_property
from colsnap.views import aligned
from colsnap.views.base import View, fingerprint
from colsnap.views.tape import Tape, is_plain

_WORTH_TAPES = 2048  # elements in a read, since each column's tape has a fixed cost
_MAX_TUPLE = 1 << 14  # each entry is a column of its own


class Clips(View):
    """`length` elements from every `stride`-th of each run that has one value in column `by`.

    `kept` has the places of the columns that are read, among those of a whole clip.
    """

    def __init__(
        self,
        source: Source,
        by: str,
        length: int,
        stride: int,
        plan: Shared | None = None,
        kept: Sequence[int] | None = None,
    ) -> None:
        self.parts, self._by, self._length, self._stride = [source], by, length, stride
        specs = {name: _clip_spec(name, column, length) for name, column in source.columns.items()}
        spec, self._kept = aligned.narrowed(nest.unflatten(source.spec, specs.values()), kept)
        steps = [
            (name, step)
            for name, own in specs.items()
            for step in (range(length) if isinstance(own, tuple) else [None])
        ]
        self._names = list(dict.fromkeys(steps[place][0] for place in self._kept))
        numbers = {name: number for number, name in enumerate(self._names)}
        # For each column: its place in a batch of `latest`, and for an entry of a tuple, its step.
        self._homes = [(numbers[steps[place][0]], steps[place][1]) for place in self._kept]
        self.latest = source.only(self._names)
        self._plan = plan or Shared(Spans.within(_episodes(source, by), length, stride))
        count = (spans := Spans(*self._plan.arrays)).total
        nbytes = count * length * self.latest.nbytes // max(1, source.count)
        named = fingerprint("clips", source.fingerprint, by, length, stride, spans.digest.item())
        super().__init__(spec, count, named, nbytes, source.copy)
        self.metadata, self._alone = source.metadata, dict[str, Source]()
        self._read_tapes = False  # last time
        self.most_gathered = max(1, self.latest.most_gathered // length)

    @classmethod
    def of(cls, source: Source, length: int, stride: int, by: Key) -> Clips:
        """The view for a user's arguments."""
        length, stride = whole("length", length, 1), whole("stride", stride, 1)
        column = source.columns[name := source.one_column(by)]
        if column.row_items is None and column.stored_as not in ("bytes", "str"):
            raise UsageError(
                f"by= needs text, bytes or numbers of one shape, and {name!r} is {column}"
            )
        return cls(source, name, length, stride)

    def _arguments(self) -> tuple[Source, str, int, int, Shared]:
        return self.parts[0], self._by, self._length, self._stride, self._plan

    def __reduce__(self) -> tuple[Any, ...]:
        return Clips, (*self._arguments(), self._kept)

    def _without_others(self, names: Collection[str]) -> Source:
        return Clips(*self._arguments(), aligned.places_of(names, self, self._kept))

    @cached_property
    def _origins(self) -> list[Origin]:
        return self.parts[0].only({*self._names, self._by}).origins()

    def origins(self) -> list[Origin]:
        return self._origins

    def _starts(self, indices: Array) -> Array:
        return Spans(*self._plan.arrays).starts(indices, self._stride)

    def _elements(self, indices: Array) -> Array:
        return (self._starts(indices)[:, None] + np.arange(self._length)).ravel()

    @cached_property
    def _tapes(self) -> list[Tape]:
        source, columns = self.latest, self.latest.columns
        plain = all(column.stacks and column.row_items for column in columns.values())
        return [Tape(source, name) for name in columns] if plain and is_plain(source) else []

    def _on_tapes(self, indices: Array) -> list[tuple[Tape, Array, Array]]:
        """Each column's tape, with the clips' starts and sizes there, where that is quicker."""
        if len(indices) * self._length < _WORTH_TAPES or not self._tapes:
            return []
        starts, sizes = self._starts(indices), [c.row_items or 0 for c in self.columns.values()]
        return [
            (tape, starts * (size // self._length), np.full(len(starts), size))
            for tape, size in zip(self._tapes, sizes, strict=True)
        ]

    def take(self, indices: Array, copy: bool) -> FlatBatch:
        on_tapes = self._on_tapes(indices)
        self._read_tapes = bool(on_tapes)
        if on_tapes:
            columns = zip(on_tapes, self.columns.values(), strict=True)
            return [Tape.gather(*ranges).reshape(-1, *column.dims) for ranges, column in columns]
        flat, length = self.latest.read(self._elements(indices), copy), self._length
        return [
            _clipped(flat[place], column) if step is None else flat[place][step::length]
            for (place, step), column in zip(self._homes, self.columns.values(), strict=True)
        ]

    def leaf(self, index: int, name: str) -> Leaf:
        if len(self.columns) == 1:
            return super().leaf(index, name)
        alone = self._alone.get(name) or self._alone.setdefault(name, self.only([name]))
        return alone.leaf(index, next(iter(alone.columns)))

    def step(self, size: int = STEP_BYTES) -> int:
        return max(1, self.latest.step(size) // self._length)

    def spread(self) -> Spread:
        row_bytes, columns, _ = self.parts[0].spread()
        return Spread(row_bytes * self._stride, columns, self._length // self._stride)

    def announce(self, indices: Array, need: Need) -> None:
        if need != "next":  # a block's clips overlap
            runs = merged(self._starts(indices), np.full(len(indices), self._length))
            self.latest.announce(expand(*runs), need)
        elif on_tapes := self._on_tapes(indices):
            for tape, starts, sizes in on_tapes:
                tape.announce(starts, sizes, need)
        else:
            self.latest.announce(self._elements(indices), need)

    def is_cold(self) -> bool:
        return any(map(Tape.is_cold, self._tapes)) if self._read_tapes else self.latest.is_cold()

    def fan_out(self) -> int:
        return sum(map(Tape.fan_out, self._tapes)) or self.latest.fan_out()


def _clip_spec(name: str, column: Column, length: int) -> Spec:
    """One array with a step along its first dimension, where values stack, and else a tuple."""
    strings = column.stored_as in ("bytes", "str") and not (column.optional or column.is_json)
    if column.stacks or strings:
        return Column(column.dtype, (length, *column.dims), classes=column.classes)
    if length > _MAX_TUPLE:
        raise UsageError(f"a clip of {name!r}, which is {column}, has at most {_MAX_TUPLE} steps")
    return (column,) * length


def _clipped(batch: ColumnBatch, column: Column) -> ColumnBatch:
    count = len(batch) // column.dims[0]
    if isinstance(batch, np.ndarray):
        return batch.reshape(count, *column.dims)
    return list(np.fromiter(batch, object, len(batch)).reshape(count, -1))


def _episodes(source: Source, by: str) -> Array:
    """The length of each run of elements that have one value in a column."""
    alone = source.only([by])
    step, starts = min(alone.step(), alone.most_gathered), [np.zeros(1, np.int64)]
    for first in range(0, source.count, step):
        low = max(0, first - 1)
        (batch,) = alone.read(range(low, min(source.count, first + step)), False)
        if isinstance(batch, list):
            _refuse_absent(np.array([value is None for value in batch]), low, by, "None")
            numbers = source.columns[by].stored_as == "numbers"
            batch = np.array(batch) if numbers else np.fromiter(batch, object, len(batch))
        values = batch.reshape(len(batch), batch.size // len(batch))
        _refuse_absent((values != values).any(1), low, by, "NaN")
        starts.append(np.flatnonzero((values[1:] != values[:-1]).any(1)) + low + 1)
    return np.diff(np.concatenate(starts), append=source.count)


def _refuse_absent(absent: Array, first: int, by: str, what: str) -> None:
    if absent.any():
        at = first + int(absent.argmax())
        raise UsageError(f"element {at} is in no episode, since its {by!r} is {what}")

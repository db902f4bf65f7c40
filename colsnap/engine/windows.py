"""Windows of one length over a column's rows, laid end to end.

The rows are cut into tapes, each of which can give any stretch of its own items. Consecutive
stored rows are a tape as they lie. Rows in any other order need a table of their lengths.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from colsnap.codecs import nest, rows
from colsnap.codecs.column import Column
from colsnap.codecs.tensors import Array
from colsnap.engine.reader import Reader
from colsnap.engine.source import Source
from colsnap.engine.views import Concat, Select, fingerprint
from colsnap.errors import UsageError
from colsnap.index.cursor import whole
from colsnap.index.runs import Runs, expand, group
from colsnap.index.shuffle import as_array


class _StoredTape:
    """The items of consecutive rows of a stored dataset."""

    def __init__(self, source: Reader, name: str, start: int, stop: int) -> None:
        self.source, self._name = source, name
        self._first = source.item_spans(name, np.array([start])).item(0) if start else 0
        if stop == source.count:
            self.total = source.count_items(name) - self._first
        else:
            self.total = source.item_spans(name, np.array([stop])).item(0) - self._first

    def stretches(self, starts: Array, length: int) -> Array:
        return self.source.stretches(self._name, starts + self._first, length)

    def announce(self, starts: Array, length: int) -> None:
        self.source.announce_stretches(self._name, starts + self._first, length)


class _RowTape:
    """The items of consecutive rows of any source, read row by row."""

    def __init__(self, source: Source, name: str, start: int, stop: int) -> None:
        self.source, self._start = _only(source, name), start
        self._rows = Runs(_lengths(source, name, np.arange(start, stop)))
        self.total = self._rows.total

    def _cover(self, starts: Array, length: int) -> tuple[Array, Array, Array, Array]:
        """The rows under all stretches, how many each has, and its ends in its first and last."""
        first, head = self._rows.find(starts)
        last, tail = self._rows.find(np.minimum(starts + length, self.total) - 1)
        counts = last - first + 1
        return expand(first + self._start, counts), counts, head, tail + 1

    def stretches(self, starts: Array, length: int) -> Array:
        indices, counts, heads, tails = self._cover(starts, length)
        pieces, at = list(self.source.take(indices)[0]), 0
        for count, head, tail in zip(counts.tolist(), heads.tolist(), tails.tolist(), strict=True):
            pieces[at + count - 1] = pieces[at + count - 1][:tail]
            pieces[at] = pieces[at][head:]
            at += count
        return rows.end_to_end(pieces, pieces[0].dtype).reshape(len(starts), length)

    def announce(self, starts: Array, length: int) -> None:
        self.source.announce(self._cover(starts, length)[0])


def _tapes(source: Source, name: str, start: int, stop: int) -> list[_StoredTape | _RowTape]:
    if start == stop or source.columns[name].row_items == 0:
        return []
    if isinstance(source, Reader):
        return [_StoredTape(source, name, start, stop)]
    if isinstance(source, Concat):
        spans = source.runs.cover(start, stop)
        return [tape for n, a, b in spans for tape in _tapes(source.parts[n], name, a, b)]
    if isinstance(source, Select) and (span := source.consecutive(start, stop)):
        return _tapes(source.source, name, *span)
    return [_RowTape(source, name, start, stop)]


def _lengths(source: Source, name: str, indices: Array) -> Array:
    """How many items some rows have. This reads offset indexes, and no values."""
    if (width := source.columns[name].row_items) is not None:
        return np.full(len(indices), width)
    if isinstance(source, Select):
        return _lengths(source.source, name, as_array(source.within(indices)))
    if isinstance(source, Reader):
        return np.diff(source.item_spans(name, indices))[:, 0]
    assert isinstance(source, Concat)
    lengths = np.empty_like(indices)
    for number, places, local in source.by_part(indices):
        lengths[places] = _lengths(source.parts[number], name, local)
    return lengths


def _only(source: Source, name: str) -> Source:
    """The same elements without their other columns."""
    if len(source.columns) == 1:
        return source
    if isinstance(source, Select):
        return Select(_only(source.source, name), source.picks)
    if isinstance(source, Concat):
        return Concat([_only(part, name) for part in source.parts])
    assert isinstance(source, Reader)
    return source.only(name)


class Windows(Source):
    """`length` items of a column from every `stride`-th on, as long as there are that many."""

    def __init__(self, source: Source, column: Any, length: int, stride: int | None) -> None:
        self._length = length = whole("length", length, 1)
        self._stride = stride = length if stride is None else whole("stride", stride, 1)
        self._source, self._column = source, column
        names = list(source.columns) if column is None else nest.resolve(source.spec, column)
        if len(names) != 1:
            raise UsageError(f"windows need one column, and {column!r} stands for {names[:50]}")
        found = source.columns[name := names[0]]
        if found.form != "numbers" or len(found.dims) != 1 or found.optional:
            raise UsageError(
                "windows need a one-dimensional column of numbers that is not optional, "
                f"and {name!r} is {found}"
            )
        self._tapes = _tapes(source, name, 0, source.count)
        self._runs = Runs([tape.total for tape in self._tapes])
        self._window = Column(found.dtype, (length,))
        spec = nest.unflatten(nest.select(source.spec, names), [self._window])
        count = max(0, (self._runs.total - length) // stride + 1)
        named = fingerprint(source.fingerprint, name, self._runs.total, length, stride)
        super().__init__(spec, count, named, count * length * found.item_dtype.itemsize)
        self.metadata = source.metadata
        self._latest = source

    def __reduce__(self) -> tuple[Any, ...]:
        return Windows, (self._source, self._column, self._length, self._stride)

    def take(self, indices: Array) -> list[Any]:
        starts, length, runs = indices * self._stride, self._length, self._runs
        numbers, local = runs.find(starts)
        self._latest = self._tapes[numbers.item(0)].source
        if len(self._tapes) == 1:
            return [self._tapes[0].stretches(starts, length)]
        numbers[starts + length > runs.ends[numbers]] = -1
        shares = group(numbers)
        found = [
            self._tapes[number].stretches(local[places], length)
            if number >= 0
            else np.stack([self._across(start) for start in starts[places].tolist()])
            for number, places in shares
        ]
        return [rows.merge(found, [places for _, places in shares], self._window)]

    def _across(self, start: int) -> Array:
        """A window that begins in one tape and ends in another."""
        spans = self._runs.cover(start, start + self._length)
        pieces = [self._tapes[n].stretches(np.array([a]), b - a)[0] for n, a, b in spans]
        return np.concatenate(pieces)

    def readers(self) -> list[Any]:
        return self._source.readers()

    def is_cold(self) -> bool:
        return self._latest.is_cold()

    def announce(self, indices: Array) -> None:
        numbers, local = self._runs.find(indices * self._stride)
        for number, places in group(numbers):
            self._tapes[number].announce(local[places], self._length)

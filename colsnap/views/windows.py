"""Windows of one length over a column's rows, laid end to end.

The rows are cut into tapes, each of which can give any stretch of its own items. Consecutive
stored rows are a tape as they lie. Rows in any other order need a table of their lengths.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.chunk import expand
from colsnap.codecs.column import Column
from colsnap.codecs.forms import rows
from colsnap.codecs.tensors import Array
from colsnap.engine.read.reader import Reader
from colsnap.engine.read.source import Source
from colsnap.errors import UsageError
from colsnap.index.cursor import whole
from colsnap.index.picks import Picks, Route, as_array, consecutive, within
from colsnap.index.runs import Runs
from colsnap.views.select import Concat, Select, View, fingerprint


class _StoredTape(NamedTuple):
    """The items of a stored dataset."""

    source: Reader
    name: str

    def item_at(self, row: int) -> int:
        """How many items come before a row."""
        if row == self.source.count:
            return self.source.count_items(self.name)
        return row and self.source.item_spans(self.name, np.array([row])).item(0)

    def stretches(self, starts: Array, length: int) -> Array:
        return self.source.stretches(self.name, starts, length)

    def announce(self, starts: Array, length: int) -> None:
        self.source.announce_stretches(self.name, starts, length)


class _RowTape:
    """The items of some rows of any source, read row by row."""

    def __init__(self, source: Source, name: str, picks: Picks) -> None:
        self.source, self._picks = source.only([name]), picks
        self._rows = Runs(_lengths(source, name, as_array(picks)))
        self.total = self._rows.total

    def _cover(self, starts: Array, length: int) -> tuple[Array, Array, Array, Array]:
        """The rows under all stretches, how many each has, and its ends in its first and last."""
        first, head = self._rows.find(starts)
        last, tail = self._rows.find(np.minimum(starts + length, self.total) - 1)
        counts = last - first + 1
        return as_array(within(self._picks, expand(first, counts))), counts, head, tail + 1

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


_Tape: TypeAlias = _StoredTape | _RowTape


def _tapes(source: Source, name: str, picks: Picks) -> list[tuple[_Tape, range]]:
    """The items of some rows, as ranges on tapes."""
    if not len(picks) or source.columns[name].row_items == 0:
        return []
    if isinstance(source, Select):
        return _tapes(source.source, name, within(source.picks, picks))
    span = consecutive(picks)
    if span and isinstance(source, Reader):
        stored = _StoredTape(source, name)
        return [(stored, range(stored.item_at(span.start), stored.item_at(span.stop)))]
    if span and isinstance(source, Concat):
        pieces = list(source.route.cover(span.start, span.stop))
        if all(consecutive(own) for _, own in pieces):
            return [tape for part, own in pieces for tape in _tapes(part, name, own)]
    tape = _RowTape(source, name, picks)
    return [(tape, range(tape.total))]


def _lengths(source: Source, name: str, indices: Array) -> Array:
    """How many items some rows have. This reads offset indexes, and no values."""
    if (width := source.columns[name].row_items) is not None:
        return np.full(len(indices), width)
    if isinstance(source, Select):
        return _lengths(source.source, name, as_array(within(source.picks, indices)))
    if isinstance(source, Reader):
        return np.diff(source.item_spans(name, indices))[:, 0]
    assert isinstance(source, Concat)
    lengths = np.empty_like(indices)
    for part, places, own in source.route.shares(indices):
        lengths[places] = _lengths(part, name, own)
    return lengths


class Windows(View):
    """`length` items of a column from every `stride`-th on, as long as there are that many."""

    def __init__(self, source: Source, column: Any, length: int, stride: int | None) -> None:
        self._length = length = whole("length", length, 1)
        self._stride = stride = length if stride is None else whole("stride", stride, 1)
        self.parts, self.latest, self._column = [source], source, column
        names = list(source.columns) if column is None else nest.resolve(source.spec, column)
        if len(names) != 1:
            raise UsageError(f"windows need one column, and {column!r} stands for {names[:50]}")
        found = source.columns[name := names[0]]
        if found.form != "numbers" or len(found.dims) != 1 or found.optional:
            raise UsageError(
                "windows need a one-dimensional column of numbers that is not optional, "
                f"and {name!r} is {found}"
            )
        self._route = Route[_Tape](_tapes(source, name, range(source.count)))
        self._window, total = Column(found.dtype, (length,)), self._route.runs.total
        spec = nest.unflatten(nest.select(source.spec, names), [self._window])
        count = max(0, (total - length) // stride + 1)
        named = fingerprint(source.fingerprint, name, total, length, stride)
        super().__init__(spec, count, named, count * length * found.item_dtype.itemsize)
        self.metadata = source.metadata

    def __reduce__(self) -> tuple[Any, ...]:
        return Windows, (*self.parts, self._column, self._length, self._stride)

    def take(self, indices: Array) -> list[Any]:
        starts, length, route = indices * self._stride, self._length, self._route
        if len(route.pieces) > 1:
            crossing = starts + length > route.runs.ends[route.runs.which(starts)]
            if np.count_nonzero(crossing):
                result = np.empty((len(starts), length), self._window.item_dtype)
                result[crossing] = list(map(self._across, starts[crossing].tolist()))
                if not crossing.all():
                    result[~crossing] = self.take(indices[~crossing])[0]
                return [result]
        shares = route.shares(starts)
        self.latest = shares[0][0].source
        found = [tape.stretches(own, length) for tape, _, own in shares]
        if len(found) == 1:
            return found
        return [rows.merge(found, [places for _, places, _ in shares], self._window)]

    def _across(self, start: int) -> Array:
        """A window that begins in one piece of tape and ends in another."""
        pieces = self._route.cover(start, start + self._length)
        return np.concatenate([t.stretches(as_array(own[:1]), len(own))[0] for t, own in pieces])

    def announce(self, indices: Array) -> None:
        for tape, _, own in self._route.shares(indices * self._stride):
            tape.announce(own, self._length)

    def fan_out(self) -> int:
        return sum(tape.source.fan_out() for tape in self._route.targets) or 1

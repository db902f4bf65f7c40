"""Sources that renumber other sources, and copy no element."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from colsnap.codecs import fit, nest, rows
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.tensors import Array
from colsnap.engine.elements import Rows
from colsnap.engine.source import STEP_BYTES, Source
from colsnap.errors import RangeError, SpecError, UsageError
from colsnap.index import keys
from colsnap.index.runs import Runs, group
from colsnap.index.shuffle import Picks, as_array


def fingerprint(*parts: Any) -> str:
    """A view's fingerprint, from plain values that settle which elements it has."""
    return xxh3_128_hexdigest(repr(parts).encode())


class _Elements:
    """One element at a time from a source, by the path that a `Dataset` takes."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._known: dict[int, tuple[int, Rows]] = {}

    def __getitem__(self, index: int) -> Any:
        run = bisect_right(self._source.ends, index)
        start, found = self._known.get(run) or self._source.elements(run, self._known)
        return found[index - start]

    def __del__(self) -> None:
        self._known.clear()  # a cycle, which would hold the mappings until a collection


class Select(Source):
    """The elements of `source` at `picks`, which are in range and which nobody else changes."""

    def __init__(self, source: Source, picks: Picks) -> None:
        if isinstance(source, Select):
            picks, source = source.within(picks), source.source
        self.source: Source = source
        self.picks: Picks = _simplest(picks)
        if isinstance(self.picks, range):
            named = repr(self.picks)
        else:
            named = xxh3_128_hexdigest(self.picks.data)
        nbytes = source.nbytes * len(picks) // max(1, source.count)
        super().__init__(source.spec, len(picks), fingerprint(source.fingerprint, named), nbytes)
        self.metadata, self._elements = source.metadata, _Elements(source)

    @classmethod
    def of(cls, source: Source, key: Any) -> Select:
        """The view for a user's slice, integers or mask."""
        if isinstance(key, range) and key:
            low, high = sorted((key[0], key[-1]))
            if low >= 0 and high < source.count:
                return cls(source, key)
        if isinstance(key, slice):
            return cls(source, keys.as_range(key, source.count))
        indices = keys.as_indices(key, source.count)
        if indices.ndim != 1:
            raise RangeError(f"select takes indices in one dimension, found shape {indices.shape}")
        return cls(source, indices.copy())

    def __reduce__(self) -> tuple[Any, ...]:
        return Select, (self.source, self.picks)

    def within(self, mine: Picks) -> Picks:
        """Some of this view's elements, as `source` numbers them."""
        picks = self.picks
        if not isinstance(picks, range):
            return picks[as_array(mine)]
        if isinstance(mine, range):
            start, step = picks.start + mine.start * picks.step, mine.step * picks.step
            return range(start, start + len(mine) * step, step)
        return (mine if picks.step == 1 else mine * picks.step) + picks.start

    def consecutive(self, start: int, stop: int) -> tuple[int, int] | None:
        """Where a range of this view starts and stops in `source`, if it is a range there."""
        if isinstance(self.picks, range) and self.picks.step == 1:
            return self.picks.start + start, self.picks.start + stop
        return None

    def take(self, indices: Array) -> list[Any]:
        return self.source.take(as_array(self.within(indices)))

    def range(self, start: int, stop: int) -> list[Any]:
        if span := self.consecutive(start, stop):
            return self.source.range(*span)
        return self.source.take(as_array(self.picks[start:stop]))

    def chunks(self, start: int, stop: int) -> Iterator[list[Chunk]]:
        span = self.consecutive(start, stop)
        return self.source.chunks(*span) if span else super().chunks(start, stop)

    def __getitem__(self, index: int) -> Any:
        return self._elements[int(self.picks[index])]

    def step(self, size: int = STEP_BYTES) -> int:
        return self.source.step(size)

    def readers(self) -> list[Any]:
        return self.source.readers()

    def is_cold(self) -> bool:
        return self.source.is_cold()

    def announce(self, indices: Array) -> None:
        self.source.announce(as_array(self.within(indices)))


def _simplest(picks: Picks) -> Picks:
    """One form for the same picks however they were given: a range wherever there is one."""
    if not len(picks):
        return range(0)
    first = int(picks[0])
    step = int(picks[1]) - first if len(picks) > 1 else 1
    if isinstance(picks, range) or (step and not np.count_nonzero(np.diff(picks) != step)):
        return range(first, first + len(picks) * step, step)
    return picks


class Concat(Source):
    """Sources end to end, under the narrowest spec that holds them all."""

    def __init__(self, sources: Sequence[Source]) -> None:
        if not sources:
            raise UsageError("expected at least one dataset, found none")
        spec = sources[0].spec
        for number, source in enumerate(sources[1:], 1):
            try:
                spec = nest.join_specs(spec, source.spec)
            except SpecError as error:
                raise SpecError(f"dataset {number} does not fit those before it: {error}") from None
        self.parts: list[Source] = [
            part for s in sources for part in (s.parts if isinstance(s, Concat) else [s])
        ]
        self.runs = Runs([part.count for part in self.parts])
        named = fingerprint(*(part.fingerprint for part in self.parts))
        super().__init__(spec, self.runs.total, named, sum(part.nbytes for part in self.parts))
        self.ends = self.runs.ends.tolist()
        self._alike = [repr(part.spec) == repr(spec) for part in self.parts]
        self._elements = [_Elements(part) for part in self.parts]
        self._latest = self.parts[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return Concat, (self.parts,)

    def _widened(self, number: int, flat: list[Any]) -> list[Any]:
        """A batch of one part, with this view's columns in this view's order."""
        self._latest = part = self.parts[number]
        if self._alike[number]:
            return flat
        found = dict(zip(part.columns, flat, strict=True))
        batches = []
        for name, column in self.columns.items():
            batch = rows.widen(found[name], part.columns[name], column)
            batches.append(np.asarray(batch) if column.stacks else batch)
        return batches

    def by_part(self, indices: Array) -> list[tuple[int, Array, Array]]:
        """Each part that has some of `indices`, with their places and its own numbers for them."""
        numbers, local = self.runs.find(indices)
        return [(number, places, local[places]) for number, places in group(numbers)]

    def take(self, indices: Array) -> list[Any]:
        shares = self.by_part(indices)
        found = [self._widened(n, self.parts[n].take(local)) for n, _, local in shares]
        if len(found) == 1:
            return found[0]
        places = [places for _, places, _ in shares]
        batches = zip(self.columns.values(), *found, strict=True)
        return [rows.merge(parts, places, column) for column, *parts in batches]

    def range(self, start: int, stop: int) -> list[Any]:
        spans = self.runs.cover(start, stop)
        found = [self._widened(n, self.parts[n].range(first, last)) for n, first, last in spans]
        batches = zip(self.columns.values(), *found, strict=True)
        return [rows.join(parts, column) for column, *parts in batches]

    def chunks(self, start: int, stop: int) -> Iterator[list[Chunk]]:
        for number, first, last in self.runs.cover(start, stop):
            part = self.parts[number]
            for chunks in part.chunks(first, last):
                found = dict(zip(part.columns, chunks, strict=True))
                yield [fit.conform(found[name], column) for name, column in self.columns.items()]

    def elements(self, run: int, known: dict[int, tuple[int, Rows]]) -> tuple[int, Rows]:
        known[run] = found = (
            (self.runs.starts.item(run), self._elements[run]) if self._alike[run] else (0, self)
        )
        return found

    def step(self, size: int = STEP_BYTES) -> int:
        return min((part.step(size) for part in self.parts if part.count), default=1)

    def readers(self) -> list[Any]:
        return list(dict.fromkeys(reader for part in self.parts for reader in part.readers()))

    def is_cold(self) -> bool:
        return self._latest.is_cold()  # asking every part would cost more than a warm read

    def announce(self, indices: Array) -> None:
        for number, _, local in self.by_part(indices):
            self.parts[number].announce(local)

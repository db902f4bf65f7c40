"""Sources that renumber other sources, and copy no element."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from colsnap.codecs import nest
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.forms import fit, rows
from colsnap.codecs.tensors import Array
from colsnap.engine.read.elements import Rows
from colsnap.engine.read.joined import join
from colsnap.engine.read.source import STEP_BYTES, Source
from colsnap.errors import CorruptError, NotFoundError, RangeError, SpecError
from colsnap.index import keys
from colsnap.index.picks import Picks, Route, as_array, consecutive, simplest, within
from colsnap.index.runs import Runs
from colsnap.lazy import cached_property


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
        try:
            return found[index - start]
        except (CorruptError, NotFoundError):
            self._known.clear()
        return self._source[index]  # the general path mends a cached copy, or names the cause

    def __del__(self) -> None:
        self._known.clear()  # a cycle, which would hold the mappings until a collection


class View(Source):
    """A source whose elements come from `parts`."""

    parts: list[Source]
    latest: Source  # what was last read from

    def readers(self) -> list[Any]:
        return list(dict.fromkeys(reader for part in self.parts for reader in part.readers()))

    def is_cold(self) -> bool:
        return self.latest.is_cold()  # asking every part would cost more than a warm read


class Select(View):
    """The elements of `source` at `picks`, which are in range and which nobody else changes."""

    def __init__(self, source: Source, picks: Picks) -> None:
        if isinstance(source, Select):
            picks, source = within(source.picks, picks), source.source
        self.source: Source = source
        self.parts, self.latest = [source], source
        self.picks: Picks = simplest(picks)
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

    def take(self, indices: Array) -> list[Any]:
        return self.source.take(as_array(within(self.picks, indices)))

    def range(self, start: int, stop: int) -> list[Any]:
        return self.source.read(self.picks[start:stop])

    def chunks(self, start: int, stop: int) -> Iterator[list[Chunk]]:
        span = consecutive(self.picks[start:stop])
        return self.source.chunks(span.start, span.stop) if span else super().chunks(start, stop)

    def _without_others(self, names: Collection[str]) -> Source:
        return Select(self.source.only(names), self.picks)

    def __getitem__(self, index: int) -> Any:
        return self._elements[int(self.picks[index])]

    def step(self, size: int = STEP_BYTES) -> int:
        return self.source.step(size)

    def announce(self, indices: Array) -> None:
        self.source.announce(as_array(within(self.picks, indices)))

    def fan_out(self) -> int:
        return self.source.fan_out()


class Concat(View):
    """Sources end to end, under the narrowest spec that holds them all."""

    def __init__(self, sources: Sequence[Source]) -> None:
        spec, fitted = sources[0].spec, {sources[0].signature}
        for number, source in enumerate(sources):
            if source.signature not in fitted:
                fitted.add(source.signature)
                try:
                    spec = nest.join_specs(spec, source.spec)
                except SpecError as error:
                    message = f"dataset {number} does not fit those before it: {error}"
                    raise SpecError(message) from None
        self.parts = [part for s in sources for part in (s.parts if isinstance(s, Concat) else [s])]
        self.runs = Runs([part.count for part in self.parts])
        named = fingerprint(*(part.fingerprint for part in self.parts))
        super().__init__(spec, self.runs.total, named, sum(part.nbytes for part in self.parts))
        self.ends = self.runs.ends.tolist()
        self.latest = self.parts[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return Concat, (self.parts,)

    @cached_property
    def route(self) -> Route[Source]:
        """The way from this view's elements to as few sources as can give them."""
        pieces = [
            (part.source, part.picks) if isinstance(part, Select) else (part, range(part.count))
            for part in self.parts
            if part.count
        ]
        shared = join((source for source, _ in pieces), self.spec)
        for number, (source, picks) in enumerate(pieces):
            if source in shared:
                reader, start = shared[source]
                pieces[number] = reader, within(range(start, reader.count), picks)
        return Route(pieces)

    def _read(self, source: Source, picks: Picks) -> list[Any]:
        """A batch of another source, with this view's columns in this view's order."""
        self.latest, flat = source, source.read(picks)
        if source.signature == self.signature:
            return flat
        found = dict(zip(source.columns, flat, strict=True))
        batches = []
        for name, column in self.columns.items():
            batch = rows.widen(found[name], source.columns[name], column)
            batches.append(np.asarray(batch) if column.stacks else batch)
        return batches

    def take(self, indices: Array) -> list[Any]:
        shares = self.route.shares(indices)
        found = [self._read(source, own) for source, _, own in shares]
        if len(found) == 1:
            return found[0]
        places = [places for _, places, _ in shares]
        batches = zip(self.columns.values(), *found, strict=True)
        return [rows.merge(parts, places, column) for column, *parts in batches]

    def range(self, start: int, stop: int) -> list[Any]:
        found = [self._read(source, picks) for source, picks in self.route.cover(start, stop)]
        batches = zip(self.columns.values(), *found, strict=True)
        return [rows.join(parts, column) for column, *parts in batches]

    def chunks(self, start: int, stop: int) -> Iterator[list[Chunk]]:
        for number, first, last in self.runs.cover(start, stop):
            part = self.parts[number]
            for chunks in part.chunks(first, last):
                found = dict(zip(part.columns, chunks, strict=True))
                yield [fit.conform(found[name], column) for name, column in self.columns.items()]

    def _without_others(self, names: Collection[str]) -> Source:
        return Concat([part.only(names) for part in self.parts])

    def elements(self, run: int, known: dict[int, tuple[int, Rows]]) -> tuple[int, Rows]:
        part, start = self.parts[run], self.runs.starts.item(run)
        alike = part.signature == self.signature
        known[run] = found = (start, _Elements(part)) if alike else (0, self)
        return found

    def step(self, size: int = STEP_BYTES) -> int:
        return min((part.step(size) for part in self.parts if part.count), default=1)

    def announce(self, indices: Array) -> None:
        for source, _, own in self.route.shares(indices):
            source.announce(own)

    def fan_out(self) -> int:
        return sum(source.fan_out() for source in self.route.targets) or 1

"""Sources end to end."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from colsnap.codecs import features, nest
from colsnap.codecs.aliases import FlatBatch, Rows
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.forms import fit, rows
from colsnap.codecs.tensors import Array
from colsnap.engine.read.ahead import Need
from colsnap.engine.read.joined import join
from colsnap.engine.read.leaves import Leaf
from colsnap.engine.read.source import STEP_BYTES, Elements, KnownRuns, Source
from colsnap.errors import SpecError
from colsnap.index.picks import Picks, Route, as_array, consecutive, within
from colsnap.index.runs import Runs
from colsnap.lazy import cached_property
from colsnap.views.base import View, fingerprint
from colsnap.views.select import Select


class Concat(View):
    """Sources end to end, under the narrowest spec that holds them all."""

    def __init__(self, sources: Sequence[Source]) -> None:
        spec, fitted = sources[0].spec, {sources[0].signature}
        for number, source in enumerate(sources):
            try:
                if source.signature not in fitted:
                    fitted.add(source.signature)
                    spec = nest.join_specs(spec, source.spec)
                features.check_noted_classes(sources[0].metadata, source.metadata, spec)
            except SpecError as error:
                message = f"dataset {number} does not fit those before it: {error}"
                raise SpecError(message) from None
        self.parts = [part for s in sources for part in (s.parts if isinstance(s, Concat) else [s])]
        self.runs = Runs([part.count for part in self.parts])
        named = fingerprint(*(part.fingerprint for part in self.parts))
        nbytes, copy = sum(part.nbytes for part in self.parts), any(p.copy for p in self.parts)
        super().__init__(spec, self.runs.total, named, nbytes, copy)
        self.ends = self.runs.ends.tolist()
        self.latest, others = self.parts[0], [part.metadata for part in self.parts[1:]]
        self.metadata = {
            key: value
            for key, value in self.latest.metadata.items()
            if all(key in other and other[key] == value for other in others)
        }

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

    def _read(self, source: Source, picks: Picks, copy: bool) -> FlatBatch:
        """A batch of another source, with this view's columns in this view's order."""
        self.latest, flat = source, source.read(picks, copy)
        if source.signature == self.signature:
            return flat
        found = dict(zip(source.columns, flat, strict=True))
        batches: FlatBatch = []
        for name, column in self.columns.items():
            batch = rows.widen(found[name], source.columns[name], column)
            batches.append(np.asarray(batch) if column.stacks else batch)
        return batches

    def take(self, indices: Array, copy: bool) -> FlatBatch:
        shares = self.route.shares(indices)
        found = [self._read(source, own, copy) for source, _, own in shares]
        return rows.merge(found, [places for _, places, _ in shares], self.columns.values())

    def read_range(self, start: int, stop: int, copy: bool) -> FlatBatch:
        found = [self._read(source, own, copy) for source, own in self.route.cover(start, stop)]
        return rows.join(found, self.columns.values())

    def chunks(self, start: int, stop: int) -> Iterator[list[Chunk]]:
        for number, first, last in self.runs.cover(start, stop):
            part = self.parts[number]
            for chunks in part.chunks(first, last):
                found = dict(zip(part.columns, chunks, strict=True))
                yield [fit.conform(found[name], column) for name, column in self.columns.items()]

    def _without_others(self, names: Collection[str]) -> Source:
        return Concat([part.only(names) for part in self.parts])

    def elements(self, run: int, known: KnownRuns) -> tuple[int, Rows]:
        part, start = self.parts[run], self.runs.starts.item(run)
        alike = (part.signature, part.copy) == (self.signature, self.copy)
        known[run] = found = (start, Elements(part)) if alike else (0, self)
        return found

    def leaf(self, index: int, name: str) -> Leaf:
        number = bisect_right(self.ends, index)
        part = self.parts[number]
        if part.columns[name].base != self.columns[name].base:  # its `[]` has a type here, or JSON
            return super().leaf(index, name)
        return part.leaf(index - self.runs.starts.item(number), name)

    def _varying_lengths(self, name: str, picks: Picks) -> Array:
        if span := consecutive(picks):
            cover = self.route.cover(span.start, span.stop)
            return np.concatenate([source.lengths(name, own) for source, own in cover])
        found = np.empty(len(picks), np.int64)
        for source, places, own in self.route.shares(as_array(picks)):
            found[places] = source.lengths(name, own)
        return found

    def step(self, size: int = STEP_BYTES) -> int:
        return min((part.step(size) for part in self.parts if part.count), default=1)

    def announce(self, indices: Array, need: Need) -> None:
        for source, _, own in self.route.shares(indices):
            source.announce(own, need)

    def fan_out(self) -> int:
        return sum(source.fan_out() for source in self.route.targets) or 1

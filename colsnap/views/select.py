"""Some elements of a source, in any order."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from xxhash import xxh3_128_hexdigest

from colsnap.codecs.aliases import Element, FlatBatch
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.tensors import Array
from colsnap.engine.read.ahead import Need
from colsnap.engine.read.leaves import Leaf
from colsnap.engine.read.source import STEP_BYTES, Elements, Source
from colsnap.errors import RangeError
from colsnap.index import keys
from colsnap.index.picks import Picks, as_array, consecutive, simplest, within
from colsnap.views.base import View, fingerprint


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
        named = fingerprint(source.fingerprint, named)
        super().__init__(source.spec, len(picks), named, nbytes, source.copy)
        self.metadata, self._elements = source.metadata, Elements(source)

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
        return cls(source, indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return Select, (self.source, self.picks)

    def take(self, indices: Array, copy: bool) -> FlatBatch:
        return self.source.take(as_array(within(self.picks, indices)), copy)

    def read_range(self, start: int, stop: int, copy: bool) -> FlatBatch:
        return self.source.read(self.picks[start:stop], copy)

    def chunks(self, start: int, stop: int) -> Iterator[list[Chunk]]:
        span = consecutive(self.picks[start:stop])
        return self.source.chunks(span.start, span.stop) if span else super().chunks(start, stop)

    def _without_others(self, names: Collection[str]) -> Source:
        return Select(self.source.only(names), self.picks)

    def __getitem__(self, index: int) -> Element:
        return self._elements[int(self.picks[index])]

    def leaf(self, index: int, name: str) -> Leaf:
        return self.source.leaf(int(self.picks[index]), name)

    def _varying_lengths(self, name: str, picks: Picks) -> Array:
        return self.source.lengths(name, within(self.picks, picks))

    def step(self, size: int = STEP_BYTES) -> int:
        return self.source.step(size)

    def announce(self, indices: Array, need: Need) -> None:
        self.source.announce(as_array(within(self.picks, indices)), need)

    def fan_out(self) -> int:
        return self.source.fan_out()

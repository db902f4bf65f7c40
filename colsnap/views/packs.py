"""Documents side by side in rows of one length, as `index/packing.py` plans them.

A batch of packs is one read of their documents from the source, and one copy that joins those
with the padding. Only the pieces of huge documents are read apart, as ranges of a tape.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.aliases import FlatBatch, Spec
from colsnap.codecs.chunk import end_to_end, expand, offsets_of, split
from colsnap.codecs.column import Column
from colsnap.codecs.forms import fit
from colsnap.codecs.tensors import Array
from colsnap.engine.read.ahead import Need
from colsnap.engine.read.leaves import Leaf, Loaded
from colsnap.engine.read.source import Source
from colsnap.engine.storage.sharing import Shared
from colsnap.errors import Error, SpecError, UsageError
from colsnap.index import fitting, packing
from colsnap.index.keys import whole
from colsnap.index.lanes import Spread
from colsnap.index.packing import Pieces, Plan
from colsnap.index.picks import as_array
from colsnap.lazy import cached_property
from colsnap.views import aligned
from colsnap.views.base import View, fingerprint
from colsnap.views.tape import Tape, width_of

_MAX_HELD_BYTES = 1 << 23  # of a stretch
_ADDED = ("position_ids", "segment_ids")
_IDS = np.dtype(np.int32)
_BARE = "tokens"  # the key for elements that are a bare array


class Settings(NamedTuple):
    """A user's arguments, checked. `pads` has the bytes of the padding for each of `names`."""

    length: int
    overlong: str
    seed: int
    names: tuple[str, ...]
    pads: tuple[bytes, ...]


class Packs(View):
    """All columns of `source`, packed, and then `_ADDED`. `kept` has the places of those read.

    `nbytes` leaves out the added columns, since it sets how much a block shuffle reads at once.
    """

    def __init__(
        self,
        source: Source,
        settings: Settings,
        plan: Shared | None = None,
        kept: Sequence[int] | None = None,
    ) -> None:
        self.parts, self.latest, self._settings = [source], source, settings
        self._plan = plan or Shared(_planned(source, settings))
        spec, self._kept = aligned.narrowed(_packed_spec(source.spec, settings.length), kept)
        count = (planned := Plan(*self._plan.arrays)).packs
        named = fingerprint("pack", source.fingerprint, *settings, planned.digest.item())
        super().__init__(spec, count, named, 0, source.copy)
        self._places = [place for place in self._kept if place < len(source.columns)]
        sizes = [column.slot_bytes for column in self.columns.values()]
        self.nbytes = count * sum(sizes[: len(self._places) or None])
        self.metadata, self._latest_tape = source.metadata, list[Tape]()
        self._short: dict[range, bool] = {}
        pieces_each = 1 + source.count // max(1, count)
        self.most_gathered = max(1, min(self.most_gathered // pieces_each, self.step()))

    @classmethod
    def of(
        cls, source: Source, length: int, columns: Any, overlong: str, pad: Any, seed: int
    ) -> Packs:
        """The view for a user's arguments."""
        length, seed = whole("length", length, 1), whole("seed", seed)
        if length > fitting.MAX_CAPACITY:
            raise UsageError(f"length must be at most {fitting.MAX_CAPACITY}, found {length}")
        if not isinstance(overlong, str) or overlong not in packing.OVERLONG:
            raise UsageError(f"overlong must be one of {packing.OVERLONG}, found {overlong!r:.80}")
        names = _varying(source) if columns is None else aligned.chosen(source, columns, "packs")
        if taken := [name for name in names if name.partition("/")[0] in _ADDED]:
            raise UsageError(f"pack adds its own {taken[0]!r}, so leave that out of columns=")
        settings = Settings(length, str(overlong), seed, tuple(names), _pads(source, names, pad))
        return cls(source.only(names), settings)

    def __reduce__(self) -> tuple[Any, ...]:
        return Packs, (*self.parts, self._settings, self._plan, self._kept)

    def _without_others(self, names: Collection[str]) -> Source:
        kept = aligned.places_of(names, self, self._kept)
        return Packs(self.parts[0], self._settings, self._plan, kept)

    @cached_property
    def _documents(self) -> Source:
        """The source, with the columns that are read."""
        names = list(self.parts[0].columns)
        return self.parts[0].only([names[place] for place in self._places] or names)

    def _pieces(self, indices: Array) -> Pieces:
        return Plan(*self._plan.arrays).pieces(indices, self._settings.length)

    def take(self, indices: Array, copy: bool) -> FlatBatch:
        pieces = self._pieces(indices)
        layout = _Layout(pieces, self._settings.length)
        flat: FlatBatch = []
        if self._places:
            columns = zip(self._places, self._read(pieces), self.columns.values(), strict=False)
            for place, values, column in columns:
                flat.append(layout.joined(values, column, self._settings.pads[place]))
        for place, make in enumerate((layout.positions, layout.segments), len(self._settings.pads)):
            if place in self._kept:
                flat.append(make())
        return flat

    def _read(self, pieces: Pieces) -> list[Array]:
        """For each column, an array of objects with each piece's values."""
        source, (_, rows, starts, sizes, huge) = self._documents, pieces
        found = list(np.empty((len(source.columns), len(rows)), object))
        if len(small := np.flatnonzero(~huge)):
            for values, batch in zip(found, source.read(rows[small], False), strict=True):
                values[small] = np.fromiter(batch, object, len(small))
            cut = small[np.fromiter(map(len, batch), np.int64, len(small)) != sizes[small]]
            for at, start, size in np.array([cut, starts[cut], sizes[cut]]).T.tolist():
                for values in found:
                    values[at] = values[at][start : start + size or None]
        if len(small) < len(rows):
            for values, name in zip(found, source.columns, strict=True):
                tape, firsts, counts = self._ranges(name, pieces, huge)
                items = split(tape.gather(firsts, counts), offsets_of(counts))
                values[huge] = np.fromiter(items, object, len(items))
            self._latest_tape = [tape]
        return found

    def _ranges(self, name: str, pieces: Pieces, some: Array | slice) -> tuple[Tape, Array, Array]:
        """A tape of some pieces' documents, and what is read of it: all of those not huge."""
        tape = Tape(self._documents, name, pieces.rows[some])
        runs, width = tape.runs, width_of(self._documents.columns[name])
        starts, sizes, huge = pieces.starts[some], pieces.sizes[some], pieces.huge[some]
        starts = starts * width + np.where(starts < 0, runs.ends, runs.starts)
        sizes = np.where(huge, sizes * width, runs.ends - runs.starts)
        return tape, np.where(huge, starts, runs.starts), sizes

    def leaf(self, index: int, name: str) -> Leaf:
        batch = self.take(np.array([index]), True)[list(self.columns).index(name)]
        return Loaded(batch[0], self.columns[name])

    def spread(self) -> Spread:
        sizes = [
            column.item_dtype.itemsize * width_of(column)
            for column in self.parts[0].columns.values()
        ]
        grain = self.count // max(1, Plan(*self._plan.arrays).stretches.shape[1] - 1)
        return Spread(sum(sizes) * self._settings.length, len(sizes), grain)

    def announce(self, indices: Array, need: Need) -> None:
        if not self._places:
            return
        if need != "next" and (stretches := self._stretches_under(indices)):
            for stretch in stretches:
                self._documents.announce(as_array(stretch), need)
            return
        source, pieces = self._documents, self._pieces(indices)
        by_range = pieces.huge if need == "next" else np.ones(len(pieces.rows), bool)
        if len(rows := pieces.rows[~by_range]):
            source.announce(rows[: source.most_gathered], need)
        with suppress(Error):  # the read that follows will report it
            for name in source.columns if by_range.any() else ():
                tape, starts, sizes = self._ranges(name, pieces, by_range)
                tape.announce(starts, sizes, need)

    def _stretches_under(self, indices: Array) -> list[range]:
        """The documents of each stretch that a block of packs is in, if they are worth holding."""
        rows, packs = Plan(*self._plan.arrays).stretches[:2]
        first, last = packs.searchsorted([indices.min(), indices.max()], "right").tolist()
        if packs[last - 1] - packs[first] > 2 * len(indices):  # they are scattered
            return []
        found = list(starmap(range, pairwise(rows[first - 1 : last + 1].tolist())))
        with suppress(Error):
            return found if all(map(self._is_short, found)) else []
        return []

    def _is_short(self, rows: range) -> bool:
        """Whether some documents are worth reading whole, which a book among them is not."""
        if (known := self._short.get(rows)) is None:
            items = self._documents.lengths(next(iter(self._documents.columns)), rows).sum()
            size = int(items) * self.nbytes / self.count / self._settings.length
            known = self._short[rows] = size <= _MAX_HELD_BYTES
        return known

    def is_cold(self) -> bool:
        return self._documents.is_cold() or any(map(Tape.is_cold, self._latest_tape))

    def fan_out(self) -> int:
        return self._documents.fan_out()


class _Layout:
    """A batch as slots that lie end to end: each pack's pieces, and then its padding."""

    def __init__(self, pieces: Pieces, length: int) -> None:
        counts, self._length, self._packs = pieces.counts, length, len(pieces.counts)
        self._slots_each, ends = counts + 1, counts.cumsum()
        self._pads = ends + np.arange(len(counts))
        self._pieces = np.arange(len(pieces.sizes)) + np.arange(len(counts)).repeat(counts)
        self._padding = length - np.add.reduceat(pieces.sizes, ends - counts)
        self._sizes = np.empty(len(pieces.sizes) + len(counts), np.int64)
        self._sizes[self._pieces], self._sizes[self._pads] = pieces.sizes, self._padding

    def joined(self, pieces: Array, column: Column, pad: bytes) -> Array:
        slots, step = np.empty(len(self._sizes), object), pad * width_of(column)
        slots[self._pieces] = pieces
        slots[self._pads] = np.fromiter(map(step.__mul__, self._padding.tolist()), object)
        return end_to_end(slots.tolist(), column.item_dtype).reshape(self._packs, *column.dims)

    def positions(self) -> Array:
        keys = self._sizes.copy()
        keys[self._pads] = -self._padding
        slots = list(map(_positions(self._length).__getitem__, keys.tolist()))
        return end_to_end(slots, _IDS).reshape(self._packs, self._length)

    def segments(self) -> Array:
        numbers = expand(np.ones(self._packs, np.int64), self._slots_each)
        numbers[self._pads] = 0
        return numbers.astype(_IDS).repeat(self._sizes).reshape(self._packs, self._length)


class _Positions(dict[int, memoryview]):
    """The positions in a piece of each size, and under a negative size those in padding.

    Joining these is three times as quick as any arithmetic over the batch.
    """

    def __init__(self, length: int) -> None:
        self._rising, self._zeros = np.arange(length, dtype=_IDS).data, np.zeros(length, _IDS).data

    def __missing__(self, size: int) -> memoryview:
        return self.setdefault(size, self._rising[:size] if size > 0 else self._zeros[:-size])


_positions = lru_cache(maxsize=4)(_Positions)


def _varying(source: Source) -> list[str]:
    columns = source.columns.items()
    if names := [n for n, c in columns if c.stored_as == "numbers" and c.dims == (None,)]:
        return names
    raise UsageError(
        "no one-dimensional column of numbers varies in length, so name those to pack with "
        f"columns=; there are {list(source.columns)[:50]}"
    )


def _pads(source: Source, names: list[str], pad: Any) -> tuple[bytes, ...]:
    if isinstance(pad, Mapping):
        pads = {name: pad[key] for key in pad for name in nest.resolve(source.spec, key)}
    else:
        pads = {names[0]: pad} if len(names) == 1 else {}
    if missing := [name for name in names if name not in pads]:
        raise UsageError(
            f"pad= must be a dict with a number for each of the packed columns {names[:50]}, such "
            f"as -100 for labels, and has none for {missing[0]!r}"
        )
    return tuple(_pad_bytes(name, source.columns[name], pads[name]) for name in names)


def _pad_bytes(name: str, column: Column, pad: Any) -> bytes:
    number = pad.item() if isinstance(pad, np.number | np.bool_) else pad
    if type(number) in (int, bool) and number in (0, 1):  # which suits masks of any dtype
        return np.full((), number).astype(column.item_dtype).tobytes()
    try:
        return bytes(fit.fit(name, [number], Column(column.dtype), 0, True).values.tobytes())
    except SpecError:
        raise UsageError(f"cannot pad column {name!r} of {column} with {pad!r:.80}") from None


def _packed_spec(spec: Spec, length: int) -> Spec:
    packed = nest.map_leaves(lambda column: aligned.resized(column, length), spec)
    if not isinstance(packed, dict):
        items = nest.children(packed) or {_BARE: packed}
        packed = {str(key): item for key, item in items.items()}
    return {**packed, **dict.fromkeys(_ADDED, Column(_IDS, (length,)))}


def _planned(source: Source, settings: Settings) -> Plan:
    length, lengths = settings.length, aligned.lengths(source, list(source.columns))
    if settings.overlong == "error" and (overlong := lengths > length).any():
        at = int(overlong.argmax())
        raise UsageError(
            f"element {at} has a length of {lengths[at]}, which does not fit a pack of {length}; "
            "overlong= can split, truncate or drop it"
        )
    return packing.plan(lengths, length, settings.overlong, settings.seed)

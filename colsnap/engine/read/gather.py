"""Random batches from shards that share their layouts.

There are two rounds, each over all columns at once. The first fetches what a row's number
addresses: values of fixed size, and indexes. The second fetches what those indexes point to.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import repeat
from typing import Any

import numpy as np

from colsnap.codecs.chunk import expand, offsets_of, split
from colsnap.codecs.column import Column
from colsnap.codecs.forms import rows
from colsnap.codecs.forms.layout import Layout
from colsnap.codecs.tensors import Array
from colsnap.engine.read import memory
from colsnap.engine.read.blocks import Parts, Pick
from colsnap.engine.read.segment import Segment, impossible
from colsnap.engine.read.shortcut import Lookup, Shortcut
from colsnap.index.runs import group

_INT64, _BYTE = np.dtype(np.int64), np.dtype(np.uint8)
_BITS = np.array([1 << bit for bit in range(8)], _BYTE)
_LINE_SHIFT = 6  # a cache line is 64 bytes
_NO_SPANS = repeat(None)


class _Gatherer:
    """Makes one column's batch from what the two rounds found."""

    def __init__(self, name: str, column: Column, layout: Layout, shards: int, mapped: bool):
        self.name, self.column, self.layout = name, column, layout
        self.index = "frames" if layout.codec else "offsets" if layout.row_bytes is None else None
        self.unit = 1 if layout.codec else layout.dtype.itemsize  # what the index counts
        raw = not layout.codec and not layout.narrowed
        self.direct = bool(raw and column.stacks and layout.row_bytes)
        self.in_place = bool(
            raw and mapped and self.index and layout.column.form in ("numbers", "arrow")
        )
        self.slots: dict[str, int] = {}  # each role's place in the first round
        self._items: dict[int, Any] = {}
        self._empty = np.frombuffer(b"", layout.dtype)
        self._decompressors: list[Any] = []
        self._decompressor_of = np.zeros(shards if layout.codec else 0, np.int64)

    def add(self, number: int, segment: Segment) -> None:
        if self.layout.codec:
            if segment.decompressor not in self._decompressors:
                self._decompressors.append(segment.decompressor)
            self._decompressor_of[number] = self._decompressors.index(segment.decompressor)
        elif self.in_place:
            self._items[number] = segment.items

    def batch(self, found: list[Array], pick: Pick, local: Array, spans: Any) -> Any:
        """`spans` has the address and the size of each row, unless rows are read in place."""
        slots, own = self.slots, self.layout.column
        if self.in_place:
            items, empty = self._items, self._empty
            starts, stops = found[slots["offsets"]].T.tolist()
            raw: Any = [
                items[shard][a:b] if a != b else empty
                for shard, a, b in zip(pick.shards.tolist(), starts, stops, strict=True)
            ]
        elif self.index:
            raw = self._copies(found, pick, *spans)
        elif own.form == "untyped":
            raw = rows.untyped_rows(len(local))
        elif "values" in slots:
            raw = found[slots["values"]].astype(own.item_dtype, copy=False)
        else:
            raw = np.empty((len(local), *own.dims), own.item_dtype)
        if own.form == "arrow":
            return self._arrow_rows(raw, pick, local)
        valid = (found[slots["valid"]] & _BITS[local & 7]).astype(bool) if own.optional else None
        shapes = found[slots["shapes"]] if own.stores_shapes else None
        return rows.widen(rows.finish(own, raw, shapes, valid), own, self.column)

    def _copies(self, found: list[Array], pick: Pick, addresses: Array, sizes: Array) -> Any:
        layout, own = self.layout, self.layout.column
        if own.form != "numbers" and not layout.codec:
            return _strings(addresses, sizes, own.form == "str")
        _touch_whole(addresses, sizes)
        pieces: Any = memory.windows(addresses, sizes)
        if layout.codec:
            if layout.row_bytes is None:
                starts, stops = _bounded(found[self.slots["offsets"]], 1 << 58)
                whole = (stops - starts) * layout.dtype.itemsize
            else:
                whole = np.full(len(sizes), layout.row_bytes)
            pieces, sizes = self._decompress(pieces, pick, sizes, whole), whole
        if own.form != "numbers":
            return list(
                map(str, pieces, repeat("utf-8")) if own.form == "str" else map(bytes, pieces)
            )
        flat = rows.end_to_end(pieces, layout.dtype).astype(own.item_dtype, copy=False)
        if layout.row_bytes is not None:
            return flat.reshape((len(sizes), *own.dims))
        flat.flags.writeable = False
        return split(flat, offsets_of(sizes // layout.dtype.itemsize))

    def _decompress(self, frames: list[Any], pick: Pick, lengths: Array, sizes: Array) -> Any:
        if len(self._decompressors) == 1:
            return self._decompressors[0].rows(frames, lengths, sizes)
        for number, places in group(self._decompressor_of[pick.shards]):
            chosen = [frames[place] for place in places.tolist()]
            decoded = self._decompressors[number].rows(chosen, lengths[places], sizes[places])
            for place, row in zip(places.tolist(), decoded, strict=True):
                frames[place] = row
        return frames

    def _arrow_rows(self, raw: list[Any], pick: Pick, local: Array) -> list[Any]:
        shift, batch = self.layout.page_shift, []
        place = list(pick.opener.columns).index(self.name)
        segments = {n: pick.opener.segments(n)[place] for n in set(pick.shards.tolist())}
        for page, shard, row in zip(raw, pick.shards.tolist(), local.tolist(), strict=True):
            batch.append(segments[shard].page(row >> shift, page)[row & (1 << shift) - 1].as_py())
        return batch


def _strings(addresses: Array, sizes: Array, text: bool) -> list[Any]:
    if width := rows.width_of(sizes):
        memory.touch(addresses)
        padded = memory.gatherer(_BYTE, (width,))(addresses)
        if (found := rows.short_strings(padded, sizes, text)) is not None:
            return found
    _touch_whole(addresses, sizes)
    found = memory.copies(addresses, sizes)
    return list(map(bytes.decode, found)) if text else found


def _touch_whole(addresses: Array, sizes: Array) -> None:
    if len(sizes) >= memory.MIN_TOUCHED and sizes.sum() < memory.MAX_TOUCHED << _LINE_SHIFT:
        lines = (sizes + (1 << _LINE_SHIFT) - 1) >> _LINE_SHIFT
        memory.touch(expand(addresses >> _LINE_SHIFT, lines) << _LINE_SHIFT)


def _bounded(pairs: Array, limit: Any) -> tuple[Array, Array]:
    """The starts and the stops in pairs of offsets, which must rise from 0 to at most `limit`."""
    unsigned = pairs.view(np.uint64)
    starts, stops = unsigned[..., 0], unsigned[..., 1]
    if np.count_nonzero(starts > stops) or np.count_nonzero(stops > limit):
        raise ValueError("an offset lies outside the values")
    return pairs[..., 0], pairs[..., 1]


class Plan:
    """Reads batches from those shards of a table that have the given layouts."""

    def __init__(
        self, columns: dict[str, Column], layouts: dict[str, Layout], shards: int, mapped: bool
    ) -> None:
        self.mapped, self._shards, self._layouts = mapped, shards, layouts
        self._gatherers = [_Gatherer(n, c, layouts[n], shards, mapped) for n, c in columns.items()]
        self._indexed = [gatherer for gatherer in self._gatherers if gatherer.index]
        roles: list[tuple[str, str]] = []
        self._lookups: list[Lookup] = []
        for gatherer in self._gatherers:
            for role in gatherer.layout.strides:
                if lookup := _lookup(gatherer.layout, role):
                    gatherer.slots[role] = len(roles)
                    roles.append((gatherer.name, role))
                    self._lookups.append(lookup)
        self._gathers = [memory.gatherer(lookup.dtype, lookup.shape) for lookup in self._lookups]
        steps = [(lookup.stride, lookup.size, lookup.shift) for lookup in self._lookups]
        self._strides, self._widths, shifts = np.array(steps, np.int64).reshape(-1, 3).T[:, :, None]
        self._shifts = shifts if shifts.any() else None
        self.direct = all(gatherer.direct for gatherer in self._gatherers)
        self._indexed_names = " or ".join(gatherer.name for gatherer in self._indexed)
        self._in_place = all(gatherer.in_place for gatherer in self._indexed)
        self._index_slots = [gatherer.slots[gatherer.index or ""] for gatherer in self._indexed]
        units = np.array([gatherer.unit for gatherer in self._indexed], np.int64)[:, None]
        self._units = units if (units > 1).any() else None
        self._limits = np.zeros((len(self._indexed), shards), np.uint64)
        self._first = self._parts(roles)
        self._second = self._parts([(gatherer.name, "values") for gatherer in self._indexed])
        self._stretches: dict[str, Parts] = {}

    def _parts(self, roles: list[tuple[str, str]]) -> Parts:
        blocks = [self._layouts[name].block(role) for name, role in roles]
        return Parts(roles, blocks, self._shards, self.mapped)

    def add(self, number: int, segments: list[Segment]) -> None:
        """Take in a shard. The caller keeps it alive for as long as the plan is used."""
        self._first.add(number, segments[0].shard)
        self._second.add(number, segments[0].shard)
        self._limits[:, number] = self._second.sizes[:, number] // [g.unit for g in self._indexed]
        for gatherer, segment in zip(self._gatherers, segments, strict=True):
            gatherer.add(number, segment)

    def _locate_first(self, pick: Pick, local: Array) -> tuple[Array, Any]:
        starts = (local if self._shifts is None else local >> self._shifts) * self._strides
        return self._first.locate(pick, starts, self._widths)

    def announce(self, pick: Pick, local: Array) -> None:
        """Have the disk start on some rows. Only their indexes are waited for."""
        addresses, _ = self._locate_first(pick, local)
        if self._indexed:
            pairs = np.array([self._gathers[slot](addresses[slot]) for slot in self._index_slots])
            spans = pairs.transpose(2, 0, 1) * (1 if self._units is None else self._units)
            # They are unchecked, and so only a hint.
            starts, stops = spans.clip(0, self._second.sizes.take(pick.shards, 1))
            self._second.locate(pick, starts, np.maximum(stops - starts, 0))

    def take(self, pick: Pick, local: Array) -> list[Any]:
        """A batch for each column: row `local[i]` of shard `pick.shards[i]`, which must exist."""
        addresses, _buffer = self._locate_first(pick, local)
        memory.touch(addresses)
        found = [gather(at) for gather, at in zip(self._gathers, addresses, strict=True)]
        return found if self.direct else self.finish(found, pick, local)

    def finish(self, found: list[Array], pick: Pick, local: Array) -> list[Any]:
        """The second round, after what the first has `found`."""
        name = self._indexed_names
        try:
            spans, _buffer = (
                self._locate_second(found, pick) if self._indexed else (_NO_SPANS, None)
            )
            batches = []
            for gatherer in self._gatherers:
                if gatherer.direct:
                    batches.append(found[gatherer.slots["values"]])
                else:
                    name = gatherer.name
                    batches.append(
                        gatherer.batch(found, pick, local, gatherer.index and next(spans))
                    )
            return batches
        except ValueError as error:
            raise impossible(pick.opener.file(pick.shards.item(0)).parent, name, error) from None

    def _locate_second(self, found: list[Array], pick: Pick) -> tuple[Iterator[Any], Any]:
        slots = self._index_slots
        pairs = found[slots[0]][None] if len(slots) == 1 else np.array([found[s] for s in slots])
        starts, stops = _bounded(pairs, self._limits.take(pick.shards, 1))
        if self._in_place and not (pick.unchecked or pick.cold):
            return _NO_SPANS, None
        sizes = stops - starts
        if self._units is not None:
            starts, sizes = starts * self._units, sizes * self._units
        addresses, buffer = self._second.locate(pick, starts, sizes)
        return ((addresses[at], sizes[at]) for at in range(len(slots))), buffer

    def shortcut(self, firsts: Array) -> Shortcut:
        """The first round, once this plan has every shard, mapped and checked."""
        return Shortcut(self._lookups, self._first.starts, firsts, local=not self.direct)

    def stretches(self, name: str, pick: Pick, starts: Array, length: int) -> Array | None:
        """`length` items of a column from each of `starts`. None if it is compressed."""
        layout = self._layouts[name]
        if layout.codec:
            return None
        if (parts := self._stretches.get(name)) is None:
            parts = self._stretches.setdefault(name, self._parts([(name, "values")]))
        for number in set(pick.shards[parts.sizes[0][pick.shards] == 0].tolist()):
            parts.add(number, pick.opener.shard(number))
        starts, size = starts * layout.dtype.itemsize, length * layout.dtype.itemsize
        if np.count_nonzero(starts + size > parts.sizes[0][pick.shards]):
            error = ValueError("it has fewer items than the manifest says")
            raise impossible(pick.opener.file(pick.shards.item(0)).parent, name, error)
        addresses, _buffer = parts.locate(pick, starts[None], np.array([[size]]))
        return memory.gatherer(layout.dtype, (length,))(addresses[0])


def _lookup(layout: Layout, role: str) -> Lookup | None:
    stride = layout.strides[role]
    if role == "values" and layout.row_bytes and not layout.codec:
        return Lookup(layout.dtype, layout.column.dims, stride, 0)
    if role in ("offsets", "frames"):
        return Lookup(_INT64, (2,), stride, layout.page_shift)
    if role == "shapes":
        return Lookup(_INT64, (len(layout.column.dims),), stride, 0)
    return Lookup(_BYTE, (), stride, 3) if role == "valid" else None

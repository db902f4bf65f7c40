"""Random batches from shards that share their layouts.

There are two rounds, each over all columns at once. The first fetches what a row's number
addresses: values of fixed size, and indexes. The second fetches what those indexes point to.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from colsnap.codecs import rows
from colsnap.codecs.chunk import offsets_of, split
from colsnap.codecs.column import Column
from colsnap.codecs.layout import Layout
from colsnap.codecs.tensors import Array
from colsnap.engine import memory
from colsnap.engine.blocks import Parts, Pick
from colsnap.engine.segment import Segment, impossible
from colsnap.index.runs import expand, group

_INT64, _BYTE = np.dtype(np.int64), np.dtype(np.uint8)
_MAX_TOUCHED = 1 << 13  # more would push each other out of the cache
_LINE_SHIFT = 6  # a cache line is 64 bytes
_MAX_KEPT_PAGES = 1 << 16


class _Gatherer:
    """Makes one column's batch from what the two rounds found."""

    def __init__(self, name: str, column: Column, layout: Layout, shards: int) -> None:
        self.name, self.column, self.layout = name, column, layout
        self.indexed = layout.row_bytes is None or bool(layout.codec)
        self.direct = (
            column.stacks and not self.indexed and not layout.narrowed and layout.row_bytes
        )
        self.slots: dict[str, int] = {}  # each role's place in the first round
        self._items: dict[int, Array] = {}
        self._pages: dict[tuple[int, int], Any] = {}
        self._decompressors: list[Any] = []
        self._decompressor_of = np.zeros(shards if layout.codec else 0, np.int64)

    def add(self, number: int, segment: Segment) -> None:
        if self.layout.codec:
            if segment.decompressor not in self._decompressors:
                self._decompressors.append(segment.decompressor)
            self._decompressor_of[number] = self._decompressors.index(segment.decompressor)
        elif self.indexed and segment.items is not None:
            self._items[number] = segment.items

    def span(self, found: list[Array], limit: Array) -> tuple[Array, Array]:
        """Where each row starts in the values and its size there, both in bytes."""
        if self.layout.codec:
            return _bounded(found[self.slots["frames"]], limit)
        itemsize = self.layout.dtype.itemsize
        starts, counts = _bounded(found[self.slots["offsets"]], limit // itemsize)
        return (starts, counts) if itemsize == 1 else (starts * itemsize, counts * itemsize)

    def batch(
        self, found: list[Array], pick: Pick, local: Array, addresses: Any, sizes: Any
    ) -> Any:
        slots, own = self.slots, self.layout.column
        if own.form == "untyped":
            raw: Any = rows.untyped_rows(len(local))
        elif own.form == "arrow":
            return self._arrow_rows(self._spans(found, pick, addresses, sizes), pick, local)
        elif self.indexed:
            raw = self._spans(found, pick, addresses, sizes)
        elif "values" in slots:
            raw = found[slots["values"]].astype(own.item_dtype, copy=False)
        else:
            raw = np.empty((len(local), *own.dims), own.item_dtype)
        valid = found[slots["valid"]] >> (local & 7) & 1 if "valid" in slots else None
        shapes = found[slots["shapes"]] if "shapes" in slots else None
        return rows.widen(rows.finish(own, raw, shapes, valid), own, self.column)

    def _spans(self, found: list[Array], pick: Pick, addresses: Array, sizes: Array) -> Any:
        """Raw rows from the second round: in place where they can be, else copies."""
        layout, own, items = self.layout, self.layout.column, self._items
        if items and own.form in ("numbers", "arrow"):
            starts, stops = found[self.slots["offsets"]].T.tolist()
            return [
                items[s][a:b] for s, a, b in zip(pick.shards.tolist(), starts, stops, strict=True)
            ]
        if sizes.sum() < _MAX_TOUCHED << _LINE_SHIFT:
            lines = (sizes + (1 << _LINE_SHIFT) - 1) >> _LINE_SHIFT
            memory.touch(expand(addresses >> _LINE_SHIFT, lines) << _LINE_SHIFT)
        if own.form != "numbers" and not layout.codec:
            return memory.copies(addresses, sizes)
        pieces: Any = memory.windows(addresses, sizes)
        if layout.codec:
            if layout.row_bytes is None:
                whole = _bounded(found[self.slots["offsets"]], 1 << 58)[1] * layout.dtype.itemsize
            else:
                whole = np.full(len(sizes), layout.row_bytes)
            pieces, sizes = self._decompress(pieces, pick, sizes, whole), whole
        if own.form != "numbers":
            return list(map(bytes, pieces))
        flat = np.frombuffer(bytearray().join(pieces), layout.dtype).astype(
            own.item_dtype, copy=False
        )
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
        from colsnap.codecs import pages

        shift, batch = self.layout.page_shift, []
        kept = self._pages if self._items else {}  # only mapped pages are free to keep
        if len(kept) > _MAX_KEPT_PAGES:
            kept.clear()
        for page, shard, row in zip(raw, pick.shards.tolist(), local.tolist(), strict=True):
            if (found := kept.get((shard, row >> shift))) is None:
                found = kept[shard, row >> shift] = pages.decode(page, self.layout.column.dtype)
            if (place := row & (1 << shift) - 1) >= len(found):
                raise ValueError("a page has too few rows")
            batch.append(found[place].as_py())
        return batch


def _bounded(pairs: Array, limit: Any) -> tuple[Array, Array]:
    """The start and length of each pair of offsets, which must lie between 0 and `limit`."""
    starts, stops = pairs.T
    lengths = stops - starts
    if np.count_nonzero((starts | stops | lengths | limit - stops) < 0):
        raise ValueError("an offset lies outside the values")
    return starts, lengths


class Plan:
    """Reads batches from those shards of a table that have the given layouts."""

    def __init__(
        self, columns: dict[str, Column], layouts: dict[str, Layout], shards: int, mapped: bool
    ) -> None:
        self.mapped, self._shards, self._layouts = mapped, shards, layouts
        self._gatherers = [_Gatherer(n, c, layouts[n], shards) for n, c in columns.items()]
        self._indexed = [gatherer for gatherer in self._gatherers if gatherer.indexed]
        roles: list[tuple[str, str]] = []
        self._gathers, steps = [], []
        for gatherer in self._gatherers:
            layout = gatherer.layout
            for role, stride in layout.strides.items():
                if lookup := _lookup(layout, role, gatherer.indexed):
                    dtype, shape, shift = lookup
                    gatherer.slots[role] = len(roles)
                    roles.append((gatherer.name, role))
                    steps.append((stride, 16 if role in ("offsets", "frames") else stride, shift))
                    self._gathers.append(memory.gatherer(dtype, shape))
        self._strides, self._widths, shifts = np.array(steps, np.int64).reshape(-1, 3).T[:, :, None]
        self._shifts = shifts if shifts.any() else None
        self._all_direct = all(gatherer.direct for gatherer in self._gatherers)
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
        for gatherer, segment in zip(self._gatherers, segments, strict=True):
            gatherer.add(number, segment)

    def _locate_first(self, pick: Pick, local: Array) -> tuple[Array, Any]:
        starts = (local if self._shifts is None else local >> self._shifts) * self._strides
        return self._first.locate(pick, starts, self._widths)

    def announce(self, pick: Pick, local: Array) -> None:
        """Have the disk start on some rows. Only their indexes are waited for."""
        addresses, _ = self._locate_first(pick, local)
        if self._indexed:
            limits = self._second.sizes.take(pick.shards, 1)
            spans = np.empty((2, *limits.shape), np.int64)
            for place, gatherer in enumerate(self._indexed):
                codec = gatherer.layout.codec
                slot = gatherer.slots["frames" if codec else "offsets"]
                pairs = self._gathers[slot](addresses[slot]).T
                spans[:, place] = pairs if codec else pairs * gatherer.layout.dtype.itemsize
            starts, stops = spans.clip(0, limits)  # unchecked, so only a hint
            self._second.locate(pick, starts, np.maximum(stops - starts, 0))

    def take(self, pick: Pick, local: Array) -> list[Any]:
        """A batch for each column: row `local[i]` of shard `pick.shards[i]`, which must exist."""
        addresses, _buffer = self._locate_first(pick, local)
        memory.touch(addresses.ravel()[:_MAX_TOUCHED])
        found = [gather(at) for gather, at in zip(self._gathers, addresses, strict=True)]
        if self._all_direct:
            return found
        gatherer = self._gatherers[0]
        try:
            spans: Any = None
            if self._indexed:
                starts, sizes = np.empty((2, len(self._indexed), len(local)), np.int64)
                for place, gatherer in enumerate(self._indexed):
                    limit = self._second.sizes[place][pick.shards]
                    starts[place], sizes[place] = gatherer.span(found, limit)
                addresses, _buffer = self._second.locate(pick, starts, sizes)
                spans = zip(addresses, sizes, strict=True)
            batches = []
            for gatherer in self._gatherers:
                if gatherer.direct:
                    batches.append(found[gatherer.slots["values"]])
                else:
                    span = next(spans) if gatherer.indexed else (None, None)
                    batches.append(gatherer.batch(found, pick, local, *span))
            return batches
        except ValueError as error:
            raise impossible(pick.file(pick.shards.item(0)).parent, gatherer.name, error) from None

    def shortcut(self, firsts: Array) -> Shortcut | None:
        """For a plan that has every shard, mapped and checked. They start at `firsts`."""
        if not self._all_direct:
            return None
        return Shortcut(list(self._layouts.values()), self._first.starts - firsts * self._strides)

    def stretches(self, name: str, pick: Pick, starts: Array, length: int) -> Array | None:
        """`length` items of a column from each of `starts`. None if it is compressed."""
        layout = self._layouts[name]
        if layout.codec:
            return None
        if (parts := self._stretches.get(name)) is None:
            parts = self._stretches.setdefault(name, self._parts([(name, "values")]))
        for number in set(pick.shards[parts.sizes[0][pick.shards] == 0].tolist()):
            parts.add(number, pick.open_shard(number))
        starts, size = starts * layout.dtype.itemsize, length * layout.dtype.itemsize
        if np.count_nonzero(starts + size > parts.sizes[0][pick.shards]):
            error = ValueError("it has fewer items than the manifest says")
            raise impossible(pick.file(pick.shards.item(0)).parent, name, error)
        addresses, _buffer = parts.locate(pick, starts[None], np.array([[size]]))
        return memory.gatherer(layout.dtype, (length,))(addresses[0])


class Shortcut:
    """Reads columns of fixed shape with nothing left to check, in the fewest array operations.

    `origins` has, for each column and shard, the address at which element 0 would lie.
    """

    def __init__(self, layouts: list[Layout], origins: Array) -> None:
        sizes = np.array([layout.row_bytes for layout in layouts])[:, None]
        skews = origins[:, :1] % sizes
        in_step = ~((origins - skews) % sizes).any(1)
        order = np.argsort(~in_step, kind="stable")
        self._origins = np.where(in_step[:, None], (origins - skews) // sizes, origins)[order]
        self._sizes, self._split = sizes[~in_step], int(in_step.sum())
        self._reads = [
            (
                memory.taker(layout.dtype, layout.column.dims, skews.item(place))
                if in_step[place]
                else memory.gatherer(layout.dtype, layout.column.dims),
                row,
            )
            for place, (layout, row) in enumerate(
                zip(layouts, order.argsort().tolist(), strict=True)
            )
        ]

    def take(self, shards: Array, indices: Array) -> list[Any]:
        """A batch for each column. The indices must be in range, and in these shards."""
        places = self._origins.take(shards, 1)
        if self._split:
            places[: self._split] += indices
        if len(self._sizes):
            apart = places[self._split :]
            apart += indices * self._sizes
            memory.touch(apart.ravel()[:_MAX_TOUCHED])
        return [read(places[row]) for read, row in self._reads]


def _lookup(layout: Layout, role: str, indexed: bool) -> tuple[Any, tuple[int, ...], int] | None:
    """The dtype and shape that a row has in a part, and the shift from its number to its place."""
    if role == "values":
        return None if indexed or not layout.row_bytes else (layout.dtype, layout.column.dims, 0)
    return {
        "offsets": (_INT64, (2,), layout.page_shift),
        "frames": (_INT64, (2,), layout.page_shift),
        "shapes": (_INT64, (len(layout.column.dims),), 0),
        "valid": (_BYTE, (), 3),
    }.get(role)

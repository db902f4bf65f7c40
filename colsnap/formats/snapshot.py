"""Reads tf.data snapshots of every version."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.chunk import Chunk, offsets_of
from colsnap.codecs.column import UNTYPED, Column
from colsnap.errors import CorruptError, FormatError, SpecError
from colsnap.formats import framing, streams, tf_spec, tf_tensors
from colsnap.formats.foreign import Foreign, Restart
from colsnap.formats.framing import FRAMES, TFRECORD, Records
from colsnap.formats.snapshot_layout import METADATA, Layout, shard_id
from colsnap.formats.tf_messages import CODES, dtype_of
from colsnap.formats.wire import Spans, Strings

_MAX_CORES = 1024


def open_snapshot(layout: Layout, spec: Any) -> Foreign:
    """A snapshot's elements. `spec` takes the place of any structure that it stores."""
    reader = _Reader(layout, spec)
    return Foreign(layout.kind, reader.batches, reader.spec, layout.metadata, layout.count)


def _stored_spec(layout: Layout) -> Any:
    try:
        return None if layout.spec is None else tf_spec.decode(layout.spec)
    except FormatError as error:
        raise FormatError(f"{layout.folder}: {error}") from None
    except ValueError as error:
        raise CorruptError(f"the element spec in {layout.folder} is damaged: {error}") from None


class _Reader:
    def __init__(self, layout: Layout, spec: Any) -> None:
        self.layout, self.spec = layout, _stored_spec(layout) if spec is None else spec
        self.framing = TFRECORD if layout.version == 2 else FRAMES
        self.packed = False  # version 1's Snappy form: a frame of shapes, and one of all the bytes
        self.width = len(layout.dtypes)
        first = next(framing.interleave([layout.files], self.framing, peek=True), None)
        if first is not None and layout.version < 2:
            items = first.parse(lambda frame: frame.repeated(0x0A)[0].tolist(), 0, 1)
            self.packed = layout.version == 1 and not all(item[:1] == b"\x08" for item in items)
            self.width = self.width or len(items)
        elif not self.width:
            stored = _stored_spec(layout)
            self.width = 0 if stored is None else len(tf_spec.component_order(stored))
        if not self.width or (self.packed and not layout.dtypes):
            raise CorruptError(f"{layout.folder / METADATA} lists no tensors")

        # `Dataset.snapshot` may have put each element's position first. `batches` tests that.
        self.skip = positions = int(
            layout.may_hold_positions and self.width > 1 and layout.dtypes[:1] == [CODES["int64"]]
        )
        if self.spec is None and first is None:
            names = map(dtype_of, layout.dtypes[self.skip :])
            self.spec = tuple(Column(name, () if name == "variant" else None) for name in names)
        self.wanted: list[Column] = [UNTYPED] * self.width
        if self.spec is not None:
            self.order = tf_spec.component_order(self.spec)
            self.skip = self.width - len(self.order)
            if self.skip not in (0, positions):
                raise (CorruptError if spec is None else SpecError)(
                    f"the spec has {len(self.order)} tensors, "
                    f"but each element in {layout.folder} has {self.width}"
                )
            self.columns = list(nest.flatten(self.spec).values())
            self.wanted[self.skip :] = [self.columns[i] for i in self.order]
        self.follows_positions = bool(self.skip)

    def batches(self) -> Iterator[Any]:
        layout, done, counts = self.layout, 0, np.zeros(len(self.layout.shards), np.int64)
        records = self.width if layout.version == 2 else 1 + self.packed
        positions = _Positions(layout) if self.follows_positions else None
        for batch in framing.interleave(layout.shards, self.framing, records):
            chunks = batch.parse(self._components)
            if positions:
                positions.follow(chunks[0], batch)
            if self.spec is None and self.skip and positions and positions.gap is not None:
                self.skip = 0
                if done:
                    raise Restart
            if self.spec is None:
                self.wanted = [chunk.column for chunk in chunks]
                yield tuple(chunks[self.skip :])
            else:
                yield self._nested(chunks[self.skip :], len(batch))
            done += len(batch)
            counts += np.bincount(batch.shards, minlength=len(counts))
        if positions:
            positions.refuse_gap()
        layout.check_counts(counts.tolist())

    def _nested(self, components: list[Any], count: int) -> Any:
        leaves = [[None] * count] * len(self.columns)
        for place, component in zip(self.order, components, strict=True):
            leaves[place] = component
        return nest.unflatten(self.spec, leaves)

    def _components(self, payloads: Spans) -> list[Chunk]:
        if self.packed:
            return self._unpack(payloads[::2], payloads[1::2])
        every = payloads if self.layout.version == 2 else self._tensors(payloads)
        return [tf_tensors.decode(every[i :: self.width], c) for i, c in enumerate(self.wanted)]

    def _tensors(self, frames: Spans) -> Spans:
        items, offsets = frames.repeated(0x0A)
        if (np.diff(offsets) != self.width).any():
            raise ValueError(f"an element does not have {self.width} tensors")
        return items

    def _unpack(self, heads: Spans, blocks: Spans) -> list[Chunk]:
        """Version 1's Snappy form, in which numbers are bare and the rest are TensorProtos."""
        data = streams.expand_snappy(blocks)
        shapes, sizes = self._tensors(heads).fields(0x12, 0x18)
        sizes = sizes.reshape(-1, self.width)
        if (sizes < 0).any() or (sizes.sum(1, float) != data.sizes).any():
            raise ValueError("the sizes of an element's tensors do not add up")
        contents = Strings(data.values, offsets_of(sizes.ravel())).spans()
        chunks = []
        for i, (code, wanted) in enumerate(zip(self.layout.dtypes, self.wanted, strict=True)):
            dtype, own = dtype_of(code), slice(i, None, self.width)
            if dtype in ("bytes", "variant"):
                chunks.append(tf_tensors.decode(contents[own], wanted))
            else:
                tensors = tf_tensors.from_content(dtype, shapes[own], contents[own])
                chunks.append(tf_tensors.as_chunk("dense", [tensors], wanted))
        return chunks


class _Positions:
    """Follows a first tensor that may be the position that `Dataset.snapshot` adds.

    That sends position `i` to the shard named `i % cores`. So if every element is where that rule
    puts it, but some position never comes, part of the snapshot is lost.
    """

    def __init__(self, layout: Layout) -> None:
        self.folder = layout.folder
        self.names = np.array([min(shard_id(files[0]), _MAX_CORES) for files in layout.shards])
        self.count = self.cores = 0
        self.dealt = True  # by that rule, so far
        self.gap: int | None = None  # the first element that does not hold its own position

    def follow(self, chunk: Chunk, batch: Records) -> None:
        if chunk.column != Column("int64"):
            self.dealt, self.gap = False, 0
            return
        if self.gap is None and len(
            others := np.flatnonzero(chunk.values != np.arange(self.count, self.count + len(chunk)))
        ):
            self.gap = self.count + int(others[0])
        self.count += len(chunk)
        if self.dealt:
            shards, rounds = self.names[batch.shards], batch.rounds
            if not self.cores and rounds.any():
                self.cores = int((chunk.values - shards)[rounds > 0][0])
                self.dealt = 0 < self.cores <= _MAX_CORES
            self.dealt &= np.array_equal(chunk.values, shards + self.cores * rounds)

    def refuse_gap(self) -> None:
        if self.dealt and self.gap is not None and self.names.max() < self.cores:
            raise CorruptError(
                f"{self.folder} lacks element {self.gap}: its {self.gap % self.cores:08}.shard "
                "is missing or cut short. If the first tensor is data and not the position that "
                "TensorFlow adds, give a spec with a leaf for it"
            )

"""Reads tf.data snapshots of every version."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from colsnap.codecs import nest, rows, values
from colsnap.codecs.chunk import Chunk, offsets_of
from colsnap.codecs.column import UNTYPED, Column
from colsnap.codecs.stage import encode_rows
from colsnap.errors import CorruptError, FormatError, SpecError
from colsnap.formats import framing, streams, tf_spec, tf_tensors, wire
from colsnap.formats.foreign import Foreign, Restart
from colsnap.formats.framing import FRAMES, TFRECORD
from colsnap.formats.snapshot_layout import METADATA, Layout
from colsnap.formats.tf_messages import CODES, dtype_of
from colsnap.formats.wire import Spans, Strings


def open_snapshot(layout: Layout, spec: Any) -> Foreign:
    """A snapshot as a source. `spec` takes the place of any structure that it stores."""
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
        first = framing.first_record([f for files in layout.shards for f in files], self.framing)
        if first is not None and layout.version < 2:
            items = first.parse(lambda frame: frame.repeated(0x0A)[0].tolist())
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
        self.wanted: list[Column | None] = [None] * self.width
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

    def batches(self) -> Iterator[Any]:
        layout, done = self.layout, 0
        records = self.width if layout.version == 2 else 1 + self.packed
        shards = [framing.Shard(files, self.framing, records) for files in layout.shards]
        seen = [UNTYPED] * self.width
        for batch in framing.interleave(shards):
            leaves = batch.parse(self._components)
            if self.spec is not None:
                yield self._nested([leaf for _, leaf in leaves[self.skip :]], len(batch))
            else:
                chunks = [_chunk(*leaf, column) for leaf, column in zip(leaves, seen, strict=True)]
                seen = [chunk.column for chunk in chunks]
                if self.skip and not _are_positions(chunks[0], done):
                    self.skip = 0
                    if done:
                        raise Restart
                yield tuple(chunks[self.skip :])
            done += len(batch)
        for shard, stated in zip(shards, layout.shard_counts, strict=False):
            if 0 <= stated != shard.count:
                raise CorruptError(
                    f"{shard.files[0]} holds {shard.count} elements, but its name says {stated}"
                )
        if layout.count not in (None, done):
            ends = [f"{s.files[-1]} ends at offset {s.files[-1].size()}" for s in shards[:8]]
            raise CorruptError(
                f"{layout.folder / METADATA} says {layout.count} elements, but the files hold "
                f"{done}: one is missing or changed ({', '.join(ends) or 'there are none'})"
            )

    def _nested(self, components: list[Any], count: int) -> Any:
        leaves = [[None] * count] * len(self.columns)
        for place, component in zip(self.order, components, strict=True):
            leaves[place] = component
        return nest.unflatten(self.spec, leaves)

    def _components(self, payloads: Spans) -> list[tuple[str, Any]]:
        if self.packed:
            protos = self._unpack(payloads[::2], payloads[1::2])
        else:
            every = payloads if self.layout.version == 2 else self._tensors(payloads)
            protos = [every[i :: self.width] for i in range(self.width)]
        return [tf_tensors.decode(*pair) for pair in zip(protos, self.wanted, strict=True)]

    def _tensors(self, frames: Spans) -> Spans:
        items, offsets = frames.repeated(0x0A)
        if (np.diff(offsets) != self.width).any():
            raise ValueError(f"an element does not have {self.width} tensors")
        return items

    def _unpack(self, heads: Spans, blocks: Spans) -> list[Spans]:
        """The TensorProtos of each component. Those of numbers are made from their parts."""
        data = Strings.of(list(map(streams.expand_snappy, blocks.tolist())))
        shapes, sizes = self._tensors(heads).fields(0x12, 0x18)
        sizes = sizes.reshape(-1, self.width)
        if (sizes < 0).any() or (sizes.sum(1, float) != data.sizes).any():
            raise ValueError("the sizes of an element's tensors do not add up")
        contents = Strings(data.values, offsets_of(sizes.ravel())).spans()
        protos = []
        for i, code in enumerate(self.layout.dtypes):
            spans = contents[i :: self.width]
            if dtype_of(code) not in ("bytes", "variant"):
                parts = tf_tensors.proto_parts(
                    code, [shapes[i :: self.width].copy()], [spans.copy()]
                )
                spans = wire.join(parts, len(spans)).spans()
            protos.append(spans)
        return protos


def _chunk(dtype: str, leaf: Chunk | list[Any], before: Column) -> Chunk:
    """Rows with no stored spec as a chunk. Where their rank varies, its column allows any."""
    if isinstance(leaf, Chunk):
        if before.join(leaf.column):
            return leaf
        leaf = list(rows.decode(leaf))
    hint = Column(dtype)
    column = before
    for found in dict.fromkeys(values.describe(row, hint)[0] for row in leaf):
        wider = column.join(found) or column.join(replace(found, shape=None))
        if wider is None:
            raise SpecError(f"one tensor of the snapshot is both {column} and {found}")
        column = wider
    return encode_rows(leaf, column)


def _are_positions(chunk: Chunk, first: int) -> bool:
    expected = np.arange(first, first + chunk.count)
    return chunk.column == Column("int64") and np.array_equal(chunk.values, expected)

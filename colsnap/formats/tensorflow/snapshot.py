"""tf.data snapshots of every version."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.aliases import Spec
from colsnap.codecs.chunk import Chunk, offsets_of
from colsnap.codecs.column import UNTYPED, Column
from colsnap.codecs.forms import meaning
from colsnap.codecs.protobuf.wire import Spans, Strings
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, FormatError, SpecError
from colsnap.formats.base import splits, streams
from colsnap.formats.base.foreign import Foreign, Request, Restart
from colsnap.formats.tensorflow import framing, snapshot_layout, tf_spec, tf_tensors
from colsnap.formats.tensorflow.framing import FRAMES, TFRECORD, Records
from colsnap.formats.tensorflow.snapshot_export import target
from colsnap.formats.tensorflow.snapshot_layout import METADATA, Layout, shard_id
from colsnap.formats.tensorflow.tf_messages import CODES, dtype_of

__all__ = ["open_folder", "target"]

_MAX_CORES = 1024


def open_folder(folder: Location, request: Request) -> Foreign | None:
    """A snapshot's elements. The user's spec takes the place of any structure that it stores."""
    if (layout := snapshot_layout.find(folder)) is None:
        return None
    splits.choose([], request.split, folder)
    given = request.spec
    reader, spec = _Reader(layout), _stored_spec(layout) if given is None else given
    # `Dataset.snapshot` may have put each element's position first.
    positions = layout.may_hold_positions and reader.width > 1
    positions &= layout.dtypes[:1] == [CODES["int64"]]
    if spec is None and reader.is_empty:
        names = map(dtype_of, layout.dtypes[positions:])
        spec = tuple(Column(name, () if name == "variant" else None) for name in names)
    if spec is None:
        batches = partial(reader.tuples, positions)
    elif (count := len(tf_spec.component_order(spec))) in (reader.width, reader.width - positions):
        batches = partial(reader.nested, spec)
    else:
        raise (CorruptError if given is None else SpecError)(
            f"the spec has {count} tensors, but each element in {layout.folder} has {reader.width}"
        )
    places = [layout.folder, *layout.files]
    return Foreign(layout.kind, batches, spec, layout.metadata, layout.count, places=places)


def _stored_spec(layout: Layout) -> Any:
    try:
        return None if layout.spec is None else tf_spec.decode(layout.spec)
    except FormatError as error:
        raise FormatError(f"{layout.folder}: {error}") from None
    except ValueError as error:
        raise CorruptError(f"the element spec in {layout.folder} is damaged: {error}") from None


def _as_specified(chunk: Chunk, column: Column) -> Chunk:
    """Rows with the meaning that the user's spec gives them. TensorFlow stores text as bytes."""
    if column.stored_as == "str" and chunk.column.stored_as == "bytes":
        assert chunk.offsets is not None
        if Strings(chunk.values, chunk.offsets).is_text():
            chunk = replace(chunk, column=replace(chunk.column, dtype="str"))
    return meaning.restored(chunk, column)


class _Reader:
    """Reads a snapshot whose elements are `width` tensors each."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.width = layout, len(layout.dtypes)
        self.framing = TFRECORD if layout.version == 2 else FRAMES
        self.packed = False  # version 1's Snappy form: a frame of shapes, and one of all the bytes
        self.first_is_data = False  # whether the first tensor has turned out to be no position
        first = next(framing.interleave([layout.files], self.framing, peek=True), None)
        self.is_empty = first is None
        if first is not None and layout.version < 2:
            items = first.parse(lambda frame: frame.repeated(0x0A)[0].tolist(), 0, 1)
            self.packed = layout.version == 1 and not all(item[:1] == b"\x08" for item in items)
            self.width = self.width or len(items)
        elif not self.width and (stored := _stored_spec(layout)) is not None:
            self.width = len(tf_spec.component_order(stored))
        if not self.width or (self.packed and not layout.dtypes):
            raise CorruptError(f"{layout.folder / METADATA} lists no tensors")

    def nested(self, spec: Spec) -> Iterator[Any]:
        """Batches nested as `spec`. If that has one tensor too few, the first is the position."""
        columns, order = list(nest.flatten(spec).values()), tf_spec.component_order(spec)
        skip, build = self.width - len(order), nest.builder(spec)
        wanted = [*[UNTYPED] * skip, *(columns[place].bare for place in order)]
        for chunks in self._batches(wanted, _Positions(self.layout) if skip else None):
            pairs, nones = zip(order, chunks[skip:], strict=True), [None] * len(chunks[0])
            found = {place: _as_specified(chunk, columns[place]) for place, chunk in pairs}
            yield build(found.get(place, nones) for place in range(len(columns)))

    def tuples(self, may_hold_positions: bool) -> Iterator[Any]:
        """Batches of all the tensors, less a first one that is the position in every element."""
        positions = _Positions(self.layout) if may_hold_positions else None
        wanted = [UNTYPED] * self.width
        for number, chunks in enumerate(self._batches(wanted, positions)):
            wanted[:] = (chunk.column for chunk in chunks)
            if not self.first_is_data and (positions is None or positions.gap is not None):
                self.first_is_data = True
                if number:
                    raise Restart
            yield tuple(chunks if self.first_is_data else chunks[1:])

    def _batches(self, wanted: list[Column], positions: _Positions | None) -> Iterator[list[Chunk]]:
        layout, counts = self.layout, np.zeros(len(self.layout.shards), np.int64)
        records = self.width if layout.version == 2 else 1 + self.packed
        for batch in framing.interleave(layout.shards, self.framing, records):
            chunks = batch.parse(partial(self._chunks, wanted))
            counts += np.bincount(batch.shards, minlength=len(counts))
            if positions:
                positions.follow(chunks[0], batch)
            yield chunks
        if positions:
            positions.refuse_gap()
        layout.check_counts(counts.tolist())

    def _chunks(self, wanted: list[Column], payloads: Spans) -> list[Chunk]:
        if self.packed:
            return self._unpack(wanted, payloads[::2], payloads[1::2])
        every = payloads if self.layout.version == 2 else self._tensors(payloads)
        return [tf_tensors.decode(every[i :: self.width], c) for i, c in enumerate(wanted)]

    def _tensors(self, frames: Spans) -> Spans:
        items, offsets = frames.repeated(0x0A)
        if (np.diff(offsets) != self.width).any():
            raise ValueError(f"an element does not have {self.width} tensors")
        return items

    def _unpack(self, wanted: list[Column], heads: Spans, blocks: Spans) -> list[Chunk]:
        """Version 1's Snappy form, in which numbers are bare and the rest are TensorProtos."""
        data = streams.expand_snappy(blocks)
        shapes, sizes = self._tensors(heads).fields(0x12, 0x18)
        sizes = sizes.reshape(-1, self.width)
        if (sizes < 0).any() or (sizes.sum(1, float) != data.sizes).any():
            raise ValueError("the sizes of an element's tensors do not add up")
        contents = Strings(data.values, offsets_of(sizes.ravel())).spans()
        chunks = []
        for i, (code, column) in enumerate(zip(self.layout.dtypes, wanted, strict=True)):
            dtype, own = dtype_of(code), slice(i, None, self.width)
            if dtype in ("bytes", "variant"):
                chunks.append(tf_tensors.decode(contents[own], column))
            else:
                tensors = tf_tensors.from_content(dtype, shapes[own], contents[own])
                chunks.append(tf_tensors.as_chunk("dense", [tensors], column))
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
        numbers = np.arange(self.count, self.count + len(chunk))
        self.count += len(chunk)
        if self.gap is None and (others := chunk.values != numbers).any():
            self.gap = int(numbers[others][0])
        if self.dealt:
            shards, rounds = self.names[batch.shards], batch.rounds
            if not self.cores and rounds.any():
                self.cores = int((chunk.values - shards)[rounds > 0][0])
                self.dealt = 0 < self.cores <= _MAX_CORES
            self.dealt &= np.array_equal(chunk.values, shards + self.cores * rounds)

    def refuse_gap(self) -> None:
        # A `shard_func` that is constant, over ids such as 0, 10, 20, follows the rule as well.
        is_telling = len(self.names) > 1 or self.cores == 2
        if self.dealt and is_telling and self.gap is not None and self.names.max() < self.cores:
            raise CorruptError(
                f"{self.folder} lacks element {self.gap}: its {self.gap % self.cores:08}.shard "
                "is missing or cut short. If the first tensor is data and not the position that "
                "TensorFlow adds, give a spec with a leaf for it"
            )

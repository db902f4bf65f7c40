"""Many tensors at once, between the rows of a chunk and the messages of TensorFlow's formats.

A dense row is one tensor. A ragged row is its row splits, outermost first, and then its values; a
sparse row is its indices, its dense shape and its values. That is their order in a blob too.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from colsnap.codecs.chunk import Chunk, offsets_of
from colsnap.codecs.column import Column, numpy_dtype
from colsnap.codecs.tensors import Array
from colsnap.formats import wire
from colsnap.formats.wire import Parts, Spans, Strings

MAX_RANK = 63  # NumPy's limit, less one for a batch

# The fields of a blob; see docs/format.md.
_TENSOR, _SHAPE, _NUMBERS = 0x0A, 0x0A, 0x12
_STRINGS = {"bytes": 0x1A, "str": 0x22}


class Arrays(NamedTuple):
    """Dense tensors of one dtype.

    Attributes:
        shapes: a row for each tensor. Where ranks differ, -1 fills up the shorter ones.
        items: those of all tensors, end to end: an array of numbers, or `Strings`.
        offsets: where each tensor starts in `items`, and where the last one ends.
    """

    dtype: str
    shapes: Array
    items: Any
    offsets: Array

    @property
    def counts(self) -> Array:
        """How many items each tensor has."""
        return np.diff(self.offsets)

    def raw(self) -> Strings:
        """The bytes of each tensor's items."""
        if isinstance(self.items, Strings):
            return self.items.grouped(self.offsets)
        return Strings(self.items.view(np.uint8), self.offsets * self.items.itemsize)


class _Fresh(Chunk):
    """Rows in memory that nothing else will change, so that a writer need not copy them."""

    def copy(self) -> Chunk:
        return self


def vectors(dtype: str, items: Any, offsets: Array) -> Arrays:
    """Tensors of one dimension."""
    return Arrays(dtype, np.diff(offsets)[:, None], items, offsets)


def splits_of(lengths: Array, offsets: Array, dtype: str) -> Arrays:
    """The row splits of ragged tensors, from the lengths of the rows of each."""
    ends = offsets_of(lengths)
    picks, packed = ranges(offsets[:-1], np.diff(offsets) + 1)
    splits = ends[picks] - np.repeat(ends[offsets[:-1]], np.diff(packed))
    return vectors(dtype, splits.astype(dtype), packed)


def lengths_of(splits: Arrays) -> tuple[Array, Array]:
    """The inverse of `splits_of`."""
    lengths = np.delete(np.diff(splits.items.astype(np.int64)), splits.offsets[1:-1] - 1)
    return lengths, splits.offsets - np.arange(len(splits.offsets))


def ranges(starts: Array, sizes: Array) -> tuple[Array, Array]:
    """The numbers in some ranges, end to end, and each range's offset in them."""
    offsets = offsets_of(sizes)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], sizes), offsets


def shapes_of(sizes: Array, offsets: Array) -> Array:
    """`Arrays.shapes`, from the sizes of all dimensions end to end."""
    ranks = np.diff(offsets)
    rank = ranks.max(initial=0)
    wire.require(rank <= MAX_RANK and sizes.min(initial=0) >= 0, "a tensor's shape is impossible")
    shapes = np.full((len(ranks), rank), -1)
    shapes[np.arange(rank) < ranks[:, None]] = sizes
    return shapes


def shape_parts(shapes: Array, dimension: Any) -> Parts:
    """Each shape, with `dimension` making the parts of one dimension from those of its size."""
    if (known := shapes >= 0).all():
        return [part for sizes in shapes.T for part in dimension(wire.number_parts(sizes))]
    dimensions = wire.join(dimension([wire.varints(shapes[known])]), int(known.sum()))
    return [dimensions.grouped(offsets_of(known.sum(1)))]


def numbers(dtype: str, raw: Spans) -> tuple[Array, Array]:
    """The numbers in some bytes, and the offset of each span in them."""
    data, item = raw.copy(), numpy_dtype(dtype)
    offsets, spare = np.divmod(data.offsets, item.itemsize)
    wire.require(not spare.any(), f"the bytes of a tensor are no whole number of {dtype}")
    return data.values.view(item), offsets


def _common(shapes: Array) -> tuple[int | None, ...] | None:
    """The narrowest shape of a column that allows all of these."""
    least, most = shapes.min(0, initial=2**62).tolist(), shapes.max(0, initial=0).tolist()
    sizes = tuple(a if a == b else None for a, b in zip(least, most, strict=True))
    return None if -1 in least else sizes


def column_of(kind: str, tensors: list[Arrays]) -> Column:
    """The narrowest column for rows of this kind that are made of these tensors."""
    *indexes, values = tensors
    if kind == "sparse":
        shapes = shapes_of(indexes[1].items, indexes[1].offsets)
        return Column(values.dtype, _common(shapes), kind="sparse")
    if not indexes:  # or ragged with no ragged dimension, as in rows of tokens
        return Column(values.dtype, _common(values.shapes))
    outer, inner = _common(indexes[0].shapes - 1), _common(values.shapes[:, 1:])
    shape = None if outer is None or inner is None else (*outer, *[None] * len(indexes), *inner)
    return Column(
        values.dtype, shape, kind="ragged", ragged_rank=len(indexes), splits_dtype=indexes[0].dtype
    )


def to_chunk(column: Column, tensors: list[Arrays]) -> Chunk:
    """Rows of a column that allows them."""
    _, shapes, items, offsets = tensors[-1]
    if column.form == "numbers":
        index = offsets if column.row_items is None else None
        return _Fresh(column, len(shapes), items, index, shapes if column.stores_shapes else None)
    if column.form == "blob":
        items = wire.join([part for tensor in tensors for part in _blob(tensor)], len(shapes))
    return of_bytes(column, items)


def of_bytes(column: Column, rows: Strings) -> Chunk:
    """Rows of a column that stores each as these bytes."""
    return _Fresh(column, len(rows.offsets) - 1, rows.values, rows.offsets)


def _blob(tensors: Arrays) -> Parts:
    if tag := _STRINGS.get(tensors.dtype):
        content: Parts = [wire.repeated(tag, [tensors.items], tensors.offsets)]
    else:
        content = wire.field(_NUMBERS, [tensors.raw()])
    return wire.field(_TENSOR, [*wire.field(_SHAPE, shape_parts(tensors.shapes, list)), *content])


def spread(chunk: Chunk, valid: Array) -> Chunk:
    """The rows at the valid places, with None between them."""
    if chunk.count == len(valid):
        return chunk

    def among_zeros(rows: Array) -> Array:
        found = np.zeros((len(valid), *rows.shape[1:]), rows.dtype)
        found[valid] = rows
        return found

    values, offsets = chunk.values, chunk.offsets
    if offsets is None:
        values = among_zeros(values.reshape(chunk.count, chunk.column.row_items)).ravel()
    else:
        offsets = offsets[offsets_of(valid)]
    shapes = None if chunk.shapes is None else among_zeros(chunk.shapes)
    return _Fresh(replace(chunk.column, optional=True), len(valid), values, offsets, shapes, valid)


def of_chunk(chunk: Chunk) -> list[Arrays]:
    """The tensors of the rows that are not None. An unopened variant is its bytes."""
    column, items = chunk.column, np.ascontiguousarray(chunk.values)
    present = np.arange(chunk.count) if chunk.valid is None else np.flatnonzero(chunk.valid)
    count = len(present)
    if column.form == "untyped":  # each is []
        return [vectors("float32", np.empty(0, np.float32), np.zeros(count + 1, np.int64))]
    if chunk.offsets is None:
        if count < chunk.count:
            items = items.reshape(chunk.count, column.row_items or 0)[present].ravel()
        shapes = np.broadcast_to(np.array(column.dims, np.int64), (count, len(column.dims)))
        return [Arrays(column.dtype, shapes, items, np.arange(count + 1) * (column.row_items or 0))]
    offsets = np.append(chunk.offsets[present], chunk.offsets[-1])
    if chunk.shapes is not None:
        return [Arrays(column.dtype, chunk.shapes[present], items, offsets)]
    if column.form == "numbers":
        return [vectors(column.dtype, items, offsets)]
    rows = Strings(items, offsets)
    if column.form != "blob" or column.dtype == "variant":
        return [Arrays(column.dtype, np.empty((count, 0), np.int64), rows, np.arange(count + 1))]
    indexes = (
        ["int64"] * 2 if column.kind == "sparse" else [column.splits_dtype] * column.ragged_rank
    )
    dtypes = [*indexes, column.dtype]
    return list(map(_of_blobs, dtypes, rows.spans().fields(*[_TENSOR] * len(dtypes))))


def _of_blobs(dtype: str, tensors: Spans) -> Arrays:
    sizes, raw, rest = tensors.leading(_SHAPE, _NUMBERS)
    shapes = shapes_of(*wire.unpack_varints(sizes.copy()))
    if dtype not in _STRINGS:
        return Arrays(dtype, shapes, *numbers(dtype, raw))
    strings, offsets = rest.repeated(_STRINGS[dtype])
    return Arrays(dtype, shapes, strings.copy(), offsets)

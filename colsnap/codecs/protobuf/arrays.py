"""Many tensors at once, between the rows of a chunk and flat arrays with shapes.

A dense row is one tensor. A ragged row is its row splits, outermost first, and then its values; a
sparse row is its indices, its dense shape and its values. That is their order in a blob too.
"""

from __future__ import annotations

from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from colsnap.codecs.chunk import Chunk, expand, offsets_of
from colsnap.codecs.column import Column, numpy_dtype
from colsnap.codecs.protobuf import blobs, wire
from colsnap.codecs.protobuf.wire import Parts, Spans, Strings, require
from colsnap.codecs.tensors import Array

_MAX_RANK = 64  # NumPy's limit
_MANY_ROWS = 256  # with fewer, protobuf's parser finds strings sooner than array operations do

# The fields of a blob; see docs/format.md.
_TENSOR, _SHAPE, _NUMBERS = 0x0A, 0x0A, 0x12
_STRINGS = {"bytes": 0x1A, "str": 0x22}

_BAD_SHAPE = "a tensor's shape is impossible: it has a negative size, or too many dimensions"
_BAD_COUNT = "a tensor's shape disagrees with the number of its items"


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


def vectors(dtype: str, items: Any, offsets: Array) -> Arrays:
    """Tensors of one dimension."""
    return Arrays(dtype, np.diff(offsets)[:, None], items, offsets)


def splits_of(lengths: Array, offsets: Array, dtype: str) -> Arrays:
    """The row splits of ragged tensors, from the lengths of the rows of each."""
    ends = offsets_of(lengths)
    firsts, counts = offsets[:-1], np.diff(offsets) + 1
    splits = ends[expand(firsts, counts)] - ends[firsts].repeat(counts)
    return vectors(dtype, splits.astype(dtype), offsets_of(counts))


def lengths_of(splits: Arrays) -> tuple[Array, Array]:
    """The inverse of `splits_of`."""
    lengths = np.delete(np.diff(splits.items.astype(np.int64)), splits.offsets[1:-1] - 1)
    return lengths, splits.offsets - np.arange(len(splits.offsets))


def shapes_of(sizes: Array, offsets: Array) -> Array:
    """`Arrays.shapes`, from the sizes of all dimensions end to end."""
    ranks = np.diff(offsets)
    rank = ranks.max(initial=0)
    require(rank <= _MAX_RANK and sizes.min(initial=0) >= 0, _BAD_SHAPE)
    if len(sizes) == rank * len(ranks):
        return sizes.reshape(len(ranks), rank)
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
    require(not spare.any(), f"the bytes of a tensor are no whole number of {dtype}")
    return data.values.view(item), offsets


def counts_of(shapes: Array) -> Array:
    """How many items each shape holds, as floats, which cannot wrap around."""
    counts: Array = np.abs(shapes.T, dtype=float, order="C").prod(0)
    return counts


def dtypes_of(column: Column) -> list[str]:
    """The dtype of each tensor in a row."""
    splits = [column.splits_dtype] * column.ragged_rank
    return [*(["int64"] * 2 if column.kind == "sparse" else splits), column.dtype]


def check(column: Column, tensors: list[Arrays]) -> None:
    """Raise ValueError unless these tensors make rows that the column allows."""
    *indexes, values = tensors
    if not len(values.shapes):
        return
    require(all(np.array_equal(counts_of(t.shapes), t.counts) for t in tensors), _BAD_COUNT)
    sizes = list(values.shapes.T)
    if column.kind == "sparse":
        check_sparse(*tensors)
        sizes = [] if column.shape is None else list(shapes_of(*indexes[1][2:]).T)
    elif indexes:
        sizes[:1] = [indexes[0].counts - 1, *(own for own, _ in row_lengths(indexes, values))]
    if column.shape is not None:
        for size, dim in zip_longest(sizes, column.dims, fillvalue=-1):
            require(np.all(size >= 0 if dim is None else size == dim), "it has another shape")


def check_sparse(indices: Arrays, sizes: Arrays, values: Arrays) -> None:
    """Raise ValueError unless these are the parts of sparse tensors."""
    require(
        indices.dtype == sizes.dtype == "int64"
        and np.array_equal(values.shapes, values.counts[:, None])
        and np.array_equal(sizes.shapes, sizes.counts[:, None])
        and np.array_equal(indices.shapes, np.hstack([values.shapes, sizes.shapes])),
        "a sparse tensor's indices, values and shape do not fit each other",
    )
    require(sizes.items.min(initial=0) >= 0, _BAD_SHAPE)


def row_lengths(levels: list[Arrays], values: Arrays) -> list[tuple[Array, Array]]:
    """`lengths_of` each level. Raises ValueError unless these are the parts of ragged tensors."""
    problem = "the row splits of a ragged tensor do not fit its values: they must rise from 0"
    require(values.shapes.size and (values.shapes[:, 0] >= 0).all(), problem)
    sizes, found = values.shapes[:, 0], list[tuple[Array, Array]]()
    for level in reversed(levels):
        require(level.dtype == levels[0].dtype and level.dtype in ("int32", "int64"), problem)
        require(level.shapes.shape[1] == 1 and (level.shapes > 0).all(), problem)
        found.insert(0, lengths_of(level))
        firsts, lasts = level.items[level.offsets[:-1]], level.items[level.offsets[1:] - 1]
        require((found[0][0] >= 0).all() and not firsts.any() and (lasts == sizes).all(), problem)
        sizes = level.counts - 1
    return found


def exactly(values: Array, dtype: Any) -> tuple[Array, Any]:
    """`values` as `dtype`, and the first of them that this changes, if any."""
    if values.dtype == dtype:
        return values, None
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        back = cast.real.astype(values.dtype)
        lost = (back != values) & ((back == back) | (values == values))  # NaN may stay NaN
        if cast.dtype.kind in "iu":
            lost |= (cast < 0) != (values < 0)
    return cast, values[lost][0] if lost.any() else None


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


def to_chunk(column: Column, tensors: list[Arrays], owned: bool = False) -> Chunk:
    """Rows of a column that allows them. They may share the tensors' memory, `owned` or not."""
    _, shapes, items, offsets = tensors[-1]
    count = len(shapes)
    if column.stored_as == "numbers":
        index = offsets if column.row_items is None else None
        stored = shapes if column.stores_shapes else None
        return Chunk(column, count, items, index, stored, owned=owned)
    if column.stored_as == "blob":
        parts = [part for tensor in tensors for part in _blob(tensor)]
        blobs.check_size(np.max(wire.size_of(parts), initial=0))
        items, owned = wire.join(parts, count), True
    return of_bytes(column, items, owned)


def of_bytes(column: Column, rows: Strings, owned: bool = True) -> Chunk:
    """Rows of a column that stores each as these bytes."""
    return Chunk(column, len(rows.offsets) - 1, rows.values, rows.offsets, owned=owned)


def _blob(tensors: Arrays) -> Parts:
    """Each tensor as `blobs.encode` gives it."""
    if tag := _STRINGS.get(tensors.dtype):
        content: Parts = [wire.repeated(tag, [tensors.items], tensors.offsets)]
    else:
        content = wire.field_unless_empty(_NUMBERS, [tensors.raw()])
    shape = wire.field_unless_empty(_SHAPE, shape_parts(tensors.shapes, list))
    return wire.field(_TENSOR, [*shape, *content])


def of_chunk(chunk: Chunk) -> list[Arrays]:
    """The tensors of the rows that are not None. An unopened variant is its bytes."""
    column, items = chunk.column, np.ascontiguousarray(chunk.values)
    present = np.arange(chunk.count) if chunk.valid is None else np.flatnonzero(chunk.valid)
    count = len(present)
    if column.stored_as == "untyped":  # each is []
        return [vectors("float32", np.empty(0, np.float32), np.zeros(count + 1, np.int64))]
    if chunk.offsets is None:
        if count < chunk.count:
            items = items.reshape(chunk.count, column.row_items or 0)[present].ravel()
        shapes = np.broadcast_to(np.array(column.dims, np.int64), (count, len(column.dims)))
        return [Arrays(column.dtype, shapes, items, np.arange(count + 1) * (column.row_items or 0))]
    offsets = np.append(chunk.offsets[present], chunk.offsets[-1])
    if chunk.shapes is not None:
        return [Arrays(column.dtype, chunk.shapes[present], items, offsets)]
    if column.stored_as == "numbers":
        return [vectors(column.dtype, items, offsets)]
    rows = Strings(items, offsets)
    if column.stored_as != "blob" or column.dtype == "variant":
        return [Arrays(column.dtype, np.empty((count, 0), np.int64), rows, np.arange(count + 1))]
    return of_blobs(column, rows)


def of_blobs(column: Column, rows: Strings) -> list[Arrays]:
    """The tensors in some blobs. Raises ValueError if one is impossible for the column."""
    dtypes = dtypes_of(column)
    tensors = list(map(_unpacked, dtypes, rows.spans().fields(*[_TENSOR] * len(dtypes))))
    check(column, tensors)
    return tensors


def _unpacked(dtype: str, tensors: Spans) -> Arrays:
    sizes, raw, rest = tensors.leading(_SHAPE, _NUMBERS)
    shapes = shapes_of(*wire.unpack_varints(sizes.copy()))
    if dtype not in _STRINGS:
        return Arrays(dtype, shapes, *numbers(dtype, raw))
    spans, offsets = _strings(dtype, rest, counts_of(shapes))
    strings = spans.copy()
    require(dtype != "str" or strings.is_text(), "its text is not UTF-8")
    return Arrays(dtype, shapes, strings, offsets)


def _strings(dtype: str, fields: Spans, counts: Array) -> tuple[Spans, Array]:
    """`Spans.repeated`, but quick for a few long rows too."""
    if counts.sum() >= _MANY_ROWS * counts.max(initial=0) or len(fields.data) > blobs.MAX_BLOB:
        return fields.repeated(_STRINGS[dtype])
    rows = fields.copy()
    sizes = blobs.string_sizes(rows.values.data, dtype)
    edges = offsets_of(1 + wire.varints(sizes).sizes + sizes)
    offsets = edges[:-1].searchsorted(rows.offsets)
    require((edges[offsets] == rows.offsets).all())
    return Spans(rows.values, edges[1:] - sizes, edges[1:]), offsets

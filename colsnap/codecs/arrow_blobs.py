"""Complex tensors between their blobs and Arrow's lists and structs, all rows at once.

A function here raises ValueError for rows that are impossible for their column.
"""

from __future__ import annotations

from functools import reduce
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError
from pyarrow import compute

from colsnap.codecs import blobs, proto
from colsnap.codecs.arrow_arrays import (
    build,
    from_lists,
    from_numbers,
    to_lists,
    to_numbers,
    validity,
)
from colsnap.codecs.arrow_types import STRINGS, storage_type
from colsnap.codecs.chunk import offsets_of
from colsnap.codecs.column import Column, numpy_dtype
from colsnap.codecs.tensors import Array

# Blobs end to end parse as one. A field that is not repeated merges all of its messages.
_MESSAGES = proto.declare(
    Apart="1 Tensor[] tensors",
    Merged="1 Tensor tensors",
    Tensor="1 int64[] shape, 2 bytes[] numbers, 3 bytes[] bytes, 4 bytes[] str",
)


class Tensors(NamedTuple):
    """One tensor of each row: its items as Arrow lists, and its shape, padded with -1."""

    items: Any
    shapes: Array


def from_arrow(array: Any, column: Column) -> Any:
    """The blobs for an array of `storage_type(column)` that has no nulls."""
    if column.kind == "sparse":
        indices, values, shapes = array.flatten()
        sizes = np.column_stack([_lengths(values), _lengths(shapes)])
        return pack([Tensors(indices, sizes), _vectors(shapes), _vectors(values)], column)
    if pa.types.is_struct(array.type):
        data, shapes, *splits = array.flatten()
        return pack([*map(_vectors, splits), Tensors(data, _as_shapes(shapes))], column)
    levels = []
    for _ in range(column.ragged_rank):
        inner, bounds = to_lists(array)
        items, offsets = to_lists(inner)
        # Each row's splits are its stretch of the offsets, with both ends, counted from 0.
        counts = np.diff(bounds) + 1
        row = np.arange(len(array)).repeat(counts)
        splits = offsets[np.arange(len(row)) - row] - offsets[bounds][row]
        levels.append(from_lists(from_numbers(splits), offsets_of(counts)))
        array = from_lists(items, offsets[bounds])
    return pack([*map(_vectors, levels), _vectors(array)], column)


def to_arrow(rows: Any, column: Column) -> Any:
    """The inverse of `from_arrow`, in which a null stays null."""
    if (valid := validity(rows)) is not None:
        places = from_numbers(valid.cumsum() - 1, valid=valid)
        return to_arrow(rows.drop_null(), column).take(places)
    if len(rows) > 1 and rows.nbytes > blobs.MAX_BLOB:
        half = len(rows) // 2
        return pa.concat_arrays([to_arrow(rows[:half], column), to_arrow(rows[half:], column)])
    _check(tensors := _unpack(rows, column), column)
    *indexes, values = (tensor.items for tensor in tensors)
    if column.kind == "sparse":
        fields = [indexes[0], values, indexes[1]]
    elif pa.types.is_struct(storage_type(column)):
        sizes, offsets = _unpadded(tensors[-1].shapes)
        fields = [values, from_lists(from_numbers(sizes), offsets)]
        fields += [splits.cast(fields[1].type) for splits in indexes]
    else:
        for splits in reversed(indexes):
            inner = from_lists(values.values, offsets_of(_row_lengths(splits)))
            values = from_lists(inner, offsets_of(_lengths(splits) - 1))
        return values
    return build(storage_type(column), len(rows), None, children=fields)


def pack(tensors: list[Tensors], column: Column) -> Any:
    """Each row's tensors as the message that `blobs.encode` gives, in an array of bytes."""
    _check(tensors, column)
    pieces = []
    for (lists, shapes), dtype in zip(tensors, _dtypes(column), strict=True):
        (items, offsets), (sizes, ranks) = to_lists(lists), _unpadded(shapes)
        if dtype in STRINGS:
            strings = _field(4 if dtype == "str" else 3, _binary(*to_lists(items)))
            content = [_merged(_joined(strings), offsets)]
        else:
            numbers = to_numbers(items, dtype)
            content = _field(2, _binary(numbers, offsets * numbers.itemsize))
        pieces += _field(1, *_field(1, _merged(_varints(sizes), ranks)), *content)
    rows = _joined(pieces)
    if _lengths(rows).max(initial=0) > blobs.MAX_BLOB:
        raise ValueError("it is larger than the limit of 2 GiB")
    return rows


def _unpack(rows: Any, column: Column) -> list[Tensors]:
    data, dtypes = to_lists(rows)[0].data, _dtypes(column)
    try:
        merged = _MESSAGES.Merged.FromString(data).tensors
    except DecodeError as error:
        raise ValueError(error) from None
    if column.kind == "sparse":
        ranks = np.tile([2, 1, 1], len(rows))
    elif column.shape is None:
        ranks = np.array([len(t.shape) for t in _MESSAGES.Apart.FromString(data).tensors], int)
    else:
        depth = column.ragged_rank
        ranks = np.tile([1] * depth + [len(column.dims) - depth], len(rows))
    shapes = _padded(np.array(merged.shape, np.int64), ranks)
    if (counts := _counts(shapes)).sum() > len(data):
        raise ValueError("its shape disagrees with the number of its items")
    counts = counts.astype(np.int64).reshape(len(rows), len(dtypes))
    widths = [0 if dtype in STRINGS else numpy_dtype(dtype).itemsize for dtype in dtypes]
    data = to_lists(pa.array(merged.numbers[:], pa.large_binary()))[0]
    numbers = _binary(data, offsets_of((counts * widths).ravel()))
    tensors = []
    for at, dtype in enumerate(dtypes):
        if dtype in STRINGS:
            items = pa.array(getattr(merged, dtype)[:], STRINGS[dtype])
        else:
            own = numbers.take(from_numbers(np.arange(at, len(numbers), len(dtypes))))
            items = from_numbers(to_lists(own)[0].view(numpy_dtype(dtype)), dtype)
        lists = from_lists(items, offsets_of(counts[:, at]))
        tensors.append(Tensors(lists, shapes[at :: len(dtypes)]))
    return tensors


def _dtypes(column: Column) -> list[str]:
    """The dtype of each tensor in a blob."""
    splits = [column.splits_dtype] * column.ragged_rank
    return [*(["int64"] * 2 if column.kind == "sparse" else splits), column.dtype]


def _check(tensors: list[Tensors], column: Column) -> None:
    if not all(np.array_equal(_counts(shapes), _lengths(items)) for items, shapes in tensors):
        raise ValueError("its shape disagrees with the number of its items")
    last = _as_shapes(tensors[1].items) if column.kind == "sparse" else tensors[-1].shapes
    sizes = list(last.T)
    if column.kind == "ragged":
        sizes[:1] = [tensors[0].shapes[:, 0] - 1]
        for level, (own, inner) in enumerate(pairwise(tensors), 1):
            items, offsets = to_lists(own.items)
            splits, ends = to_numbers(items), inner.shapes[:, 0] - (inner is not tensors[-1])
            if (
                not own.shapes[:, 0].all()
                or splits[offsets[:-1]].any()
                or (splits[offsets[1:] - 1] != ends).any()
                or (lengths := _row_lengths(own.items)).min(initial=0) < 0
            ):
                raise ValueError("its row splits do not rise from 0 to the number of its values")
            sizes.insert(level, lengths)
    if column.shape is not None and len(last):
        for size, dim in zip_longest(sizes, column.dims, fillvalue=-1):
            if not np.all(size >= 0 if dim is None else size == dim):
                raise ValueError("it has another shape")


def _lengths(lists: Any) -> Array:
    return np.diff(to_lists(lists)[1])


def _row_lengths(splits: Any) -> Array:
    """The steps within each list of row splits."""
    items, offsets = to_lists(splits)
    return np.delete(np.diff(to_numbers(items)), offsets[1:-1] - 1)


def _vectors(lists: Any) -> Tensors:
    return Tensors(lists, _lengths(lists)[:, None])


def _counts(shapes: Array) -> Array:
    """How many items each shape holds, as floats, which cannot wrap around."""
    return np.asarray(np.abs(shapes.T, dtype=float, order="C").prod(0))


def _as_shapes(lists: Any) -> Array:
    items, offsets = to_lists(lists)
    return _padded(to_numbers(items), np.diff(offsets))


def _padded(sizes: Array, ranks: Array) -> Array:
    if sizes.min(initial=0) < 0:
        raise ValueError("its shape has a negative size")
    shapes = np.full((len(ranks), ranks.max(initial=1)), -1)
    shapes[np.arange(shapes.shape[1]) < ranks[:, None]] = sizes
    return shapes


def _unpadded(shapes: Array) -> tuple[Array, Array]:
    """The sizes that are no padding, and where each row's start among them."""
    used = shapes >= 0
    return shapes[used], offsets_of(used.ravel())[:: shapes.shape[1]].copy()


def _binary(data: Array, offsets: Array) -> Any:
    return build(pa.large_binary(), len(offsets) - 1, None, offsets, data)


def _merged(strings: Any, bounds: Array) -> Any:
    """The strings between neighbouring bounds as one string each."""
    data, offsets = to_lists(strings)
    return _binary(data, offsets[bounds])


def _varints(numbers: Array, *tag: int) -> Any:
    """Each number as a varint, after the byte `tag` if there is one."""
    shifts = range(0, int(numbers.max(initial=1)).bit_length(), 7)
    digits = np.empty((len(numbers), len(tag) + len(shifts)), np.int16)
    digits[:, : len(tag)] = tag
    if len(shifts) == 1:
        digits[:, -1] = numbers
        return _binary(digits.astype(np.uint8), np.arange(0, digits.size + 1, digits.shape[1]))
    for at, shift in enumerate(shifts, len(tag)):
        rest = numbers >> shift
        digits[:, at] = np.where(rest > 127, rest & 127 | 128, rest - (rest < bool(shift)))
    data, offsets = _unpadded(digits)  # a leading zero has become -1
    return _binary(data.astype(np.uint8), offsets)


def _field(number: int, *pieces: Any) -> list[Any]:
    """The pieces of a protobuf field for each row: its tag and length, and the given pieces."""
    return [_varints(reduce(np.add, map(_lengths, pieces)), number << 3 | 2), *pieces]


def _joined(pieces: list[Any]) -> Any:
    nothing = _binary(np.empty(0), np.zeros(2, np.int64))[0]
    return compute.binary_join_element_wise(*pieces, nothing)

"""Tensors as lists within lists, which is how Hugging Face and most query engines have them."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from colsnap.codecs import arrow_types
from colsnap.codecs.arrow_arrays import (
    build,
    from_numbers,
    has_nulls,
    to_lists,
    to_numbers,
    validity,
)
from colsnap.codecs.chunk import offsets_of
from colsnap.codecs.column import Column
from colsnap.codecs.tensors import Array
from colsnap.errors import SpecError


def is_tensor(column: Column) -> bool:
    """Whether a column's rows are numbers in several dimensions."""
    return column.stored_as == "numbers" and len(column.dims) > 1


def type_of(column: Column) -> Any:
    """The type of a column of tensors as lists."""
    found = arrow_types.item_type(column.dtype)
    for _ in column.dims:
        found = pa.list_(found)
    return found


def hides_a_size(shapes: Array, column: Column) -> bool:
    """Whether lists would lose a size, as they do the 5 of a shape `(0, 5)` where that varies."""
    varies = np.array([size is None for size in column.dims])
    after_a_zero = np.logical_or.accumulate(shapes == 0, axis=1)
    return bool(np.count_nonzero(shapes * after_a_zero * varies))


def _lengths(shapes: Array, axis: int) -> Array:
    """The length of each list at one depth."""
    return shapes[:, axis].repeat(shapes[:, :axis].prod(1))


def to_nested(array: pa.Array, column: Column) -> Any:
    """An array of the column's `storage_type` as one of `type_of(column)`."""
    valid, rank = validity(array), len(column.dims)
    present = array if valid is None else array.drop_null()
    shapes = np.zeros((len(array), rank), np.int64)
    rows = slice(None) if valid is None else valid
    if pa.types.is_struct(array.type):
        data, sizes = present.flatten()
        items, shapes[rows] = data.flatten(), to_numbers(sizes.flatten()).reshape(-1, rank)
    else:
        items, shapes[rows] = present.flatten(), column.dims
    for axis in reversed(range(rank)):
        offsets = offsets_of(_lengths(shapes, axis))
        if offsets[-1] > arrow_types.MAX_INT32:
            raise SpecError("nested lists hold fewer than 2**31 items a batch")
        index, count = offsets.astype(np.int32), len(offsets) - 1
        items = build(pa.list_(items.type), count, None if axis else valid, index, children=[items])
    return items


def from_nested(array: pa.Array, column: Column) -> Any:
    """The inverse of `to_nested`. The items keep the type that a file gave them."""
    valid, rank = validity(array), len(column.dims)
    items = array if valid is None else array.drop_null()
    if has_nulls(items):
        raise SpecError(f"a row has a null, and is not the {column} that it is said to be")
    shapes = np.tile(np.array([size or 0 for size in column.dims]), (len(items), 1))
    for axis in range(rank):
        items, offsets = to_lists(items)
        lengths, lists = np.diff(offsets), shapes[:, :axis].prod(1)
        if column.dims[axis] is None:
            shapes[lists > 0, axis] = lengths[offsets_of(lists)[:-1][lists > 0]]
        if not np.array_equal(lengths, _lengths(shapes, axis)):
            raise SpecError(f"a row's lists are not the {column} that they are said to be")
    if pa.types.is_struct(arrow_types.storage_type(column)):
        data = pa.ListArray.from_arrays(from_numbers(offsets_of(shapes.prod(1))), items)
        sizes = from_numbers(shapes.astype(np.int32).ravel(), "int32")
        parts = [data, pa.FixedSizeListArray.from_arrays(sizes, rank)]
        found = pa.StructArray.from_arrays(parts, ["data", "shape"])
    else:
        found = build(pa.list_(items.type, column.row_items), len(shapes), None, children=[items])
    return found if valid is None else found.take(from_numbers(valid.cumsum() - 1, valid=valid))

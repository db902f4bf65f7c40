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


def type_of(column: Column, sized: bool) -> Any:
    """The type of a column of tensors as lists, which if `sized` have the column's fixed sizes."""
    found = arrow_types.item_type(column.dtype)
    for size in reversed(column.dims):
        found = pa.list_(found, size if sized and size else -1)
    return found


def hides_a_size(shapes: Array, column: Column) -> bool:
    """Whether lists would lose a size, as they do the 5 of a shape `(0, 5)` where that varies."""
    varies = np.array([size is None for size in column.dims])
    after_a_zero = np.logical_or.accumulate(shapes == 0, axis=1)
    return bool(np.count_nonzero(shapes * after_a_zero * varies))


def _lengths(shapes: Array, axis: int) -> Array:
    """The length of each list at one depth."""
    return shapes[:, axis].repeat(shapes[:, :axis].prod(1))


def to_nested(array: pa.Array, column: Column, sized: bool) -> Any:
    """An array of the column's `storage_type` as one of `type_of(column, sized)`."""
    valid = validity(array)
    present = array if valid is None else array.drop_null()
    if pa.types.is_struct(array.type):
        data, sizes = present.flatten()
        items, shapes = data.flatten(), to_numbers(sizes.flatten()).reshape(-1, len(column.dims))
    else:
        items, shapes = present.flatten(), np.tile(column.dims, (len(present), 1))
    for axis, size in reversed(list(enumerate(column.dims))):
        if sized and size:
            items = build(pa.list_(items.type, size), len(items) // size, None, children=[items])
            continue
        offsets = offsets_of(_lengths(shapes, axis))
        if offsets[-1] > arrow_types.MAX_INT32:
            raise SpecError("nested lists hold fewer than 2**31 items a batch")
        index, count = offsets.astype(np.int32), len(offsets) - 1
        items = build(pa.list_(items.type), count, None, index, children=[items])
    return _spread(items, valid)


def from_nested(array: pa.Array, column: Column) -> Any:
    """The inverse of `to_nested`. The items keep the type that a file gave them."""
    valid, rank = validity(array), len(column.dims)
    items = array if valid is None else array.drop_null()
    if has_nulls(items):
        raise SpecError(f"a row has a null, and is not the {column} that it is said to be")
    shapes = np.tile(np.array([size or 0 for size in column.dims]), (len(items), 1))
    for axis in range(rank):
        if pa.types.is_fixed_size_list(items.type):
            items = items.flatten()
            continue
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
    return _spread(found, valid)


def _spread(present: pa.Array, valid: Array | None) -> Any:
    return present if valid is None else present.take(from_numbers(valid.cumsum() - 1, valid=valid))

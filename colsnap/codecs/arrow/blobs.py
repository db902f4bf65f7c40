"""Complex tensors between flat arrays and Arrow's lists and structs, all rows at once.

A function here raises ValueError for rows that are impossible for their column.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from colsnap.codecs.arrow_arrays import (
    build,
    from_lists,
    from_numbers,
    to_lists,
    to_numbers,
    validity,
)
from colsnap.codecs.arrow_types import STRINGS, storage_type
from colsnap.codecs.chunk import Chunk, offsets_of
from colsnap.codecs.column import Column
from colsnap.codecs.protobuf import arrays
from colsnap.codecs.protobuf.arrays import Arrays
from colsnap.codecs.protobuf.wire import Strings


def flat(items: Any, dtype: str) -> Any:
    """An Arrow array without nulls as `Arrays.items`."""
    return Strings(*to_lists(items)) if dtype in STRINGS else to_numbers(items, dtype)


def from_arrow(array: pa.Array, column: Column) -> Chunk:
    """The rows of an array that has no nulls, and is of a complex column's `storage_type`."""
    if column.kind == "sparse":
        indices, values, sizes = map(_vectors, array.flatten(), ("int64", column.dtype, "int64"))
        tensors = [indices._replace(shapes=np.hstack([values.shapes, sizes.shapes])), sizes, values]
    elif pa.types.is_struct(array.type):
        data, shapes, *splits = array.flatten()
        sizes = _vectors(shapes, "int64")
        values = _vectors(data, column.dtype)
        tensors = [_vectors(level, "int64") for level in splits]
        tensors.append(values._replace(shapes=arrays.shapes_of(sizes.items, sizes.offsets)))
    else:
        tensors = []
        for _ in range(column.ragged_rank):
            inner, bounds = to_lists(array)
            items, offsets = to_lists(inner)
            tensors.append(arrays.splits_of(np.diff(offsets), bounds, "int64"))
            array = from_lists(items, offsets[bounds])
        tensors.append(_vectors(array, column.dtype))
    arrays.check(column, tensors)
    if (dtype := column.splits_dtype) != "int64":  # Arrow's splits are always wide
        tensors[:-1] = [
            arrays.vectors(dtype, to_numbers(from_numbers(level.items), dtype), level.offsets)
            for level in tensors[:-1]
        ]
    return arrays.to_chunk(column, tensors)


def _vectors(lists: Any, dtype: str) -> Arrays:
    items, offsets = to_lists(lists)
    return arrays.vectors(dtype, flat(items, dtype), offsets)


def to_arrow(rows: Any, column: Column) -> Any:
    """An array of blobs as one of the column's `storage_type`. A null stays null."""
    if (valid := validity(rows)) is not None:
        places = from_numbers(valid.cumsum() - 1, valid=valid)
        return to_arrow(rows.drop_null(), column).take(places)
    *indexes, values = arrays.of_blobs(column, Strings(*to_lists(rows)))
    type, lists = storage_type(column), _lists(values)
    if not pa.types.is_struct(type):
        for splits in reversed(indexes):
            lengths, bounds = arrays.lengths_of(splits)
            lists = from_lists(from_lists(lists.values, offsets_of(lengths)), bounds)
        return lists
    if column.kind == "sparse":
        fields = [_lists(indexes[0]), lists, _lists(indexes[1])]
    else:
        known = values.shapes >= 0
        shapes = from_lists(from_numbers(values.shapes[known]), offsets_of(known.sum(1)))
        fields = [lists, shapes, *(_lists(splits).cast(shapes.type) for splits in indexes)]
    return build(type, len(rows), None, children=fields)


def _lists(tensors: Arrays) -> Any:
    dtype, _, items, offsets = tensors
    if dtype in STRINGS:
        return from_lists(items.to_arrow(dtype), offsets)
    return from_lists(from_numbers(np.require(items, requirements="A"), dtype), offsets)

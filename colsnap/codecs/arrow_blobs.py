"""Complex tensors as Arrow lists and structs, so that other programs can look into them."""

from __future__ import annotations

from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from colsnap.codecs import arrow_items, rows
from colsnap.codecs.chunk import Chunk, offsets_of, split
from colsnap.codecs.column import Column, numpy_dtype
from colsnap.codecs.tensors import Array, Ragged, Sparse

_INTEGERS = pa.large_list(pa.int64())


def _is_lists(column: Column) -> bool:
    """Whether lists within lists say all: only the ragged dimensions follow the first."""
    return column.kind != "sparse" and len(column.dims) == column.ragged_rank + 1


def type_of(column: Column) -> Any:
    """The Arrow type of a column of blobs."""
    items = pa.large_list(arrow_items.item_type(column.dtype))
    if column.kind == "sparse":
        return pa.struct({"indices": _INTEGERS, "values": items, "dense_shape": _INTEGERS})
    if _is_lists(column):
        for _ in range(column.ragged_rank):
            items = pa.large_list(items)
        return items
    splits = {f"row_splits_{level}": _INTEGERS for level in range(column.ragged_rank)}
    return pa.struct({"data": items, "shape": _INTEGERS, **splits})


def _lists(arrays: list[Any], dtype: str) -> Any:
    stored = np.dtype(object) if dtype in arrow_items.STRINGS else numpy_dtype(dtype)
    flat = [np.asarray(array, stored).ravel() for array in arrays]
    items = arrow_items.encode(np.concatenate([np.empty(0, stored), *flat]), dtype)
    return arrow_items.lists_of(items, offsets_of([len(array) for array in flat]))


def encode(chunk: Chunk) -> Any:
    """A chunk as an array of `type_of` its column."""
    column = chunk.column
    values = [value for value in rows.decode(chunk) if value is not None]
    splits = []
    for _ in range(column.ragged_rank):
        splits.append([value.row_splits for value in values])
        values = [value.values for value in values]
    if _is_lists(column):
        array = _nested(_lists(values, column.dtype), splits)
    else:
        if column.kind == "sparse":
            fields = [
                _lists([value.indices for value in values], "int64"),
                _lists([value.values for value in values], column.dtype),
                _lists([value.dense_shape for value in values], "int64"),
            ]
        else:
            shapes = [getattr(value, "shape", ()) for value in values]
            fields = [_lists(values, column.dtype)]
            fields += [_lists(integers, "int64") for integers in (shapes, *splits)]
        array = pa.StructArray.from_arrays(fields, fields=list(type_of(column)))
    if chunk.valid is None:
        return array
    return array.take(arrow_items.encode(chunk.valid.cumsum() - 1, "int64", chunk.valid))


def _nested(lists: Any, splits: list[list[Array]]) -> Any:
    """Rows of items, cut further by each row's splits at each level from the outermost."""
    if not splits:
        return lists
    array = lists.values
    for level in reversed(splits):
        lengths = np.concatenate([np.empty(0, np.int64), *map(np.diff, level)])
        array = arrow_items.lists_of(array, offsets_of(lengths))
    return arrow_items.lists_of(array, offsets_of([len(row) - 1 for row in splits[0]]))


def _arrays(lists: Any, dtype: str) -> list[Array]:
    offsets = arrow_items.offsets_in(lists)
    return split(arrow_items.decode(lists.flatten(), dtype), offsets - offsets[0])


def decode(array: Any, column: Column) -> list[Any]:
    """The inverse of `encode`, for an array without nulls. Raises ValueError for a bad row."""
    if _is_lists(column):
        return _from_lists(array, column)
    if column.kind == "sparse":
        fields = map(_arrays, array.flatten(), ("int64", column.dtype, "int64"))
        return [
            Sparse(indices.reshape(len(values), len(shape)), values, shape)
            for indices, values, shape in zip(*fields, strict=True)
        ]
    fields = map(_arrays, array.flatten(), chain([column.dtype], ["int64"] * array.type.num_fields))
    return [
        _ragged(data.reshape(shape), splits, column)
        for data, shape, *splits in zip(*fields, strict=True)
    ]


def _from_lists(array: Any, column: Column) -> list[Any]:
    levels = []
    for _ in range(column.ragged_rank + 1):
        offsets = arrow_items.offsets_in(array)
        levels.append(offsets - offsets[0])
        array = array.flatten()
    items, found = arrow_items.decode(array, column.dtype), []
    for start, stop in pairwise(levels[0].tolist()):
        splits = []
        for offsets in levels[1:]:
            splits.append(offsets[start : stop + 1] - offsets[start])
            start, stop = offsets[start], offsets[stop]
        found.append(_ragged(items[start:stop], splits, column))
    return found


def _ragged(values: Any, splits: list[Array], column: Column) -> Any:
    for level in reversed(splits):
        values = Ragged(values, level.astype(column.splits_dtype))
    return values

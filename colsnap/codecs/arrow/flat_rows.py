"""Rows of any Arrow type as strings of bytes, which are equal just where the rows are.

pyarrow compares and groups no lists, so tensors and nested values come here first. A row is cut
into planes: at each level its nulls, its lengths and its items. Its string is the sizes of its
planes and then their bytes. Numbers are equal when their bits are, as in pyarrow's `unique`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import compute, types

from colsnap.codecs.arrow_arrays import build, to_lists, to_numbers, validity
from colsnap.codecs.tensors import Array

_Plane: TypeAlias = tuple[Array, Array]  # flat numbers, and where each row's begin
_BYTES = pa.large_binary()
_STRINGS = (pa.string(), pa.binary(), pa.large_string(), _BYTES)


def is_string(type: pa.DataType) -> bool:
    """Whether this is text or bytes of any length."""
    return type in _STRINGS


def as_bytes(arrays: list[pa.Array]) -> pa.Array:
    """The rows of equally long arrays, side by side. Strings alone stay as they are, nulls too."""
    if len(arrays) == 1 and is_string(arrays[0].type):
        return arrays[0].cast(_BYTES)
    rows = np.arange(len(arrays[0]) + 1)
    planes = [plane for array in arrays for plane in _planes(array, rows)]
    sizes = np.stack([np.diff(bounds) for _, bounds in planes], axis=1)
    return _joined([(sizes.ravel(), rows * len(planes)), *planes], len(sizes))


def _joined(planes: Iterable[_Plane], count: int) -> pa.Array:
    parts = [
        build(_BYTES, count, None, bounds * items.itemsize, items)
        for items, bounds in planes
        if len(items)
    ]
    nothing = build(_BYTES, count, None, np.zeros(count + 1, np.int64), np.empty(0, np.uint8))
    return compute.binary_join_element_wise(*parts, nothing) if parts else nothing


def _planes(array: pa.Array, bounds: Array) -> Iterator[_Plane]:
    """The planes of rows that each have the items of `array` between two of the `bounds`."""
    array, type = getattr(array, "storage", array), getattr(array.type, "storage_type", array.type)
    valid = validity(array)
    nulls = np.empty(0, np.int64) if valid is None else np.flatnonzero(~valid)
    before = nulls.searchsorted(bounds)
    yield nulls - bounds[:-1].repeat(np.diff(before)), before
    if valid is not None:
        array, bounds = array.drop_null(), bounds - before
    if types.is_struct(type):
        for field in array.flatten():
            yield from _planes(field, bounds)
    elif types.is_fixed_size_list(type):
        yield from _planes(array.flatten(), bounds * type.list_size)
    elif type.num_fields or is_string(type):
        items, offsets = to_lists(array)
        yield np.diff(offsets), bounds
        bounds = offsets[bounds]
        yield from _planes(items, bounds) if type.num_fields else [(items, bounds)]
    elif types.is_boolean(type):
        yield to_numbers(array, "bool"), bounds
    elif not types.is_null(type):
        width, data = type.byte_width, array.buffers()[1] or b""
        yield (
            np.frombuffer(data, np.uint8)[array.offset * width :][: len(array) * width],
            bounds * width,
        )

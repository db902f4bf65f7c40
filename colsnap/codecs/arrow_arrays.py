"""Arrow arrays from NumPy's and back, in place wherever the layouts agree.

Arrays are built from buffers, because `pyarrow.array` imports pandas.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from colsnap import lazy
from colsnap.codecs.arrow_types import item_type, plain_type
from colsnap.codecs.chunk import offsets_of
from colsnap.codecs.column import numpy_dtype
from colsnap.codecs.tensors import Array
from colsnap.errors import SpecError

NAT = np.iinfo(np.int64).min

_NAT_DATE = np.iinfo(np.int32).min
_DAYS = "datetime64[D]"
_WIDE_OFFSETS = {pa.large_string().id, pa.large_binary().id, pa.large_list(pa.null()).id}


def build(
    type: pa.DataType, count: int, valid: Array | None, *data: Array, children: Any = None
) -> Any:
    """An array over the memory of `data`, which it keeps alive, and null where not `valid`."""
    bitmap = None if valid is None else np.packbits(valid, bitorder="little")
    buffers = [b if b is None else pa.py_buffer(b.ravel().view(np.uint8)) for b in (bitmap, *data)]
    return pa.Array.from_buffers(type, count, buffers, children=children)


def from_numbers(items: Array, dtype: str = "int64", valid: Array | None = None) -> Any:
    """A flat array as an Arrow array of `item_type(dtype)`."""
    if dtype == _DAYS:
        days = items.view(np.int64) if valid is None else items.view(np.int64) * valid
        if np.count_nonzero((days != NAT) & ((days <= _NAT_DATE) | (days >= -_NAT_DATE))):
            raise SpecError("a date is beyond the five million years that Arrow's dates reach")
        items = days.clip(_NAT_DATE).astype(np.int32)
    data = np.packbits(items, bitorder="little") if dtype == "bool" else items
    return build(item_type(dtype), len(items), valid, data)


def to_numbers(array: pa.Array, dtype: str = "int64") -> Array:
    """The inverse of `from_numbers`. What lies under a null is arbitrary."""
    stored = numpy_dtype(dtype)
    if not len(array):
        return np.empty(0, stored)
    if array.type != item_type(dtype):  # Parquet turns seconds into milliseconds
        array = array.cast(item_type(dtype))
    if dtype == "bool":
        return _flags(array, 1)
    if dtype == _DAYS:
        days = _window(array, np.dtype(np.int32), len(array)).astype(np.int64)
        return np.where(days == _NAT_DATE, NAT, days).view(stored)
    return _window(array, stored, len(array))


def from_lists(items: Any, offsets: Array, valid: Array | None = None) -> Any:
    """An Arrow array cut into large lists at int64 offsets."""
    return build(pa.large_list(items.type), len(offsets) - 1, valid, offsets, children=[items])


def to_lists(array: pa.Array) -> tuple[Any, Array]:
    """The items of lists or the bytes of strings, and their offset index. A null has none."""
    if types.is_fixed_size_binary(array.type):
        array = array.cast(pa.large_binary())
    offsets, valid = _offsets(array), validity(array)
    if valid is not None and np.count_nonzero((offsets[1:] != offsets[:-1]) > valid):
        return to_lists(array.take(from_numbers(np.arange(len(array)), valid=valid)))
    first, last = offsets.item(0), offsets.item(-1)
    lists = array.type.num_fields
    items = array.values if lists else np.frombuffer(array.buffers()[2] or b"", np.uint8)
    return items[first:last], (offsets - first if first else offsets).astype(np.int64, copy=False)


def validity(array: pa.Array) -> Array | None:
    """False for each null, or None if there is none."""
    if array.null_count in (0, len(array)):
        return np.zeros(len(array), bool) if array.null_count else None
    return _flags(array, 0)


def _window(array: pa.Array, dtype: np.dtype[Any], count: int) -> Array:
    return np.frombuffer(array.buffers()[1], dtype, count, array.offset * dtype.itemsize)


def _offsets(array: pa.Array) -> Array:
    dtype = np.dtype(np.int64 if array.type.id in _WIDE_OFFSETS else np.int32)
    return _window(array, dtype, len(array) + 1) if len(array) else np.zeros(1, dtype)


def _flags(array: pa.Array, buffer: int) -> Array:
    first = array.offset % 8
    packed = np.frombuffer(array.buffers()[buffer], np.uint8)[array.offset // 8 :]
    return np.unpackbits(packed, count=first + len(array), bitorder="little")[first:].view(bool)


def plain(array: pa.Array) -> Any:
    """An array as its `plain_type`. A cast would do, but it garbles list views and lacks runs."""
    type, target, count = array.type, plain_type(array.type), len(array)
    if type.equals(target, check_metadata=True):
        return array
    if isinstance(type, pa.BaseExtensionType):
        return plain(array.storage)
    if types.is_dictionary(type):
        return plain(array.dictionary).cast(target).take(array.indices)
    if types.is_run_end_encoded(type):
        with lazy.IMPORTING:
            from pyarrow import compute

        runs = pa.RunEndEncodedArray.from_arrays(array.run_ends, plain(array.values).cast(target))
        return compute.run_end_decode(runs.slice(array.offset, count))
    if not type.num_fields:
        return array.cast(target)
    index = []
    if types.is_struct(type):
        children = [array.field(at) for at in range(type.num_fields)]
    elif types.is_fixed_size_list(type):
        children = [array.values.slice(array.offset * type.list_size, count * type.list_size)]
    elif isinstance(type, pa.ListViewType | pa.LargeListViewType):
        children = [array.flatten()]
        index = [offsets_of(to_numbers(array.value_lengths().fill_null(0)))]
    else:
        offsets = _offsets(array)
        children, index = [array.values[offsets.item(0) : offsets.item(-1)]], [offsets - offsets[0]]
    children = list(map(plain, children))
    if types.is_map(type):  # its keys must be declared never null
        children = [children[0].view(target.field(0).type)]
    return build(target, count, validity(array), *index, children=children)


def parts(array: pa.Array) -> Iterator[Any]:
    """A plain array, and every array of fields or items within it."""
    yield array
    array = getattr(array, "storage", array)
    if types.is_map(array.type):
        array = array.view(pa.list_(array.type.field(0)))
    if array.type.num_fields:
        for child in array.flatten() if types.is_struct(array.type) else [array.flatten()]:
            yield from parts(child)


def has_nulls(array: pa.Array) -> bool:
    """Whether there is a null at any depth."""
    return any(part.null_count for part in parts(array))


def of_json(texts: list[bytes | None]) -> Any:
    """An array of Arrow's JSON type."""
    return pa.json_(pa.large_string()).wrap_array(pa.array(texts, pa.large_string()))

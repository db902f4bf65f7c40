"""Flat runs of numbers or strings between NumPy and Arrow, in place wherever the layouts agree.

Arrays are built from buffers, because `pyarrow.array` imports pandas.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from colsnap.codecs.column import numpy_dtype
from colsnap.codecs.tensors import Array
from colsnap.errors import SpecError

STRINGS = {"str": pa.large_string(), "bytes": pa.large_binary(), "variant": pa.large_binary()}
NAT = np.iinfo(np.int64).min

_NAT_DATE = np.iinfo(np.int32).min
_DAYS = "datetime64[D]"
_SHARED = [
    *("bool", "float16", "float32", "float64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(
        f"{kind}64[{unit}]"
        for kind in ("datetime", "timedelta")
        for unit in ("s", "ms", "us", "ns")
    ),
]
_TYPES = {name: pa.from_numpy_dtype(np.dtype(name)) for name in _SHARED} | {_DAYS: pa.date32()}
_DTYPES = {type: name for name, type in _TYPES.items()} | {
    **dict.fromkeys((pa.string(), pa.large_string()), "str"),
    **dict.fromkeys((pa.binary(), pa.large_binary()), "bytes"),
}


@cache
def item_type(dtype: str) -> Any:
    """The Arrow type for items of a column's dtype."""
    if dtype in STRINGS:
        return STRINGS[dtype]
    stored = numpy_dtype(dtype)
    if stored.name in _TYPES:
        return _TYPES[stored.name]
    # Bytes rather than integers, or a query would sum the bits of bfloat16 without complaint.
    return pa.int64() if stored.kind in "mM" else pa.binary(stored.itemsize)


def dtype_of(type: Any) -> str | None:
    """The dtype that holds every value of an Arrow type exactly, if there is one."""
    return _DTYPES.get(type) or ("bytes" if pa.types.is_fixed_size_binary(type) else None)


def buffer_of(array: Array) -> Any:
    """An array's memory, which the buffer keeps alive."""
    return pa.py_buffer(array.ravel().view(np.uint8))


def bitmap_of(flags: Array | None) -> Any:
    """Booleans as Arrow packs them."""
    return None if flags is None else buffer_of(np.packbits(flags, bitorder="little"))


def _flags(array: Any, buffer: int) -> Array:
    first = array.offset % 8
    packed = np.frombuffer(array.buffers()[buffer], np.uint8)[array.offset // 8 :]
    return np.unpackbits(packed, count=first + len(array), bitorder="little")[first:].view(bool)


def validity(array: Any) -> Array | None:
    """False for each null, or None if there is none."""
    if array.null_count in (0, len(array)):
        return np.zeros(len(array), bool) if array.null_count else None
    return _flags(array, 0)


def encode(items: Array, dtype: str, valid: Array | None = None) -> Any:
    """A flat array as an Arrow array of `item_type(dtype)`. Strings come as an object array."""
    type, bitmap = item_type(dtype), bitmap_of(valid)
    if dtype in STRINGS:
        return pa.array(items, type)
    if dtype == _DAYS:
        days = items.view(np.int64) if valid is None else items.view(np.int64) * valid
        if np.count_nonzero((days != NAT) & ((days <= _NAT_DATE) | (days >= -_NAT_DATE))):
            raise SpecError("a date is beyond the five million years that Arrow's dates reach")
        items = days.clip(_NAT_DATE).astype(np.int32)
    data = bitmap_of(items) if dtype == "bool" else buffer_of(items)
    return pa.Array.from_buffers(type, len(items), [bitmap, data])


def decode(array: Any, dtype: str) -> Array:
    """The inverse of `encode`. What lies under a null is arbitrary."""
    if dtype in STRINGS:
        return np.asarray(array.to_numpy(zero_copy_only=False), object)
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


def _window(array: Any, dtype: np.dtype[Any], count: int) -> Array:
    return np.frombuffer(array.buffers()[1], dtype, count, array.offset * dtype.itemsize)


def offsets_in(array: Any) -> Array:
    """Where each string or list of an array starts in its values, and where the last ends."""
    if not len(array):
        return np.zeros(1, np.int64)
    large = str(array.type).startswith("large_")
    return _window(array, np.dtype(np.int64 if large else np.int32), len(array) + 1)


def string_parts(array: Any) -> tuple[Array, Array]:
    """The bytes of an array of strings, and the offset index into them."""
    if pa.types.is_fixed_size_binary(array.type):
        array = array.cast(pa.large_binary())
    offsets = offsets_in(array)
    data = np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    return data, np.subtract(offsets, offsets[0], dtype=np.int64)


def lists_of(items: Any, offsets: Array, valid: Array | None = None) -> Any:
    """An Arrow array cut into large lists."""
    buffers = [bitmap_of(valid), buffer_of(offsets.astype(np.int64, copy=False))]
    return pa.Array.from_buffers(
        pa.large_list(items.type), len(offsets) - 1, buffers, children=[items]
    )

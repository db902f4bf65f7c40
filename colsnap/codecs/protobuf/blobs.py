"""Complex tensors as protobuf blobs, one for each row."""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import accumulate, chain, pairwise, repeat
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from colsnap.codecs.column import Column, numpy_dtype
from colsnap.codecs.protobuf import proto
from colsnap.codecs.tensors import Array, Ragged, Sparse, Variant
from colsnap.errors import SpecError

MAX_BLOB = (1 << 31) - (1 << 20)  # protobuf's own limit, less room for its framing

_SMALL_BYTES = 1 << 14
_MIN_MERGED = 4
_STEP_BYTES = 1 << 18  # parsed at once

# Protobuf merges the repeats of a single field. So blobs end to end, parsed as `Merged`, give the
# sizes, numbers and strings of all their tensors in one list each.
_messages = proto.declare(
    Blob="1 Tensor[] tensors",
    Tensor="1 uint64[] shape, 2 bytes numbers, 3 bytes[] byte_strings, 4 string[] texts",
    Merged="1 Tensors tensors",
    Tensors="1 uint64[] shape, 2 bytes[] numbers, 3 bytes[] byte_strings, 4 string[] texts",
    Strings="3 bytes[] bytes, 4 bytes[] str",
)
_INT64 = np.dtype(np.int64)
_MALFORMED = (DecodeError, TypeError, IndexError, OverflowError)


def encode(value: Any, column: Column) -> bytes:
    """A value that `values.describe` gave, as a blob."""
    if isinstance(value, Variant):
        return bytes(value.proto)
    pieces: list[bytes] = []
    for array in _arrays(value):
        if array.dtype.kind in "OSUT":
            pieces.append(encode_strings(array.ravel().tolist(), array.shape, column.dtype))
        elif (size := array.nbytes) <= _SMALL_BYTES:
            pieces += _head(array.shape, size), array.tobytes()
        else:
            check_size(size)
            pieces.append(_tensor(array.shape, numbers=array.tobytes()))
    check_size(len(blob := b"".join(pieces)))
    return blob


def encode_strings(items: list[Any], shape: tuple[int, ...], dtype: str) -> bytes:
    """A blob of one tensor of `bytes` or of `str`."""
    check_size(sum(map(len, items)) + 2 * len(items))
    return _tensor(shape, texts=items) if dtype == "str" else _tensor(shape, byte_strings=items)


def _tensor(shape: tuple[int, ...], **content: Any) -> bytes:
    blob = _messages.Blob()
    blob.tensors.add(shape=shape, **content)
    serialized: bytes = blob.SerializeToString()
    return serialized


@lru_cache(maxsize=1 << 14)
def _head(shape: tuple[int, ...], size: int) -> bytes:
    """What comes before a tensor's numbers, which are its last field."""
    return _tensor(shape, numbers=bytes(size))[: -size or None]


def check_size(size: int) -> None:
    """Raise if a blob of this many bytes is too large."""
    if size > MAX_BLOB:
        raise SpecError("a complex tensor larger than the limit of 2 GiB")


def _arrays(value: Any) -> list[Array]:
    if isinstance(value, Sparse):
        return [value.indices, value.dense_shape, value.values]
    if isinstance(value, Ragged):
        return [value.row_splits, *_arrays(value.values)]
    return [np.array(value, object) if isinstance(value, bytes | str) else value]


def decode(blob: Any, column: Column) -> Any:
    """The inverse of `encode`. Raises ValueError if `blob` is no such thing."""
    if column.dtype == "variant":
        return Variant(bytes(blob))
    try:
        *indexes, last = _messages.Blob.FromString(blob).tensors[:]
        value = _array(last, column.dtype)
        if column.kind == "sparse":
            indices, dense_shape = indexes
            return _sparse(_array(indices, "int64"), value, _array(dense_shape, "int64"))
        for splits in reversed(indexes):
            value = Ragged(value, _array(splits, column.splits_dtype))
        return value if indexes or value.ndim else value[()]
    except _MALFORMED as error:
        raise ValueError(error) from None


def _array(tensor: Any, dtype: str) -> Any:
    if dtype not in ("bytes", "str"):
        return np.ndarray(tensor.shape[:], numpy_dtype(dtype), bytearray(tensor.numbers))
    flat = np.array(tensor.texts[:] if dtype == "str" else tensor.byte_strings[:], object)
    return flat.reshape(tensor.shape[:])


def decode_all(blobs: list[Any], column: Column) -> list[Any]:
    """`decode` for each blob, with one parse for many where the column tells their ranks."""
    size = sum(map(len, blobs), 1)  # past MAX_BLOB, large neighbours might not parse as one
    if len(blobs) < _MIN_MERGED or size > MAX_BLOB or not column.shape or column.dtype == "variant":
        return [decode(blob, column) for blob in blobs]
    step = _STEP_BYTES * len(blobs) // size + 1
    try:
        parts = (_decode_merged(blobs[at : at + step], column) for at in range(0, len(blobs), step))
        return list(chain.from_iterable(parts))
    except _MALFORMED as error:
        raise ValueError(error) from None


def _decode_merged(blobs: list[Any], column: Column) -> list[Any]:
    merged = _messages.Merged.FromString(b"".join(blobs)).tensors
    sizes, depth = merged.shape[:], column.ragged_rank
    if column.kind == "sparse":
        indexes, ranks = [_INT64, _INT64], [2, 1, 1]
    else:
        indexes = [numpy_dtype(column.splits_dtype)] * depth
        ranks = [1] * depth + [len(column.dims) - depth]
    if len(sizes) != len(blobs) * (period := sum(ranks)):
        raise ValueError("a blob's tensors have other ranks than its column")
    shapes = [
        list(zip(*[sizes[axis::period] for axis in range(a, b)], strict=True))
        for a, b in pairwise(accumulate(ranks, initial=0))
    ]
    strings = column.dtype in ("bytes", "str")
    dtypes = indexes if strings else [*indexes, numpy_dtype(column.dtype)]
    arrays = _numbers(merged.numbers[:], shapes, dtypes) if dtypes else []
    if strings:
        items = merged.texts[:] if column.dtype == "str" else merged.byte_strings[:]
        arrays.append(_strings(items, shapes[-1]))
    values = arrays.pop()
    if column.kind == "sparse":
        return list(map(_sparse, arrays[0], values, arrays[1]))
    for splits in reversed(arrays):
        values = _ragged_rows(values, splits)
    return values


def _ragged_rows(values: list[Any], splits: list[Array]) -> list[Ragged]:
    """A `Ragged` of each pair. Their splits are checked all at once."""
    counts = np.fromiter(map(len, splits), np.int64, len(splits))
    flat, ends = np.concatenate(splits), counts.cumsum()
    falls = flat[1:] < flat[:-1]
    falls[ends[:-1] - 1] = False  # from one row to the next
    if (
        np.count_nonzero(counts) < len(counts)
        or np.count_nonzero(flat[ends - counts])
        or np.count_nonzero(falls)
        or flat[ends - 1].tolist() != list(map(len, values))
    ):
        raise ValueError("a ragged row's splits do not rise from 0 to the length of its values")
    return list(map(Ragged._unchecked, values, splits))


def _numbers(found: list[bytes], shapes: list[list[Any]], dtypes: list[Any]) -> list[list[Any]]:
    """For each of a row's tensors of numbers, that tensor of every row."""
    step = len(dtypes)
    view: Any = np.ndarray
    if len(found) != step * len(shapes[0]):  # protobuf leaves out an empty field
        given = filter(None, found)
        in_order = (shape for row in zip(*shapes[:step], strict=True) for shape in row)
        found = [b"" if 0 in shape else next(given, b"") for shape in in_order]
    return [
        list(map(view, shapes[place], repeat(dtype), map(bytearray, found[place::step])))
        for place, dtype in enumerate(dtypes)
    ]


def _strings(items: list[Any], shapes: list[tuple[int, ...]]) -> list[Any]:
    flat, bounds = np.fromiter(items, object, len(items)), [0, *accumulate(map(math.prod, shapes))]
    if bounds[-1] != len(items):
        raise ValueError("a blob has more or fewer strings than its shape says")
    found = [flat[start:stop] for start, stop in pairwise(bounds)]
    return found if len(shapes[0]) == 1 else list(map(np.ndarray.reshape, found, shapes))


def string_sizes(fields: Any, dtype: str) -> Array:
    """How many bytes each string has in some tensors' fields of strings, end to end."""
    strings = getattr(proto.parse(_messages.Strings, fields), dtype)[:]
    return np.fromiter(map(len, strings), np.int64, len(strings))


def _sparse(indices: Array, values: Array, dense_shape: Array) -> Sparse:
    """`Sparse`, without the conversions that stored arrays do not need."""
    if indices.shape != (len(values), len(dense_shape)):
        raise ValueError("a sparse row's indices do not fit its values")
    made = Sparse.__new__(Sparse)
    made.indices, made.values, made.dense_shape = indices, values, dense_shape
    return made

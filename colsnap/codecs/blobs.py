"""Complex tensors as protobuf blobs, one for each row."""

from __future__ import annotations

from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from colsnap.codecs import proto
from colsnap.codecs.column import Column, numpy_dtype
from colsnap.codecs.tensors import Array, Ragged, Sparse, Variant
from colsnap.errors import SpecError

MAX_BLOB = (1 << 31) - (1 << 20)  # protobuf's own limit, less room for its framing

_Blob = proto.declare(
    Blob="1 Tensor[] tensors",
    Tensor="1 uint64[] shape, 2 bytes numbers, 3 bytes[] byte_strings, 4 string[] texts",
).Blob


def encode(value: Any, column: Column) -> bytes:
    """A value that `values.describe` gave, as a blob."""
    if isinstance(value, Variant):
        return bytes(value.proto)
    blob, size = _Blob(), 0
    for array in _arrays(value):
        if array.dtype.kind in "OSUT":
            content: Any = array.ravel().tolist()
            field = "texts" if column.dtype == "str" else "byte_strings"
            size += sum(map(len, content)) + 2 * len(content)
        else:
            field, content = "numbers", array.tobytes()
            size += len(content)
        if size > MAX_BLOB:
            raise SpecError("a complex tensor larger than the limit of 2 GiB")
        blob.tensors.add(shape=array.shape, **{field: content})
    return bytes(blob.SerializeToString())


def _arrays(value: Any) -> list[Array]:
    if isinstance(value, Ragged):
        return [value.row_splits, *_arrays(value.values)]
    if isinstance(value, Sparse):
        return [value.indices, value.dense_shape, value.values]
    return [np.array(value, object) if isinstance(value, bytes | str) else value]


def decode(data: bytes, column: Column) -> Any:
    """The inverse of `encode`. Raises ValueError if `data` is no such blob."""
    if column.dtype == "variant":
        return Variant(data)
    try:
        *indexes, last = _Blob.FromString(data).tensors
    except DecodeError as error:
        raise ValueError(error) from None
    value: Any = _array(last, column.dtype)
    if column.kind == "sparse":
        indices, dense_shape = (_array(index, "int64") for index in indexes)
        return Sparse(indices, value, dense_shape)
    for splits in reversed(indexes):
        value = Ragged(value, _array(splits, column.splits_dtype))
    return value if value.shape else value[()]


def _array(tensor: Any, dtype: str) -> Array:
    if dtype in ("bytes", "str"):
        flat = np.array(tensor.texts[:] if dtype == "str" else tensor.byte_strings[:], object)
    else:
        flat = np.frombuffer(tensor.numbers, numpy_dtype(dtype))
    shape = tensor.shape[:]
    return flat if shape == [len(flat)] else flat.reshape(shape)

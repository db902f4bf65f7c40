"""What type a user's value has, and that value in the one form that colsnap stores."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from colsnap import lazy
from colsnap.codecs import pictures
from colsnap.codecs.column import (
    EMPTY,
    JSON,
    NONE,
    NOT_NUMBERS,
    Column,
    cached_column,
    dtype_name,
    numpy_dtype,
)
from colsnap.codecs.tensors import Array, Ragged, Sparse, Variant
from colsnap.errors import SpecError

if TYPE_CHECKING:
    from colsnap.codecs import json_text, pages
else:
    json_text = lazy.module("colsnap.codecs.json_text")
    pages = lazy.module("colsnap.codecs.pages")

MAX_RANK = 32

_NUMBERS = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
_NEEDS_RAGGED = "; rows of unequal length need colsnap.Ragged"
_BYTES = (bytes, bytearray, memoryview)


def describe(value: Any, column: Column) -> tuple[Column, Any]:
    """The narrowest column that holds `value`, and the value as an array or a colsnap tensor.

    Python numbers take the dtype of `column` where they can. The result may share `value`'s memory.
    """
    if value is None:
        return NONE, None
    if column.kind == "arrow":
        return _describe_arrow(value, column)
    if isinstance(value, str):
        return cached_column("str"), value
    if isinstance(value, _BYTES) and getattr(value, "format", "B") in "Bbc":
        return cached_column(column.media or "bytes"), bytes(value)
    if isinstance(value, Variant):
        return cached_column("variant"), value
    if isinstance(value, Ragged | Sparse):
        return _describe_composite(value, column)
    if is_array(value):
        return describe_array(to_array(value), column)
    if isinstance(value, list) and not value:
        return EMPTY, value
    if pictures.is_picture(value):
        return cached_column("image"), pictures.encode(value)
    return _describe_python(value, column) or _describe_arrow(value, column)


def irregular(value: Any, column: Column, problem: str) -> Column | str:
    """JSON, if that can take a value that `describe` refused and the rows before it.

    Otherwise what is wrong with the value.
    """
    # A number that is too large for a column of numbers is a mistake, as a float there would be.
    kinds = (list, Mapping) if column.stored_as in ("numbers", "str") else (list, Mapping, int, str)
    has_dtypes = isinstance(value, list) and all(map(is_array, value))  # which JSON would drop
    if column.is_json or has_dtypes or not column.fits_json or not isinstance(value, kinds):
        return problem
    try:
        json_text.encode(value)
    except SpecError as error:
        return f"{problem}. It has {error}" if "JSON cannot" in str(error) else str(error)
    return JSON


def is_array(value: Any) -> bool:
    """Whether `to_array` takes this."""
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__") or type(value) is memoryview


def to_array(value: Any) -> Array:
    """A NumPy, torch, JAX or TensorFlow value as a NumPy array of the same dtype and bits."""
    if type(value) is np.ndarray:
        return value
    masked = isinstance(value, np.ndarray) and np.ma.is_masked(value)
    if masked or getattr(value, "null_count", 0) not in (0, None):
        raise SpecError(f"a {type(value).__name__} with missing values would lose them")
    try:
        if lazy.is_instance(value, "torch", "Tensor"):
            torch = sys.modules["torch"]
            name = str(value.dtype).removeprefix("torch.")
            if not name.startswith(("bfloat", "float8")):
                return np.asarray(value.numpy(force=True))
            bits = value.detach().view(torch.int16 if name == "bfloat16" else torch.uint8)
            return np.asarray(bits.numpy(force=True)).view(numpy_dtype(name))
        only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        array: Array = np.from_dlpack(value) if only_dlpack else np.asarray(value)
        return array
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise SpecError(
            f"a {type(value).__name__} does not convert to an array: {error}"
        ) from error


def describe_array(array: Array, column: Column) -> tuple[Column, Any]:
    """`describe` for a NumPy array."""
    if array.dtype.kind in "OSUT":
        items = array.ravel().tolist()
        name = _string_dtype(set(map(type, items))) if items else _empty_strings(array, column)
        if name is None:
            kinds = sorted({type(item).__name__ for item in items})
            raise SpecError(f"an object array must hold only bytes or only str, found {kinds}")
        name = (name == "bytes" and column.media) or name
        return cached_column(name, array.shape), (array if array.ndim else items[0])
    name = dtype_name(array.dtype)
    stored = numpy_dtype(name)
    if array.dtype != stored:
        array = array.view(stored) if array.dtype.names else array.astype(stored)
    if _holds_numbers(column) and numpy_dtype(column.dtype) == stored:
        name = column.dtype  # a quantized column takes its plain integers
    return cached_column(name, array.shape), array


def _holds_numbers(column: Column) -> bool:
    return column.dtype is not None and column.dtype not in NOT_NUMBERS


def _empty_strings(array: Array, column: Column) -> str:
    if column.bare.dtype in ("bytes", "str"):
        return str(column.bare.dtype)
    return "bytes" if array.dtype.kind in "OS" else "str"


def _string_dtype(types: set[type]) -> str | None:
    if all(issubclass(kind, bytes) for kind in types):
        return "bytes"
    return "str" if all(issubclass(kind, str) for kind in types) else None


def _describe_composite(value: Ragged | Sparse, column: Column) -> tuple[Column, Any]:
    if isinstance(value, Sparse):
        found, values = describe_array(to_array(value.values), column)
        sparse = Sparse(value.indices, values, value.dense_shape)
        return cached_column(found.dtype, value.shape, kind="sparse"), sparse
    inner, values = describe(value.values, column)
    splits = value.row_splits.dtype.name
    if inner.kind == "ragged" and inner.splits_dtype != splits:
        raise SpecError(f"a Ragged mixes row splits of {splits} and {inner.splits_dtype}")
    shape = value.shape
    if column.kind == "ragged" and len(column.dims) == len(shape):
        shape = _with_uniform_dims(value, column)
    depth = inner.ragged_rank + 1
    found = cached_column(inner.dtype, shape, kind="ragged", ragged_rank=depth, splits_dtype=splits)
    return found, Ragged(values, value.row_splits)


def _with_uniform_dims(value: Ragged, column: Column) -> tuple[int | None, ...]:
    """The shape, with each ragged dimension that has the size that `column` asks for filled in."""
    shape, level, axis = list(value.shape), value, 1
    while True:
        if column.dims[axis] is not None and np.all(np.diff(level.row_splits) == column.dims[axis]):
            shape[axis] = column.dims[axis]
        if not isinstance(level.values, Ragged):
            return tuple(shape)
        level, axis = level.values, axis + 1


def _describe_python(value: Any, column: Column) -> tuple[Column, Any] | None:
    """`describe` for a number or a rectangular list. None for anything else."""
    shape: list[int] = []
    items, types = [value], {type(value)}
    while types and all(issubclass(kind, list | tuple | range) for kind in types):
        if len(set(map(len, items))) > 1:
            return None
        if len(shape) == MAX_RANK:
            raise SpecError(f"a list may be nested at most {MAX_RANK} levels deep")
        shape.append(len(items[0]))
        items = items[0] if len(items) == 1 else list(chain.from_iterable(items))
        types = set(map(type, items))
    if not types:
        if column.dtype is None:
            return None
        array = np.empty(0, numpy_dtype(column.dtype) if _holds_numbers(column) else object)
    elif _string_dtype(types):
        array = np.array(items, object)
    elif all(issubclass(t, int | float | complex) and not is_array(t) for t in types):
        array = _numbers(items, types, column)
    elif any(is_array(kind) for kind in types) and type(None) not in types:
        array = _stack(items, column)
    elif all(pictures.is_picture(item) or isinstance(item, bytes) for item in items):
        files = [item if isinstance(item, bytes) else pictures.encode(item) for item in items]
        array, column = np.array(files, object), cached_column("image")
    else:
        return None
    return describe_array(array.reshape((*shape, *array.shape[1:])), column)


def _stack(items: list[Any], column: Column) -> Array:
    described = [describe(item, column) for item in items]
    if len(kinds := {found for found, _ in described}) > 1:
        raise SpecError(
            f"a list that mixes {' and '.join(sorted(map(str, kinds))[:4])}"
            + (_NEEDS_RAGGED if len({found.dtype for found in kinds}) == 1 else "")
        )
    return np.stack([array for _, array in described])


def _numbers(items: list[Any], types: set[type], column: Column) -> Array:
    kinds = {next(base for base in _NUMBERS if issubclass(kind, base)) for kind in types}
    if bool in kinds and len(kinds) > 1:
        raise SpecError("a list that mixes bools and numbers")
    widest = next(kind for kind in reversed(_NUMBERS) if kind in kinds)
    name = _NUMBERS[widest]
    if _holds_numbers(column) and widest in _accepted(column.dtype):
        name = column.dtype
    elif widest is int and max(items) >= 1 << 63:
        name = "uint64"
    dtype = numpy_dtype(name)
    try:
        if dtype.kind in "biu":
            return np.array(items, dtype)
        wide = np.array(items, complex if dtype.kind == "c" else float)
    except OverflowError as error:
        raise SpecError(f"a Python integer that does not fit {name} ({error})") from None
    with np.errstate(all="ignore"):
        array = wide.astype(dtype, copy=False)
    kept = array.astype(wide.dtype, copy=False)
    lost = (np.isinf(kept) != np.isinf(wide)) | (np.isnan(kept) != np.isnan(wide))
    if int in kinds:
        lost |= [isinstance(v, int) and v != k for v, k in zip(items, kept.tolist(), strict=True)]
    if np.count_nonzero(lost):
        raise SpecError(f"{items[int(lost.argmax())]!r}, which does not fit {name}")
    return array


def _accepted(dtype: str) -> tuple[type, ...]:
    """The Python numbers that may take this dtype."""
    if "complex" in dtype:
        return (int, float, complex)
    return (int, float) if "float" in dtype else (int,) if "int" in dtype else ()


def _describe_arrow(value: Any, column: Column) -> tuple[Column, Any]:
    if column.dtype is not None and column.kind != "arrow":
        hint = _NEEDS_RAGGED if _is_nested(value) else ""
        raise SpecError(f"a {type(value).__name__} ({value!r:.60}){hint}")
    row = pages.from_python(value, column.dtype)
    return cached_column(row.type), row


def _is_nested(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, list) for item in value)

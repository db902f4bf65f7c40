"""Columns of any other Arrow type, stored as pages: Arrow IPC record batches of a few rows."""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from colsnap.errors import SpecError

PAGE_BYTES = 1 << 14
MAX_DEPTH = 60  # Arrow's IPC reader stops at 64

_JSON_TYPES = (pa.null(), pa.bool_(), pa.int64(), pa.float64(), pa.string(), pa.large_string())
_MAX_COPY = 1 << 20
_ITEM_COST = 64  # of the Python objects that hold an item


@lru_cache(maxsize=1024)
def _schema(type: pa.DataType) -> Any:
    return pa.schema([("", type)])


def is_type(value: object) -> bool:
    """Whether this is one of pyarrow's types."""
    return isinstance(value, pa.DataType)


def type_to_text(type: pa.DataType) -> str:
    """An Arrow type as the base64 of an IPC schema with one field."""
    return base64.b64encode(_schema(type).serialize()).decode()


def type_from_text(text: str) -> Any:
    """The inverse of `type_to_text`."""
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text))).field(0).type


def unify(first: Any, second: Any) -> Any:
    """The type that holds both where they differ only in what no value had fixed yet, or None."""
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if pa.types.is_list(first) and pa.types.is_list(second):
        item = unify(first.value_type, second.value_type)
        return None if item is None else pa.list_(item)
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        if sorted(first.names) != sorted(second.names):
            return None
        fields = [(field.name, unify(field.type, second.field(field.name).type)) for field in first]
        return None if any(type is None for _, type in fields) else pa.struct(fields)
    if pa.types.is_decimal128(first) and pa.types.is_decimal128(second):
        scale = max(first.scale, second.scale)
        digits = scale + max(first.precision - first.scale, second.precision - second.scale)
        return pa.decimal128(digits, scale) if digits <= 38 else None
    return None


def fits_json(type: pa.DataType) -> bool:
    """Whether JSON has every value of this type, and this is a type that Python's values take."""
    if pa.types.is_struct(type) or pa.types.is_list(type) or pa.types.is_large_list(type):
        return all(fits_json(type.field(at).type) for at in range(type.num_fields))
    return type in _JSON_TYPES


def is_better_as_json(given: Any, row: Any) -> bool:
    """Whether the row that `from_python` gave has a float where `given` has an integer.

    Or an empty dict, which as a struct could neither take a key later nor go to Parquet.
    """

    def differs(given: Any, kept: Any) -> bool:
        if isinstance(given, Mapping) and isinstance(kept, dict):
            return any(differs(given[key], kept[key]) for key in given)
        if isinstance(given, list):
            return any(map(differs, given, kept))
        return isinstance(given, int) and isinstance(kept, float)

    name = str(row.type)
    odd = "struct<>" in name or ("double" in name and differs(given, row[0].as_py()))
    return odd and fits_json(row.type)


def from_python(value: Any, type: pa.DataType) -> Any:
    """An array of the one row `value`: of `type` if that keeps it exactly, else of a wider one."""
    value = _plain(value, type is not None)
    try:
        if type is not None and (row := _exactly(value, type)) is not None:
            return row
        found = pa.array([value]).type
        wider = None if type is None else unify(type, found)
        if (row := _exactly(value, found if wider is None else wider)) is not None:
            return row
        reason = "Arrow would change it"
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        reason = str(error)[:200]
    raise SpecError(f"a value that cannot be stored exactly ({value!r:.60}): {reason}")


def _plain(value: Any, typed: bool, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise SpecError(f"a value may be nested at most {MAX_DEPTH} levels deep")
    if isinstance(value, Mapping):
        return {key: _plain(item, typed, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_plain(item, typed, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.ndarray) and not typed:
        raise SpecError(
            "an array inside a list of dicts or a dict that may be None, where it would come back "
            "as a list; make it a leaf of its own, or pass its tolist()"
        )
    return value.as_py() if isinstance(value, pa.Scalar) else value


def _exactly(value: Any, type: pa.DataType) -> Any:
    try:
        row = pa.array([value], type)
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        return None
    return row if _same(value, row.to_pylist()[0]) else None


def _same(given: Any, kept: Any) -> bool:
    """Arrow drops unknown keys, truncates floats and turns text into bytes without a word."""
    if isinstance(given, dict):
        kept = dict(kept) if isinstance(kept, list) else kept
        return given.keys() == kept.keys() and all(_same(given[k], kept[k]) for k in given)
    if isinstance(given, np.ndarray | np.generic):
        return bool(np.array_equal(given, kept, equal_nan=given.dtype.kind == "f"))
    if isinstance(given, list | tuple):
        same_length = isinstance(kept, list | tuple) and len(given) == len(kept)
        return same_length and all(map(_same, given, kept))
    if isinstance(given, float):
        return isinstance(kept, float) and bool(np.isinf(given) == np.isinf(kept))
    return bool(given == kept) and isinstance(given, bool) == isinstance(kept, bool)


def put_plain(
    type_: pa.DataType, append: Callable[[Any], None], general: Callable[[Any], int]
) -> Callable[[Any], int]:
    """A function that appends a copy of a plain list or dict, and gives its size.

    `general` gets any row that Arrow might change, so the rest can be converted together unchecked.
    """
    size = [0]
    copy = _copier(pa.field("", type_), size)

    def put(value: Any) -> int:
        size[0] = _ITEM_COST
        try:
            row = copy(value)
        except (KeyError, UnicodeError):
            row = None
        if row is None or size[0] > _MAX_COPY:
            return general(value)
        append(row)
        return size[0]

    return put if type_.num_fields else general


def _copier(field: pa.Field, size: list[int]) -> Callable[[Any], Any]:
    """A function that copies a value of just this type and adds to `size`, or raises KeyError."""
    kind, types = field.type, pa.types

    def other(value: Any) -> Any:
        if value is not None or not field.nullable:
            raise KeyError

    if types.is_struct(kind):
        fields = [(child.name, _copier(child, size)) for child in kind]

        def copy(value: Any) -> Any:
            if type(value) is not dict or len(value) != len(fields):
                return other(value)
            size[0] += 8 * len(fields)
            return tuple([copy_field(value[name]) for name, copy_field in fields])

    elif types.is_list(kind) or types.is_large_list(kind):
        copy_item = _copier(kind.value_field, size)

        def copy(value: Any) -> Any:
            if type(value) is not list:
                return other(value)
            size[0] += _ITEM_COST * len(value)
            return list(map(copy_item, value))

    elif kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        native: Any = str if "string" in str(kind) else bytes

        def copy(value: Any) -> Any:
            if type(value) is not native:
                return other(value)
            size[0] += len(value.encode() if native is str else value)
            return value

    elif types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        native = int if types.is_integer(kind) else float if types.is_floating(kind) else bool
        dtype = "uint8" if native is bool else kind.to_pandas_dtype()
        info: Any = np.finfo(dtype) if native is float else np.iinfo(dtype)
        low, high = native(info.min), native(info.max)

        def copy(value: Any) -> Any:
            return value if type(value) is native and low <= value <= high else other(value)

    else:
        return other
    return copy


def from_rows(rows: list[Any], type: pa.DataType) -> Any:
    """One array from `put_plain`'s copies, Nones, and the arrays that `from_python` gave."""
    arrays = []
    for converted, same in groupby(rows, lambda row: isinstance(row, pa.Array | pa.ChunkedArray)):
        run = list(same)
        nulls = not converted and run.count(None) == len(run)
        arrays += run if converted else [pa.nulls(len(run), type) if nulls else pa.array(run, type)]
    return join(arrays, type)


def join(arrays: Sequence[Any], type: pa.DataType) -> Any:
    """Arrays as one array of `type` that shares no memory with them."""
    parts = [part for array in arrays for part in getattr(array, "chunks", [array])]
    return pa.concat_arrays(parts or [pa.nulls(0, type)])


def chain(arrays: list[Any]) -> Any:
    """Arrays end to end, without a copy."""
    return pa.chunked_array(arrays)


def page_shift(rows: Any) -> int:
    """The log2 of how many rows to put in a page."""
    return max(1, PAGE_BYTES * len(rows) // max(rows.nbytes, len(rows))).bit_length() - 1


def encode(rows: Any, shift: int) -> Iterator[Any]:
    """The rows as pages of `1 << shift` rows."""
    batch = pa.record_batch([rows], schema=_schema(rows.type))
    return (batch.slice(start, 1 << shift).serialize() for start in range(0, len(rows), 1 << shift))


def decode(page: Any, type: pa.DataType) -> Any:
    """The rows of a page, in place. Raises ValueError if it is no page of this type."""
    try:
        rows = pa.ipc.read_record_batch(pa.py_buffer(page), _schema(type)).column(0)
        rows.validate(full=True)
    except (pa.ArrowException, OSError, EOFError) as error:
        raise ValueError(error) from None
    return rows

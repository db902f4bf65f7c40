"""Columns of any other Arrow type, stored as pages: Arrow IPC record batches of a few rows."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from colsnap.errors import SpecError

PAGE_BYTES = 1 << 14
MAX_DEPTH = 60  # Arrow's IPC reader stops at 64


@lru_cache(maxsize=1024)
def _schema(type: Any) -> Any:
    return pa.schema([("", type)])


def type_to_text(type: Any) -> str:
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


def from_python(value: Any, type: Any) -> Any:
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


def _exactly(value: Any, type: Any) -> Any:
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


def join(rows: Sequence[Any], type: Any) -> Any:
    """Arrays as one array of `type` that shares no memory with them. None is one null row."""
    arrays = [pa.nulls(1, type) if row is None else row for row in rows]
    return pa.concat_arrays(
        [part for array in arrays for part in getattr(array, "chunks", [array])]
    )


def chain(arrays: list[Any]) -> Any:
    """Arrays end to end, without a copy."""
    return pa.chunked_array(arrays)


def page_shift(rows: Any) -> int:
    """The log2 of how many rows to put in a page."""
    return max(1, PAGE_BYTES * len(rows) // max(rows.nbytes, len(rows))).bit_length() - 1


def encode(rows: Any, shift: int) -> list[Any]:
    """The rows as pages of `1 << shift` rows."""
    batch = pa.record_batch([rows], schema=_schema(rows.type))
    return [batch.slice(start, 1 << shift).serialize() for start in range(0, len(rows), 1 << shift)]


def decode(page: Any, type: Any) -> Any:
    """The rows of a page, in place. Raises ValueError if it is no page of this type."""
    try:
        rows = pa.ipc.read_record_batch(pa.py_buffer(page), _schema(type)).column(0)
        rows.validate(full=True)
    except (pa.ArrowException, OSError, EOFError) as error:
        raise ValueError(error) from None
    return rows

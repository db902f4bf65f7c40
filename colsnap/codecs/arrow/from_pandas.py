"""A pandas frame as a table, without the changes that pyarrow makes to its values unasked."""

from __future__ import annotations

import datetime
import sys
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from colsnap.codecs import arrow_arrays, arrow_types, json_text, nest
from colsnap.codecs.aliases import Spec
from colsnap.codecs.column import UNTYPED, Column
from colsnap.errors import SpecError

_LOST: dict[Any, type] = {pa.date32(): datetime.datetime, pa.binary(): str}  # in a mixed column


def table_of(frame: Any, spec: Spec | None) -> Any:
    """Cells that no Arrow type keeps become JSON, unless `spec` has another type for them."""
    frame, wanted = frame.copy(deep=False), nest.children(spec) or {arrow_types.LONE_NAME: spec}
    for at, (name, dtype) in enumerate(frame.dtypes.items()):
        if dtype == np.dtype(object) and (cells := _nested(frame.iloc[:, at], wanted.get(name))):
            frame.isetitem(at, sys.modules["pandas"].arrays.ArrowExtensionArray(cells))
    table = pa.Table.from_pandas(frame)
    for at, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, np.dtype) and dtype.kind in "fO":
            field = table.field(at)
            table = table.set_column(at, field, _exact(frame.iloc[:, at], table.column(at)))
    return table


def _nested(series: Any, wanted: Spec | None) -> Any:
    """A column that has lists or dicts, or is wanted as JSON. None leaves it to pyarrow."""
    column = UNTYPED if wanted is None else wanted
    if not (isinstance(column, Column) and column.fits_json):
        return None
    if not column.is_json and {dict, list}.isdisjoint(map(type, series.values)):
        return None
    cells = series.to_numpy(object, copy=True, na_value=None).tolist()
    with suppress(pa.ArrowException, OverflowError):
        if not column.is_json and _keeps(typed := pa.chunked_array([pa.array(series)]), cells):
            return _exact(series, typed)
    with suppress(SpecError):
        return arrow_arrays.of_json([c if c is None else json_text.encode(c) for c in cells])
    return None


def _keeps(array: pa.ChunkedArray, cells: list[Any]) -> bool:
    """A struct has the keys of all its dicts, and makes floats of integers that lie among them."""
    parts = [part for c in array.chunks for part in arrow_arrays.parts(c)]
    in_doubt = any(part.null_count or pa.types.is_floating(part.type) for part in parts)
    return not (
        in_doubt and "struct" in str(array.type) and json_text.differ(cells, array.to_pylist())
    )


def _exact(series: Any, column: Any) -> Any:
    """A column of floats or objects, with its NaNs."""
    values, type = series.to_numpy(), column.type
    if values.dtype.kind == "f":
        return pa.array(values, from_pandas=False) if column.null_count else column
    if (lost := _LOST.get(type)) and any(isinstance(value, lost) for value in values):
        raise TypeError(
            f"column {series.name!r} mixes {lost.__name__} with other values, and would become "
            f"{type}; give it one type, or drop it from the frame"
        )
    parts = (part for chunk in column.chunks for part in arrow_arrays.parts(chunk))
    if type.num_fields and any(p.null_count and pa.types.is_floating(p.type) for p in parts):
        with suppress(pa.ArrowException):  # where a NaN stands for missing text, say
            return pa.array(values, type, mask=series.isna().to_numpy(), from_pandas=False)
    return column

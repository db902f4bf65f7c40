"""Chunks as Arrow arrays and record batches that share their memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from colsnap.codecs import arrow_types, nest, pages
from colsnap.codecs.aliases import Spec
from colsnap.codecs.arrow import blobs as arrow_blobs
from colsnap.codecs.arrow_arrays import NAT, build, from_lists, from_numbers
from colsnap.codecs.arrow_types import storage_type
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import Column
from colsnap.codecs.forms import fit, rows
from colsnap.errors import SpecError


def array_of(chunk: Chunk) -> Any:
    """A chunk as an array of its column's `storage_type`, but with any blobs left as bytes."""
    column, count, valid = chunk.column, chunk.count, chunk.valid
    if column.stored_as == "arrow":
        arrays = getattr(chunk.values, "chunks", [chunk.values])
        return arrays[0] if len(arrays) == 1 else pages.join(arrays, column.dtype)
    if column.stored_as == "untyped":
        empty = from_lists(pa.nulls(0), np.zeros(count + 1, np.int64), valid)
        return pa.nulls(count) if column.shape is None else empty
    if column.stored_as == "numbers":
        return _numbers(chunk, storage_type(column))
    assert chunk.offsets is not None
    type = pa.large_string() if column.stored_as == "str" else pa.large_binary()
    return build(type, count, valid, chunk.offsets, chunk.values)


def _numbers(chunk: Chunk, type: pa.DataType) -> Any:
    column, count, valid = chunk.column, chunk.count, chunk.valid
    if not column.dims:
        if arrow_types.nat_is_null(column) and chunk.values.view(np.int64).min(initial=0) == NAT:
            valid = ~np.isnat(chunk.values)
        return from_numbers(chunk.values, column.dtype, valid)
    if pa.types.is_fixed_size_list(type):
        return build(type, count, valid, children=[from_numbers(chunk.values, column.dtype)])
    if chunk.offsets is None:
        chunk = fit.conform(chunk, replace(column, shape=(None,) * len(column.dims)))
    assert chunk.offsets is not None
    items = from_numbers(chunk.values, column.dtype)
    if chunk.shapes is None:
        return from_lists(items, chunk.offsets, valid)
    if max(len(items), chunk.shapes.max(initial=0)) > arrow_types.MAX_INT32:
        raise SpecError("Arrow's tensors of variable shape hold fewer than 2**31 items a batch")
    sizes = from_numbers(chunk.shapes.astype(np.int32).ravel(), "int32")
    data = build(type[0].type, count, None, chunk.offsets.astype(np.int32), children=[items])
    shapes = build(type[1].type, count, None, children=[sizes])
    return build(type, count, valid, children=[data, shapes])


def opened(array: pa.Array, column: Column) -> Any:
    """What `array_of` gave, with any blobs opened. Raises ValueError for an impossible one."""
    if column.stored_as != "blob" or column.dtype == "variant":
        return array
    return arrow_blobs.to_arrow(array, column.bare)


def batch_of(schema: pa.Schema, spec: Spec, arrays: list[Any]) -> Any:
    """A record batch from an array of each column of `spec`, in its `storage_type`."""
    branch = (spec,) if isinstance(spec, Column) else spec
    columns = _nested(branch, schema, iter(arrays), len(arrays[0]))
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _nested(branch: Any, fields: Any, leaves: Iterator[Any], count: int) -> list[Any]:
    arrays = []
    for node, field in zip((nest.children(branch) or {}).values(), fields, strict=True):
        if isinstance(node, Column):
            arrays.append(_wrapped(next(leaves), field.type))
        elif node:
            children = _nested(node, field.type, leaves, count)
            arrays.append(build(field.type, count, None, children=children))
        else:
            arrays.append(pa.nulls(count))
    return arrays


def _wrapped(array: pa.Array, type: pa.DataType) -> Any:
    wraps = isinstance(type, pa.BaseExtensionType) and array.type != type
    return type.wrap_array(array) if wraps else array


def as_type(node: Any, type: pa.DataType, count: int) -> Any:
    """A chunk or a nest of them, which came from Arrow's `type`, as one array of it again."""
    if not isinstance(node, Chunk):
        children = {str(key): child for key, child in (nest.children(node) or {}).items()}
        arrays = [as_type(children[field.name], field.type, count) for field in type]
        return build(type, count, None, children=arrays or None)
    storage = arrow_types.storage_of(type)
    if len(node.column.dims) > 1 and not arrow_types.alike(storage_type(node.column), storage):
        return pa.array([row if row is None else row.tolist() for row in rows.decode(node)], type)
    array = opened(array_of(node), node.column)
    return array if array.type == type else _wrapped(array.cast(storage), type)

"""Arrow as Hugging Face lays it out, for files that its `datasets` should load.

It takes a feature from the metadata only if the field has exactly that feature's type and is
nullable, and it refuses Arrow's tensor types. Each field keeps its mark, for `from_features`.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import types

from colsnap.codecs import arrow_types, features, nest
from colsnap.codecs.arrow import nested
from colsnap.codecs.arrow_arrays import from_lists, to_lists, validity
from colsnap.codecs.column import Column

EXPORTED = "from_colsnap"  # a key of the note, which then says nothing that the marks do not

_FILE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_MEDIA = {dtype: name for name, dtype in features.MEDIA.items()}
_VALUES = {"halffloat": "float16", "float": "float32", "double": "float64"}
_VALUES |= {"date32[day]": "date32", "date64[ms]": "date64"}


class _Laid(NamedTuple):
    """A field as it is exported. `feature` is None where its type says it all."""

    field: Any
    feature: Any = None
    apply: Callable[[Any], Any] = lambda array: array


def laid_out(schema: pa.Schema, flat: Container[str]) -> tuple[Any, Callable[[Any], Any]] | None:
    """The schema to export for one without extensions, and what converts its batches.

    None if it can go as it is. The tensors of the columns that are named in `flat` stay as their
    items and their shapes.
    """
    note = arrow_types.mark_of(schema).get("metadata", {}).get(features.KEY)
    laid = _of_fields(schema, features.of_note(note), (), flat)
    noted = {one.field.name: one.feature for one in laid if one.feature}
    if not noted and all(one.field.type == f.type for one, f in zip(laid, schema, strict=True)):
        return None
    note = json.dumps({"info": {"features": noted}, EXPORTED: True})
    fields = [_nullable(one.field) for one in laid]
    target = pa.schema(fields, (schema.metadata or {}) | {features.KEY: note})

    def convert(batch: Any) -> Any:
        arrays = [one.apply(array) for one, array in zip(laid, batch.columns, strict=True)]
        return pa.RecordBatch.from_arrays(arrays, schema=target)

    return target, convert


def _nullable(field: pa.Field) -> Any:
    return field.with_nullable(True)


def _of_fields(
    fields: Any, origin: Any, path: tuple[str, ...], flat: Container[str]
) -> list[_Laid]:
    """`origin` is the feature that these fields were converted from, if there was one."""
    origins = features.fields(origin)
    return [_of_field(f, origins.get(f.name), (*path, f.name), flat) for f in fields]


def _of_field(field: pa.Field, origin: Any, path: tuple[str, ...], flat: Container[str]) -> _Laid:
    if column := arrow_types.mark_of(field).get("column"):
        stays_flat = nested.is_tensor(column) and nest.name_of(path) in flat
        return _Laid(field) if stays_flat else _of_column(field, column, origin)
    if not types.is_struct(field.type):
        return _Laid(field)
    laid = _of_fields(field.type, origin, path, flat)
    if not any(
        one.feature or one.field != child for one, child in zip(laid, field.type, strict=True)
    ):
        return _Laid(field)
    fields = [_nullable(one.field) for one in laid]

    def apply(array: pa.Array) -> Any:
        parts = [one.apply(part) for one, part in zip(laid, array.flatten(), strict=True)]
        parts = [part.cast(child.type) for part, child in zip(parts, fields, strict=True)]
        return pa.StructArray.from_arrays(parts, fields=fields)

    fields = [child.with_type(_all_nullable(child.type)) for child in fields]
    feature = {one.field.name: one.feature or _evident(one.field.type) for one in laid}
    return _Laid(field.with_type(pa.struct(fields)), feature, apply)


def _all_nullable(type: pa.DataType) -> Any:
    if not types.is_struct(type):
        return type
    return pa.struct([_nullable(field.with_type(_all_nullable(field.type))) for field in type])


def _of_column(field: pa.Field, column: Column, origin: Any) -> _Laid:
    if column.kind == "arrow":  # no spec can name the labels within it
        return _Laid(field, _with_labels(field.type, origin))
    if column.is_json:
        return _Laid(field.with_type(pa.json_()), {"_type": "Json"}, _small_json)
    if column.media and column.shape is not None and len(column.shape) < 2:
        feature = {"_type": _MEDIA[column.media]}
        if not column.shape:
            return _Laid(field.with_type(_FILE), feature, _files)
        return _Laid(field.with_type(pa.list_(_FILE)), _list_of(feature), _lists_of_files)
    if nested.is_tensor(column):
        return _of_tensors(field, column, origin)
    if column.classes:
        type = arrow_types.storage_type(replace(column, dtype="int64"))
        type = pa.list_(type.value_type) if types.is_large_list(type) else type
        feature = _evident(type, _label(column))
        return _Laid(field.with_type(type), feature, lambda array: array.cast(type))
    return _Laid(field)


def _of_tensors(field: pa.Field, column: Column, origin: Any) -> _Laid:
    # Once `datasets` is imported, pandas fails on its ArrayND, so only what was one becomes one.
    name, item = f"Array{len(column.dims)}D", arrow_types.item_type(column.dtype)
    is_array = features.kind(origin) == name and not column.classes and all(column.dims[1:])
    field = field.with_type(nested.type_of(column, not is_array))
    apply = partial(nested.to_nested, column=column, sized=not is_array)
    if not is_array:
        return _Laid(field, _with_labels(field.type, _label(column)), apply)
    # Named in the metadata, the extension type need not be registered in this process.
    dtype = _evident(item)["dtype"]
    extension = {
        arrow_types.EXTENSION_NAME: f"datasets.features.features.{name}ExtensionType",
        arrow_types.EXTENSION_METADATA: json.dumps([column.dims, dtype]),
    }
    feature = {"_type": name, "shape": column.dims, "dtype": dtype}
    return _Laid(field.with_metadata(field.metadata | extension), feature, apply)


def _small_json(array: pa.Array) -> Any:
    return pa.json_().wrap_array(getattr(array, "storage", array).cast(pa.string()))


def _files(array: pa.Array) -> Any:
    parts = [array.cast(pa.binary()), pa.nulls(len(array), pa.string())]
    return pa.StructArray.from_arrays(parts, fields=list(_FILE), mask=array.is_null())


def _lists_of_files(array: pa.Array) -> Any:
    items, offsets = to_lists(array)
    return from_lists(_files(items), offsets, validity(array)).cast(pa.list_(_FILE))


def _list_of(feature: Any, kind: str = "List", **options: int) -> dict[str, Any]:
    return {"_type": kind, "feature": feature, **options}


def _label(column: Column) -> Any:
    return column.classes and {"_type": "ClassLabel", "names": list(column.classes)}


def _with_labels(type: pa.DataType, labels: Any) -> Any:
    """`_evident`, or None where `labels` adds nothing to it."""
    return found if labels and (found := _evident(type, labels)) != _evident(type) else None


def _evident(type: pa.DataType, labels: Any = None) -> Any:
    """The feature that a type stands for, with each `ClassLabel` that the feature `labels` has."""
    if types.is_struct(type):
        return {f.name: _evident(f.type, features.fields(labels).get(f.name)) for f in type}
    if types.is_fixed_size_list(type) or arrow_types.is_list(type):
        item = _evident(type.value_type, features.item(labels) or labels)
        if types.is_fixed_size_list(type):
            return _list_of(item, length=type.list_size)
        return _list_of(item, "List" if types.is_list(type) else "LargeList")
    if types.is_int64(type) and features.names(labels):
        return labels
    return {"_type": "Value", "dtype": _VALUES.get(str(type), str(type))}

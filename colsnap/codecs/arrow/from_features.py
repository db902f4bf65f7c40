"""Arrow as Hugging Face lays it out, in the types and marks that `inward` takes.

    struct<bytes, path>, of a media feature      the bytes, read from the path where they are null
    integers, of a ClassLabel                    the same, marked with the classes
    JSON text within lists or structs            one JSON text for the whole value
    lists within lists, marked as tensors        the column's `storage_type`

The last is for what `to_features` exports. A field's own mark counts before any feature.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa
from pyarrow import types

from colsnap.codecs import arrow_types, features, json_text, nest
from colsnap.codecs.aliases import Spec
from colsnap.codecs.arrow import nested
from colsnap.codecs.arrow_arrays import from_lists, from_numbers, of_json, plain, to_lists, validity
from colsnap.codecs.arrow_types import JSON_TEXT, mark_of, storage_of
from colsnap.codecs.column import JSON, Column
from colsnap.errors import SpecError

Embed: TypeAlias = Callable[[pa.Array], pa.Array]
"""Given a struct array of `bytes` and `path`, gives each row's bytes."""

_CLUES = re.compile(rb"huggingface|colsnap|arrow\.json")
_SLICE_BYTES = 8 << 20


class Change(NamedTuple):
    """What a field becomes, and what makes its arrays that."""

    field: Any
    apply: Callable[[Any], Any] = lambda array: array


def _refuse_paths(files: pa.Array) -> Any:
    path = next(row["path"] for row in files.to_pylist() if row and row["bytes"] is None)
    raise SpecError(
        f"a row has the path {path!r:.200} in place of a file's bytes; "
        "load the data with `datasets`, and convert that Dataset"
    )


def translated(
    schema: pa.Schema, batches: Iterable[Any], spec: Spec | None, embed: Embed = _refuse_paths
) -> tuple[Any, Iterator[Any]]:
    """The schema and the batches. A field keeps its type where `spec` has that, or a dict."""
    if not _CLUES.search(schema.serialize()):  # far quicker than a look at each field
        return schema, iter(batches)
    try:
        noted = features.of_note(json.loads(schema.metadata[features.KEY.encode()]))
    except (TypeError, ValueError, KeyError, RecursionError):
        noted = None
    planner = _Planner(embed)
    if not (changes := planner.of_fields(schema, noted, spec)):
        return schema, iter(batches)
    target = pa.schema([change.field for change in changes], schema.metadata)

    def convert(batch: Any) -> Any:
        arrays = map(_applied, changes, batch.columns)
        return pa.RecordBatch.from_arrays(list(arrays), schema=target)

    return target, _in_slices(batches, convert) if planner.has_files else map(convert, batches)


def translated_array(array: pa.Array, name: str) -> Any:
    """An array on its own, whose type is all that speaks for it."""
    if not array.type.num_fields:
        return array
    change = _Planner(_refuse_paths).of(pa.field(name, array.type), None, JSON)
    return array if change is None else _applied(change, array)


def _applied(change: Change, array: pa.Array) -> Any:
    try:
        return change.apply(array)
    except (ValueError, pa.ArrowException) as error:
        raise SpecError(f"column {change.field.name!r}: {error}") from None


def _in_slices(batches: Iterable[Any], convert: Callable[[Any], Any]) -> Iterator[Any]:
    """A small batch of paths may stand for any amount of data, so each slice sizes the next."""
    rows = 1
    for batch in batches:
        while len(batch):
            yield (done := convert(batch[:rows]))
            batch = batch[rows:]
            rows = max(1, min(4 * rows, _SLICE_BYTES * len(done) // max(1, done.nbytes)))


class _Planner:
    """Finds the `Change` that a field needs, or None."""

    def __init__(self, embed: Embed) -> None:
        self._embed, self.has_files = embed, False

    def of_fields(self, fields: Any, feature: Any, spec: Spec | None) -> list[Change] | None:
        noted, wanted = features.fields(feature), nest.children(spec) or {}
        changes = [
            self.of(field, noted.get(field.name), wanted.get(field.name)) for field in fields
        ]
        pairs = zip(changes, fields, strict=True)
        return [change or Change(field) for change, field in pairs] if any(changes) else None

    def of(self, field: pa.Field, feature: Any, spec: Spec | None) -> Change | None:
        type, kind = field.type, features.kind(feature)
        if (marked := mark_of(field).get("column")) is not None:
            return self._of_marked(field, marked)
        if (
            isinstance(spec, Column)
            and spec.kind == "arrow"
            and arrow_types.alike(spec.dtype, type)
        ):
            return None
        if _is_file(type) and kind in features.FILES:
            return self._of_file(field, features.MEDIA.get(kind, "bytes"), spec)
        if types.is_integer(type) and (classes := features.names(feature)):
            with suppress(SpecError):  # names that repeat stay in the metadata alone
                return Change(_marked(field, Column(str(type), classes=classes)))
        if _is_json(field, feature):
            # With `decode=False`, iterating gives the text.
            if kind == "Json" and not feature.get("decode", True):
                return _cast(field.remove_metadata(), pa.large_string())
            is_typed = isinstance(type, pa.JsonType)
            return None if is_typed else _cast(field.remove_metadata(), pa.json_(pa.large_string()))
        if decode := _decoder(field, feature):
            is_nest = types.is_struct(type) and (
                isinstance(spec, dict) or any(map(mark_of, type)) or not _is_plain(type)
            )
            if not is_nest:
                whole = field.with_type(pa.json_(pa.large_string()))
                return Change(whole, partial(_as_json, decode))
        if types.is_struct(type) and ((changes := self.of_fields(type, feature, spec)) or decode):
            changes = changes or list(map(Change, type))
            fields = [change.field for change in changes]
            return Change(
                field.with_type(pa.struct(fields)), partial(_struct, changes, bool(decode))
            )
        return self._of_list(field, feature) if _is_any_list(type) else None

    def _of_marked(self, field: pa.Field, column: Column) -> Change | None:
        type, stored = storage_of(field.type), arrow_types.storage_type(column)
        if column.media and _is_file(type):
            return self._of_file(field, column.media, None)
        if column.media and _is_any_list(type) and _is_file(type.value_type):
            inner = self._of_file(type.value_field, column.media, None)
            return Change(field.with_type(stored), partial(_list, inner))
        if column.classes and arrow_types.alike(
            type, arrow_types.storage_type(replace(column, dtype="int64"))
        ):
            return _cast(field, stored)
        if nested.is_tensor(column) and any(
            arrow_types.alike(type, nested.type_of(column, sized)) for sized in (True, False)
        ):

            def apply(array: pa.Array) -> Any:
                return nested.from_nested(plain(array), column).cast(stored)

            bare = pa.field(field.name, stored, field.nullable)
            return Change(_marked(bare, column, mark_of(field)), apply)
        return None

    def _of_file(self, field: pa.Field, dtype: str, spec: Spec | None) -> Change:
        self.has_files = True

        def contents(files: pa.Array) -> Any:
            parts = dict(zip(files.type.names, files.flatten(), strict=True))
            data = parts["bytes"]
            if data.null_count:  # a row that has no path either is None
                absent = data.is_null().to_numpy(False) & parts["path"].is_null().to_numpy(False)
                if data.null_count > absent.sum():
                    mask = from_numbers(absent, "bool")
                    data = self._embed(pa.StructArray.from_arrays(parts.values(), parts, mask=mask))
            return data.cast(pa.large_binary())

        def with_paths(files: pa.Array) -> Any:
            parts = [contents(files), files.field("path")]
            return pa.StructArray.from_arrays(parts, ["bytes", "path"], mask=files.is_null())

        if isinstance(spec, dict):
            parts = {"bytes": pa.large_binary(), "path": field.type["path"].type}
            return Change(field.with_type(pa.struct(parts)), with_paths)
        return Change(_marked(field.with_type(pa.large_binary()), Column(dtype)), contents)

    def _of_list(self, field: pa.Field, feature: Any) -> Change | None:
        if (inner := self.of(field.type.value_field, features.item(feature), None)) is None:
            return None
        column, size = mark_of(inner.field).get("column"), getattr(field.type, "list_size", None)
        if column and column.classes and not column.dims:
            return Change(_marked(field, replace(column, shape=(size,))))
        if inner.field.type == field.type.value_type:
            return None
        found = field.with_type(pa.large_list(inner.field.type))
        if column and column.media and not column.dims:
            found = _marked(found, replace(column, shape=(None,)))
        return Change(found, partial(_list, inner))


def _marked(field: pa.Field, column: Column, mark: dict[str, Any] | None = None) -> Any:
    mark = mark_of(field) if mark is None else mark
    return field.with_metadata(arrow_types.marked({"column": column} | mark))


def _cast(field: pa.Field, type: pa.DataType) -> Change:
    return Change(field.with_type(type), lambda array: plain(array).cast(type))


def _struct(changes: list[Change], has_json: bool, array: pa.Array) -> Any:
    fields = [change.field for change in changes]
    if array.null_count and has_json:
        raise SpecError(f"a dict of columns that holds JSON is null; {arrow_types.LEAVE_OUT}")
    parts = [change.apply(part) for change, part in zip(changes, array.flatten(), strict=True)]
    mask = array.is_null() if array.null_count else None
    return pa.StructArray.from_arrays(parts, fields=fields, mask=mask)


def _list(inner: Change, array: pa.Array) -> Any:
    lists = array.cast(pa.large_list(array.type.value_field))
    items, offsets = to_lists(lists)
    return from_lists(inner.apply(items), offsets, validity(lists))


def _is_any_list(type: pa.DataType) -> bool:
    return arrow_types.is_list(type) or types.is_fixed_size_list(type)


def _is_file(type: pa.DataType) -> bool:
    return types.is_struct(type) and sorted(type.names) == ["bytes", "path"]


def _is_json(field: pa.Field, feature: Any) -> bool:
    is_text = arrow_types.dtype_of(arrow_types.plain_type(field.type)) == "str"
    named = features.kind(feature) == "Json" or arrow_types.extension_of(field)[0] == JSON_TEXT
    return is_text and named


def _is_plain(type: pa.DataType) -> bool:
    """Whether JSON has every value of this type."""
    type = arrow_types.plain_type(type)
    if types.is_struct(type) or _is_any_list(type):
        return all(_is_plain(type.field(at).type) for at in range(type.num_fields))
    numbers = types.is_integer(type) or types.is_floating(type) or types.is_boolean(type)
    return numbers or types.is_null(type) or arrow_types.dtype_of(type) == "str"


def _decoder(field: pa.Field, feature: Any) -> Callable[[Any], Any] | None:
    """What parses each JSON text within a field's Python value. None if it has none."""
    type = field.type
    if _is_json(field, feature):
        as_text = features.kind(feature) == "Json" and not feature.get("decode", True)
        return None if as_text else lambda text: json_text.decode(text.encode())
    if types.is_struct(type):
        found = {f.name: _decoder(f, features.fields(feature).get(f.name)) for f in type}
        if inner := {name: decode for name, decode in found.items() if decode}:
            return lambda row: row | {n: d(row[n]) for n, d in inner.items() if row[n] is not None}
    elif _is_any_list(type) and (decode := _decoder(type.value_field, features.item(feature))):
        return lambda items: [item if item is None else decode(item) for item in items]
    return None


def _as_json(decode: Callable[[Any], Any], array: pa.Array) -> Any:
    rows = plain(array).to_pylist()
    return of_json([row if row is None else json_text.encode(decode(row)) for row in rows])

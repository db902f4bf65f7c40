"""Arrow objects, and sets of Parquet or Arrow IPC files, as one stream of record batches."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
from pyarrow import types

from colsnap.codecs import arrow_arrays, arrow_types, features, labels, nest
from colsnap.codecs.aliases import Spec
from colsnap.codecs.arrow import batches as arrow_batches
from colsnap.codecs.arrow import from_features, to_features
from colsnap.codecs.column import UNTYPED
from colsnap.engine.storage import Location
from colsnap.errors import SpecError
from colsnap.formats.arrow.files import Opener, embedded, opened
from colsnap.formats.base import folders
from colsnap.formats.base.foreign import Foreign, Part, Request

_FAMILIES = (types.is_integer, types.is_floating, types.is_decimal, types.is_temporal)


def open_object(data: Any, spec: Spec | None, columns: list[Any] | None) -> Foreign:
    """A table, stream or data frame. Its batches can be read once."""
    return open_batches(type(data).__name__, *arrow_batches.open_stream(data, spec), spec, columns)


def open_batches(
    kind: str,
    whole: pa.Schema,
    stream: Iterator[Any],
    count: int | None,
    spec: Spec | None,
    columns: list[Any] | None,
) -> Foreign:
    """What `arrow_batches.open_stream` gives."""
    picks, spec = _picks([whole], spec, columns)
    schema = pa.schema(_picked(whole, picks), whole.metadata)

    def batches() -> Iterator[Any]:
        return arrow_batches.resized(schema, _conformed(whole, stream, schema, {}))

    return Foreign(kind, batches, spec, _metadata(schema), count, picks_columns=True)


def open_files(title: str, opener: Opener, request: Request, *, own_buffers: bool) -> Foreign:
    """Files end to end, with the values that each has from its folders.

    With `own_buffers`, each column of a batch has memory of its own, which a writer may keep.
    """
    files, spec, columns = request.files, request.spec, request.columns
    partitions = folders.partitions(files, request.named)
    schemas: list[tuple[Location, Any]] = []
    notes: dict[bytes | None, tuple[Location, Any]] = {}
    counts = []
    for file in files:
        with opened(opener, file, columns) as found:
            schema = arrow_batches.with_pandas_index(found.schema, (), found.rows)[0]
            schema = from_features.translated(schema, (), spec)[0]
            counts.append(found.rows)
        if not schemas:
            noted = schema.metadata
        notes.setdefault((schema.metadata or {}).get(features.KEY.encode()), (file, schema))
        schema = schema.remove_metadata()
        if not schemas or not schema.equals(schemas[-1][1], check_metadata=True):
            schemas.append((file, schema))
    stored = {name for _, schema in schemas for name in schema.names}
    keys = dict.fromkeys(key for values in partitions for key in values if key not in stored)
    if keys:
        added = [(key, pa.array([values.get(key) for values in partitions]).type) for key in keys]
        schemas.append((files[0].parent, pa.schema(added)))
    picks, spec = _picks([schema for _, schema in schemas], spec, columns)
    schema = pa.schema(_unified(schemas, picks), noted)
    _check_noted_classes(list(notes.values()), schema)

    # As bytes, because pyarrow cannot unpickle every extension type.
    message = schema.serialize().to_pybytes()
    read = partial(_batches, opener, own_buffers, replace(request, files=[]), picks, message)
    pairs = list(zip(files, partitions, strict=True))

    def parts() -> list[Part]:
        return [Part(pair[0], partial(read, [pair])) for pair in pairs]

    count = None if None in counts else sum(filter(None, counts))
    kind = title if len(files) == 1 else f"{title}, {len(files):,} files"
    return Foreign(
        kind, partial(read, pairs), spec, _metadata(schema), count, parts, picks_columns=True
    )


def _batches(
    opener: Opener,
    own_buffers: bool,
    request: Request,
    picks: dict[str, Any],
    message: bytes,
    files: list[tuple[Location, dict[str, Any]]],
) -> Iterator[Any]:
    schema = pa.ipc.read_schema(pa.py_buffer(message))

    def stream() -> Iterator[Any]:
        for file, values in files:
            with opened(opener, file, request.columns) as found:
                # With no column at all, a batch would not know its length.
                fields = [f for f in found.schema if f.name in picks] or list(found.schema)[:1]
                read = pa.schema(fields, found.schema.metadata)
                own, batches = arrow_batches.with_pandas_index(
                    read, found.batches(read.names), found.rows
                )
                embed = partial(embedded, file, request.named)
                own, batches = from_features.translated(own, batches, request.spec, embed)
                try:
                    yield from _conformed(own, batches, schema, values)
                except SpecError as error:
                    raise SpecError(f"{file}: {error}") from None

    found = arrow_batches.resized(schema, stream())
    return map(arrow_batches.Owned, found) if own_buffers else found


def _metadata(schema: pa.Schema) -> dict[str, Any]:
    """What a schema's writers noted in text. pandas's note is about types that are gone."""
    found: dict[str, Any] = {}
    for key, value in (schema.metadata or {}).items():
        if key not in (arrow_types.MARK, b"pandas", b"ARROW:schema"):
            with suppress(ValueError):
                name, text = key.decode(), value.decode()
                found[name] = json.loads(text, parse_constant=str) if name == features.KEY else text
    if isinstance(note := found.get(features.KEY), dict) and note.get(to_features.EXPORTED):
        del found[features.KEY]
    return found | dict(arrow_types.mark_of(schema).get("metadata", {}))


def _check_noted_classes(schemas: list[tuple[Location, Any]], whole: pa.Schema) -> None:
    def columns(fields: Iterable[Any]) -> dict[str, Any]:
        return {
            field.name: columns(field.type)
            if types.is_struct(field.type)
            else arrow_types.mark_of(field).get("column", UNTYPED)
            for field in fields
        }

    (first, noted), *others = [(file, _metadata(schema)) for file, schema in schemas]
    for file, metadata in others:
        try:
            features.check_noted_classes(noted, metadata, columns(whole))
        except SpecError as error:
            raise SpecError(f"{first} and {file}: {error}") from None


def _outline(fields: Iterable[Any]) -> dict[str, Any]:
    """Fields as a nest, with True at each leaf."""
    within: dict[str, list[Any]] = {}
    for field in fields:  # each file has its own, and its structs may lack some of the others'
        within.setdefault(field.name, []).extend(field.type if types.is_struct(field.type) else ())
    return {name: _outline(children) or True for name, children in within.items()}


def _picks(
    schemas: list[Any], spec: Spec | None, columns: list[Any] | None
) -> tuple[dict[str, Any], Any]:
    """The fields to read, as a nest with True for each that is read whole; and their spec."""
    every = _outline(field for schema in schemas for field in schema)
    if not every:
        raise SpecError("the source has no columns")
    if columns is not None and spec is not None:
        spec = nest.select(spec, nest.names_under(spec, columns))
    elif isinstance(spec, dict):
        columns = list(spec)
    if columns is None:
        return dict.fromkeys(every, True), spec
    return nest.select(every, nest.names_under(every, columns)), spec


def _picked(fields: Iterable[Any], picks: dict[str, Any]) -> list[Any]:
    kept = [field for field in fields if field.name in picks]
    arrow_types.refuse_duplicates([field.name for field in kept])
    return [
        field
        if picks[field.name] is True or not types.is_struct(field.type)
        else field.with_type(pa.struct(_picked(field.type, picks[field.name])))
        for field in kept
    ]


def _unified(schemas: list[tuple[Location, Any]], picks: dict[str, Any]) -> list[Any]:
    """Fields that hold the values of every file."""
    fields: dict[str, tuple[Location, Any]] = {}
    for file, schema in schemas:
        for field in _picked(schema, picks):
            origin, known = fields.setdefault(field.name, (file, field))
            if (wider := _wider(known, field)) is None:
                raise SpecError(
                    f"column {field.name!r} is {_in_words(known)} in {origin}, but "
                    f"{_in_words(field)} in {file}; {arrow_types.LEAVE_OUT}"
                )
            if wider is not known:
                fields[field.name] = (file, wider)
    return [field for _, field in fields.values()]


def _in_words(field: pa.Field) -> str:
    if types.is_struct(field.type):
        return f"struct<{', '.join(f'{f.name}: {_in_words(f)}' for f in field.type)}>"
    marked = arrow_types.mark_of(field).get("column")
    return str(marked if marked and marked.bare is not marked else field.type)


def _classes(field: pa.Field) -> labels.Classes:
    return getattr(arrow_types.mark_of(field).get("column"), "classes", None) or ()


def _wider(first: Any, second: Any) -> Any:
    """A field for the values of both, or None. Integers never become floats, nor text bytes."""
    if types.is_null(first.type):
        return second
    if types.is_null(second.type):
        return first
    if _claims(first) != _claims(second):
        return None
    if first.equals(second, check_metadata=True):
        return first
    if (mine := _classes(first)) != (theirs := _classes(second)) or mine:
        if not (mine and theirs and labels.agree(mine, theirs)):
            return None
        alike = arrow_types.alike(first.type, second.type)
        return (first if len(mine) >= len(theirs) else second) if alike else None
    if second.nullable and arrow_types.mark_of(first) != arrow_types.mark_of(second):
        marked = arrow_types.mark_of(first).get("column")
        if marked and arrow_types.nat_is_null(marked):  # or the second's None would become NaT
            first = first.remove_metadata()
    if first.type == second.type and not types.is_struct(first.type):
        return first
    if types.is_struct(first.type) and types.is_struct(second.type):
        children = {child.name: child for child in first.type}
        for child in second.type:
            children[child.name] = _wider(children.get(child.name, child), child)
        if any(child is None for child in children.values()):
            return None
        return first.with_type(pa.struct([c.with_nullable(True) for c in children.values()]))
    one, other = (arrow_types.plain_type(field.type) for field in (first, second))
    if arrow_types.is_list(one) and arrow_types.is_list(other):
        item = _wider(one.value_field, other.value_field)
        return None if item is None else first.with_type(pa.large_list(item.type))
    if arrow_types.alike(one, other) or any(is_a(one) and is_a(other) for is_a in _FAMILIES):
        with suppress(pa.ArrowException):
            pair = [pa.schema({"": one}), pa.schema({"": other})]
            return first.with_type(pa.unify_schemas(pair, promote_options="permissive").types[0])
    return None


def _claims(field: pa.Field) -> tuple[Any, ...]:
    """What the values mean beyond their type, so that float8 of two kinds is never mixed."""
    marked = arrow_types.mark_of(field).get("column")
    dtype = marked.dtype if marked and marked.kind != "arrow" else None
    evident = dtype is None or arrow_types.dtype_of(arrow_types.item_type(dtype)) == dtype
    return arrow_types.extension_of(field), None if evident else dtype


def _conformed(
    own: Any, batches: Iterable[Any], schema: pa.Schema, constants: dict[str, Any]
) -> Iterator[Any]:
    """Batches with the fields of `schema`. One that they lack is a constant, or else null."""
    if own.equals(schema, check_metadata=True):
        yield from batches
        return
    places = {name: at for at, name in enumerate(own.names)}
    for batch in arrow_batches.resized(own, batches):
        arrays = [
            _as_field(batch.column(places[field.name]), field)
            if field.name in places
            else pa.repeat(pa.scalar(constants[field.name]), len(batch)).cast(field.type)
            if constants.get(field.name) is not None
            else pa.nulls(len(batch), field.type)
            for field in schema
        ]
        yield pa.RecordBatch.from_arrays(arrays, schema=schema)


def _as_field(array: pa.Array, field: pa.Field) -> Any:
    type = field.type
    if array.type == type:
        return array
    if types.is_null(array.type):
        return pa.nulls(len(array), type)
    if types.is_struct(type) and types.is_struct(array.type):
        own = dict(zip(array.type.names, array.flatten(), strict=True))
        children = [_as_field(own.get(child.name, pa.nulls(len(array))), child) for child in type]
        mask = array.is_null() if array.null_count else None
        return pa.StructArray.from_arrays(children, fields=list(type), mask=mask)
    try:
        return arrow_arrays.plain(array).cast(type)
    except pa.ArrowException as error:
        raise SpecError(f"column {field.name!r} does not fit {type}: {error}") from None

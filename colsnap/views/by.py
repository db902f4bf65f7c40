"""The option `by`: the columns, or fields inside them, by which elements are compared."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyarrow import compute, types

from colsnap.codecs import arrow_types, json_text, nest
from colsnap.codecs.aliases import ColumnBatch, ColumnNames, Key
from colsnap.codecs.arrow import flat_rows
from colsnap.codecs.column import Column
from colsnap.engine.read.source import Source
from colsnap.errors import UsageError


@dataclass(frozen=True)
class Field:
    """A column, or what lies at `path` inside its Arrow structs or its JSON."""

    column_name: str
    column: Column
    path: tuple[str, ...] = ()

    def __str__(self) -> str:
        return repr("/".join([self.column_name, *self.path]))

    def values(self, batch: ColumnBatch) -> Any:
        """Its Python values in a batch of the column."""
        for key in self.path:
            try:
                batch = [None if row is None else row[key] for row in batch]
            except (KeyError, TypeError):
                raise UsageError(f"an element has no {self}") from None
        return batch

    def array(self, whole: pa.Array) -> pa.Array:
        """Its values in an array of the column, without an extension type. JSON has one text."""
        array = getattr(whole, "storage", whole)
        if self.column.is_json:
            texts = [text or b"null" for text in array.cast(pa.large_binary()).to_pylist()]
            return self.json_array(self.values(json_text.decode_all(texts)))
        if self.path:
            array = compute.struct_field(array, list(self.path))
        return getattr(array, "storage", array)

    @staticmethod
    def json_array(values: Iterable[Any]) -> pa.Array:
        """JSON values, whatever their spaces and their order of keys were."""
        return pa.array(list(map(json_text.canonical, values)), pa.large_binary())


class By:
    """The fields that a user's names stand for. None stands for every column.

    Attributes:
        groups: the fields of each name, since a name may stand for all that is under it.
        source: the same elements with only the columns that the fields are in.
    """

    def __init__(self, source: Source, by: ColumnNames | None) -> None:
        if by is None:
            self.groups = [[Field(*named) for named in source.columns.items()]]
        else:
            resolve = nest.resolver(source.spec)
            self.groups = [_fields(source, key, resolve) for key in nest.listed(by)]
        self.fields = [field for group in self.groups for field in group]
        if not self.fields:
            raise UsageError("by is empty; name at least one column")
        used = {field.column_name for field in self.fields}
        self._names = [name for name in source.columns if name in used]
        self.source = source.only(used)
        self.schema = arrow_types.schema_of(self.source.spec, {})
        self._spec = source.spec

    def values(self, rows: range) -> tuple[Any, ...]:
        """For each name, a batch of some elements with only the fields of that name."""
        batches = dict(zip(self._names, self.source.read(rows, False), strict=True))
        found = []
        for group in self.groups:
            own = {field.column_name: field.values(batches[field.column_name]) for field in group}
            found.append(nest.unflatten(nest.select(self._spec, own), own.values()))
        return tuple(found)

    def arrays(self, batch: pa.RecordBatch) -> list[pa.Array]:
        """Each field of a record batch of `source`."""
        spec = self.source.spec
        leaves = _leaves((spec,) if isinstance(spec, Column) else spec, batch.columns)
        whole = dict(zip(self._names, leaves, strict=True))
        return [field.array(whole[field.column_name]) for field in self.fields]

    def blank(self) -> list[pa.Array]:
        """`arrays` for no element, which shows their types."""
        nothing = [pa.nulls(0, field.type) for field in self.schema]
        return self.arrays(pa.RecordBatch.from_arrays(nothing, schema=self.schema))


def comparable(array: pa.Array) -> pa.Array:
    """An array of a type that pyarrow can hash, with rows that are equal where they were."""
    type = array.type
    plain = types.is_primitive(type) and not (types.is_float16(type) or types.is_interval(type))
    is_known = plain or flat_rows.is_string(type) or types.is_decimal128(type)
    return array if is_known else flat_rows.as_bytes([array])


def _leaves(branch: Any, arrays: list[pa.Array]) -> Iterator[pa.Array]:
    for node, array in zip((nest.children(branch) or {}).values(), arrays, strict=True):
        if isinstance(node, Column):
            yield array
        elif node:
            yield from _leaves(node, array.flatten())


def _fields(source: Source, key: Key, resolve: Callable[[Key], list[str]]) -> list[Field]:
    try:
        return [Field(name, source.columns[name]) for name in resolve(key)]
    except UsageError:
        wanted = nest.name_of(key) if isinstance(key, tuple) else str(key)
        for name, column in source.columns.items():
            if wanted.startswith(f"{name}/"):
                path = tuple(wanted[len(name) + 1 :].split("/"))
                if column.is_json or _has(column.dtype, path):
                    return [Field(name, column, path)]
        raise


def _has(type: Any, path: tuple[str, ...]) -> bool:
    if not path:
        return True
    found = isinstance(type, pa.StructType) and path[0] in type.names
    return found and _has(type.field(path[0]).type, path[1:])

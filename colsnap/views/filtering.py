"""Which elements pass a test: a pyarrow expression, or a function of a batch."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import acero, compute

from colsnap.codecs import arrow_types, nest
from colsnap.codecs.aliases import Batch, ColumnNames, Key
from colsnap.codecs.column import Column
from colsnap.codecs.tensors import Array
from colsnap.engine.read.source import Source
from colsnap.errors import UsageError
from colsnap.views import arrow, passes

_MAX_BATCH = 1 << 16  # each row may become Python objects many times its stored size


def passing(source: Source, test: object, columns: ColumnNames | None) -> Array:
    """The indices of the elements that pass, in rising order."""
    if isinstance(test, compute.Expression):
        return np.flatnonzero(_by_expression(source, test, columns))
    if callable(test):
        return np.flatnonzero(_by_function(arrow.narrowed(source, columns), test))
    raise UsageError(
        "filter takes a pyarrow expression, such as pc.field('score') > 0.5, or a function of a "
        f"batch; found {test!r:.80}. For a mask or indices, use select"
    )


def _by_function(source: Source, test: Callable[[Batch], Any]) -> Array:
    mask, step = np.empty(source.count, bool), min(source.step(), _MAX_BATCH)
    for start in range(0, source.count, step):
        rows = range(start, min(start + step, source.count))
        mask[rows.start : rows.stop] = _checked(test(source.nest(source.read(rows))), len(rows))
    return mask


def _checked(given: Any, count: int) -> Array:
    is_arrow = isinstance(given, pa.Array | pa.ChunkedArray) and given.type == pa.bool_()
    try:
        flags = passes.as_mask(given) if is_arrow else np.asarray(given)
    except ValueError:  # lists of unequal lengths
        flags = np.asarray(given, object)
    if flags.dtype != bool or flags.shape != (count,):
        raise UsageError(
            f"the function of a filter takes a batch, and must give a bool for each of its "
            f"{count} elements; found {flags.dtype} of shape {flags.shape}: {given!r:.80}"
        )
    return flags


def _by_expression(source: Source, test: compute.Expression, columns: ColumnNames | None) -> Array:
    names = set(source.columns)
    if columns is not None:
        names = nest.names_under(source.spec, nest.listed(columns))
    whole = arrow_types.schema_of(source.spec, {})

    def schema(kept: set[str]) -> pa.Schema:
        if len(kept) == len(source.columns):
            return whole
        return pa.schema(_pruned(source.spec, whole, kept) if kept else [])

    def mask(table: pa.Table) -> Array:
        return passes.as_mask(_evaluate(test, table))

    offered = [name for name in source.columns if name in names]
    with passes.explained(f"the filter {test!s:.200} does not fit {_described(source, offered)}"):
        found = _evaluate(test, pa.Table.from_batches([], schema(names))).type
    if found != pa.bool_():
        raise UsageError(f"a filter must give bools, and {test!s:.200} gives {found}")
    names = _needed(test, source, offered, schema)
    with passes.explained(f"the filter {test!s:.200} failed"):
        if not names:
            return mask(pa.table({"": pa.nulls(source.count)}))
        return passes.by_table(source.only(names), schema(names), mask, bool)


def _described(source: Source, names: list[str]) -> str:
    """Some columns, and how an expression spells those that it treats unlike `find`."""
    hints = [f"the columns {names[:50]}"]
    if any("/" in name for name in names):
        hints.append("where 'a/b' is pc.field('a', 'b')")
    if any(source.columns[name].classes for name in names):
        hints.append("where a label is its number")
    return ", ".join(hints)


def _evaluate(test: compute.Expression, table: pa.Table) -> pa.ChunkedArray:
    steps = [
        acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
        acero.Declaration("project", acero.ProjectNodeOptions([test], ["passes"])),
    ]
    return acero.Declaration.from_sequence(steps).to_table(use_threads=False).column(0)


def _needed(
    test: compute.Expression,
    source: Source,
    offered: list[str],
    schema: Callable[[set[str]], pa.Schema],
) -> set[str]:
    """The columns that an expression uses.

    pyarrow does not list them, but it refuses a schema that lacks one. So columns are left out, by
    halves, for as long as it takes what remains.
    """
    kept, text = set(offered), str(test)
    # Leaving a column out would move the fields that an expression names by their positions.
    if "FieldPath(" in text.replace("field_ref=FieldRef.FieldPath(", ""):
        return kept
    units = [[name] for name in offered]
    if "struct_field(" in text:  # here only inside a struct, so those stay whole
        units = list(map(nest.resolver(source.spec), nest.children(source.spec) or ()))
    waiting = [units]
    while waiting:
        some = waiting.pop()
        rest = kept.difference(*some)
        try:
            _evaluate(test, pa.Table.from_batches([], schema(rest)))
            kept = rest
        except passes.REFUSALS:
            waiting += [some[: len(some) // 2], some[len(some) // 2 :]] if len(some) > 1 else []
    return kept


def _pruned(branch: Any, fields: Any, kept: Container[str], at: tuple[Key, ...] = ()) -> list[Any]:
    """The fields that lead to the `kept` columns. Those of a tuple keep their numbers as names."""
    found = []
    for (key, node), field in zip((nest.children(branch) or {}).items(), fields, strict=True):
        if isinstance(node, Column):
            found += [field] if nest.name_of((*at, key)) in kept else []
        elif node and (inner := _pruned(node, field.type, kept, (*at, key))):
            found.append(field.with_type(pa.struct(inner)))
    return found

"""A user's batch of new values for some of a dataset's columns, as chunks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from colsnap.codecs import nest
from colsnap.codecs.aliases import Batch, Key, Spec
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.forms import fit
from colsnap.engine.write.intake import as_rows, speaks_arrow
from colsnap.errors import SpecError, UsageError


def chunks_of(spec: Spec, batch: Batch, count: int) -> dict[str, Chunk]:
    """The columns that a batch of `count` rows has, by name.

    A correction must fit its column as it is, unless no value has given that a type yet.
    """
    columns, chunks = nest.flatten(spec), {}
    for name, leaf in _leaves(spec, batch, ()):
        if name in chunks:
            raise SpecError(f"the batch has column {name!r} twice")
        enforced = (column := columns[name]).dtype is not None
        if len(rows := as_rows(name, leaf, column, enforced)) != count:
            raise SpecError(
                f"column {name!r} of the batch has {len(rows)} rows for {count} indices"
            )
        try:
            chunks[name] = fit.fit(name, rows, column, 0, enforced)
        except SpecError as error:
            raise SpecError(f"in the batch, {error}") from None
    if not chunks:
        raise SpecError("the batch has no column")
    return {name: chunks[name] for name in columns if name in chunks}


def _leaves(spec: Spec, given: Any, path: tuple[Key, ...]) -> Iterator[tuple[str, Any]]:
    """Each leaf of a batch, with its column's name. A dict may lack keys, or have names as keys."""
    if (expected := nest.children(spec)) is None:
        yield nest.name_of(path), given
        return
    found = _fields(given) if speaks_arrow(given) else nest.children(given)
    if found is None or (isinstance(given, tuple) and found.keys() != expected.keys()):
        where = f"at {nest.name_of(path)!r}, " if path else ""
        raise SpecError(
            f"{where}expected a dict with rows for any of {list(expected)[:50]}, "
            f"found {given!r:.80}"
        )
    by_text = {str(key): key for key in expected}
    for key, value in found.items():
        head, _, rest = str(key).partition("/")
        if (own := by_text.get(str(key))) is not None:
            yield from _leaves(expected[own], value, (*path, own))
        elif (own := by_text.get(head)) is not None and nest.children(expected[own]) is not None:
            yield from _leaves(expected[own], {rest: value}, (*path, own))
        else:
            raise UsageError(
                f"there is no column {nest.name_of((*path, key))!r}, only {list(expected)[:50]}; "
                "colsnap.add_columns adds one"
            )


def _fields(data: Any) -> dict[Key, Any] | None:
    """The columns of a table, or the fields of an array of structs."""
    import pyarrow as pa

    from colsnap.codecs.arrow.batches import one_array, open_stream

    if hasattr(data, "columns") or hasattr(data, "schema"):
        schema, batches, _ = open_stream(data, None)
        table = pa.Table.from_batches(list(batches), schema)
        # The unnamed index of a pandas frame that was filtered is nobody's column.
        names = [name for name in table.column_names if not name.startswith("__index_level_")]
        return dict(zip(names, table.select(names).columns, strict=True))
    if not pa.types.is_struct((array := one_array(data)).type):
        return None
    return dict(zip(array.type.names, array.flatten(), strict=True))

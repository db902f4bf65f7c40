"""Writes TFRecord files of `Example`, of `SequenceExample`, or of opaque records."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from colsnap.codecs import nest, rows
from colsnap.codecs.chunk import Chunk, offsets_of
from colsnap.codecs.column import Column
from colsnap.codecs.tensors import Array
from colsnap.formats import features, wire
from colsnap.formats.features import TAGS, Key
from colsnap.formats.framing import TFRECORD
from colsnap.formats.target import (
    Target,
    item_offsets,
    part_names,
    refusal,
    refuse_none,
    refuse_oversize,
    row_bytes,
)
from colsnap.formats.wire import Parts, Strings


def target(spec: Any, compression: str | None, shards: int, float32: bool) -> Target:
    """The layout of TFRecord files. With `float32`, wider floats are rounded and not refused."""
    columns, keys = nest.flatten(spec), features.keys_of(spec)
    for key, (name, column) in zip(keys, columns.items(), strict=True):
        _check_column(name, column, key.listed)

    def records(chunks: list[Chunk]) -> Array:
        refuse_none("", chunks[0])
        payload = row_bytes(chunks[0])
        refuse_oversize("", payload.sizes)
        return TFRECORD.build([[payload]], chunks[0].count)

    def examples(chunks: list[Chunk]) -> Array:
        sections: tuple[Parts, Parts] = ([], [])
        total = 12  # for the sections' own tags and lengths
        for name, key, chunk in zip(columns, keys, chunks, strict=True):
            entry = _entry(name, key, chunk, float32)
            sections[key.listed].extend(entry)
            refuse_oversize(name, total := total + wire.size_of(entry))
        context, lists = sections
        payload = wire.field(0x0A, context) + (wire.field(0x12, lists) if lists else [])
        return TFRECORD.build([payload], chunks[0].count)

    opaque = isinstance(spec, Column) and spec.form == "bytes"
    suffix = {None: "", "gzip": ".gz", "zlib": ".zz"}[compression]
    names = part_names(shards, f".tfrecord{suffix}")
    return Target(records if opaque else examples, names, compression)


def _list_type(column: Column) -> str | None:
    """The kind of list that holds the column's values."""
    dtype = "float32" if column.dtype is None else str(column.dtype)
    if column.kind == "arrow" or "complex" in dtype or "time" in dtype or dtype == "variant":
        return None
    return "bytes" if dtype in ("bytes", "str") else "float32" if "float" in dtype else "int64"


def _check_column(name: str, column: Column, listed: bool) -> None:
    if _list_type(column) is None:
        raise refusal(name, f"an Example has no type for {column}")
    if column.dtype is not None and not features.is_flat(column, listed):
        raise refusal(name, f"an Example's flat lists would lose the shape of {column}")


def _entry(name: str, key: Key, chunk: Chunk, float32: bool) -> Parts:
    """Each row as an entry of the map of features. A None has no entry."""
    values, offsets, steps = _flatten(chunk, key.listed)
    kind = str(_list_type(chunk.column))
    if kind == "bytes":
        items = wire.join(wire.field(0x0A, [values]), len(values.offsets) - 1)
        content: Parts = [items.grouped(offsets)]
    else:
        cast, lost = features.exactly(values, np.dtype(kind))
        if lost is not None and kind == "int64":
            raise refusal(name, f"it holds {lost}, and an Example's integers are int64")
        if lost is not None and not float32:
            problem = f"it holds {lost}, and an Example's floats are float32"
            raise refusal(name, f"{problem}; ask for float32 to have them rounded")
        if lost is not None and (np.isinf(cast) != np.isinf(values)).any():
            raise refusal(name, "it holds a number beyond the range of float32")
        packed = wire.varints(cast) if kind == "int64" else None
        raw = packed.grouped(offsets) if packed else Strings(cast.view(np.uint8), offsets * 4)
        content = wire.field(0x0A, [raw])
    body = wire.field(TAGS[kind], content)
    if steps is not None:
        body = [wire.join(wire.field(0x0A, body), len(offsets) - 1).grouped(steps)]
    entry = wire.field(0x0A, [*wire.field(0x0A, [key.name.encode()]), *wire.field(0x12, body)])
    if chunk.valid is None or chunk.valid.all():
        return entry
    kept = wire.join(entry, chunk.count).take(np.flatnonzero(chunk.valid))
    return [kept.grouped(offsets_of(chunk.valid))]


def _flatten(chunk: Chunk, listed: bool) -> tuple[Any, Array, Array | None]:
    """All values, each Feature's offset in them, and for a feature list each row's first step."""
    column = chunk.column
    if column.form in ("bytes", "str"):
        return row_bytes(chunk), np.arange(chunk.count + 1), None
    values, offsets = chunk.values, item_offsets(chunk)
    if column.form == "untyped":
        none = np.zeros(1 if listed else chunk.count + 1, np.int64)
        return np.empty(0, np.float32), none, offsets if listed else None
    if column.form == "blob":
        found = rows.decode(chunk)
        arrays = [
            r.values if column.kind == "ragged" else r.ravel() for r in found if r is not None
        ]
        values = np.concatenate(arrays) if arrays else np.empty(0, np.int64)
        if _list_type(column) == "bytes":
            values = Strings.of([s.encode() if isinstance(s, str) else s for s in values.tolist()])
        if column.kind == "ragged":
            sizes = [np.diff(row.row_splits) for row in found if row is not None]
            steps = offsets_of([0 if row is None else len(row) for row in found])
            return values, offsets_of(np.concatenate([np.empty(0, np.int64), *sizes])), steps
        offsets = offsets_of([0 if row is None else row.size for row in found])
    if not listed:
        return values, offsets, None
    width = math.prod(column.dims[1:])
    return values, np.arange(0, offsets[-1] + 1, width), offsets // width

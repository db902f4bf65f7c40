"""Writes TFRecord files of `Example`, of `SequenceExample`, or of opaque records."""

from __future__ import annotations

import math

import numpy as np

from colsnap.codecs.chunk import Chunk, offsets_of
from colsnap.codecs.column import NOT_NUMBERS, Column
from colsnap.codecs.protobuf import arrays, wire
from colsnap.codecs.protobuf.wire import Parts, Strings
from colsnap.codecs.tensors import Array
from colsnap.engine.read.source import Source
from colsnap.formats.base.target import (
    Settings,
    Target,
    encoded,
    part_names,
    records_of,
    refusal,
    refuse_oversize,
)
from colsnap.formats.tensorflow import features
from colsnap.formats.tensorflow.features import TAGS, Key
from colsnap.formats.tensorflow.framing import TFRECORD


def target(source: Source, settings: Settings) -> Target:
    """The layout of TFRecord files. With `float32`, wider floats are rounded and not refused."""
    spec, columns, keys = source.spec, source.columns, features.keys_of(source.spec)
    for key, (name, column) in zip(keys, columns.items(), strict=True):
        _check_column(name, column.bare, key.listed)

    def records(chunks: list[Chunk]) -> Array:
        payload = records_of("", chunks[0])
        return TFRECORD.build([[payload]], chunks[0].count)

    def examples(chunks: list[Chunk]) -> Array:
        sections: tuple[Parts, Parts] = ([], [])
        total = 12  # for the sections' own tags and lengths
        for name, key, chunk in zip(columns, keys, chunks, strict=True):
            entry = _entry(name, key, chunk.bare(), settings.float32)
            sections[key.listed].extend(entry)
            refuse_oversize(name, total := total + wire.size_of(entry))
        context, lists = sections
        payload = wire.field(0x0A, context) + (wire.field(0x12, lists) if lists else [])
        return TFRECORD.build([payload], chunks[0].count)

    opaque = isinstance(spec, Column) and spec.stored_as == "bytes"
    suffix = {None: "", "gzip": ".gz", "zlib": ".zz"}[settings.compression]
    names = part_names(settings.shards, f".tfrecord{suffix}")
    return Target(encoded(source, records if opaque else examples, settings.compression), names)


def _list_type(column: Column) -> str | None:
    """The kind of list that holds the column's values."""
    dtype = "float32" if column.dtype is None else str(column.dtype)
    if column.kind == "arrow" or "complex" in dtype or "time" in dtype or dtype == "variant":
        return None
    strings = NOT_NUMBERS.get(dtype) in ("bytes", "str")
    return "bytes" if strings else "float32" if "float" in dtype else "int64"


def _check_column(name: str, column: Column, listed: bool) -> None:
    if _list_type(column) is None:
        raise refusal(name, f"an Example has no type for {column}")
    if column.dtype is not None and not features.is_flat(column, listed):
        raise refusal(name, f"an Example's flat lists would lose the shape of {column}")


def _entry(name: str, key: Key, chunk: Chunk, float32: bool) -> Parts:
    """Each row as an entry of the map of features. A None has no entry."""
    if chunk.valid is not None and not chunk.valid.any():
        return []
    *splits, (_, _, values, offsets) = arrays.of_chunk(chunk)
    count, steps = len(offsets) - 1, None
    if splits:
        lengths, steps = arrays.lengths_of(*splits)
        offsets = offsets_of(lengths)
    elif key.listed:
        width = math.prod(chunk.column.dims[1:])
        offsets, steps = np.arange(0, offsets[-1] + 1, width), offsets // width
    kind = str(_list_type(chunk.column))
    if kind != "bytes":
        content = wire.field(0x0A, [_packed(name, values, offsets, kind, float32)])
    elif (np.diff(offsets) == 1).all():  # saves a copy of what may be images
        content = wire.field(0x0A, [values])
    else:
        content = [wire.repeated(0x0A, [values], offsets)]
    body = wire.field(TAGS[kind], content)
    if steps is not None:
        body = [wire.repeated(0x0A, body, steps)]
    entry = wire.field(0x0A, [*wire.field(0x0A, [key.name.encode()]), *wire.field(0x12, body)])
    if chunk.valid is None or count == chunk.count:
        return entry
    return [wire.join(entry, count).grouped(offsets_of(chunk.valid))]


def _packed(name: str, values: Array, offsets: Array, kind: str, float32: bool) -> Strings:
    """Runs of numbers as the contents of lists of this kind."""
    cast, lost = arrays.exactly(values, np.dtype(kind))
    if kind == "int64":
        if lost is not None:
            raise refusal(name, f"it holds {lost}, and an Example's integers are int64")
        return wire.varints(cast).grouped(offsets)
    if lost is not None and not float32:
        problem = f"it holds {lost}, and an Example's floats are float32"
        raise refusal(name, f"{problem}; ask for float32 to have them rounded")
    if lost is not None and (np.isinf(cast) != np.isinf(values)).any():
        raise refusal(name, "it holds a number beyond the range of float32")
    return Strings(cast.view(np.uint8), offsets * 4)

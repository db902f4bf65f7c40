"""Writes snapshots that `tf.data.Dataset.load` reads."""

from __future__ import annotations

import re

import numpy as np
from cramjam import snappy

from colsnap.codecs import nest
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import NONE, Column
from colsnap.codecs.protobuf import wire
from colsnap.codecs.protobuf.wire import Parts, Strings
from colsnap.codecs.tensors import Array
from colsnap.engine.read.source import Source
from colsnap.errors import SpecError, UsageError
from colsnap.formats.base.target import (
    Settings,
    Target,
    encoded,
    refusal,
    refuse_none,
    refuse_oversize,
)
from colsnap.formats.tensorflow import tf_spec, tf_tensors
from colsnap.formats.tensorflow.framing import FRAMES, TFRECORD
from colsnap.formats.tensorflow.snapshot_layout import METADATA, SPEC
from colsnap.formats.tensorflow.tf_messages import CODES, STRING, VARIANT, messages
from colsnap.formats.tensorflow.tf_tensors import Encoded

_RUN = "0"
# TensorFlow has no kernel that unpacks ragged or sparse tensors of these.
_DENSE_ONLY = ("float8", "float4", "int4", "uint4", "int2", "uint2")


def target(source: Source, settings: Settings) -> Target:
    """The layout of a snapshot."""
    if special := re.search(r"[*?\[\\]", settings.place.path):
        raise UsageError(
            f"TensorFlow takes the {special[0]!r} in {settings.place} as a pattern, and would load "
            "no elements; export to another path"
        )
    version, compression = int(settings.format.removeprefix("tf-v")), settings.compression
    spec = nest.map_leaves(lambda column: column.bare, source.spec)
    columns = list(nest.flatten(spec).items())
    for name, column in columns:
        _check_column(name, column)
    order = tf_spec.component_order(spec)
    if not order:
        raise SpecError("a snapshot needs at least one column that is not None")
    names = [columns[place][0] for place in order]
    packed = version == 1 and compression == "snappy"

    def encode(chunks: list[Chunk]) -> Array:
        count = chunks[0].count
        tensors = [_tensors(name, chunks[place]) for name, place in zip(names, order, strict=True)]
        protos = [component.protos() for component in tensors]
        total = 0
        for name, parts in zip(names, protos, strict=True):
            total = wire.size_of(parts) + (0 if version == 2 else total + 6)
            refuse_oversize(name, total)
        if packed:
            return FRAMES.build(_packed(names, tensors, count), count)
        if version == 2:
            return TFRECORD.build(protos, count)
        return FRAMES.build([[p for parts in protos for p in wire.field(0x0A, parts)]], count)

    metadata = messages.Metadata(
        run_id=_RUN,
        version=version,
        dtype=[_code(columns[place][1]) for place in order],
        num_elements=source.count,
        finalized=True,
    )
    return Target(
        encoded(source, encode, None if packed else compression),
        [f"{_RUN}/{index:08}.shard/00000000.snapshot" for index in range(settings.shards)],
        in_turns=True,  # as TensorFlow reads them
        extras={METADATA: metadata.SerializeToString(), SPEC: tf_spec.encode(spec)},
    )


def _check_column(name: str, column: Column) -> None:
    if column != NONE and (
        column.kind == "arrow"
        or column.dtype not in CODES
        or (column.kind != "dense" and column.dtype.startswith(_DENSE_ONLY))
    ):
        raise refusal(name, f"TensorFlow's snapshots have no type for {column}")


def _code(column: Column) -> int:
    return CODES[column.dtype] if column.kind == "dense" else VARIANT


def _packed(names: list[str], tensors: list[Encoded], count: int) -> list[Parts]:
    """Version 1's Snappy form: a frame of shapes and sizes, and a frame of all the bytes."""
    head: Parts = []
    body: Parts = []
    for name, component in zip(names, tensors, strict=True):
        content = component.protos() if component.code in (STRING, VARIANT) else component.content
        sizes = wire.size_of(content)
        if not np.all(sizes):
            raise refusal(
                name,
                "it holds an array with no items, which crashes TensorFlow in version 1 with "
                "snappy; use tf-v2 or another compression",
            )
        entry: Parts = [*wire.field(0x12, component.shapes), *wire.number_parts(sizes, b"\x18")]
        head += wire.field(0x0A, entry)
        body += content
    blocks = map(snappy.compress_raw, wire.join(body, count).spans().views())
    return [head, [Strings.of(list(map(bytes, blocks)))]]


def _tensors(name: str, chunk: Chunk) -> Encoded:
    refuse_none(name, chunk)
    try:
        return tf_tensors.encode(chunk.bare())
    except ValueError as error:
        raise refusal(name, str(error)) from None

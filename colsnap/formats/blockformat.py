"""twml's BlockFormat: blocks of opaque records, each block behind a marker and a size."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from google.protobuf.unknown_fields import UnknownFieldSet

from colsnap.codecs import nest
from colsnap.codecs.aliases import Spec
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import Column
from colsnap.codecs.protobuf import arrays, proto, wire
from colsnap.codecs.protobuf.wire import IrregularError, Spans, Strings
from colsnap.codecs.tensors import Array
from colsnap.engine.read.source import Source
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, FormatError, SpecError
from colsnap.formats.base import streams
from colsnap.formats.base.foreign import Foreign, Request, each_file, opaque_spec
from colsnap.formats.base.streams import BATCH_BYTES
from colsnap.formats.base.target import (
    Settings,
    Target,
    encoded,
    part_names,
    records_of,
    refuse_oversize,
)

MARKER = bytes.fromhex("29d8d50658cd4c29b2bc57992171bdff")
_MARKERS = re.compile(re.escape(MARKER))
_HEAD = len(MARKER) + 4
_BODY_START = b"\x08\x01\x12"  # version 1, and then the class name
_RECORDS_PER_BLOCK = 100

_Block = proto.declare(Block="1 int64 version, 2 bytes class_name, 3 bytes[] records").Block


def _open(file: Location) -> streams.Stream:
    head = file.read(0, len(MARKER))
    gzipped = head.startswith(streams.GZIP_MAGIC)
    return streams.open_compressed(file, head) if gzipped else streams.Stream(file)


def recognises(file: Location, head: bytes) -> bool:
    """Whether a block starts near the start of the file."""
    return MARKER in bytes(_open(file).read(64 << 10))


def read(request: Request) -> Foreign:
    """BlockFormat files as one column of bytes."""
    files, spec = request.files, opaque_spec(request.spec)
    name = next((name for file in files for name, _ in _contents(file)), "")
    batches, metadata = partial(_batches, files, spec), {"class_name": name} if name else {}
    parts = each_file(_batches, files, spec)
    return Foreign("twml BlockFormat", batches, spec, metadata, parts=parts)


def _batches(files: Sequence[Location], spec: Spec) -> Iterator[Any]:
    for file in files:
        for _, records in _contents(file):
            if len(records):
                yield nest.unflatten(spec, [arrays.of_bytes(Column("bytes"), records.copy())])


def _contents(file: Location) -> Iterator[tuple[str, Spans]]:
    """The records of a few megabytes of blocks at a time, with the first block's class name."""
    stream, data, offset, missing = _open(file), np.empty(0, np.uint8), 0, 0
    while True:
        size = missing if missing > BATCH_BYTES else missing + BATCH_BYTES
        wanted, data = len(data) + size, stream.read(size, after=data)
        bodies, done, missing = _scan(stream, data, offset, ended := len(data) < wanted)
        if len(bodies):
            try:
                found = _records(bodies)
            except IrregularError:
                places = (stream.place(offset + start - _HEAD) for start in bodies.starts.tolist())
                found = _records(Strings.of(list(map(_rewritten, bodies.tolist(), places))).spans())
            yield found
        if ended:
            return
        data, offset = data[done:], offset + done


def _scan(stream: streams.Stream, data: Array, offset: int, ended: bool) -> tuple[Spans, int, int]:
    """The bodies of the whole blocks, where the rest starts, and what the next block lacks."""
    view, at, missing, edges = data.data, 0, 0, list[int]()
    last = len(data) if ended else len(data) - 2 * _HEAD + 1  # a block may start across the end
    while at < last and not missing:
        if view[at : at + len(MARKER)] != MARKER:
            # twml skips whatever lies between blocks, but that must not hide a damaged block.
            found = _MARKERS.search(view, at)
            gap = found.start() if found else len(data) - (0 if ended else len(MARKER) - 1)
            if (lost := _lost_block(bytes(view[at : gap + 2 * _HEAD]), gap - at)) >= 0:
                place = stream.place(offset + at + lost)
                raise CorruptError(f"{place}: a block is damaged or cut short")
            at = gap if found else last
            continue
        size = int.from_bytes(view[at + len(MARKER) : at + _HEAD], "little")
        if (stop := at + _HEAD + size) <= len(data):
            edges += (at + _HEAD, stop) if size else ()
            at = stop
        elif ended or size > wire.MAX_MESSAGE or offset + stop > stream.most():
            raise CorruptError(
                f"{stream.place(offset + at)}: a block of {size} bytes runs past the end of the "
                "file, which is cut short or damaged"
            )
        else:
            missing = stop - len(data)
    starts, stops = np.array(edges, np.int64).reshape(-1, 2).T
    return Spans(data, starts, stops), at, missing


def _records(bodies: Spans) -> tuple[str, Spans]:
    versions, names, rest = bodies.leading(0x08, 0x12)
    wire.require((versions == 1).all())
    return names[:1].tolist()[0].decode(errors="replace"), rest.repeated(0x1A)[0]


def _lost_block(buffer: bytes, skipped: int) -> int:
    """Where the bytes about to be skipped show the remains of a block, or -1."""
    for half, before in ((MARKER[:8], 0), (MARKER[8:], 8)):
        if (at := buffer.find(half, 0, skipped + len(half) - 1)) >= 0 and at + 2 * before < skipped:
            return max(at - before, 0)
    cut = MARKER.startswith(buffer)
    return 0 if cut or buffer.startswith(_BODY_START, _HEAD, skipped) else -1


def _rewritten(body: bytes, place: str) -> bytes:
    """A block in the usual layout. Raises if it is damaged, or of another version."""
    try:
        block = proto.parse(_Block, body)
    except ValueError as error:
        raise CorruptError(f"{place}: {error}") from None
    if len(UnknownFieldSet(block)):
        raise CorruptError(f"{place}: a block has a field that is not of the format")
    if block.version != 1:
        raise FormatError(f"{place}: a block is of version {block.version}; only 1 is read")
    return bytes(block.SerializeToString())


def target(source: Source, settings: Settings) -> Target:
    """The layout of BlockFormat files of one column of bytes."""
    columns = source.columns
    if len(columns) != 1 or any(c.stored_as not in ("bytes", "str") for c in columns.values()):
        found = ", ".join(f"{name!r} ({column})" for name, column in list(columns.items())[:8])
        raise SpecError(f"BlockFormat holds one column of bytes, found {found}")
    (name,) = columns
    class_name = str(source.metadata.get("class_name", "record")).encode()
    preamble = _BODY_START + wire.varint(len(class_name)) + class_name

    def encode(chunks: list[Chunk]) -> Any:
        (chunk,) = chunks
        cuts = np.append(np.arange(0, chunk.count, _RECORDS_PER_BLOCK), chunk.count)
        bodies: wire.Parts = [preamble, wire.repeated(0x1A, [records_of(name, chunk)], cuts)]
        sizes = wire.size_of(bodies)
        refuse_oversize(name, sizes)
        heads = Strings(sizes.astype("<u4").view(np.uint8), np.arange(len(cuts)) * 4)
        return wire.join([MARKER, heads, *bodies], len(sizes)).values

    names = part_names(settings.shards, ".gz" if settings.compression else "")
    return Target(encoded(source, encode, settings.compression), names)

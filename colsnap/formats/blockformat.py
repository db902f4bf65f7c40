"""twml's BlockFormat: blocks of opaque records, each block behind a marker and a size."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from google.protobuf.unknown_fields import UnknownFieldSet

from colsnap.codecs import nest, proto, wire
from colsnap.codecs.chunk import Chunk
from colsnap.engine.source import Source
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, FormatError, SpecError
from colsnap.formats import streams
from colsnap.formats.foreign import Foreign, each_file, opaque_spec
from colsnap.formats.framing import BATCH_BYTES
from colsnap.formats.target import Target, part_names, records_of, refuse_oversize, writer
from colsnap.formats.tf_messages import parse

MARKER = bytes.fromhex("29d8d50658cd4c29b2bc57992171bdff")
_HEAD = len(MARKER) + 4
_BODY_START = b"\x08\x01\x12"  # version 1, and then the class name
_RECORDS_PER_BLOCK = 100

_Block = proto.declare(Block="1 int64 version, 2 bytes class_name, 3 bytes[] records").Block


def _open(file: Location) -> streams.Stream:
    head = file.read(0, len(MARKER))
    gzipped = head.startswith(streams.GZIP_MAGIC)
    return streams.open_compressed(file, head) if gzipped else streams.Stream(file)


def recognises(file: Location) -> bool:
    """Whether a block starts near the start of the file."""
    return MARKER in bytes(_open(file).read(64 << 10))


def open_blocks(files: Sequence[Location], spec: Any) -> Foreign:
    """BlockFormat files as one column of bytes."""
    spec = opaque_spec(spec)
    first = next((block for file in files for block in _blocks(file)), _Block())
    name = first.class_name.decode(errors="replace")
    batches, metadata = partial(_batches, files, spec), {"class_name": name} if name else {}
    parts = each_file(_batches, files, spec)
    return Foreign("twml BlockFormat", batches, spec, metadata, parts=parts)


def _batches(files: Sequence[Location], spec: Any) -> Iterator[Any]:
    records, size = list[bytes](), 0
    for file in files:
        for block in _blocks(file):
            records += (more := block.records[:])
            size += sum(map(len, more)) + 50 * len(more)
            if size >= BATCH_BYTES:
                yield nest.unflatten(spec, [records])
                records, size = [], 0
    if records:
        yield nest.unflatten(spec, [records])


def _blocks(file: Location) -> Iterator[Any]:
    stream, buffer, offset = _open(file), bytearray(), 0

    def fill(size: int) -> bool:
        while len(buffer) < size and (data := stream.read(BATCH_BYTES).data):
            buffer.extend(data)
        return len(buffer) >= size

    while fill(1):
        # twml skips whatever lies between blocks, but that must not hide a damaged block.
        more = fill(2 * _HEAD)
        if not buffer.startswith(MARKER):
            skip = buffer.find(MARKER)
            if skip < 0:
                skip = len(buffer) - (2 * _HEAD - 1) if more else len(buffer)
            if (lost := _lost_block(buffer, skip)) >= 0:
                raise CorruptError(
                    f"{stream.place(offset + lost)}: a block is damaged or cut short"
                )
        else:
            size = int.from_bytes(buffer[len(MARKER) : _HEAD], "little")
            skip = _HEAD + size
            if size > wire.MAX_MESSAGE or offset + skip > stream.most() or not fill(skip):
                raise CorruptError(
                    f"{stream.place(offset)}: a block of {size} bytes runs past the end of the "
                    "file, which is cut short or damaged"
                )
            if size:
                yield _parse(bytes(memoryview(buffer)[_HEAD:skip]), stream.place(offset))
        del buffer[:skip]
        offset += skip


def _lost_block(buffer: bytearray, skipped: int) -> int:
    """Where the bytes about to be skipped show the remains of a block, or -1."""
    for half, before in ((MARKER[:8], 0), (MARKER[8:], 8)):
        if (at := buffer.find(half, 0, skipped + len(half) - 1)) >= 0 and at + 2 * before < skipped:
            return max(at - before, 0)
    cut = MARKER.startswith(buffer)
    return 0 if cut or buffer.startswith(_BODY_START, _HEAD, skipped) else -1


def _parse(body: bytes, place: str) -> Any:
    try:
        block = parse(_Block, body)
    except ValueError as error:
        raise CorruptError(f"{place}: {error}") from None
    if len(UnknownFieldSet(block)):
        raise CorruptError(f"{place}: a block has a field that is not of the format")
    if block.version != 1:
        raise FormatError(f"{place}: a block is of version {block.version}; only 1 is read")
    return block


def target(source: Source, compression: str | None, shards: int) -> Target:
    """The layout of BlockFormat files of one column of bytes."""
    columns = source.columns
    if len(columns) != 1 or any(c.form not in ("bytes", "str") for c in columns.values()):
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
        heads = wire.Strings(sizes.astype("<u4").view(np.uint8), np.arange(len(cuts)) * 4)
        return wire.join([MARKER, heads, *bodies], len(sizes)).values

    return Target(
        writer(source, encode, compression), part_names(shards, ".gz" * bool(compression))
    )

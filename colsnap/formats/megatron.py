"""Megatron's indexed datasets: tokens in a `.bin` file, and their index in an `.idx` beside it.

    "MMIDIDX\\0\\0" | version u64 | dtype u8 | sequences u64 | document edges u64
    | tokens in each sequence i32... | its offset in the .bin i64... | document edges i64...

A document is the sequences between two neighbouring edges.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from colsnap.codecs.aliases import Batch
from colsnap.codecs.chunk import Chunk, offsets_of
from colsnap.codecs.column import Column
from colsnap.codecs.protobuf import wire
from colsnap.codecs.tensors import Array
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, FormatError, NotFoundError, SpecError
from colsnap.formats.base.foreign import Foreign, Part, Request
from colsnap.formats.base.streams import BATCH_BYTES

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
# Codes 6 and 7 are floats, of sizes that differ between Megatron's releases.
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_DOCUMENTS = 1 << 16  # whose part of the index is read at a time
_PART_BYTES = 256 << 20


class _Pair(NamedTuple):
    idx: Location
    bin: Location
    dtype: str
    sequences: int
    documents: int

    def numbers(self, section: int, start: int, stop: int) -> Array:
        """Some of the index's lengths (0), offsets (1) or edges (2)."""
        found = np.empty(stop - start, "<i8" if section else "<i4")
        at = _HEADER.size + (0, 4, 12)[section] * self.sequences + start * found.itemsize
        self.idx.read_into([(at, found.view(np.uint8).data)])
        return found


def _beside(file: Location, suffix: str) -> Location:
    return file.parent / f"{file.name.rpartition('.')[0]}.{suffix}"


def recognises(file: Location, head: bytes) -> bool:
    """Whether this is an index, or a `.bin` file with one beside it."""
    if file.name.endswith(".bin") and (idx := _beside(file, "idx")).exists():
        head = idx.read(0, len(_MAGIC))
    return head.startswith(_MAGIC)


def read(request: Request) -> Foreign:
    """Each document's tokens. Either file of a pair stands for both."""
    given = set(request.files)
    pairs = [
        _open(_beside(file, "idx"), _beside(file, "bin"))
        for file in request.files
        if file.name.endswith(".bin") or _beside(file, "bin") not in given
    ]
    if other := next((pair for pair in pairs if pair.dtype != pairs[0].dtype), None):
        found = " but ".join(f"{pair.bin} has {pair.dtype}" for pair in (pairs[0], other))
        raise SpecError(f"the tokens do not make one column: {found}")

    def parts() -> list[Part]:
        found = []
        for pair in pairs:
            step = max(1, pair.documents // (pair.bin.size() // _PART_BYTES + 1) + 1)
            runs = [range(at, at + step) for at in range(0, max(1, pair.documents), step)]
            found += [Part(pair.bin, partial(_batches, [pair], run)) for run in runs]
        return found

    spec = {"tokens": Column(pairs[0].dtype, (None,))} if request.spec is None else request.spec
    count, places = sum(p.documents for p in pairs), [f for p in pairs for f in (p.idx, p.bin)]
    batches = partial(_batches, pairs, range(count))
    return Foreign("Megatron .bin and .idx", batches, spec, count=count, parts=parts, places=places)


def _open(idx: Location, bin: Location) -> _Pair:
    if missing := next((file for file in (idx, bin) if not file.exists()), None):
        raise NotFoundError(f"there is no file {missing}, which Megatron writes beside the other")
    if len(head := idx.read(0, _HEADER.size)) < _HEADER.size or not head.startswith(_MAGIC):
        raise CorruptError(f"{idx} has no header of a Megatron index")
    _, version, code, sequences, edges = _HEADER.unpack(head)
    if version != 1 or code not in _DTYPES:
        raise FormatError(
            f"{idx} is of version {version} with dtype code {code}; only version 1 with integer "
            "tokens is read"
        )
    expected, size = _HEADER.size + 12 * sequences + 8 * edges, idx.size()
    if sequences and size == expected + sequences:
        raise FormatError(f"{idx} is a multimodal index, whose modes would be lost")
    if size != expected or not edges:
        raise CorruptError(
            f"{idx} is damaged or cut short: expected {expected} bytes, found {size}"
        )
    pair = _Pair(idx, bin, _DTYPES[code], sequences, edges - 1)
    if pair.numbers(2, 0, 1)[0] != 0 or pair.numbers(2, edges - 1, edges)[0] != sequences:
        raise CorruptError(f"the documents in {idx} do not cover its {sequences} sequences")
    end = int(_offsets(pair, max(0, sequences - 1), sequences)[-1])
    if end != (size := bin.size()):
        raise CorruptError(f"{bin} has {size} bytes, but its index expects {end}")
    return pair


def _offsets(pair: _Pair, start: int, stop: int) -> Array:
    """Where some sequences start in the `.bin` file, and where the last of them ends."""
    first = max(0, start - 1)  # so that each is checked against the one before
    lengths = pair.numbers(0, first, stop).astype(np.int64) * np.dtype(pair.dtype).itemsize
    stated = pair.numbers(1, first, stop)
    offsets: Array = offsets_of(lengths) + (stated[0] if first else 0)
    if offsets[0] < 0 or (lengths < 0).any() or (stated != offsets[:-1]).any():
        raise CorruptError(f"{pair.idx} is damaged: its offsets and lengths disagree")
    return offsets[start - first :]


def _batches(pairs: Sequence[_Pair], run: range) -> Iterator[Batch]:
    for pair in pairs:
        column, size = Column(pair.dtype, (None,)), np.dtype(pair.dtype).itemsize
        for first in range(run.start, stop := min(run.stop, pair.documents), _DOCUMENTS):
            edges = pair.numbers(2, first, min(first + _DOCUMENTS, stop) + 1)
            if edges[0] < 0 or edges[-1] > pair.sequences or (np.diff(edges) < 0).any():
                raise CorruptError(f"{pair.idx} is damaged: its documents are out of order")
            offsets = _offsets(pair, int(edges[0]), int(edges[-1]))[edges - edges[0]]
            cuts = np.flatnonzero(np.diff(offsets[:-1] // BATCH_BYTES, prepend=-1)).tolist()
            for start, end in pairwise([*cuts, len(offsets) - 1]):
                own = offsets[start : end + 1] - offsets[start]
                data = wire.allocate(int(own[-1]))
                pair.bin.read_into([(int(offsets[start]), data.data)])
                tokens = data.view(pair.dtype)
                yield {"tokens": Chunk(column, end - start, tokens, own // size, owned=True)}

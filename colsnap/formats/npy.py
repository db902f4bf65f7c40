"""Reads .npy files, with an element for each entry of the first axis. Nothing is unpickled."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.aliases import Spec
from colsnap.codecs.tensors import Array
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, FormatError, SpecError
from colsnap.formats.base.foreign import Foreign, Part, Request

_BATCH_BYTES = 16 << 20
_MAX_HEADER = 1 << 20
_SHORT_RUN = 16 << 10  # bytes that are read in about the time that one more request takes


class Header(NamedTuple):
    """What a .npy file says of its array, which lies from `start` on."""

    file: Location
    start: int
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


def read(request: Request) -> Foreign:
    """Arrays end to end. The fields of a structured one make a dict."""
    headers, spec = list(map(_header, request.files)), request.spec
    for header in headers:
        if _family(header) != _family(first := headers[0]):
            found = (f"{h.file} has {h.dtype} of shape {h.shape}" for h in (first, header))
            raise SpecError(f"the arrays do not make one column: {' but '.join(found)}")

    parts = [Part(header.file, partial(_batches, [header], spec)) for header in headers]
    batches, count = partial(_batches, headers, spec), sum(header.shape[0] for header in headers)
    return Foreign("NumPy .npy", batches, spec, count=count, parts=lambda: parts)


def _batches(headers: Sequence[Header], spec: Spec | None) -> Iterator[Any]:
    named = len(nest.flatten(spec)) == 1
    for header in headers:
        for rows in _rows(header):
            yield (
                nest.unflatten(spec, [rows]) if named and not rows.dtype.names else by_field(rows)
            )


def _family(header: Header) -> tuple[Any, ...]:
    dtype = header.dtype
    kind = dtype.names or (dtype.kind if dtype.kind in "SU" else dtype.name)
    return kind, len(header.shape)


def _header(file: Location) -> Header:
    with file.stream() as stream:
        header = read_header(file, stream, file.size())
    if not header.shape:
        raise FormatError(f"{file} holds one value, and has no axis of elements")
    return header


def read_header(file: Location, stream: IO[bytes], size: int) -> Header:
    """The header of the .npy file in a stream of `size` bytes."""
    readers = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}
    try:
        version = np.lib.format.read_magic(stream)
        shape, fortran_order, dtype = readers.get(version[0], readers[2])(stream, _MAX_HEADER)
    except (ValueError, TypeError, SyntaxError, TokenError, RecursionError) as error:
        raise CorruptError(f"{file} has a damaged header: {error}") from None
    start = stream.tell()
    if version[0] not in readers:
        raise FormatError(f"{file} is .npy version {version[0]}; give its fields Latin-1 names")
    if dtype.hasobject:
        raise FormatError(f"{file} holds pickled Python objects, which are never loaded")
    expected = start + math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or size < expected:
        raise CorruptError(f"{file} is cut short: expected {expected} bytes, found {size}")
    if size > expected:
        raise FormatError(f"{file} has {size - expected} bytes after its array; save one a file")
    return Header(file, start, shape, fortran_order, dtype)


def _rows(header: Header) -> Iterator[Array]:
    (count, *dims), size = header.shape, header.dtype.itemsize
    width = math.prod(dims)
    step = _BATCH_BYTES // max(1, width * size) + 1
    # In Fortran's order, each position within an element has a run of its own over all elements.
    runs, row_bytes = (width, size) if header.fortran_order else (1, width * size)
    for first in range(0, max(1, count), step):
        taken = min(step, count - first)
        data = _across(header, runs, count * row_bytes, first * row_bytes, taken * row_bytes)
        order: Any = "F" if header.fortran_order else "C"
        yield np.ndarray((taken, *dims), header.dtype, data, order=order)


def _across(header: Header, runs: int, length: int, start: int, size: int) -> Array:
    """The same `size` bytes from each of the file's runs of this length."""
    file, data = header.file, np.empty((runs, size), np.uint8)
    if length > _SHORT_RUN or runs == 1:
        places = range(header.start + start, header.start + runs * length, length or 1)
        file.read_into([(at, run.data) for at, run in zip(places, data, strict=False)])
        return data
    for first in range(0, runs, step := _BATCH_BYTES // (length + 1) + 1):
        some = data[first : first + step]
        whole = np.frombuffer(
            file.read(header.start + first * length, len(some) * length), np.uint8
        )
        some[:] = whole.reshape(len(some), length)[:, start : start + size]
    return data


def by_field(rows: Array) -> Any:
    """Rows as a leaf of a batch, or as a dict of leaves if they have fields."""
    return {name: by_field(rows[name]) for name in rows.dtype.names} if rows.dtype.names else rows

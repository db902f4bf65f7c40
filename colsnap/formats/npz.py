"""Reads .npz files, with an element for each row of their arrays. Nothing is unpickled."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.aliases import Batch
from colsnap.codecs.column import UNTYPED
from colsnap.codecs.tensors import Array
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, FormatError, SpecError
from colsnap.formats import npy
from colsnap.formats.base.foreign import Foreign, Request, each_file
from colsnap.formats.base.streams import BATCH_BYTES

_SHOWN = 30


@contextmanager
def _opened(file: Location) -> Iterator[zipfile.ZipFile]:
    try:
        with file.doing("read"), file.stream() as stream, zipfile.ZipFile(stream) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise CorruptError(f"{file} is damaged, cut short or encrypted: {error}") from None


def recognises(file: Location, head: bytes) -> bool:
    """Whether this is a zip file of nothing but arrays."""
    if not head.startswith(b"PK\x03\x04"):
        return False
    with _opened(file) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())


def read(request: Request) -> Foreign:
    """Files end to end, each with the same arrays."""
    files, spec, columns = request.files, request.spec, request.columns
    if columns is not None and spec is not None:
        spec = nest.select(spec, nest.names_under(spec, columns))
    names: list[str] = []
    count = 0
    for file in files:
        with _opened(file) as archive:
            every = dict.fromkeys(
                (name.removesuffix(".npy") for name in archive.namelist()), UNTYPED
            )
            wanted = list(spec) if isinstance(spec, dict) else columns or list(every)
            own = list(nest.select(every, nest.names_under(every, wanted)))
            if names and set(own) != set(names):
                raise SpecError(f"{files[0]} has the arrays {names}, but {file} has {own}")
            names = names or own
            count += _length(file, _headers(file, archive, names))
    batches, parts = partial(_batches, files, names), each_file(_batches, files, names)
    return Foreign("NumPy .npz", batches, spec, count=count, parts=parts, picks_columns=True)


def _headers(file: Location, archive: zipfile.ZipFile, names: list[str]) -> dict[str, npy.Header]:
    headers = {}
    for name in names:
        with archive.open(entry := archive.getinfo(f"{name}.npy")) as stream:
            headers[name] = npy.read_header(file / entry.filename, stream, entry.file_size)
    return headers


def _length(file: Location, headers: dict[str, npy.Header]) -> int:
    lengths = {name: header.shape[:1] for name, header in headers.items()}
    if len(distinct := set(lengths.values())) > 1 or () in distinct:
        listed = [f"{name!r} has {n[0] if n else 'no axis'}" for name, n in lengths.items()]
        raise FormatError(
            f"the arrays in {file} must have as many rows each, but {', '.join(listed[:_SHOWN])}; "
            "choose some with columns= (--columns)"
        )
    return distinct.pop()[0]


def _batches(files: Sequence[Location], names: list[str]) -> Iterator[Batch]:
    for file in files:
        with _opened(file) as archive:
            headers = _headers(file, archive, names)
            row_bytes = sum(math.prod(h.shape[1:]) * h.dtype.itemsize for h in headers.values())
            step = 4 * BATCH_BYTES // max(1, row_bytes) + 1
            columns = [_rows(archive, name, header, step) for name, header in headers.items()]
            for arrays in zip(*columns, strict=True):
                yield dict(zip(names, map(npy.by_field, arrays), strict=True))


def _rows(archive: zipfile.ZipFile, name: str, header: npy.Header, step: int) -> Iterator[Array]:
    count, *dims = header.shape
    with archive.open(f"{name}.npy") as stream:
        stream.read(header.start)  # a seek may turn the check of its CRC off
        whole = None
        if header.fortran_order:  # each row is then spread over the whole array
            whole = np.ndarray(header.shape, header.dtype, stream.read(), order="F")
        for first in range(0, max(1, count), step):
            if whole is not None:
                yield whole[first : first + step]
                continue
            shape = (min(step, count - first), *dims)
            data = stream.read(size := math.prod(shape) * header.dtype.itemsize)
            if len(data) < size:
                raise EOFError(f"the array {name!r} ends early")
            yield np.ndarray(shape, header.dtype, data)

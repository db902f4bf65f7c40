"""Reads one Parquet or Arrow IPC file, a few megabytes at a time."""

from __future__ import annotations

import base64
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from colsnap.codecs import arrow_arrays, arrow_types
from colsnap.codecs.arrow import batches as arrow_batches
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, Error, FormatError, SpecError, StorageError

_FIRST_ROWS = 1024
_READ_BUFFER = 1 << 16  # for each column; without one, its whole row group is read at once


class Opened(NamedTuple):
    """An open file. `batches` takes the names of the top-level columns that are needed."""

    schema: Any
    rows: int | None
    batches: Callable[[list[str]], Iterator[Any]]


@contextmanager
def opened(format: str, file: Location, columns: list[Any] | None) -> Iterator[Opened]:
    """Open a file. Whatever pyarrow raises within leaves as an error that names it."""
    try:
        with file.stream() as stream:
            yield _open(format, file, stream, columns)
    except (Error, MemoryError):
        raise
    except pa.ArrowNotImplementedError as error:
        raise FormatError(f"pyarrow cannot read {file}: {error}") from None
    except (pa.ArrowException, OSError, ValueError) as error:
        if getattr(error, "errno", None):
            raise StorageError(f"cannot read {file}: {error}") from error
        raise CorruptError(f"{file} is damaged, cut short or encrypted: {error}") from None


def _open(format: str, file: Location, stream: IO[bytes], columns: list[Any] | None) -> Opened:
    try:
        if format == "Parquet":
            return _parquet(stream, columns)
        # Unmapped, each record batch is read whole, with all of its columns, however large it is.
        return _ipc(stream, None if file.is_remote else file.map())
    except pa.ArrowInvalid as error:
        if "Expected List storage type" not in str(error):
            raise
    mended: Any = _PolarsMended(stream)
    return _parquet(mended, columns) if format == "Parquet" else _ipc(mended, None)


class _PolarsMended(io.RawIOBase):
    """A Polars file, read as if its tensors of variable shape had a name that pyarrow takes."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        stream.seek(0)
        head = stream.read(8)
        if tail := {b"PAR1": 8, b"ARRO": 10}.get(head[:4]):  # the schema is in a footer
            end = stream.seek(-tail, io.SEEK_END)
            self._start = max(0, end - int.from_bytes(stream.read(4), "little"))
        else:
            self._start, end = 8, 8 + int.from_bytes(head[4:], "little")
        stream.seek(self._start)
        self._schema = _renamed(stream.read(end - self._start))
        if head.startswith(b"PAR1"):  # there it is in Base64, in which its first bytes are slashes
            self._schema = re.sub(
                rb"(?s)(ARROW:schema.{2,6}?)(/////[\w+/]{3}(?:[\w+/=]{4})*)",
                lambda found: found[1] + base64.b64encode(_renamed(base64.b64decode(found[2]))),
                self._schema,
            )

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, room: Any) -> int:
        at = self._stream.tell() - self._start
        data = self._stream.read(len(room))
        room[: len(data)] = data
        patch = self._schema[max(0, at) : max(0, at + len(data))]
        room[max(0, -at) : max(0, -at) + len(patch)] = patch
        return len(data)


def _renamed(schema: bytes) -> bytes:
    names = (arrow_types.VARIABLE_TENSOR, arrow_types.POLARS_TENSOR)
    old, new = (len(name).to_bytes(4, "little") + name.encode() for name in names)
    return schema.replace(old, new)


def _ipc(stream: IO[bytes], mapped: Any) -> Opened:
    stream.seek(0)
    has_footer = stream.read(6) == b"ARROW1"
    stream.seek(0)
    data = stream if mapped is None else pa.py_buffer(mapped)
    reader = pa.ipc.open_file(data) if has_footer else pa.ipc.open_stream(data)

    def batches(names: list[str]) -> Iterator[Any]:
        wanted = set(names)
        places = [at for at, name in enumerate(reader.schema.names) if name in wanted]
        for batch in (
            map(reader.get_batch, range(reader.num_record_batches)) if has_footer else reader
        ):
            batch = batch if len(places) == batch.num_columns else batch.select(places)
            batch.validate(full=True)  # the reader trusts the file's offsets
            yield batch

    return Opened(reader.schema, reader.count_rows() if has_footer else None, batches)


def _parquet(stream: IO[bytes], columns: list[Any] | None) -> Opened:
    from pyarrow import parquet

    def reopen(unit: str, metadata: Any = None) -> Any:
        return parquet.ParquetFile(
            stream,
            metadata=metadata,
            buffer_size=_READ_BUFFER,
            pre_buffer=False,
            coerce_int96_timestamp_unit=unit,
            page_checksum_verification=True,
        )

    file = reopen("us")
    old = _int96_columns(file, columns)
    if old and _needs_nanoseconds(file, fine := reopen("ns", file.metadata), old):
        file = fine

    def batches(names: list[str]) -> Iterator[Any]:
        budget, count = 2 * arrow_batches.batch_bytes(names), 0
        # The file states only encoded sizes, so each batch sets the length of the next.
        for batch in file.reader.iter_batches(
            _first_rows(file, budget), range(file.num_row_groups), _leaves(file, names)
        ):
            count += len(batch)
            rows = budget * len(batch) // max(len(batch), batch.nbytes, 1)
            file.reader.set_batch_size(max(1, min(rows, 64 * len(batch))))
            yield batch
        if count != file.metadata.num_rows:
            raise ValueError(f"it has {count} rows, and should have {file.metadata.num_rows}")

    return Opened(file.schema_arrow, file.metadata.num_rows, batches)


def _first_rows(file: Any, budget: int) -> int:
    group = file.metadata.row_group(0) if file.num_row_groups else None
    rows = budget * group.num_rows // max(1, group.total_byte_size) if group else 1
    return max(1, min(_FIRST_ROWS, rows))


def _leaves(file: Any, names: list[str]) -> list[int]:
    """The stored columns under these names. pyarrow's own look-up splits a name at its dots."""
    wanted = set(names)
    return [at for at, path in enumerate(file.reader.column_paths) if path[0] in wanted]


def _int96_columns(file: Any, columns: list[Any] | None) -> list[str]:
    paths, schema = file.reader.column_paths, file.schema
    names = [path[0] for at, path in enumerate(paths) if schema.column(at).physical_type == "INT96"]
    wanted = [f"{key[0] if isinstance(key, tuple) else key}/" for key in columns or ()]
    return [n for n in names if not columns or any(key.startswith(f"{n}/") for key in wanted)]


def _needs_nanoseconds(coarse: Any, fine: Any, names: list[str]) -> bool:
    """Spark's INT96 times have any year and nanoseconds, and each of Arrow's units loses one."""
    leaves, groups = _leaves(coarse, names), range(coarse.num_row_groups)
    precise = distant = False
    streams = (file.reader.iter_batches(1 << 16, groups, leaves) for file in (coarse, fine))
    for batches in zip(*streams, strict=True):
        parts = (arrow_arrays.parts(batch.to_struct_array()) for batch in batches)
        for pair in zip(*parts, strict=True):
            if pair[0].type != pair[1].type and pa.types.is_timestamp(pair[0].type):
                us, ns = (arrow_arrays.to_numbers(times.drop_null()) for times in pair)
                precise |= bool(np.count_nonzero(us * 1000 != ns))  # both wrap alike
                distant |= bool(np.count_nonzero(us != ns // 1000))
    if precise and distant:
        raise SpecError(
            f"the INT96 times in {names} have both nanoseconds and years outside "
            f"1678 to 2261, which no Arrow type holds; {arrow_types.LEAVE_OUT}"
        )
    return precise

"""Opens one file of record batches, whatever its format."""

from __future__ import annotations

import base64
import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple, TypeAlias, cast

import pyarrow as pa

from colsnap.codecs import arrow_types
from colsnap.codecs.aliases import Key
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, Error, FormatError, SpecError, StorageError
from colsnap.formats.base import folders


class Opened(NamedTuple):
    """An open file. `batches` takes the names of the top-level columns that are needed."""

    schema: Any
    rows: int | None
    batches: Callable[[list[str]], Iterator[Any]]


Opener: TypeAlias = Callable[[IO[bytes], Location | None, list[Key] | None], Opened]
"""Opens a stream, given the file that has the same bytes, if any, and the wanted columns."""


@contextmanager
def opened(opener: Opener, file: Location, columns: list[Key] | None) -> Iterator[Opened]:
    """Open a file. Whatever pyarrow raises within leaves as an error that names it."""
    try:
        with file.stream() as stream:
            yield _open(opener, file, stream, columns)
    except (Error, MemoryError):
        raise
    except pa.ArrowNotImplementedError as error:
        raise FormatError(f"pyarrow cannot read {file}: {error}") from None
    except (pa.ArrowException, OSError, ValueError) as error:
        if getattr(error, "errno", None):
            raise StorageError(f"cannot read {file}: {error}") from error
        raise CorruptError(f"{file} is damaged, cut short or encrypted: {error}") from None


def embedded(file: Location, named: list[Location], files: pa.Array) -> Any:
    """An `Embed` for the rows of a file. Anyone may have made it, so no path leads outside."""
    top = folders.top_of(named)

    def contents(row: dict[str, Any]) -> Any:
        if (data := row["bytes"]) is not None:
            return data
        path = row["path"]
        real = os.path.realpath(os.path.join(file.parent.path, path))
        inside = real.startswith(os.path.join(os.path.realpath(top.path), ""))
        if file.is_remote or not (inside and os.path.isfile(real)):
            raise SpecError(
                f"a row has the path {path!r:.200} in place of a file's bytes, and {top} has no "
                "such file; load the data with `datasets`, and convert that Dataset"
            )
        return file.at(real).read()

    return pa.array([row and contents(row) for row in files.to_pylist()], pa.large_binary())


def _open(opener: Opener, file: Location, stream: IO[bytes], columns: list[Key] | None) -> Opened:
    try:
        return opener(stream, file, columns)
    except pa.ArrowInvalid as error:
        if "Expected List storage type" not in str(error):
            raise
    return opener(cast(IO[bytes], _PolarsMended(stream)), None, columns)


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

"""WebDataset tars: neighbouring files with one key are an element. Nothing is extracted."""

from __future__ import annotations

import bz2
import lzma
import re
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import IO, Any, Self, TypeAlias

from colsnap.codecs import json_text
from colsnap.codecs.aliases import Batch
from colsnap.codecs.column import Column
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, Error, FormatError, SpecError
from colsnap.formats.base import media, streams
from colsnap.formats.base.foreign import Foreign, Part, Request, Restart, each_file
from colsnap.formats.base.streams import BATCH_BYTES

KEY = "__key__"
MAX_SUFFIXES = 1000
MAX_FILE = 4 << 30

_Sample: TypeAlias = dict[str, Any]
_Suffixes: TypeAlias = dict[str, None]  # in the order in which they came

_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
# The name, size, checksum and type of a file or its extended header, if the name has no prefix.
_USUAL_HEADER = re.compile(rb"(?s)(.{100}).{24}([0-7]{11})\0.{12}([0-7]{6})\0 ([0x]).{188}\0.{166}")
_ABOUT_THE_TAR = re.compile(r"__[^/]*__($|/)")
_OTHER_COMPRESSIONS: dict[bytes, Any] = {b"BZh": bz2, b"\xfd7z": lzma}
_REMEMBERED_KEYS = 100_000
_HINT = "a WebDataset has the files of one key side by side, as `tar --sort=name` puts them"


class _Header(tarfile.TarInfo):
    __slots__ = ()

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        """A usual header, without the owners and times that take most of tarfile's time."""
        usual = _USUAL_HEADER.fullmatch(buf)
        # The checksum adds up the bytes, with spaces in its own place, as Adler-32's low half does.
        if usual and zlib.adler32(buf, 0) & 0xFFFF == int(usual[3], 8) + sum(usual[3]) - 7 * 32:
            found = cls(usual[1].partition(b"\0")[0].decode(encoding, errors))
            found.size, found.type = int(usual[2], 8), usual[4]
            return found
        return super().frombuf(buf, encoding, errors)

    @classmethod
    def fromtarfile(cls, tar: Any) -> Self:
        """tarfile would take a damaged header for the end, and stop without a word."""
        try:
            found = super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            kind = type(error).__name__
            if kind != "EOFHeaderError" and not (kind == "EmptyHeaderError" and tar.has_ended):
                problem = "it is cut short" if kind == "EmptyHeaderError" else error
                raise tarfile.ReadError(f"at offset {tar.offset}, {problem}") from None
            tar.has_ended = True
            raise
        tar.has_ended = False
        return found


class _Tar(tarfile.TarFile):
    tarinfo, has_ended = _Header, False
    ignore_zeros = True  # or the second of two tars that were joined with `cat` would be lost


@contextmanager
def _contents(file: Location) -> Iterator[tuple[IO[bytes], bool]]:
    """The tar itself, and whether it can seek. What goes wrong within names the file."""
    head = file.read(0, 4)
    try:
        if head.startswith((streams.GZIP_MAGIC, *streams.ZSTD_MAGIC)):
            yield streams.open_contents(file, head).as_file(), False
            return
        with file.stream() as stream:
            module = _OTHER_COMPRESSIONS.get(head[:3])
            yield (module.open(stream), False) if module else (stream, True)
    except Error:
        raise
    except (tarfile.TarError, lzma.LZMAError, EOFError, OSError) as error:
        if getattr(error, "errno", None):
            with file.doing("read"):
                raise
        raise CorruptError(f"{file} is a damaged tar: {error}") from None


def recognises(file: Location, head: bytes) -> bool:
    """Whether the file, plain or compressed, starts with a header whose checksum is right."""
    if head[:3] in _OTHER_COMPRESSIONS:
        with _contents(file) as (stream, _):
            block = stream.read(tarfile.BLOCKSIZE)
    else:
        block = bytes(streams.open_contents(file, head).read(tarfile.BLOCKSIZE))
    try:
        return bool(tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape"))
    except tarfile.HeaderError:
        return block == bytes(tarfile.BLOCKSIZE) and ".tar" in file.name  # one with no files


def read(request: Request) -> Foreign:
    """Tars end to end, with a column for each suffix and one for the key."""
    files, spec = request.files, request.spec
    title = "WebDataset" if len(files) == 1 else f"WebDataset, {len(files):,} files"
    if spec is not None:
        if not isinstance(spec, dict) or not all(isinstance(c, Column) for c in spec.values()):
            raise SpecError("the spec of a WebDataset must be a dict with a column for each suffix")
        batches, parts = partial(_specified, files, spec), each_file(_specified, files, spec)
        return Foreign(title, batches, spec, parts=parts)
    seen = _note({KEY: None}, next(_groups(files), []))
    if any(column not in (KEY, *seen) for column in request.columns or ()):
        seen.update(_suffixes_in(files))

    def learn(map_files: Callable[[Any, Any], Iterable[_Suffixes]]) -> None:
        # Workers finish in any order, which must not change that of the columns.
        found = map_files(_suffixes_in, [[file] for file in files])
        seen.update(dict.fromkeys(sorted(set(chain.from_iterable(found)))))

    def guessed_parts() -> list[Part]:
        return [Part(file, partial(_guessed, [file], dict(seen))) for file in files]

    return Foreign(title, partial(_guessed, files, seen), parts=guessed_parts, learn=learn)


def _members(file: Location, with_data: bool) -> Iterator[tuple[str, str, bytes]]:
    """The key, suffix and bytes of each file, by the rules of the webdataset library."""
    with _contents(file) as (stream, can_seek):
        tar: Any = _Tar.open(fileobj=stream, mode="r:" if can_seek else "r|", encoding="utf-8")
        most = min(MAX_FILE, file.size()) if can_seek else MAX_FILE
        found = skipped = False
        while member := tar.next():
            tar.members.clear()  # or it would keep every header
            if member.size < 0:  # tarfile would go round in a circle
                raise tarfile.ReadError(f"{member.name!r} has a size below zero")
            if not (match := _NAME.fullmatch(name := member.name)) or _ABOUT_THE_TAR.match(name):
                skipped |= member.isreg()
                continue
            if member.issym() or member.islnk() or member.issparse():
                raise FormatError(
                    f"{file}: {name!r} is a link or a sparse file, and links are never followed; "
                    "make the tar with --dereference and --hard-dereference"
                )
            if not member.isreg():
                continue
            if member.size > most:
                raise CorruptError(
                    f"{file} is cut short, or {name!r} with its {member.size:,} bytes is past the "
                    "limit of 4 GiB"
                )
            data = b""
            if with_data:
                data = tar.fileobj.read(member.size)
                if len(data) < member.size:
                    raise CorruptError(f"{file} is cut short inside {name!r}")
                tar.fileobj.read(-member.size % tarfile.BLOCKSIZE)  # which spares tarfile a seek
            found = True
            yield match[1], match[2].lower(), data
        if skipped and not found:
            raise FormatError(f"{file} has no file with a suffix, so it is no WebDataset")


def _samples(files: Sequence[Location], with_data: bool = True) -> Iterator[_Sample]:
    for file in files:
        sample: _Sample = {KEY: None}
        first_suffixes: dict[str, str] = {}
        for key, suffix, data in _members(file, with_data):
            if key != sample[KEY]:
                if len(sample) > 1:
                    yield sample
                sample = {KEY: key}
                if len(first_suffixes) > _REMEMBERED_KEYS:
                    first_suffixes.clear()
                if first_suffixes.setdefault(key, suffix) != suffix:
                    raise FormatError(f"{file} has the files of {key!r} apart; {_HINT}")
            if suffix in sample:
                raise FormatError(f"{file} has the file {f'{key}.{suffix}'!r} twice")
            sample[suffix] = data
        if len(sample) > 1:
            yield sample


def _note(seen: _Suffixes, samples: Iterable[_Sample]) -> _Suffixes:
    for sample in samples:
        seen.update(dict.fromkeys(sample))
        if len(seen) > MAX_SUFFIXES:
            raise FormatError(
                f"the files have over {MAX_SUFFIXES:,} different suffixes, as in "
                f"{sample[KEY] + '.' + [*sample][-1]!r}; a key ends at its first dot"
            )
    return seen


def _suffixes_in(files: Sequence[Location]) -> _Suffixes:
    return _note({KEY: None}, _samples(files, False))


def _groups(files: Sequence[Location]) -> Iterator[list[_Sample]]:
    group: list[_Sample] = []
    size = 0
    for sample in _samples(files):
        group.append(sample)
        if (size := size + sum(map(len, sample.values())) + 512) >= BATCH_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _guessed(files: Sequence[Location], seen: _Suffixes) -> Iterator[Batch]:
    """Batches of the suffixes in `seen`. At any other, it learns them all and restarts."""
    for group in _groups(files):
        if not seen.keys() >= set(chain.from_iterable(group)):
            seen.update(dict.fromkeys(sorted(_suffixes_in(files))))
            raise Restart
        batch: dict[str, Any] = {name: [sample.get(name) for sample in group] for name in seen}
        yield {
            name: rows
            if name == KEY
            else media.chunk_of(media.kind_of(f".{name}") or "bytes", rows)
            for name, rows in batch.items()
        }


def _specified(files: Sequence[Location], spec: dict[str, Column]) -> Iterator[Batch]:
    for group in _groups(files):
        yield {
            name: [_decoded(sample, name, column) for sample in group]
            for name, column in spec.items()
        }


def _decoded(sample: _Sample, suffix: str, column: Column) -> Any:
    """A file as the column that the user asks for: text, or else JSON, which a number also is."""
    data = sample.get(suffix)
    if data is None or suffix == KEY or column.stored_as == "bytes":
        return data
    try:
        return data.decode() if column.dtype == "str" else json_text.decode(data)
    except ValueError as error:
        name = f"{sample[KEY]}.{suffix}"
        raise SpecError(f"{name!r} cannot be read as {column}: {error}") from None

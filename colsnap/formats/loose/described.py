"""Files that a table such as `metadata.csv` lists, as Hugging Face lays them out."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, islice
from typing import Any

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.aliases import Batch
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import Column
from colsnap.codecs.forms import rows
from colsnap.codecs.forms.fit import fit
from colsnap.engine.storage import Location
from colsnap.errors import FormatError, SpecError
from colsnap.formats import recognise
from colsnap.formats.base import folders, media
from colsnap.formats.base.foreign import Foreign, Part, Request, chunks_of, settled
from colsnap.formats.base.streams import BATCH_BYTES
from colsnap.formats.loose import contents
from colsnap.formats.loose.layout import Layout

NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")

_FILE_KEY = re.compile(r"(?:(.+)_)?file_name(s?)", re.DOTALL)
_ROWS = 1024  # whose names are looked at together


def _open(files: list[Location], request: Request) -> Foreign:
    return recognise.read_files(Request(files, files, None, None, text=request.text))


def names_files(table: Location, request: Request) -> bool:
    """Whether a table has a column such as `file_name`."""
    found = _open([table], request)
    first = settled(lambda: next((chunks_of(b, found.spec) for b in found.batches()), None))
    return isinstance(first, dict) and any(_FILE_KEY.fullmatch(str(key)) for key in first)


def read(top: Location, tables: list[str], layout: Layout, kind: str, request: Request) -> Foreign:
    """An element for each row of the tables at these paths, with the files that it names."""
    files = [top / path for path in tables]
    found = _open(files, request)  # as one, so that a column has one type in all of them
    readers = [_Reader(top, path, layout, kind, found.spec) for path in tables]

    def sources() -> list[tuple[_Reader, Callable[[], Iterator[Batch]]]]:
        by_file = dict(zip(files, readers, strict=True))
        assert found.parts
        return [(by_file[part.file], part.batches) for part in found.parts()]

    def counted() -> list[tuple[_Reader, Callable[[], Iterator[Batch]], int]]:
        """A pass over the tables alone, which is cheap beside reading the files twice."""
        if found.learn:
            found.learn(map)
        return [(reader, read, reader.count(read)) for reader, read in sources()]

    def parts() -> list[Part]:
        return [
            Part(top / reader.table, partial(reader.batches, read, run))
            for reader, read, count in counted()
            for run in contents.runs(count) or [range(0)]
        ]

    def batches() -> Iterator[Batch]:
        if len(readers) == 1:
            made = readers[0].batches(found.batches)
        else:
            made = chain.from_iterable(part.batches() for part in parts())
        if (first := next(made, None)) is None:
            raise FormatError(f"{files[0]} lists no file of this split")
        return chain([first], made)

    return Foreign(kind, batches, request.spec, parts=parts)


@dataclass(frozen=True)
class _Reader:
    """Joins the rows of the table at the path `table` with their files."""

    top: Location
    table: str
    layout: Layout
    kind: str
    spec: Any

    def count(self, read: Callable[[], Iterator[Batch]]) -> int:
        """How many rows the table has."""
        return sum(_length(chunks_of(batch, self.spec)) for batch in read())

    def batches(
        self, read: Callable[[], Iterator[Batch]], run: range = range(1 << 62)
    ) -> Iterator[Batch]:
        """The elements for some of the table's rows."""
        done = 0
        for batch in read():
            table = chunks_of(batch, self.spec)
            first, done = done, done + _length(table)
            for start in range(max(first, run.start), stop := min(done, run.stop), _ROWS):
                some = _cut(table, start - first, min(start + _ROWS, stop) - first)
                yield from self._joined(some, start)
            if done >= run.stop:
                return

    def _joined(self, table: dict[Any, Any], first: int) -> Iterator[Batch]:
        keys = [key for key in table if _FILE_KEY.fullmatch(str(key))]
        if not keys:
            raise FormatError(f"{self.top / self.table} has no column file_name")
        named = {key: self._paths(table[key], first) for key in keys}
        # A table above the splits may list the files of them all.
        is_own = bool(self.layout.mark(self.table))
        wanted = (
            is_own or all(self.layout.takes(path) for paths in row for path in paths)
            for row in zip(*named.values(), strict=True)
        )
        done = 0
        for is_wanted, run in groupby(wanted):
            start, done = done, done + len(list(run))
            if is_wanted:
                some = {key: paths[start:done] for key, paths in named.items()}
                yield from self._with_files(_cut(table, start, done), some)

    def _paths(self, names: Any, first: int) -> list[list[str]]:
        """For each row, the paths from the top of the files that it names in one column."""
        if not isinstance(names, Chunk):
            raise FormatError(f"{self.top / self.table} has a dict in place of a file's name")
        found = []
        for row, value in enumerate(rows.decode(names), first + 1):
            listed = isinstance(value, list | np.ndarray)
            given = [] if value is None else value if listed else [value]
            found.append([self._path(name, row) for name in given])
        return found

    def _path(self, name: object, row: int) -> str:
        where = f"{self.top / self.table}, row {row}"
        name = str(name) if isinstance(name, int | np.integer) else name  # as CSV reads it
        if not isinstance(name, str) or not name or "\0" in name:
            raise FormatError(f"{where}: expected the name of a file, found {name!r:.80}")
        spelled = name.replace("\\", "/")  # as written on Windows
        path = posixpath.normpath(posixpath.join(posixpath.dirname(self.table), spelled))
        is_outside = f"{path}/".startswith(("/", "../")) or "://" in name
        if is_outside or folders.links_out(self.top, self.top / path):
            raise FormatError(f"{where}: {name!r:.200} leads outside {self.top}")
        return path

    def _with_files(
        self, table: dict[Any, Any], named: dict[str, list[list[str]]]
    ) -> Iterator[Batch]:
        paths = list(zip(*named.values(), strict=True))
        files = [self.top / path for row in paths for some in row for path in some]
        stream = zip(files, contents.each(files), strict=True)
        held: dict[str, list[list[bytes]]] = {key: [] for key in named}
        start = size = 0
        for stop, row in enumerate(paths, 1):
            for key, some in zip(named, row, strict=True):
                held[key].append([])
                for file, data in islice(stream, len(some)):
                    contents.check(file, data, media.kind_of(file.name) or "bytes")
                    held[key][-1].append(data)
                    size += len(data)
            if size >= BATCH_BYTES or stop == len(paths):
                names = {key: some[start:stop] for key, some in named.items()}
                yield self._batch(_cut(table, start, stop), names, held)
                held, start, size = {key: [] for key in named}, stop, 0

    def _batch(
        self,
        table: dict[Any, Any],
        named: dict[str, list[list[str]]],
        held: dict[str, list[list[bytes]]],
    ) -> Batch:
        """`x_file_name` gives the columns `x` and `x_path`; `file_names` gives lists."""
        dtype, made = "bytes" if self.kind == "file" else self.kind, dict[str, Any]()
        for key, files in held.items():
            match = _FILE_KEY.fullmatch(key)
            assert match
            stem, plural = match.groups()
            name, path = (stem, f"{stem}_path") if stem else (self.kind + plural, "path")
            path = key if path + plural in table else path + plural
            if plural:
                made[name] = fit(name, files, Column(dtype, (None,)), 0, True)
                made[path] = fit(path, named[key], Column("str", (None,)), 0, True)
            elif any(len(some) > 1 for some in files):
                raise FormatError(f"{self.top / self.table} has lists under {key}; call it {key}s")
            else:
                made[name] = media.chunk_of(dtype, [some[0] if some else None for some in files])
                made[path] = [some[0] if some else None for some in named[key]]
        rest = {key: leaf for key, leaf in table.items() if key not in named}
        if taken := next((key for key in made if key in rest), None):
            raise SpecError(
                f"{self.top / self.table} has a column {taken!r}, as the files do; rename it"
            )
        return made | rest


def _length(table: Any) -> int:
    return len(next(iter(nest.flatten(table).values())))


def _cut(table: Any, start: int, stop: int) -> Any:
    return nest.map_leaves(lambda chunk: chunk.slice(start, stop), table)

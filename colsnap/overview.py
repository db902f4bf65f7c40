"""A first look at a dataset, or at data in another format without converting it."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from colsnap.codecs import nest
from colsnap.codecs.column import UNTYPED, Column
from colsnap.engine import versions
from colsnap.engine.manifest import Manifest
from colsnap.engine.storage import Location, locate

if TYPE_CHECKING:
    from colsnap.engine.source import Source

KIND = "colsnap dataset"


class Overview(NamedTuple):
    """What `info`, `head` and `preview` show.

    Attributes:
        total: the number of elements, if that is known.
        elements: the first few, each with its leaves by column name.
        guessed_from: how many elements the columns were told from, if the source states no spec.
    """

    kind: str
    total: int | None
    columns: dict[str, Column]
    metadata: dict[str, Any]
    elements: list[Element]
    guessed_from: int | None = None


class Element(NamedTuple):
    """An element, with the spec that tells its nesting from the dicts within its leaves."""

    value: Any
    spec: Any

    def leaves(self) -> dict[str, Any]:
        """Its values by column name."""
        return dict(zip(nest.flatten(self.spec), nest.match(self.spec, self.value), strict=True))


def stored(path: str, version: int | None) -> tuple[Location, Manifest | None]:
    """A path's place, and its manifest unless it may hold data in another format."""
    root = locate(path)
    if version is None and (newest := versions.latest(root)):
        return root, newest
    if version is not None or not root.can_list or (root / "shards").is_folder():
        return root, versions.load(root, version)
    return root, None


def of_path(path: str, count: int, columns: Any = None, version: int | None = None) -> Overview:
    """A dataset or anything that `convert` reads, with its first `count` elements."""
    from colsnap.engine.reader import Reader

    root, manifest = stored(path, version)
    if manifest is None:
        return of_foreign(root, count, columns)
    return of_source(Reader(root, manifest, columns), count)


def of_source(source: Source, count: int) -> Overview:
    """An open dataset or view."""
    elements = [Element(source[index], source.spec) for index in range(min(count, source.count))]
    return Overview(KIND, source.count, source.columns, source.metadata, elements)


def of_foreign(root: Location, count: int, columns: Any = None, scan: bool = False) -> Overview:
    """Data in another format, read only as far as needed, or with `scan` to its end."""
    from colsnap.formats.foreign import Restart
    from colsnap.formats.recognise import open_foreign

    source = open_foreign(root, None, columns)
    while True:
        with suppress(Restart):
            found: dict[str, Column] = {} if source.spec is None else nest.flatten(source.spec)
            elements: list[Element] = []
            seen, total, spec = 0, source.count, None
            for batch in source.batches():
                chunks = _chunks(batch, source.spec, spec, seen)
                flat = nest.flatten(chunks)
                found = {
                    name: found.get(name, UNTYPED).join(chunk.column) or chunk.column
                    for name, chunk in flat.items()
                }
                spec = nest.unflatten(chunks, list(found.values()))
                elements += _elements(chunks, count - len(elements))
                seen += next(iter(flat.values())).count
                if seen >= count and not scan:
                    break
            else:
                total = seen
            elements = [Element(element.value, spec) for element in elements]  # it may have widened
            guessed = seen if source.spec is None and seen != total else None
            return Overview(source.kind, total, found, source.metadata, elements, guessed)


def _chunks(batch: Any, spec: Any, so_far: Any, first: int) -> Any:
    from colsnap.codecs.fit import fit
    from colsnap.engine.intake import speaks_arrow

    if speaks_arrow(batch):
        from colsnap.codecs import arrow_batches, arrow_in

        return arrow_in.chunks_of(next(arrow_batches.open_stream(batch)[1]), so_far, False)
    spec = nest.map_leaves(lambda _: UNTYPED, batch) if spec is None else spec
    pairs = zip(nest.flatten(spec).items(), nest.match(spec, batch), strict=True)
    chunks = [fit(name, leaf, column, first, False) for (name, column), leaf in pairs]
    return nest.unflatten(spec, chunks)


def _elements(chunks: Any, most: int) -> list[Element]:
    from colsnap.codecs import rows

    spec = nest.map_leaves(lambda chunk: chunk.column, chunks)
    leaves = [rows.decode(c.slice(0, min(most, c.count))) for c in nest.flatten(chunks).values()]
    return [Element(nest.unflatten(spec, row), spec) for row in zip(*leaves, strict=True)]

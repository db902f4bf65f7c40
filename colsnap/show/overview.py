"""A first look at a dataset, or at data in another format without converting it."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, repeat
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.aliases import ColumnNames, Element, Spec
from colsnap.codecs.column import UNTYPED, Column
from colsnap.codecs.tensors import Array, Ragged, Sparse, Variant
from colsnap.engine.catalog import versions
from colsnap.engine.catalog.manifest import Manifest
from colsnap.engine.storage import Location, locate
from colsnap.errors import UsageError
from colsnap.show import players, thumbnails
from colsnap.show.display import counted, printable, size

if TYPE_CHECKING:
    from colsnap.codecs.chunk import Chunk
    from colsnap.engine.read.source import Source
    from colsnap.formats.base.foreign import Foreign

_Show: TypeAlias = Callable[[Any, int], str]

KIND = "colsnap dataset"
_SHOWN_ITEMS = 8
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


class Overview(NamedTuple):
    """What `info`, `head` and `preview` show.

    Attributes:
        total: the number of elements, if that is known.
        elements: the first few, to be read once.
        guessed_from: how many elements the spec was told from, if the data states none.
        places: the files and folders that it is read from.
        sample: what column figures can be had from: the dataset, or the first rows of each column.
    """

    kind: str
    total: int | None
    spec: Spec | None
    metadata: dict[str, Any]
    elements: Iterable[Element]
    guessed_from: int | None = None
    places: Sequence[Location] = ()
    sample: Source | dict[str, Chunk] | None = None


def stored(
    path: str, version: int | str | None, **reading: Any
) -> tuple[Location, Manifest | None]:
    """A path's place, and its manifest unless it may hold data in another format.

    `reading` is `convert`'s options for such data, with None for those that are not given.
    """
    root = locate(path)
    manifest = versions.latest(root) if version is None else None
    if not manifest and (version is not None or not root.can_list or (root / "shards").is_folder()):
        manifest = versions.load(root, version)
    if manifest and (given := [name for name, value in reading.items() if value is not None]):
        raise UsageError(f"{root} is a colsnap dataset, to which {given[0]} does not apply")
    return root, manifest


def of_path(
    path: str,
    count: int,
    columns: ColumnNames | None = None,
    version: int | str | None = None,
    **reading: Any,
) -> Overview:
    """A dataset or anything that `convert` reads, with its first `count` elements."""
    from colsnap.engine.read.reader import Reader

    root, manifest = stored(path, version, **reading)
    if manifest is None:
        return of_foreign(root, count, columns, **reading)
    found = of_source(Reader(root, manifest, columns), count)
    return found._replace(places=versions.folders(root))


def of_source(source: Source, count: int) -> Overview:
    """An open dataset or view."""
    elements = _first(source, min(count, source.count))
    return Overview(KIND, source.count, source.spec, source.metadata, elements, sample=source)


def _first(source: Source, count: int) -> Iterator[Element]:
    """Gathered, since reads in order would look like a scan, and fetch what follows too."""
    for start in range(0, count, step := min(source.step(), source.most_gathered)):
        flat = source.take(np.arange(start, min(start + step, count)), source.copy)
        yield from map(source.nest, zip(*flat, strict=True))


def of_foreign(
    root: Location,
    count: int,
    columns: ColumnNames | None = None,
    scan: bool = False,
    **reading: Any,
) -> Overview:
    """Data in another format, read only as far as needed, or with `scan` to its end."""
    from colsnap.formats.base.foreign import settled
    from colsnap.formats.recognise import open_foreign

    foreign = open_foreign(root, None, columns, **reading)
    return settled(lambda: _read(foreign, count, scan))


def _read(foreign: Foreign, count: int, scan: bool) -> Overview:
    from colsnap.codecs.forms import rows
    from colsnap.formats.base.foreign import chunks_of

    spec, total, seen = foreign.spec, foreign.count, 0
    elements: list[Any] = []
    first = None
    for batch in foreign.batches():
        known = {} if spec is None else nest.flatten(spec)
        nested = chunks_of(batch, foreign.spec, spec if seen else None, seen)
        chunks = nest.flatten(nested)
        joined = (known.get(name, UNTYPED).join(c.column) or c.column for name, c in chunks.items())
        spec = nest.unflatten(nested, joined)
        length = len(next(iter(chunks.values())))
        first = first if seen else chunks
        if shown := min(length, count - len(elements)):
            leaves = [rows.decode(chunk.slice(0, shown)) for chunk in chunks.values()]
            elements += map(nest.builder(spec), zip(*leaves, strict=True))
        if (seen := seen + length) >= count and not scan:
            break
    else:
        total = seen
    guessed = seen if foreign.spec is None and seen != total else None
    spec = () if spec is None else spec
    metadata, places = foreign.metadata, foreign.places
    return Overview(foreign.kind, total, spec, metadata, elements, guessed, places, first)


def brief_as(column: Column, value: Any, limit: int) -> str:
    """`brief`, with what a column says of its values: class names, the kind of a file, JSON."""
    if value is None or column.bare is column:
        return brief(value, limit)
    if column.is_json:
        return printable(json.dumps(value, ensure_ascii=False), limit)
    if isinstance(value, np.ndarray):
        return _array(value, limit, partial(brief_as, column))
    if column.classes:
        named = 0 <= value < len(column.classes)
        return f"{value} ({printable(column.classes[value], limit) if named else 'no class'})"
    is_image = column.media == "image"
    return thumbnails.caption(value) if is_image else players.caption(value, column.dtype)


def brief(value: Any, limit: int) -> str:
    """A value in about `limit` characters. Only what is shown is looked at."""
    if isinstance(value, str):
        rest = f"... ({counted(len(value), 'character')})" if len(value) > limit else ""
        return printable(repr(value[:limit])) + rest
    if isinstance(value, bytes):
        shown = repr(value[:limit])
        whole = len(value) <= limit and len(shown) <= limit + 3
        return shown if whole else f"{shown[: max(16, limit // 2)]}... ({size(len(value))})"
    if isinstance(value, Variant):
        return f"Variant ({size(len(value.proto))})"
    if isinstance(value, Ragged):
        return f"Ragged of {counted(len(value), 'row')}: {brief(value.values, limit)}"
    if isinstance(value, Sparse):
        return f"Sparse of shape {list(value.shape)}: {brief(value.values, limit)}"
    if isinstance(value, np.ndarray):
        return _array(value, limit, brief)
    if isinstance(value, dict):
        keys = (f"{printable(str(key), 40)}: " for key in value)
        return f"{{{_items(keys, value.values(), len(value), limit)}}}"
    if isinstance(value, list | tuple):
        return f"[{_items(repeat(''), value, len(value), limit)}]"
    return printable(str(value), limit)


def _array(array: Array, limit: int, show: _Show) -> str:
    items = _items(repeat(""), array.flat, array.size, limit, show)
    whole = array.ndim == 1 and not items.endswith("...")
    return f"[{items}]" if whole else f"[{items}] shape {list(array.shape)}"


def _items(
    labels: Iterable[str], items: Iterable[Any], count: int, limit: int, show: _Show = brief
) -> str:
    shown = []
    for label, item in islice(zip(labels, items, strict=False), max(_SHOWN_ITEMS, limit // 8)):
        if limit <= 0:
            break
        shown.append(label + show(item, max(limit, 24)))
        limit -= len(shown[-1]) + 2
    return ", ".join([*shown, "..."] if len(shown) < count else shown)


def to_json(value: Any) -> Any:
    """A value in full, as strict JSON can hold it."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "biu" or (array.dtype.char in "efd" and np.isfinite(array).all()):
            return array.tolist()
        return to_json((array.astype(str) if array.dtype.kind in "mM" else array).tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else _NOT_FINITE[str(value)]
    if isinstance(value, complex):
        return {"real": to_json(value.real), "imag": to_json(value.imag)}
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, Variant):
        return to_json(value.proto)
    if isinstance(value, Ragged | Sparse):
        return {name: to_json(getattr(value, name)) for name in value.__slots__}
    if isinstance(value, dict):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        fields, items = getattr(value, "_fields", None), list(map(to_json, value))
        return dict(zip(fields, items, strict=True)) if fields else items
    return value.isoformat() if hasattr(value, "isoformat") else str(value)

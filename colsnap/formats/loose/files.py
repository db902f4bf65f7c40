"""Images, audio, video or other files, an element for each, with a label from its class folder."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

from colsnap.codecs.aliases import Batch, Spec
from colsnap.codecs.column import Column
from colsnap.engine.storage import Location
from colsnap.errors import FormatError
from colsnap.formats import recognise, table
from colsnap.formats.base import folders, media, splits
from colsnap.formats.base.foreign import Foreign, Part, Request, selected
from colsnap.formats.loose import contents, described, layout
from colsnap.formats.loose.layout import Layout

_MOST_FIGURES, _FIGURES_PER_TABLE = 50, 4
_NO_TEXT = re.compile("[\\udc80-\\udcff]")  # how Python spells such bytes in a name


def open_tree(top: Location, paths: list[str], request: Request) -> Foreign | None:
    """The files at these paths below `top`. None if they are files of many elements each."""
    chosen = None
    if request.by_split:
        chosen, paths = layout.of_stated(request.by_split, request.split, top)
    paths = _without_papers(top, paths, request)
    tables = [path for path in paths if _name(path) in described.NAMES]
    others = [path for path in paths if _name(path) not in described.NAMES]
    is_described = bool(others and tables) and described.names_files(top / tables[0], request)
    if request.format is not None:
        kind = request.format.removesuffix("s")
    elif (told := _described_kind(others) if is_described else _kind(top, others)) is None:
        return None
    elif tables and not is_described:
        raise FormatError(
            f"{top / tables[0]} has no column file_name, to say what a row is about; "
            f"to take the files without it, give format={_format(told)!r}"
        )
    else:
        kind = told
    others = others if is_described else paths
    if not (taken := [path for path in others if kind in ("file", media.kind_of(path))]):
        raise FormatError(f"{top} holds no {_title(kind)}")
    chosen = chosen or layout.choose(taken, request.split, top)
    if is_described and (own := list(filter(chosen.reaches, tables))):
        _refuse_undescribed(top, own, list(filter(chosen.takes, taken)))
        found = described.read(top, own, chosen, kind, request)
        found = replace(found, kind=f"{_title(kind)} with metadata")
    else:
        recognise.check_options(request, _title(kind))
        if request.format is None and len(taken) < len(others):
            _refuse_others(top, list(filter(chosen.reaches, others)), kind)
        found = _by_class(top, taken, chosen, kind, request)
    return selected(found, list(request.spec)) if isinstance(request.spec, dict) else found


def _name(path: str) -> str:
    return path.rpartition("/")[2]


def _without_papers(top: Location, paths: list[str], request: Request) -> list[str]:
    """In an innermost folder, a file such as `license.txt` is one of its class."""
    inner = {path.rpartition("/")[0] for path in paths}
    outer = {"", *(str(above) for folder in inner for above in PurePosixPath(folder).parents)}
    return [
        path
        for path in paths
        if path.rpartition("/")[0] not in outer
        or not folders.is_paper(_name(path))
        or top / path in request.named
    ]


def _is_aside(path: str) -> bool:
    return folders.is_paper(_name(path)) or folders.is_tool(path)


def _refuse_others(top: Location, paths: list[str], kind: str) -> None:
    """Captions, labels or files of a rare suffix are data too, so the user must leave them out."""
    if others := [path for path in paths if media.kind_of(path) != kind and not _is_aside(path)]:
        raise FormatError(
            f"{top} holds {_title(kind)}, and {len(others):,} of other kinds, such as "
            f"{others[0]!r}; choose with format= (--format): {_format(kind)!r} leaves the others "
            "out, 'files' makes an element of every file, and one such as 'csv' reads tables"
        )


def _refuse_undescribed(top: Location, tables: list[str], paths: list[str]) -> None:
    """A table may leave out files in its own folder, but says nothing of those in another."""
    homes = tuple(table.removesuffix(_name(table)) for table in tables)
    beyond = [path for path in paths if not path.startswith(homes) and not _is_aside(path)]
    if 0 < len(beyond) < len(paths):  # or the tables lie apart from all that they list
        raise FormatError(
            f"{top} has no metadata for {beyond[0]!r}, as it has in {tables[0]!r}; "
            "convert each folder on its own"
        )


def _format(kind: str) -> str:
    return kind if kind in ("audio", "video") else f"{kind}s"


def _title(kind: str) -> str:
    return "files" if kind == "file" else f"{kind} files"


def _described_kind(paths: list[str]) -> str:
    kinds = Counter(map(media.kind_of, paths))
    found = [kind for kind in kinds if kind]
    return found[0] if len(found) == 1 and 2 * kinds[found[0]] >= kinds[None] else "file"


def _kind(top: Location, paths: list[str]) -> str | None:
    """What the files are, which also names their column. None if they are not for this module."""
    kinds = Counter(filter(None, map(media.kind_of, paths)))
    rest = [path for path in paths if not media.kind_of(path)]
    if kinds and not _are_figures(top, kinds.total(), rest):
        return kinds.most_common(1)[0][0]
    if not paths or not layout.has_classes(paths) or Layout(-1).mark(paths[0]):
        return None
    samples = {path.rpartition(".")[2]: path for path in rest}.values()  # one of each suffix
    if any(map(_is_table, samples)):
        return None
    return None if any(_is_binary_data(top / path) for path in islice(samples, 8)) else "file"


def _are_figures(top: Location, count: int, rest: list[str]) -> bool:
    """Whether so many media files only illustrate the README of the tables among the rest."""
    if count > _MOST_FIGURES or not (tables := list(filter(_is_table, rest))):
        return False
    is_named = any(path.startswith("data/") or splits.words_in(path) for path in tables)
    is_few = is_named or count < _FIGURES_PER_TABLE * len(tables)
    return is_few and (top / "README.md").exists()


def _is_table(path: str) -> bool:
    """Whether a name is that of a file of many elements. A text may well be one element."""
    claim = table.by_suffix(path)
    return claim is not None and "text" not in claim.names


def _is_binary_data(file: Location) -> bool:
    format = recognise.format_of_file(file)
    return format is not None and not format.text_options


def _by_class(
    top: Location, every: list[str], chosen: Layout, kind: str, request: Request
) -> Foreign:
    paths = list(filter(chosen.takes, every))
    if odd := next((p for p in paths if not p.isascii() and _NO_TEXT.search(p)), None):
        raise FormatError(f"the name of {top / odd} is not UTF-8, so it can be no path; rename it")
    classes = layout.classes_of(every, chosen)
    names = sorted(set(classes.values()))
    labels: list[Any] = [classes.get(path.rpartition("/")[0]) for path in paths]
    dtype = "bytes" if kind == "file" else kind
    spec = {kind: Column(dtype), "path": Column("str")}
    if is_labelled := labels.count(None) < len(labels):
        spec["label"] = Column("int64", optional=None in labels, classes=names)
    if not _takes_names(request.spec):
        labels = list(map({name: number for number, name in enumerate(names)}.get, labels))

    def reader(run: range) -> partial[Iterator[Batch]]:
        some = paths[run.start : run.stop]
        known = labels[run.start : run.stop] if is_labelled else None
        return partial(_batches, kind, dtype, [top / path for path in some], some, known)

    def batches() -> Iterator[Batch]:
        for start in range(0, len(paths), step := 10_000):
            yield from reader(range(start, start + step))()

    def parts() -> list[Part]:
        return [Part(top / paths[run.start], reader(run)) for run in contents.runs(len(paths))]

    return Foreign(_title(kind), batches, request.spec or spec, count=len(paths), parts=parts)


def _takes_names(spec: Spec | None) -> bool:
    """Whether the user wants labels as text, or numbers the classes in a way of their own."""
    column = spec.get("label") if isinstance(spec, dict) else None
    return isinstance(column, Column) and bool(column.classes or column.dtype == "str")


def _batches(
    key: str, dtype: str, files: Sequence[Location], paths: list[str], labels: list[Any] | None
) -> Iterator[Batch]:
    done = 0
    for batch in contents.in_batches(files, dtype):
        rows = slice(done, done := done + len(batch))
        found = {key: media.chunk_of(dtype, batch), "path": paths[rows]}
        yield found if labels is None else found | {"label": labels[rows]}

"""Images, audio, video or other files, an element for each, with a label from its class folder."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from colsnap.codecs.aliases import Batch
from colsnap.codecs.column import Column
from colsnap.engine.storage import Location
from colsnap.errors import FormatError
from colsnap.formats import recognise, table
from colsnap.formats.base import media, splits
from colsnap.formats.base.foreign import Foreign, Part, Request
from colsnap.formats.loose import contents, described, layout

_log = logging.getLogger("colsnap")
_FILES_PER_TABLE = 4
_NO_TEXT = re.compile("[\\udc80-\\udcff]")  # how Python spells such bytes in a name


def open_tree(top: Location, paths: list[str], request: Request) -> Foreign | None:
    """The files at these paths below `top`. None if they are files of many elements each."""
    tables = [path for path in paths if path.rpartition("/")[2] in described.NAMES]
    others = [path for path in paths if path.rpartition("/")[2] not in described.NAMES]
    kinds = Counter(map(media.kind_of, others))
    is_described = bool(others and tables) and described.names_files(top / tables[0], request)
    if request.format is not None:
        kind = request.format.removesuffix("s")
    elif (told := _described_kind(kinds) if is_described else _kind(top, others, kinds)) is None:
        return None
    else:
        kind = told
    if tables and others and not is_described and request.format is None:
        raise FormatError(f"{top / tables[0]} has no column file_name, to say what a row is about")
    others = others if is_described else paths
    if not (taken := [path for path in others if kind in ("file", media.kind_of(path))]):
        raise FormatError(f"{top} holds no {_title(kind)}")
    chosen = layout.choose(taken, request.split, top)
    if is_described and (own := [t for t in tables if chosen.takes(t) or not chosen.mark(t)]):
        if "" not in (marks := set(map(chosen.mark, own))) and (bare := chosen.wanted - marks):
            raise FormatError(
                f"{top} has no metadata in {min(bare)!r}; convert each split on its own"
            )
        return replace(
            described.read(top, own, chosen, kind, request), kind=f"{_title(kind)} with metadata"
        )
    recognise.check_options(request, _title(kind))
    if left := len(others) - len(taken):
        example = top / next(path for path in others if media.kind_of(path) != kind)
        _log.warning("left out what is no %s: %d in all, such as %s", kind, left, example)
    return _by_class(top, taken, chosen, kind, request)


def _title(kind: str) -> str:
    return "files" if kind == "file" else f"{kind} files"


def _described_kind(kinds: Counter[str | None]) -> str:
    found = [kind for kind in kinds if kind]
    return found[0] if len(found) == 1 and 2 * kinds[found[0]] >= kinds[None] else "file"


def _kind(top: Location, paths: list[str], kinds: Counter[str | None]) -> str | None:
    """What the files are, which also names their column. None if they are not for this module."""
    rest = [path for path in paths if not media.kind_of(path)]
    if len(rest) < len(paths) and _media_prevail(top, paths, rest):
        found = sorted(kind for kind in kinds if kind)
        if len(found) > 1:
            raise FormatError(
                f"{top} holds {' and '.join(found)} files; choose with format= (--format), which "
                f"may be {', '.join(map(repr, found))}, or 'files' for all"
            )
        return found[0]
    if not paths or not layout.has_classes(paths) or layout.Layout(-1).mark(paths[0]):
        return None
    samples = {path.rpartition(".")[2]: path for path in rest}.values()  # one of each suffix
    if any(claim and "text" not in claim.names for claim in map(table.by_suffix, samples)):
        return None
    return None if any(_is_binary_data(top / path) for path in islice(samples, 8)) else "file"


def _media_prevail(top: Location, paths: list[str], rest: list[str]) -> bool:
    """Captions and lists of labels may lie beside pictures, and figures beside tables."""
    stems = {path.rpartition(".")[0] for path in paths if media.kind_of(path)} if rest else set()
    alone = [path for path in rest if path.rpartition(".")[0] not in stems]
    tables = [p for p in alone if (claim := table.by_suffix(p)) and "text" not in claim.names]
    is_named = any(path.startswith("data/") or splits.words_in(path) for path in tables)
    if is_named and (top / "README.md").exists():
        return False
    return len(paths) - len(rest) >= max(len(alone), _FILES_PER_TABLE * len(tables))


def _is_binary_data(file: Location) -> bool:
    format = recognise.format_of_file(file)
    return format is not None and not format.text_options


def _by_class(
    top: Location, every: list[str], chosen: layout.Layout, kind: str, request: Request
) -> Foreign:
    paths = list(filter(chosen.takes, every))
    if odd := next((p for p in paths if not p.isascii() and _NO_TEXT.search(p)), None):
        raise FormatError(f"the name of {top / odd} is not UTF-8, so it can be no path; rename it")
    classes = layout.classes_of(every, chosen)
    names = sorted(set(classes.values()))
    numbers = {name: number for number, name in enumerate(names)}
    by_folder = {folder: numbers[name] for folder, name in classes.items()}
    labels = [by_folder.get(path.rpartition("/")[0]) for path in paths]
    dtype = "bytes" if kind == "file" else kind
    spec = {kind: Column(dtype), "path": Column("str")}
    if is_labelled := labels.count(None) < len(labels):
        spec["label"] = Column("int64", optional=None in labels, classes=names)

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


def _batches(
    key: str,
    dtype: str,
    files: Sequence[Location],
    paths: list[str],
    labels: list[int | None] | None,
) -> Iterator[Batch]:
    done = 0
    for batch in contents.in_batches(files, dtype):
        rows = slice(done, done := done + len(batch))
        found = {key: media.chunk_of(dtype, batch), "path": paths[rows]}
        yield found if labels is None else found | {"label": labels[rows]}

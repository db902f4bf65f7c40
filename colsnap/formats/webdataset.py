"""WebDataset tars: neighbouring files with one key are an element. Nothing is extracted."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import Any, TypeAlias

from colsnap.codecs import json_text
from colsnap.codecs.aliases import Batch
from colsnap.codecs.column import Column
from colsnap.engine.storage import Location
from colsnap.errors import FormatError, SpecError, UsageError
from colsnap.formats.base import media, splits, tars
from colsnap.formats.base.foreign import Foreign, Part, Request, Restart, each_file
from colsnap.formats.base.streams import BATCH_BYTES

KEY = "__key__"
MAX_SUFFIXES = 1000

_Sample: TypeAlias = dict[str, Any]
_Suffixes: TypeAlias = dict[str, None]  # in the order in which they came

_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_ABOUT_THE_TAR = re.compile(r"__[^/]*__($|/)")
_REMEMBERED_KEYS = 100_000
_HINT = "a WebDataset has the files of one key side by side, as `tar --sort=name` puts them"


def recognises(file: Location, head: bytes) -> bool:
    """Whether this is a tar. Any can be read as a WebDataset."""
    return tars.is_tar(file, head)


def read(request: Request) -> Foreign:
    """Tars end to end, with a column for each suffix and one for the key."""
    files, spec = request.files, request.spec
    title = "WebDataset" if len(files) == 1 else f"WebDataset, {len(files):,} files"
    is_chosen = request.split is not None
    if spec is not None:
        if not isinstance(spec, dict) or not all(isinstance(c, Column) for c in spec.values()):
            raise SpecError("the spec of a WebDataset must be a dict with a column for each suffix")
        given = spec, is_chosen
        batches, parts = partial(_specified, files, *given), each_file(_specified, files, *given)
        return Foreign(title, batches, spec, parts=parts)
    seen = _note({KEY: None}, next(_groups(files, is_chosen), []))
    if any(column not in (KEY, *seen) for column in request.columns or ()):
        seen.update(_suffixes_in(files))

    def learn(map_files: Callable[[Any, Any], Iterable[_Suffixes]]) -> None:
        # Workers finish in any order, which must not change that of the columns.
        found = map_files(_suffixes_in, [[file] for file in files])
        seen.update(dict.fromkeys(sorted(set(chain.from_iterable(found)))))

    def guessed_parts() -> list[Part]:
        return [Part(file, partial(_guessed, [file], dict(seen), is_chosen)) for file in files]

    batches = partial(_guessed, files, seen, is_chosen)
    return Foreign(title, batches, parts=guessed_parts, learn=learn)


def _members(file: Location, with_data: bool) -> Iterator[tuple[str, str, bytes]]:
    """The key, suffix and bytes of each file, by the rules of the webdataset library."""
    found = skipped = False
    for member, data in tars.members(file, with_data):
        if not (match := _NAME.fullmatch(name := member.name)) or _ABOUT_THE_TAR.match(name):
            skipped |= member.isreg()
        elif member.isreg():
            found = True
            yield match[1], match[2].lower(), data
        elif member.issym() or member.islnk():
            raise FormatError(
                f"{file}: {name!r} is a link, and links are never followed; "
                "make the tar with --dereference and --hard-dereference"
            )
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


def _of_one_split(file: Location) -> Iterator[_Sample]:
    """The samples of a tar, which is refused if it is a packed folder of `train` and `test`."""
    found: set[str] = set()
    for sample in _samples([file]):
        found.update(_split_of(sample[KEY].rpartition("/")[0]))
        if len(found) > 1:
            raise UsageError(
                f"{file} holds folders of the splits {sorted(found)}; unpack it to choose one, or "
                "give split='all' (--split all)"
            )
        yield sample


@lru_cache(4096)
def _split_of(folder: str) -> set[str]:
    return splits.meanings_in(splits.plain_in(folder))


def _groups(files: Sequence[Location], is_chosen: bool) -> Iterator[list[_Sample]]:
    group: list[_Sample] = []
    size = 0
    for sample in _samples(files) if is_chosen else chain.from_iterable(map(_of_one_split, files)):
        group.append(sample)
        if (size := size + sum(map(len, sample.values())) + 512) >= BATCH_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _guessed(files: Sequence[Location], seen: _Suffixes, is_chosen: bool) -> Iterator[Batch]:
    """Batches of the suffixes in `seen`. At any other, it learns them all and restarts."""
    for group in _groups(files, is_chosen):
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


def _specified(
    files: Sequence[Location], spec: dict[str, Column], is_chosen: bool
) -> Iterator[Batch]:
    for group in _groups(files, is_chosen):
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

"""Decides what an export or a preview may replace, and replaces it.

The rule: the one regular file that the user named, unless the command reads it; or a folder that
is provably an untouched export. The proof is a hidden name in that folder, which holds a
checksum of all the files. Under that name lies a valid data file with no elements, so a reader
that does not pass over hidden names finds no extra rows.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from xxhash import xxh3_128, xxh3_128_hexdigest

from colsnap.engine.catalog import versions
from colsnap.engine.storage import Entry, Location, staging
from colsnap.errors import ExistsError, UsageError
from colsnap.formats.base.folders import UPLOAD_RECORD
from colsnap.formats.base.streams import Piece

_PROOF = re.compile(r"\.colsnap-[0-9a-f]{32}")
_LEFT_BY_SYSTEMS = re.compile(r"\.DS_Store|Thumbs\.db|desktop\.ini|_SUCCESS|\._[^/]*")
_READ_STEP = 8 << 20


class Output(NamedTuple):
    """Where a command is to write.

    Attributes:
        overwrite: whether the user asked to replace what is there.
        sources: the files and folders that the command reads.
    """

    place: Location
    overwrite: bool
    sources: Sequence[Location] = ()


class _Old(NamedTuple):
    """What is at a place and may go, by path. Of the files in a folder, the checksums are known."""

    contents: dict[str, Entry]
    checksums: dict[str, str]


def write_file(output: Output, pieces: Iterable[Piece]) -> None:
    """Make one file appear whole."""
    old = _replaceable(output, by_folder=False)
    with staging.drafted(output.place) as draft:
        draft.write(pieces)
        _install(draft, output, old, {})


def write_folder(
    output: Output, files: Mapping[str, Iterable[Piece]], blank: Iterable[Piece], blank_name: str
) -> None:
    """Make a folder of these files appear whole, with the proof that lets it be replaced later.

    Args:
        blank: the contents of a data file with no elements.
        blank_name: if given, the proof is a folder, which holds the blank under this name.
    """
    old = _replaceable(output, by_folder=True)
    with staging.drafted(output.place) as draft:
        checksums = {path: _write(draft / path, pieces) for path, pieces in files.items()}
        proof = f"{_proof_of(checksums)}/{blank_name}".rstrip("/")
        _install(draft, output, old, checksums | {proof: _write(draft / proof, blank)})


def _write(file: Location, pieces: Iterable[Piece]) -> str:
    """Write a file, and give its checksum."""
    checksum = xxh3_128()

    def counted() -> Iterator[Piece]:
        for piece in pieces:
            checksum.update(piece)  # type: ignore[arg-type]  # an array is a buffer too
            yield piece

    file.parent.make_folder()
    file.write(counted())
    return checksum.hexdigest()


def _checksum(file: Location) -> str:
    checksum = xxh3_128()
    with file.doing("read"), file.stream() as stream:
        while data := stream.read(_READ_STEP):
            checksum.update(data)
    return checksum.hexdigest()


def _proof_of(checksums: Mapping[str, str]) -> str:
    return f".colsnap-{xxh3_128_hexdigest(json.dumps(checksums, sort_keys=True).encode())}"


def _install(draft: Location, output: Output, old: _Old, checksums: dict[str, str]) -> None:
    place = output.place
    if place.contents() != old.contents:  # writing the draft may have taken hours
        old = _replaceable(output, by_folder=draft.is_folder())
    for path in filter(_LEFT_BY_SYSTEMS.fullmatch, old.contents):  # they are not colsnap's
        if not (draft / path).exists():
            (draft / path).write([(place / path).read()])
    if not place.is_remote or not (checksums or old.checksums):
        staging.install(draft, place, old.contents)
        return
    # An upload that stops leaves old files beside new ones. This record proves both to a retry.
    record = place / UPLOAD_RECORD
    record.replace(json.dumps([*old.checksums.items(), *checksums.items()]).encode())
    staging.install(draft, place, old.contents.keys() - {UPLOAD_RECORD})
    record.delete()


def _replaceable(output: Output, by_folder: bool) -> _Old:
    """What is at the output's place. Raises unless all of it may go."""
    place = output.place
    if place.parent.name in ("shards", "versions") and versions.numbers(place.parent.parent):
        raise ExistsError(f"{place} is part of a dataset; choose another path")
    if not place.can_list or (entry := place.entry()) is None:
        return _Old({}, {})
    if entry.kind == "other":
        raise ExistsError(f"{place} is a pipe, a device or the like; name a regular file")
    if entry.kind == "file":
        _refuse_source(place, output.sources)
    elif not place.names():
        if by_folder:
            return _Old({"": entry}, {})
        raise ExistsError(f"{place} is a folder; name a file")
    if not output.overwrite:
        raise ExistsError(f"{place} exists; choose another path, or ask to overwrite it")
    return _Old({"": entry}, {}) if entry.kind == "file" else _earlier_export(place, by_folder)


def _refuse_source(file: Location, sources: Iterable[Location]) -> None:
    identity = file.identity()
    for source in (s for s in sources if s.can_list and s.is_remote == file.is_remote):
        for path in source.contents() if source.is_folder() else [""]:
            if (source / path).identity() == identity:
                raise UsageError(f"{file} is part of the source, so it is not overwritten")


def _earlier_export(folder: Location, by_folder: bool) -> _Old:
    def refusal(why: str) -> ExistsError:
        return ExistsError(
            f"{folder} is not overwritten: {why}. Delete it yourself, or choose another path"
        )

    names = folder.names()
    if not any(map(_PROOF.fullmatch, names)) and UPLOAD_RECORD not in names:
        raise refusal(f"it holds {names[0]!r}, which no export wrote, as far as colsnap can tell")
    contents = folder.contents()
    parents = {path[: at.start()] for path in contents for at in re.finditer("/|^", path)}
    files = []
    for path, entry in contents.items():
        is_clutter = _LEFT_BY_SYSTEMS.fullmatch(path)
        if entry.kind == "file" and not is_clutter:
            files.append(path)
        elif not (by_folder if entry.kind == "file" else path in parents and not is_clutter):
            raise refusal(f"it holds {path!r}, which no export wrote")
    checksums = {path: _checksum(folder / path) for path in files if path != UPLOAD_RECORD}
    if _is_recorded(folder, checksums) if UPLOAD_RECORD in names else _is_proven(checksums):
        return _Old(contents, checksums)
    data = (path for path in files if not _PROOF.match(path))
    newest = max(data, key=lambda path: contents[path].modified, default=names[0])
    raise refusal(
        "since it was exported, it has lost a file or gained data which no export wrote "
        f"(the last to change was {newest!r})"
    )


def _is_proven(checksums: dict[str, str]) -> bool:
    """Whether one of these files is the proof of all the others."""
    data = {p: checksum for p, checksum in checksums.items() if not _PROOF.match(p)}
    proofs = [path.partition("/")[0] for path in checksums.keys() - data.keys()]
    return proofs == [_proof_of(data)]


def _is_recorded(folder: Location, checksums: dict[str, str]) -> bool:
    """Whether an unfinished upload has noted each of these files as old or new."""
    with suppress(ValueError, TypeError):
        recorded = set(map(tuple, json.loads((folder / UPLOAD_RECORD).read())))
        return recorded.issuperset(pair for pair in checksums.items() if pair[0])
    return False

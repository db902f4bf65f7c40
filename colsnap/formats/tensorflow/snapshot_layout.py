"""Finds a tf.data snapshot in a folder, and reads what it says about itself."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from google.protobuf import text_format

from colsnap.codecs.protobuf import proto
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, FormatError, UsageError
from colsnap.formats.tensorflow.tf_messages import messages

METADATA, SPEC = "snapshot.metadata", "dataset_spec.pb"
_SHARD_NAME, _FILE_NAME = re.compile(r"[0-9]+\.shard"), re.compile(r"([0-9]+)\.snapshot")
_CHUNK_NAME = re.compile(r"chunk_([0-9]+)_([0-9]+)_(-?[0-9]+)")


@dataclass
class Layout:
    """One finished snapshot."""

    kind: str
    folder: Location
    version: int
    shards: list[list[Location]]  # read in turns; each is its files in order
    spec: bytes | None  # a StructuredValue
    dtypes: list[int] = field(default_factory=list)
    count: int | None = None
    shard_counts: list[int] = field(default_factory=list)  # negative where unknown
    metadata: dict[str, Any] = field(default_factory=dict)
    may_hold_positions: bool = False

    @property
    def files(self) -> list[Location]:
        """The data files of all shards."""
        return [file for files in self.shards for file in files]

    def check_counts(self, counts: list[int]) -> None:
        """Raise unless the numbers of elements that the shards held are those that are stated."""
        for files, found, stated in zip(self.shards, counts, self.shard_counts, strict=False):
            if 0 <= stated != found:
                raise CorruptError(f"{files[0]} holds {found} elements, but its name says {stated}")
        if self.count not in (None, sum(counts)):
            ends = [f"{files[-1]} ends at offset {files[-1].size()}" for files in self.shards[:8]]
            raise CorruptError(
                f"{self.folder / METADATA} says {self.count} elements, but the files hold "
                f"{sum(counts)}: one is missing or changed ({', '.join(ends) or 'there are none'})"
            )


def shard_id(file: Location) -> int:
    """The number in the name of a data file's shard folder."""
    return int(file.parent.name.removesuffix(".shard"))


def find(folder: Location) -> Layout | None:
    """The snapshot that a root, hash or run folder stands for. None if there is no sign of one."""
    if (folder / METADATA).exists():
        return _read(folder)
    names = folder.names()
    holds_data = any(_SHARD_NAME.fullmatch(name) or _FILE_NAME.fullmatch(name) for name in names)
    if (holds_data or not names) and (folder.parent / METADATA).exists():
        layout = _read(folder.parent)
        if (run := layout.metadata.get("run_id")) != folder.name:
            raise UsageError(f"{folder} is not the finished run of its snapshot, which is {run!r}")
        return layout
    found = [folder / name for name in names if (folder / name / METADATA).exists()]
    if len(found) > 1:
        listed = ", ".join(map(str, found))
        raise UsageError(f"{folder} holds {len(found)} snapshots; choose one of {listed}")
    if not found and (holds_data or SPEC in names):
        raise CorruptError(f"{folder} holds part of a snapshot, but its {METADATA} is missing")
    return _read(found[0]) if found else None


def _read(folder: Location) -> Layout:
    file = folder / METADATA
    data = file.read()
    if data.lstrip().startswith((b"element_spec", b"compression")):
        return _read_distributed(folder, data)
    try:
        stored = proto.parse(messages.Metadata, data)
    except ValueError as error:
        raise CorruptError(f"{file} is damaged: {error}") from None
    if not stored.finalized:
        raise CorruptError(f"{file} marks the snapshot as unfinished: its writer stopped early")
    if not re.fullmatch(r"\w[\w.-]{0,200}", stored.run_id):
        raise CorruptError(f"{file} is damaged: it names the run {stored.run_id!r:.80}")
    if stored.version not in (0, 1, 2):
        raise FormatError(f"{file} is of version {stored.version}; versions 0, 1 and 2 are read")

    run = folder / stored.run_id
    # Copying can drop an empty run's folder. Only `save`, which has no hash, says that it is empty.
    if not run.exists() and (stored.num_elements or stored.graph_hash):
        raise CorruptError(f"{run} is missing, though {file} names it as the run")
    names = run.names() if run.exists() else []
    if numbered := _data_files(run, names):
        _check_numbering(run, list(numbered), "file")
        kind, shards = "legacy snapshot", [list(numbered.values())]
    else:
        kind = "Dataset.snapshot" if stored.graph_hash else "Dataset.save"
        shards = [_shard_files(run / name) for name in names if _SHARD_NAME.fullmatch(name)]
    facts = {key: getattr(stored, key) for key in ("run_id", "graph_hash", "creation_timestamp")}
    return Layout(
        f"tf.data {kind}, version {stored.version}",
        folder,
        stored.version,
        shards,
        (folder / SPEC).read() if (folder / SPEC).exists() else None,
        dtypes=list(stored.dtype),
        count=stored.num_elements if stored.num_elements > 0 else None,
        metadata={key: value for key, value in facts.items() if value},
        may_hold_positions=kind == "Dataset.snapshot",
    )


def _data_files(folder: Location, names: list[str]) -> dict[int, Location]:
    matches = filter(None, map(_FILE_NAME.fullmatch, names))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches))


def _shard_files(shard: Location) -> list[Location]:
    if not (files := _data_files(shard, shard.names())):
        raise CorruptError(f"{shard} is missing its .snapshot file")
    return list(files.values())


def _check_numbering(folder: Location, numbers: list[int], what: str) -> None:
    for expected, number in enumerate(numbers):
        if number != expected:
            raise CorruptError(f"{folder} is missing its {what} number {expected}")


def _read_distributed(folder: Location, text: bytes) -> Layout:
    stored = messages.DistributedMetadata()
    try:
        text_format.Parse(text.decode(), stored, allow_unknown_field=True)
    except (text_format.ParseError, ValueError) as error:
        raise CorruptError(f"{folder / METADATA} is damaged: {str(error)!r:.200}") from None
    if (folder / "ERROR").exists():
        raise CorruptError(f"{folder} is unfinished: its ERROR file says that the save failed")
    if not (folder / "DONE").exists():
        raise CorruptError(f"{folder} is unfinished: it has no DONE file")
    home = folder / "chunks"
    matches = filter(None, map(_CHUNK_NAME.fullmatch, home.names()))
    chunks = sorted((int(m[2]), int(m[1]), int(m[3]), home / m[0]) for m in matches)
    indexes = defaultdict(list)
    for index, stream, _, _ in chunks:
        indexes[stream].append(index)
    for stream, numbers in indexes.items():
        _check_numbering(home, numbers, f"stream {stream}'s chunk")
    counts = [count for _, _, count, _ in chunks]
    return Layout(
        "tf.data distributed_save",
        folder,
        2,
        [[file] for *_, file in chunks],
        stored.element_spec or (folder / SPEC).read(),
        count=sum(counts) if min(counts, default=0) >= 0 else None,
        shard_counts=counts,
    )

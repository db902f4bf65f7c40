"""Receipts: what one task of a parallel write has put on the disk, before the commit joins it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

from colsnap.codecs import nest
from colsnap.codecs.aliases import Batch, Element, Spec
from colsnap.codecs.column import Column
from colsnap.engine.catalog import builds, versions
from colsnap.engine.catalog.group import ShardEntry, WrittenShard
from colsnap.engine.catalog.lists import SHARD_NAME
from colsnap.engine.catalog.manifest import Manifest, seal, unseal
from colsnap.engine.storage import Location
from colsnap.engine.write.batches import write_batch
from colsnap.engine.write.intake import Compression, Intake
from colsnap.engine.write.sink import Sink
from colsnap.errors import (
    ConflictError,
    CorruptError,
    ExistsError,
    NotFoundError,
    SpecError,
    UsageError,
)

Join: TypeAlias = Callable[[Manifest | None, Spec | None, list[WrittenShard]], Manifest]

_SHARD_NAME = re.compile(SHARD_NAME)


def names(root: Location) -> set[str]:
    """The names of the receipts in that folder."""
    return {
        file.name.partition(".")[0] for file in builds.files(root) if file.name.endswith(".receipt")
    }


@dataclass(frozen=True)
class Receipt:
    """Shards that are synced, and that no manifest names yet.

    Attributes:
        specs: the spec after the first element or batch, and the last if that is wider.
        inputs: the files that the task read, with stamps that tell whether they have changed.
    """

    specs: list[Spec]
    shards: list[WrittenShard]
    inputs: dict[str, str] = field(default_factory=dict)

    @property
    def spec(self) -> Spec | None:
        """The spec that holds all the elements, or None if nothing has fixed one."""
        return self.specs[-1] if self.specs else None

    @property
    def count(self) -> int:
        """The number of elements."""
        return sum(shard.entry.rows for shard in self.shards)

    @property
    def names(self) -> list[str]:
        """The shards' names."""
        return [shard.entry.name for shard in self.shards]

    def encode(self) -> bytes:
        """The receipt's file."""
        specs = list(map(nest.to_json, self.specs))
        return seal({"specs": specs, "shards": self.shards, "inputs": self.inputs})

    @classmethod
    def decode(cls, data: bytes) -> Receipt:
        """The inverse of `encode`."""
        stored = unseal(data, "a receipt")
        try:
            shards = [WrittenShard(ShardEntry(*entry), *rest) for entry, *rest in stored["shards"]]
            if not all(_SHARD_NAME.fullmatch(shard.entry.name) for shard in shards):
                raise ValueError("a shard's name is not one that colsnap gives")
            return cls(list(map(nest.from_json, stored["specs"])), shards, stored.get("inputs", {}))
        except (KeyError, TypeError, ValueError) as error:
            raise CorruptError(f"a receipt is not valid: {error!r:.300}") from None


def receipt_file(root: Location, name: str) -> Location:
    """Where the receipt of this name is."""
    return builds.folder(root) / f"{name}.receipt"


def read(root: Location, name: str) -> Receipt | None:
    """A receipt, or None if it is missing or damaged."""
    with suppress(NotFoundError, CorruptError):
        return Receipt.decode(receipt_file(root, name).read())
    return None


def publish(root: Location, name: str, receipt: Receipt) -> Receipt:
    """Give a receipt its name. Of two tasks that race, the later takes the other's shards."""
    try:
        receipt_file(root, name).publish(receipt.encode())
    except ExistsError:
        if (earlier := read(root, name)) and earlier.names != receipt.names:
            delete_shards(root, receipt)
            return earlier
    except NotFoundError:  # the build has ended without this task
        delete_shards(root, receipt)
        raise
    return receipt


def delete_shards(root: Location, receipt: Receipt) -> None:
    """Remove the shards of a receipt that will never be committed."""
    for name in receipt.names:
        versions.shard_file(root, name).delete()


def is_intact(root: Location, receipt: Receipt) -> bool:
    """Whether a receipt's shards are all still there."""
    with suppress(NotFoundError):
        entries = [shard.entry for shard in receipt.shards]
        return all(versions.shard_file(root, e.name).size() == e.size for e in entries)
    return False


@dataclass(frozen=True)
class Recipe:
    """How every task of one parallel write makes its shards. The fields are `Writer`'s."""

    root: Location
    spec: Spec | None
    enforced: bool
    compression: Compression
    shard_size: int

    def check_shared(self) -> None:
        """Refuse to work on a machine whose folder of this name is not the driver's."""
        if not self.root.is_remote and not builds.folder(self.root).exists():
            raise UsageError(f"a worker cannot see {self.root}; use a shared volume or a bucket")

    def fill(self, sink: Sink, values: Iterable[Element | Batch], batched: bool) -> Receipt:
        """Write elements or batches to a sink, which still owns the shards afterwards."""
        intake = Intake(sink, self.spec, self.enforced, 0, self.compression)
        write, rest = partial(write_batch, intake) if batched else intake.write, iter(values)
        specs: list[Any] = []
        for value in islice(rest, 1):
            write(value)
            specs.append(intake.spec)
        for value in rest:
            write(value)
        intake.drain()
        if specs and specs != [intake.spec]:
            # Arrow input can make a column start over in pages.
            specs = [*specs, intake.spec] if _fit(specs, intake.spec) else [intake.spec]
        return Receipt(specs, sink.flush())

    def write(self, values: Iterable[Element | Batch], batched: bool) -> Receipt:
        """Write shards for a later commit."""
        with closing(Sink(self.root, self.shard_size)) as sink:
            receipt = self.fill(sink, values, batched)
            if receipt.shards:
                (self.root / "shards").sync()  # a receipt must not outlast its shards' names
            sink.release()
            return receipt


class Misfit(SpecError):
    """The specs of two tasks cannot be joined."""


def join(
    spec: Spec | None, receipts: Sequence[Receipt], first: int, title: Callable[[int], str]
) -> Receipt:
    """Receipts end to end, from element `first` on, under a spec that holds `spec` and them all.

    Raises:
        Misfit: two of them do not fit each other. `title` names each by its position.
    """
    inputs: dict[str, str] = {}
    for number, receipt in enumerate(receipts):
        for name, stamp in receipt.inputs.items():
            inputs[name] = stamp if inputs.get(name, stamp) == stamp else "changed meanwhile"
        for own in receipt.specs:
            try:
                spec = _widened(spec, own, first)
            except SpecError as error:
                rivals = (n for n in range(number) if not _fit(receipts[n].specs[-1:], own))
                rival = next(map(title, rivals), "the dataset")
                raise Misfit(f"{title(number)} does not fit {rival}: {error}") from None
        first += receipt.count
    shards = [shard for receipt in receipts for shard in receipt.shards]
    return Receipt([] if spec is None else [spec], shards, inputs)


def commit(
    root: Location, operation: str, whole: Receipt, change: Join, since: int = 0
) -> Manifest:
    """Publish `change(newest version, spec, shards)`, unless a twin of this job has done so.

    `since` is a version that is known to have none of the shards.
    """

    def once(base: Manifest | None) -> Manifest:
        if base and not base.latest_shard_names(since).isdisjoint(whole.names):
            raise ConflictError(f"another build has committed some of these splits to {root}")
        return change(base, whole.spec, whole.shards)

    try:
        return versions.commit(root, operation, once, whole.names)
    except ConflictError:
        if manifest := landed(root, whole):
            return manifest
        raise


def landed(root: Location, whole: Receipt) -> Manifest | None:
    """The newest version, if it has these shards."""
    newest = versions.latest(root) if whole.shards else None
    return newest if newest and newest.shard_names.issuperset(whole.names) else None


def _fit(specs: list[Spec], other: Spec | None) -> bool:
    with suppress(SpecError):
        return other is None or all(nest.join_specs(spec, other) is not None for spec in specs)
    return False


def _widened(spec: Spec | None, other: Spec, first: int) -> Spec:
    """Join in the spec of a task, whose element 0 is element `first` of the dataset."""

    if other == spec and nest.flatten(other) == nest.flatten(spec):  # a tuple ignores its names
        return spec

    def settle(was: Column | None, theirs: Column, now: Column) -> Column:
        widened = {
            "variable_since": was
            and was.dtype is not None
            and was.shape != now.shape
            and not now.is_json,
            "optional_since": was and was.optional != now.optional,
        }
        causes: dict[str, Any] = {}
        for cause, is_wider in widened.items():
            causes[cause] = getattr(was, cause, None)
            if causes[cause] is None and (was is None or was != now):
                own = getattr(theirs, cause)
                causes[cause] = first + own if own is not None else first if is_wider else None
        return replace(now, **causes)

    joined = other if spec is None else nest.join_specs(spec, other)
    after = list(nest.flatten(joined).values())
    before = [None] * len(after) if spec is None else nest.match(joined, spec)
    settled: Spec = nest.unflatten(joined, map(settle, before, nest.match(joined, other), after))
    return settled

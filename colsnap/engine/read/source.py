"""What a dataset reads from: stored shards, or a view of other sources."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from xxhash import xxh3_128_hexdigest

from colsnap.codecs import nest
from colsnap.codecs.aliases import Element, FlatBatch, Key, Rows, Spec
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import Column
from colsnap.codecs.forms import fit, rows
from colsnap.codecs.tensors import Array
from colsnap.engine.catalog.manifest import Manifest
from colsnap.engine.read.ahead import Need
from colsnap.engine.read.elements import Outdated
from colsnap.engine.read.leaves import Leaf, Loaded, stored_length
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, NotFoundError, UsageError
from colsnap.index.identity import Identity, joint_stamps
from colsnap.index.lanes import Spread
from colsnap.index.orders import order_of
from colsnap.index.picks import Picks, as_array
from colsnap.index.shuffle import Order
from colsnap.lazy import cached_property

STEP_BYTES = 1 << 24
"""About how much `chunks` holds at a time where it has to copy."""

_MAX_GATHERED = 1 << 18  # values in one gather, which needs some 100 bytes of scratch for each


class Origin(NamedTuple):
    """A stored version that a source reads, and the stored names of the columns that it needs."""

    root: Location
    manifest: Manifest
    stored_names: list[str]


KnownRuns: TypeAlias = dict[int, tuple[int, Rows]]
"""For each run of a source that has been read: its first element's number, and its elements."""


class Source(ABC):
    """Elements by number. Immutable, safe across threads and forks, and cheap to pickle.

    Callers check the indices. Where a method takes `copy`, arrays are then the caller's own, and
    without it they may be read-only views of the files.

    Attributes:
        fingerprint: the same wherever the same elements come in the same order, whichever
            columns they have.
        nbytes: about how large the elements are in all.
        copy: whether the user wants copies.
        ends: where each run of elements ends that `elements` serves.
        nest: puts the entries of a flat batch into the spec's nesting.
    """

    def __init__(
        self, spec: Spec, count: int, fingerprint: str, nbytes: int, copy: bool = True
    ) -> None:
        self.spec, self.count, self.fingerprint, self.nbytes = spec, count, fingerprint, nbytes
        self.columns: dict[str, Column] = nest.flatten(spec)
        self.metadata: dict[str, Any] = {}
        self.copy, self.ends, self.nest = copy, [count], nest.builder(spec)
        self.most_gathered = max(1024, _MAX_GATHERED // max(1, len(self.columns)))

    @cached_property
    def signature(self) -> str:
        """The same for sources whose flat batches are alike. Equal specs may differ in order."""
        return repr(self.spec)

    @cached_property
    def identity(self) -> Identity:
        """What a saved state records of the elements."""
        origins = self.origins()
        stamps = joint_stamps(origin.manifest.changed for origin in origins)
        read = {name for origin in origins for name in origin.stored_names}
        return Identity.of(self.fingerprint, stamps, sorted(read))

    @property
    def contents(self) -> str:
        """As `fingerprint`, but it also differs where a column that is read has other values."""
        stamps = self.identity.get("changed", {})
        own = [stamps[name] for name in self.identity.read if name in stamps]
        return (
            xxh3_128_hexdigest(repr([self.fingerprint, own]).encode()) if own else self.fingerprint
        )

    @abstractmethod
    def take(self, indices: Array, copy: bool) -> FlatBatch:
        """The elements at an int64 array of indices, which is not empty."""

    @abstractmethod
    def origins(self) -> list[Origin]:
        """Each stored dataset that the elements come from."""

    def read_range(self, start: int, stop: int, copy: bool) -> FlatBatch:
        """Consecutive elements, of which there is at least one."""
        return self.take(np.arange(start, stop), copy)

    def read(self, picks: Picks, copy: bool | None = None) -> FlatBatch:
        """Any number of elements, in whichever way suits. `copy` defaults to the user's choice."""
        copy, step = self.copy if copy is None else copy, self.most_gathered
        if type(picks) is range and picks.step == 1 and picks:
            return self.read_range(picks.start, picks.stop, copy)
        if 0 < len(picks) <= step:
            return self.take(as_array(picks), copy)
        steps = (
            self.take(as_array(picks[at : at + step]), copy) for at in range(0, len(picks), step)
        )
        return rows.collect(steps, len(picks), self.columns.values())

    def __getitem__(self, index: int) -> Element:
        return self.nest(batch[0] for batch in self.read_range(index, index + 1, self.copy))

    def elements(self, run: int, known: KnownRuns) -> tuple[int, Rows]:
        """Where a run starts, and its elements from there. A source may keep that in `known`."""
        return 0, self

    def only(self, names: Collection[str]) -> Source:
        """The same elements with only the columns of these names."""
        return self if len(names) == len(self.columns) else self._without_others(names)

    def _without_others(self, names: Collection[str]) -> Source:
        raise NotImplementedError  # for a source of one column, which is never asked

    def one_column(self, key: Key | None) -> str:
        """The name of the column that a user's key stands for. None stands for the only one."""
        if type(key) is str and key in self.columns and "/" not in key:
            return key
        names = list(self.columns) if key is None else nest.resolve(self.spec, key)
        if len(names) != 1:
            raise UsageError(f"this needs one column, and {key!r} stands for {names[:50]}")
        return names[0]

    def leaf(self, index: int, name: str) -> Leaf:
        """One value of one element. This reads all of it, so a source that can does better."""
        return Loaded(
            self.only([name]).read_range(index, index + 1, True)[0][0], self.columns[name]
        )

    def lengths(self, name: str, picks: Picks) -> Array:
        """The first dimension of some rows of a column, as a new array. 0 for a None."""
        column = self.columns[name]
        fixed = column.dims[0] if column.dims and not column.optional else None
        if fixed is not None or column.dtype is None or not len(picks):
            return np.full(len(picks), fixed or 0, np.int64)
        return self._varying_lengths(name, picks)

    def _varying_lengths(self, name: str, picks: Picks) -> Array:
        """This reads the values, so a source that can does better."""
        alone = self.only([name])
        step, found = alone.step(), np.zeros(len(picks), np.int64)
        for at in range(0, len(picks), step):
            (values,) = alone.read(picks[at : at + step], False)
            found[at : at + step] = list(map(stored_length, values))
        return found

    def is_cold(self) -> bool:
        """Whether reads have lately been waiting for the disk, so that `announce` would help."""
        return False

    def announce(self, indices: Array, need: Need) -> None:  # noqa: B027
        """Have the disk start on elements that will be taken soon."""

    def fan_out(self) -> int:
        """Into how many reads one `take` may fall apart, each with its fixed cost."""
        return 1

    def order(self, shuffle: bool | str, seed: int, lanes: int | None = None) -> Order:
        """The order in which `iterate` goes through the elements."""
        return self.own_order(shuffle, seed, lanes)

    def own_order(
        self,
        shuffle: bool | str,
        seed: int = 0,
        lanes: int | None = None,
        salt: str = "",
        block: int | None = None,
    ) -> Order:
        """The same, with a mix's `salt`, or with blocks of a length that a state recorded."""
        spread = self.spread() if isinstance(shuffle, str) and shuffle == "lanes" else None
        return order_of(self.count, self.nbytes, shuffle, seed, salt, lanes, block, spread)

    def spread(self) -> Spread:
        """How the elements lie in storage. It is the same whichever columns are read."""
        manifest = self.origins()[0].manifest
        nbytes = sum(group.raw_sizes[name] for group in manifest.groups for name in group.sizes)
        return Spread(nbytes / max(1, self.count), len(manifest.columns))

    def step(self, size: int = STEP_BYTES) -> int:
        """How many elements take about `size` bytes."""
        return max(1, size * self.count // max(1, self.nbytes, self.count))

    def chunks(self, start: int, stop: int) -> Iterator[list[Chunk]]:
        """Consecutive elements, a few at a time, with a chunk of each column."""
        for first in range(start, stop, step := self.step()):
            yield self.as_chunks(self.read(range(first, min(stop, first + step)), False), first)

    def as_chunks(self, flat: FlatBatch, first: int) -> list[Chunk]:
        """A flat batch that starts with element `first`, as a chunk of each column."""
        batches = zip(self.columns.items(), flat, strict=True)
        return [fit.fit(name, batch, column, first, True) for (name, column), batch in batches]


class SourceHolder:
    """The base of `Dataset`, by which the layers below it know one."""

    __slots__ = ("_source",)

    _source: Source | None  # None once it is closed


class Elements:
    """One element at a time from a source, by the quickest way that it has for each run."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._known: KnownRuns = {}

    def __getitem__(self, index: int) -> Element:
        run = bisect_right(self._source.ends, index)
        start, found = self._known.get(run) or self._source.elements(run, self._known)
        try:
            return found[index - start]
        except (Outdated, CorruptError, NotFoundError):
            self._known.pop(run, None)
        return self._source[index]  # the general path mends a cached copy, or names the cause

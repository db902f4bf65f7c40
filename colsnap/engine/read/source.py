"""What a dataset reads from: stored shards, or a view of other sources."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import Column
from colsnap.codecs.forms import fit, rows
from colsnap.codecs.tensors import Array
from colsnap.engine.read.elements import Rows
from colsnap.index.picks import Picks, as_array, consecutive
from colsnap.index.shuffle import Order, order_of
from colsnap.lazy import cached_property

STEP_BYTES = 1 << 24
"""About how much `chunks` holds at a time where it has to copy."""


class Source(ABC):
    """Elements by number. Immutable, safe across threads and forks, and cheap to pickle.

    Batches here are flat: a list with an entry for each of `columns`. Callers check the indices.

    Attributes:
        fingerprint: the same wherever the same elements come in the same order.
        nbytes: about how large the elements are in all.
        ends: where each run of elements ends that `elements` serves.
        nest: puts the entries of a flat batch into the spec's nesting.
    """

    def __init__(self, spec: Any, count: int, fingerprint: str, nbytes: int) -> None:
        self.spec, self.count, self.fingerprint, self.nbytes = spec, count, fingerprint, nbytes
        self.columns: dict[str, Column] = nest.flatten(spec)
        self.metadata: dict[str, Any] = {}
        self.ends = [count]
        self.nest = nest.builder(spec)

    @cached_property
    def signature(self) -> str:
        """The same for sources whose flat batches are alike. Equal specs may differ in order."""
        return repr(self.spec)

    @abstractmethod
    def take(self, indices: Array) -> list[Any]:
        """The elements at an int64 array of indices, which is not empty."""

    @abstractmethod
    def readers(self) -> list[Any]:
        """The `Reader` of each stored dataset that the elements come from."""

    def range(self, start: int, stop: int) -> list[Any]:
        """Consecutive elements, of which there is at least one."""
        return self.take(np.arange(start, stop))

    def read(self, picks: Picks) -> list[Any]:
        """`range` or `take`, whichever suits."""
        span = consecutive(picks)
        return self.range(span.start, span.stop) if span else self.take(as_array(picks))

    def none(self) -> list[Any]:
        """A batch of no elements."""
        return [rows.join([], column) for column in self.columns.values()]

    def __getitem__(self, index: int) -> Any:
        return self.nest(batch[0] for batch in self.range(index, index + 1))

    def elements(self, run: int, known: dict[int, tuple[int, Rows]]) -> tuple[int, Rows]:
        """Where a run starts, and its elements from there. A source may keep that in `known`."""
        return 0, self

    def only(self, names: Collection[str]) -> Source:
        """The same elements with only the columns of these names."""
        return self if len(names) == len(self.columns) else self._without_others(names)

    def _without_others(self, names: Collection[str]) -> Source:
        raise NotImplementedError  # for a source of one column, which is never asked

    def is_cold(self) -> bool:
        """Whether reads have lately been waiting for the disk, so that `announce` would help."""
        return False

    def announce(self, indices: Array) -> None:  # noqa: B027
        """Have the disk start on elements that will be taken soon."""

    def fan_out(self) -> int:
        """Into how many reads one `take` may fall apart, each with its fixed cost."""
        return 1

    def order(self, shuffle: bool | str, seed: int) -> Order:
        """The order in which `iterate` goes through the elements."""
        return order_of(self.count, self.nbytes, shuffle, seed)

    def step(self, size: int = STEP_BYTES) -> int:
        """How many elements take about `size` bytes."""
        return max(1, size * self.count // max(1, self.nbytes, self.count))

    def chunks(self, start: int, stop: int) -> Iterator[list[Chunk]]:
        """Consecutive elements, a few at a time, with a chunk of each column."""
        for first in range(start, stop, step := self.step()):
            yield self.as_chunks(self.range(first, min(stop, first + step)), first)

    def as_chunks(self, flat: list[Any], first: int) -> list[Chunk]:
        """A flat batch that starts with element `first`, as a chunk of each column."""
        batches = zip(self.columns.items(), flat, strict=True)
        return [fit.fit(name, batch, column, first, True) for (name, column), batch in batches]

"""Going through a dataset in steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from colsnap.codecs.aliases import Element, Key
from colsnap.codecs.tensors import Array
from colsnap.dataset.base import Base, source_of
from colsnap.errors import UsageError
from colsnap.index.budget_schedule import BudgetSchedule
from colsnap.index.cursor import Splits
from colsnap.index.keys import whole
from colsnap.index.schedule import Schedule
from colsnap.lazy import IMPORTING
from colsnap.views import iterator, measures
from colsnap.views.padding import padders
from colsnap.views.stream import Stream

if TYPE_CHECKING:
    import tensorflow as tf


Pad: TypeAlias = bool | complex | Mapping[Key, complex] | None
Weights: TypeAlias = "Key | Array | Sequence[float] | None"


class StepOptions(TypedDict, total=False):
    """The options of `Dataset.iterate` that a `Loader` or `Sampler` passes on."""

    shuffle: bool | str
    seed: int
    lanes: int | None
    epoch: int
    start: int
    drop_last: bool
    uneven: str
    budget: float | None
    by: Key | None
    weights: Weights
    pad: Pad
    pad_multiple: int


class Iterating(Base):
    """A part of `Dataset`."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Element]:
        return iter(iterator.rest_of(self.iterate()))

    def iterate(
        self,
        batch_size: int | None = None,
        shuffle: bool | str = False,
        seed: int = 0,
        epoch: int = 0,
        epochs: int | None = 1,
        start: int = 0,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
        uneven: str = "error",
        *,
        lanes: int | None = None,
        budget: float | None = None,
        by: Key | None = None,
        weights: Weights = None,
        pad: Pad = None,
        pad_multiple: int = 1,
        prefetch: int = 0,
    ) -> iterator.Iterator:
        """An iterator that starts, skips, saves and restores in constant time.

        Args:
            batch_size: elements in each of this rank's batches. None yields single elements.
            shuffle: True for a global shuffle, `"blocks"` for one that reads long stretches,
                `"lanes"` for one in which each machine reads its own part of the data.
            seed: with the epoch, fixes the shuffle. All ranks need the same.
            epoch: the first epoch.
            epochs: how many to run. None never ends.
            start: how many elements to pass over first, counted over all ranks.
            rank: which of the `world_size` shares of each step to yield.
            world_size: how many ranks share the stream.
            drop_last: leave out an epoch's last elements unless they fill every rank's batch.
            uneven: where ranks cannot take equally many steps: `"error"`, `"drop"` the odd
                elements, `"repeat"` some, or `"allow"` it.
            lanes: into how many parts `shuffle="lanes"` deals the data.
            budget: in place of a `batch_size`, the most that one of this rank's batches may hold
                when it is padded: its rows times the longest. Rows of similar lengths go together.
            by: the column whose rows' lengths count for that, or a column of numbers that do.
            weights: a number for each element, or a column of them. Elements are then drawn with
                replacement in that proportion, as many in an epoch as the dataset has.
            pad: give variable-shape columns as `Padded`: True for zeros, a number to fill with,
                or a dict of such numbers by column.
            pad_multiple: round padded sizes up to a multiple of this. A `budget` counts that.
            prefetch: how many steps a thread keeps ready.
        """
        source, batched = source_of(self), batch_size is not None or budget is not None
        order, multiple = source.order(shuffle, seed, lanes), whole("pad_multiple", pad_multiple, 1)
        padding = padders(source.spec, pad, multiple, batched)
        first = whole("epoch", epoch) * order.count
        stop = None if epochs is None else first + whole("epochs", epochs) * order.count
        sharing = rank, world_size, bool(drop_last), uneven
        if budget is None:
            if by is not None:
                raise UsageError("by= needs a budget")
            if weights is not None:
                order = measures.drawn(source, order, weights, seed)
            schedule = Schedule(
                order.count, stop, 1 if batch_size is None else batch_size, *sharing
            )
        else:
            if batch_size is not None or weights is not None:
                raise UsageError("budget= makes the batches, so it takes no batch_size or weights")
            order = measures.budgeted(source, order, budget, by, multiple)
            mean = max(1, order.count // max(1, order.batches))
            schedule = BudgetSchedule(order.count, stop, mean, *sharing, order=order)
        if multiple > order.identity.get("pad_multiple", 1) and (pad is None or pad is False):
            raise UsageError("pad_multiple needs pad=, or a budget by rows that vary in length")
        first += whole("start", start)
        stream = Stream(source, order, schedule, first, batched, padding, frozenset(padding))
        return iterator.Iterator(stream, prefetch)

    def splits(self, size: int, *, rank: int = 0, world_size: int = 1) -> Splits:
        """This rank's ranges of up to `size` elements, for threads to pull at their own pace."""
        size = whole("size", size, 1)
        stream = iterator.rest_of(
            self.iterate(size, rank=rank, world_size=world_size, uneven="allow")
        )
        return Splits(stream.schedule, stream.identity)

    def to_tf(
        self, *args: Any, state: Mapping[str, Any] | None = None, prefetch: int = 0, **options: Any
    ) -> tf.data.Dataset:
        """A `tf.data.Dataset` of what `iterate` would yield with these options, from `state` on."""
        with IMPORTING:
            from colsnap.tf import from_iterator

        steps = self.iterate(*args, prefetch=prefetch, **options)
        if state is not None:
            steps.load_state_dict(state)
        return from_iterator(steps).prefetch(prefetch) if prefetch else from_iterator(steps)

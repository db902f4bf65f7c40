"""Views that pick and order elements, and new datasets that are computed from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

import numpy as np

from colsnap.codecs.aliases import Batch, ColumnNames, Element, Key
from colsnap.codecs.tensors import Array
from colsnap.dataset.base import Base, Indices, source_of
from colsnap.engine.storage import PathLike
from colsnap.lazy import IMPORTING
from colsnap.views.select import Select

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from pyarrow.compute import Expression

    from colsnap.engine.write.writer import WriterOptions
    from colsnap.jobs.fingerprint.inputs import Inputs


class Curating(Base):
    """A part of `Dataset`."""

    __slots__ = ()

    def select(self, indices: Indices) -> Self:
        """A view of the elements that a slice, integers or a boolean mask pick, in that order."""
        return type(self)(Select.of(source_of(self), indices))

    def _picked(self, indices: Array) -> Self:
        """`select` for indices that need no check and no copy."""
        return type(self)(Select(source_of(self), indices))

    def filter(
        self, test: Expression | Callable[[Batch], Any], columns: ColumnNames | None = None
    ) -> Self:
        """A view of the elements that pass a test, which runs now.

        Args:
            test: a pyarrow expression over the columns of `to_arrow`, where a null does not pass;
                or a function that takes a batch and gives a bool for each element.
            columns: those that the test sees, as for `open`. An expression reads only the ones
                that it uses. The view has every column.
        """
        with IMPORTING:
            from colsnap.views.filtering import passing

        return self._picked(passing(source_of(self), test, columns))

    def sort(self, by: ColumnNames | None, descending: bool | Sequence[bool] = False) -> Self:
        """A view in the order of one or more columns. Equal elements keep their order.

        `descending` may have a bool for each name in `by`. Either way, NaN and then None come last.
        """
        with IMPORTING:
            from colsnap.views.sorting import order

        return self._picked(order(source_of(self), by, descending))

    def unique(self, by: ColumnNames | None) -> Self:
        """A view of the first element with each distinct value of some columns, or of all for None.

        Values are compared in full, and long ones are not held in memory.
        """
        with IMPORTING:
            from colsnap.views.matching import firsts

        return self._picked(firsts(source_of(self), by))

    def find(self, column: Key | None, values: Any) -> Array:
        """The indices of the elements whose `column` has one of `values`, in rising order.

        `values` is a list, a set or an array, or one value that is none of those. A label may be
        given by the name of its class.
        """
        with IMPORTING:
            from colsnap.views.matching import having

        return having(source_of(self), column, values)

    def train_test_split(
        self, test_size: float, seed: int = 0, by: ColumnNames | None = None
    ) -> tuple[Self, Self]:
        """Two views that share out the elements, in their order, alike on every machine.

        Args:
            test_size: the share of the second view, rounded up. An integer is its length.
            seed: fixes the choice.
            by: columns whose equal values stay together. A value's side depends on nothing but
                the seed and the share, so it outlasts appends, and the share is met on average.
        """
        with IMPORTING:
            from colsnap.views.holdout import held_out

        mask = held_out(source_of(self), test_size, seed, by)
        return self._picked(np.flatnonzero(~mask)), self._picked(np.flatnonzero(mask))

    def map(
        self,
        function: Callable[[Any], Element | Batch],
        path: PathLike,
        *,
        batch_size: int | None = None,
        workers: int | None = 0,
        executor: Executor | Literal["ray"] | None = None,
        inputs: Inputs = (),
        key: str | None = None,
        progress: bool = True,
        **options: Unpack[WriterOptions],
    ) -> Self:
        """Write what `function` gives for each element as a new dataset, and return that.

        After a failure or a kill, the same call goes on where the last one stopped, unless the
        function or the elements have changed. The other arguments are as for `build`.

        Args:
            function: takes an element and gives the new one, with every column that it is to have.
            path: the new dataset's folder.
            batch_size: give the function batches of this size. It gives a batch of any size back.
            workers: how many processes to start. 0 works in this one, and None on each core.
        """
        with IMPORTING:
            from colsnap.dataset.mapping import mapped

        pool = (None if executor is not None and workers == 0 else workers, executor)
        source = source_of(self)
        return type(self)(
            mapped(source, function, path, batch_size, pool, inputs, key, progress, dict(options))
        )

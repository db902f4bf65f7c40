"""Views that pick and order elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from colsnap.codecs.aliases import Batch, ColumnNames
from colsnap.codecs.tensors import Array
from colsnap.dataset.base import Base, Indices, source_of
from colsnap.lazy import IMPORTING
from colsnap.views.select import Select

if TYPE_CHECKING:
    from pyarrow.compute import Expression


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

"""Views that pick and order elements."""

from __future__ import annotations

from typing import Self

from colsnap.dataset.base import Base, Indices, source_of
from colsnap.views.select import Select


class Curating(Base):
    """A part of `Dataset`."""

    __slots__ = ()

    def select(self, indices: Indices) -> Self:
        """A view of the elements that a slice, integers or a boolean mask pick, in that order."""
        return type(self)(Select.of(source_of(self), indices))

"""Views that cut and join sequences."""

from __future__ import annotations

from typing import Self

from colsnap.codecs.aliases import Key
from colsnap.dataset.base import Base, source_of
from colsnap.views.windows import Windows


class Sequences(Base):
    """A part of `Dataset`."""

    __slots__ = ()

    def windows(self, column: Key | None, length: int, stride: int | None = None) -> Self:
        """A view of one column's rows, laid end to end and cut into windows of `length` items.

        A window starts every `stride` items, by default `length`. A short last one is left out.
        """
        return type(self)(Windows(source_of(self), column, length, stride))

"""Views that cut and join sequences."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, Self

from colsnap.codecs.aliases import ColumnNames, Key
from colsnap.dataset.base import Base, source_of
from colsnap.views.clips import Clips
from colsnap.views.packs import Packs
from colsnap.views.windows import Windows


class Sequences(Base):
    """A part of `Dataset`."""

    __slots__ = ()

    def pack(
        self,
        length: int,
        columns: ColumnNames | None = None,
        *,
        overlong: Literal["split", "truncate", "drop", "error"] = "split",
        pad: complex | Mapping[Key, complex] = 0,
        seed: int = 0,
    ) -> Self:
        """A view of rows of `length` items, each with several documents and then padding.

        It adds `position_ids`, from 0 in each document, and `segment_ids`, from 1 in each row. Both
        are 0 in the padding. A document that fits is never cut.

        Args:
            length: the items in a row.
            columns: aligned columns to pack, by default all one-dimensional columns of numbers
                that vary in length. Others are left out.
            overlong: what becomes of a longer document. Each piece of a split one is a segment.
            pad: the padding: a number for one column, or a dict with one for each.
            seed: picks which documents share a row.
        """
        return type(self)(Packs.of(source_of(self), length, columns, overlong, pad, seed))

    def windows(
        self,
        column: ColumnNames | Key | None,
        length: int,
        stride: int | None = None,
        *,
        cross: bool = True,
    ) -> Self:
        """A view of rows, laid end to end along their first dimension and cut into windows.

        A window of `length` starts every `stride`, by default `length`. A short last one is left
        out. `column` may be a list of aligned columns. Without `cross`, each element is cut alone.
        """
        return type(self)(Windows.of(source_of(self), column, length, stride, cross))

    def clips(self, length: int, stride: int = 1, *, by: Key) -> Self:
        """A view of `length` consecutive elements at a time, which have one value in column `by`.

        A clip starts at every `stride`-th element of an episode, as long as it fits there.
        """
        return type(self)(Clips.of(source_of(self), length, stride, by))

"""How one column lies in one shard, and the encoder that lays it out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from colsnap.codecs import compression
from colsnap.codecs.chunk import Chunk, offsets_of
from colsnap.codecs.column import Column
from colsnap.codecs.compression import Cut
from colsnap.codecs.forms import form_of
from colsnap.codecs.forms.base import Form
from colsnap.codecs.forms.paged import Paged
from colsnap.codecs.tensors import Array
from colsnap.lazy import cached_property

BLOCK_BYTES = 8192

# Footers record these, so they may change. Rows up to the size of a 224 x 224 colour image stay
# whole, which is quickest. With its indexes, such a row must fit the 256 KB that a part may cost.
RAW_CUT = Cut(over=152 << 10, piece=16 << 10)
COMPRESSED_CUT = Cut(over=152 << 10, piece=32 << 10)

_NARROW = [np.dtype(name) for name in ("u1", "i1", "u2", "i2", "u4", "i4")]


@dataclass(frozen=True)
class Layout:
    """What a reader must know to find a row in a segment.

    Attributes:
        column: the column as it stood when the shard was written.
        narrowed: the smaller integer type that the values are stored as, if any.
        codec: what each entry is compressed with, if anything.
        page_shift: an entry holds `1 << page_shift` rows. Only Arrow pages hold more than one.
        cut: how large rows are cut, if there are any: into frames, or else into checksum blocks.
    """

    column: Column
    narrowed: str | None = None
    codec: str | None = None
    page_shift: int = 0
    cut: Cut | None = None

    @cached_property
    def form(self) -> Form:
        """What rebuilds the rows."""
        return form_of(self.column)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The type of the stored items."""
        return np.dtype(self.narrowed) if self.narrowed else self.column.item_dtype

    @cached_property
    def row_bytes(self) -> int | None:
        """The size of each row before compression, where all have the same."""
        items = self.column.row_items
        return None if items is None else items * self.dtype.itemsize

    @cached_property
    def strides(self) -> dict[str, int]:
        """The parts that a segment has, with the size of their items."""
        column = self.column
        strides = {"values": 1 if self.codec else self.row_bytes or 1}
        if self.row_bytes is None:
            strides["offsets"] = 8
        if self.codec:
            strides.update(frames=8, dictionary=1)
        if column.stores_shapes:
            strides["shapes"] = 8 * len(column.dims)
        if column.optional and not isinstance(self.form, Paged):
            strides["valid"] = 1
        return strides

    def block(self, role: str) -> int:
        """How many bytes of a part one checksum covers: a power of two of strides, or a piece."""
        stride = self.strides[role]
        if role == "values" and self.cut and stride > self.cut.over:
            return self.cut.piece
        return stride << max(1, BLOCK_BYTES // stride).bit_length() - 1

    @cached_property
    def grain(self) -> int:
        """How many items any read of the values brings at least."""
        return max(1, (self.cut.piece if self.cut else self.block("values")) // self.dtype.itemsize)

    def entries(self, rows: int) -> int:
        """How many entries the offset indexes of a segment of `rows` rows count."""
        return -(-rows >> self.page_shift)

    def size(self, role: str, rows: int) -> int | None:
        """How long a part must be, where the number of rows settles that."""
        if role in ("offsets", "frames"):
            return 8 * (self.entries(rows) + 1)
        if role == "values":
            return None if self.codec or self.row_bytes is None else rows * self.row_bytes
        return {"valid": -(-rows // 8), "shapes": rows * self.strides[role]}.get(role)

    def to_json(self) -> dict[str, Any]:
        """The layout as footers record it."""
        column = {k: v for k, v in self.column.to_json().items() if not k.endswith("_since")}
        options = {name: getattr(self, name) for name in ("narrowed", "codec", "page_shift", "cut")}
        return {"column": column, **{name: value for name, value in options.items() if value}}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Layout:
        """The inverse of `to_json`. Raises ValueError or TypeError for an impossible layout."""
        column = Column.from_json(stored["column"])
        cut = Cut(*stored["cut"]) if "cut" in stored else None
        layout = cls(**{**stored, "column": column, "cut": cut})
        if (
            layout.codec not in (None, *compression.CODECS)
            or (layout.narrowed and layout.dtype not in _narrower(column))
            or layout.page_shift not in range(32 if isinstance(layout.form, Paged) else 1)
            or (layout.row_bytes or 0) >> 62
            or (cut and not _is_possible(cut))
        ):
            raise ValueError(f"impossible layout {stored}")
        return layout


Segment: TypeAlias = tuple[Layout, dict[str, Iterable[Array]]]
"""A layout, and the pieces of each of its parts, which may be gone through once: values first."""


def _is_possible(cut: Cut) -> bool:
    over, piece = cut
    return type(over) is type(piece) is int and 0 < piece <= over < 1 << 31 and not piece % 64


def _narrower(column: Column) -> list[np.dtype[Any]]:
    dtype = column.item_dtype
    if column.stored_as != "numbers" or dtype.kind not in "iu":
        return []
    return [
        small for small in _NARROW if small.itemsize < dtype.itemsize and np.can_cast(small, dtype)
    ]


def as_bytes(array: Array) -> Array:
    """The bytes of an array, in place if it is contiguous."""
    return array.ravel().view(np.uint8)


class Encoder:
    """Lays out one column, shard after shard.

    It remembers its choices, because a batch is read quickest from shards that are alike.
    """

    def __init__(self, setting: compression.Setting | None) -> None:
        self._compressor = compression.Compressor(*setting) if setting else None
        self._range = (0, 0)
        self._page_shift: int | None = None
        self._cut: Cut | None = None

    def encode(self, chunks: list[Chunk]) -> Segment:
        """The segment that holds `chunks`."""
        column, shift = chunks[0].column, 0
        pieces = [chunk.values for chunk in chunks]
        parts: dict[str, list[Array]] = {}
        if isinstance(form := form_of(column), Paged):
            pages, shift = form.paginate(pieces, self._page_shift)
            self._page_shift = shift
            if not self._compressor:
                return Layout(column, page_shift=shift), _as_they_are_made(pages)
            pieces = list(pages)
            parts["offsets"] = [offsets_of([len(page) for page in pieces])]
        elif column.row_items is None:
            parts["offsets"] = [_joined_offsets(chunks)]
        if column.stores_shapes:
            parts["shapes"] = [np.asarray(chunk.shapes, np.int64) for chunk in chunks]
        if column.optional and not isinstance(form, Paged):
            valid = [np.ones(c.count, bool) if c.valid is None else c.valid for c in chunks]
            parts["valid"] = [np.packbits(np.concatenate(valid), bitorder="little")]
        layout = Layout(column, page_shift=shift)
        if self._compressor and any(map(len, pieces)):
            layout = Layout(column, self._narrowed(pieces, column), page_shift=shift)
            if len(pieces) > 1 or layout.narrowed:
                pieces = [np.concatenate(pieces, dtype=layout.dtype, casting="unsafe")]
            if layout.row_bytes is None:
                bounds = parts["offsets"][0] * layout.dtype.itemsize
            else:
                bounds = range(0, pieces[0].nbytes + 1, layout.row_bytes)  # type: ignore[assignment]
            if (layout.row_bytes or np.diff(bounds).max()) > COMPRESSED_CUT.over:
                self._cut = COMPRESSED_CUT
            if packed := self._compressor.compress(as_bytes(pieces[0]), bounds, self._cut):
                layout = Layout(column, layout.narrowed, self._compressor.codec, shift, self._cut)
                pieces, parts["frames"], parts["dictionary"] = packed
        if layout.strides["values"] > RAW_CUT.over:
            layout = replace(layout, cut=RAW_CUT)
        parts["values"] = pieces
        return layout, {role: list(map(as_bytes, parts[role])) for role in layout.strides}

    def _narrowed(self, pieces: list[Array], column: Column) -> str | None:
        if not (options := _narrower(column)):
            return None
        low = min(self._range[0], *(int(piece.min()) for piece in pieces if len(piece)))
        high = max(self._range[1], *(int(piece.max()) for piece in pieces if len(piece)))
        self._range = (low, high)
        fitting = (d for d in options if np.iinfo(d).min <= low and high <= np.iinfo(d).max)
        return next((dtype.name for dtype in fitting), None)


def _as_they_are_made(pages: Iterator[Array]) -> dict[str, Iterable[Array]]:
    """The parts for pages, so that each page's memory is used again once it is written."""
    sizes: list[int] = []

    def values() -> Iterator[Array]:
        for page in pages:
            sizes.append(len(page))
            yield page

    def offsets() -> Iterator[Array]:
        yield as_bytes(offsets_of(sizes))

    return {"values": values(), "offsets": offsets()}


def _joined_offsets(chunks: list[Chunk]) -> Array:
    offsets = np.zeros(sum(map(len, chunks)) + 1, np.int64)
    row = 0
    for chunk in chunks:
        assert chunk.offsets is not None
        np.add(chunk.offsets[1:], offsets[row], out=offsets[row + 1 : row + 1 + chunk.count])
        row += chunk.count
    return offsets

"""Columns of any other Arrow type, whose rows are stored a page at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from colsnap import lazy
from colsnap.codecs.aliases import ColumnBatch
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import Column
from colsnap.codecs.forms.base import Append, Form, Put
from colsnap.codecs.tensors import Array

if TYPE_CHECKING:
    from colsnap.codecs import pages
else:
    pages = lazy.module("colsnap.codecs.pages")


class Paged(Form):
    """What the offset index finds is a page of `1 << shift` rows, which has its own nulls."""

    parses = False  # a page is validated when it is opened

    @staticmethod
    def holds(column: Column) -> bool:
        return column.stored_as == "arrow"

    def empty(self) -> list[Any]:
        return []

    def encode(self, value: Any) -> Any:
        return self.describe(value)[1] if isinstance(value, list) else value

    def put_exact(self, append: Append, append_shape: Append, convert: Put) -> Put:
        return pages.put_plain(self.column.dtype, append, convert)

    def chunk(self, rows: list[Any]) -> Chunk:
        return Chunk(self.column, len(rows), pages.from_rows(rows, self.column.dtype))

    def paginate(self, arrays: list[Any], last_shift: int | None) -> tuple[Iterator[Array], int]:
        """Arrow arrays as pages, and the shift: `last_shift` if that is near enough to the best."""
        rows = pages.join(arrays, self.column.dtype)
        shift = pages.page_shift(rows)
        shift = shift if last_shift is None or abs(shift - last_shift) > 1 else last_shift
        return (np.frombuffer(page, np.uint8) for page in pages.encode(rows, shift)), shift

    def page(self, stored: Any, rows: int) -> Any:
        """A page's bytes as an Arrow array over them."""
        if len(found := pages.decode(stored, self.column.dtype)) != rows:
            raise ValueError("a page has the wrong number of rows")
        return found

    def chunk_of(self, arrays: list[Any]) -> Chunk:
        """Slices of pages as a chunk, without a copy."""
        return Chunk(self.column, sum(map(len, arrays)), pages.chain(arrays))

    def row(self, stored: Any) -> Any:
        """One value, from its entry in a page."""
        return stored.as_py()

    def decode(self, chunk: Chunk) -> ColumnBatch:
        return list(chunk.values.to_pylist())

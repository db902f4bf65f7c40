"""A column that has seen only None and `[]`, and so has no type yet."""

from __future__ import annotations

from typing import Any

from colsnap.codecs.aliases import ColumnBatch
from colsnap.codecs.column import Column
from colsnap.codecs.forms.base import Form, with_nones
from colsnap.codecs.forms.stored_rows import StoredRows
from colsnap.codecs.tensors import Array


class Untyped(Form):
    """Rows of no bytes. Those that are not None were `[]`."""

    @staticmethod
    def holds(column: Column) -> bool:
        return column.stored_as == "untyped"

    def empty(self) -> list[Any]:
        return []

    def encode(self, value: Any) -> bytes:
        return b""

    def row(self, stored: memoryview) -> list[Any]:
        return []

    def rebuild(self, stored: StoredRows, shapes: Array | None, valid: Array | None) -> ColumnBatch:
        return with_nones([[] for _ in range(len(stored))], valid)

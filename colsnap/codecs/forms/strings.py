"""One `bytes` or `str` in each row."""

from __future__ import annotations

from typing import Any

from colsnap.codecs.aliases import ColumnBatch
from colsnap.codecs.column import Column
from colsnap.codecs.forms.base import Append, Form, Put, with_nones
from colsnap.codecs.forms.stored_rows import StoredRows
from colsnap.codecs.tensors import Array


class Bytes(Form):
    """Rows that are stored as they are."""

    @staticmethod
    def holds(column: Column) -> bool:
        return column.stored_as == "bytes"

    def encode(self, value: Any) -> Any:
        return value

    def put_exact(self, append: Append, append_shape: Append, convert: Put) -> Put:
        def put(value: Any) -> int:
            if type(value) is not bytes:
                return convert(value)
            append(value)
            return len(value)

        return put

    def row(self, stored: memoryview) -> Any:
        return bytes(stored)

    def rebuild(self, stored: StoredRows, shapes: Array | None, valid: Array | None) -> ColumnBatch:
        return with_nones(stored.strings(text=self.column.dtype == "str"), valid)

    def sizes(self, rows: list[Any]) -> list[int]:
        return list(map(len, rows))  # text counts one for each character


class Text(Bytes):
    """Rows of UTF-8."""

    @staticmethod
    def holds(column: Column) -> bool:
        return column.stored_as == "str"

    def encode(self, value: str) -> bytes:
        return value.encode()

    def put_exact(self, append: Append, append_shape: Append, convert: Put) -> Put:
        def put(value: Any) -> int:
            if type(value) is not str:
                return convert(value)
            try:
                append(row := value.encode())
            except UnicodeError:
                return convert(value)
            return len(row)

        return put

    def row(self, stored: memoryview) -> str:
        return str(stored, "utf-8")

"""Any value that JSON can hold, in each row."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from colsnap import lazy
from colsnap.codecs.column import JSON, Column
from colsnap.codecs.forms.base import Append, Form, Put

if TYPE_CHECKING:
    from colsnap.codecs import json_text
else:
    json_text = lazy.module("colsnap.codecs.json_text")


class Json(Form):
    """Rows of JSON text. Unless the column is optional, a None is JSON's `null`."""

    @staticmethod
    def holds(column: Column) -> bool:
        return column.is_json

    def describe(self, value: Any) -> tuple[Column, Any]:
        return JSON, value

    def empty(self) -> list[Any]:
        return []

    def encode(self, value: Any) -> bytes:
        return json_text.encode(value)

    def put_exact(self, append: Append, append_shape: Append, convert: Put) -> Put:
        encode = json_text.encode

        def put(value: Any) -> int:
            if value is None:
                return convert(value)
            append(row := encode(value))
            return len(row)

        return put

    def row(self, stored: Any) -> Any:
        return json_text.decode(stored)

    def rows(self, stored: list[bytes]) -> list[Any]:
        return json_text.decode_all(stored)

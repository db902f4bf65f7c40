"""Complex tensors: ragged, sparse, of strings, of unknown rank, and TensorFlow's variants."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from colsnap import lazy
from colsnap.codecs.column import Column
from colsnap.codecs.forms.base import Form

if TYPE_CHECKING:
    from colsnap.codecs.protobuf import blobs
else:
    blobs = lazy.module("colsnap.codecs.protobuf.blobs")


class Blob(Form):
    """Each row is a protobuf message."""

    @staticmethod
    def holds(column: Column) -> bool:
        return column.stored_as == "blob"

    def encode(self, value: Any) -> bytes:
        return blobs.encode(value, self.column.bare)

    def row(self, stored: Any) -> Any:
        return blobs.decode(bytes(stored), self.column.bare)

    def rows(self, stored: list[bytes]) -> list[Any]:
        return blobs.decode_all(stored, self.column.bare)

    def sizes(self, rows: list[Any]) -> list[int]:
        column, parts = self.column.bare, []
        if column.dtype == "variant":
            return super().sizes(rows)
        if column.kind == "sparse":
            parts.append([row.indices.nbytes + row.dense_shape.nbytes for row in rows])
            rows = [row.values for row in rows]
        for _ in range(column.ragged_rank):
            parts.append([row.row_splits.nbytes for row in rows])
            rows = [row.values for row in rows]
        if column.dtype in ("bytes", "str"):
            lists = (row.ravel().tolist() if type(row) is np.ndarray else [row] for row in rows)
            parts.append([sum(map(len, strings)) for strings in lists])
        else:
            parts.append([row.nbytes for row in rows])
        return list(map(sum, zip(*parts, strict=True)))

"""The tensors that NumPy has no type for."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from colsnap.errors import SpecError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

Array: TypeAlias = "np.ndarray[Any, Any]"

_INT64 = np.dtype(np.int64)


def _as_array(values: Any) -> Array:
    if isinstance(values, np.ndarray):
        return values
    array = np.asarray(values)
    # NumPy's own string types drop trailing NULs, and would turn numbers into text.
    return np.array(values, object) if array.dtype.kind in "SU" else array


def _as_integers(values: Any, what: str, keep_int32: bool = False) -> Array:
    array = np.asarray(values)
    if array.dtype is _INT64:
        return array
    if array.size and array.dtype.kind not in "iu":
        raise SpecError(f"{what} must be integers, found {array.dtype}")
    return array if keep_int32 and array.dtype == np.int32 else array.astype(_INT64)


class Ragged:
    """Rows of unequal length: row `i` is `values[row_splits[i]:row_splits[i + 1]]`.

    `values` is an array, or another `Ragged` for each further ragged dimension.
    """

    __slots__ = ("row_splits", "values")

    def __init__(self, values: ArrayLike | Ragged, row_splits: ArrayLike) -> None:
        self.values: Array | Ragged = values if isinstance(values, Ragged) else _as_array(values)
        self.row_splits = splits = _as_integers(row_splits, "row_splits", keep_int32=True)
        if not self.values.shape:
            raise SpecError("the values of a Ragged need at least one dimension")
        if (
            splits.ndim != 1
            or not splits.size
            or splits.item(0) != 0
            or splits.item(-1) != len(self.values)
            or np.count_nonzero(splits[1:] < splits[:-1])
        ):
            raise SpecError(f"row_splits must rise from 0 to {len(self.values)}, found {splits}")

    @staticmethod
    def _unchecked(values: Array | Ragged, row_splits: Array) -> Ragged:
        """For parts that are known to be sound. The checks take longer than reading a row."""
        made = object.__new__(Ragged)
        made.values, made.row_splits = values, row_splits
        return made

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The size of each dimension, with None for the ragged ones."""
        return (len(self), None, *self.values.shape[1:])

    def tolist(self) -> list[Any]:
        """The rows as nested Python lists."""
        values = self.values.tolist()
        return [values[start:stop] for start, stop in pairwise(self.row_splits.tolist())]

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ragged) and self.tolist() == other.tolist()

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, row_splits={self.row_splits!r})"


class Sparse:
    """A tensor of `dense_shape` that holds `values[k]` at `indices[k]`, and nothing elsewhere."""

    __slots__ = ("dense_shape", "indices", "values")

    def __init__(self, indices: ArrayLike, values: ArrayLike, dense_shape: ArrayLike) -> None:
        self.values = _as_array(values)
        self.dense_shape = _as_integers(dense_shape, "dense_shape")
        self.indices = _as_integers(indices, "indices")
        expected = (self.values.size, self.dense_shape.size)
        if not self.indices.size and 0 in expected:
            self.indices = self.indices.reshape(expected)
        if self.values.ndim != 1 or self.dense_shape.ndim != 1 or self.indices.shape != expected:
            raise SpecError(
                "a Sparse needs indices [count, rank], values [count] and dense_shape [rank], "
                f"found {self.indices.shape}, {self.values.shape} and {self.dense_shape.shape}"
            )
        if expected[1] and min(self.dense_shape.tolist()) < 0:
            raise SpecError(f"dense_shape cannot be negative, found {self.shape}")

    @property
    def shape(self) -> tuple[int, ...]:
        """`dense_shape` as a tuple."""
        return tuple(self.dense_shape.tolist())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sparse) and all(
            np.array_equal(getattr(self, name), getattr(other, name)) for name in self.__slots__
        )

    def __repr__(self) -> str:
        return f"Sparse(indices={self.indices!r}, values={self.values!r}, dense_shape={self.shape})"


@dataclass(frozen=True)
class Variant:
    """A TensorFlow variant tensor that colsnap keeps unopened, as a serialized TensorProto."""

    proto: bytes

"""Users' indices as checked element numbers, by NumPy's rules."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from colsnap.codecs.tensors import Array
from colsnap.errors import RangeError, UsageError

_INT64 = np.dtype(np.int64)


def out_of_range(index: int, count: int) -> RangeError:
    """The error for an index that a dataset of `count` elements lacks."""
    return RangeError(f"index {index} is out of range for a dataset of {count} elements")


def as_range(key: slice, count: int) -> range:
    """The elements that a slice picks."""
    try:
        picked = range(*key.indices(count))
    except (TypeError, ValueError) as error:
        raise RangeError(f"{key} is no index: {error}") from None
    if len(picked) > 1:
        return picked
    return range(picked.start, picked.start + 1) if picked else range(0)  # its step may be huge


def as_indices(key: Any, count: int) -> Array:
    """The elements that integers or a boolean mask pick, as int64 from 0, in the key's shape.

    It checks and returns a copy, since another thread could change `key` after the check.
    """
    if type(key) is np.ndarray and key.dtype is _INT64 and key.ndim == 1 and len(key):
        unsigned = key.astype(np.uint64)  # a negative index becomes a huge one
        if unsigned.item(unsigned.argmax()) < count:  # argmax is several times quicker than max
            return unsigned.view(_INT64)
    if isinstance(key, slice):
        key = as_range(key, count)
        return np.arange(key.start, key.stop, key.step)
    if isinstance(key, str):
        raise RangeError(f"{key!r} is no index; pick columns with open(path, columns=[{key!r}])")
    try:
        indices = np.asarray(None if isinstance(key, tuple) else key).copy()
    except (TypeError, ValueError, RuntimeError):
        indices = np.asarray(None)
    if indices.dtype.kind == "b" and indices.ndim:
        if indices.shape != (count,):
            raise RangeError(f"a mask of shape {indices.shape} does not fit {count} elements")
        return np.flatnonzero(indices)
    if indices.dtype.kind not in "iu" and not (isinstance(key, list | range) and not indices.size):
        if isinstance(key, list) and all(type(index) is int for index in key):
            raise out_of_range(max(key, key=abs), count)
        raise RangeError(
            f"an index is an integer, a slice, or an array of integers or bools; found {key!r:.80}"
        )
    if not indices.size:
        return indices.astype(_INT64)
    low, high = operator.index(indices.min()), operator.index(indices.max())
    if low < -count or high >= count:
        raise out_of_range(low if low < -count else high, count)
    indices = indices.astype(_INT64, copy=False)
    return np.where(indices < 0, indices + count, indices) if low < 0 else indices


def whole(name: str, value: Any, least: int = 0) -> int:
    """An argument that must be an integer of at least `least`."""
    try:
        if not isinstance(value, bool) and (number := operator.index(value)) >= least:
            return number
    except TypeError:
        pass
    raise UsageError(f"{name} must be an integer of at least {least}, found {value!r:.80}")

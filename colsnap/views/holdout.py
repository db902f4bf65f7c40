"""Which elements are held out for testing.

Users rely on getting the same split for ever, so no constant and no step here may change.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from itertools import repeat
from numbers import Integral, Real
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from colsnap.codecs import nest
from colsnap.codecs.aliases import ColumnNames
from colsnap.codecs.tensors import Array, Ragged, Sparse, Variant
from colsnap.engine.read.source import Source
from colsnap.errors import UsageError
from colsnap.index.keys import whole
from colsnap.index.shuffle import noise, permute
from colsnap.views.by import By

_MAX_BATCH = 1 << 16


def held_out(source: Source, size: float, seed: int, names: ColumnNames | None) -> Array:
    """A mask of the test elements. `size` is their share, or without `names` also their number."""
    label, count = f"train_test_split {whole('seed', seed)}", source.count
    is_number = isinstance(size, Integral)
    if (
        isinstance(size, bool)
        or not isinstance(size, Real)
        or not 0 <= size <= (count if is_number else 1)
    ):
        raise UsageError(
            f"test_size must be a share from 0.0 to 1.0, or a number of elements up to {count}; "
            f"found {size!r:.80}"
        )
    exact = Fraction(str(size))  # 0.1 of 30 is then 3, and not a little more
    mask = np.zeros(count, bool)
    if names is None:
        mask[permute(label, count, np.arange(math.ceil(exact * (1 if is_number else count))))] = (
            True
        )
        return mask
    if is_number:
        raise UsageError(
            f"with by, test_size must be a share such as 0.1, found {size}: a fixed number of "
            "elements could not keep groups on their sides"
        )
    by, salt = By(source, names), int(noise(label, 1, "<u8")[0])
    step, limit = min(by.source.step(), _MAX_BATCH), math.floor(exact * 2**63)
    for start in range(0, count, step):
        keys = _spell_nest(by.values(range(start, min(start + step, count))))
        hashes = np.fromiter(map(xxh3_64_intdigest, keys, repeat(salt)), np.uint64)
        mask[start : start + step] = hashes >> 1 < limit
    return mask


def _spell_nest(batch: Any) -> Iterable[bytes]:
    """`_spelled` for each element of a batch."""
    if (children := nest.children(batch)) is None:
        return map(_spelled, batch.tolist() if isinstance(batch, np.ndarray) else batch)
    keys = sorted(children, key=str) if isinstance(batch, dict) else children
    parts = [_spell_nest(children[key]) for key in keys]
    return parts[0] if len(parts) == 1 else map(_joined, zip(*parts, strict=True))


def _spelled(value: Any) -> bytes:
    """The same bytes for a value in each column that it can widen into, JSON included.

    Different values may be spelled alike, which only puts their groups on one side.
    """
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, int):
        return b"%d" % value
    if isinstance(value, np.ndarray | np.generic):
        return _spelled(value.tolist())
    if isinstance(value, bytes):
        return value
    if isinstance(value, float | Decimal) and math.isfinite(value):
        top, bottom = value.as_integer_ratio()
        return b"%d" % top if bottom == 1 else b"%d/%d" % (top, bottom)
    if isinstance(value, list | tuple):
        return _joined(map(_spelled, value))
    if isinstance(value, dict):
        return _joined(_spelled(value[key]) for key in sorted(value, key=str))
    if isinstance(value, Ragged):
        return _spelled([value.row_splits, value.values])
    if isinstance(value, Sparse):
        return _spelled([value.indices, value.values, value.dense_shape])
    return value.proto if isinstance(value, Variant) else str(value).encode()


def _joined(parts: Iterable[bytes]) -> bytes:
    """No brackets, so that a field is spelled the same however deep it lies."""
    return b"\0".join(parts)

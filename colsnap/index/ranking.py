"""A stable argsort of numbers, from NumPy's vectorised sort, which is not stable.

With its place in its low bits, no number equals another, so any sort is stable. A number that
leaves no room for its place is sorted in several rounds, from its low bits to its high ones.
"""

from __future__ import annotations

import numpy as np

from colsnap.codecs.tensors import Array


def stable_order(numbers: Array, descending: bool) -> Array:
    """The places of one or more integers or floats, in their order. NaN comes last."""
    keys = _unsigned(numbers, descending)
    keys -= keys.min()
    place_bits = len(keys).bit_length()

    def by_bits(keys: Array, lowest: int) -> Array:
        packed: Array = (keys >> lowest if lowest else keys).astype(np.uint64)
        packed <<= place_bits
        packed |= np.arange(len(keys), dtype=np.uint64)
        packed.sort()
        packed &= (1 << place_bits) - 1
        return packed.view(np.int64)

    order, room = by_bits(keys, 0), 64 - place_bits
    for lowest in range(room, int(keys.max()).bit_length(), room):
        order = order[by_bits(keys[order], lowest)]
    return order


def _unsigned(numbers: Array, descending: bool) -> Array:
    """New unsigned integers that rise as the numbers should."""
    size, kind = numbers.itemsize, numbers.dtype.kind
    sign = 1 << 8 * size - 1
    if kind == "f":
        with np.errstate(invalid="ignore"):
            bits = (numbers + 0).view(f"i{size}")  # -0.0 becomes 0.0
        keys: Array = (bits >> 8 * size - 1).view(f"u{size}")  # all bits of a negative one flip
        keys |= sign
        keys ^= bits.view(keys.dtype)
    else:
        keys = numbers.view(f"u{size}") ^ (sign if kind == "i" else 0)
    if descending:
        np.invert(keys, out=keys)
    if kind == "f":
        keys[np.isnan(numbers)] = 2 * sign - 1
    return keys

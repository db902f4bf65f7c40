"""What has been seen among a column's values, and which dtype holds such numbers exactly."""

from __future__ import annotations

from enum import IntFlag, auto

import numpy as np

from colsnap.codecs.protobuf.arrays import exactly
from colsnap.codecs.tensors import Array

EXACT = 1 << 53  # a float64 holds every integer up to here


class Seen(IntFlag):
    """Facts about some values. Those of several runs of values add up with `|`."""

    NOTHING = 0
    NULL = auto()
    BOOL = auto()
    TEXT = auto()
    LIST = auto()
    OBJECT = auto()
    IRREGULAR = auto()

    INTEGER = auto()
    FLOAT = auto()
    NEGATIVE = auto()  # an integer below 0
    UNSIGNED = auto()  # an integer past int64
    ROUNDS = auto()  # an integer that float64 would change

    DATE = auto()  # one without a zone
    TIME = auto()
    ZONE = auto()

    DIFFERS = auto()  # a value that the rival reading of a CSV column would take for another
    COMMA = auto()


def seen_in(integers: Array) -> Seen:
    """The facts about an array of int64 or uint64."""
    low, high = int(integers.min(initial=0)), int(integers.max(initial=0))
    rounds = max(-low, high) > EXACT and exactly(integers, np.dtype(float))[1] is not None
    facts = Seen.NEGATIVE * (low < 0) | Seen.UNSIGNED * (high >= 1 << 63) | Seen.ROUNDS * rounds
    return Seen.INTEGER | facts


def number_dtype(seen: Seen) -> str | None:
    """The dtype that changes none of the numbers, if there is one."""
    if Seen.FLOAT in seen:
        return None if Seen.ROUNDS in seen else "float64"
    if Seen.UNSIGNED in seen:
        return None if Seen.NEGATIVE in seen else "uint64"
    return "int64"

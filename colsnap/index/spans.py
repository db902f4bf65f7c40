"""Spans of one length that start at even distances, and never leave their run.

The runs lie end to end. They are the rows of a column for windows, and episodes for clips.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from colsnap.codecs.chunk import offsets_of
from colsnap.codecs.tensors import Array


class Spans(NamedTuple):
    """For each run that has room for a span: its first span's number, and where it starts.

    `firsts` ends with the number of spans.
    """

    firsts: Array
    run_starts: Array

    @classmethod
    def within(cls, runs: Array, length: int, stride: int) -> Spans:
        """The spans in runs of these lengths."""
        longest = int(runs.max(initial=0)) + 1  # larger arguments act alike, and may fit no int64
        roomy = runs >= min(length, longest)
        counts = (runs[roomy] - min(length, longest)) // min(stride, longest) + 1
        return cls(offsets_of(counts), offsets_of(runs)[:-1][roomy])

    @property
    def total(self) -> int:
        """How many spans there are."""
        return int(self.firsts[-1])

    def starts(self, numbers: Array, stride: int) -> Array:
        """Where some spans start."""
        runs = self.firsts.searchsorted(numbers, "right") - 1
        stride = min(stride, np.iinfo(np.int64).max)
        found: Array = self.run_starts[runs] + (numbers - self.firsts[runs]) * stride
        return found

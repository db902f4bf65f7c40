"""Spans of one length that start at even distances, and never leave their run.

The runs lie end to end. They are the rows of a column for windows, and episodes for clips.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from colsnap.codecs.chunk import offsets_of
from colsnap.codecs.tensors import Array
from colsnap.index.identity import digest_of

_FEW = 4


class Spans(NamedTuple):
    """Runs that have no room for a span are left out.

    Where runs have few spans each, `run_starts` lists every span, and there is no guide.

    Attributes:
        firsts: the number of each run's first span, and then how many spans there are.
        run_starts: where each run starts.
        guide: the run of every `2 ** shift`-th span, which spares most a binary search.
    """

    firsts: Array
    run_starts: Array
    guide: Array
    digest: Array

    @classmethod
    def within(cls, runs: Array, length: int, stride: int) -> Spans:
        """The spans in runs of these lengths."""
        longest = int(runs.max(initial=0)) + 1  # larger arguments act alike, and may fit no int64
        roomy = runs >= min(length, longest)
        firsts = offsets_of((runs[roomy] - min(length, longest)) // min(stride, longest) + 1)
        guided = np.diff(-(-firsts >> _shift(firsts)))
        guide = np.arange(len(guided), dtype=np.min_scalar_type(len(guided))).repeat(guided)
        spans = cls(firsts, offsets_of(runs)[:-1][roomy], guide, digest_of(runs))
        if spans.total > _FEW * len(guided):
            return spans
        starts = spans.starts(np.arange(spans.total), stride)
        return cls(firsts[-1:].copy(), starts, np.empty(0), spans.digest)

    @property
    def total(self) -> int:
        """How many spans there are."""
        return int(self.firsts[-1])

    def starts(self, numbers: Array, stride: int) -> Array:
        """Where some spans start."""
        if not len(self.guide):
            return self.run_starts.take(numbers)
        runs, ends = self.guide[numbers >> _shift(self.firsts)].astype(np.int64), self.firsts[1:]
        if len(missed := np.flatnonzero(numbers >= ends[runs])):
            runs[missed] = ends.searchsorted(numbers[missed], "right")
        stride = min(stride, 1 << 62)
        found: Array = self.run_starts[runs] + (numbers - self.firsts[runs]) * stride
        return found


def _shift(firsts: Array) -> int:
    """What leaves a guide at most eight entries for each run."""
    return (int(firsts[-1]) // (8 * len(firsts))).bit_length()

"""What all views share."""

from __future__ import annotations

import operator
from typing import Any

from xxhash import xxh3_128_hexdigest

from colsnap.engine.read.source import Origin, Source
from colsnap.index.lanes import Spread


def fingerprint(*parts: Any) -> str:
    """A view's fingerprint, from plain values that settle which elements it has."""
    return xxh3_128_hexdigest(repr(parts).encode())


class View(Source):
    """A source whose elements come from `parts`, and which copies none of them."""

    parts: list[Source]
    latest: Source  # what was last read from

    def origins(self) -> list[Origin]:
        found = (origin for part in self.parts for origin in part.origins())
        return list({id(origin.stored_names): origin for origin in found}.values())

    def spread(self) -> Spread:
        row_bytes, columns, grains = zip(*(part.spread() for part in self.parts), strict=True)
        counts = [part.count for part in self.parts]
        mean = sum(map(operator.mul, row_bytes, counts)) / max(1, sum(counts))
        return Spread(mean, max(columns), max(grains))

    def is_cold(self) -> bool:
        return self.latest.is_cold()  # asking every part would cost more than a warm read

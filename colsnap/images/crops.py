"""Which part of an image to keep. This is arithmetic on its size alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

_TRIES = 10
DRAWS = 2 * _TRIES + 2
"""How many numbers a random box takes. It is fixed, so that no image shifts the next one's."""
_WIDEST = 4 / 3  # and its inverse is the tallest


class Box(NamedTuple):
    """A rectangle, in pixels from the top left corner. Its edges may cut through pixels."""

    left: float
    top: float
    width: float
    height: float


def center_box(width: int, height: int, ratio: float, area: float = 1.0) -> Box:
    """The largest box in the middle with this ratio of width to height, shrunk to `area` of it."""
    side = math.sqrt(area)
    across, down = side * min(width, height * ratio), side * min(height, width / ratio)
    return Box((width - across) / 2, (height - down) / 2, across, down)


def random_box(width: int, height: int, area: tuple[float, float], draws: Sequence[float]) -> Box:
    """A box as torchvision's `RandomResizedCrop` chooses one, from numbers in [0, 1)."""
    least, most = area
    for share, shape in zip(draws[:_TRIES], draws[_TRIES:-2], strict=True):
        pixels = width * height * (least + share * (most - least))
        ratio = _WIDEST ** (2 * shape - 1)
        across, down = round(math.sqrt(pixels * ratio)), round(math.sqrt(pixels / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = draws[-2] * (width - across + 1), draws[-1] * (height - down + 1)
            return Box(int(left), int(top), across, down)
    return center_box(width, height, min(max(width / height, 1 / _WIDEST), _WIDEST))

"""JPEG files of any size and number, cut from the photographs that scikit-image ships."""

from __future__ import annotations

import io
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np

from bench.system import Unavailable

IMAGENET, THREE_MEGAPIXELS = (500, 375), (2000, 1500)  # width and height
_NAMES = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
_TILE = 300  # the shortest side among them


@cache
def _originals() -> list[np.ndarray]:
    spec = find_spec("skimage")
    if spec is None or not find_spec("PIL"):
        raise Unavailable("scikit-image, which has the photographs, is not installed")
    from PIL import Image

    folder = Path(spec.origin).parent / "data"
    return [np.asarray(Image.open(folder / name).convert("RGB")) for name in _NAMES]


def photographs(count: int, size: tuple[int, int] = IMAGENET, seed: int = 0) -> Iterator[bytes]:
    """Collages, so that a large one has as much detail in each pixel. A quarter stand on end."""
    from PIL import Image

    rng, originals = np.random.default_rng(seed), _originals()
    for _ in range(count):
        width, height = size if rng.random() < 0.75 else size[::-1]
        pixels = np.empty((height, width, 3), np.uint8)
        for top, left in product(range(0, height, _TILE), range(0, width, _TILE)):
            tile = pixels[top : top + _TILE, left : left + _TILE]
            original = originals[rng.integers(len(originals))]
            y, x = rng.integers(np.subtract(original.shape, tile.shape)[:2] + 1)
            tile[:] = original[y : y + tile.shape[0], x : x + tile.shape[1]]
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
        yield file.getvalue()

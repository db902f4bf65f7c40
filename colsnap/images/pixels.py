"""Decoded RGB pixels: resizing them, and turning them upright."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from colsnap.codecs.tensors import Array
from colsnap.images.crops import Box

try:
    import cykooz_resizer as simd
except ModuleNotFoundError:  # it has no wheels for Linux on ARM
    simd = None


class Turn(NamedTuple):
    """What sets stored pixels upright: these three steps, in this order."""

    transpose: bool = False
    mirror: bool = False
    upend: bool = False

    def stored(self, box: Box, width: int, height: int) -> Box:
        """Where a box of the upright image, which has this size, lies in the stored one."""
        left = width - box.left - box.width if self.mirror else box.left
        top = height - box.top - box.height if self.upend else box.top
        if self.transpose:
            return Box(top, left, box.height, box.width)
        return Box(left, top, box.width, box.height)

    def copy(self, pixels: Array, out: Array) -> None:
        """Put the pixels upright into `out`."""
        if self.transpose:
            pixels = pixels.swapaxes(0, 1)
        pixels = pixels[:: -1 if self.upend else 1, :: -1 if self.mirror else 1]
        if pixels.flags.c_contiguous:
            out[...] = pixels
        else:
            for channel in range(3):  # four times as fast as NumPy's loop over three bytes
                out[..., channel] = pixels[..., channel]


def resized(pixels: Array, box: Box, height: int, width: int) -> Array:
    """A box of the pixels at a new size, through a triangle filter that widens as they shrink."""
    # Only pixels that the box touches count, as when one crops first and then resizes.
    left, top = int(box.left), int(box.top)
    part = pixels[top : math.ceil(box.top + box.height), left : math.ceil(box.left + box.width)]
    down, across = part.shape[:2]
    x, y = max(0, box.left - left), max(0, box.top - top)
    box = Box(x, y, min(box.width, across - x), min(box.height, down - y))
    if simd is None:
        edges = x, y, x + box.width, y + box.height
        return np.asarray(
            Image.fromarray(part).resize((width, height), Image.Resampling.BILINEAR, edges)
        )
    source = simd.ImageData(across, down, simd.PixelType.U8x3, part.tobytes())
    target = simd.ImageData(width, height, simd.PixelType.U8x3)
    bilinear = simd.ResizeAlg.convolution(simd.FilterType.bilinear)
    options = simd.ResizeOptions(bilinear, crop_box=simd.CropBox(*box))
    simd.Resizer().resize(source, target, options)
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(height, width, 3)

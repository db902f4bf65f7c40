"""One encoded image. Pillow reads every header, and all pixels but those of a sound JPEG."""

from __future__ import annotations

import struct
from io import BytesIO

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from colsnap.codecs.tensors import Array
from colsnap.errors import CorruptError, FormatError
from colsnap.images.pixels import Turn

# Not all that Pillow knows: it would hand an EPS file to Ghostscript, which runs it.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_TURNS = {  # by EXIF's orientation
    2: Turn(mirror=True),
    3: Turn(mirror=True, upend=True),
    4: Turn(upend=True),
    5: Turn(transpose=True),
    6: Turn(transpose=True, mirror=True),
    7: Turn(transpose=True, mirror=True, upend=True),
    8: Turn(transpose=True, upend=True),
}
# What Pillow raises for a file that breaks the rules of its format.
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error)
_TOO_LARGE = (Image.DecompressionBombError, Image.DecompressionBombWarning)


class ImageFile:
    """A file whose header has been read. `width` and `height` are those of the upright image.

    Its errors say what the file is, for a sentence that begins with the file's name.
    """

    def __init__(self, data: bytes) -> None:
        self._data = data
        try:
            self._image = image = Image.open(BytesIO(data), formats=_FORMATS)
        except _TOO_LARGE:
            raise _too_large() from None
        except UnidentifiedImageError:
            raise FormatError(
                f"has no sound header of {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]}: "
                f"its {len(data):,} bytes begin with {data[:16]!r}"
            ) from None
        except _DAMAGE as error:
            raise _damaged(error) from None
        if image.width * image.height > (Image.MAX_IMAGE_PIXELS or np.inf):
            raise _too_large()
        self._is_jpeg = image.format in ("JPEG", "MPO")
        if not self._is_jpeg:
            self._load()  # a PNG's EXIF may follow its pixels, and a TIFF turns as it loads
        try:
            self.turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1), Turn())
        except _DAMAGE:  # the pixels may be sound all the same
            self.turn = Turn()
        self.width, self.height = image.size[::-1] if self.turn.transpose else image.size

    def pixels(self, spare: float = 1) -> tuple[Array, int]:
        """The stored pixels, and by what factor they are reduced. That is `spare` at the most."""
        if self._is_jpeg:
            # Only these factors are quicker, and a tiny image would not tell them apart.
            most = min(spare, self.width / 8, self.height / 8)
            factor = next((factor for factor in (8, 4, 2) if factor <= most), 1)
            if (pixels := self._jpeg_pixels(factor)) is not None:
                return pixels, factor
        return self._pillow_pixels(), 1

    def _jpeg_pixels(self, factor: int) -> Array | None:
        """None for a file that is odd enough to be left to Pillow."""
        if self._image.mode == "CMYK":  # Pillow gives the colours, but would not notice damage
            self._strictly(colorspace="CMYK", min_width=1, min_height=1)
            return None
        width, height = (-(-side // factor) for side in self._image.size)
        least = {"min_width": width, "min_height": height} if factor > 1 else {}
        pixels = self._strictly(**least)
        return pixels if pixels is not None and pixels.shape[:2] == (height, width) else None

    def _strictly(self, **options: int | str) -> Array | None:
        """A JPEG's pixels, or None if the decoder refuses a file that may be sound."""
        try:
            pixels: Array = simplejpeg.decode_jpeg(self._data, **options)
        except (ValueError, KeyError) as error:  # the second for a rare subsampling
            # Pillow would fill in what is lost. Stray bytes between segments lose nothing.
            if "Corrupt JPEG data" in str(error) and "extraneous" not in str(error):
                raise _damaged(error) from None
            return None
        return pixels

    def _pillow_pixels(self) -> Array:
        self._load()
        image: Image.Image = self._image
        if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
            # Pillow keeps the high byte of 16-bit colours, but would clip greys to white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode == "P":  # Pillow warns if a palette with alpha goes straight to RGB
            image = image.convert("RGBA")
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))

    def _load(self) -> None:
        try:
            self._image.load()
        except _DAMAGE as error:
            raise _damaged(error) from None


def _damaged(error: Exception) -> CorruptError:
    return CorruptError(f"is damaged: {error}")


def _too_large() -> FormatError:
    return FormatError(
        f"has more than {Image.MAX_IMAGE_PIXELS:,} pixels: "
        "if you trust it, raise PIL.Image.MAX_IMAGE_PIXELS"
    )

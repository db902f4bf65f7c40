"""Small pictures of the values that look like images."""

from __future__ import annotations

import io
import re
import struct
import warnings
import zlib
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from colsnap.codecs.tensors import Array
from colsnap.show import display

SIDE = 128
_MIN_SIDE = 8  # a smaller matrix is better read as numbers
_MAX_EMBEDDED = 64 << 10
_CHANNELS = {1: 0, 3: 2, 4: 6}  # with PNG's colour type for each
# Never SVG, which can hold scripts and links.
_ENCODED = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)"
    rb"|(?P<webp>RIFF....WEBP)|(?P<bmp>BM....\0\0\0\0)|(?P<tiff>II\*\0|MM\0\*)"
    rb"|(?P<avif>....ftypavi[fs])",
    re.DOTALL,
)


class Thumbnail(NamedTuple):
    """An image file for a browser. `data` is empty if there is only the caption to show."""

    format: str
    data: bytes
    caption: str


def of(value: Any) -> Thumbnail | None:
    """A thumbnail of pixels, of an image file's bytes, or of Hugging Face's dict around those."""
    if isinstance(value, dict):
        value = value.get("bytes")
    if isinstance(value, bytes) and (match := _ENCODED.match(value)):
        return _of_file(value, str(match.lastgroup))
    if isinstance(value, np.ndarray) and (pixels := _pixels(value)) is not None:
        return Thumbnail("png", _png(pixels), f"{value.dtype}{list(value.shape)}")
    return None


def caption(data: bytes) -> str:
    """Such as "PNG image, 1.5 kB"."""
    match = _ENCODED.match(data)
    return f"{str(match.lastgroup).upper() + ' ' if match else ''}image, {display.size(len(data))}"


def _of_file(data: bytes, format: str) -> Thumbnail:
    caption = f"{format.upper()}, {display.size(len(data))}"
    if not find_spec("PIL"):
        if len(data) <= _MAX_EMBEDDED:
            return Thumbnail(format, data, caption)
        return Thumbnail(format, b"", f"{caption}; install Pillow to see it")
    from PIL import Image, ImageOps

    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            image = Image.open(io.BytesIO(data), formats=[format.upper()])
            caption = f"{caption}, {image.width} x {image.height}"
            image.draft(None, (SIDE, SIDE))
            small = ImageOps.exif_transpose(image).convert("RGBA")
            small.thumbnail((SIDE, SIDE))
            small.save(file := io.BytesIO(), "WEBP")
    except Exception:  # Pillow's decoders raise all kinds, and one bad image should not end a page
        return Thumbnail(format, b"", f"{caption}; damaged or too large")
    return Thumbnail("webp", file.getvalue(), caption)


def _pixels(array: Array) -> Array | None:
    """At most `SIDE` by `SIDE` pixels of uint8, with the channels last."""
    if array.dtype.name not in ("bool", "uint8", "uint16", "bfloat16") and array.dtype.kind != "f":
        return None
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and array.shape[2] not in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in _CHANNELS or min(array.shape[:2]) < _MIN_SIDE:
        return None
    step = -(-max(array.shape) // SIDE)
    array = array[::step, ::step]
    if array.dtype == np.uint8:
        return array
    with np.errstate(all="ignore"):
        levels = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0).astype(float)
    return np.asarray((levels - levels.min()) * 255 / (np.ptp(levels) or 1), np.uint8)


def _png(pixels: Array) -> bytes:
    height, width, channels = pixels.shape
    lines = np.pad(pixels.reshape(height, -1), [(0, 0), (1, 0)])  # each starts with "no filter"
    header = struct.pack(">2I5B", width, height, 8, _CHANNELS[channels], 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(lines.tobytes()), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )

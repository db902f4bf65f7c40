"""PIL images as image files, with nothing lost."""

from __future__ import annotations

from contextlib import suppress
from io import BytesIO
from typing import TYPE_CHECKING

from colsnap import lazy
from colsnap.errors import SpecError

if TYPE_CHECKING:
    from PIL import Image
else:
    Image = lazy.module("PIL.Image")

_ALWAYS_EXACT = ("L", "RGB", "RGBA")
_PNG_MODES = (*_ALWAYS_EXACT, "1", "LA", "P", "I;16")


def is_picture(value: object) -> bool:
    """Whether this is a PIL image."""
    return lazy.is_instance(value, "PIL.Image", "Image")


def encode(image: Image.Image) -> bytes:
    """A file that opens with the same mode and pixels. Raises `SpecError` if there is none."""
    if getattr(image, "tile", None) and getattr(image, "fp", None) is None:
        raise SpecError("a PIL image whose file was closed before it was read; load() it first")
    try:
        if (original := _untouched_file(image)) is not None:
            return original
        image.load()
        if image.mode in _PNG_MODES:
            data = _saved(image, "PNG", compress_level=1, exif=image.info.get("exif"))
            if image.mode in _ALWAYS_EXACT or _reads_back(data, image):
                return data
        if _reads_back(data := _saved(image, "TIFF"), image):
            return data
        reason = "neither PNG nor TIFF keeps it"
    except (OSError, ValueError, KeyError, SystemError) as error:
        reason = str(error)
    raise SpecError(
        f"a {image.width} x {image.height} PIL image of mode {image.mode} that cannot be stored "
        f"without loss ({reason}); convert it, or pass an array or a file's bytes"
    )


def _untouched_file(image: Image.Image) -> bytes | None:
    """The file of an image that was opened and never decoded, so that nothing has drawn on it."""
    file = getattr(image, "fp", None)
    if not getattr(image, "tile", None) or file is None or image.tell():
        return None
    place = file.tell()
    file.seek(0)
    data: bytes = file.read()
    file.seek(place)
    with suppress(OSError), Image.open(BytesIO(data)) as again:
        if (again.mode, again.size) == (image.mode, image.size):  # `draft` changes these
            return data
    return None


def _saved(image: Image.Image, format: str, **options: object) -> bytes:
    image.save(file := BytesIO(), format, **options)
    return file.getvalue()


def _reads_back(data: bytes, image: Image.Image) -> bool:
    with Image.open(BytesIO(data)) as again:
        if (again.mode, again.size, again.tobytes()) != (image.mode, image.size, image.tobytes()):
            return False
        has_palette = image.mode in ("P", "PA")
        return not has_palette or again.convert("RGBA").tobytes() == image.convert("RGBA").tobytes()

"""Which files are images, audio or video, by their names. Their contents are never decoded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import cached_column
from colsnap.codecs.protobuf import arrays
from colsnap.codecs.protobuf.wire import Strings

_SUFFIXES = {
    "image": "apng avif bmp dds gif heic heif ico j2k jfif jp2 jpe jpeg jpg jxl pbm pcx pgm png "
    "pnm ppm psd qoi tga tif tiff webp",
    "audio": "aac aif aifc aiff amr au caf flac m4a mp3 oga ogg opus sph w64 wav wma",
    "video": "3gp avi flv m4v mkv mov mp4 mpeg mpg ogv webm wmv",
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}


def kind_of(name: str) -> str | None:
    """`"image"`, `"audio"` or `"video"`, if a file of this name is one."""
    _, dot, suffix = name.rpartition(".")
    return _KINDS.get(suffix.lower()) if dot else None


def chunk_of(dtype: str, files: Sequence[Any]) -> Chunk:
    """The bytes of files, or None for each that is absent, as rows of a column of this dtype."""
    present = [file for file in files if file is not None]
    chunk = arrays.of_bytes(cached_column(dtype), Strings.of(present))
    if len(present) == len(files):
        return chunk
    return chunk.spread(np.array([file is not None for file in files]))

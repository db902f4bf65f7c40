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
    "image": "apng arw avif bmp cr2 cr3 dcm dds dib dng exr gif heic heif ico j2c j2k jfif jp2 jpc "
    "jpe jpeg jpf jpg jpx jxl mpo nef orf pbm pcx pfm pgm png pnm ppm psd qoi raf rw2 sgi svg tga "
    "tif tiff webp xbm xpm",
    "audio": "aac ac3 aif aifc aiff amr ape au caf flac m4a m4b mka mp2 mp3 oga ogg opus rf64 sph "
    "spx voc w64 wav wave wma wv",
    "video": "3gp avi flv m2ts m4v mkv mov mp4 mpeg mpg mts ogv vob webm wmv y4m",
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

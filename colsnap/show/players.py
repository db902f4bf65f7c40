"""What kind of audio or video a file is, and how much of it a page can hold."""

from __future__ import annotations

import re
from typing import NamedTuple

from colsnap.show import display

_MAX_EMBEDDED = 1 << 20
_CONTAINERS = re.compile(
    rb"(?P<wav>RIFF....WAVE)|(?P<flac>fLaC)|(?P<ogg>OggS)|(?P<aac>\xff[\xf0\xf1\xf8\xf9])"
    rb"|(?P<mp3>ID3|\xff[\xe2-\xff])|(?P<mp4>....ftyp)|(?P<webm>\x1a\x45\xdf\xa3)",
    re.DOTALL,
)


class Clip(NamedTuple):
    """A file for a browser's player. `data` is empty if there is only the caption to show."""

    mime_type: str
    data: bytes
    caption: str


def caption(data: bytes, media: str) -> str:
    """Such as "WAV audio, 1.5 MB"."""
    match = _CONTAINERS.match(data)
    return (
        f"{str(match.lastgroup).upper() + ' ' if match else ''}{media}, {display.size(len(data))}"
    )


def of(data: bytes, media: str) -> Clip:
    """The file in an `"audio"` or `"video"` column, or its start if that plays alone."""
    match, words = _CONTAINERS.match(data), caption(data, media)
    # MP4 may have its index at the end.
    if not match or (match.lastgroup == "mp4" and len(data) > _MAX_EMBEDDED):
        return Clip("", b"", words)
    if len(data) > _MAX_EMBEDDED:
        words += f"; the first {display.size(_MAX_EMBEDDED)}"
    subtype = "mpeg" if match.lastgroup == "mp3" else match.lastgroup
    return Clip(f"{media}/{subtype}", data[:_MAX_EMBEDDED], words)

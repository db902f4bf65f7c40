"""A dataset's spec, histograms and first elements as HTML, for a notebook or a page."""

from __future__ import annotations

import base64
import html
import json
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.column import Column
from colsnap.engine.read.source import Source
from colsnap.show import display, histograms, overview, players, thumbnails
from colsnap.show.overview import Overview

_ELEMENTS = 8
PAGE_START = (  # by which a page is known to be colsnap's, so that the next may replace it
    '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
    '<meta name="generator" content="colsnap">'
)

_MAX_COLUMNS = 40  # beside each other
_MAX_LISTED = 500
_MAX_TEXT = 200
_MAX_FILES = 4  # of a list in one cell
_IMAGE_BYTES, _CLIP_BYTES = 2 << 20, 8 << 20  # in all

# Colours derive from the text's, so that the view suits a light or a dark notebook.
_STYLE = """
.colsnap { font: 14px/1.45 system-ui, sans-serif }
.colsnap p { margin: 0 0 .8em }
.colsnap .scroll { overflow-x: auto; margin-bottom: 1em }
.colsnap table { border-collapse: collapse; table-layout: auto; margin: 0 }
.colsnap th, .colsnap td { padding: .4em .8em; text-align: left; vertical-align: top;
  border-bottom: 1px solid #8884; unicode-bidi: isolate; overflow: hidden }
.colsnap td { font: 13px/1.45 ui-monospace, monospace }
.colsnap .text { width: max-content; max-width: 20em; overflow-wrap: anywhere;
  white-space: pre-wrap }
.colsnap details .text { max-width: 45em }
.colsnap .note { opacity: .65; font-weight: normal; font-size: 12px }
.colsnap img { display: block; height: 96px; max-width: 192px; object-fit: contain;
  object-position: left }
.colsnap audio, .colsnap video { display: block; max-width: 260px; max-height: 160px }
.colsnap img.pixels { image-rendering: pixelated }
.colsnap summary { cursor: pointer; margin: .4em 0 }
"""


def _escaped(text: str, limit: int = _MAX_TEXT) -> str:
    return html.escape(display.printable(text, limit))


def _text(text: str, note: bool = False) -> str:
    return f'<div class="text{" note" * note}">{_escaped(text, 2 * _MAX_TEXT)}</div>'


def _table(rows: list[str]) -> str:
    return f'<div class="scroll"><table>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'


def _listing(title: str, items: dict[str, Any], show: Callable[[Any], str]) -> str:
    rows = [
        f"<th>{_text(display.column_name(name))}</th><td>{_text(show(value))}</td>"
        for name, value in islice(items.items(), _MAX_LISTED)
    ]
    rest = f'<p class="note">and {more:,} more</p>' if (more := len(items) - len(rows)) else ""
    return f"<details><summary>{title}</summary>{_table(rows)}{rest}</details>" if rows else ""


def _data_url(mime_type: str, data: bytes) -> str:
    return f"data:{mime_type};base64,{base64.b64encode(data).decode()}"


def _elements(found: Overview) -> str:
    room, clip_room = _IMAGE_BYTES, _CLIP_BYTES

    def player(media: str, clip: players.Clip) -> str:
        nonlocal clip_room
        clip_room -= len(clip.data)
        source = _data_url(clip.mime_type, clip.data)
        tag = f'<{media} controls src="{source}"></{media}>' if clip.data else ""
        return tag + _text(clip.caption, True)

    def cell(column: Column, value: Any) -> str:
        nonlocal room
        if column.media and isinstance(value, np.ndarray) and value.size:
            more = _text(f"and {value.size - _MAX_FILES:,} more", True) * (value.size > _MAX_FILES)
            return "".join(cell(column, file) for file in value.flat[:_MAX_FILES]) + more
        if column.media in ("audio", "video") and isinstance(value, bytes) and clip_room > 0:
            return player(column.dtype, players.of(value, column.dtype))
        picture = thumbnails.of(value) if room > 0 else None
        if picture is None:
            return _text(overview.brief_as(column, value, _MAX_TEXT), note=value is None)
        room -= len(picture.data)
        source = _data_url(f"image/{picture.format}", picture.data)
        kind = "pixels" if hasattr(value, "shape") else "file"
        image = f'<img class="{kind}" alt="thumbnail" src="{source}">' if picture.data else ""
        return image + _text(picture.caption, True)

    columns = dict(islice(nest.flatten(found.spec).items(), _MAX_COLUMNS))
    heads = (_text(display.column_name(n)) + _text(str(c), True) for n, c in columns.items())
    rows = ["<th></th>" + "".join(f"<th>{head}</th>" for head in heads)]
    if any(drawn := histograms.of(found, list(columns))):
        rows.append("<th></th>" + "".join(f"<td>{histogram}</td>" for histogram in drawn))
    for index, element in enumerate(found.elements):
        leaves = nest.match(found.spec, element)
        cells = "".join(f"<td>{shown}</td>" for shown in map(cell, columns.values(), leaves))
        rows.append(f'<th class="note">{index}</th>{cells}')
    return _table(rows)


def _fragment(found: Overview) -> str:
    """The view as one element, with its styles."""
    columns = nest.flatten(found.spec)
    facts = [] if found.total is None else [display.counted(found.total, "element")]
    facts.append(display.counted(len(columns), "column"))
    if len(columns) > _MAX_COLUMNS:
        facts.append(f"of which the table shows {_MAX_COLUMNS}")
    metadata = _listing("Metadata", found.metadata, lambda v: json.dumps(v, ensure_ascii=False))
    style = _STYLE + histograms.STYLE
    # A notebook would typeset stored text that has dollar signs, but for these classes.
    return (
        f'<div class="colsnap mathjax_ignore tex2jax_ignore"><style>{style}</style>'
        f"<p><b>{_escaped(found.kind)}</b>: {', '.join(facts)}</p>{_elements(found)}"
        f"{_listing('Spec', columns, display.column_type)}{metadata}</div>"
    )


def of_source(source: Source) -> str:
    """What a notebook shows for a dataset."""
    return _fragment(overview.of_source(source, _ELEMENTS))


def page(found: Overview, title: str) -> str:
    """The view as a page that loads nothing from elsewhere."""
    policy = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
    return (
        f'{PAGE_START}<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta name="color-scheme" content="light dark"><title>{_escaped(title)}</title>'
        '<body style="margin: 1.5em; font-family: system-ui, sans-serif">'
        f"<h2>{_escaped(title)}</h2>{_fragment(found)}</body></html>\n"
    )

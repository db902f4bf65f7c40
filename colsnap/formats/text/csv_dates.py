"""CSV cells as dates. Every spelling is turned into ISO 8601, which Arrow parses.

A cell's shape is its text with 0 for each digit. A column has few shapes, so Python looks at each
of those once, and NumPy moves the digits of all the cells that have it.
"""

from __future__ import annotations

import datetime
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import numpy as np
import pyarrow as pa
from pyarrow import compute

from colsnap.codecs.arrow_arrays import to_lists, to_numbers
from colsnap.codecs.chunk import offsets_of, split
from colsnap.codecs.protobuf.wire import Strings
from colsnap.codecs.tensors import Array
from colsnap.formats.text.seen import Seen

_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august", "september"),
    *("october", "november", "december"),
)
_NUMBER_OF = {name[:size]: at for at, name in enumerate(_MONTHS, 1) for size in (3, 4, None)}
_TIME = (
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?P<second>:\d\d(?:\.\d+)?)?"
    r"\s?(?P<half>[ap]m)? ?(?P<zone>Z|UTC|[-+]\d\d(?::?\d\d)?)?)?"
)
_SPELLINGS = [
    re.compile(date + _TIME, re.ASCII | re.IGNORECASE)
    for date in (
        r"(?P<year>\d{4})([-/.])(?P<month>\d\d?)\2(?P<day>\d\d?)",
        r"(?P<one>\d\d?)([-/.])(?P<other>\d\d?)\2(?P<year>\d{4})",
        r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[- /](?P<month>[a-z]{3,9})[.,]?[- /](?P<year>\d{4})",
        r"(?P<month>[a-z]{3,9})\.? (?P<day>\d\d?)(?:st|nd|rd|th)?,? (?P<year>\d{4})",
    )
]
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ].*?(?P<zone>Z|[-+][\d:]+)?)?")
_PLACE = 0xE000  # from here on, a character stands for the digit at that place in a cell
_LONGEST = 100


def iso(cells: pa.Array) -> tuple[Seen, Array] | None:
    """Cells in ISO 8601. Those with a zone become UTC."""
    if not (first := _ISO.fullmatch(cells[0].as_py())):
        return None
    with suppress(pa.ArrowInvalid):
        if len(to_lists(cells)[0]) == 10 * len(cells):
            return Seen.DATE, to_numbers(cells.cast(pa.date32()), "datetime64[D]")
        zone = "UTC" if first["zone"] else None
        times = to_numbers(cells.cast(pa.timestamp("us", zone)).view(pa.int64()))
        return Seen.TIME | (Seen.ZONE if zone else Seen.DATE), times.view("datetime64[us]")
    return None


def spelled(day_first: bool, cells: pa.Array) -> tuple[Seen, Array] | None:
    """Cells in any usual spelling with a year of four digits."""
    return iso(cells) or _by_shape(cells, day_first, lambda text: None)


def formatted(format: str, cells: pa.Array) -> tuple[Seen, Array] | None:
    """Cells as `datetime.strptime` reads them, which is slow and so left to unusual formats."""
    if (day_first := _usual_order(format)) is not None and (
        found := _by_shape(cells, day_first, lambda text: datetime.datetime.strptime(text, format))
    ):
        return found[0] & ~Seen.DIFFERS, found[1]
    return _one_by_one(format, cells)


def short_years(cells: pa.Array) -> tuple[Seen, Array] | None:
    """Cells such as `03/04/20`, which are dates that only a format can tell."""
    pattern = rf"(?i)^([0-3]?\d/[0-3]?\d/|[0-3]?\d-({'|'.join(_NUMBER_OF)})-)\d\d{_TIME}$"
    if compute.match_substring_regex(cells, pattern).false_count:
        return None
    return Seen.DATE | Seen.DIFFERS, np.empty(0, "datetime64[D]")


@cache
def _usual_order(format: str) -> bool | None:
    """The `day_first` with which `spelled` reads dates of this format, if there is one."""
    sample = datetime.datetime(2001, 2, 3, 16, 5, 6, 7, datetime.UTC).strftime(format)
    cells = Strings.of([sample.encode()]).to_arrow("str")
    meant = _one_by_one(format, cells)
    for day_first in (True, False):
        found = spelled(day_first, cells)
        if meant and found and (found[0] & ~Seen.DIFFERS, found[1]) == meant:
            return day_first
    return None


def _one_by_one(format: str, cells: pa.Array) -> tuple[Seen, Array] | None:
    has_time, coded = re.search("%[HIMSfzcX]", format), cells.dictionary_encode()
    try:
        times = [datetime.datetime.strptime(text, format) for text in coded.dictionary.to_pylist()]
    except ValueError:
        return None
    texts = [(time if has_time else time.date()).isoformat().encode() for time in times]
    found = iso(Strings.of(texts).to_arrow("str"))
    return found and (found[0], found[1][to_numbers(coded.indices, "int32")])


def _by_shape(
    cells: pa.Array, day_first: bool, check: Callable[[str], object]
) -> tuple[Seen, Array] | None:
    """`check` gets a cell of each shape, and may refuse it with a ValueError."""
    data, offsets = to_lists(cells)
    if np.diff(offsets).max() > _LONGEST:
        return None
    digits = data - ord("0")
    shapes, codes = Strings(data - digits * (digits < 10), offsets).distinct()
    groups = split(codes.argsort(kind="stable"), offsets_of(np.bincount(codes)))
    seen, times = Seen.NOTHING, np.empty(len(cells), "datetime64[us]")
    for shape, rows in zip(shapes, groups, strict=True):
        try:
            check(cells[int(rows[0])].as_py())
            facts, times[rows] = _of_shape(shape.decode(), day_first, data, offsets[rows])
        except ValueError:
            return None
        seen |= facts
    return seen, times if Seen.TIME in seen else times.astype("datetime64[D]")


def _of_shape(shape: str, day_first: bool, data: Array, starts: Array) -> tuple[Seen, Array]:
    """The cells that start at these places in `data`. Raises ValueError unless all are dates."""
    if not (match := next(filter(None, (form.fullmatch(shape) for form in _SPELLINGS)), None)):
        raise ValueError(shape)
    marked = "".join(chr(_PLACE + at) if char == "0" else char for at, char in enumerate(shape))
    parts = {name: marked[slice(*match.span(name))].upper() for name in match.groupdict()}
    if either_order := "one" in parts:
        pair = parts["one"], parts["other"]
        parts["day"], parts["month"] = pair if day_first else pair[::-1]
    template = _as_iso(parts)
    text = np.empty((len(starts), len(template)), np.uint8)
    for at, code in enumerate(map(ord, template)):
        text[:, at] = code if code < _PLACE else data[code - _PLACE :].take(starts)
    if parts["half"]:
        hours = (text[:, 11] - ord("0")) * 10 + (text[:, 12] - ord("0"))
        hours = np.where(hours > 12, hours, hours % 12 + 12 * (parts["half"] == "PM"))
        text[:, 11:13] = np.transpose(np.divmod(hours, 10)) + ord("0")
    cells = Strings(text.ravel(), np.arange(0, text.size + 1, len(template))).to_arrow("str")
    if not (found := iso(cells)):
        raise ValueError(shape)
    differs = either_order and (text[:, 5:7] != text[:, 8:10]).any()
    return found[0] | (Seen.DIFFERS if differs else Seen.NOTHING), found[1]


def _as_iso(parts: dict[str, str]) -> str:
    month = _NUMBER_OF.get(parts["month"].lower(), parts["month"])
    date = f"{parts['year']}-{month:0>2}-{parts['day']:0>2}"
    zone = parts["zone"].replace("UTC", "Z")
    time = f"T{parts['hour']:0>2}:{parts['minute']}{parts['second']}{zone}"
    return date + time if parts["hour"] else date

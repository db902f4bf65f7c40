"""CSV cells as dates. Every spelling is turned into ISO 8601, which Arrow parses."""

from __future__ import annotations

import datetime
import re
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa
from pyarrow import compute

from colsnap.codecs.arrow_arrays import to_lists, to_numbers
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
    differs = Seen.NOTHING

    def respell(text: str) -> str:
        nonlocal differs
        match = next(filter(None, (spelling.fullmatch(text) for spelling in _SPELLINGS)), None)
        if not match:
            raise ValueError(text)
        parts = match.groupdict()
        if "one" in parts:
            pair = parts["one"], parts["other"]
            parts["day"], parts["month"] = pair if day_first else pair[::-1]
            differs = Seen.DIFFERS if int(pair[0]) != int(pair[1]) else differs
        return _as_iso(parts)

    found = iso(cells) or _respelled(cells, respell)
    return found and (found[0] | differs, found[1])


def formatted(format: str, cells: pa.Array) -> tuple[Seen, Array] | None:
    """Cells as `datetime.strptime` reads them."""
    has_time = re.search("%[HIMSfzcX]", format)

    def respell(text: str) -> str:
        found = datetime.datetime.strptime(text, format)
        return (found if has_time else found.date()).isoformat()

    return _respelled(cells, respell)


def short_years(cells: pa.Array) -> tuple[Seen, Array] | None:
    """Cells such as `03/04/20`, which are dates that only a format can tell."""
    pattern = rf"(?i)^([0-3]?\d/[0-3]?\d/|[0-3]?\d-({'|'.join(_NUMBER_OF)})-)\d\d{_TIME}$"
    if compute.match_substring_regex(cells, pattern).false_count:
        return None
    return Seen.DATE | Seen.DIFFERS, np.empty(0, "datetime64[D]")


def _respelled(cells: pa.Array, respell: Callable[[str], str]) -> tuple[Seen, Array] | None:
    coded = cells.dictionary_encode()
    try:
        texts = [respell(text).encode() for text in coded.dictionary.to_pylist()]
    except ValueError:
        return None
    found = iso(Strings.of(texts).to_arrow("str"))
    return found and (found[0], found[1][to_numbers(coded.indices, "int32")])


def _as_iso(parts: dict[str, str]) -> str:
    month = _NUMBER_OF.get(parts["month"].lower()) or int(parts["month"])
    date = f"{parts['year']}-{month:02}-{parts['day']:0>2}"
    if not parts["hour"]:
        return date
    hour, half = int(parts["hour"]), (parts["half"] or "").lower()
    if half and hour <= 12:
        hour = hour % 12 + 12 * (half == "pm")
    zone = (parts["zone"] or "").upper().replace("UTC", "Z")
    return f"{date}T{hour:02}:{parts['minute']}{parts['second'] or ''}{zone}"

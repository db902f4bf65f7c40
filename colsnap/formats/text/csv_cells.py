"""What the text in a CSV column means.

A reading is one way to take cells for something other than text, such as numbers with a decimal
comma. A column starts with all readings, and loses each that one of its cells rules out. With
none left it is text, and with two that disagree it is in doubt.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import compute

from colsnap.codecs.arrow_arrays import from_numbers, to_lists, to_numbers
from colsnap.codecs.protobuf.wire import Strings
from colsnap.codecs.tensors import Array
from colsnap.formats.text import csv_dates
from colsnap.formats.text.seen import EXACT, Seen, number_dtype, seen_in

Readings: TypeAlias = "dict[str, Seen] | None"
"""Those that are left, in order of preference, with what each has seen. None before any value."""

Parsed: TypeAlias = "tuple[Seen, Array] | None"
Reader: TypeAlias = "Callable[[pa.Array], Parsed]"

RIVALS = {"point": "comma", "day first": "month first"}
MISSING = (
    *("", "-", "--", ".", "?", "\\N", "<NA>", "NA", "N/A", "n/a", "na", "NaN", "nan", "NAN"),
    *("-nan", "-NaN", "NaT", "null", "Null", "NULL", "None", "none", "#N/A", "#NA", "#DIV/0!"),
    *("#VALUE!", "#NUM!", "#REF!", "#NULL!", "#NAME?", "\N{EN DASH}", "\N{EM DASH}"),
)

_PROBE = 32  # cells, which rule out most readings before the whole column is tried
_THIN_SPACES = "\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_MINUS = "\N{MINUS SIGN}"


def strings(texts: Iterable[str]) -> pa.Array:
    """An array of text. `pyarrow.array` would import pandas."""
    return Strings.of([text.encode() for text in texts]).to_arrow("str")


_MISSING = strings(MISSING)
_TRUE, _FALSE = strings(["true", "True", "TRUE"]), strings(["false", "False", "FALSE"])


class Cells(NamedTuple):
    """The cells of a column that hold a value, without spaces around them, and which those are."""

    filled: pa.Array
    valid: Array | None


def readers(decimal: str | None, date_format: str | None, codes: bool = True) -> dict[str, Reader]:
    """The readings that the options allow. With `codes`, `007` is no number."""
    found: dict[str, Reader] = {}
    if date_format is not None:
        found["date_format"] = partial(csv_dates.formatted, date_format)
    found["bool"] = _bools
    for name, mark in (("point", "."), ("comma", ",")):
        if decimal in (None, mark):
            found[name] = partial(_numbers, mark, codes)
    if date_format is not None:
        return found | {"ISO": csv_dates.iso}
    return found | {
        "day first": partial(csv_dates.spelled, True),
        "month first": partial(csv_dates.spelled, False),
        "short year": csv_dates.short_years,
    }


def cells_of(column: pa.Array) -> Cells:
    """A column without the marks for a missing value."""
    data, offsets = to_lists(column)
    valid = offsets[1:] != offsets[:-1]
    if not valid.all():
        offsets = np.append(offsets[:-1][valid], offsets[-1])
    firsts, lasts = data.take(offsets[:-1]), data.take(offsets[1:] - 1)
    if (firsts > ord(" ")).all() and (lasts - ord("0") < 10).all():
        filled = Strings(data, offsets).to_arrow("str")  # no mark ends in a digit
    else:
        column = compute.utf8_trim_whitespace(column)
        valid = ~to_numbers(compute.is_in(column, _MISSING), "bool")
        filled = column.filter(from_numbers(valid, "bool"))
    return Cells(filled, None if len(filled) == len(column) else valid)


def read(
    filled: pa.Array, known: Readings, readers: dict[str, Reader]
) -> tuple[Readings, dict[str, Array]]:
    """The readings that are left after these cells, and the cells' values in each."""
    if not len(filled):
        return known, {}
    found: dict[str, tuple[Seen, Array]] = {}
    same: dict[str, tuple[Seen, Array]] = {}
    for name in readers if known is None else known:
        reader = readers[name]
        if found.keys() - {"date_format"} and name not in map(RIVALS.get, found):
            break  # what is a number is no date, and so on
        if name in same:
            found[name] = same[name]
        elif (known or reader(filled[:_PROBE])) and (parsed := reader(filled)):
            found[name] = parsed
            if name in RIVALS and Seen.DIFFERS not in parsed[0]:
                same[RIVALS[name]] = parsed
    seen = {name: parsed[0] for name, parsed in found.items()}
    return join(known or seen, seen), {name: parsed[1] for name, parsed in found.items()}


def join(first: Readings, second: Readings) -> Readings:
    """The readings that suit the cells of both."""
    if first is None or second is None:
        return second if first is None else first
    both = {name: seen | second[name] for name, seen in first.items() if name in second}
    return {name: seen for name, seen in both.items() if dtype_of(seen)}


def dtype_of(seen: Seen) -> str | None:
    """The dtype for the values of a reading, if one holds them all."""
    if seen & (Seen.DATE | Seen.ZONE):
        mixed = Seen.DATE | Seen.ZONE in seen
        return None if mixed else "datetime64[us]" if Seen.TIME in seen else "datetime64[D]"
    return "bool" if Seen.BOOL in seen else number_dtype(seen)


def _bools(cells: pa.Array) -> Parsed:
    true, false = (to_numbers(compute.is_in(cells, words), "bool") for words in (_TRUE, _FALSE))
    return (Seen.BOOL, true) if (true | false).all() else None


def _numbers(decimal: str, codes: bool, cells: pa.Array) -> Parsed:
    data, seen = to_lists(cells)[0], Seen.NOTHING
    if points := bool((data == ord(".")).any()):
        seen |= Seen.DIFFERS
    if (points and decimal == ",") or not ((data - ord("-") <= 12) | (data == ord("e"))).all():
        if (data == ord(",")).any():
            seen |= Seen.DIFFERS | Seen.COMMA
        if (cells := _plainly(cells, decimal, codes)) is None:
            return None
    data, offsets = to_lists(cells)
    if codes:
        first = offsets[:-1] + (data.take(offsets[:-1]) == ord("-"))
        zeros = data.take(first, mode="clip") == ord("0")
        digits = data.take(first + 1, mode="clip") - ord("0") < 10
        if (zeros & digits & (offsets[1:] - first > 1)).any():
            return None
    whole = data.max() <= ord("9") and not (data == ord(".")).any()
    for dtype in ("int64", "uint64") if whole else ("float64",):
        try:
            numbers = to_numbers(cells.cast(dtype), dtype)
        except pa.ArrowInvalid:
            continue
        if whole:
            return seen | seen_in(numbers), numbers
        large = np.flatnonzero(np.abs(numbers) >= EXACT)
        texts = cells.take(from_numbers(large)).to_pylist() if len(large) else []
        return None if any(map(_is_changed, texts)) else (seen | Seen.FLOAT, numbers)
    return None


def _is_changed(text: str) -> bool:
    """Whether a float would round this integer, or take a finite number for infinity."""
    if np.isinf(number := float(text)):
        return "inf" not in text.lower()
    whole = re.fullmatch(r"(-?\d{1,400})(\.0*)?", text)
    return whole is not None and int(whole[1]) != number


def _plainly(cells: pa.Array, decimal: str, codes: bool) -> pa.Array | None:
    """The cells as a program writes numbers, or None if any is no number."""
    group = ("," if decimal == "." else ".") + _THIN_SPACES
    digits = rf"(\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)"
    number = rf"({digits}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?|(?i:inf(inity)?)"
    for some in (cells[:_PROBE], cells):
        if compute.match_substring_regex(some, rf"^[-+{_MINUS}]?({number})$").false_count:
            return None
    text = to_lists(cells)[0].tobytes()
    if codes and b"+" in text and compute.match_substring_regex(cells, r"^\+\d{7,}$").true_count:
        return None  # a telephone number
    for old, new in (*((mark, "") for mark in f"{group}+"), (_MINUS, "-"), (",", ".")):
        if old.encode() in text:
            cells = compute.replace_substring(cells, old, new)
    return cells

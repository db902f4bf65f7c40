"""Stored values for people and for scripts. Whatever the data holds, the result is inert text."""

from __future__ import annotations

import base64
import math
from itertools import islice
from typing import Any

import numpy as np

from colsnap.codecs.column import Column
from colsnap.codecs.tensors import Ragged, Sparse, Variant

_SHOWN_ITEMS = 8


def printable(text: str, limit: int | None = None) -> str:
    """One line, with escapes for control, direction and other invisible characters."""
    if limit is not None and len(text) > limit:
        return f"{printable(text[:limit])}..."
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def column_name(name: str) -> str:
    """A column's name. The one column of elements that are not nested has none."""
    return printable(name, 100) or "(element)"


def counted(count: int, noun: str) -> str:
    """Such as "1,000 elements"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(nbytes: float) -> str:
    """Such as "1.5 MB"."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.95 or unit == "TB":
            break
        nbytes /= 1000
    return f"{nbytes:.{int(unit != 'B')}f} {unit}"


def causes(column: Column) -> str:
    """Which elements widened a column, if any did."""
    found = {"variable": column.variable_since, "optional": column.optional_since}
    return ", ".join(f"{what} since element {at}" for what, at in found.items() if at is not None)


def brief(value: Any, limit: int) -> str:
    """A value in about `limit` characters. Only what is shown is looked at."""
    if isinstance(value, str):
        rest = f"... ({counted(len(value), 'character')})" if len(value) > limit else ""
        return printable(repr(value[:limit])) + rest
    if isinstance(value, bytes):
        shown = repr(value[:limit])
        whole = len(value) <= limit and len(shown) <= limit + 3
        return shown if whole else f"{shown[: max(16, limit // 2)]}... ({size(len(value))})"
    if isinstance(value, Variant):
        return f"Variant ({size(len(value.proto))})"
    if isinstance(value, Ragged):
        return f"Ragged of {counted(len(value), 'row')}: {brief(value.values, limit)}"
    if isinstance(value, Sparse):
        return f"Sparse of shape {list(value.shape)}: {brief(value.values, limit)}"
    if isinstance(value, np.ndarray):
        items = _items(value.flat, value.size, limit)
        whole = value.ndim == 1 and not items.endswith("...")
        return f"[{items}]" if whole else f"[{items}] shape {list(value.shape)}"
    if isinstance(value, dict):
        return f"{{{_items(map(_Pair, value.items()), len(value), limit)}}}"
    if isinstance(value, _Pair):
        return f"{printable(str(value[0]), 40)}: {brief(value[1], limit)}"
    if isinstance(value, list | tuple):
        return f"[{_items(value, len(value), limit)}]"
    return printable(str(value), limit)


class _Pair(tuple[Any, ...]):
    """A key and its value."""


def _items(items: Any, count: int, limit: int) -> str:
    shown = []
    for item in islice(items, max(_SHOWN_ITEMS, limit // 8)):
        if limit <= 0:
            break
        shown.append(brief(item, max(limit, 24)))
        limit -= len(shown[-1]) + 2
    return ", ".join([*shown, "..."] if len(shown) < count else shown)


def to_json(value: Any) -> Any:
    """A value in full, as strict JSON can hold it."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "biu":
            return array.tolist()
        return to_json((array.astype(str) if array.dtype.kind in "mM" else array).tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else _NOT_FINITE[str(value)]
    if isinstance(value, complex):
        return {"real": to_json(value.real), "imag": to_json(value.imag)}
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, Variant):
        return to_json(value.proto)
    if isinstance(value, Ragged | Sparse):
        return {name: to_json(getattr(value, name)) for name in value.__slots__}
    if isinstance(value, dict):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        fields, items = getattr(value, "_fields", None), list(map(to_json, value))
        return dict(zip(fields, items, strict=True)) if fields else items
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}

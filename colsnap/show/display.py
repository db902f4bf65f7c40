"""Names, counts and sizes for people. Whatever the data holds, the result is inert text."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the command starts without NumPy
    from colsnap.codecs.column import Column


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


def share(count: int, total: int) -> str:
    """Such as "12.5%". Only none is 0%, and only all is 100%."""
    percent = 100 * count / max(1, total)
    if 0 < count < total and not 0.1 <= percent <= 99.9:
        return "<0.1%" if percent < 1 else ">99.9%"
    return f"{round(percent, 1):g}%"


def figure(value: object) -> str:
    """A number to a few digits, or any other value as it is."""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.5g}"
    return f"{value:,}" if type(value) is int and abs(value) >= 10_000 else str(value)


def size(nbytes: float) -> str:
    """Such as "1.5 MB"."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.95 or unit == "TB":
            break
        nbytes /= 1000
    return f"{nbytes:.{int(unit != 'B')}f} {unit}"


def column_type(column: Column) -> str:
    """A column's type, with the elements that widened it, if any did."""
    since = {"variable": column.variable_since, "optional": column.optional_since}
    causes = ", ".join(f"{what} since element {at}" for what, at in since.items() if at is not None)
    return f"{column}  ({causes})" if causes else str(column)

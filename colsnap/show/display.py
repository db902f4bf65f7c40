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

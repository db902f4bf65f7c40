"""Columns of integers that stand for classes.

A negative number is no class: test sets have -1, and tokens that a loss should skip have -100.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from colsnap.errors import SpecError

Classes: TypeAlias = Sequence[str]


class _Checked(tuple[str, ...]):
    """Names that need no second look, however often their column is copied."""

    __slots__ = ()


def checked_classes(classes: Any, dtype: np.dtype[Any] | None) -> Classes:
    """A user's names for a column of this dtype, which is None unless it is of dense numbers."""
    if dtype is None or dtype.kind not in "iu":
        raise SpecError("only a column of integers has classes")
    names = classes if isinstance(classes, _Checked) else _distinct_names(classes)
    if len(names) - 1 > np.iinfo(dtype).max:
        raise SpecError(f"{dtype} cannot number {len(names)} classes")
    return names


def _distinct_names(classes: Any) -> _Checked:
    is_list = isinstance(classes, Sequence | np.ndarray) and not isinstance(classes, str)
    if not (is_list and len(classes) and all(isinstance(name, str) for name in classes)):
        raise SpecError(f"classes must be a list of names, found {classes!r:.80}")
    names = _Checked(map(str, classes))
    if len(set(names)) < len(names):
        last = {name: at for at, name in enumerate(names)}
        twice = next(name for at, name in enumerate(names) if last[name] != at)
        raise SpecError(f"classes must differ, but two are named {twice!r:.80}")
    return names


def agree(first: Classes, second: Classes) -> bool:
    """Whether each number that both have means the same class."""
    return first is second or first[: len(second)] == second[: len(first)]


def first_stray(numbers: np.ndarray[Any, Any], classes: Classes) -> int | None:
    """The place of the first number beyond the last class, if there is one."""
    if not len(numbers) or int(numbers.max()) < len(classes):
        return None
    return int((numbers >= len(classes)).argmax())


def stray(number: object, classes: Classes) -> str:
    """What is wrong with a label, for a message."""
    return f"the label {number}, but the last class is {len(classes) - 1}"


def listed(classes: Classes, most: int = 5) -> str:
    """The first few names, for people."""
    more = f", and {len(classes) - most:,} more" if len(classes) > most else ""
    return ", ".join(f"{name!r:.40}" for name in classes[:most]) + more

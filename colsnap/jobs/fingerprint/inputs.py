"""The option `inputs=`: what the user says that a function reads."""

from __future__ import annotations

import glob
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from colsnap.dataset import Dataset
from colsnap.engine.storage import Location, PathLike, locate
from colsnap.errors import NotFoundError, UsageError
from colsnap.jobs.fingerprint import files
from colsnap.jobs.fingerprint.parts import Part, digest
from colsnap.jobs.fingerprint.walk import Fingerprint

Input: TypeAlias = "PathLike | Dataset"
Inputs: TypeAlias = "Input | Iterable[Input] | Callable[..., Input | Iterable[Input]]"

_KINDS = (str, os.PathLike, Location, Dataset)


def as_list(given: Any) -> list[Input]:
    """One input or several, checked."""
    is_many = isinstance(given, Iterable) and not isinstance(given, (*_KINDS, bytes, Mapping))
    found = list(given) if is_many else [given]
    for one in found:
        if not isinstance(one, _KINDS):
            raise UsageError(
                "inputs must be paths, patterns, addresses or datasets, or a function that "
                f"returns them; found {'None' if one is None else f'a {type(one).__name__}'}"
            )
    return found


def cover(fingerprint: Fingerprint, inputs: list[Input]) -> None:
    """Add inputs to a fingerprint. One that is missing is refused, since a typo covers nothing."""
    if datasets := [one for one in inputs if isinstance(one, Dataset)]:
        fingerprint.parts["datasets of inputs"] = Part(digest(fingerprint.tokens(datasets)), "")
    given = (one for one in inputs if not isinstance(one, Dataset))
    paths = sorted(
        {one if isinstance(one, Location) else os.fsdecode(one) for one in given}, key=str
    )
    for path in fingerprint.add_files("inputs", paths):
        if glob.has_magic(str(path)) and not str(path).startswith(("http:", "https:")):
            logging.getLogger("colsnap").warning("the input %s matches no file", path)
        elif not files.exists(str(path)) and not locate(path, fingerprint.options).exists():
            raise NotFoundError(
                f"the input {path} does not exist; for a file that may be absent, give a pattern"
            )

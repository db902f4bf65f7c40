"""The option `inputs=`: what the user says that a function reads."""

from __future__ import annotations

import glob
import inspect
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from colsnap.engine.read.source import SourceHolder
from colsnap.engine.storage import Location, PathLike, locate, unsigned
from colsnap.errors import NotFoundError, UsageError
from colsnap.jobs.fingerprint import files
from colsnap.jobs.fingerprint.parts import Part, digest
from colsnap.jobs.fingerprint.walk import Fingerprint

Input: TypeAlias = "PathLike | SourceHolder"
Inputs: TypeAlias = "Input | Iterable[Input] | Callable[..., Input | Iterable[Input]]"

_KINDS = (str, os.PathLike, Location, SourceHolder)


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


def of_call(inputs: Inputs, call: inspect.BoundArguments) -> list[Input]:
    """The inputs of one call. A function takes all of its arguments, or some of them by name."""
    if not callable(inputs):
        return as_list(inputs)
    try:
        wanted = inspect.signature(inputs, follow_wrapped=False)
    except ValueError:  # a builtin, such as `str`
        wanted = call.signature
    given = call.kwargs | call.arguments
    by_name = {name: given[name] for name in wanted.parameters if name in given}
    for args, kwargs in (call.args, call.kwargs), ((), by_name):
        try:
            wanted.bind(*args, **kwargs)
        except TypeError:
            continue
        return as_list(inputs(*args, **kwargs))
    raise UsageError(
        f"inputs takes ({', '.join(wanted.parameters)}), but must take the function's arguments "
        f"({', '.join(call.arguments)}): all of them, or some under those names"
    )


def cover(fingerprint: Fingerprint, inputs: list[Input]) -> None:
    """Add inputs to a fingerprint. One that is missing is refused, since a typo covers nothing."""
    if datasets := [one for one in inputs if isinstance(one, SourceHolder)]:
        fingerprint.parts["datasets of inputs"] = Part(digest(fingerprint.tokens(datasets)), "")
    given = (one for one in inputs if not isinstance(one, SourceHolder))
    paths = sorted(
        {one if isinstance(one, Location) else os.fsdecode(one) for one in given}, key=str
    )
    for path in fingerprint.add_files("inputs", paths):
        if glob.has_magic(str(path)) and not str(path).startswith(("http:", "https:")):
            folder = files.fixed_folder(str(path)) or "."
            if not locate(folder, fingerprint.options).exists():
                raise NotFoundError(f"the folder {folder} of the input {path} does not exist")
            logging.getLogger("colsnap").warning("the input %s matches no file", path)
        elif not files.exists(str(path)) and not locate(path, fingerprint.options).exists():
            shown = unsigned(str(path))
            raise NotFoundError(
                f"the input {shown} does not exist; for a file that may be absent, give a pattern"
            )

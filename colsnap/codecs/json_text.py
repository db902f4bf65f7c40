"""Values as JSON text and back, exactly.

msgspec does the usual values. It writes what JSON lacks as something else without a word, such as
a tuple as a list and NaN as null, so its text counts only if that reads back equal. Any other value
is looked through, and is either refused or written by the standard library, which also has `NaN`,
`Infinity` and lone surrogates.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from colsnap.codecs import pictures
from colsnap.errors import SpecError

MAX_DEPTH = 200  # far enough from Python's limit of recursion that any reader can parse and pickle

_TOO_DEEP = f"JSON may be nested at most {MAX_DEPTH} levels deep"
_WAYS_OUT = {tuple: "make it a list", np.ndarray: "pass its tolist()"}
_write, _read = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode
_sorted = msgspec.json.Encoder(order="sorted").encode
_skip = msgspec.json.Decoder(msgspec.Raw).decode


def encode(value: object) -> bytes:
    """UTF-8 that `decode` turns into an equal value. Raises `SpecError` if there is none."""
    try:
        text = _write(value)
        if _read(text) == value and (len(text) <= 2 * MAX_DEPTH or not _too_deep(text)):
            return text
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError):
        pass
    try:
        return json.dumps(_plain(value, ()), separators=(",", ":")).encode()
    except SpecError:
        raise
    except ValueError as error:  # an integer of more digits than Python converts
        raise SpecError(f"a value that JSON cannot hold: {error}") from None


def canonical(value: object) -> bytes:
    """`encode` with sorted keys, so that equal values have one text."""
    return json.dumps(_plain(value, ()), separators=(",", ":"), sort_keys=True).encode()


def decode(text: Any) -> Any:
    """The value in a buffer of JSON. Raises ValueError if there is none."""
    try:
        try:
            return _read(text)
        except msgspec.DecodeError:
            return json.loads(str(text, "utf-8"))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def decode_all(texts: list[bytes]) -> list[Any]:
    """`decode` for each of many."""
    with suppress(msgspec.DecodeError, RecursionError):
        return list(map(_read, texts))
    return list(map(decode, texts))


def differ(first: object, second: object) -> bool:
    """Whether two values have other keys, values or types of number. NaN counts as None.

    False where JSON cannot tell.
    """
    with suppress(TypeError, ValueError, OverflowError, RecursionError):
        return _sorted(first) != _sorted(second)
    return False


def check(text: bytes) -> None:
    """Raise ValueError unless this is JSON within the limit of nesting."""
    try:
        _skip(text)
    except (msgspec.DecodeError, RecursionError):
        decode(text)
    if len(text) > 2 * MAX_DEPTH and _too_deep(text):
        raise ValueError(_TOO_DEEP)


def _too_deep(text: bytes) -> bool:
    # Unlike `count`, `replace` skips ahead with memchr.
    if len(text) - len(text.replace(b"[", b"").replace(b"{", b"")) <= MAX_DEPTH:
        return False
    level = [decode(text)]
    for _ in range(MAX_DEPTH):
        level = [
            item
            for node in level
            if type(node) in (dict, list)
            for item in (node.values() if type(node) is dict else node)
            if type(item) in (dict, list)
        ]
        if not level:
            return False
    return True


def _plain(value: object, path: tuple[object, ...]) -> object:
    """An equal value of the types that JSON has."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if isinstance(value, str):
        if not value.isascii() and json.loads(json.dumps(value)) != value:
            raise _refusal("two surrogates that would read back as one character", path)
        return value
    if value is None or isinstance(value, int | float):
        return value
    if not isinstance(value, list | Mapping):
        is_file = isinstance(value, bytes) or pictures.is_picture(value)
        way_out = "give files a column of their own" if is_file else _WAYS_OUT.get(type(value))
        raise _refusal(f"a {type(value).__name__}", path, way_out)
    if len(path) == MAX_DEPTH:
        raise SpecError(_TOO_DEEP)
    if isinstance(value, list):
        return [_plain(item, (*path, at)) for at, item in enumerate(value)]
    for key in value:
        if not isinstance(key, str):
            raise _refusal(f"the key {key!r:.40}", path, "make it a string")
    return {_plain(key, path): _plain(item, (*path, key)) for key, item in value.items()}


def _refusal(what: str, path: tuple[object, ...], way_out: str | None = None) -> SpecError:
    where = " at " + "".join(f"[{key!r:.40}]" for key in path[:8]) if path else ""
    return SpecError(f"{what}{where}, which JSON cannot hold" + (f"; {way_out}" if way_out else ""))

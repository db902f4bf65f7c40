"""A fingerprint as named parts, which people can read and compare. No secret is shown."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from xxhash import xxh3_128_hexdigest

from colsnap.jobs.fingerprint.files import exists

Description: TypeAlias = Mapping[str, str]

_SECRET_NAME = re.compile(
    r"key|secret|passw|passphrase|pwd|auth|cred|cookie|session|sign|salt|private|dsn|environment"
    r"|login|token(?!s|iz)|(?<![a-z])(pw|pass|pin)(?![a-z])",
    re.IGNORECASE,
)
_PLAIN_TEXT = re.compile(r"[\w .,*/-]{0,32}")
_RANDOM_WORD = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{7}|[a-z\d]{16}", re.IGNORECASE)
_MAX_CHANGES = 8
_HIDDEN = "<hidden>"


class Part(NamedTuple):
    """One thing that a fingerprint covers: what tells it apart, and what may be shown of it."""

    token: str
    shown: str


def digest(text: str) -> str:
    """128 bits that stand for `text`."""
    return xxh3_128_hexdigest(text.encode(errors="surrogatepass"))


@lru_cache(4096)
def _is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def show(name: str, value: object) -> str:
    """A value if it is short and harmless, and otherwise at most its kind."""
    kind = type(value).__name__
    if _is_secret(name):
        return _HIDDEN
    if value is None or type(value) in (bool, float) or (type(value) is int and abs(value) < 1e15):
        return repr(value)
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
        plain = _PLAIN_TEXT.fullmatch(text) and not _RANDOM_WORD.search(text)
        return repr(str(text)) if plain or (len(text) < 300 and exists(text)) else _HIDDEN
    if isinstance(value, list | tuple | set | frozenset | dict):
        return f"<{kind} of {len(value)}>"
    return repr(value) if type(value) is range else f"<{kind}>"


def describe(parts: Mapping[str, Part], salt: str) -> dict[str, str]:
    """Each part in words, with a short hash wherever those do not tell it apart.

    What may be a secret gets none, since even a salted hash would confirm a guess.
    """
    return {
        name: shown
        if shown in (token, _HIDDEN)
        else f"{shown} #{digest(salt + token)[:6]}".lstrip()
        for name, (token, shown) in sorted(parts.items())
    }


def changes(old: Description, new: Description) -> str:
    """How the descriptions of two keys differ, given that the keys do."""
    found = []
    for name in sorted({*old, *new}):
        if name not in old:
            found.append(f"{name} is new")
        elif name not in new:
            found.append(f"{name} is no longer used")
        elif old[name] != new[name]:
            found.append(f"{name} was {old[name]} and is {new[name]}")
    if not found:
        hidden = [name for name, shown in new.items() if shown == _HIDDEN]
        return f"{' or '.join(hidden) or 'a value'} has changed"
    more = f"; and {len(found) - _MAX_CHANGES} more" if len(found) > _MAX_CHANGES else ""
    return "; ".join(found[:_MAX_CHANGES]) + more

"""Storage options on their way to obstore."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Options: TypeAlias = dict[str, Any]

_ENVIRONMENT = ("AWS_", "AZURE_", "GOOGLE_", "GCE_", "CLOUDSDK_", "STORAGE_EMULATOR_", "SSL_CERT_")
_MULTILINE = re.compile("service_account_key|certificate", re.IGNORECASE)


@dataclass(frozen=True)
class Access:
    """How to reach a server. It holds secrets, so it shows nothing.

    Attributes:
        options: the user's storage options, pickled.
        query: that of a web address, which may be its signature, or may say which file is meant.
        environment: differs once the providers' variables have, so that they are read again.
    """

    options: bytes = field(repr=False, compare=False)
    query: str = field(repr=False)
    environment: int = field(repr=False, compare=False)


def environment_now() -> int:
    """A hash of the variables that say where buckets are, and who asks."""
    return hash(
        tuple((name, os.environ[name]) for name in os.environ if name.startswith(_ENVIRONMENT))
    )


def plain(options: Options, *prefixes: str) -> Options:
    """Options by their shortest names: obstore also takes `config={"AWS_REGION": ...}`."""
    found = {}
    for name, value in {**(options.get("config") or {}), **options}.items():
        if isinstance(value, str) and not value.isprintable() and not _MULTILINE.search(name):
            raise ValueError(f"the option {name!r} holds a line break or control character")
        short = name.lower()
        for prefix in prefixes:
            short = short.removeprefix(prefix)
        if short != "config" and value is not None:
            found[short] = value
    return found


def first(options: Options, *names: str) -> Any:
    """Take some names of one option out, and give the value of the first that is set."""
    values = [options.pop(name, None) for name in names]
    return next(filter(None, values), None)


def variable(*names: str) -> str | None:
    """The first of some environment variables that is set."""
    return next(filter(None, map(os.environ.get, names)), None)


def is_on(value: object) -> bool:
    """Whether a switch is on, as an option or in the environment."""
    return str(value).lower() in ("1", "true", "on", "yes", "y")

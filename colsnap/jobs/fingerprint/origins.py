"""Whose a module is: a library's, known by its version, or the user's, known by its code."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from colsnap.jobs.fingerprint.files import listing

_INSTALLED = re.compile(r"(.*/(?:site|dist)-packages)/(.+)")
STANDARD = os.path.dirname(os.__file__) + "/"
_OWN = f"{Path(__file__).parents[2]}/"


class Library(NamedTuple):
    """An installed package."""

    name: str
    version: str


PYTHON = Library("python", "{}.{}".format(*sys.version_info))


def loaded(module: str, attributes: str) -> Any:
    """Something of a library's, or None if no import has come as far as to define it."""
    found: object = sys.modules.get(module)
    for attribute in attributes.split("."):
        found = getattr(found, attribute, None)
    return found


def library_of(namespace: Mapping[str, Any]) -> Library | None:
    """The library of the module with these globals. None for the user's, editable or not."""
    name, file = namespace.get("__name__"), namespace.get("__file__")
    if not isinstance(name, str) or name in ("__main__", "__mp_main__"):
        return None
    if isinstance(file, str):
        installed, top = _library_at(file), sys.modules.get(name.partition(".")[0])
        version = vars(top).get("__version__") if installed and top else None
        return _as_loaded(installed, version) if isinstance(version, str) else installed
    if name in sys.builtin_module_names:
        return PYTHON
    parent = sys.modules.get(name.rpartition(".")[0])  # an extension may make modules of no file
    return library_of(vars(parent)) if parent and "__path__" not in namespace else None


def library_named(name: str) -> Library | None:
    """The library of a top-level module, which is not imported for this."""
    if module := sys.modules.get(name):
        return library_of(vars(module))
    if name in sys.builtin_module_names:
        return PYTHON
    spec = find_spec(name)
    if spec and spec.origin == "frozen":
        return PYTHON
    return _library_at(spec.origin) if spec and spec.origin else None


@cache
def _as_loaded(installed: Library, version: str) -> Library:
    """A library that was upgraded after its import still runs as it was."""
    release = re.escape(version.partition("+")[0])
    if installed is PYTHON or re.match(rf"{release}\b", installed.version):
        return installed
    return Library(installed.name, f"{installed.version}, loaded as {version}")


@cache
def _library_at(file: str) -> Library | None:
    if match := _INSTALLED.fullmatch(file):
        site, parts = Path(match[1]), match[2].split("/")
        depth = 1  # passes over namespaces that several libraries share, such as `google`
        while depth < len(parts) and not site.joinpath(*parts[:depth], "__init__.py").exists():
            depth += 1
        return _distribution(site, "/".join(parts[:depth]))
    if file.startswith(_OWN):  # an editable colsnap is still no code of the user's
        return Library("colsnap", "")
    return PYTHON if file.startswith(STANDARD) else None


@cache
def _distribution(site: Path, package: str) -> Library:
    """What installed a package. `importlib.metadata` would take tenths of a second to say."""
    word = re.split(r"[-_.]", package.rpartition("/")[2].strip("_").lower())[0]
    infos = sorted(info.name for info in site.glob("*.dist-info"))
    own_files = re.compile(rb"^%s(?:/[^,]*)?,sha256=.*" % re.escape(package.encode()), re.MULTILINE)
    for info in sorted(infos, key=lambda name: (word not in name.lower(), len(name))):
        with suppress(OSError):
            record = (site / info / "RECORD").read_bytes()
            if package.encode() in record and own_files.search(record):
                name, _, version = info.removesuffix(".dist-info").partition("-")
                if (site / info / "direct_url.json").exists():  # it can change within a version
                    version += " " + xxh3_64_hexdigest(b"".join(sorted(own_files.findall(record))))
                return Library(name.lower(), version)
    return Library(package, xxh3_64_hexdigest(repr(listing(f"{site}/{package}")).encode()))


def source_digest(file: str) -> str:
    """The checksum of a module's file as it is now."""
    try:
        status = os.stat(file)
        return _checksum(file, status.st_size, status.st_mtime_ns)
    except OSError:
        return "unreadable"


@lru_cache(1024)
def _checksum(file: str, size: int, modified: int) -> str:
    return xxh3_64_hexdigest(Path(file).read_bytes())

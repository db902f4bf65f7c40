"""Work that is put off until it is needed, in ways that a fork cannot leave locked."""

from __future__ import annotations

import logging  # noqa: F401 (see below)
import os
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["IMPORTING", "cached_property", "is_instance", "module"]

IMPORTING = threading.RLock()
"""Held around an import that a read may make. A fork waits for it, since a module that another
thread was importing would stay locked and half made in the child."""

# The hook that is registered last runs first. Were that logging's, a fork would hold its lock
# while it waited here for an import that makes a logger.
os.register_at_fork(
    before=IMPORTING.acquire, after_in_parent=IMPORTING.release, after_in_child=IMPORTING.release
)


class _Module:
    __slots__ = ("__dict__", "__name")

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # tools probe for these, and should not cause the import
            raise AttributeError(attribute)
        with IMPORTING:
            imported = import_module(self.__name)
        self.__dict__ = vars(imported)  # later names are found without this method
        return getattr(imported, attribute)


def module(name: str) -> Any:
    """Stands for a module that is slow to import, until one of its names is used."""
    return _Module(name)


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of a module that may be missing, or only half imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        """`functools.cached_property` without the lock that it has before Python 3.12."""

        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            # Threads may both compute it, and then both use the first result.
            return vars(instance).setdefault(self._compute.__name__, self._compute(instance))

"""Work that is put off until it is needed, in ways that a fork cannot leave locked."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

__all__ = ["IMPORTING", "cached_property"]

IMPORTING = threading.RLock()
"""Held around an import that a read may make. A fork waits for it, since a module that another
thread was importing would stay locked and half made in the child."""

os.register_at_fork(
    before=IMPORTING.acquire, after_in_parent=IMPORTING.release, after_in_child=IMPORTING.release
)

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

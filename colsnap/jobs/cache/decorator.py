"""`colsnap.cache`: its options, and the function that it returns."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, Literal, cast, get_args

from colsnap.codecs.aliases import Element
from colsnap.dataset import Dataset
from colsnap.engine.storage import PathLike, StorageOptions, locate
from colsnap.engine.storage.leases import EXPIRY
from colsnap.engine.write.writer import elements_of
from colsnap.errors import UsageError
from colsnap.index.keys import whole
from colsnap.jobs.cache.call import Call, Function, Mode, Settings, pass_through
from colsnap.jobs.fingerprint.inputs import Inputs, as_list
from colsnap.jobs.parallel.workers import Workers

_WRITER_OPTIONS = ("compression", "shard_size", "spec", "metadata")


def cache(
    root: PathLike,
    *,
    inputs: Inputs | None = None,
    seed: int | None = None,
    key: str | Callable[..., object] | None = None,
    mode: Mode = "auto",
    workers: int | None = None,
    executor: Executor | Literal["ray"] | None = None,
    expiry: float = EXPIRY,
    storage_options: StorageOptions = None,
    **options: Any,
) -> Callable[[Function], Cached]:
    """Decorate a function that yields elements, so that a call returns them as a `Dataset`.

    They are computed again if any of these differ: the arguments and the files that they name,
    the code that the function reaches, the versions of its libraries, `inputs` and `seed`.

    Args:
        root: the cache's folder, which several functions and programs may share.
        inputs: what else the function reads: paths, patterns, addresses or datasets, or a function
            of some or all arguments that returns them. Required without `key`; it may be `[]`.
        seed: seeds the global random generators for the run. With neither this nor `key`, a run
            that moves one of them raises `UsageError`.
        key: a string stands for the function's code, and the arguments still count. A function,
            which is given the same arguments, returns what stands for both.
        mode: `"read"` never computes, `"write"` always does, and `"passthrough"` only calls the
            function and returns its elements.
        workers: compute with `build`, on this many processes. The first argument must be a list
            or a dataset, and each task gets a piece of it.
        executor: the same, on `"ray"` or a `concurrent.futures` executor.
        expiry: the seconds after which a writer that has stalled is taken for dead.
        storage_options: for a cache, inputs and arguments that are in a bucket.
        options: `Writer`'s `compression`, `shard_size`, `spec` and `metadata`.
    """
    if callable(root):
        raise UsageError('cache needs a folder: write @colsnap.cache("cache/", inputs=[...])')
    if mode not in get_args(Mode):
        raise UsageError(f"mode must be one of {get_args(Mode)}, found {mode!r}")
    if not (key is None or isinstance(key, str) or callable(key)):
        raise UsageError(f"key must be a string or a function, found a {type(key).__name__}")
    if not isinstance(expiry, int | float) or not 0 < expiry < 1e9:
        raise UsageError(f"expiry must be a positive number of seconds, found {expiry!r}")
    if unknown := [name for name in options if name not in _WRITER_OPTIONS]:
        raise UsageError(f"cache has no option {unknown[0]!r}")
    if seed is not None and (seed := whole("seed", seed)) >= 2**32:
        raise UsageError(f"seed must be less than 2**32, found {seed}")
    pool = None if workers is None and executor is None else Workers(workers, executor)
    place = locate(root, storage_options)
    if inputs is None and key is None:
        raise UsageError(
            "cache needs to know which files the function reads. Write "
            f'@colsnap.cache({str(root)!r}, inputs=["data/*.txt"]), or inputs=[] if it reads '
            "none but those that its arguments name"
        )
    if isinstance(inputs, Iterator):
        raise UsageError(
            "inputs is an iterator, which would miss the files that come later: give a pattern, "
            'such as inputs="data/*.txt" in place of Path("data").glob("*.txt"), or else a list'
        )
    declared = inputs if callable(inputs) else as_list([] if inputs is None else inputs)
    settings = Settings(place, declared, seed, key, mode, pool, expiry, storage_options, options)
    return lambda function: Cached(function, settings)


class Cached:
    """A function under `colsnap.cache`."""

    def __init__(self, function: Function, settings: Settings) -> None:
        if not callable(function):
            raise UsageError(f"cache decorates a function, found a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._settings = function, settings
        attributes = vars(self)

        def state() -> dict[str, Any]:
            return attributes

        # `pickle` finds this by name, as it would the function; cloudpickle can send it by value.
        state.__module__ = self.__module__
        state.__qualname__ = f"{getattr(self, '__qualname__', '')}._state"
        self._state = state

    def __reduce__(self) -> Any:
        function = self._function
        if isinstance(function, types.MethodType):
            held = inspect.getattr_static(function.__self__, function.__name__, None)
            if isinstance(held, Cached) and held._function is function.__func__:
                return getattr, (function.__self__, function.__name__)
        found: Any = sys.modules.get(self.__module__)
        for name in self._state.__qualname__.split("."):
            found = getattr(found, name, None)
        if found is self._state or "<locals>" in self._state.__qualname__:
            return object.__new__, (Cached,), self._state  # as a state, since it may call itself
        return Cached, (function, self._settings)

    def __setstate__(self, state: Callable[[], dict[str, Any]]) -> None:
        vars(self).update(state())

    def __call__(self, *args: Any, **kwargs: Any) -> Dataset:
        """The function's elements as a `Dataset`. Waits for anyone who is computing them."""
        if self._settings.mode == "passthrough":
            return cast(Dataset, pass_through(self._function, self._settings, args, kwargs))
        return Call(self._function, self._settings, args, kwargs).dataset()

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[Element]:
        """The elements one by one: read, or written as they pass. It never waits for a writer."""
        if self._settings.mode == "passthrough":
            return iter(elements_of(self(*args, **kwargs)))
        return Call(self._function, self._settings, args, kwargs).stream()

    def __get__(self, instance: object, owner: type | None = None) -> Cached:
        if instance is None:
            return self

        def bound(option: Any) -> Any:
            return types.MethodType(option, instance) if callable(option) else option

        settings = self._settings
        settings = replace(settings, key=bound(settings.key), inputs=bound(settings.inputs))
        return Cached(bound(self._function), settings)

    def __colsnap_key__(self) -> object:
        settings = self._settings
        code = self._function if settings.key is None else settings.key
        chosen = [one for one in (settings.inputs or None, settings.seed) if one is not None]
        return code, repr(settings.options), settings.workers is None, *chosen

"""The pipeline cache: a function's elements are computed once, and opened afterwards."""

from __future__ import annotations

import functools
import inspect
import itertools
import logging
import re
import sys
import time
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from colsnap.dataset import Dataset
from colsnap.engine.catalog import versions
from colsnap.engine.catalog.manifest import Manifest
from colsnap.engine.read.reader import Reader
from colsnap.engine.storage import Location, PathLike, StorageOptions, locate
from colsnap.engine.storage.leases import EXPIRY, Lease
from colsnap.engine.write.writer import Writer, elements_of
from colsnap.errors import ConflictError, Error, NotFoundError, UsageError
from colsnap.jobs import cache_entries
from colsnap.jobs.cache_entries import Run
from colsnap.jobs.fingerprint import parts, watch
from colsnap.jobs.fingerprint.seeds import Seeds
from colsnap.jobs.fingerprint.walk import Fingerprint, Unfingerprintable, write_targets

Mode: TypeAlias = Literal["auto", "read", "write", "passthrough"]

_log = logging.getLogger("colsnap")
_WRITER_OPTIONS = ("compression", "shard_size", "spec", "metadata")


def cache(
    root: PathLike,
    *,
    key: str | Callable[..., Any] | None = None,
    mode: Mode = "auto",
    workers: int | None = None,
    executor: Any = None,
    expiry: float = EXPIRY,
    storage_options: StorageOptions = None,
    **options: Any,
) -> Callable[[Callable[..., Iterable[Any]]], Cached]:
    """Decorate a function that yields elements, so that a call returns them as a `Dataset`.

    They are computed again only if the arguments, or anything that the function reaches, differ.

    Args:
        root: the cache's folder, which several functions and programs may share.
        key: a string stands for the function's code, and the arguments still count. A function,
            which is given the same arguments, returns what stands for both.
        mode: `"read"` never computes, `"write"` always does, and `"passthrough"` only calls the
            function and returns what it returns.
        workers: compute with `build`, on this many processes. The first argument must be a list
            or a dataset, and each task gets a piece of it.
        executor: the same, on `"ray"` or a `concurrent.futures` executor.
        expiry: the seconds after which a writer that has stalled is taken for dead.
        storage_options: for a cache in a bucket, and for arguments that are addresses in one.
        options: `Writer`'s `compression`, `shard_size`, `spec` and `metadata`.
    """
    if callable(root):
        raise UsageError('cache needs a folder: write @colsnap.cache("cache/")')
    if mode not in get_args(Mode):
        raise UsageError(f"mode must be one of {get_args(Mode)}, found {mode!r}")
    if not (key is None or isinstance(key, str) or callable(key)):
        raise UsageError(f"key must be a string or a function, found a {type(key).__name__}")
    if not isinstance(expiry, int | float) or not 0 < expiry < 1e9:
        raise UsageError(f"expiry must be a positive number of seconds, found {expiry!r}")
    if unknown := [name for name in options if name not in _WRITER_OPTIONS]:
        raise UsageError(f"cache has no option {unknown[0]!r}")
    pool = None
    if workers is not None or executor is not None:
        from colsnap.jobs.workers import Workers

        pool = Workers(workers, executor)
    place = locate(root, storage_options)
    settings = _Settings(place, key, mode, pool, expiry, storage_options, options)
    return lambda function: Cached(function, settings)


@dataclass(frozen=True)
class _Settings:
    root: Location
    key: Any
    mode: Mode
    workers: Any
    expiry: float
    storage_options: StorageOptions
    options: dict[str, Any]


class Cached:
    """A function under `colsnap.cache`."""

    def __init__(self, function: Callable[..., Iterable[Any]], settings: _Settings) -> None:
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

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The function's elements as a `Dataset`. Waits for anyone who is computing them."""
        if self._settings.mode == "passthrough":
            return self._function(*args, **kwargs)
        return _Call(self._function, self._settings, args, kwargs).dataset()

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """The elements one by one: read, or written as they pass. It never waits for a writer."""
        if self._settings.mode == "passthrough":
            return iter(elements_of(self._function(*args, **kwargs)))
        return _Call(self._function, self._settings, args, kwargs).stream()

    def __get__(self, instance: Any, owner: Any = None) -> Cached:
        if instance is None:
            return self
        key = self._settings.key
        settings = replace(
            self._settings, key=types.MethodType(key, instance) if callable(key) else key
        )
        return Cached(types.MethodType(self._function, instance), settings)

    def __colsnap_key__(self) -> Any:
        settings = self._settings
        code = self._function if settings.key is None else settings.key
        return code, repr(settings.options), settings.workers is None


class _Call:
    """One call of a cached function.

    Attributes:
        _folder: the entry that `_find` found, or else where one should be written.
        _rejected: why `_find` passed over an entry of the same key, if it did.
    """

    def __init__(self, function: Any, settings: _Settings, args: Any, kwargs: Any) -> None:
        self._function, self._settings = function, settings
        self._bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
        self._bound.apply_defaults()
        named = function.func if isinstance(function, functools.partial) else function
        self._title = getattr(named, "__qualname__", type(named).__qualname__)
        self._fingerprint = self._take_fingerprint()
        self._name = f"{cache_entries.stem(self._title)}-{self._fingerprint.key}"
        for outer in watch.listening():  # a cached caller depends on all that this call does
            for path in self._fingerprint.local_paths:
                outer.note("files", path)
        self._replaced: str | None = None
        if settings.mode == "write" and (run := self._find()):
            self._replaced = run.manifest.lineage

    def _take_fingerprint(self) -> Fingerprint:
        settings, function, bound = self._settings, self._function, self._bound
        found = Fingerprint(function, settings.root, settings.storage_options)
        hint = "key=, a function of the arguments that returns what the elements depend on"
        try:
            if callable(settings.key):
                found.add("key", settings.key(*bound.args, **bound.kwargs))
            else:
                written = write_targets(function)
                for name, value in bound.arguments.items():
                    found.add(f"argument {name}", value, is_target=name in written)
                if isinstance(function, types.MethodType):
                    found.add("the instance", function.__self__)
                hint = "key=, a string that you change whenever the function's elements change"
                if settings.key is None:
                    found.add("the function", function)
                else:
                    found.add("key", settings.key, is_target=True)
        except Unfingerprintable as error:
            raise UsageError(f"{self._title}: {error}. Give cache a {hint}") from error.__cause__
        found.parts["name"] = parts.Part(found.token(self._title), repr(self._title))
        if settings.options or settings.workers:
            found.add("options", (settings.options, settings.workers is None), is_target=True)
        return found

    def _folders(self) -> Iterator[Location]:
        """The entries that this key may have. Most keys have one, which is tried unlisted."""
        root = self._settings.root
        yield root / self._name
        with suppress(NotFoundError):
            others = cache_entries.starting(root, self._name[:-4])
            yield from (root / name for name in reversed(others) if name != self._name)

    def _find(self) -> Run | None:
        """The run of an entry that has this key, and whose inputs are as they were."""
        root, taken = self._settings.root, set()
        self._rejected: str | None = None
        for folder in self._folders():
            if run := Run.load(folder, keyed=self._settings.key is not None):
                if not (changed := run.outdated(root)):
                    self._folder = folder
                    return None if run.manifest.lineage == self._replaced else run
                taken.add(folder)
                self._rejected = f"since it last ran, {changed} has changed"
        later = (f"{self._name[:-4]}{number:04x}" for number in itertools.count())
        folders = (root / name for name in itertools.chain([self._name], later))
        self._folder = next(folder for folder in folders if folder not in taken)
        if self._settings.mode == "read":
            why = self._difference() or "it has never been computed"
            raise NotFoundError(f"{self._title} has no entry in {root}: {why}")
        return None

    def _difference(self) -> str | None:
        key = self._fingerprint.parts
        return self._rejected or cache_entries.difference(self._folder, self._title, key)

    def _open(self, run: Run) -> Dataset:
        for outer in watch.listening():
            outer.generators.update(run.seeds)
            for name in run.inputs:
                outer.note(*name.split(" ", 1))
        return Dataset(Reader(self._folder, run.manifest))

    def dataset(self) -> Dataset:
        """Open the entry, after computing it or waiting for it if need be."""
        pause = 0.0
        while not (run := self._find()):
            with self._turn(from_self=True) as attempt:
                if attempt and (run := self._compute(attempt)):
                    break
            if not pause:
                _log.info("waiting for another writer of %s", self._folder)
            time.sleep(pause := min(1.0, 1.5 * pause + 0.01))
        return self._open(run)

    def stream(self) -> Iterator[Any]:
        """Read the entry, write it as its elements pass, or leave that to whoever is at it."""
        run = self._find()
        return iter(self._open(run)) if run else self._first_pass()

    def _first_pass(self) -> Iterator[Any]:
        with self._turn(from_self=False) as attempt:
            if attempt:
                with self._writer() as writer:
                    attempt.lease.progress = writer.__len__  # the consumer may walk away
                    yield from attempt.reads.follow(self._elements, writer.write_through)
                    # The consumer ran in between, and may have changed what the function reads.
                    if changed := self._changed(inputs := attempt.reads.inputs()):
                        _log.warning("%s is not cached, since as it ran, %s", self._title, changed)
                    elif manifest := attempt.commit(writer):
                        self._finish(attempt, manifest, inputs)
                    writer.abort()
                return
        yield from self._open(run) if (run := self._find()) else self._elements()

    def _compute(self, attempt: _Attempt) -> Run | None:
        """None if another writer has overtaken this one."""
        manifest: Manifest | None
        if self._settings.workers:
            manifest = self._build(attempt.reads)
        else:
            with self._writer() as writer:
                writer.write_all(attempt.reads.follow(self._elements))
                manifest = attempt.commit(writer)
        if changed := self._changed(inputs := attempt.reads.inputs()):
            message = "%s will be computed again next time, since as it ran, %s"
            _log.warning(message, self._title, changed)
        return self._finish(attempt, manifest, inputs) if manifest else None

    def _build(self, reads: watch.Watch) -> Manifest:
        from colsnap.jobs.build import Job

        settings = self._settings
        job = Job(
            self._folder,
            *self._in_splits(),
            {"mode": "overwrite", **settings.options},
            key=None if settings.key is None else self._fingerprint.key,
            storage_options=settings.storage_options,
            home=self._function,
            output=settings.root,
            merge=True,
        )
        manifest = job.write(settings.workers, progress=True)
        reads.adopt(job.inputs)
        return manifest

    def _writer(self) -> Writer:
        return Writer(self._folder, mode="overwrite", **self._settings.options)

    def _finish(self, attempt: _Attempt, manifest: Manifest, inputs: watch.Inputs) -> Run:
        generators = attempt.reads.generators
        if any(re.match("library (tensorflow|keras)", name) for name in self._fingerprint.parts):
            generators.add("tensorflow")  # whose draws leave no trace
        seeds = attempt.seeds.used(generators) if self._settings.key is None else {}
        run = Run(manifest, inputs, seeds)
        run.save(self._folder)
        return run

    def _changed(self, inputs: watch.Inputs) -> str | None:
        """How the key or the inputs have changed since the call began, if they have."""
        try:
            old, new = self._fingerprint, self._take_fingerprint()
        except UsageError as error:
            return f"colsnap lost track of {error}"
        if old.key != new.key:
            return parts.changes(parts.describe(old.parts, ""), parts.describe(new.parts, ""))
        changed = watch.outdated(inputs, self._settings.root)
        return changed and f"{changed} has changed"

    def _elements(self) -> Iterable[Any]:
        if not self._settings.workers:
            return elements_of(self._function(*self._bound.args, **self._bound.kwargs))
        make, splits = self._in_splits()
        return (element for split in splits for element in elements_of(make(split)))

    def _in_splits(self) -> tuple[Any, list[Any]]:
        from colsnap.jobs.build import ranges

        whole, *rest = self._bound.args or [None]
        splits: list[Any]
        if isinstance(whole, Dataset):
            splits = list(map(whole.select, ranges(len(whole), whole.nbytes)))
        elif isinstance(whole, list | tuple | range):
            splits = [whole[at : at + 1] for at in range(len(whole))]
        else:
            raise UsageError(
                f"to run on workers, {self._title} needs a list or a dataset as its first "
                f"argument; found a {type(whole).__name__}"
            )
        return functools.partial(_call_on, self._function, rest, self._bound.kwargs), splits

    @contextmanager
    def _turn(self, from_self: bool) -> Iterator[_Attempt | None]:
        """This call's turn to write. None if another has it, or has just finished."""
        settings, folder = self._settings, self._folder
        lease = Lease.take(settings.root, folder.name, settings.expiry, from_self=from_self)
        with lease or nullcontext():
            if not lease or self._find() or self._folder != folder:
                yield None
                return
            if difference := self._difference():
                _log.warning("computing %s: %s", self._title, difference)
            else:
                _log.info("computing %s for the first time", self._title)
            cache_entries.describe(folder, self._title, self._fingerprint.parts)
            output = settings.root if settings.key is None else None
            try:
                with watch.Watch(output, self._fingerprint.local_paths) as reads:
                    yield _Attempt(lease, versions.numbers(folder), reads, Seeds())
            finally:
                with suppress(Error):
                    if lease.is_current():
                        cache_entries.tidy(folder, lease.inherited)


class _Attempt(NamedTuple):
    """One writer's go at an entry, which had the versions `known` when it began."""

    lease: Lease
    known: list[int]
    reads: watch.Watch
    seeds: Seeds

    def commit(self, writer: Writer) -> Manifest | None:
        """Commit, or lose quietly, where one of two writers was wrongly taken for dead."""
        try:
            if versions.numbers(writer.root) == self.known:
                writer.close()
        except ConflictError:
            if self.lease.is_current():
                raise
        writer.abort()
        return writer.manifest


def _call_on(function: Any, rest: list[Any], kwargs: dict[str, Any], split: Any) -> Any:
    return function(split, *rest, **kwargs)

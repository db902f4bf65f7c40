"""One call of a cached function: take its key, then find the entry, compute it, or wait for it."""

from __future__ import annotations

import inspect
import itertools
import logging
import time
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from colsnap.codecs.aliases import Element
from colsnap.dataset import Dataset
from colsnap.engine.catalog import versions
from colsnap.engine.catalog.manifest import Manifest
from colsnap.engine.read.reader import Reader
from colsnap.engine.storage import Location, StorageOptions
from colsnap.engine.storage.leases import Lease
from colsnap.engine.write.writer import Writer
from colsnap.errors import ConflictError, Error, NotFoundError, UsageError
from colsnap.jobs.cache import entries
from colsnap.jobs.cache.entries import Run
from colsnap.jobs.fingerprint import opened, parts
from colsnap.jobs.fingerprint.draws import Draws, tensorflow_seed
from colsnap.jobs.fingerprint.inputs import Inputs, cover, of_call
from colsnap.jobs.fingerprint.origins import loaded
from colsnap.jobs.fingerprint.walk import Fingerprint, Unfingerprintable
from colsnap.jobs.parallel.job import Job, Make, lazily, ranges
from colsnap.jobs.parallel.workers import Workers

Function: TypeAlias = Callable[..., Iterable[Element]]
Mode: TypeAlias = Literal["auto", "read", "write", "passthrough"]

_log = logging.getLogger("colsnap")
_VERSION_UNDER_A_KEY = parts.Part("0.2.0", "0.2.0")


@dataclass(frozen=True)
class Settings:
    """The arguments of `cache`."""

    root: Location
    inputs: Inputs
    seed: int | None
    key: str | Callable[..., object] | None
    mode: Mode
    workers: Workers | None
    expiry: float
    storage_options: StorageOptions
    options: dict[str, Any]


def pass_through(
    function: Function, settings: Settings, args: Any, kwargs: Any
) -> Iterable[Element]:
    """Call a function without the cache. A seed still holds, and so do a cached caller's inputs."""
    if opened.listening():
        found, bound = (
            Fingerprint(function, None, settings.storage_options),
            _bind(function, args, kwargs),
        )
        with opened.unheard():
            for name, value in bound.arguments.items():
                with suppress(Unfingerprintable):
                    found.add(name, value, with_files=True)
            cover(found, of_call(settings.inputs, bound))
        _tell_callers(found)
    if settings.seed is None:
        return function(*args, **kwargs)
    return _draws(function, settings).step(lazily(partial(function, *args, **kwargs)))


def _title(function: Function) -> str:
    named = function.func if isinstance(function, partial) else function
    return str(getattr(named, "__qualname__", type(named).__qualname__))


def _bind(function: Function, args: Any, kwargs: Any) -> inspect.BoundArguments:
    bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound


def _tell_callers(found: Fingerprint) -> None:
    """A cached caller depends on the files of a call within it."""
    for outer in opened.listening():
        for path in found.paths:
            outer.note_input(path, found.options)


def _draws(function: Function, settings: Settings) -> Draws:
    if settings.seed is None:
        return Draws(are_refused=settings.key is None, title=_title(function))
    with suppress(Unfingerprintable), opened.unheard():  # under a key, there may be no fingerprint
        (code := Fingerprint(function)).add("the function", function)
    wanted = {
        "torch": code.uses("torch") or loaded("torch", "Tensor"),
        "tensorflow": code.uses("tensorflow"),
    }
    return Draws(
        settings.seed,
        libraries=tuple(name for name in wanted if wanted[name]),
        title=_title(function),
    )


class Call:
    """One call of a cached function.

    Attributes:
        _folder: the entry that `_find` found, or else where one should be written.
        _rejected: why `_find` passed over an entry of the same key, if it did.
        _replaced: the lineage of the entry that `mode="write"` must not serve.
    """

    def __init__(self, function: Function, settings: Settings, args: Any, kwargs: Any) -> None:
        self._function, self._settings = function, settings
        self._bound = _bind(function, args, kwargs)
        self._title = _title(function)
        self._fingerprint = self._take_fingerprint()
        self._name = f"{entries.stem(self._title)}-{self._fingerprint.key}"
        for outer in opened.listening():
            outer.outputs.add(settings.root)
        _tell_callers(self._fingerprint)
        self._replaced: str | None = None
        if settings.mode == "write" and (run := self._find()):
            self._replaced = run.manifest.lineage

    def _take_fingerprint(self) -> Fingerprint:
        settings, function, bound = self._settings, self._function, self._bound
        key = settings.key
        found = Fingerprint(function, settings.root, settings.storage_options)
        # Version 0.2.0 named its entries without these, so under a key the run's record has them.
        found.dots = None if key is None else []
        hint = "key=, a function of the arguments that returns what the elements depend on"
        try:
            with opened.unheard():
                if callable(key):
                    found.add("key", key(*bound.args, **bound.kwargs), with_files=True)
                else:
                    for name, value in bound.arguments.items():
                        found.add(f"argument {name}", value, with_files=True)
                    if isinstance(function, types.MethodType):
                        found.add("the instance", function.__self__, with_files=True)
                    hint = "key=, a string that you change whenever the function's elements change"
                    found.add(*(("the function", function) if key is None else ("key", key)))
                cover(found, of_call(settings.inputs, bound))
        except Unfingerprintable as error:
            raise UsageError(f"{self._title}: {error}. Give cache a {hint}") from error.__cause__
        found.parts["name"] = parts.Part(found.token(self._title), repr(self._title))
        if settings.options or settings.workers:
            found.add("options", (settings.options, settings.workers is None))
        if key is None or settings.seed is not None:
            found.add("seed", settings.seed)
        if key is None and settings.seed is None and found.uses("tensorflow"):
            found.add("seed of tensorflow", tensorflow_seed())  # whose draws cannot be seen
        if key is not None and found.parts.get("library colsnap", ("",))[0]:
            # A dataset or a spec among the arguments must not tie a key to colsnap's version.
            found.parts["library colsnap"] = _VERSION_UNDER_A_KEY
        return found

    def _folders(self) -> Iterator[Location]:
        """The entries that this key may have. Most keys have one, which is tried unlisted."""
        root = self._settings.root
        yield root / self._name
        with suppress(NotFoundError):
            others = entries.starting(root, self._name[:-4])
            yield from (root / name for name in reversed(others) if name != self._name)

    def _find(self) -> Run | None:
        """The run of an entry that has this key, and whose opened files are as they were."""
        root, taken = self._settings.root, set()
        self._rejected: str | None = None
        for folder in self._folders():
            if run := Run.load(folder, keyed=self._settings.key is not None):
                if not (
                    changed := opened.outdated(run.opened, root, self._settings.storage_options)
                ):
                    self._folder = folder
                    return None if run.manifest.lineage == self._replaced else run
                taken.add(folder)
                self._rejected = f"it read the {changed}, which has changed and is not in inputs="
        later = (f"{self._name[:-4]}{number:04x}" for number in itertools.count())
        folders = (root / name for name in itertools.chain([self._name], later))
        self._folder = next(folder for folder in folders if folder not in taken)
        if self._settings.mode == "read":
            why = self._difference() or "it has never been computed"
            raise NotFoundError(f"{self._title} has no entry in {root}: {why}")
        return None

    def _difference(self) -> str | None:
        key = self._fingerprint.parts
        return self._rejected or entries.difference(self._folder, self._title, key)

    def _open(self, run: Run) -> Dataset:
        for outer in opened.listening():
            outer.adopt(run.opened)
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

    def _compute(self, attempt: _Attempt) -> Run | None:
        """None if another writer has overtaken this one."""
        settings, draws = self._settings, _draws(self._function, self._settings)
        manifest: Manifest | None
        if settings.workers:
            job = Job(
                self._folder,
                *self._in_splits(),
                {"mode": "overwrite", **settings.options},
                key=None if settings.key is None else self._fingerprint.key,
                storage_options=settings.storage_options,
                home=self._function,
                output=settings.root,
                merge=True,
                draws=draws,
            )
            manifest = job.write(settings.workers, progress=True)
            attempt.record.adopt(job.opened)
        else:
            with self._writer() as writer, closing(draws.run(self._called())) as elements:
                with attempt.record:
                    writer.write_all(elements)
                manifest = attempt.commit(writer)
        if changed := self._changed(stamps := attempt.record.stamps()):
            message = "%s will be computed again next time, since as it ran, %s"
            _log.warning(message, self._title, changed)
        return Run(manifest, stamps).save(self._folder) if manifest else None

    def stream(self) -> Iterator[Element]:
        """Read the entry, write it as its elements pass, or leave that to whoever is at it."""
        run = self._find()
        return iter(self._open(run)) if run else self._first_pass()

    def _first_pass(self) -> Iterator[Element]:
        with self._turn(from_self=False) as attempt:
            if attempt:
                with self._writer() as writer:
                    attempt.lease.progress = writer.__len__  # the consumer may walk away
                    yield from attempt.record.during(writer.write_through(self._stepwise()))
                    # The consumer ran in between, and may have changed what the function reads.
                    if changed := self._changed(stamps := attempt.record.stamps()):
                        _log.warning("%s is not cached, since as it ran, %s", self._title, changed)
                    elif manifest := attempt.commit(writer):
                        Run(manifest, stamps).save(self._folder)
                    writer.abort()
                return
        yield from self._open(run) if (run := self._find()) else self._stepwise()

    def _called(self) -> Iterator[Element]:
        return lazily(partial(self._function, *self._bound.args, **self._bound.kwargs))

    def _stepwise(self) -> Iterator[Element]:
        """The elements that `_compute` would store, for a consumer that runs between them."""
        draws = _draws(self._function, self._settings)
        if not self._settings.workers:
            return draws.step(self._called())
        make, splits = self._in_splits()
        return itertools.chain.from_iterable(
            draws.of_split(number).step(lazily(partial(make, split)))
            for number, split in enumerate(splits)
        )

    def _in_splits(self) -> tuple[Make, list[object]]:
        whole, *rest = self._bound.args or [None]
        splits: list[object]
        if isinstance(whole, Dataset):
            splits = list(map(whole.select, ranges(len(whole), whole.nbytes)))
        elif isinstance(whole, list | tuple | range):
            splits = [whole[at : at + 1] for at in range(len(whole))]
        else:
            raise UsageError(
                f"to run on workers, {self._title} needs a list or a dataset as its first "
                f"argument; found a {type(whole).__name__}"
            )
        return partial(_call_on, self._function, rest, self._bound.kwargs), splits

    def _writer(self) -> Writer:
        return Writer(self._folder, mode="overwrite", **self._settings.options)

    def _changed(self, stamps: opened.Stamps) -> str | None:
        """How the key or the opened files have changed since the call began, if they have."""
        try:
            old, new = self._fingerprint, self._take_fingerprint()
        except (UsageError, NotFoundError) as error:
            return f"its key was lost: {error}"
        if old.key != new.key:
            return parts.changes(parts.describe(old.parts, ""), parts.describe(new.parts, ""))
        changed = opened.outdated(stamps, self._settings.root, self._settings.storage_options)
        return changed and f"{changed} has changed"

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
            entries.describe(folder, self._title, self._fingerprint.parts)
            output = settings.root if settings.key is None else None
            record = opened.OpenedFiles(output, settings.storage_options, self._fingerprint.paths)
            record.adopt(opened.stamps_of(self._fingerprint.dots or (), settings.root))
            try:
                yield _Attempt(lease, versions.numbers(folder), record)
            finally:
                with suppress(Error):
                    if lease.is_current():
                        entries.tidy(folder, lease.inherited)


class _Attempt(NamedTuple):
    """One writer's go at an entry, which had the versions `known` when it began."""

    lease: Lease
    known: list[int]
    record: opened.OpenedFiles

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


def _call_on(function: Function, rest: Any, kwargs: Any, split: object) -> Iterable[Element]:
    return function(split, *rest, **kwargs)

"""Parallel, resumable writes: each split leaves a receipt, and one commit joins them.

Splits that colsnap has cut may be very quick, and a receipt and a shard for each would then cost
more than the work, above all in a bucket. So in the caller's own process they can be made in runs:
consecutive splits that share their shards and one receipt.
"""

from __future__ import annotations

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any, TypeAlias

from tqdm import tqdm

from colsnap.codecs import nest
from colsnap.codecs.aliases import Element
from colsnap.engine.catalog import builds, numbering, versions
from colsnap.engine.catalog.manifest import Manifest
from colsnap.engine.storage import Location, StorageOptions, unique_name
from colsnap.engine.write import compaction, receipts
from colsnap.engine.write.receipts import Join, Receipt, Recipe
from colsnap.engine.write.writer import Writer, elements_of
from colsnap.errors import Error, SplitError
from colsnap.jobs.fingerprint import opened
from colsnap.jobs.fingerprint.draws import Draws
from colsnap.jobs.fingerprint.inputs import Inputs, as_list, cover
from colsnap.jobs.fingerprint.parts import digest, show
from colsnap.jobs.fingerprint.walk import Fingerprint, Unfingerprintable
from colsnap.jobs.parallel.workers import Workers

Make: TypeAlias = Callable[[Any], Iterable[Element]]
"""Gives the elements, or the batches, of one split."""

_Elements: TypeAlias = Generator[Element, None, None]
_Write: TypeAlias = Callable[[_Elements], Receipt]
_Made: TypeAlias = Generator[
    tuple[int, Receipt], None, None
]  # a run's first split, and its receipt

_log = logging.getLogger("colsnap")
_MAX_RANGES = 64
_RANGE_BYTES = 256 << 20
_RUN_SECONDS = 10.0  # after which a run takes no further split; a failure loses its work


def ranges(count: int, nbytes: int, multiple: int = 1) -> list[range]:
    """Splits of a dataset. They do not depend on the workers, so neither does what is made."""
    pieces = max(_MAX_RANGES, nbytes // _RANGE_BYTES)
    size = multiple * max(1, math.ceil(count / pieces / multiple))
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


@dataclass
class Job:
    """One parallel write. The fields are `build`'s arguments.

    Attributes:
        home: the user's own function, if `make` only wraps it.
        output: the folder in which colsnap's own files are no input, if that is above `root`.
        titles: what errors call the splits, if not their values.
        merge: whether small results become one shard, where the user did not choose the splits.
        in_runs: whether splits may be made in runs, so that a failure loses a few finished ones.
        check: is given the number of elements before the commit, and may raise to prevent it.
        draws: what the splits may do with the global random generators.
        opened: after the commit, the files that the splits have opened.
    """

    root: Location
    make: Make
    splits: Sequence[object]
    options: dict[str, Any]
    batched: bool = False
    key: str | None = None
    storage_options: StorageOptions = None
    _: KW_ONLY
    home: object = None
    output: Location | None = None
    titles: Sequence[object] = ()
    merge: bool = False
    in_runs: bool = False
    check: Callable[[int], None] | None = None
    inputs: Inputs = ()
    draws: Draws = field(default_factory=Draws)

    def __post_init__(self) -> None:
        self.opened: opened.Stamps = {}
        self._output = self.output or self.root
        self._reached = self._fingerprint()
        self._receipts: list[str] = []  # the name that each split's own receipt would have
        self._used: list[str] = []  # the names of the receipts that this job has kept or made
        self._has_runs = self.in_runs and len(self.splits) <= _MAX_RANGES
        try:
            self._split_keys = self._identify()
        except Unfingerprintable as error:
            cure = "with these splits" if self.key else "without key="
            _log.warning("this build cannot be resumed %s, as colsnap %s", cure, error)
            self._split_keys = [unique_name() for _ in self.splits]
        self._action = self.options.get("mode", "create")
        self._name = digest(f"{self._split_keys}{self._action}")

    def _fingerprint(self) -> Fingerprint:
        return Fingerprint(self.home or self.make, self._output, self.storage_options)

    def _identify(self) -> list[str]:
        """A key for each split that covers all that its shards depend on."""
        try:
            self._reached.add("the function", self.make)
        except Unfingerprintable:
            if self.key is None:
                raise
        code = self._reached.key if self.key is None else f"key {self.key}"
        settings = self._fingerprint()
        chosen = [self.options.get(name) for name in ("compression", "shard_size")]
        settings.add("options", repr([self.batched, *chosen]))
        cover(settings, [] if callable(self.inputs) else as_list(self.inputs))
        common, keys, seen = f"{code} {settings.key}", [], Counter[str]()
        for split in self.splits:
            own = self._fingerprint()
            own.listings = self._reached.listings  # many splits may name one folder
            own.add("a split", split, with_files=True)
            cover(own, as_list(self.inputs(split)) if callable(self.inputs) else [])
            self._reached.modules.update(own.modules)
            seen[key := own.key] += 1  # a split that comes twice needs shards for each time
            keys.append(digest(f"{common} {key} {seen[key]}"))
        return keys

    def title(self, number: int) -> str:
        """A split in words."""
        shown = self.titles[number] if self.titles else show("", self.splits[number])
        return f"split {number} ({shown})"

    def write(self, workers: Workers, progress: bool) -> Manifest:
        """Commit the splits as a `Writer` would their elements."""
        if done := self.finished_earlier():
            return done
        writer = Writer(self.root, **self.options)
        try:
            recipe = Recipe(self.root, *writer.settings)
            return self.run(recipe, workers, progress, len(writer), writer.manifest_after)
        finally:
            writer.abort()

    def finished_earlier(self) -> Manifest | None:
        """The dataset, if this very job was killed between its commit and its return."""
        final = receipts.read(self.root, self._name)
        if not final or not (now := receipts.landed(self.root, final)):
            return None
        self.opened, shards = final.inputs, set(final.names)
        found = {name: receipts.read(self.root, name) for name in receipts.names(self.root)}
        self._tidy(name for name, one in found.items() if one and shards.issuperset(one.names))
        return now

    def run(
        self, recipe: Recipe, workers: Workers, progress: bool, first: int, join: Join
    ) -> Manifest:
        """Make the splits without a receipt, then commit `join(newest version, spec, shards)`."""
        start = None if recipe.spec is None else nest.to_json(recipe.spec)
        self._receipts = [digest(f"{key} {start} {recipe.enforced}") for key in self._split_keys]
        with builds.building(self.root):
            since = numbering.newest_for_commit(self.root)  # `_kept` drops what that has taken
            joined = receipts.join(
                recipe.spec, self._make(recipe, workers, progress), first, self.title
            )
            if self.check:
                self.check(joined.count)
            whole = compaction.merged(recipe, joined) if self.merge else joined
            # From this record, a rerun can tell that the commit has landed.
            receipts.receipt_file(self.root, self._name).replace(whole.encode())
            builds.folder(self.root).sync()
            manifest = receipts.commit(self.root, self._action, whole, join, since)
        self.opened = whole.inputs
        self._tidy(self._used)
        if whole is not joined:
            with suppress(Error):
                receipts.delete_shards(self.root, joined)
        return manifest

    def discard(self) -> None:
        """Remove what a run that failed has made, since no later one will want it."""
        for name in self._receipts:
            if receipt := receipts.read(self.root, name):
                receipts.receipt_file(self.root, name).delete()
                receipts.delete_shards(self.root, receipt)

    def _runs(self) -> Iterator[tuple[range, str]]:
        """Every run of splits that may have a receipt, with its name."""
        for first, own in enumerate(self._receipts):
            names = _run_names(self._receipts[first:] if self._has_runs else [own])
            for count, name in reversed(list(enumerate(names, 1))):
                yield range(first, first + count), name

    def _kept(self) -> dict[int, Receipt]:
        """The receipts of earlier runs that can still be used. The others of this job go."""
        present = receipts.names(self.root)
        base = versions.latest(self.root) if present else None
        taken, condemned = (base.shard_names, base.condemned) if base else (set(), [])
        kept: dict[int, Receipt] = {}
        for run, name in self._runs() if present else ():
            receipt = receipts.read(self.root, name) if name in present else None
            if (
                receipt
                and run.start not in kept
                and receipts.is_intact(self.root, receipt)
                and not any(n in taken or versions.writer_of(n) in condemned for n in receipt.names)
                and not opened.outdated(receipt.inputs, self._output, self.storage_options)
            ):
                kept |= dict.fromkeys(run, Receipt([], [])) | {run.start: receipt}
                self._used.append(name)
            elif name in present:
                receipts.receipt_file(self.root, name).delete()
        if present:
            level = logging.INFO if kept else logging.WARNING
            message = "%s has %d receipts of earlier runs; %d fit this code and these splits"
            _log.log(level, message, self.root, len(present), len(self._used))
        return kept

    def _make(self, recipe: Recipe, workers: Workers, progress: bool) -> list[Receipt]:
        """The receipt of each split, kept or new."""
        kept, count = self._kept(), len(self.splits)
        done = [kept.get(number, Receipt([], [])) for number in range(count)]
        todo = [number for number in range(count) if number not in kept]
        output = self._output if self.key is None else None
        write = partial(_write, recipe, self.batched, output, self.storage_options)
        hidden, spec = None if progress else True, recipe.spec
        bar = tqdm(total=count, initial=len(kept), unit=" splits", disable=hidden, leave=False)
        if self._has_runs and workers.count == 0:
            made = self._in_runs(write, deque(todo), bar.update)
        else:
            made = self._one_by_one(write, todo, bar.update, workers)
        with bar, closing(made):
            for number, receipt in made:
                done[number] = receipt
                try:  # so that a misfit is found before hours are spent on the rest
                    spec = receipts.join(spec, [receipt], 0, str).spec
                except Error:
                    receipts.join(recipe.spec, done, 0, self.title)  # names both splits
                    raise
        return done

    def _one_by_one(
        self, write: _Write, todo: list[int], count: Callable[[], object], workers: Workers
    ) -> _Made:
        items = [(self._receipts[n], self.splits[n], self.draws.of_split(n)) for n in todo]
        task = partial(_write_split, self.root, write, self.make)
        with workers.run(task, items, self._reached) as results:
            for position, result in results:
                with self._blaming([number := todo[position]]):
                    outcome = result()
                self._used.append(self._receipts[number])
                count()
                yield number, Receipt.decode(outcome)

    def _in_runs(self, write: _Write, todo: deque[int], count: Callable[[], object]) -> _Made:
        def elements(run: list[int]) -> _Elements:
            deadline = time.monotonic() + _RUN_SECONDS
            while True:
                yield from _elements(self.make, self.splits[run[-1]], self.draws.of_split(run[-1]))
                count()
                if not todo or todo[0] != run[-1] + 1 or time.monotonic() >= deadline:
                    return
                run.append(todo.popleft())

        while todo:
            with self._blaming(run := [todo.popleft()]):
                receipt = write(elements(run))
                self._used.append(name := _run_names([self._receipts[n] for n in run])[-1])
                receipt = receipts.publish(self.root, name, receipt)
            yield run[0], receipt

    @contextmanager
    def _blaming(self, run: list[int]) -> Iterator[None]:
        """Has a failure name the last split that `run` then holds."""
        try:
            yield
        except BrokenExecutor as error:
            raise SplitError(
                "a worker died, perhaps for lack of memory; the finished splits are kept, "
                f"so the same call will go on from them. The executor said: {error}"
            ) from error
        except Exception as error:
            cause = getattr(error, "cause", None) or error  # Ray wraps what a task raises
            if isinstance(cause, Error):
                raise type(cause)(f"{self.title(run[-1])}: {cause}") from error
            message = f"{self.title(run[-1])} failed with {type(cause).__name__}: {cause}"
            raise SplitError(message) from error

    def _tidy(self, names: Iterable[str]) -> None:
        with suppress(Error):  # the commit has landed, and a clean gets what is left
            for name in [*(name for name in names if name != self._name), self._name]:
                receipts.receipt_file(self.root, name).delete()
        builds.remove_if_empty(self.root)


def lazily(make: Callable[[], Iterable[Element]]) -> Iterator[Element]:
    """The elements of a function that is not called before the first is asked for."""
    yield from elements_of(make())


def _run_names(names: list[str]) -> list[str]:
    """The receipt's name for the first of some splits, for the first two, and so on."""
    return list(accumulate(names, lambda run, name: digest(f"{run} {name}")))


def _elements(make: Make, split: object, draws: Draws) -> _Elements:
    return draws.run(lazily(partial(make, split)))


def _write(
    recipe: Recipe,
    batched: bool,
    output: Location | None,
    options: StorageOptions,
    elements: _Elements,
) -> Receipt:
    """Write shards. What making the elements opens is noted, unless `output` is None."""
    recipe.check_shared()
    with opened.OpenedFiles(output, options) as record, closing(elements):
        receipt = recipe.write(elements, batched)
    return replace(receipt, inputs=record.stamps())


def _write_split(
    root: Location, write: _Write, make: Make, item: tuple[str, object, Draws]
) -> bytes:
    """One task."""
    name, split, draws = item
    if not (receipt := receipts.read(root, name)):  # a retry may find its work done
        receipt = receipts.publish(root, name, write(_elements(make, split, draws)))
    return receipt.encode()

"""Reads files that do not state their types, in one pass if their start is like the rest.

A file is cut into pieces, which threads parse. Each piece is laid out as all that is known so far
implies. When one refutes that layout, the rows that were given are void: the stream looks further
ahead, and raises `Restart`. It looks many times as far as it had come, so however often that
happens the time stays in proportion to the files, and a look at the first rows stays quick.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any, Generic, TypeAlias, TypeVar

import pyarrow as pa

from colsnap.codecs import nest
from colsnap.codecs.aliases import Batch, Key, Spec
from colsnap.codecs.column import UNTYPED, Column
from colsnap.codecs.forms import fit
from colsnap.engine.storage import Location
from colsnap.errors import Error, FormatError
from colsnap.formats.base import folders
from colsnap.formats.base.foreign import Foreign, Part, Request, Restart, TextOptions

Piece = TypeVar("Piece")
Known = TypeVar("Known")
Result = TypeVar("Result")
_Parsed: TypeAlias = "tuple[Location, Piece, Known | None, Iterator[Batch]]"

_LOOK_AHEAD = 16
_MAX_THREADS = 8  # more would only wait for the one that reads and the one that writes


@dataclass(frozen=True)
class Parser(ABC, Generic[Piece, Known]):
    """One text format. `Known` is what it has learned of the rows, and None before the first.

    Attributes:
        spec: the user's, cut down to `columns`.
    """

    options: TextOptions
    spec: Spec | None
    columns: list[Key] | None
    stay_text: frozenset[str] = frozenset()

    @abstractmethod
    def pieces(self, file: Location) -> Iterator[Piece]:
        """A file in parts that can be parsed each by itself."""

    @abstractmethod
    def parse(self, piece: Piece, known: Known | None) -> tuple[Known | None, Iterator[Batch]]:
        """What is known with this piece, and lazily its rows as nests of chunks to suit that."""

    @abstractmethod
    def join(self, first: Known, second: Known) -> Known:
        """What is known of the rows of both."""

    @abstractmethod
    def suits(self, before: Known, after: Known) -> bool:
        """Whether rows that were laid out for `before` may stand, now that more is known."""

    def doubt(self, known: Known) -> Callable[[Sequence[Location]], Error] | None:
        """If no rows can be laid out yet, what makes the error for files that tell no more."""
        return None


def open_text(title: str, kind: type[Parser[Any, Any]], request: Request) -> Foreign:
    """The request's files end to end, with the values that each has from its folders."""
    spec, columns = request.spec, request.columns
    if spec is not None and columns is not None:
        spec, columns = nest.select(spec, nest.names_under(spec, columns)), None
    files = dict(zip(request.files, folders.partitions(request.files, request.named), strict=True))
    keys = dict.fromkeys(key for values in files.values() for key in values)
    stated: dict[Key, Any] = dict(spec) if isinstance(spec, dict) else {}
    wanted = list(stated if spec else columns or keys)
    added = {key: stated.get(key, UNTYPED) for key in keys if key in wanted}
    own = [name for name in wanted if name not in added]
    if own and added:  # the files are asked for the rest
        parser = kind(request.text, spec and {key: stated[key] for key in own}, columns and own)
    else:
        parser = kind(request.text, spec, None if added else columns)
    parser = replace(parser, stay_text=request.stay_text)
    constants = {file: {key: values.get(key) for key in added} for file, values in files.items()}
    whole = _Reading(parser, request.files, constants, added)
    title += f", {len(request.files):,} files" if len(request.files) > 1 else ""
    picked = bool(own) or not (columns and added)
    return Foreign(
        title, whole.batches, spec, parts=whole.parts, learn=whole.learn, picks_columns=picked
    )


@dataclass
class _Reading(Generic[Piece, Known]):
    """Some files, and what is known of them so far.

    Attributes:
        constants: for each file, the values that its folders give to the columns in `added`.
    """

    parser: Parser[Piece, Known]
    files: list[Location]
    constants: dict[Location, dict[str, Any]]
    added: dict[str, Column]
    known: Known | None = None

    def batches(self) -> Iterator[Batch]:
        """The rows of all the files."""
        self._settle()
        with closing(self._parsed(eager=True)) as stream:
            for done, (file, piece, found, batches) in enumerate(stream, 1):
                if not self._note(found):
                    for _, _, found, _ in islice(stream, _LOOK_AHEAD * done):
                        self._note(found)
                    raise Restart
                if found is not None and not self._suits(found, self.known):
                    batches = self.parser.parse(piece, self.known)[1]  # it began with less known
                yield from (self._with_constants(batch, file) for batch in batches)

    def parts(self) -> list[Part]:
        """Each file, to be laid out as is known now."""
        self._settle()
        alone = (replace(self, files=[f], constants={f: self.constants[f]}) for f in self.files)
        return [Part(one.files[0], partial(_bound, one)) for one in alone]

    def learn(self, map_files: Callable[[Any, Any], Iterable[tuple[Known | None, bool]]]) -> None:
        """Read every file. A guess that holds is kept as it is, so that finished parts count."""
        self._settle()
        guess, holds = self.known, True
        for found, held in map_files(partial(_surveyed, self.parser, guess), self.files):
            holds &= self._note(found) and held
        self.known = guess if holds else self.known

    def _settle(self) -> None:
        """Read as far as it takes to know a layout."""
        if self.known is not None and not self.parser.doubt(self.known):
            return
        with closing(self._parsed(eager=False)) as stream:
            for _, _, found, _ in stream:
                self._note(found)
                if self.known is not None and not self.parser.doubt(self.known):
                    return
        if self.known is not None and (refusal := self.parser.doubt(self.known)):
            raise refusal(self.files)
        if self.parser.spec is None:
            others = f" and the {len(self.files) - 1:,} after it" * (len(self.files) > 1)
            raise FormatError(f"there are no rows in {self.files[0]}{others}")

    def _note(self, found: Known | None) -> bool:
        """Add to what is known. Returns whether the rows so far may stand."""
        before = self.known
        if found is not None and found != before:
            self.known = found if before is None else self.parser.join(before, found)
        return self._suits(before, self.known)

    def _suits(self, before: Known | None, after: Known | None) -> bool:
        if before is None or after is None or before == after:
            return True
        return not self.parser.doubt(after) and self.parser.suits(before, after)

    def _parsed(self, eager: bool) -> Generator[_Parsed[Piece, Known]]:
        """Each piece in order. With `eager`, its first batch is made ahead too."""

        def parse(file: Location, piece: Piece) -> _Parsed[Piece, Known]:
            found, batches = self.parser.parse(piece, self.known)
            if eager and found is not None and not self.parser.doubt(found):
                batches = chain(list(islice(batches, 1)), batches)  # on this thread
            return file, piece, found, batches

        pieces = ((file, piece) for file in self.files for piece in self.parser.pieces(file))
        return _on_threads(partial(parse, *pair) for pair in pieces)

    def _with_constants(self, batch: Batch, file: Location) -> Batch:
        if not self.added or not isinstance(batch, dict):
            return batch
        count = len(next(iter(nest.flatten(batch).values())))
        return batch | {
            key: fit.fit(key, [value] * count, self.added[key], 0, False)
            for key, value in self.constants[file].items()
            if key not in batch
        }


def _bound(reading: _Reading[Any, Any]) -> Iterator[Batch]:
    """The rows of a part, which learns nothing that lasts."""
    return replace(reading).batches()


def _surveyed(
    parser: Parser[Piece, Known], guess: Known | None, file: Location
) -> tuple[Known | None, bool]:
    """What is known with a file, and whether the guess held all through it."""
    reading = _Reading(parser, [file], {}, {}, guess)
    held = [reading._note(found) for _, _, found, _ in reading._parsed(eager=False)]
    return reading.known, all(held)


def _on_threads(tasks: Iterator[Callable[[], Result]]) -> Generator[Result]:
    """The results in order. No task is begun ahead until the first result has been taken."""
    yield from (task() for task in islice(tasks, 1))
    threads = min(pa.cpu_count(), _MAX_THREADS)
    pool, waiting = ThreadPoolExecutor(threads, "colsnap-parser"), deque[Future[Result]]()
    try:
        for task in tasks:
            waiting.append(pool.submit(task))
            if len(waiting) > threads + 1:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)

"""A stream's steps as torch tensors."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import replace
from functools import cache
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch

from colsnap.codecs.chunk import offsets_of, split
from colsnap.codecs.column import Column
from colsnap.codecs.forms.rows import writable
from colsnap.codecs.tensors import Array
from colsnap.engine.read.elements import tree
from colsnap.errors import Error
from colsnap.index.picks import Picks, as_array
from colsnap.index.schedule import Run, Schedule
from colsnap.index.shuffle import Order
from colsnap.lazy import cached_property
from colsnap.torch.seeding import Seeded, with_globals
from colsnap.torch.transfer import Sender
from colsnap.views.open_blocks import OpenBlocks
from colsnap.views.padding import Joined, Padded, varies_in_length
from colsnap.views.stream import Read, Stream

_ARRAYS = (np.ndarray, np.generic)
_MOST_NAMED = 1024  # elements, in a note on an error


@cache
def _converter(dtype: np.dtype[Any]) -> Callable[[Array], Any]:
    """What makes a tensor over an array's memory. An array stays one if torch lacks its dtype."""
    if dtype.kind in "biufc" and dtype.type.__module__ == "numpy":
        return torch.from_numpy
    if dtype.name.startswith(("bfloat16", "float8_")) and hasattr(torch, dtype.name):
        bits, target = np.dtype(f"i{dtype.itemsize}"), getattr(torch, dtype.name)
        return lambda array: torch.from_numpy(array.view(bits)).view(target)
    return lambda array: array


def _tensors(value: Any) -> Any:
    if isinstance(value, _ARRAYS):
        return _converter(value.dtype)(np.asarray(value))
    if type(value) is list:
        return list(map(_tensors, value))
    return type(value)(*map(_tensors, value)) if isinstance(value, Padded) else value


def _rows(joined: Joined, column: Column) -> list[Any]:
    """A tensor for each row, all made in one call."""
    values, lengths = joined.values, np.maximum(joined.lengths, 0)
    rows: list[Any]
    if isinstance(tensor := _tensors(values), torch.Tensor):
        # "unsafe" gives each row its own version counter.
        rows = list(torch.unsafe_split_with_sizes(tensor, lengths.tolist()))
    else:
        rows = split(values, offsets_of(lengths))
    for absent in np.flatnonzero(joined.lengths < 0).tolist() if column.optional else ():
        rows[absent] = None
    return rows


def _has_arrays(column: Column) -> bool:
    return column.stored_as in ("numbers", "blob")


class Batches:
    """Makes each step's value, in the main process or as the dataset of a DataLoader's workers."""

    def __init__(
        self,
        stream: Stream,
        collate: Callable[[list[Any]], Any] | None,
        transform: Callable[[Any], Any] | None,
        seed: int,
    ) -> None:
        if stream.batched and collate is None:  # joining rows of different lengths copies them
            varying = enumerate(map(varies_in_length, stream.source.columns.values()))
            joined = {place for place, varies in varying if varies}
            stream = replace(stream, copied_later=stream.copied_later | joined)
        self.stream = stream
        self._seed, self._sender = seed, Sender()
        self._collates = collate is not None
        self._functions = [function for function in (collate, transform) if function is not None]
        self.custom = bool(self._functions)  # whether a user's code makes the values

    def _columns(self, read: Read) -> list[Any]:
        stream = self.stream
        columns = stream.columns(read)
        for place, column in enumerate(stream.source.columns.values()):
            if place in stream.padders or not _has_arrays(column):
                continue
            if stream.batched and varies_in_length(column):  # quicker to copy, send and convert
                columns[place] = [Joined.of(rows, column) for rows in columns[place]]
            else:
                columns[place] = writable(columns[place])
        return columns

    def _as_tensors(self, run: Run, columns: list[Any]) -> Iterator[Any]:
        leaves = [
            _Converted(values, column) if _has_arrays(column) else values
            for values, column in zip(columns, self.stream.source.columns.values(), strict=True)
        ]
        return map(self.stream.nested(leaves, run.steps).__getitem__, range(run.steps))

    def _as_elements(self, read: Read) -> Iterator[list[Any]]:
        found = tree(self.stream.source.spec, map(writable, read.flat))
        for start, stop in pairwise(read.run.bounds()):
            yield [found[row] for row in range(start, stop)]

    def _applied(
        self, run: Run, picks: Picks, values: Iterator[Any], seeded: Seeded
    ) -> Iterator[Any]:
        for step, (first, value) in enumerate(zip(run.firsts(), values, strict=True)):
            try:
                with seeded(f"{self._seed}/{run.epoch}/{first}"):
                    for function in self._functions:
                        value = function(value)
            except Exception as error:
                numbers = as_array(picks[run.rows(step, 1)])[:_MOST_NAMED].tolist()
                error.add_note(f"The batch has these elements of the loader's data: {numbers}")
                raise
            yield value

    def _values(self, read: Read, picks: Picks, seeded: Seeded = with_globals) -> Iterator[Any]:
        if self._collates:
            return self._applied(read.run, picks, self._as_elements(read), seeded)
        values = self._as_tensors(read.run, self._columns(read))
        return self._applied(read.run, picks, values, seeded) if self.custom else values

    def values(self, run: Run, picks: Picks, seeded: Seeded = with_globals) -> Iterator[Any]:
        """The value of each of some steps. Nothing is read until the first is drawn."""

        def of_each_read() -> Iterator[Iterator[Any]]:
            left = picks
            for read in self.stream.reads_of(run, picks):
                yield self._values(read, left, seeded)
                left = left[read.run.bounds()[-1] :]

        return chain.from_iterable(of_each_read())

    def for_workers(self, stream: Stream) -> Batches:
        """A copy that is told its elements. So it needs no order, which may be large."""
        lean, source = copy.copy(self), stream.source
        order, schedule = Order(source.count), Schedule(source.count, None, 1)
        if stream.order.lanes:  # which says what blocks to hold
            order, schedule = stream.order, replace(stream.schedule, stop=None)
        lean.stream = replace(self.stream, order=order, schedule=schedule)
        return lean

    @cached_property
    def _blocks(self) -> OpenBlocks | None:
        stream, worker = self.stream, torch.utils.data.get_worker_info()
        workers = worker.num_workers if worker else 1
        return OpenBlocks.of_worker(stream.source, stream.order, stream.schedule, workers)

    def __getitem__(self, task: tuple[Run, Picks]) -> tuple[Any, ...]:
        """In a worker: the steps and a message for `received`, or the task if it cannot be read."""
        run, picks = task
        if self._blocks:
            self._blocks.prepare(run)
        try:
            read = Read(run, self.stream.read(picks))
        except Error:
            return task, None
        content = list(self._values(read, picks)) if self.custom else self._columns(read)
        return run, self._sender.pack(content)

    def received(self, run: Run, content: Any) -> Iterator[Any]:
        """The value of each step that a worker sent."""
        return iter(content) if self.custom else self._as_tensors(run, content)


def pinned(value: Any) -> Any:
    """A value with its tensors in page-locked memory, by the rules that `DataLoader` documents."""
    if hasattr(value, "pin_memory"):
        return value.pin_memory()
    if isinstance(value, MutableMapping):
        copied = copy.copy(value)  # keeps the class, such as a tokenizer's
        copied.update({key: pinned(item) for key, item in value.items()})
        return copied
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(map(pinned, value))
    return value


class _Converted:
    """A column's steps, each made a tensor of its own when it is due."""

    def __init__(self, steps: Any, column: Column) -> None:
        self._steps, self._column = steps, column
        self._convert = _converter(steps.dtype) if isinstance(steps, np.ndarray) else None

    def __getitem__(self, step: int) -> Any:
        if self._convert:
            return self._convert(self._steps[step, ...])  # an array, even of one number
        value = self._steps[step]
        return _rows(value, self._column) if type(value) is Joined else _tensors(value)

"""A stream's steps as torch tensors."""

from __future__ import annotations

import random
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_128_digest

from colsnap.codecs.chunk import offsets_of, split
from colsnap.codecs.column import Column
from colsnap.codecs.rows import end_to_end, writable
from colsnap.codecs.tensors import Array
from colsnap.engine.padding import Padded
from colsnap.engine.stream import Read, Stream
from colsnap.errors import Error
from colsnap.index.cursor import Run
from colsnap.index.picks import Picks
from colsnap.torch.transfer import Sender

_ARRAYS = (np.ndarray, np.generic)


@cache
def _converter(dtype: np.dtype[Any]) -> Callable[[Array], Any]:
    """What makes a tensor over an array's memory. An array stays one if torch lacks its dtype."""
    if dtype.kind in "biufc" and dtype.type.__module__ == "numpy":
        return torch.from_numpy
    if dtype.name.startswith(("bfloat16", "float8_")) and hasattr(torch, dtype.name):
        bits, target = np.dtype(f"i{dtype.itemsize}"), getattr(torch, dtype.name)
        return lambda array: torch.from_numpy(array.view(bits)).view(target)
    return lambda array: array


class _Joined(NamedTuple):
    """Rows of different lengths in one array, which is quicker to copy, send and convert."""

    values: Array
    lengths: list[int]
    absent: list[int]  # the rows that are None

    @classmethod
    def of(cls, rows: list[Any], column: Column) -> _Joined:
        absent = [at for at, row in enumerate(rows) if row is None] if column.optional else []
        if absent:
            rows = [b"" if row is None else row for row in rows]
        lengths, values = list(map(len, rows)), end_to_end(rows, column.item_dtype)
        if len(column.dims) > 1:
            values = values.reshape(sum(lengths), *column.dims[1:])
        return cls(values, lengths, absent)

    def tensors(self) -> list[Any]:
        values = _tensors(self.values)
        rows: list[Any]
        if isinstance(values, torch.Tensor):  # "unsafe" gives each row its own version counter
            rows = list(torch.unsafe_split_with_sizes(values, self.lengths))
        else:
            rows = split(values, offsets_of(self.lengths))
        for at in self.absent:
            rows[at] = None
        return rows


def _tensors(value: Any) -> Any:
    if isinstance(value, _ARRAYS):
        return _converter(value.dtype)(np.asarray(value))
    if type(value) is list:
        return list(map(_tensors, value))
    if type(value) is Padded:
        return Padded(*map(_tensors, value))
    return value.tensors() if type(value) is _Joined else value


def _has_arrays(column: Column) -> bool:
    return column.form in ("numbers", "blob")


class Batches:
    """Makes each step's value, in the main process or as the dataset of a DataLoader's workers."""

    def __init__(self, stream: Stream, transform: Callable[[Any], Any] | None, seed: int) -> None:
        self._stream, self._transform, self._seed = stream, transform, seed
        self._sender = Sender()

    def _columns(self, read: Read) -> list[Any]:
        stream = self._stream
        columns = stream.columns(read)
        for place, column in enumerate(stream.source.columns.values()):
            if place in stream.padders or not _has_arrays(column):
                continue
            sequences = column.dims[:1] == (None,) and None not in column.dims[1:]
            if stream.batched and column.form == "numbers" and sequences:
                columns[place] = [_Joined.of(rows, column) for rows in columns[place]]
            else:
                columns[place] = writable(columns[place])
        return columns

    def _values(self, run: Run, columns: list[Any]) -> Iterator[Any]:
        source = self._stream.source
        leaves = [
            _Converted(values) if _has_arrays(column) else values
            for values, column in zip(columns, source.columns.values(), strict=True)
        ]
        found = self._stream.nested(leaves, run.steps)
        for step in range(run.steps):
            value = found[step]
            if self._transform is not None:
                with _seeded(f"{self._seed}/{run.epoch}/{run.offset + step * run.stride}"):
                    value = self._transform(value)
            yield value

    def values(self, read: Read) -> Iterator[Any]:
        """The value of each step of a read."""
        return self._values(read.run, self._columns(read))

    def __getitem__(self, task: tuple[Run, Picks]) -> tuple[Any, ...]:
        """In a worker: the steps and a message for `received`, or the task if it cannot be read."""
        run, picks = task
        try:
            columns = self._columns(Read(run, self._stream.source.read(picks)))
        except Error:
            return task, None
        content = columns if self._transform is None else list(self._values(run, columns))
        return run, self._sender.pack(content)

    def received(self, run: Run, content: Any) -> Iterator[Any]:
        """The value of each step that a worker sent."""
        return self._values(run, content) if self._transform is None else iter(content)


class _Converted:
    """A column's steps, each made a tensor of its own when it is due."""

    def __init__(self, steps: Any) -> None:
        self._steps = steps
        self._convert = _converter(steps.dtype) if isinstance(steps, np.ndarray) else None

    def __getitem__(self, step: int) -> Any:
        if self._convert is None:
            return _tensors(self._steps[step])
        return self._convert(self._steps[step, ...])  # an array, even of one number


@contextmanager
def _seeded(label: str) -> Iterator[None]:
    """Seed the global generators for a while. The model then finds them as it left them."""
    generator = torch.default_generator  # torch.manual_seed would reseed the GPUs too
    saved = random.getstate(), np.random.get_state(), generator.get_state()
    seeds = struct.unpack("<IIQ", xxh3_128_digest(label.encode()))
    generator.manual_seed(seeds[0])
    np.random.seed(seeds[1])
    random.seed(seeds[2])
    try:
        yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        generator.set_state(saved[2])

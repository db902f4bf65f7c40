"""A stream's steps as torch tensors."""

from __future__ import annotations

import random
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_digest

from colsnap.codecs.chunk import offsets_of, split
from colsnap.codecs.column import Column
from colsnap.codecs.rows import writable
from colsnap.codecs.tensors import Array
from colsnap.engine.padding import Joined, Padded, varies_in_length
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


def _tensors(value: Any) -> Any:
    if isinstance(value, _ARRAYS):
        return _converter(value.dtype)(np.asarray(value))
    if type(value) is list:
        return list(map(_tensors, value))
    return Padded(*map(_tensors, value)) if type(value) is Padded else value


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
            if stream.batched and varies_in_length(column):  # quicker to copy, send and convert
                columns[place] = [Joined.of(rows, column) for rows in columns[place]]
            else:
                columns[place] = writable(columns[place])
        return columns

    def _values(self, run: Run, columns: list[Any]) -> Iterator[Any]:
        source = self._stream.source
        leaves = [
            _Converted(values, column) if _has_arrays(column) else values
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

    def __init__(self, steps: Any, column: Column) -> None:
        self._steps, self._column = steps, column
        self._convert = _converter(steps.dtype) if isinstance(steps, np.ndarray) else None

    def __getitem__(self, step: int) -> Any:
        if self._convert:
            return self._convert(self._steps[step, ...])  # an array, even of one number
        value = self._steps[step]
        return _rows(value, self._column) if type(value) is Joined else _tensors(value)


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

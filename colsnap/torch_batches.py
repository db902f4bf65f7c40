"""A stream's steps as torch tensors, and their way from a worker to the main process."""

from __future__ import annotations

import io
import pickle
import random
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_128_digest

from colsnap.codecs.column import Column
from colsnap.codecs.rows import writable
from colsnap.codecs.tensors import Array
from colsnap.engine import elements
from colsnap.engine.manifest import counts_items
from colsnap.engine.padding import Padded
from colsnap.engine.stream import Read, Stream
from colsnap.errors import Error
from colsnap.index.cursor import Run
from colsnap.index.shuffle import Picks

_ALIGNMENT = 64
_MIN_SHARED = 1 << 16  # less goes through the pipe sooner than shared memory can be set up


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


def _tensors(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _converter(value.dtype)(np.asarray(value))
    if isinstance(value, _Joined):
        joined = _tensors(value.values)
        if isinstance(joined, torch.Tensor):  # "unsafe" gives each row its own version counter
            return list(torch.unsafe_split_with_sizes(joined, value.lengths))
        return np.split(joined, np.cumsum(value.lengths[:-1], dtype=np.int64))
    if isinstance(value, Padded):
        return Padded(*map(_tensors, value))
    return list(map(_tensors, value)) if type(value) is list else value


def _has_arrays(column: Column) -> bool:
    return column.form in ("numbers", "blob")


class Batches:
    """Makes each step's value, in the main process or as the dataset of a DataLoader's workers."""

    def __init__(self, stream: Stream, transform: Callable[[Any], Any] | None, seed: int) -> None:
        self._stream, self._transform, self._seed = stream, transform, seed

    def _columns(self, read: Read) -> list[Any]:
        stream = self._stream
        columns = stream.columns(read)
        for place, column in enumerate(stream.source.columns.values()):
            if place in stream.padders or not _has_arrays(column):
                continue
            if stream.batched and counts_items(column) and not column.optional:
                columns[place] = [
                    _Joined(np.concatenate(rows), list(map(len, rows))) for rows in columns[place]
                ]
            else:
                columns[place] = writable(columns[place])
        return columns

    def _values(self, run: Run, columns: list[Any]) -> Iterator[Any]:
        source = self._stream.source
        leaves = [
            _Converted(values) if _has_arrays(column) else values
            for values, column in zip(columns, source.columns.values(), strict=True)
        ]
        if run.steps == 1:
            found: elements.Rows = [source.nest(leaf[0] for leaf in leaves)]
        else:
            found = elements.tree(source.spec, iter(leaves))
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
        """In a worker: what `received` turns into the values of some steps."""
        run, picks = task
        try:
            columns = self._columns(Read(run, self._stream.read(picks)))
        except Error:  # the main process reads these steps again, and stops at the right one
            return task, None
        return run, _pack(list(self._values(run, columns)) if self._transform else columns)

    def received(self, task: Any, packed: Any) -> Iterator[tuple[Run, Iterator[Any]]]:
        """The steps that a worker sent, with their values."""
        if packed is None:
            return ((read.run, self.values(read)) for read in self._stream.reads_of(*task))
        content = _unpack(*packed)
        return iter([(task, iter(content) if self._transform else self._values(task, content))])


class _Converted:
    """A column's steps, each made a tensor of its own when it is due."""

    def __init__(self, steps: Any) -> None:
        stacked = isinstance(steps, np.ndarray) and steps.ndim > 1
        self._steps, self._convert = steps, _converter(steps.dtype) if stacked else _tensors

    def __getitem__(self, step: int) -> Any:
        return self._convert(self._steps[step])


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


class _Pickler(pickle.Pickler):
    """Pickles plain tensors as arrays, whose memory can then travel apart from the pickle."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is not torch.Tensor or obj.requires_grad:
            return NotImplemented
        try:
            bits = obj.view(torch.int16) if obj.dtype is torch.bfloat16 else obj
            return _as_tensor, (bits.numpy(), obj.dtype)
        except (TypeError, RuntimeError):  # sparse, on a device, or of a dtype that NumPy lacks
            return NotImplemented


def _as_tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def _pack(content: Any) -> tuple[bytes, Any, list[tuple[int, int]]]:
    """A pickle, one block with the memory of all its arrays, and where each of those lies.

    Left to itself, torch would set up shared memory and pass a descriptor for every tensor.
    """
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(file, 5, buffer_callback=buffers.append).dump(content)
    spans, size = [], 0
    for buffer in buffers:
        spans.append((size, size + len(buffer.raw())))
        size = -(-spans[-1][1] // _ALIGNMENT) * _ALIGNMENT
    block: Any = bytearray(size) if size < _MIN_SHARED else _shared(size)
    memory = _memory(block)
    for buffer, (start, stop) in zip(buffers, spans, strict=True):
        memory[start:stop] = buffer.raw()
    return file.getvalue(), block, spans


def _shared(size: int) -> torch.Tensor:
    # As torch's own collate does. `share_memory_` would first fill private memory and copy that.
    storage = torch.UntypedStorage._new_shared(size)  # type: ignore[no-untyped-call]
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def _memory(block: Any) -> memoryview:
    return memoryview(block if isinstance(block, bytearray) else block.numpy())


def _unpack(data: bytes, block: Any, spans: list[tuple[int, int]]) -> Any:
    memory = _memory(block)
    return pickle.loads(data, buffers=[memory[start:stop] for start, stop in spans])

"""Protobuf's wire format, read and written for many messages at once.

Each step is an array operation over one field of every message, so a small row costs no Python.
Only the layout that protobuf libraries write is read here: fields in order, one-byte tags.
For anything else, `Spans.read` has the protobuf library write the messages afresh.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from colsnap import lazy
from colsnap.codecs.arrow_arrays import build, from_numbers, to_lists, to_numbers
from colsnap.codecs.arrow_types import item_type
from colsnap.codecs.chunk import offsets_of
from colsnap.codecs.tensors import Array

T = TypeVar("T")

MAX_MESSAGE = 2**31 - 1  # protobuf's own limit

Parts: TypeAlias = "list[bytes | Strings]"
"""Many messages in pieces, so that nesting copies nothing. `bytes` are the same in each."""

_IN_CACHE = 1 << 16  # bytes of varints whose temporary arrays stay in the processor's cache
_FEW = 24  # below this many messages, a plain loop beats a step of array operations


class IrregularError(ValueError):
    """Some message is malformed, or is laid out in an unusual way."""


def allocate(size: int) -> Array:
    """Uninitialised bytes from Arrow's pool, which reuses a batch's pages for the next batch."""
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)


@dataclass(slots=True)
class Strings:
    """Byte strings end to end: string `i` is `values[offsets[i]:offsets[i + 1]]`."""

    values: Array
    offsets: Array

    @classmethod
    def of(cls, strings: Sequence[bytes]) -> Strings:
        """The given strings."""
        sizes = np.fromiter(map(len, strings), np.int64, len(strings))
        return cls(np.frombuffer(b"".join(strings), np.uint8), offsets_of(sizes))

    def to_arrow(self, dtype: str = "bytes") -> Any:
        """The same memory as an Arrow array. Text is not checked."""
        return build(item_type(dtype), len(self.offsets) - 1, None, self.offsets, self.values)

    @property
    def sizes(self) -> Array:
        """Each string's length."""
        sizes: Array = self.offsets[1:] - self.offsets[:-1]
        return sizes

    def spans(self) -> Spans:
        """The same strings, for parsing."""
        return Spans(self.values, self.offsets[:-1], self.offsets[1:])

    def take(self, picks: Array) -> Strings:
        """A copy of the strings with these numbers."""
        return Strings(*to_lists(self.to_arrow().take(from_numbers(picks))))

    def grouped(self, offsets: Array) -> Strings:
        """Runs of neighbours, each joined into one string."""
        return Strings(self.values, self.offsets[offsets])

    def is_text(self) -> bool:
        """Whether each string is UTF-8."""
        with suppress(pa.ArrowInvalid):
            self.to_arrow("str").validate(full=True)
            return True
        return False

    def distinct(self) -> tuple[list[bytes], Array]:
        """The different strings in order of appearance, and which of them each string is."""
        coded = self.to_arrow().dictionary_encode()
        return coded.dictionary.to_pylist(), to_numbers(coded.indices, "int32")


@dataclass(slots=True)
class Spans:
    """Ranges of one buffer, in rising order, each holding a message or a field's bytes."""

    data: Array
    starts: Array
    stops: Array
    found: Any = None  # of a field: whether each message had it

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Any) -> Spans:
        return Spans(self.data, self.starts[rows], self.stops[rows])

    @property
    def sizes(self) -> Array:
        """Each range's length."""
        sizes: Array = self.stops - self.starts
        return sizes

    def copy(self) -> Strings:
        """The ranges' bytes without what lies between them. One large range is not copied."""
        if len(self) == 1 and 2 * (size := int(self.sizes[0])) > len(self.data):
            return Strings(self.data[self.starts[0] : self.stops[0]], np.array([0, size]))
        edges = np.zeros(2 * len(self) + 1, np.int64)
        edges[1::2], edges[2::2] = self.starts, self.stops
        return Strings(self.data, edges).take(np.arange(1, len(edges), 2))

    def views(self) -> Iterator[memoryview]:
        """Each range, where it is."""
        return map(
            self.data.data.__getitem__, map(slice, self.starts.tolist(), self.stops.tolist())
        )

    def tolist(self) -> list[bytes]:
        """Each range's bytes."""
        return list(map(bytes, self.views()))

    def read(self, reader: Callable[[Spans], T], rewrite: Callable[[bytes], bytes]) -> T:
        """Apply `reader` to the messages: as they are, or else after `rewrite` of each."""
        with suppress(IrregularError):
            return reader(self)
        return reader(Strings.of(list(map(rewrite, self.tolist()))).spans())

    def fields(self, *tags: int) -> list[Any]:
        """Split messages that hold at most these fields, in this order.

        A varint field comes as an array, and a length-delimited one as `Spans`.
        """
        *fields, rest = self.leading(*tags)
        require((rest.starts == rest.stops).all())
        return fields

    def leading(self, *tags: int) -> list[Any]:
        """As `fields`, and then the `Spans` of whatever follows them."""
        at, fields = self.starts, list[Any]()
        for tag in tags:
            found = (_bytes_at(self.data, at) == tag) & (at < self.stops)
            if found.all():
                values, at = varints_at(self.data, at + 1)
            else:
                values, at = np.zeros_like(at), at.copy()
                values[found], at[found] = varints_at(self.data, at[found] + 1)
            if tag & 7:
                starts, at = at, at + values.clip(0, 1 << 62)
                require(((values >= 0) & (at <= self.stops)).all())
                fields.append(Spans(self.data, starts, at, found))
            else:
                fields.append(values)
        require((at <= self.stops).all())
        return [*fields, Spans(self.data, at, self.stops)]

    def repeated(self, tag: int) -> tuple[Spans, Array]:
        """Split messages of one repeated field: every item, and each message's offset in them."""
        live = self.starts < self.stops
        at, stops, heads = self.starts[live], self.stops[live], list[Array]()
        while len(at) > _FEW:
            heads.append(at)
            sizes, at = varints_at(self.data, at + 1)
            at += sizes.clip(0, 1 << 62)
            live = at < stops
            at, stops = at[live], stops[live]
        view, rest = self.data.data, list[int]()
        for position, stop in zip(at.tolist(), stops.tolist(), strict=True):
            while position < stop:
                rest.append(position)
                size, position = read_varint(view, position + 1)
                position += size
        at = np.sort(np.concatenate([*heads, np.array(rest, np.int64)]))
        offsets = np.append(np.searchsorted(at, self.starts), len(at))
        sizes, starts = varints_at(self.data, at + 1)
        limits = np.repeat(self.stops, np.diff(offsets))
        require(((self.data[at] == tag) & (sizes >= 0) & (sizes <= limits - starts)).all())
        return Spans(self.data, starts, starts + sizes), offsets


def require(condition: Any, problem: str = "a field is out of place, or overruns") -> None:
    """Raise `IrregularError` unless the condition holds."""
    if not condition:
        raise IrregularError(problem)


def _bytes_at(data: Array, at: Array) -> Array:
    """Past the end, any byte will do: callers check where they end up."""
    return data.take(at, mode="clip") if len(data) else np.zeros(len(at), np.uint8)


def varints_at(data: Array, at: Array) -> tuple[Array, Array]:
    """The varint at each position, as int64, and the position after it."""
    byte = _bytes_at(data, at)
    values, at = (byte & 0x7F).astype(np.int64), at + 1
    more = np.flatnonzero(byte > 0x7F)
    for shift in range(7, 77, 7):
        if not len(more):
            return values, at
        byte = _bytes_at(data, at[more])
        values[more] |= (byte & 0x7F).astype(np.int64) << shift
        at[more] += 1
        more = more[byte > 0x7F]
    raise IrregularError("a varint is longer than 10 bytes")


def read_varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    """One varint, and the position after it."""
    if at < len(data) and (value := data[at]) < 0x80:
        return value, at + 1
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise IrregularError("a varint has no end")


def unpack_varints(packed: Strings) -> tuple[Array, Array]:
    """The numbers in strings of varints, and each string's offset in them."""
    if packed.values.max(initial=0) < 0x80:
        return packed.values.astype(np.int64), packed.offsets
    data = allocate(len(packed.values) + 13)  # a 0 before, so that each varint follows an end
    data[0], data[1:-12], data[-12:] = 0, packed.values, 0
    require((data[packed.offsets] < 0x80).all())
    first = np.less(data[:-13], 0x80, out=allocate(len(packed.values)).view(bool))
    numbers = allocate(8 * int(np.count_nonzero(first))).view(np.int64)
    offsets = np.full(len(packed.offsets), len(numbers))
    done = 0
    for start in range(0, len(first), _IN_CACHE):
        at = np.flatnonzero(first[start : start + _IN_CACHE])
        strings = slice(*np.searchsorted(packed.offsets, (start, start + _IN_CACHE)))
        offsets[strings] = done + np.searchsorted(at, packed.offsets[strings] - start)
        window = words(data[start + 1 : start + _IN_CACHE + 13], "<u4").copy()
        numbers[done : done + len(at)] = _from_words(window, at, 0)
        done += len(at)
    return numbers, offsets


def _from_words(window: Array, at: Array, depth: int) -> Array:
    """The varints at these places, decoded four bytes at a time."""
    word = window.take(at)
    ends = ~word & 0x80808080
    word &= ends ^ (ends - 1)  # the bytes up to the first that ends a varint
    word = word & 0x007F007F | (word & 0x7F007F00) >> 1
    values: Array = word & 0x3FFF | (word & 0x3FFF0000) >> 2
    if depth == 2:
        require((ends & 0x8080).all())
    elif not ends.all():
        longer, values = np.flatnonzero(ends == 0), values.astype(np.int64)
        values[longer] |= _from_words(window, at[longer] + 4, depth + 1).astype(np.int64) << 28
    return values


def words(data: Array, dtype: str) -> Array:
    """A view of the number that starts at each byte of `data`."""
    return np.ndarray(len(data) - np.dtype(dtype).itemsize + 1, dtype, data, strides=(1,))


def varint(number: int) -> bytes:
    """One number that is not negative, as a varint."""
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes((*encoded, number))


def varints(numbers: Array, tag: bytes = b"") -> Strings:
    """Each number as a varint, after `tag`."""
    rest = numbers.astype(np.int64).view(np.uint64)
    width = len(tag) + len(varint(int(rest.max(initial=0))))
    digits = np.empty((len(rest), width), np.uint8)
    digits[:, : len(tag)] = list(tag)
    if width == len(tag) + 1:
        digits[:, -1] = rest
        return Strings(digits.ravel(), np.arange(0, digits.size + 1, width))
    used, sizes = np.ones(digits.shape, bool), np.full(len(rest), len(tag) + 1)
    for index in range(len(tag), width - 1):
        digits[:, index] = rest.astype(np.uint8) | 0x80
        rest >>= 7
        used[:, index + 1] = more = rest > 0
        sizes += more
    digits[:, -1] = rest
    values, offsets = digits[used], offsets_of(sizes)
    values[offsets[1:] - 1] &= 0x7F
    return Strings(values, offsets)


def size_of(parts: Parts) -> Any:
    """Each message's length, or one number if `parts` are all constant."""
    return sum(len(part) if isinstance(part, bytes) else part.sizes for part in parts)


def number_parts(numbers: Any, tag: bytes = b"") -> Parts:
    """`tag` and a varint for each message, from one number or an array of them."""
    numbers = np.atleast_1d(numbers)
    same = len(numbers) and (numbers == numbers[0]).all()
    return [tag + varint(int(numbers[0])) if same else varints(numbers, tag)]


def field(tag: int, parts: Parts) -> Parts:
    """`parts` as one length-delimited field."""
    return [*number_parts(size_of(parts), bytes([tag])), *parts]


def field_unless_empty(tag: int, parts: Parts) -> Parts:
    """The same, but left out where it is empty, as proto3 does with bytes and packed numbers."""
    sizes = np.atleast_1d(size_of(parts))
    if (filled := sizes > 0).all():
        return field(tag, parts)
    heads = varints(sizes[filled], bytes([tag])).grouped(offsets_of(filled))
    return [heads, *parts] if filled.any() else []


def repeated(tag: int, parts: Parts, offsets: Array) -> Strings:
    """Runs of messages, each run as one repeated field."""
    return join(field(tag, parts), int(offsets[-1])).grouped(offsets)


def join(parts: Parts, count: int) -> Strings:
    """The `count` whole messages, in a new, writable buffer."""
    with lazy.IMPORTING:
        from pyarrow import compute

    columns, constant = [], b""
    for part in parts:
        if isinstance(part, bytes):
            constant += part
        else:
            columns += [_repeat(constant), part.to_arrow()] if constant else [part.to_arrow()]
            constant = b""
    if not columns:
        values = np.tile(np.frombuffer(constant, np.uint8), count)
        return Strings(values, np.arange(count + 1) * len(constant))
    columns += [_repeat(constant)] if constant else []
    return Strings(*to_lists(compute.binary_join_element_wise(*columns, _repeat(b""))))


def _repeat(constant: bytes) -> Any:
    return Strings.of([constant]).to_arrow()[0]  # `pa.scalar` would import pandas

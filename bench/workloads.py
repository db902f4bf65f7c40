"""The data that is measured, and the check that a store gave it back."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import Any, Literal

import numpy as np

from colsnap import Sparse

Columns = Sequence[Any]  # one batch, flat: an array for a fixed leaf, a list for any other
Random = np.random.Generator

WRITE_BATCH_BYTES = 8 << 20


@dataclass(frozen=True)
class Leaf:
    kind: Literal["fixed", "ragged", "bytes", "str", "optional", "strings", "sparse"]
    dtype: str = "uint8"
    shape: tuple[int, ...] = ()

    @cached_property
    def width(self) -> int:
        """The bytes in a row of a fixed leaf, or in one item of any other."""
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)


def fixed(dtype: str, *shape: int) -> Leaf:
    return Leaf("fixed", dtype, shape)


@dataclass(frozen=True)
class Workload:
    """One kind of element. `nest` and `flatten` are spelled out, so that they cost peers little."""

    name: str
    count: int
    leaves: tuple[Leaf, ...]
    generate: Callable[[Random, int], Columns]
    nest: Callable[[Sequence[Any]], Any]
    flatten: Callable[[Any], Any] = dict.values

    def touch(self, batch: Any) -> None:
        """Copies a batch, as a move to an accelerator would, so that a view is really read."""
        for leaf, column in zip(self.leaves, self.flatten(batch), strict=True):
            if leaf.kind == "fixed":
                column.copy()
            elif leaf.kind == "ragged":
                b"".join(column)


def _small(random: Random, count: int) -> Columns:
    labels = random.integers(0, 1000, count, np.int32)
    return np.arange(count), labels, random.standard_normal((count, 32), np.float32)


def _zipf(random: Random, vocabulary: int, count: int) -> np.ndarray:
    weights = 1 / (np.arange(vocabulary) + 2.7) ** 1.1
    draws = random.choice(vocabulary, 1 << 20, p=weights / weights.sum()).astype(np.int32)
    return draws[random.integers(0, len(draws), count, np.int32)]


def _tokens(random: Random, count: int) -> Columns:
    ends = random.lognormal(5.3, 0.7, count).clip(8, 2048).astype(np.int64).cumsum()
    return np.arange(count), np.split(_zipf(random, 50_257, ends[-1]), ends[:-1])


def _images(random: Random, count: int) -> Columns:
    """Smooth shapes with a little sensor noise, which zstd shrinks only slightly, like photos."""
    blur = np.exp(-((np.arange(64)[:, None] / 9 - np.arange(8)) ** 2) * 1.5).astype(np.float32)
    images = np.empty((count, 64, 64, 3), np.uint8)
    for part in np.array_split(images, count // 256 + 1):
        light = blur @ random.standard_normal((len(part), 8, 8), np.float32) @ blur.T
        light *= random.uniform(10, 50, (len(part), 1, 1))
        tint = random.uniform(70, 180, (len(part), 1, 1, 3)).astype(np.float32)
        noise = random.integers(-2, 3, part.shape, np.int8)
        part[:] = (light[..., None] + tint + noise).clip(0, 255)
    return images, random.integers(0, 1000, count)


def _encoded(random: Random, count: int) -> Columns:
    sizes = random.lognormal(10.2, 0.4, count).astype(int)
    letters = list("abcdefghijklmnopqrstuvwxyzé")
    words = np.array(["".join(random.choice(letters, n)) for n in random.integers(2, 10, 2000)])
    ends = random.integers(5, 25, count).cumsum()
    captions = np.split(words[_zipf(random, len(words), ends[-1])], ends[:-1])
    return np.arange(count), [random.bytes(n) for n in sizes], [" ".join(c) for c in captions]


# A step of a robot's episode, in the order of `_nest_step`.
_STEP = (
    *(fixed("float32", n) for n in (7, 7, 7, 3, 4, 6, 32)),
    *(fixed("uint8", 8, 8), fixed("int16", 16), fixed("float32", 7), fixed("float32")),
    *(fixed("int32"), fixed("float32"), fixed("float32"), fixed("bool"), fixed("bool")),
    *(fixed("int64"), fixed("int32"), fixed("float64"), fixed("int32", 4)),
)


def _steps(random: Random, count: int) -> Columns:
    def column(leaf: Leaf) -> np.ndarray:
        shape = (count, *leaf.shape)
        if leaf.dtype.startswith("float"):
            return random.standard_normal(shape, leaf.dtype)
        return random.integers(0, 2 if leaf.dtype == "bool" else 200, shape, leaf.dtype)

    return [column(leaf) for leaf in _STEP]


def _nest_step(v: Sequence[Any]) -> Any:
    return {
        "observation": {
            "arm": {"angle": v[0], "speed": v[1], "torque": v[2]},
            "hand": {"position": v[3], "rotation": v[4], "force": v[5]},
            "scene": {"embedding": v[6], "depth": v[7], "range": v[8]},
        },
        "action": (v[9], v[10], v[11]),
        "outcome": {"reward": v[12], "discount": v[13], "first": v[14], "last": v[15]},
        "info": {"episode": v[16], "step": v[17], "time": v[18], "task": v[19]},
    }


def _flatten_step(step: Any) -> Any:
    seen = step["observation"]
    return (
        *seen["arm"].values(),
        *seen["hand"].values(),
        *seen["scene"].values(),
        *step["action"],
        *step["outcome"].values(),
        *step["info"].values(),
    )


def _wide(random: Random, count: int) -> Columns:
    return list(random.standard_normal((500, count), np.float32))


def _nest_deep(values: Sequence[Any]) -> Any:
    element = None
    for value in values[::-1]:
        element = {"value": value} if element is None else {"value": value, "next": element}
    return element


def _flatten_deep(element: Any) -> Any:
    values = []
    while element:
        values.append(element["value"])
        element = element.get("next")
    return values


def _lengths(random: Random, count: int, most: int, share: float = 1) -> np.ndarray:
    """Where to split items into rows, of which only a share has any."""
    return (random.integers(1, most, count) * (random.random(count) < share)).cumsum()


def _mostly_empty(random: Random, count: int) -> Columns:
    ends = _lengths(random, count, 10, 0.05)
    return np.arange(count), np.split(random.integers(0, 99, ends[-1], np.int32), ends[:-1])


def _optional(random: Random, count: int) -> Columns:
    return np.arange(count), [x if x % 3 else None for x in random.integers(1, 1000, count)]


def _words(random: Random, count: int) -> list[str]:
    return [f"word{number}" for number in random.integers(0, 100_000, count).tolist()]


def _strings(random: Random, count: int) -> Columns:
    ends = _lengths(random, count, 12)
    return np.arange(count), np.split(np.array(_words(random, ends[-1]), object), ends[:-1])


def _sparse(random: Random, count: int) -> Columns:
    ends = _lengths(random, count, 20)
    indices = np.split(random.integers(0, 1000, (ends[-1], 2)), ends[:-1])
    values = np.split(random.standard_normal(ends[-1], np.float32), ends[:-1])
    return np.arange(count), [Sparse(*x, (1000, 1000)) for x in zip(indices, values, strict=True)]


def sparse(indices: np.ndarray, values: np.ndarray, dense_shape: np.ndarray) -> Sparse:
    """A `Sparse` for a peer, which is spared its checks."""
    made = Sparse.__new__(Sparse)
    made.indices, made.values, made.dense_shape = indices, values, dense_shape
    return made


def _with_id(name: str, count: int, leaf: Leaf, generate: Callable[..., Columns]) -> Workload:
    return Workload(
        name, count, (fixed("int64"), leaf), generate, lambda v: {"id": v[0], "value": v[1]}
    )


def _by_name(*workloads: Workload) -> dict[str, Workload]:
    return {workload.name: workload for workload in workloads}


_WIDE_KEYS = [f"c{number}" for number in range(500)]

ODD_WORKLOADS = _by_name(
    Workload(
        "scalar",
        1_000_000,
        (fixed("int64"),),
        lambda random, count: [random.integers(0, 1 << 40, count)],
        itemgetter(0),
        lambda element: (element,),
    ),
    Workload(
        "wide",
        20_000,
        (fixed("float32"),) * 500,
        _wide,
        lambda v: dict(zip(_WIDE_KEYS, v, strict=False)),
    ),
    Workload(
        "deep",
        20_000,
        (fixed("int64"),) * 50,
        lambda random, count: list(random.integers(0, 1000, (50, count))),
        _nest_deep,
        _flatten_deep,
    ),
    _with_id("empty", 200_000, Leaf("ragged", "int32"), _mostly_empty),
    _with_id("optional", 200_000, Leaf("optional", "int64"), _optional),
    _with_id("words", 200_000, Leaf("str"), lambda r, n: (np.arange(n), _words(r, n))),
    _with_id("strings", 50_000, Leaf("strings"), _strings),
    _with_id("sparse", 50_000, Leaf("sparse", "float32"), _sparse),
    _with_id(
        "huge",
        6,
        fixed("uint8", 50 << 20),
        lambda r, n: (np.arange(n), r.integers(0, 256, (n, 50 << 20), np.uint8)),
    ),
)

WORKLOADS = _by_name(
    Workload(
        "small",
        1_000_000,
        (fixed("int64"), fixed("int32"), fixed("float32", 32)),
        _small,
        lambda v: {"id": v[0], "label": v[1], "features": v[2]},
    ),
    Workload(
        "tokens",
        100_000,
        (fixed("int64"), Leaf("ragged", "int32")),
        _tokens,
        lambda v: {"id": v[0], "tokens": v[1]},
    ),
    Workload(
        "images",
        10_000,
        (fixed("uint8", 64, 64, 3), fixed("int64")),
        _images,
        lambda v: {"image": v[0], "label": v[1]},
    ),
    Workload(
        "encoded",
        4_000,
        (fixed("int64"), Leaf("bytes"), Leaf("str")),
        _encoded,
        lambda v: {"id": v[0], "image": v[1], "caption": v[2]},
    ),
    Workload("nested", 100_000, _STEP, _steps, _nest_step, _flatten_step),
)


class WrongValue(Exception):
    """A store gave back something other than what it was given."""


@dataclass(frozen=True)
class Data:
    """`count` elements of a workload. Past the end of `columns` they repeat."""

    workload: Workload
    columns: Columns
    count: int
    batch_size: int | None = None  # of what writers are given

    @classmethod
    def generate(cls, workload: Workload, count: int) -> Data:
        return cls(workload, workload.generate(np.random.default_rng(0), count), count)

    @property
    def name(self) -> str:
        return self.workload.name

    @cached_property
    def row_bytes(self) -> float:
        """The mean size of an element's values."""
        return payload(self.workload, self.columns) / len(self.columns[0])

    @property
    def nbytes(self) -> int:
        return round(self.row_bytes * self.count)

    def resized(self, count: int) -> Data:
        return replace(self, count=count)

    def element(self, index: int) -> Any:
        return self.workload.nest([column[index % len(column)] for column in self.columns])

    def elements(self) -> Iterator[Any]:
        for columns in self.batches():
            yield from map(self.workload.nest, zip(*columns, strict=True))

    def batch(self, indices: np.ndarray) -> Any:
        rows = indices % len(self.columns[0])
        return self.workload.nest(
            [c[rows] if isinstance(c, np.ndarray) else [c[i] for i in rows] for c in self.columns]
        )

    def batches(self) -> Iterator[Columns]:
        """All elements in order, as flat batches of the size that writers are given."""
        size = self.batch_size or max(1, int(WRITE_BATCH_BYTES / self.row_bytes))
        period = len(self.columns[0])
        for done in range(0, self.count, period):
            end = min(period, self.count - done)
            for start in range(0, end, size):
                yield [column[start : min(start + size, end)] for column in self.columns]


def payload(workload: Workload, columns: Columns) -> int:
    """The size of a batch's values, without any index or framing."""
    return sum(map(_payload, workload.leaves, columns))


def _payload(leaf: Leaf, column: Any) -> int:
    if leaf.kind in ("fixed", "optional"):
        return leaf.width * len(column)
    if leaf.kind == "sparse":
        return sum(row.indices.nbytes + row.values.nbytes for row in column)
    return leaf.width * sum(map(len, np.concatenate(column) if leaf.kind == "strings" else column))


def expect(found: Any, expected: Any, where: str) -> None:
    """Raises unless the nesting, types, dtypes, shapes and values are all the same."""
    if type(found) is not type(expected):
        raise WrongValue(f"{where}: expected {type(expected)}, found {type(found)}")
    if isinstance(expected, dict):
        expect(list(found), list(expected), f"{where} keys")
        for key in expected:
            expect(found[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, list | tuple):
        expect(len(found), len(expected), f"{where} length")
        for i, pair in enumerate(zip(found, expected, strict=True)):
            expect(*pair, f"{where}[{i}]")
    elif isinstance(expected, np.ndarray):
        if found.dtype != expected.dtype or not np.array_equal(found, expected):
            raise WrongValue(f"{where}: the {found.dtype} array of shape {found.shape} differs")
    elif found != expected:
        raise WrongValue(f"{where}: expected {expected!r:.60}, found {found!r:.60}")


def expect_own(found: Any, where: str) -> None:
    """Raises unless every array can be written to, and overwrites it."""
    if isinstance(found, np.ndarray):
        if not found.flags.writeable:
            raise WrongValue(f"{where}: a {found.dtype} array of shape {found.shape} is read-only")
        found[...] = 0
    elif isinstance(found, Sparse):
        expect_own((found.indices, found.values), where)
    elif isinstance(found, dict | list | tuple):
        for part in found.values() if isinstance(found, dict) else found:
            expect_own(part, where)

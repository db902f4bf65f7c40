"""What TFDS's `features.json` says of each feature, and how to get it from an Example."""

from __future__ import annotations

import io
import json
import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.chunk import Chunk, offsets_of
from colsnap.codecs.column import Column, numpy_dtype
from colsnap.codecs.forms import meaning, rows
from colsnap.codecs.protobuf.wire import MAX_MESSAGE
from colsnap.codecs.tensors import Array, Ragged
from colsnap.errors import FormatError, UsageError

_OWN_CLASSES = "tensorflow_datasets.core.features."
_LENGTHS = Column("int64", (None,))
_MAX_NUMBERED = 100_000  # classes that are named after their numbers


@dataclass(frozen=True)
class Leaf:
    """One tensor of an example.

    Attributes:
        key: its name in the Example.
        item: its type, but for the sequences that it lies in.
        lengths: that of each of those sequences, outermost first, or None where it varies.
        encoding: `"bytes"`, `"zlib"` or `"png"`, if each item is stored as a string.
        refusal: why it cannot be read, if so.
    """

    key: str
    item: Column
    lengths: tuple[int | None, ...] = ()
    encoding: str | None = None
    refusal: str | None = None

    @property
    def column(self) -> Column:
        """The column that it becomes."""
        if len(self.lengths) < 2:
            return replace(self.item, shape=(*self.lengths, *self.item.dims))
        shape = (*[None] * len(self.lengths), *self.item.dims)
        return Column(self.item.bare.dtype, shape, kind="ragged", ragged_rank=len(self.lengths) - 1)

    def stored(self) -> dict[str, Column]:
        """The features that hold it, by name."""
        if self.refusal:
            raise FormatError(
                f"the feature {self.key!r} {self.refusal}; leave it out with columns= (--columns), "
                "or convert the files as they are with a pattern"
            )
        item = self.item.bare
        if not self.encoding:
            dtype = "int64" if item.dtype == "uint64" else item.dtype  # which has the same bits
            return self._in_sequences(self.key, replace(item, dtype=dtype))
        strings = Column("bytes", optional=item.optional)
        if not self._has_shapes:
            return self._in_sequences(self.key, strings)
        shapes = replace(strings, dtype="int64", shape=(len(item.dims),))
        return self._in_sequences(f"{self.key}/value", strings) | self._in_sequences(
            f"{self.key}/shape", shapes
        )

    @property
    def _has_shapes(self) -> bool:
        return self.encoding != "png" and self.item.dims.count(None) > 1

    def _in_sequences(self, key: str, item: Column) -> dict[str, Column]:
        if len(self.lengths) < 2:
            return {key: replace(item, shape=(*self.lengths, *item.dims))}
        lengths = {f"{key}/ragged_row_lengths_{i}": _LENGTHS for i in range(len(self.lengths) - 1)}
        return {f"{key}/ragged_flat_values": replace(item, shape=(None, *item.dims)), **lengths}

    def build(self, chunks: Mapping[str, Chunk]) -> Any:
        """A leaf of a batch, from the chunks of the features in `stored`."""
        own = [chunks[key] for key in self.stored()]
        if self.item.dtype == "uint64" and own[0].column.stored_as == "numbers":
            column = replace(own[0].column, dtype="uint64")
            own[0] = replace(own[0], column=column, values=own[0].values.view(np.uint64))
        if len(own) == 1 and not self.encoding:
            return meaning.restored(own[0], self.column)
        try:
            return [self._row(*row) for row in zip(*map(rows.decode, own), strict=True)]
        except (ValueError, zlib.error, OSError) as error:
            raise ValueError(f"the feature {self.key!r} is no {self.column}: {error}") from None

    def _row(self, values: Any, *rest: Any) -> Any:
        levels = max(0, len(self.lengths) - 1)
        if self.encoding and values is not None:
            shapes = rest[levels] if self._has_shapes else None
            values = self._items(values, shapes) if self.lengths else self._item(values, shapes)
        for lengths in reversed(rest[:levels]):
            values = Ragged(values, offsets_of(lengths))
        return values

    def _items(self, strings: Any, shapes: Any) -> Array:
        if not len(strings):
            shape = (0, *(size or 0 for size in self.item.dims))
            return np.empty(shape, numpy_dtype(self.item.dtype))
        shapes = [None] * len(strings) if shapes is None else shapes
        return np.stack([self._item(*pair) for pair in zip(strings, shapes, strict=True)])

    def _item(self, data: bytes, shape: Any) -> Array:
        if self.encoding == "png":
            return _floats_in(data)
        dtype = numpy_dtype(self.item.dtype)
        shape = (
            [-1 if size is None else size for size in self.item.dims] if shape is None else shape
        )
        if self.encoding == "zlib":
            size = math.prod(map(int, shape)) * dtype.itemsize
            inflater = zlib.decompressobj()
            data = inflater.decompress(data, size + 1 if 0 <= size < MAX_MESSAGE else MAX_MESSAGE)
            if not inflater.eof:
                raise ValueError("it is cut short, or inflates to more")
        return np.frombuffer(data, dtype).reshape(shape)


def _floats_in(png: bytes) -> Array:
    """TFDS stores a float32 image with the four bytes of each number as a pixel's channels."""
    try:
        from PIL import Image
    except ImportError:
        raise UsageError("TFDS's float images need Pillow: pip install 'colsnap[images]'") from None
    return np.asarray(Image.open(io.BytesIO(png), formats=["PNG"])).view("<f4")


def leaves_of(
    node: Any,
    labels: Callable[[str], list[str] | None],
    path: tuple[str, ...] = (),
    lengths: tuple[int | None, ...] = (),
) -> Any:
    """A nest of `Leaf` for a feature. `labels` gives the names in a file of class names."""
    if len(path) + len(lengths) > nest.MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    name, content = _described(node)
    key, kind = "/".join(path), name.rpartition(".")[2] if name.startswith(_OWN_CLASSES) else ""

    def leaf(item: Column, encoding: str | None = None, more: tuple[int | None, ...] = ()) -> Leaf:
        found = Leaf(key, item, (*lengths, *more), encoding)
        return found if path else replace(found, refusal="is in no dict")

    if kind == "FeaturesDict":
        inner = content.get("features", {}) if _is_proto(node) else content
        return {k: leaves_of(inner[k], labels, (*path, k), lengths) for k in sorted(inner)}
    if kind in ("Sequence", "Dataset"):
        length = _size(content.get("length", 0))
        return leaves_of(content["feature"], labels, path, (*lengths, length))
    if kind in ("Translation", "TranslationVariableLanguages"):
        is_fixed = kind == "Translation"
        keys = sorted(content["languages"]) if is_fixed else ["language", "translation"]
        within = lengths if is_fixed else (*lengths, None)
        return {k: Leaf("/".join([*path, k]), Column("str"), within) for k in keys}
    if kind == "Text" and "use_encoder" not in content:
        return leaf(Column("str"))
    if kind == "BBoxFeature":
        return leaf(Column("float32", (4,)))
    if kind == "ClassLabel":
        count = int(content.get("num_classes") or content.get("numClasses") or 0)
        names = labels("-".join(part.replace("/", ".") for part in path) + ".labels.txt")
        if names is None and count <= _MAX_NUMBERED:
            names = list(map(str, range(count)))
        if names and count and len(names) != count:
            raise ValueError(f"{key!r} has {count} classes, but {len(names)} names")
        return leaf(Column("int64", classes=_distinct(names or []) or None))
    if kind in ("Image", "LabeledImage", "Video"):
        shape = _shape(content)
        frames = (shape[0] if shape else None,) if kind == "Video" else ()
        if content.get("dtype") == "float32":
            return leaf(Column("float32", shape), "png")
        return leaf(Column("image"), more=frames)
    if kind == "Audio" and (content.get("lazy_decode") or content.get("lazyDecode")):
        return leaf(Column("audio"))
    if kind in ("Tensor", "Scalar", "Audio"):
        dtype = "bytes" if content["dtype"] in ("string", "object", "str") else content["dtype"]
        encoding = (content.get("encoding") or "none").lower()
        item = Column(dtype, _shape(content), optional=bool(content.get("optional")))
        if encoding in ("none", "bytes", "zlib"):
            return leaf(item, None if encoding == "none" else encoding)
    return Leaf(key, Column("bytes"), refusal=f"is a {name!r}, which only its own code can read")


def _is_proto(node: Any) -> bool:
    return "type" not in node or "proto_cls" in node


def _described(node: Any) -> tuple[str, Any]:
    """A feature's class and settings. TFDS has spelled them in three ways over the years."""
    if "type" in node:
        content = node["content"]
        return node["type"], json.loads(content) if isinstance(content, str) else content
    contents = [value for value in node.values() if isinstance(value, dict)]
    return node["pythonClassName"], contents[0] if contents else {}


def _size(size: Any) -> int | None:
    return None if size is None or int(size) < 0 else int(size)


def _shape(content: Any) -> tuple[int | None, ...]:
    shape = content.get("shape") or ()
    return tuple(map(_size, shape.get("dimensions", ()) if isinstance(shape, dict) else shape))


def _distinct(names: list[str]) -> list[str]:
    """A column's classes must differ, so a name that comes again gets its number."""
    first = {name: at for at, name in reversed(list(enumerate(names)))}
    return [name if first[name] == at else f"{name} ({at})" for at, name in enumerate(names)]

"""Rows as separate frames, so that reading one row decodes one frame.

A frame as long as its row is the row itself, uncompressed. A large row is cut into pieces, so that
reading a part of it decodes only those:

    | int64 position of each piece's frame, and of the end | frame | frame | ... |
"""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from colsnap import lazy
from colsnap.codecs import nest
from colsnap.codecs.aliases import Spec
from colsnap.codecs.chunk import offsets_of, split
from colsnap.codecs.tensors import Array
from colsnap.errors import UsageError

if TYPE_CHECKING:
    import cramjam
    import zstandard
else:
    cramjam, zstandard = lazy.module("cramjam"), lazy.module("zstandard")

CODECS = ("zstd", "snappy")

_MIN_ROW = 32  # below this, a frame's header and index entry eat the gain
_MAX_ROW = (1 << 31) - 1  # that one frame may hold
_MIN_SAVING = 0.05
_MAX_RATIO = 1 << 16  # more than either codec can reach
_SAMPLE_BYTES = 1 << 20
_STEP_BYTES = 1 << 23
_DICTIONARY_BYTES = 1 << 14
_DICTIONARY_MAX_ROW = 1 << 14  # longer rows gain little from one
_THREADED_BYTES = 1 << 19


class Setting(NamedTuple):
    """A codec, its level, and a dictionary to use instead of training one."""

    codec: str
    level: int = 3
    dictionary: bytes | None = None


class Cut(NamedTuple):
    """Rows of more bytes than `over` come in pieces of `piece` bytes, but for a shorter last."""

    over: int
    piece: int

    def pieces(self, size: int) -> int:
        """How many pieces a cut row of `size` bytes has."""
        return -(-size // self.piece)


def parse(text: Any) -> Setting | None:
    """`None`, `"snappy"`, `"zstd"` or `"zstd:LEVEL"`."""
    if text is None:
        return None
    if text in CODECS:
        return Setting(text)
    if isinstance(text, str) and text in (levels := {f"zstd:{n}": n for n in range(-7, 23)}):
        return Setting("zstd", levels[text])
    raise UsageError(
        f"compression must be None, 'snappy', 'zstd' or 'zstd:LEVEL' with a level from -7 to 22, "
        f"found {text!r}"
    )


def parse_all(option: Any) -> Setting | dict[Any, Setting | None] | None:
    """The `compression=` option: one setting, or a dict of them by column."""
    if isinstance(option, Mapping):
        return {key: parse(setting) for key, setting in option.items()}
    return parse(option)


def by_column(parsed: Any, spec: Spec) -> dict[str, Setting | None]:
    """What `parse_all` gave, for each column of a spec."""
    if not isinstance(parsed, dict):
        return dict.fromkeys(nest.flatten(spec), parsed)
    chosen = {name: parsed[key] for key in parsed for name in nest.resolve(spec, key)}
    return {name: chosen.get(name) for name in nest.flatten(spec)}


class Compressor:
    """Compresses one column, with one dictionary for all of its shards."""

    def __init__(self, codec: str, level: int, dictionary: bytes | None = None) -> None:
        self.codec, self._level = codec, level
        self._dictionary = dictionary or b""
        self._trained = codec != "zstd" or dictionary is not None

    def compress(self, data: Array, bounds: Any, cut: Cut | None) -> tuple[list[Array], ...] | None:
        """The values, frames and dictionary parts for the rows of `data` between `bounds`.

        None if compressing does not pay.
        """
        count = len(bounds) - 1
        if len(data) < _MIN_ROW * count:
            return None
        bounds = np.asarray(bounds)
        picked = np.linspace(0, count - 1, max(1, min(count, count * _SAMPLE_BYTES // len(data))))
        sample = [data[bounds[row] : bounds[row + 1]].data for row in picked.astype(int).tolist()]
        if not self._trained and len(data) > 16 * _DICTIONARY_BYTES:
            self._train(sample[::2], len(data) // count)
        trial = sample[1::2] or sample
        if len(trial) < count // 4 and not _pays(self._frames(trial, cut), sum(map(len, trial))):
            return None
        pieces, lengths, start = [], [], 0
        while start < count:
            stop = max(start + 1, int(bounds.searchsorted(bounds[start] + _STEP_BYTES)) - 1)
            frames = self._frames(split(data.data, bounds[start : stop + 1]), cut)
            lengths.append(np.fromiter(map(len, frames), np.int64, len(frames)))
            pieces.append(np.frombuffer(b"".join(frames), np.uint8))
            start = stop
        index = offsets_of(np.concatenate(lengths))
        if index[-1] + index.nbytes + len(self._dictionary) > (1 - _MIN_SAVING) * len(data):
            return None
        return pieces, [index], [np.frombuffer(self._dictionary, np.uint8)]

    def _train(self, sample: list[memoryview], mean: int) -> None:
        self._trained = True
        if mean > _DICTIONARY_MAX_ROW:
            return
        rows: list[Any] = [row.tobytes() for row in sample]
        try:
            trained = zstandard.train_dictionary(
                _DICTIONARY_BYTES, rows, k=256, d=8, level=self._level
            )
        except zstandard.ZstdError:  # too few rows, or nothing in common
            return
        self._dictionary = trained.as_bytes()

    def _frames(self, rows: list[Any], cut: Cut | None) -> list[Any]:
        if cut is None:
            return self._plain_frames(rows)
        over, piece = cut
        large = [place for place, row in enumerate(rows) if len(row) > over]
        pieces = [rows[p][at : at + piece] for p in large for at in range(0, len(rows[p]), piece)]
        packed = iter(self._plain_frames(pieces))
        frames = self._plain_frames([row if len(row) <= over else b"" for row in rows])
        for place in large:
            own = list(islice(packed, cut.pieces(len(row := rows[place]))))
            positions = offsets_of(list(map(len, own))) + 8 * (len(own) + 1)
            frames[place] = b"".join([positions.data, *own]) if positions[-1] < len(row) else row
        return frames

    def _plain_frames(self, rows: list[Any]) -> list[Any]:
        chosen = [place for place, row in enumerate(rows) if len(row) > 8]
        frames = list(rows)
        if chosen:
            for place, frame in zip(chosen, self._pack([rows[p] for p in chosen]), strict=True):
                if len(frame) < len(rows[place]):
                    frames[place] = frame
        return frames

    def _pack(self, rows: list[Any]) -> Any:
        if self.codec == "snappy":
            return [bytes(cramjam.snappy.compress_raw(row)) for row in rows]
        dictionary = zstandard.ZstdCompressionDict(self._dictionary) if self._dictionary else None
        if dictionary:
            dictionary.precompute_compress(level=self._level)
        packer = zstandard.ZstdCompressor(self._level, dictionary, write_dict_id=False)
        return packer.multi_compress_to_buffer(rows, threads=2)


def _pays(frames: list[Any], size: int) -> bool:
    return sum(map(len, frames)) + 8 * len(frames) <= (1 - _MIN_SAVING) * size


class Decompressor(threading.local):
    """Decodes the frames of one codec and dictionary. Each thread has its own state."""

    def __init__(self, codec: str, dictionary: bytes) -> None:
        self._context: Any = None
        self._errors: tuple[type[Exception], ...]
        if codec == "zstd":
            shared = zstandard.ZstdCompressionDict(dictionary) if dictionary else None
            self._errors = (zstandard.ZstdError,)
            try:
                self._context = zstandard.ZstdDecompressor(shared)
            except zstandard.ZstdError as error:
                raise ValueError(error) from None
            self._declared: Any = zstandard.frame_content_size
            self._unpack: Any = self._context.decompress
        else:
            self._errors = (cramjam.DecompressionError,)
            self._declared = cramjam.snappy.decompress_raw_len
            self._unpack = lambda frame: bytes(cramjam.snappy.decompress_raw(frame))

    def row(self, frame: Any, size: int) -> Any:
        """The `size` bytes that a frame holds. Raises ValueError if it holds anything else."""
        if len(frame) == size:
            return frame
        try:
            if not len(frame) < size <= min(_MAX_ROW, _MAX_RATIO * len(frame)):
                raise ValueError(f"a frame of {len(frame)} bytes cannot hold {size}")
            if self._declared(frame) != size:
                raise ValueError(f"a frame does not hold the {size} bytes that its index says")
            return self._unpack(frame)
        except self._errors as error:
            raise ValueError(f"a frame does not decode: {error}") from None

    def rows(self, frames: list[Any], lengths: Array, sizes: Array) -> Sequence[Any]:
        """`row` for each of many frames, whose own sizes are `lengths`."""
        if self._context is None or len(frames) < 32:
            return list(map(self.row, frames, sizes.tolist()))
        if np.count_nonzero(
            (sizes < lengths) | (sizes > np.minimum(_MAX_ROW, _MAX_RATIO * lengths))
        ):
            raise ValueError("a frame cannot hold the bytes that its index says")
        packed = np.flatnonzero(sizes != lengths).tolist()
        if len(packed) == len(frames):
            return self._unpack_many(frames, sizes)
        rows = list(frames)
        if packed:
            unpacked = self._unpack_many([frames[place] for place in packed], sizes[packed])
            for place, row in zip(packed, unpacked, strict=True):
                rows[place] = row
        return rows

    def _unpack_many(self, frames: list[Any], sizes: Array) -> list[Any]:
        threads = 2 if sizes.sum() > _THREADED_BYTES else 0
        try:
            return list(self._context.multi_decompress_to_buffer(frames, sizes.tobytes(), threads))
        except self._errors as error:
            raise ValueError(f"a frame does not decode: {error}") from None


class CutDecompressor:
    """A `Decompressor` for a segment in which large rows are cut.

    Attributes:
        plain: decodes the frames of pieces, and of rows that are not cut.
        cut: which rows are cut, and how.
    """

    def __init__(self, plain: Decompressor, cut: Cut) -> None:
        self.plain, self.cut = plain, cut

    def row(self, frame: Any, size: int) -> Any:
        """As `Decompressor.row`."""
        if size <= self.cut.over:
            return self.plain.row(frame, size)
        return self.rows([frame], np.array([len(frame)]), np.array([size]))[0]

    def rows(self, frames: list[Any], lengths: Array, sizes: Array) -> Sequence[Any]:
        """As `Decompressor.rows`."""
        large = np.flatnonzero((sizes > self.cut.over) & (sizes != lengths)).tolist()
        if not large:
            return self.plain.rows(frames, lengths, sizes)
        # Each cut row passes for an empty one, and its pieces are decoded after all the rows.
        count, frames, all_lengths, all_sizes = len(frames), [*frames], [lengths], [sizes]
        for place in large:
            frame, size = frames[place], sizes.item(place)
            table = 8 * (self.cut.pieces(size) + 1)
            positions = np.frombuffer(frame[:table], np.int64)
            if len(frame) < table or positions[0] != table or positions[-1] != len(frame):
                raise ValueError(f"a frame of {len(frame)} bytes lacks the pieces of {size}")
            own_lengths, own_sizes = self.measure(positions, 0, size)
            frames[place] = b""
            frames += split(frame, positions)
            all_lengths.append(own_lengths)
            all_sizes.append(own_sizes)
        lengths, sizes = np.concatenate(all_lengths), np.concatenate(all_sizes)
        lengths[large] = sizes[large] = 0
        decoded = iter(self.plain.rows(frames, lengths, sizes))
        rows = list(islice(decoded, count))
        for place, own in zip(large, all_sizes[1:], strict=True):
            rows[place] = b"".join(islice(decoded, len(own)))
        return rows

    def measure(self, positions: Array, first: int, size: int) -> tuple[Array, Array]:
        """The stored and the decoded sizes of pieces, from the `first` of a row of `size` bytes."""
        lengths, piece = positions[1:] - positions[:-1], self.cut.piece
        if np.count_nonzero(lengths.view(np.uint64) > piece):
            raise ValueError("the pieces of a frame are out of place")
        sizes = np.full(len(lengths), piece)
        sizes[-1] = min(piece, size - (first + len(sizes) - 1) * piece)
        return lengths, sizes


@lru_cache(maxsize=1024)
def decompressor(codec: str, dictionary: bytes, cut: Cut | None) -> Decompressor | CutDecompressor:
    """What decodes a segment's frames. Segments that are compressed alike share one."""
    plain = Decompressor(codec, dictionary)
    return CutDecompressor(plain, cut) if cut else plain

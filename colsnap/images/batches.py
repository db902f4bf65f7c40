"""A batch of encoded images, decoded on threads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple, TypeAlias, overload

import numpy as np

from colsnap.codecs.tensors import Array
from colsnap.errors import Error, SpecError, UsageError
from colsnap.images.crops import DRAWS, Box, center_box, random_box
from colsnap.images.files import ImageFile
from colsnap.images.pixels import resized
from colsnap.images.threads import call_each, default_threads
from colsnap.index.keys import whole
from colsnap.index.seeds import batch_rng

# A JPEG is decoded at a reduced scale only if this many pixels are left across each one of the
# result. With fewer, the result drifts from that of a full decode.
_OVERSAMPLING = 2

File: TypeAlias = bytes | bytearray | memoryview
Crop: TypeAlias = Literal["center", "random"] | None
Area: TypeAlias = float | tuple[float, float] | None
Seed: TypeAlias = int | np.random.Generator | None


@overload
def decode(
    files: Iterable[File],
    size: None = None,
    *,
    flip: bool = False,
    names: Sequence[Any] | None = None,
    seed: Seed = None,
    threads: int | None = None,
) -> list[Array]: ...
@overload
def decode(
    files: Iterable[File],
    size: int | tuple[int, int],
    crop: Crop = None,
    flip: bool = False,
    *,
    area: Area = None,
    names: Sequence[Any] | None = None,
    seed: Seed = None,
    threads: int | None = None,
) -> Array: ...
def decode(
    files: Iterable[File],
    size: int | tuple[int, int] | None = None,
    crop: Crop = None,
    flip: bool = False,
    *,
    area: Area = None,
    names: Sequence[Any] | None = None,
    seed: Seed = None,
    threads: int | None = None,
) -> Array | list[Array]:
    """Encoded images as upright RGB: one uint8 array `[n, height, width, 3]` of your own.

    Args:
        files: the bytes of each file, as a batch has them for an image column.
        size: a side, or `(height, width)`. With None, a list has each image at its own size.
        crop: what is resized. None takes the whole image, "center" its middle in the shape of
            `size`, and "random" a box as torchvision's `RandomResizedCrop` chooses it.
        flip: whether each image is mirrored with a chance of one half.
        area: for "random", the least and the most of an image to keep, by default `(0.08, 1)`.
            For "center", how much of the largest box to keep, by default all.
        names: what an error calls each file, beside its place in the batch.
        seed: for crops and flips. By default they follow from the batch's place under a `Loader`,
            and from NumPy's global generator elsewhere.
        threads: by default one for each core, up to 8. A loader's workers share the cores.

    Raises:
        CorruptError: a file is damaged.
        FormatError: a file is no image, or has more pixels than `PIL.Image.MAX_IMAGE_PIXELS`.
    """
    if isinstance(files, str | File | dict) or not isinstance(files, Iterable):
        raise UsageError(f"files must be a list of files' bytes, found a {type(files).__name__}")
    batch, framing = list(files), _Framing.of(size, crop, area)
    if names is not None and len(names) != len(batch):
        raise UsageError(f"there are {len(names)} names for {len(batch)} files")
    if flip not in (True, False):
        raise UsageError(f"flip must be True or False, found {flip!r:.80}")
    threads = default_threads() if threads is None else whole("threads", threads, 1)
    draws = _rng(seed).random((len(batch), DRAWS + 1)) if flip or crop == "random" else None
    out: Any = [None] * len(batch)
    if framing:
        out = np.empty((len(batch), framing.height, framing.width, 3), np.uint8)

    def fill(place: int) -> None:
        chance = [] if draws is None else draws[place].tolist()
        try:
            file = ImageFile(_bytes(batch[place]))
            pixels = framing.pixels(file, chance[1:]) if framing else file.pixels()[0]
        except Error as error:
            name = "" if names is None else f" ({_plain(names[place])!r})"
            raise type(error)(f"file {place} of the batch{name} {error}") from None
        if not framing:
            out[place] = np.empty((file.height, file.width, 3), np.uint8)
        flipped = bool(flip) and chance[0] < 0.5
        file.turn._replace(mirror=file.turn.mirror != flipped).copy(pixels, out[place])

    call_each(fill, len(batch), threads)
    return out  # type: ignore[no-any-return]


class _Framing(NamedTuple):
    """How every image of a batch comes to one size."""

    height: int
    width: int
    crop: Crop
    area: tuple[float, float]

    @classmethod
    def of(cls, size: Any, crop: Crop, area: Any) -> _Framing | None:
        if crop not in (None, "center", "random"):
            raise UsageError(f"crop must be None, 'center' or 'random', found {crop!r:.80}")
        if crop is None and area is not None:
            raise UsageError("area= needs a crop")
        if size is None:
            if crop is not None:
                raise UsageError("crop= needs a size")
            return None
        sides = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
        height, width = (whole("each side of size", side, 1) for side in sides)
        if area is None:
            area = (0.08, 1.0) if crop == "random" else 1.0
        is_range = crop == "random" and isinstance(area, tuple | list) and len(area) == 2
        least, most = area if is_range else (area, area)
        if not all(isinstance(one, Real) for one in (least, most)) or not 0 < least <= most <= 1:
            raise UsageError(
                "area must be above 0 and at most 1, or for a random crop a rising pair of such "
                f"numbers, found {area!r:.80}"
            )
        return cls(height, width, crop, (least, most))

    def pixels(self, file: ImageFile, draws: Sequence[float]) -> Array:
        """The crop at its final size, still turned as it is stored."""
        box = Box(0, 0, file.width, file.height)
        if self.crop == "center":
            box = center_box(file.width, file.height, self.width / self.height, self.area[0])
        elif self.crop == "random":
            box = random_box(file.width, file.height, self.area, draws)
        shrinking = min(box.width / self.width, box.height / self.height)
        pixels, factor = file.pixels(shrinking / _OVERSAMPLING)
        box = Box(*(length / factor for length in file.turn.stored(box, file.width, file.height)))
        if file.turn.transpose:
            return resized(pixels, box, self.width, self.height)
        return resized(pixels, box, self.height, self.width)


def _bytes(file: object) -> bytes:
    if isinstance(file, File):
        return bytes(file)
    found = "None" if file is None else f"a {type(file).__name__}"
    raise SpecError(f"is {found}, and not the bytes of an encoded image")


def _plain(name: object) -> object:
    """An error should say 17, and not np.int64(17) or tensor(17)."""
    return name.tolist() if hasattr(name, "tolist") else name


def _rng(seed: Seed) -> np.random.Generator:
    if isinstance(seed, np.random.Generator):
        return seed
    return batch_rng() if seed is None else np.random.default_rng(whole("seed", seed))

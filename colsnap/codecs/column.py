"""The type of one column, and the rule by which it widens."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from colsnap import lazy
from colsnap.codecs import labels
from colsnap.errors import FormatError, SpecError
from colsnap.lazy import cached_property

if TYPE_CHECKING:
    from colsnap.codecs import pages
else:
    pages = lazy.module("colsnap.codecs.pages")

Shape: TypeAlias = "tuple[int | None, ...] | None"
Storage: TypeAlias = Literal["untyped", "numbers", "bytes", "str", "blob", "arrow"]

QUANTIZED = {
    "qint8": "int8",
    "quint8": "uint8",
    "qint16": "int16",
    "quint16": "uint16",
    "qint32": "int32",
}
# These come from ml_dtypes, which is imported only when one is used.
_ML_PREFIXES = ("bfloat16", "float8_", "float6_", "float4_", "int4", "uint4", "int2", "uint2")
MEDIA = ("image", "audio", "video")  # the bytes of such files
# Each dtype that is no number, and how a column with one such value in each row is stored.
NOT_NUMBERS: dict[str, Storage] = {
    "bytes": "bytes",
    "str": "str",
    "variant": "blob",
    "json": "str",
    **dict.fromkeys(MEDIA, "bytes"),
}
_JSON_DTYPES = ("json", "str", "bool", "int64", "float64")  # those that Python's own values take


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The NumPy type that holds numbers of the dtype called `name`."""
    if name.startswith(_ML_PREFIXES):
        with lazy.IMPORTING:
            import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name, name))
    return np.dtype(QUANTIZED.get(name, name))


@cache
def dtype_name(dtype: Any) -> str:
    """The name that specs use for anything that NumPy takes as a dtype."""
    if isinstance(dtype, str) and (dtype in NOT_NUMBERS or dtype in QUANTIZED):
        return dtype
    try:
        found = numpy_dtype(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    except (TypeError, ValueError):
        raise SpecError(f"{dtype!r} is not a dtype") from None
    if found.kind in "SUT":
        return "bytes" if found.kind == "S" else "str"
    if found.names and len(found.names) == 1 and found.names[0] in QUANTIZED:
        return str(found.names[0])
    portable = found.kind in "biufcmM" and found.char not in "gG"
    if portable or found.name.startswith(_ML_PREFIXES):
        return found.name
    raise SpecError(f"dtype {found} cannot be stored")


@dataclass(frozen=True, repr=False)
class Column:
    """The type of one leaf of an element. A spec is a nest of these.

    Args:
        dtype: a NumPy dtype or its name, `"bfloat16"`, a quantized name such as `"qint8"`,
            `bytes`, `str`, `"json"`, `"image"`, `"audio"`, `"video"`, `"variant"`, or a pyarrow
            type. None until a value has fixed it.
        shape: a size for each dimension, None where it varies. None alone allows any rank.
        optional: whether a row may be None.
        classes: for integers, the name of each number from 0. A negative number is no class.
        kind: `"ragged"` or `"sparse"` for rows of `Ragged` or `Sparse`.
        ragged_rank: how many dimensions of a ragged column are ragged.
        splits_dtype: the dtype of a ragged column's row splits.
        variable_since: the element that first made a dimension variable, if one did.
        optional_since: the element that made the column optional, if one did.
    """

    dtype: Any
    shape: Shape = ()
    _: KW_ONLY
    optional: bool = False
    kind: Literal["dense", "ragged", "sparse", "arrow"] = "dense"
    ragged_rank: int = 0
    splits_dtype: str = "int64"
    classes: Sequence[str] | None = None
    variable_since: int | None = field(default=None, compare=False)
    optional_since: int | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        settled: dict[str, Any] = vars(self)
        if hasattr(self.dtype, "__arrow_c_schema__") and pages.is_type(self.dtype):
            settled.update(kind="arrow", shape=())
        elif self.kind not in ("dense", "ragged", "sparse"):
            raise SpecError(f"kind must be 'dense', 'ragged' or 'sparse', found {self.kind!r}")
        elif self.dtype is not None:
            settled["dtype"] = dtype_name(self.dtype)
        if self.shape is not None:
            settled["shape"] = _checked_shape(self.shape)
        if self.kind == "ragged":
            settled["ragged_rank"] = self.ragged_rank or 1
            settled["splits_dtype"] = dtype_name(self.splits_dtype)
            if self.shape is not None and len(self.shape) <= self.ragged_rank:
                raise SpecError(f"shape {self.shape} is too short for a ragged column")
            if self.splits_dtype not in ("int32", "int64"):
                raise SpecError(f"splits_dtype must be int32 or int64, found {self.splits_dtype}")
        if self.is_json and self.shape != ():
            raise SpecError("a JSON column has no shape, since each of its rows may be any list")
        if self.kind in ("ragged", "sparse") and self.dtype in ("json", *MEDIA):
            raise SpecError(f"a column of {self.dtype} cannot be {self.kind}")
        if self.classes is None:
            del settled["classes"]  # the cache's keys spell out what is here
        else:
            numbers = self.item_dtype if self.stored_as == "numbers" else None
            settled["classes"] = labels.checked_classes(self.classes, numbers)

    @property
    def is_json(self) -> bool:
        """Whether each row is any value that JSON can hold."""
        return self.kind == "dense" and self.dtype == "json"

    @property
    def media(self) -> str | None:
        """`"image"`, `"audio"` or `"video"`, if the items are the bytes of such files."""
        return self.dtype if self.kind == "dense" and self.dtype in MEDIA else None

    @cached_property
    def bare(self) -> Column:
        """The column with the same stored rows that does not say what they mean."""
        if self.is_json or self.media:
            return replace(self, dtype=NOT_NUMBERS[self.dtype])
        return replace(self, classes=None) if self.classes else self

    @property
    def fits_json(self) -> bool:
        """Whether a JSON column could hold the rows, as the Python values that they come from."""
        if self.kind == "arrow":
            return pages.fits_json(self.dtype)
        plain = self.kind == "dense" and self.dtype in _JSON_DTYPES and not self.classes
        return self.dtype is None or (plain and self.shape is not None)

    @cached_property
    def stored_as(self) -> Storage:
        """What the stored rows are, as other formats see them. `forms.form_of` gives the code."""
        if self.kind == "arrow":
            return "arrow"
        if self.dtype is None:
            return "untyped"
        if self.kind != "dense" or self.shape is None:
            return "blob"
        if self.dtype in NOT_NUMBERS:
            return "blob" if self.shape else NOT_NUMBERS[self.dtype]
        return "numbers"

    @cached_property
    def item_dtype(self) -> np.dtype[Any]:
        """The type of the items that rows are stored as: numbers, or else bytes."""
        return numpy_dtype(self.dtype if self.stored_as == "numbers" else "uint8")

    @cached_property
    def row_items(self) -> int | None:
        """How many items each row takes, or None if rows need an offset index."""
        if self.stored_as == "untyped":
            return 0
        if self.stored_as != "numbers" or None in self.dims:
            return None
        return math.prod(size or 0 for size in self.dims)

    @cached_property
    def dims(self) -> tuple[Any, ...]:
        """The shape, with unknown rank as no dimensions."""
        return self.shape or ()

    @property
    def slot_bytes(self) -> int:
        """How many bytes each row takes, even a None. 0 if rows need an offset index."""
        return (self.row_items or 0) * self.item_dtype.itemsize

    @cached_property
    def stacks(self) -> bool:
        """Whether a batch is one array. Otherwise it is a list."""
        return self.stored_as == "numbers" and self.row_items is not None and not self.optional

    @cached_property
    def stores_shapes(self) -> bool:
        """Whether each row's shape is stored: rows vary, and have more than one dimension."""
        return self.stored_as == "numbers" and self.row_items is None and len(self.dims) > 1

    @cached_property
    def base(self) -> tuple[Any, ...]:
        """What widening never changes, unless the column becomes JSON."""
        return (self.kind, self.dtype, self.ragged_rank, self.splits_dtype)

    def allows(self, shape: Shape) -> bool:
        """Whether a value of this shape fits."""
        if self.shape is None or shape == self.shape:
            return True
        if shape is None or len(shape) != len(self.shape):
            return False
        return all(mine in (None, size) for mine, size in zip(self.shape, shape, strict=True))

    def check_shapes(self, shapes: np.ndarray[Any, Any]) -> None:
        """Raise ValueError unless it `allows` the shape in every row of an array."""
        fixed = [axis for axis, size in enumerate(self.dims) if size is not None]
        if np.count_nonzero(shapes < 0) or (
            fixed and np.count_nonzero(shapes[:, fixed] != [self.dims[axis] for axis in fixed])
        ):
            raise ValueError(f"a row's shape is impossible for {self}")

    def is_stacked_in(self, array: np.ndarray[Any, Any]) -> bool:
        """Whether an array is rows of this column of numbers as it stands, one after another."""
        found = (array.dtype, array.shape[1:])
        return self.stored_as == "numbers" and found == (self.item_dtype, self.shape)

    def join(self, other: Column, element: int | None = None) -> Column | None:
        """The narrowest column that holds the rows of both, or None if there is none.

        `element` is recorded as the cause of any widening.
        """
        if other is self or other == self:
            return self
        if (regular := self._join_regular(other, element)) is not None:
            return regular
        # Two regular types that differ, such as integers and text, are more likely a mistake.
        nested = any(column.kind == "arrow" or column.is_json for column in (self, other))
        if not (nested and self.fits_json and other.fits_json):
            return None
        since = element if other.optional > self.optional else self.optional_since
        return replace(JSON, optional=self.optional or other.optional, optional_since=since)

    def _join_regular(self, other: Column, element: int | None) -> Column | None:
        if self.classes and other.classes and not labels.agree(self.classes, other.classes):
            return None
        typed, rest = (other, self) if self.dtype is None else (self, other)
        shape = typed.shape
        if rest.dtype is None:
            if rest.shape is not None:  # it has seen [], which needs a first dimension
                if typed.dtype is None:
                    shape = rest.shape
                elif typed.kind == "dense" and shape:
                    shape = (None if shape[0] != 0 else 0, *shape[1:])
                elif not (typed.holds_lists or (typed.kind == "dense" and shape is None)):
                    return None
        elif typed.kind == rest.kind == "arrow":
            if (unified := pages.unify(typed.dtype, rest.dtype)) is None:
                return None
            typed = replace(typed, dtype=unified)
        elif typed.base != rest.base:
            return None
        elif shape is None or rest.shape is None:
            shape = None
        elif len(shape) != len(rest.shape):
            return None
        else:
            shape = tuple(a if a == b else None for a, b in zip(shape, rest.shape, strict=True))
        varied = shape != typed.shape and typed.dtype is not None and typed.variable_since is None
        return replace(
            typed,
            shape=shape,
            optional=self.optional or other.optional,
            classes=max(self.classes or (), other.classes or (), key=len) or None,
            variable_since=element if varied else typed.variable_since,
            optional_since=element if other.optional > self.optional else self.optional_since,
        )

    def way_out(self, other: Column) -> str:
        """The end of a message that refuses to join two columns, if there is a way to."""
        if self.base == other.base and self.classes != other.classes:
            return (
                "; a number must mean one class throughout, so copy one side first with a spec "
                "whose classes= lists those of both, which renumbers labels by name"
            )
        if self.fits_json and other.fits_json:
            return '; a spec with Column("json") there takes values of any type'
        return ""

    @property
    def holds_lists(self) -> bool:
        """Whether this is an Arrow column of lists or maps."""
        return self.kind == "arrow" and str(self.dtype).startswith(("list", "large_list", "map"))

    def to_json(self) -> dict[str, Any]:
        """The column as manifests and footers record it."""
        stored = {f.name: v for f in fields(self) if (v := getattr(self, f.name)) != f.default}
        if self.kind == "arrow":
            stored["dtype"] = pages.type_to_text(self.dtype)
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Column:
        """The inverse of `to_json`."""
        if stored.get("kind") == "arrow":
            stored = {**stored, "dtype": pages.type_from_text(stored["dtype"])}
        elif isinstance(name := stored["dtype"], str):
            try:
                dtype_name(name)
            except SpecError:
                raise FormatError(f"it has the unknown dtype {name!r:.80}") from None
        return cls(**known_fields(cls, stored))

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.dims)
        shape = "[...]" if self.shape is None else f"[{sizes}]" if sizes else ""
        if self.dtype is None:
            return "None" if self.shape is None else "None or []" if self.optional else "[]"
        kind = "" if self.kind == "dense" else f"{self.kind} "
        depth = f" of ragged rank {self.ragged_rank}" if self.ragged_rank > 1 else ""
        splits = " with int32 splits" if self.splits_dtype == "int32" else ""
        classes = f" of the classes {labels.listed(self.classes)}" if self.classes else ""
        optional = "optional " if self.optional else ""
        return f"{optional}{kind}{self.dtype}{shape}{depth}{splits}{classes}"

    def __repr__(self) -> str:
        shown = (f for f in fields(self)[2:] if f.compare and getattr(self, f.name) != f.default)
        options = "".join(f", {f.name}={getattr(self, f.name)!r}" for f in shown)
        return f"Column({self.dtype!r}, {self.shape}{options})"


def known_fields(kind: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """The keys that a dataclass has. Later releases may add others that are safe to ignore."""
    return {name: stored[name] for name in kind.__dataclass_fields__ if name in stored}


def _checked_shape(shape: Any) -> Shape:
    try:
        sizes = tuple(None if size is None else operator.index(size) for size in shape)
        if all(size is None or size >= 0 for size in sizes):
            return sizes
    except TypeError:
        pass
    raise SpecError(f"a shape is a tuple of sizes, with None for any that varies; found {shape!r}")


cached_column = lru_cache(maxsize=4096)(Column)  # for code that makes one for each value

UNTYPED = Column(None, None)  # has seen no value
NONE = Column(None, None, optional=True)  # has seen only None
EMPTY = Column(None, (0,))  # has seen only []
JSON = Column("json")

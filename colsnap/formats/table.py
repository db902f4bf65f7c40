"""Every outside format, in one table. `convert`, `export` and the command know no others.

A row names a module, which is imported only when it is needed, and says which of these it has:

    recognises(file: Location, head: bytes) -> bool
        Whether a file that starts with `head` is in this format. A row with `magic` needs none.
    read(request: Request) -> Foreign
        The data in the request's files.
    open_folder(folder: Location, request: Request) -> Foreign | list[Location] | None
        The data in a folder, or the files that hold it. None if it is no folder of this format.
    target(source: Source, settings: Settings) -> Target
        How to write a dataset.

The types are in `base/foreign.py` and `base/target.py`.
"""

from __future__ import annotations

from importlib import import_module
from types import ModuleType
from typing import Literal, NamedTuple


class Format(NamedTuple):
    """One outside format.

    Attributes:
        title: its name in messages.
        module_name: where its code is, under `colsnap.formats`.
        reads: `"files"` if its module has `read`, or `"folder"` if it has `open_folder`.
        magic: the bytes that its files may start with.
        writes: if its module has `target`, the values of `export`'s `format` that lead there.
        suffixes: the endings of a target's name that imply the first of those.
        compressions: those that `export` takes for it.
        options: the arguments of `export` that apply to this format and not to all.
    """

    title: str
    module_name: str
    reads: Literal["files", "folder"] | None = None
    magic: tuple[bytes, ...] = ()
    writes: tuple[str, ...] = ()
    suffixes: tuple[str, ...] = ()
    compressions: tuple[str, ...] = ()
    options: tuple[str, ...] = ()

    @property
    def module(self) -> ModuleType:
        """The format's code."""
        return import_module(f"colsnap.formats.{self.module_name}")


# A source is of the first format that recognises it, so the surest signs come first: a TFRecord's
# header has a CRC, and BlockFormat's marker may lie inside a file of any other format.
FORMATS = (
    Format(
        "TFRecord",
        "tensorflow.tfrecord",
        reads="files",
        writes=("tfrecord",),
        suffixes=(".tfrecord",),
        compressions=("gzip", "zlib"),
        options=("float32",),
    ),
    Format(
        "Parquet",
        "arrow.parquet",
        reads="files",
        magic=(b"PAR1", b"PARE"),
        writes=("parquet",),
        suffixes=(".parquet",),
        compressions=("snappy", "zstd", "gzip", "none"),
    ),
    Format(
        "Arrow IPC",
        "arrow.ipc",
        reads="files",
        magic=(b"ARROW1", b"\xff\xff\xff\xff"),
        writes=("arrow",),
        suffixes=(".arrow", ".feather"),
        compressions=("zstd", "lz4"),
    ),
    Format("NumPy .npy", "npy", reads="files", magic=(b"\x93NUMPY",)),
    Format(
        "BlockFormat", "blockformat", reads="files", writes=("blockformat",), compressions=("gzip",)
    ),
    Format(
        "tf.data snapshot",
        "tensorflow.snapshot",
        reads="folder",
        writes=("tf-v2", "tf-v1"),
        compressions=("gzip", "snappy"),
    ),
    Format("Hugging Face dataset", "arrow.huggingface", reads="folder"),
)


def readers(of: Literal["files", "folder"]) -> list[Format]:
    """The formats that read files, or a folder, in the order in which they are tried."""
    return [format for format in FORMATS if format.reads == of]


def writers() -> dict[str, Format]:
    """The formats that `export` writes, by the names that it takes."""
    return {name: format for format in FORMATS for name in format.writes}


def either(formats: list[Format]) -> str:
    """Titles as a phrase, such as "A, B or C"."""
    *others, last = (format.title for format in formats)
    return f"{', '.join(others)} or {last}" if others else last

"""Every outside format, in one table. `convert`, `export` and the command know no others.

A row names a module, which is imported only when it is needed, and says which of these it has:

    recognises(file: Location, head: bytes) -> bool
        Whether a file that starts with `head` is in this format. A row with `magic` needs none.
    read(request: Request) -> Foreign
        The data in the request's files.
    open_folder(folder: Location, request: Request) -> Foreign | list[Location] | None
        The data in a folder, or the files that hold it. None if it is no folder of this format.
        It settles `request.split` itself, with `splits.choose`.
    open_tree(top: Location, paths: list[str], request: Request) -> Foreign | None
        The same, for a format of an element for each file, given all the files' paths from `top`.
    target(source: Source, settings: Settings) -> Target
        How to write a dataset.

The types are in `base/foreign.py` and `base/target.py`.
"""

from __future__ import annotations

import re
from importlib import import_module
from types import ModuleType
from typing import Literal, NamedTuple, TypeAlias

Reads: TypeAlias = Literal["files", "folder", "tree"]

_CSV_OPTIONS = ("encoding", "delimiter", "decimal", "header_row", "date_format", "quotes")


class Format(NamedTuple):
    """One outside format.

    Attributes:
        title: its name in messages.
        module_name: where its code is, under `colsnap.formats`.
        reads: `"files"` if its module has `read`, `"folder"` for `open_folder`, or `"tree"`.
        magic: the bytes that its files may start with.
        writes: if its module has `target`, the values of `export`'s `format` that lead there.
        suffixes: the endings of its files' names. A target's implies the first of those values.
        compressions: those that `export` takes for it.
        options: the arguments of `export` that apply to this format and not to all.
        names: the values of `convert`'s `format` that lead here.
        text_options: the `TextOptions` that apply to it.
        may_be_empty: whether a file of no bytes is a sound one.
        holds_others: whether its folder has files of other formats, which the user may name.
    """

    title: str
    module_name: str
    reads: Reads | None = None
    magic: tuple[bytes, ...] = ()
    writes: tuple[str, ...] = ()
    suffixes: tuple[str, ...] = ()
    compressions: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    text_options: tuple[str, ...] = ()
    may_be_empty: bool = False
    holds_others: bool = False

    @property
    def module(self) -> ModuleType:
        """The format's code."""
        return import_module(f"colsnap.formats.{self.module_name}")


# A source is of the first format that recognises it, so the surest signs come first: a TFRecord's
# header has a CRC, Megatron's tokens may start like anything, and BlockFormat's marker may lie
# inside a file of any other format.
FORMATS = (
    Format(
        "TFRecord",
        "tensorflow.tfrecord",
        reads="files",
        writes=("tfrecord",),
        suffixes=(".tfrecord",),
        compressions=("gzip", "zlib"),
        options=("float32",),
        names=("tfrecord",),
        may_be_empty=True,
    ),
    Format("Megatron", "megatron", reads="files", suffixes=(".idx",), names=("megatron",)),
    Format(
        "Parquet",
        "arrow.parquet",
        reads="files",
        magic=(b"PAR1", b"PARE"),
        writes=("parquet",),
        suffixes=(".parquet",),
        compressions=("snappy", "zstd", "gzip", "none"),
        names=("parquet",),
    ),
    Format(
        "Arrow IPC",
        "arrow.ipc",
        reads="files",
        magic=(b"ARROW1", b"\xff\xff\xff\xff"),
        writes=("arrow",),
        suffixes=(".arrow", ".feather"),
        compressions=("zstd", "lz4"),
        names=("arrow",),
    ),
    Format(
        "NumPy .npy",
        "npy",
        reads="files",
        magic=(b"\x93NUMPY",),
        suffixes=(".npy",),
        names=("npy",),
    ),
    Format(
        "ArrayRecord",
        "tensorflow.arrayrecord",
        reads="files",
        magic=(bytes.fromhex("83af70d10d884a3f0000000000000000"),),
        suffixes=(".array_record", ".arrayrecord"),
        names=("arrayrecord",),
    ),
    Format(
        "WebDataset tar",
        "webdataset",
        reads="files",
        suffixes=(".tar", ".tgz"),
        names=("webdataset",),
    ),
    Format("NumPy .npz", "npz", reads="files", suffixes=(".npz",), names=("npz",)),
    Format(
        "BlockFormat",
        "blockformat",
        reads="files",
        writes=("blockformat",),
        compressions=("gzip",),
        names=("blockformat",),
        may_be_empty=True,
    ),
    Format(
        "JSON Lines",
        "text.jsonl",
        reads="files",
        writes=("jsonl",),
        suffixes=(".jsonl", ".ndjson", ".json"),
        compressions=("gzip", "zstd"),
        names=("jsonl", "json"),
        text_options=("encoding",),
        may_be_empty=True,
    ),
    Format(
        "CSV",
        "text.delimited",
        reads="files",
        suffixes=(".csv", ".tsv"),
        names=("csv", "tsv"),
        text_options=_CSV_OPTIONS,
        may_be_empty=True,
    ),
    Format(
        "text",
        "text.lines",
        reads="files",
        suffixes=(".txt",),
        names=("text",),
        text_options=("encoding",),
        may_be_empty=True,
    ),
    Format(
        "tf.data snapshot",
        "tensorflow.snapshot",
        reads="folder",
        writes=("tf-v2", "tf-v1"),
        compressions=("gzip", "snappy"),
        names=("tf-snapshot",),
    ),
    Format("Hugging Face dataset", "arrow.huggingface", reads="folder", names=("huggingface",)),
    Format(
        "Hugging Face repository",
        "hub",
        reads="folder",
        names=("hub",),
        text_options=_CSV_OPTIONS,
        holds_others=True,
    ),
    Format("TFDS dataset", "tensorflow.tfds", reads="folder", names=("tfds",)),
    Format(
        "images, audio, video or other files",
        "loose.files",
        reads="tree",
        names=("images", "audio", "video", "files"),
    ),
)


def readers(of: Reads) -> list[Format]:
    """The formats that read files, or a folder, in the order in which they are tried."""
    return [format for format in FORMATS if format.reads == of]


def by_suffix(name: str) -> Format | None:
    """The format that a file's name claims, which its contents may belie."""
    bare = re.sub(r"(-\d+-of-\d+)?(\.gz|\.zstd?|\.bz2|\.xz)?$", "", name.lower())
    return next((format for format in readers("files") if bare.endswith(format.suffixes)), None)


def named() -> dict[str, Format]:
    """The formats that `convert` reads, by the names that it takes."""
    return {name: format for format in FORMATS for name in format.names}


def writers() -> dict[str, Format]:
    """The formats that `export` writes, by the names that it takes."""
    return {name: format for format in FORMATS for name in format.writes}


def summary() -> str:
    """All that `convert` reads, as a phrase."""
    files, folder, tree = (either(readers(of)) for of in ("files", "folder", "tree"))
    return f"{files} files; the folder of a {folder}; and folders of {tree}"


def either(formats: list[Format]) -> str:
    """Titles as a phrase, such as "A, B or C"."""
    *others, last = [format.title for format in formats] or ["no format"]
    return f"{', '.join(others)} or {last}" if others else last

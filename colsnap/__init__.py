"""colsnap: a memory-mapped columnar store for machine-learning datasets."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from colsnap.lazy import IMPORTING

if TYPE_CHECKING:
    from colsnap import images as images
    from colsnap.codecs.column import Column as Column
    from colsnap.codecs.tensors import Ragged as Ragged
    from colsnap.codecs.tensors import Sparse as Sparse
    from colsnap.codecs.tensors import Variant as Variant
    from colsnap.dataset import Dataset as Dataset
    from colsnap.dataset import concat as concat
    from colsnap.dataset import open as open
    from colsnap.dataset import write as write
    from colsnap.engine.write.writer import Writer as Writer
    from colsnap.errors import CommitUnknownError as CommitUnknownError
    from colsnap.errors import ConflictError as ConflictError
    from colsnap.errors import CorruptError as CorruptError
    from colsnap.errors import Error as Error
    from colsnap.errors import ExistsError as ExistsError
    from colsnap.errors import FormatError as FormatError
    from colsnap.errors import NotFoundError as NotFoundError
    from colsnap.errors import RangeError as RangeError
    from colsnap.errors import SpecError as SpecError
    from colsnap.errors import SplitError as SplitError
    from colsnap.errors import StorageError as StorageError
    from colsnap.errors import UsageError as UsageError
    from colsnap.jobs.build import build as build
    from colsnap.jobs.cache.decorator import cache as cache
    from colsnap.jobs.cache.entries import list_cache as list_cache
    from colsnap.jobs.cache.entries import remove_cache as remove_cache
    from colsnap.jobs.convert import convert as convert
    from colsnap.jobs.edits import delete as delete
    from colsnap.jobs.edits import update as update
    from colsnap.jobs.export import export as export
    from colsnap.jobs.reshaping import drop_columns as drop_columns
    from colsnap.jobs.reshaping import rename_columns as rename_columns
    from colsnap.jobs.tagging import tag as tag
    from colsnap.jobs.tagging import untag as untag
    from colsnap.jobs.upkeep import add_columns as add_columns
    from colsnap.jobs.upkeep import clean as clean
    from colsnap.jobs.upkeep import compact as compact
    from colsnap.jobs.upkeep import versions as versions
    from colsnap.mixture import Mix as Mix
    from colsnap.mixture import mix as mix
    from colsnap.views.padding import Padded as Padded

# Each name is imported on first use, so that a program pays only for what it calls.
_NAMES = {
    "jobs.build": ["build"],
    "jobs.cache.entries": ["list_cache", "remove_cache"],
    "jobs.cache.decorator": ["cache"],
    "codecs.column": ["Column"],
    "codecs.tensors": ["Ragged", "Sparse", "Variant"],
    "jobs.convert": ["convert"],
    "dataset": ["Dataset", "concat", "open", "write"],
    "views.padding": ["Padded"],
    "engine.write.writer": ["Writer"],
    "errors": [
        "CommitUnknownError",
        "ConflictError",
        "CorruptError",
        "Error",
        "ExistsError",
        "FormatError",
        "NotFoundError",
        "RangeError",
        "SpecError",
        "SplitError",
        "StorageError",
        "UsageError",
    ],
    "jobs.edits": ["delete", "update"],
    "jobs.reshaping": ["drop_columns", "rename_columns"],
    "jobs.tagging": ["tag", "untag"],
    "jobs.export": ["export"],
    "jobs.upkeep": ["add_columns", "clean", "compact", "versions"],
    "mixture": ["Mix", "mix"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}

__all__ = sorted(_MODULES)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "images":  # not in `__all__`, since it needs an extra
            with IMPORTING:
                return import_module("colsnap.images")
        if name not in _MODULES:
            raise AttributeError(f"module 'colsnap' has no attribute {name!r}")
        with IMPORTING:
            globals()[name] = getattr(import_module(f"colsnap.{_MODULES[name]}"), name)
        return globals()[name]

"""The folders that Hugging Face's `save_to_disk` writes: Arrow IPC streams, and a list of them."""

from __future__ import annotations

import json
from typing import Any

from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, FormatError, UsageError
from colsnap.formats.base.foreign import Request

_STATE, _SPLITS = "state.json", "dataset_dict.json"


def open_folder(folder: Location, request: Request) -> list[Location] | None:
    """The data files of a saved dataset, in order. None if this is no such folder."""
    if (folder / _SPLITS).exists():
        splits = _names(folder / _SPLITS, _load(folder / _SPLITS).get("splits"))
        if len(splits) != 1:
            raise UsageError(
                f"{folder} holds the splits {splits}; convert the folder of each on its own"
            )
        folder = folder / splits[0]
    elif not ((folder / _STATE).exists() and (folder / "dataset_info.json").exists()):
        return None
    state = _load(folder / _STATE)
    if state.get("_indices_data_files") or state.get("_indices_files"):
        raise FormatError(
            f"{folder} is from an early release, which saved a row order apart from the rows; "
            "load it and save it again"
        )
    if not (entries := state.get("_data_files")) or not isinstance(entries, list):
        raise FormatError(f"{folder / _STATE} lists no data files")
    names = [entry.get("filename") if isinstance(entry, dict) else None for entry in entries]
    return [folder / name for name in _names(folder / _STATE, names)]


def _load(file: Location) -> dict[str, Any]:
    data = file.read()
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError, RecursionError) as error:
        raise CorruptError(f"{file} is damaged: {error}") from None


def _names(file: Location, names: Any) -> list[str]:
    if not isinstance(names, list) or not all(
        isinstance(name, str) and name not in ("", "..") and not {"/", "\0"} & set(name)
        for name in names
    ):
        raise CorruptError(f"{file} is damaged: it must list names within its own folder")
    return names

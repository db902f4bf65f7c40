"""Hugging Face's datasets, and the folders that its `save_to_disk` writes."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from colsnap import lazy
from colsnap.codecs import arrow_types, features, json_text, pictures
from colsnap.codecs.aliases import Batch, Key, Spec
from colsnap.codecs.arrow import batches as arrow_batches
from colsnap.codecs.arrow import from_features
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, FormatError, SpecError, UsageError
from colsnap.formats.arrow import ipc, tables
from colsnap.formats.base import splits
from colsnap.formats.base.foreign import Foreign, Request

_STATE, _SPLITS = "state.json", "dataset_dict.json"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_ROWS = 64  # at a time from Python, where each may be a large file


def open_object(
    source: Any, spec: Spec | None, columns: list[Key] | None, split: str | None
) -> Foreign:
    """What iterating a `Dataset` or an `IterableDataset` gives, or a split of a dict of them."""
    kind = type(source).__name__
    if isinstance(source, dict):
        by_name = {str(name): part for name, part in source.items()}
    else:
        by_name = {} if source.split is None else {str(source.split): source}
    names = splits.choose(by_name, split, f"this {kind}")
    if isinstance(source, dict) and not names:
        raise UsageError(f"this {kind} holds no splits")
    first, *rest = [_of_dataset(by_name.get(name, source), spec, columns) for name in names or [""]]
    if not rest:
        return first
    if len({repr(by_name[name].features) for name in names}) > 1:
        raise SpecError(f"the splits {names} have different features; convert each on its own")
    counts = [part.count for part in (first, *rest)]
    return replace(
        first,
        kind=kind,
        batches=lambda: chain.from_iterable(part.batches() for part in (first, *rest)),
        count=None if None in counts else sum(filter(None, counts)),
    )


def _of_dataset(dataset: Any, spec: Spec | None, columns: list[Key] | None) -> Foreign:
    kind = type(dataset).__name__
    if lazy.is_instance(dataset, "datasets", "Dataset"):
        if not arrow_batches.is_transformed(dataset):
            return tables.open_object(dataset, spec, columns)
        return Foreign(kind, lambda: _of_elements(dataset, spec), spec, count=len(dataset))
    if not dataset.features:
        return Foreign(kind, lambda: _of_elements(dataset.with_format(None), spec), spec)
    schema, noted = dataset.features.arrow_schema, dataset.features.to_dict()
    encoders = {name: _encoder(feature) for name, feature in noted.items()}
    undecoded = dataset.cast(dataset.features.from_dict(_media_encoded(noted)))

    def stream() -> Iterator[Any]:
        for batch in undecoded.with_format(None).iter(_ROWS):
            arrays = [_array(batch[f.name], f, encoders[f.name]) for f in schema]
            yield pa.RecordBatch.from_arrays(arrays, schema=schema)

    found = from_features.translated(schema, stream(), spec, arrow_batches.embedded)
    return tables.open_batches(kind, *found, None, spec, columns)


def _media_encoded(feature: Any) -> Any:
    """The same features with no file decoded. JSON still is, as a filter or a map leaves it."""
    if features.kind(feature) in features.FILES:
        return feature | {"decode": False}
    if isinstance(feature, dict):
        return {key: _media_encoded(inner) for key, inner in feature.items()}
    return feature


def _encoder(feature: Any) -> Callable[[Any], Any] | None:
    """What turns a stream's value, unless that is None, into a table's. None if they are alike."""
    kind = features.kind(feature)
    if kind == "Json" and feature.get("decode", True):
        return json_text.encode
    if kind in features.FILES:
        return _as_file
    if kind and kind.startswith("Array"):
        return lambda value: np.asarray(value).tolist()
    if (item := features.item(feature)) is not None and (encode := _encoder(item)):
        return lambda items: [one if one is None else encode(one) for one in items]
    found = {name: _encoder(inner) for name, inner in features.fields(feature).items()}
    if inner := {name: encode for name, encode in found.items() if encode}:
        return lambda row: row | {n: e(row[n]) for n, e in inner.items() if row.get(n) is not None}
    return None


def _as_file(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    if not pictures.is_picture(value):
        raise SpecError(
            f"a filter or a map has decoded a file to a {type(value).__name__}; "
            "call decode(False) on the stream before it"
        )
    return {"bytes": pictures.encode(value), "path": None}


def _array(rows: list[Any], field: pa.Field, encode: Callable[[Any], Any] | None) -> Any:
    try:
        rows = rows if encode is None else [row if row is None else encode(row) for row in rows]
        return pa.array(rows, arrow_types.plain_type(field.type)).cast(field.type)
    except (SpecError, pa.ArrowException, OverflowError) as error:
        raise SpecError(f"column {field.name!r}: {error}") from None


def _of_elements(elements: Iterable[Any], spec: Spec | None) -> Iterator[Batch]:
    """Batches of elements that have no features to say what they are."""
    rest, first, keys = iter(elements), 0, None
    while rows := list(islice(rest, _ROWS)):
        keys = keys or dict.fromkeys(rows[0])
        for number, row in enumerate(rows, first):
            if spec is None and row.keys() != keys.keys():
                raise SpecError(
                    f"element {number} has the keys {list(row)}, and the first has {list(keys)}; "
                    "give a spec that calls those which may be absent optional"
                )
        first += len(rows)
        yield _by_column(keys if spec is None else spec, rows)


def _by_column(outline: Any, rows: list[Any]) -> Batch:
    if not (isinstance(outline, dict) and all(isinstance(row, dict | None) for row in rows)):
        return rows  # the writer says so if they do not fit
    return {
        key: _by_column(inner, [row and row.get(key) for row in rows])
        for key, inner in outline.items()
    }


def open_folder(folder: Location, request: Request) -> Foreign | list[Location] | None:
    """The data files of a saved dataset, in order. None if this is no such folder."""
    if (folder / _SPLITS).exists():
        names = _names(folder / _SPLITS, _load(folder / _SPLITS).get("splits"))
        if not names:
            raise FormatError(f"{folder} holds no splits")
        chosen = [folder / name for name in splits.choose(names, request.split, folder)]
        states = {one: _load(one / _STATE) for one in chosen}
    elif (folder / _STATE).exists() and (folder / "dataset_info.json").exists():
        states = {folder: (state := _load(folder / _STATE))}
        splits.choose(filter(None, [state.get("_split")]), request.split, folder)
    else:
        return None
    files = [file for one, state in states.items() for file in _files(one, state)]
    shown, *others = map(_shown_columns, states, states.values())
    if any(other != shown for other in others):
        raise FormatError(f"the splits in {folder} show different columns; convert each on its own")
    if shown is None or request.columns is not None:
        return files
    found = ipc.read(replace(request, files=files, columns=list(shown)))
    return replace(found, places=files)


def _shown_columns(folder: Location, state: dict[str, Any]) -> list[str] | None:
    """The columns that a format, which is saved with the dataset, keeps. None for all."""
    if state.get("_format_kwargs"):
        raise FormatError(
            f"{folder} has a format with options, which may change its values; "
            "load it with `datasets`, and convert that Dataset"
        )
    return None if state.get("_output_all_columns") else state.get("_format_columns")


def _files(folder: Location, state: dict[str, Any]) -> list[Location]:
    if state.get("_indices_data_files") or state.get("_indices_files"):
        raise FormatError(
            f"{folder} is from an early release, which saved a row order apart from the rows; "
            "load it and save it again"
        )
    if not (entries := state.get("_data_files")) or not isinstance(entries, list):
        raise FormatError(f"{folder / _STATE} lists no data files")
    names = [entry.get("filename") if isinstance(entry, dict) else None for entry in entries]
    files = [folder / name for name in _names(folder / _STATE, names)]
    for file in files:  # a stream that is cut between two batches would look complete
        if file.read(max(0, file.size() - 8), 8) != _END_OF_STREAM:
            raise CorruptError(f"{file} is cut short")
    return files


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

"""A copy of a Hugging Face repository, whose README starts by saying which files make a split."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from colsnap.codecs.aliases import Batch
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import Column
from colsnap.codecs.forms import rows
from colsnap.codecs.forms.fit import fit
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, Error, FormatError, UsageError
from colsnap.formats import recognise, table
from colsnap.formats.base import folders, media, splits
from colsnap.formats.base.foreign import Foreign, Request, changed

_CARD = "README.md"
_FRONT_MATTER = re.compile(r"\ufeff?\s*---\r?\n(.*?)\r?\n---\s", re.DOTALL)
_NUMBER = re.compile("bool|u?int(8|16|32|64)|float(16|32|64)")
_MAX_CARD = 8 << 20
_TEXT_OPTIONS = {"sep": "delimiter", "delimiter": "delimiter", "encoding": "encoding"}
_UNDERSTOOD = {"config_name", "data_files", "data_dir", "default", "description", "version"}


def open_folder(folder: Location, request: Request) -> Foreign | None:
    """One split of the default subset. None if the README names no files."""
    card = folder / _CARD
    text = card.read(0, _MAX_CARD).decode(errors="replace") if card.exists() else ""
    if not (match := _FRONT_MATTER.match(f"{text}\n")) or "data_files" not in match[1]:
        return None
    import yaml  # which every other folder is spared

    with folders.trusting(card, yaml.YAMLError):
        about = yaml.safe_load(match[1])
        config = _config(folder, _listed(about.get("configs")))
        if not (patterns := _patterns(config)):
            return None
        wanted = splits.choose(patterns, request.split, folder)
        base, subset = config.get("data_dir") or ".", config.get("config_name", "default")

        def files_of(split: str) -> list[Location]:
            return [file for pattern in patterns[split] for file in _files(folder, base, pattern)]

        files = list(dict.fromkeys(file for name in wanted for file in files_of(name)))
        stated: Any = {to: _name(config[key]) for key, to in _TEXT_OPTIONS.items() if key in config}
        infos = _listed(about.get("dataset_info"))
        info: Any = next((i for i in infos if i.get("config_name", "default") == subset), {})
        counts, types = _counts(info), _types(info)
    if unknown := sorted(set(map(str, config)) - _UNDERSTOOD - set(_TEXT_OPTIONS)):
        raise FormatError(
            f"{card} sets {unknown[0]!r}, which only its own library applies; "
            "load it with that and convert the result, or name the files"
        )
    given = {key: value for key, value in request.text._asdict().items() if value is not None}
    texts = frozenset(name for name, column in types.items() if column == Column(str))
    options = request.text._replace(**stated | given)
    request = replace(request, files=files, text=options, stay_text=texts)
    found = None
    if _are_loose(request):
        by_split: dict[str, list[str]] = {name: [] for name in patterns}
        for name in patterns:  # the others only have a say in the classes, and may be absent
            with suppress(Error):
                by_split[name] = folders.paths_below(folder, files_of(name))
        found = recognise.read_tree(
            folder, folders.paths_below(folder, files), replace(request, by_split=by_split)
        )
    found = found or recognise.read_files(request)
    if types and found.spec is None:  # the files do not say so themselves
        found = changed(found, partial(_typed, types))
    if not all(name in counts for name in wanted):
        return found
    count = sum(counts[name] for name in wanted)
    if found.count not in (None, count):
        raise CorruptError(f"{card} states {count:,} elements, but the files have {found.count:,}")
    return replace(found, count=count)


def _are_loose(request: Request) -> bool:
    """Whether each of the files is one element, as pictures are."""
    if request.format is not None:
        return table.named()[request.format].reads == "tree"
    return any(media.kind_of(f.name) or f.name.startswith("metadata.") for f in request.files)


def _name(value: Any) -> str:
    if isinstance(value, list | dict):  # whose aliases could spell out gigabytes
        raise TypeError("a name is a list or a dict")
    return str(value)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _config(folder: Location, configs: list[Any]) -> Any:
    defaults = [c for c in configs if c.get("default") or c.get("config_name") == "default"]
    if len(configs) > 1 and not defaults:
        names = [_name(config.get("config_name")) for config in configs]
        raise UsageError(f"{folder} holds the subsets {names!s:.400}; name the files of one")
    return next(iter(defaults or configs), {})


def _patterns(config: Any) -> dict[str, list[str]]:
    """The patterns of each split. Those that are given without one are for training."""
    found: dict[str, list[str]] = {}
    for entry in _listed(config.get("data_files")):
        split, paths = (
            ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
        )
        found.setdefault(_name(split), []).extend(_listed(paths))
    return found


def _files(folder: Location, base: str, pattern: str) -> list[Location]:
    names = [name for name in [*base.split("/"), *pattern.split("/")] if name not in ("", ".")]
    outside = FormatError(f"{folder / _CARD}: {pattern!r:.200} leads outside {folder}")
    if ".." in names or base.startswith("/") or pattern.startswith("/") or "://" in pattern:
        raise outside
    matches = folders.expand(place := folder / "/".join(names))
    inner = set(folders.folders_among(matches))
    files = [match for match in matches if not folders.is_paper(match.name) and match not in inner]
    if any(folders.links_out(folder, file) for file in files):
        raise outside
    if matches != [place]:
        splits.check_shards((f for f in files if not media.kind_of(f.name)), place.name)
    if not files:
        raise FormatError(f"{folder / _CARD} names {pattern!r:.200}, which matches no file")
    return files


def _counts(info: Any) -> dict[str, int]:
    stated = (split for split in _listed(info.get("splits")) if "num_examples" in split)
    return {_name(split["name"]): int(split["num_examples"]) for split in stated}


def _types(info: Any) -> dict[str, Column]:
    """The top-level columns that the README calls classes, text, numbers or lists of numbers."""
    found = {}
    for feature in _listed(info.get("features")):
        dtype, item = feature.get("dtype"), feature.get("list", feature.get("sequence"))
        if isinstance(dtype, dict) and "class_label" in dtype:
            names = (dtype["class_label"] or {}).get("names") or []
            if isinstance(names, dict):
                names = [names[number] for number in sorted(names, key=int)]
            if names and len(set(classes := list(map(_name, names)))) == len(classes):
                found[_name(feature["name"])] = Column("int64", classes=classes)
        elif dtype in ("string", "large_string"):
            found[_name(feature["name"])] = Column(str)
        elif isinstance(dtype, str) and _NUMBER.fullmatch(dtype):
            found[_name(feature["name"])] = Column(dtype)
        elif isinstance(item, str) and _NUMBER.fullmatch(item):
            found[_name(feature["name"])] = Column(item, (None,))
    return found


def _typed(types: dict[str, Column], batch: Batch) -> Batch:
    """A batch of text with its stated types. It may have a class as its number or its name."""
    if not isinstance(batch, dict):
        return batch
    made = dict(batch)
    for name in types.keys() & batch.keys():
        if isinstance(chunk := batch[name], Chunk):
            column = replace(types[name], optional=chunk.column.optional)
            if chunk.column != column:
                # As Python's own numbers, they take any dtype that holds them.
                values = [r.tolist() if hasattr(r, "tolist") else r for r in rows.decode(chunk)]
                made[name] = fit(name, values, column, 0, True)
    return made

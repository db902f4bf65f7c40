"""A copy of a Hugging Face repository, whose README starts by saying which files make a split."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, FormatError, UsageError
from colsnap.formats import recognise
from colsnap.formats.base import folders, media, splits
from colsnap.formats.base.foreign import Foreign, Request

_CARD = "README.md"
_FRONT_MATTER = re.compile(r"\ufeff?\s*---\r?\n(.*?)\r?\n---\s", re.DOTALL)
_MAX_CARD = 8 << 20
_TEXT_OPTIONS = {"sep": "delimiter", "delimiter": "delimiter", "encoding": "encoding"}
_UNDERSTOOD = {"config_name", "data_files", "data_dir", "default", "description", "version"}


def open_folder(folder: Location, request: Request) -> Foreign | None:
    """One split of the default subset. None if the README names no files, or names media files."""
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
        base = config.get("data_dir") or "."
        files = [f for name in wanted for p in patterns[name] for f in _files(folder, base, p)]
        stated: Any = {to: _name(config[key]) for key, to in _TEXT_OPTIONS.items() if key in config}
        counts = _counts(about, config.get("config_name", "default"))
    if any(media.kind_of(file.name) for file in files):
        return None
    if unknown := sorted(set(map(str, config)) - _UNDERSTOOD - set(_TEXT_OPTIONS)):
        raise FormatError(
            f"{card} sets {unknown[0]!r}, which only its own library applies; "
            "load it with that and convert the result, or name the files"
        )
    given = {key: value for key, value in request.text._asdict().items() if value is not None}
    options = request.text._replace(**stated | given)
    found = recognise.read_files(replace(request, files=list(dict.fromkeys(files)), text=options))
    if not all(name in counts for name in wanted):
        return found
    count = sum(counts[name] for name in wanted)
    if found.count not in (None, count):
        raise CorruptError(f"{card} states {count:,} elements, but the files have {found.count:,}")
    return replace(found, count=count)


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
    files = [m for m in matches if not folders.is_paper(m.name) and not m.is_folder()]
    if any(folders.links_out(folder, file) for file in files):
        raise outside
    if matches != [place]:
        splits.check_shards(files, place.name)
    if not files:
        raise FormatError(f"{folder / _CARD} names {pattern!r:.200}, which matches no file")
    return files


def _counts(about: Any, config: str) -> dict[str, int]:
    return {
        _name(split["name"]): int(split["num_examples"])
        for info in _listed(about.get("dataset_info"))
        if info.get("config_name", "default") == config
        for split in _listed(info.get("splits"))
        if "num_examples" in split
    }

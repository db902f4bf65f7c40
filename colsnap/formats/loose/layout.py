"""What the folders of a tree of files stand for: splits, and then classes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from colsnap.formats.base import splits


class Layout(NamedTuple):
    """Which files are of the wanted split.

    Attributes:
        depth: the place in a path of the name that tells its split: -1 for the file's own, or
            None if there are no splits.
        wanted: those folder names, or else the words in those file names.
    """

    depth: int | None = None
    wanted: frozenset[str] = frozenset()

    def mark(self, path: str) -> str:
        """The part of a path that tells its split. Empty for a file that lies above the splits."""
        if self.depth == -1:
            return "_".join(splits.words_in(path.rpartition("/")[2]))
        names = path.split("/")[:-1]
        return "" if self.depth is None or self.depth >= len(names) else names[self.depth]

    def takes(self, path: str) -> bool:
        """Whether this file is of the wanted split."""
        return self.depth is None or self.mark(path) in self.wanted


def choose(paths: Sequence[str], split: str | None, source: object) -> Layout:
    """Find the splits among these files, and choose as `splits.choose` does."""
    depth = _split_depth([folder.split("/") for folder in _folders(paths) if folder])
    # One picture called `test.jpg` makes no split.
    if depth is None and all(map(Layout(-1).mark, paths)):
        depth = -1
    if depth is None:
        splits.choose([], split, source)
        return Layout()
    marks = sorted(set(map(Layout(depth).mark, paths)))
    names = splits.of_paths([f"{mark}/" for mark in marks])
    wanted = splits.choose(names, split, source)
    return Layout(depth, frozenset(m for m, n in zip(marks, names, strict=True) if n in wanted))


def _folders(paths: Sequence[str]) -> set[str]:
    return {path.rpartition("/")[0] for path in paths}


def _split_depth(folders: list[list[str]]) -> int | None:
    """The level of the folders that are splits. `train` beside `car` and `ship` is a class."""
    levels = [set(names) - {""} for names in zip_longest(*folders, fillvalue="")]
    lone = None
    for depth, names in enumerate(levels):
        hits = sum(bool(splits.words_in(name)) for name in names)
        if hits == len(names) == 1:  # such as `eval_suite`, if it has `train` and `test` in it
            lone = depth
        elif (hits > 1 or depth < len(levels) - 1) and 1 < len(names) <= 4 * hits - (hits == 1):
            return depth
    return lone


def classes_of(paths: Sequence[str], layout: Layout) -> dict[str, str]:
    """The class of each folder that is in one: the first name in which the folders differ.

    `paths` are those of every split, so that a class has the same number in each.
    """
    folders = {folder: folder.split("/") for folder in _folders(paths) if folder}
    within = {
        folder: [name for depth, name in enumerate(names) if depth != layout.depth]
        for folder, names in folders.items()
    }
    # Splits that are taken together, and have no classes, are told apart as classes are.
    return _first_difference(within) or _first_difference(folders if len(layout.wanted) > 1 else {})


def _first_difference(folders: dict[str, list[str]]) -> dict[str, str]:
    for depth in range(max(map(len, folders.values()), default=0)):
        found = {folder: names[depth] for folder, names in folders.items() if depth < len(names)}
        if len(set(found.values())) > 1:
            return found
    return {}


def has_classes(paths: Sequence[str]) -> bool:
    """Whether every file lies in a folder that can only be a class."""
    folders = _folders(paths)
    depth = _split_depth([folder.split("/") for folder in folders if folder])
    classes = classes_of(paths, Layout(depth))
    return folders == set(classes) and not any("=" in name for name in classes.values())

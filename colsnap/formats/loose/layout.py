"""What the folders of a tree of files stand for: splits, and then classes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from colsnap.formats.base import splits

# Beside a folder such as `train`, these are splits too.
_OTHER_SPLITS = {"holdout", "heldout", "unlabeled", "unlabelled", "extra"}
_STRAYS = 1000  # files whose names tell no split, past which none does
_WRAPPERS = {"images", "imgs", "img", "audio", "wavs", "videos", "data", "files"}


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

    def reaches(self, path: str) -> bool:
        """Whether this file is of the wanted split, or lies above the splits."""
        return self.takes(path) or not self.mark(path)


def choose(paths: Sequence[str], split: str | None, source: object) -> Layout:
    """Find the splits among these files, and choose as `splits.choose` does."""
    depth = _split_depth(_folders(paths))
    if depth is None and _names_tell_splits(paths):
        depth = -1
    if depth is None:
        splits.choose([], split, source)
        return Layout()
    marks = sorted(set(map(Layout(depth).mark, paths)))
    names = splits.of_paths([f"{mark}/" for mark in marks])
    if split in marks and split not in names:  # such as `train-clean-100`
        return Layout(depth, frozenset([split]))
    wanted = splits.choose(names, split, source)
    return Layout(depth, frozenset(m for m, n in zip(marks, names, strict=True) if n in wanted))


def of_stated(
    by_split: Mapping[str, Sequence[str]], split: str | None, source: object
) -> tuple[Layout, list[str]]:
    """The layout of splits that have these files, and the files that it applies to.

    Those are all if a level of folders tells the splits apart, and else only the wanted ones.
    """
    wanted = splits.choose(by_split, split, source)
    folders = {name: _folders(paths) for name, paths in by_split.items() if paths}
    deepest = max(folder.count("/") for some in folders.values() for folder in some)
    layout, kept = Layout(), wanted
    for depth in range(deepest + 1 if len(folders) > 1 else 0):
        marks = {n: {Layout(depth).mark(f"{f}/") for f in some} for n, some in folders.items()}
        if len(set[str]().union(*marks.values())) == len(marks) == sum(map(len, marks.values())):
            layout, kept = Layout(depth, frozenset(min(marks[n]) for n in wanted)), list(folders)
            break
    return layout, sorted({path for name in kept for path in by_split[name]})


def _folders(paths: Sequence[str]) -> set[str]:
    return {path.rpartition("/")[0] for path in paths}


def _names_tell_splits(paths: Sequence[str]) -> bool:
    """One picture called `test.jpg` makes no split, and one called `cover.jpg` undoes none."""
    marks, unmarked = set(), 0
    for mark in map(Layout(-1).mark, paths):
        marks.add(mark)
        if (unmarked := unmarked + (not mark)) >= min(_STRAYS, len(paths) / 2):
            return False
    return not unmarked or len(marks - {""}) > 1


def _split_depth(folders: Collection[str]) -> int | None:
    """The level of the folders that are splits. `train` beside `car` and `ship` is a class."""
    rows = (folder.split("/") for folder in folders)
    levels = [set(names) - {""} for names in zip_longest(*rows, fillvalue="")]
    lone = None  # such as `train` alone, or `eval_suite`, which may have `train` and `test` in it
    for depth, names in enumerate(levels):
        if not (hits := {name for name in names if splits.words_in(name)}):
            continue
        if len(names) == 1:
            lone = depth if lone is None or splits.is_plain(*names) else lone
        elif hits == names or sum(splits.is_plain(n) or n in _OTHER_SPLITS for n in names) > 1:
            return depth
        elif lone is None and len(names) < 4 * len(hits):
            has_classes_below = depth < len(levels) - 1
            if has_classes_below or len(splits.meanings_in("/".join(hits))) > 1:
                return depth
    return lone


def classes_of(paths: Sequence[str], layout: Layout) -> dict[str, str]:
    """The class of each folder that is in one: the first name in which the folders differ.

    `paths` are those of every split, so that a class has the same number in each.
    """
    folders = {folder: folder.split("/") for folder in _folders(paths) if folder}
    # Splits that are taken together, and have no classes, are told apart as classes are.
    together = folders if len(layout.wanted) > 1 else {}
    return _first_difference(_within_splits(folders, layout)) or _first_difference(together)


def _within_splits(folders: dict[str, list[str]], layout: Layout) -> dict[str, list[str]]:
    """Each folder's names but for its split's, and for any that only wrap a whole split.

    Such are the second names in `train/train/cat`, as unpacking leaves it, and in `val/images`.
    """
    by_split: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for folder, names in folders.items():
        within = [name for depth, name in enumerate(names) if depth != layout.depth]
        by_split[layout.mark(f"{folder}/")][folder] = within
    firsts = {mark: {n[0] for n in own.values() if n} for mark, own in by_split.items()}
    classes = {name for names in firsts.values() if len(names) > 1 for name in names}
    for mark, own in by_split.items():
        for name in firsts[mark] - classes:
            if name == mark or name.lower() in _WRAPPERS or splits.words_in(name):
                own.update({folder: names[1:] for folder, names in own.items()})
    return {folder: names for own in by_split.values() for folder, names in own.items()}


def _first_difference(folders: dict[str, list[str]]) -> dict[str, str]:
    for depth in range(max(map(len, folders.values()), default=0)):
        found = {folder: names[depth] for folder, names in folders.items() if depth < len(names)}
        if len(set(found.values())) > 1:
            return found
    return {}


def has_classes(paths: Sequence[str]) -> bool:
    """Whether every file lies in a folder that can only be a class."""
    folders = _folders(paths)
    classes = classes_of(paths, Layout(_split_depth(folders)))
    return folders == set(classes) and not any("=" in name for name in classes.values())

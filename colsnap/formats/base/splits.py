"""What the names of files say: which split each is of, and which shards there must be."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import islice

from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, NotFoundError, UsageError

ALL = "all"

# The words that Hugging Face knows, and what it takes each for.
_MEANINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
# Such a word stands apart, or goes on as in `trainset`, `TestData` or `trainA`.
_WORD = re.compile(
    rf"(?i)(?<![^-._ 0-9/])({'|'.join(_MEANINGS)})"
    r"(?:(?:data)?(?:sets?)?|images|(?-i:[AB]))(?![^-._ 0-9/])"
)
_TFDS_NAME = re.compile(r"\w+-([a-z][\w-]*)\.[a-z_]+-\d{5,}-of-\d{5,}")
_HUB_NAME = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}.*")
_SHARD = re.compile(r"(.*?)(?<!\d)(\d{1,9})(-of-|_of_)(\d{1,9})(?!\d)(-[0-9a-f]{8,})?(.*)", re.S)
_PARTITION = re.compile(r"(?<![^/])([^/=]+)=([^/]*)/")
_SHOWN = 20


def choose(names: Iterable[str], split: str | None, source: object) -> list[str]:
    """The wanted ones among a source's splits: one, or for `"all"` every one.

    Raises:
        UsageError: there are several and no choice, or none of that name. It lists them.
    """
    known = list(dict.fromkeys(names))
    if split in known:
        return [str(split)]
    if split == ALL or (split is None and len(known) < 2):
        return known
    meant = _MEANINGS.get(split or "")
    if len(alike := [name for name in known if meant and _MEANINGS.get(name) == meant]) == 1:
        return alike
    if not known:
        if isinstance(source, Location) and meant in meanings_in(source.name):
            return []  # it is that split as a whole
        raise UsageError(f"{source} has no splits, so leave out split={split!r}")
    listed = f"{known[:_SHOWN]}{' and more' * (len(known) > _SHOWN)}"
    if split is None:
        raise UsageError(
            f"{source} holds the splits {listed}; choose one with split= (--split), or 'all'"
        )
    raise UsageError(f"{source} has no split {split!r}; it holds the splits {listed}")


def words_in(path: str) -> list[str]:
    """The words in a path that name a split, as `val` does in `val2017/a.jpg`."""
    return list(dict.fromkeys(map(str.lower, _WORD.findall(path))))


def meanings_in(path: str) -> set[str]:
    """Which of `"train"`, `"validation"` and `"test"` those words stand for."""
    return {_MEANINGS[word] for word in words_in(path)}


def is_plain(name: str) -> bool:
    """Whether a name is nothing but such a word, as `Test2` is and `test_tube` is not."""
    return bool(_WORD.fullmatch(name.rstrip("-_ 0123456789")))


def of_paths(paths: Sequence[str]) -> list[str]:
    """The split of each data file, by its path within the source. Empty if they name none."""
    paths = [_PARTITION.sub("", path) for path in paths]  # those become columns
    words = list(map(words_in, paths))
    stated = list(map(_stated, paths))
    if all(stated) and not any(words_in(path.rpartition("/")[0]) for path in paths):
        is_hub = all(path.startswith("data/") for path in paths)
        if any(words) or is_hub or all(map(_TFDS_NAME.fullmatch, paths)):
            return stated
    if not any(words):
        return []
    paths = _below_shared_folder(paths)
    # In `train/test_tube.csv`, the plain name decides.
    words = [words_in(plain_in(path) or path) for path in paths]
    common = set(words[0]).intersection(*words)  # as in `eval_train.csv` beside `eval_test.csv`
    telling = [[word for word in some if word not in common] for some in words]
    words = telling if all(telling) else words
    return ["_".join(some) or _stem(path) for some, path in zip(words, paths, strict=True)]


def _below_shared_folder(paths: Sequence[str]) -> Sequence[str]:
    """In `eval/train.csv` beside `eval/test.csv`, the folder that holds them all says nothing."""
    shared = posixpath.commonpath([path.rpartition("/")[0] for path in paths])
    inner = [path[len(shared) :].lstrip("/") for path in paths]
    said = set(words_in("/".join(inner)))
    tells = len(said) > 1 or (said - set(words_in(shared)) and any(map(plain_in, inner)))
    return inner if tells else paths


def plain_in(path: str) -> str:
    """The outermost such name in a path, without its suffix, or an empty string."""
    return next(filter(is_plain, (name.partition(".")[0] for name in path.split("/"))), "")


def _stated(path: str) -> str:
    name = path.rpartition("/")[2]
    match = _TFDS_NAME.fullmatch(name) or _HUB_NAME.fullmatch(name)
    return match[1] if match else ""


def _stem(path: str) -> str:
    """What to call the split of a file such as `extra-1.csv` that lies beside `train.csv`."""
    first = path.removeprefix("data/").partition("/")[0]
    return re.split(r"\.|[-_ ]?\d", first)[0] or "other"


def pick(
    files: list[Location], paths: Sequence[str], split: str | None, source: object
) -> list[Location]:
    """The files of the wanted split, given their paths within the source."""
    names = of_paths(paths)
    # A partition such as `split=train` mixes nothing up, but can choose.
    if split is not None and not names:
        stated = [dict(_PARTITION.findall(path)).get("split", "") for path in paths]
        names = stated if all(stated) else []
    wanted = set(choose(names, split, source))
    return [f for f, name in zip(files, names, strict=True) if name in wanted] if names else files


def check_shards(files: Iterable[Location], pattern: str = "*") -> None:
    """Raise if a file such as `part-00001-of-00003` is missing, and the pattern asks for it."""
    sets: dict[tuple[Location, str, str], list[re.Match[str]]] = defaultdict(list)
    for file in files:
        if match := _SHARD.fullmatch(file.name):
            sets[file.parent, match[1], match[6]].append(match)
    for (folder, start, end), found in sets.items():
        first, total = found[0], int(found[0][4])
        if other := next((match for match in found if int(match[4]) != total), None):
            raise CorruptError(
                f"{folder} has shards of two runs, {first[0]!r} and {other[0]!r}; "
                "choose one with a pattern"
            )
        present = {int(match[2]) for match in found}
        base = int(total in present and 0 not in present)  # some programs count from 1
        width = min(len(match[2]) for match in found)
        names = (
            f"{start}{number:0{width}}{first[3]}{first[4]}{'-*' if first[5] else ''}{end}"
            for number in range(base, base + min(total, 100_000))
            if number not in present
        )
        if missing := list(islice((name for name in names if fnmatchcase(name, pattern)), 4)):
            shown = ", ".join(map(repr, missing[:3])) + " and more" * (len(missing) > 3)
            raise NotFoundError(
                f"{folder} lacks {shown}; "
                "to convert only the shards that are there, list them one by one"
            )

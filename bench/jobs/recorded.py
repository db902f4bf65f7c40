"""A tokenizer's answers, kept in mapped files, so that a job can be timed without its work."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

_TAIL = 6
_MIXERS = np.random.default_rng(0).integers(1, 1 << 40, _TAIL)


def record(folder: Path, texts: Sequence[str], answers: Sequence[np.ndarray]) -> None:
    folder.mkdir()
    keys = np.array([xxh3_64_intdigest(text.encode()) for text in texts], np.uint64)
    np.save(folder / "keys", keys)
    np.save(folder / "bounds", np.cumsum([0, *map(len, answers)]))
    np.save(folder / "answers", np.concatenate(answers))


def answer(folder: Path, text: str) -> np.ndarray:
    """Raises `KeyError` for a text that a stack has changed."""
    places, answers = _load(folder)
    return answers[places[xxh3_64_intdigest(text.encode())]]


@cache
def _load(folder: Path) -> tuple[dict[int, slice], np.ndarray]:
    keys, bounds = (np.load(folder / f"{name}.npy").tolist() for name in ("keys", "bounds"))
    places = dict(zip(keys, map(slice, bounds, bounds[1:]), strict=True))
    return places, np.asarray(np.load(folder / "answers.npy", "r"))


def endings(tokens: np.ndarray, end: int) -> np.ndarray:
    """A number for each `end` among the tokens, which tells the few tokens before it."""
    tokens = tokens.ravel()
    before = np.flatnonzero(tokens == end)[:, None] - np.arange(1, _TAIL + 1)
    return tokens.take(before, mode="wrap") @ _MIXERS

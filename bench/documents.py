"""Real documents as tokens: the functions of Python's standard library, in GPT-2's vocabulary."""

from __future__ import annotations

import re
import sysconfig
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

import colsnap
from bench.system import Unavailable

_TOKENIZER = "openai-community/gpt2"
_DEFINITION = re.compile(r"^(?=(?:    )?def |class )", re.MULTILINE)
_BATCH = 1 << 15


def tokenizer() -> Any:
    try:
        return import_module("tokenizers").Tokenizer.from_pretrained(_TOKENIZER)
    except Exception as error:  # the hub's client has errors of many kinds
        raise Unavailable(f"the tokenizer {_TOKENIZER} cannot be loaded: {error}") from None


@cache
def corpus(quick: bool = False) -> list[np.ndarray]:
    """The int32 tokens of each function, method, class heading and module heading."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:: 20 if quick else 1]
    texts = [text for file in files for text in _DEFINITION.split(file.read_text("utf-8")) if text]
    return [np.array(one.ids, np.int32) for one in tokenizer().encode_batch_fast(texts)]


def documents(count: int, quick: bool = False, most: int | None = None) -> list[np.ndarray]:
    """Documents drawn from the corpus, always the same ones, each cut to `most` tokens."""
    found = [one[:most] for one in corpus(quick)]
    return [found[at] for at in np.random.default_rng(0).integers(0, len(found), count).tolist()]


def write(path: Path, rows: list[np.ndarray]) -> colsnap.Dataset:
    """A dataset with these rows as its column `input_ids`."""
    with colsnap.Writer(path) as writer:
        for at in range(0, len(rows), _BATCH):
            writer.write_batch({"input_ids": rows[at : at + _BATCH]})
    return colsnap.open(path)

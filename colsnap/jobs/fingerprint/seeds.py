"""The seeds of the libraries' global random generators.

A seed counts, and not how far its generator has come: otherwise no second call would be a hit.
Python and NumPy do not keep theirs, so their generators are run backwards to find it.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Container
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

_LIBRARIES = ("random", "numpy.random", "torch", "tensorflow")
_UNSEEDED = "none"

_WORDS, _LAG = 624, 397  # of the Mersenne Twister
_MAX_TWISTS = 2048  # each gives 624 words
_TENSORFLOW_DEFAULT = 87654321
_MAX_CHOSEN = 1 << 40  # torch seeds itself with 64 random bits


class _State(NamedTuple):
    """A generator at one moment.

    Attributes:
        otherwise: what stands for the seed, unless a twister's `words` lead back to one.
        position: changes with every draw, where that can be seen.
    """

    otherwise: str
    position: Any = None
    words: bytes = b""

    @property
    def seed(self) -> str:
        """What stands for its seed."""
        return (self.words and _origin(self.words)) or self.otherwise


class Seeds:
    """The generators as they are before a run."""

    def __init__(self) -> None:
        self._before = {library: _state(library) for library in _LIBRARIES}

    def used(self, certainly: Container[str]) -> dict[str, list[str]]:
        """By library, what stands for each seed that the run has drawn on and did not set."""
        found = {}
        for library, after in {library: _state(library) for library in _LIBRARIES}.items():
            before = self._before[library]
            is_used = before != after or library in certainly
            if is_used and (after.seed == before.seed or not after.seed.startswith("seed")):
                found[library] = [before.seed, after.seed]
        return found


def outdated(used: dict[str, list[str]]) -> str | None:
    """A seed that is another now, if any is. A caller without a seed is content with any."""
    for library, seeds in used.items():
        if _state(library).seed not in (*seeds, _UNSEEDED):
            return f"the seed of {library}"
    return None


def _state(library: str) -> _State:
    if not (module := sys.modules.get(library)):
        return _State(_UNSEEDED)
    if library == "tensorflow":
        seed = module.compat.v1.get_seed(0)[0]
        return _State(_UNSEEDED if seed == _TENSORFLOW_DEFAULT else f"seed {seed}")
    if library == "torch":
        seed, position = module.initial_seed(), module.get_rng_state().numpy().tobytes()
        return _State(f"seed {seed}" if seed < _MAX_CHOSEN else _UNSEEDED, position)
    if library == "random":
        *words, position = module.getstate()[1]
        return _State(_UNSEEDED, position, np.array(words, np.uint32).tobytes())
    generator = module.get_bit_generator()
    position = xxh3_64_hexdigest(pickle.dumps(generator.state))
    if generator.seed_seq is not None:  # `numpy.random.seed` drops it
        return _State(_UNSEEDED, position)
    return _State(f"state {position}", position, generator.state["state"]["key"].tobytes())


@lru_cache(8)
def _origin(words: bytes) -> str | None:
    """What stands for the chosen seed that led to a twister's words, unless it lies far back."""
    stream = np.zeros((_MAX_TWISTS + 1) * _WORDS, np.uint32)
    stream[-_WORDS:] = np.frombuffer(words, np.uint32)
    states, step = stream.reshape(-1, _WORDS), _WORDS // 2
    if _are_fresh(states[-1:]).any():
        states = states[-1:]
    else:
        for at in range(len(stream) - _WORDS - step, -1, -step):
            mixed = stream[at + _WORDS - 1 :][: step + 1] ^ stream[at + _LAG - 1 :][: step + 1]
            odd = mixed >> 31
            halves = (mixed ^ odd * 0x9908B0DF) << 1 | odd
            stream[at : at + step] = halves[1:] & 0x80000000 | halves[:-1] & 0x7FFFFFFF
    fresh = states[_are_fresh(states)]
    return f"seed #{xxh3_64_hexdigest(fresh[-1, 1:].tobytes())}" if len(fresh) else None


def _are_fresh(states: Any) -> Any:
    """Which states the reference seeding made from one number, or from a short key."""
    words = states[:, :128]
    steps, spread = np.arange(128, dtype=np.uint32), words ^ words >> 30
    from_number = words[:, 2:] == 1812433253 * spread[:, 1:-1] + steps[2:]
    unkeyed = np.random.RandomState(19650218).get_state(legacy=False)["state"]["key"][4:128]
    keyed = (words + steps)[:, 3:] ^ 1566083941 * spread[:, 2:-1]
    key = keyed[:, 1:] - (unkeyed ^ 1664525 * (keyed ^ keyed >> 30)[:, :-1])
    repeats = (key[:, 1:] == key[:, :1]).sum(1) > 1
    return from_number.all(1) | repeats

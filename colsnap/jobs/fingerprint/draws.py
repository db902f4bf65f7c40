"""The global random generators during a run: seeded for it, or else left alone by it."""

from __future__ import annotations

import importlib
import os
import pickle
import random
import sys
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from colsnap.codecs.aliases import Element
from colsnap.errors import UsageError
from colsnap.jobs.fingerprint.origins import loaded

_States: TypeAlias = dict[str, object]

_CHECK_INTERVAL = 0.005  # seconds; a check takes some tens of microseconds
_END = object()
_TENSORFLOW_UNSEEDED = 87654321

# A process has one set of generators, so its seeded runs take turns. A fork gets a new lock.
_seeding = [threading.RLock()]
os.register_at_fork(after_in_child=lambda: _seeding.append(threading.RLock()))


@dataclass(frozen=True)
class Draws:
    """What a run may do with the global generators.

    Attributes:
        seed: they start from this, and are the caller's again afterwards.
        are_refused: whether it is an error to move one, for lack of a seed.
        libraries: those to import first, since a generator must exist to be seeded.
        title: what errors call the function.
    """

    seed: int | None = None
    are_refused: bool = False
    libraries: tuple[str, ...] = ()
    title: str = "the run"

    @property
    def are_free(self) -> bool:
        """Whether there is nothing to seed or check."""
        return self.seed is None and not self.are_refused

    def of_split(self, number: int) -> Draws:
        """Each split has a seed of its own, whichever worker makes it."""
        if self.seed is None:
            return self
        return replace(
            self, seed=int(np.random.SeedSequence([self.seed, number]).generate_state(1)[0])
        )

    def run(self, elements: Iterator[Element]) -> Generator[Element]:
        """Pass on a run's elements to a consumer that draws nothing. Close it after use."""
        if self.are_free:
            yield from elements
            return
        with self._prepared() as turn, turn() as check:
            due = 0.0
            for element in elements:
                yield element
                if time.monotonic() >= due:
                    check()
                    due = time.monotonic() + _CHECK_INTERVAL

    def step(self, elements: Iterator[Element]) -> Iterator[Element]:
        """The same for any consumer, which has its own generators back between two elements."""
        if self.are_free:
            yield from elements
            return
        with self._prepared() as turn:
            while True:
                with turn():
                    element = next(elements, _END)
                if element is _END:
                    return
                yield element

    @contextmanager
    def _prepared(self) -> Iterator[Callable[[], AbstractContextManager[Callable[[], None]]]]:
        """Gives a function that begins one `_turn` of this run."""
        for library in self.libraries:
            importlib.import_module(library)
        # TensorFlow does not show how far its generator has come, so only the seed is put back.
        set_seed = loaded("tensorflow", "random.set_seed") if self.seed is not None else None
        callers = tensorflow_seed()
        if set_seed:
            set_seed(self.seed)
        try:
            yield partial(_turn, self.title, self.seed, {})
        finally:
            if set_seed:
                set_seed(callers)


def tensorflow_seed() -> int | None:
    """TensorFlow's global seed, if one is set."""
    get_seed = loaded("tensorflow", "compat.v1.get_seed")
    seed = get_seed(0)[0] if get_seed else None
    return None if seed == _TENSORFLOW_UNSEEDED else seed


@contextmanager
def _turn(title: str, seed: int | None, own: _States) -> Iterator[Callable[[], None]]:
    """A while in which the function is at work. Gives a check, which also runs at the end.

    Under a seed, `own` carries the run's states from one turn to the next.
    """
    with nullcontext() if seed is None else _seeding[-1]:
        generators = _generators()
        callers = {name: one.get() for name, one in generators.items()}
        seeded = {} if seed is None else generators
        check = partial(_check, title, callers, seeded)
        try:
            for name, one in seeded.items():
                if name in own:
                    one.set(own[name])
                else:
                    one.seed(seed)
            yield check
        finally:
            for name, one in seeded.items():
                own[name] = one.get()
                one.set(callers[name])
    check()


def _check(title: str, before: _States, seeded: Collection[str]) -> None:
    """Raise if a generator has moved that no seed stands for."""
    for name, one in _generators().items():
        if name not in seeded and one.get() != (before.get(name) or one.untouched()):
            raise UsageError(
                f"{title} drew on the generator of {name}, which did not exist yet when the "
                "others were seeded: import torch, and start its device, before the call"
                if seeded
                else f"{title} has moved the global generator of {name}, so its elements may be "
                "random: give cache seed=0, or draw from a generator of your own. Iterating a "
                "DataLoader and calling random.seed or its like move one too, and so may the "
                "first import of a library such as TensorFlow: import that before the call"
            )


class _Generator(NamedTuple):
    """A global generator. `untouched` gives the state that it had when its library was loaded."""

    get: Callable[[], object]
    set: Callable[[Any], object]
    seed: Callable[[Any], object]
    untouched: Callable[[], object] = object


_ALWAYS_THERE = {
    "random": _Generator(random.getstate, random.setstate, random.seed),
    "numpy.random": _Generator(
        lambda: pickle.dumps(np.random.get_state(legacy=False)),
        lambda state: np.random.set_state(pickle.loads(state)),
        np.random.seed,
    ),
}


def _generators() -> dict[str, _Generator]:
    on_devices = loaded("torch", "cuda.default_generators")
    if on_devices is None:
        return _ALWAYS_THERE
    torch = sys.modules["torch"]
    return _ALWAYS_THERE | {
        f"torch on {one.device}": _of_torch(torch, one)
        for one in (torch.default_generator, *on_devices)
    }


def _of_torch(torch: Any, own: Any) -> _Generator:
    def state(generator: Any) -> object:
        return generator.get_state().numpy().tobytes()

    return _Generator(
        partial(state, own),
        lambda data: own.set_state(torch.frombuffer(bytearray(data), dtype=torch.uint8)),
        own.manual_seed,
        lambda: state(torch.Generator(own.device).manual_seed(own.initial_seed())),
    )

"""Lightning: a callback that makes every resume of a `Loader` exact."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from colsnap.torch.loader import Loader

# Lightning comes as two packages, whose classes do not mix.
if TYPE_CHECKING or "lightning" in sys.modules or "pytorch_lightning" not in sys.modules:
    from lightning.pytorch import Callback, Trainer
else:
    from pytorch_lightning import Callback, Trainer


class ExactResume(Callback):
    """Mends what Lightning's own checkpoint of a `Loader` gets wrong.

    That is its count of steps after a change of ranks or batch size, a mix's state at the end of
    an epoch, and a batch whose step an exception broke off. It also starts a mix over for each
    validation.
    """

    def __init__(self) -> None:
        self._mixes: list[dict[str, Any]] = []  # their states when the last epoch ended

    def state_dict(self) -> dict[str, Any]:
        return {"mixes": self._mixes}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._mixes = state_dict["mixes"]

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        progress: Any = trainer.fit_loop.epoch_loop.batch_progress
        loaders = _loaders(trainer.train_dataloader)
        if progress.current.processed < progress.current.ready:
            progress.is_last_batch = False  # that batch comes again
        for loader in loaders:
            loader.sampler.tally.unfinished = lambda: (
                progress.current.ready - progress.current.processed
            )
        resumed = [one for one in loaders if one.sampler.tally.resume and not one.sampler.endless]
        if not resumed:
            return
        longest, limit = max(resumed, key=len), int(trainer.num_training_batches)
        done = len(longest) - longest.sampler.steps_left()
        if progress.is_last_batch or (progress.current.processed and not done):
            progress.is_last_batch, done = True, limit
        else:
            done = min(done, limit - 1)
        progress.current.increment_by(done - progress.current.processed)
        for loader in resumed:
            loader.sampler.tally.recount(done)

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        for loader, state in zip(_mixes(trainer.train_dataloader), self._mixes, strict=False):
            if loader.sampler.tally.state_lost:
                loader.load_state_dict(state)

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        self._mixes = [loader.state_dict() for loader in _mixes(trainer.train_dataloader)]

    def on_validation_start(self, trainer: Trainer, *_: Any) -> None:
        for loader in _mixes(trainer.val_dataloaders):
            loader.load_state_dict({**loader.state_dict(), "position": 0})


def _loaders(nest: Any) -> list[Loader]:
    """The loaders in what a `*_dataloader` hook returned."""
    nest = getattr(nest, "iterables", nest)  # of a `CombinedLoader`
    if isinstance(nest, Mapping):
        nest = list(nest.values())
    if isinstance(nest, list | tuple):
        return [loader for part in nest for loader in _loaders(part)]
    return [nest] if isinstance(nest, Loader) else []


def _mixes(nest: Any) -> list[Loader]:
    return [loader for loader in _loaders(nest) if loader.sampler.endless]

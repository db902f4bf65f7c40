"""Lightning: a callback that makes every resume of a `Loader` exact.

Lightning saves its counts and the loaders' states as they stand, and what they mean depends on the
hook that saved them. Here each checkpoint is put back to the last update of the weights, and on a
resume the loaders' positions say how much of the epoch is left.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from colsnap.index.identity import TRAINER_KEY
from colsnap.torch.loader import Loader
from colsnap.torch.tally import Resume

# Lightning comes as two packages, whose classes do not mix.
if TYPE_CHECKING or "lightning" in sys.modules or "pytorch_lightning" not in sys.modules:
    from lightning.pytorch import Callback, Trainer
else:
    from pytorch_lightning import Callback, Trainer

# Keys in the state of Lightning's fit loop.
_EPOCHS = "epoch_progress"
_BATCHES = "epoch_loop.batch_progress"
_VALIDATION = "epoch_loop.val_loop.batch_progress"
_LOADERS = "combined_loader"


class _Mark(NamedTuple):
    """A point in training at which every batch before it is in the weights, and none after."""

    global_step: int
    batches: int  # of this epoch
    total: int  # of all epochs
    epoch_over: bool
    states: list[dict[str, Any]]  # of the loaders


class ExactResume(Callback):
    """Makes a run go on from the last batch that is in its weights, whatever saved it.

    It also starts every `Loader` over for each validation, test and prediction.
    """

    def __init__(self) -> None:
        self._mark: _Mark | None = None
        self._restored: list[dict[str, Any]] = []  # the loaders' states in the checkpoint
        self._withheld: list[Any] = []  # all its states, if Lightning was kept from loading them
        self._between_epochs = False  # whether that was saved once its epoch had ended
        self._left_off: dict[str, Any] | None = None  # the loop's state when `fit` last ended

    # Keeping the mark

    def _set_mark(self, trainer: Trainer, batches: int, over: bool, states: Any = None) -> None:
        states = states or [loader.state_dict() for loader in _loaders(trainer.train_dataloader)]
        total = trainer.fit_loop.epoch_loop.batch_progress.total.ready
        self._mark = _Mark(trainer.global_step, batches, total, over, states) if states else None

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        states = self._mark.states if self._mark else []
        for number, loader in enumerate(_loaders(trainer.train_dataloader)):
            loader.sampler.go_on_from(states[number] if number < len(states) else None)
        self._set_mark(trainer, 0, False)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._mark and self._mark.global_step != trainer.global_step:
            progress = trainer.fit_loop.epoch_loop.batch_progress
            self._set_mark(trainer, progress.current.ready, progress.is_last_batch)

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        # Lightning also calls this when a run stops in the middle of an epoch.
        progress = trainer.fit_loop.epoch_loop.batch_progress
        stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if self._mark and not self._mark.epoch_over and (progress.is_last_batch or not stopped):
            self._set_mark(trainer, progress.current.ready, True)

    # Saving

    def on_save_checkpoint(self, trainer: Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        self._put_back(trainer, checkpoint["loops"]["fit_loop"])

    def _put_back(self, trainer: Trainer, loop: dict[str, Any]) -> dict[str, Any] | None:
        """The fit loop's state, changed in place to be at the mark. None if there is no mark."""
        states = loop["state_dict"].get(_LOADERS, [])
        places = [place for place, state in enumerate(states) if _is_ours(state)]
        if not self._mark or len(places) != len(self._mark.states):
            return None
        self.on_train_batch_end(trainer)  # the save may come before this callback's turn
        mark, batches = self._mark, loop[_BATCHES]
        for place, state in zip(places, mark.states, strict=True):
            states[place] = state
        # Lightning knows a save from `on_train_batch_end` by a batch that is not yet completed.
        now = batches["current"]
        pending = now["completed"] < now["processed"] == now["ready"] == mark.batches
        batches["current"] = _counts(mark.batches, completed=mark.batches - pending)
        batches["total"] = _counts(mark.total, completed=mark.total - pending)
        batches["is_last_batch"] = mark.epoch_over
        return loop

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        self._left_off = self._put_back(trainer, trainer.fit_loop.state_dict())
        for loader in _loaders(trainer.train_dataloader):
            loader.sampler.tally.trainer_ends()

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        if trainer.state.fn == "fit":
            self.on_train_end(trainer)

    # Resuming

    def setup(self, trainer: Trainer, _: Any, stage: str) -> None:
        if stage != "fit":
            return
        mark, loop = self._mark, self._left_off
        self._mark, self._left_off, self._restored, self._between_epochs = None, None, [], False
        if mark and loop and 0 < mark.global_step == trainer.global_step:  # `fit` is called again
            self._prepare(trainer, loop)
            trainer.fit_loop.load_state_dict(loop)

    def on_load_checkpoint(self, trainer: Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and "loops" in checkpoint:
            self._prepare(trainer, checkpoint["loops"]["fit_loop"])

    def _prepare(self, trainer: Trainer, loop: dict[str, Any]) -> None:
        """Change the fit loop's state to be plainly in the middle of an epoch, or between two."""
        self._restored = list(filter(_is_ours, loop["state_dict"].get(_LOADERS, [])))
        self._between_epochs = False
        if not self._restored:
            return
        loop[_VALIDATION]["current"] = _counts(0)  # or one that is run again would be cut short
        epochs, batches = loop[_EPOCHS]["total"], loop[_BATCHES]
        started, now = epochs["started"], batches["current"]
        about_to_start = epochs["ready"] > started or not started
        # After a resume from an epoch's last step without this callback, `started` is too low.
        records = [Resume.of(0, state.get(TRAINER_KEY)) for state in self._restored]
        started = max([started, *((record.epoch or 0) + 1 for record in records if record.steps)])
        # From a validation after the last batch, Lightning still has the epoch's end to run.
        validating = epochs["processed"] < started and now["completed"] == now["processed"]
        between = about_to_start or (batches["is_last_batch"] and not validating)
        ended = started if between else started - 1
        for key in ("current", "total"):
            loop[_EPOCHS][key] = _counts(started, processed=ended, completed=ended)
        if between:
            batches.update(is_last_batch=True, total=_counts(batches["total"]["ready"]))
            # The next epoch may have other data, so `on_train_epoch_start` hands the states on.
            states = loop["state_dict"].pop(_LOADERS)
            would_load = trainer.max_steps != -1 or epochs["processed"] < epochs["ready"]
            self._withheld = states if would_load else []
            self._between_epochs = True
        if not started:
            self._restored = []

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        fit_loop: Any = trainer.fit_loop
        if self._between_epochs:
            # While it is restarting, Lightning would begin the new epoch with the last one's count
            # of batches, and with any batch that it has drawn ahead.
            fit_loop.on_iteration_done()
            fit_loop.epoch_loop.on_iteration_done()
            for loader, state in zip(
                _stateful(trainer.train_dataloader), self._withheld, strict=False
            ):
                if not isinstance(loader, Loader):  # other libraries' get what they usually would
                    loader.load_state_dict(state)
        elif self._restored:
            self._recount(trainer)
        if self._restored:
            progress = fit_loop.epoch_loop.batch_progress
            self._set_mark(trainer, progress.current.ready, progress.is_last_batch, self._restored)

    def _recount(self, trainer: Trainer) -> None:
        """Set Lightning's count of this epoch's batches from the restored positions."""
        epoch_loop: Any = trainer.fit_loop.epoch_loop
        progress, limit = epoch_loop.batch_progress, trainer.num_training_batches
        loaders = [one for one in _loaders(trainer.train_dataloader) if one.sampler.tally.resume]
        done, over = progress.current.processed, progress.is_last_batch
        # A loader that is shorter than the epoch may have been cycled, and so cannot tell.
        if lasting := [one for one in loaders if not one.sampler.endless and len(one) >= limit]:
            shortest = min(lasting, key=len)
            over = over or (done > 0 and not shortest.position % len(shortest.dataset))
            done = len(shortest) - shortest.sampler.steps_left()
        if limit != math.inf:
            done = limit if over else min(done, limit - 1)
        pending = epoch_loop.restarted_on_train_batch_end
        progress.current.load_state_dict(_counts(done, completed=done - pending))
        progress.is_last_batch = over
        for loader in loaders:
            loader.sampler.recounted(trainer.current_epoch if over else None)

    # Evaluating

    def on_validation_start(self, trainer: Trainer, *_: Any) -> None:
        _start_over(trainer.val_dataloaders)

    def on_test_start(self, trainer: Trainer, *_: Any) -> None:
        _start_over(trainer.test_dataloaders)

    def on_predict_start(self, trainer: Trainer, *_: Any) -> None:
        _start_over(trainer.predict_dataloaders)


def _counts(count: int, **others: int) -> dict[str, int]:
    """Lightning counts each batch and epoch at four stages."""
    return dict.fromkeys(("ready", "started", "processed", "completed"), count) | others


def _is_ours(state: Any) -> bool:
    return isinstance(state, Mapping) and {"data", "position"} <= state.keys()


def _stateful(nest: Any) -> list[Any]:
    """The loaders of any kind that have a state, in what a `*_dataloader` hook returned."""
    nest = getattr(nest, "iterables", nest)  # of a `CombinedLoader`
    if isinstance(nest, Mapping):
        nest = list(nest.values())
    if isinstance(nest, list | tuple):
        return [loader for part in nest for loader in _stateful(part)]
    return [nest] if hasattr(nest, "state_dict") and hasattr(nest, "load_state_dict") else []


def _loaders(nest: Any) -> list[Loader]:
    return [loader for loader in _stateful(nest) if isinstance(loader, Loader)]


def _start_over(nest: Any) -> None:
    for loader in _loaders(nest):
        loader.sampler.start_over()
